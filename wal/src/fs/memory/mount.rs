//! One process's view of the simulated disk. Each call first checks whether a planned fault strikes it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::contents::{Inode, SECTOR_BYTES};
use super::{Machine, State};
use crate::fs::{File, FileSystem, Folder, Mapping};

/// The file system of one simulated process. Its calls fail once that process has been killed.
#[derive(Clone)]
pub(super) struct Mount {
    machine: Arc<Machine>,
    incarnation: u64,
}

struct MemoryFolder(Mount, PathBuf);
struct MemoryFile(Mount, Inode);
struct MemoryMapping(Mount, Inode);

/// Counts down, and is true once: on the call after reaching zero.
fn expires(countdown: &mut Option<u64>) -> bool {
    let is_zero = *countdown == Some(0);
    *countdown = countdown.and_then(|left| left.checked_sub(1));
    is_zero
}

fn killed() -> io::Error {
    io::Error::other("the process was killed")
}

impl Mount {
    pub(super) fn new(machine: &Arc<Machine>) -> Self {
        Self { machine: machine.clone(), incarnation: machine.state.lock().incarnation }
    }

    fn call(&self) -> io::Result<MutexGuard<'_, State>> {
        self.call_or(|_| {})
    }

    /// Counts a call, and fails it if the process is dead. If the process is to be killed during this
    /// call, `last_act` first does the part of the work that takes effect.
    fn call_or(&self, last_act: impl FnOnce(&mut State)) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.machine.state.lock();
        if state.incarnation != self.incarnation {
            return Err(killed());
        }
        state.calls += 1;
        if expires(&mut state.calls_until_kill) {
            last_act(&mut state);
            state.kill();
            self.machine.changed.notify_all();
            return Err(killed());
        }
        Ok(state)
    }

    /// Runs a sync, which may hang or fail as planned. The closure's second argument says whether it
    /// succeeds.
    fn sync(&self, sync: impl FnOnce(&mut State, bool)) -> io::Result<()> {
        let mut state = self.call()?;
        if state.syncs_hang {
            state.hung_syncs += 1;
            self.machine.changed.notify_all();
            self.machine.changed.wait_while(&mut state, |state| {
                state.syncs_hang && state.incarnation == self.incarnation
            });
            state.hung_syncs -= 1;
            if state.incarnation != self.incarnation {
                return Err(killed());
            }
        }
        let fails = expires(&mut state.syncs_until_failure);
        sync(&mut state, !fails);
        if fails { Err(rustix::io::Errno::IO.into()) } else { Ok(()) }
    }
}

impl FileSystem for Mount {
    fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.call().map(|mut state| state.contents.create_folder(path))
    }

    fn open_folder(&self, path: &Path) -> io::Result<Box<dyn Folder>> {
        drop(self.call()?);
        Ok(Box::new(MemoryFolder(self.clone(), path.to_owned())))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        Ok(self.call()?.contents.list(path))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(MemoryFile(self.clone(), self.call()?.contents.create(path))))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(MemoryFile(self.clone(), self.call()?.contents.open(path)?)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.call()?.contents.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.call()?.contents.remove(path)
    }
}

impl Folder for MemoryFolder {
    fn sync(&self) -> io::Result<()> {
        self.0.sync(|state, succeeds| {
            if succeeds {
                state.contents.sync_folder(&self.1);
            }
        })
    }

    fn sync_file_system(&self) -> io::Result<()> {
        self.0.sync(|state, succeeds| state.contents.sync_everything(succeeds))
    }
}

impl MemoryFile {
    fn grow(&self, state: &State, size: u64) -> io::Result<()> {
        let growth = size.saturating_sub(self.1.lock().cached.len() as u64);
        if growth > 0
            && state.capacity.is_some_and(|bytes| state.contents.used_bytes() + growth > bytes)
        {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.1.lock().grow(size as usize);
        Ok(())
    }

    fn write(&self, state: &State, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.grow(state, offset + bytes.len() as u64)?;
        self.1.lock().write(offset as usize, bytes);
        Ok(())
    }
}

impl File for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        self.0.call().map(|_state| self.1.lock().cached.len() as u64)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let _state = self.0.call()?;
        let content = self.1.lock();
        let bytes = content.cached.get(offset as usize..offset as usize + buffer.len());
        buffer.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let state = self.0.call_or(|state| {
            let sectors = state.random.usize(..=bytes.len() / SECTOR_BYTES);
            let _ = self.write(state, offset, &bytes[..sectors * SECTOR_BYTES]);
        })?;
        self.write(&state, offset, bytes)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        self.grow(&*self.0.call()?, size)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync(|_, succeeds| self.1.lock().settle(|| succeeds))
    }

    fn map(&self) -> io::Result<Box<dyn Mapping>> {
        self.0.call()?.mappings += 1;
        Ok(Box::new(MemoryMapping(self.0.clone(), self.1.clone())))
    }
}

impl Mapping for MemoryMapping {
    fn read(&self, offset: usize, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.1.lock().cached[offset..][..buffer.len()]);
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        if let Ok(_state) = self.0.call() {
            self.1.lock().write(offset, bytes);
        }
    }
}

impl Drop for MemoryMapping {
    fn drop(&mut self) {
        self.0.machine.state.lock().mappings -= 1;
    }
}
