//! A simulated disk for tests, which can lose power, fail, hang and fill up.
//!
//! A test plans faults through [`MemoryDisk`]. The log's calls go to a `mount`, which injects those
//! faults, and then to `contents`, which tracks what a power cut would keep. Nothing here touches a
//! real disk or a clock, and a call blocks only if the test makes syncs hang.

mod contents;
mod mount;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use self::contents::DiskContents;
use self::mount::Mount;
use super::FileSystem;

/// A simulated disk with its page cache. Clones share it.
///
/// Each [`file_system`](Self::file_system) stands for one process. After [`kill`](Self::kill) or
/// [`crash`](Self::crash) all of that process's calls fail, so drop the old log and open another on a
/// new file system. A kill or a failed sync that was planned for the dead process is cancelled.
#[derive(Clone)]
pub struct MemoryDisk(Arc<Machine>);

/// What a disk and all its mounts share.
struct Machine {
    state: Mutex<State>,
    changed: Condvar,
}

/// The disk's contents, and the faults that are planned.
struct State {
    contents: DiskContents,
    random: fastrand::Rng,
    /// Counts kills. A mount from before the last one is dead.
    incarnation: u64,
    calls: u64,
    calls_until_kill: Option<u64>,
    syncs_until_failure: Option<u64>,
    syncs_hang: bool,
    hung_syncs: usize,
    capacity: Option<u64>,
    mappings: usize,
}

impl State {
    fn kill(&mut self) {
        self.incarnation += 1;
        self.calls_until_kill = None;
        self.syncs_until_failure = None;
    }
}

impl MemoryDisk {
    /// An empty disk. `seed` decides what crashes keep.
    pub fn new(seed: u64) -> Self {
        let state = State {
            contents: DiskContents::default(),
            random: fastrand::Rng::with_seed(seed),
            incarnation: 0,
            calls: 0,
            calls_until_kill: None,
            syncs_until_failure: None,
            syncs_hang: false,
            hung_syncs: 0,
            capacity: None,
            mappings: 0,
        };
        Self(Arc::new(Machine { state: Mutex::new(state), changed: Condvar::new() }))
    }

    /// The disk as a newly started process sees it.
    pub fn file_system(&self) -> Arc<dyn FileSystem> {
        Arc::new(Mount::new(&self.0))
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.0.state.lock());
        self.0.changed.notify_all();
    }

    /// Kills the process. What it did not sync stays visible, and a later crash can still lose it.
    pub fn kill(&self) {
        self.change(State::kill);
    }

    /// Lets `calls` more calls finish, and kills the process during the next.
    pub fn kill_after(&self, calls: u64) {
        self.change(|state| state.calls_until_kill = Some(calls));
    }

    /// Cuts the power. Of the unsynced sectors and folder changes, a random part survives.
    pub fn crash(&self) {
        self.change(|state| {
            state.kill();
            let percent = [0, 50, 90, 100][state.random.usize(..4)];
            state.contents.lose_power(|| state.random.u8(..100) < percent);
        });
    }

    /// Cuts the power, and asks `lands` about each unsynced sector and folder change in turn.
    pub fn crash_keeping(&self, lands: impl FnMut() -> bool) {
        self.change(|state| {
            state.kill();
            state.contents.lose_power(lands);
        });
    }

    /// Lets `syncs` more syncs succeed, and fails the next. As on Linux, the pages that it should have
    /// written stay readable, and no later sync writes them.
    pub fn fail_sync_after(&self, syncs: u64) {
        self.change(|state| state.syncs_until_failure = Some(syncs));
    }

    /// Makes syncs block, or lets them go on. A kill ends the blocked ones.
    pub fn hang_syncs(&self, hang: bool) {
        self.change(|state| state.syncs_hang = hang);
    }

    /// Blocks until a sync is hanging.
    pub fn wait_for_hung_sync(&self) {
        self.0.changed.wait_while(&mut self.0.state.lock(), |state| state.hung_syncs == 0);
    }

    /// Limits the total size of the files, or lifts the limit.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.change(|state| state.capacity = bytes);
    }

    /// The total size of the files.
    pub fn used_bytes(&self) -> u64 {
        self.0.state.lock().contents.used_bytes()
    }

    /// How many file-system calls there have been.
    pub fn calls(&self) -> u64 {
        self.0.state.lock().calls
    }

    /// Whether a crash now would lose nothing.
    pub fn is_synced(&self) -> bool {
        self.0.state.lock().contents.is_synced()
    }

    /// How many mappings exist.
    pub fn mappings(&self) -> usize {
        self.0.state.lock().mappings
    }

    /// The paths of all files, in order.
    pub fn files(&self) -> Vec<PathBuf> {
        self.0.state.lock().contents.files()
    }

    /// The content of a file, if there is one at `path`.
    pub fn content(&self, path: &Path) -> Option<Vec<u8>> {
        let file = self.0.state.lock().contents.open(path).ok()?;
        Some(file.lock().cached.clone())
    }
}

impl fmt::Debug for MemoryDisk {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.files()).finish()
    }
}
