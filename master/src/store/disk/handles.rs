//! Sled's handles. One cannot be shared between threads, so each call borrows one from a pool.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::SetOnce;

use super::{LEAF_KEYS, Tree, files};
use crate::base::disk_space::Claim;

/// Sled moves leaves to shorten a file that is emptier than this. Rewriting every leaf once halves
/// the fill, and at more than a half each would then be written a second time.
const FILE_FILL: f32 = 0.5;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const LOCK_TRIES: usize = 50;

pub(super) struct Handles {
    folder: PathBuf,
    cache_bytes: usize,
    /// The handles that nobody has borrowed. The last one stays, to be cloned, unless a reopening has
    /// failed. A borrower holds the outer lock shared.
    idle: RwLock<Mutex<Vec<Tree>>>,
    is_waiting_for_room: AtomicBool,
    /// The first error after which sled is of no more use.
    failure: SetOnce<(ErrorKind, String)>,
}

impl Handles {
    pub(super) fn open(folder: &Path, cache_bytes: usize) -> io::Result<Self> {
        let (idle, is_waiting_for_room, failure) = Default::default();
        let handles =
            Self { folder: folder.to_owned(), cache_bytes, idle, is_waiting_for_room, failure };
        handles.reopen()?;
        Ok(handles)
    }

    /// Closes sled and opens it again, which drops all that it has in memory.
    pub(super) fn reopen(&self) -> io::Result<()> {
        let mut idle = self.idle.write();
        idle.get_mut().clear();
        idle.get_mut().push(self.open_once_unlocked().inspect_err(|error| self.fail(error))?);
        Ok(())
    }

    /// Sled gives its locks up only by closing them, and a child of this process shares them between
    /// its fork and its exec. So they can outlast the last handle by a moment.
    fn open_once_unlocked(&self) -> io::Result<Tree> {
        for _ in 0..LOCK_TRIES {
            match self.open_sled() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    thread::sleep(RETRY_INTERVAL)
                }
                opened => return opened,
            }
        }
        self.open_sled()
    }

    fn open_sled(&self) -> io::Result<Tree> {
        files::before_opening(&self.folder)?;
        let mut config = sled::Config::new()
            .path(&self.folder)
            .cache_capacity_bytes(self.cache_bytes)
            .zstd_compression_level(1)
            // With no interval at all, sled would flush whenever an iterator is dropped.
            .flush_every_ms(Some(usize::MAX));
        config.target_heap_file_fill_ratio = FILE_FILL;
        let database: sled::Db<LEAF_KEYS> = config.open()?;
        files::after_opening(&self.folder)?;
        Ok(Tree::clone(&database))
    }

    /// Calls must not nest: a reopening that waits for the outer one would block the inner.
    pub(super) fn with<T>(&self, work: impl FnOnce(&Tree) -> io::Result<T>) -> io::Result<T> {
        let pool = self.idle.read();
        let tree = {
            let mut idle = pool.lock();
            if idle.len() > 1 { idle.pop() } else { idle.first().cloned() }
        };
        let tree = tree.ok_or_else(|| io::Error::other("sled could not be reopened"))?;
        let result = work(&tree);
        // A record that cannot be decoded concerns only its partition.
        if let Err(error) = &result
            && (error.kind() != ErrorKind::InvalidData || tree.check_error().is_err())
        {
            self.fail(error);
        }
        pool.lock().push(tree);
        result
    }

    /// Only one caller at a time may flush.
    pub(super) fn flush(&self) -> io::Result<sled::FlushStats> {
        self.with(|tree| {
            let flushed = tree.flush()?;
            files::after_flush(&self.folder)?;
            Ok(flushed)
        })
    }

    /// Blocks until the disk can take so many bytes.
    pub(super) fn claim_room(&self, bytes: u64) -> io::Result<Claim> {
        loop {
            let claim = Claim::stake(&self.folder, bytes)?;
            self.is_waiting_for_room.store(claim.is_none(), Ordering::Relaxed);
            match claim {
                Some(claim) => return Ok(claim),
                None => thread::sleep(RETRY_INTERVAL),
            }
        }
    }

    pub(super) fn is_waiting_for_room(&self) -> bool {
        self.is_waiting_for_room.load(Ordering::Relaxed)
    }

    pub(super) async fn failure(&self) -> io::Error {
        let (kind, cause) = self.failure.wait().await;
        io::Error::new(*kind, cause.clone())
    }

    fn fail(&self, error: &io::Error) {
        _ = self.failure.set((error.kind(), error.to_string()));
    }

    /// Drops the spare handles. Each keeps some of the disk that it has freed until it is dropped.
    pub(super) fn drop_spares(&self) {
        self.idle.read().lock().truncate(1);
    }
}
