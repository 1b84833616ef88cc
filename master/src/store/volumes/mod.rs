//! Keeps all partitions of volumes in one log-structured merge (LSM) tree.
//!
//! The tree is `lsm-tree`, the engine of the fjall database. Fjall adds a journal and background
//! threads to it. The Raft log is our journal already, and our own threads can wait for a full disk,
//! so the tree is used by itself. A change passes through these steps:
//!
//! 1. A state machine makes it in its partition's [`space`], and stages it. That puts it in the
//!    [`tree`]'s *memtable*, a sorted map in memory, and notes the index in the [`directory`]. Changes
//!    are [`postponed`] on their way there.
//! 2. The [`flusher`] writes the memtable out as a *table*, which is an immutable sorted file. It first
//!    counts the spaces' new sizes ([`census`]). The directory's changes go into the same table, so data
//!    and indexes become durable together.
//! 3. The [`compactor`] merges tables in the background, and leaves out what was overwritten or removed.
//!
//! A read looks in the memtable, and then in the tables from the newest to the oldest. While flushing
//! or compacting falls behind, the [`throttle`] slows the writers. [`records`] has the formats.
//! Kept replies lie apart from a partition's other records, in its [`annexes`].

mod annexes;
mod census;
mod compactor;
mod directory;
mod files;
mod flusher;
mod known_sizes;
mod postponed;
mod recent_keys;
mod records;
mod space;
#[cfg(test)]
mod tests;
mod throttle;
mod tree;
mod watcher;

use std::io;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use raftstore::PartitionId;
use tokio::sync::Semaphore;

use super::Health;
use crate::base::disk_space::DiskSpace;
use directory::Directory;
pub(super) use files::ROOT_FILE;
use flusher::Flusher;
#[cfg(test)]
pub(crate) use records::HEAD_BYTES;
pub(crate) use space::{Loan, Space};
use throttle::Throttle;
use tree::Tree;
use watcher::Watcher;

const LEAST_MEMTABLE_BYTES: u64 = 1 << 20;
/// How many memtables' worth of the cache is not for blocks. It covers the two that take writes, those
/// that snapshots hold on to, the [`known_sizes`] and [`recent_keys`], and the indexes and filters of level 0.
const MEMTABLES_IN_CACHE: u64 = 6;

/// The open tree with its two threads, which end when this is dropped.
pub(super) struct Volumes {
    engine: Arc<Engine>,
    threads: Vec<JoinHandle<()>>,
}

/// What the spaces and the threads share.
struct Engine {
    tree: Tree,
    directory: Arc<Mutex<Directory>>,
    flusher: Flusher,
    throttle: Throttle,
    watcher: Arc<Watcher>,
    health: Arc<Health>,
    /// A permit for each byte that state machines may still [borrow](Space::borrow).
    lendable: Arc<Semaphore>,
}

impl Volumes {
    /// Opens the tree, and shares `cache_bytes` out between its memtables and its cache of blocks.
    pub(super) fn open(folder: &Path, cache_bytes: usize, health: Arc<Health>) -> io::Result<Self> {
        let directory = Arc::new(Mutex::new(Directory::default()));
        let watcher = Arc::new(Watcher::new(folder, Arc::clone(&directory)));
        // While one memtable is being flushed, the next may grow to half as much again. Both must fit
        // into the disk reserve, or a disk that fills up could never take the deletes behind them.
        let reserve_bytes = DiskSpace::of(folder.parent().unwrap_or(folder))?.reserve_bytes();
        let memtable_bytes =
            (cache_bytes as u64 / 8).min(reserve_bytes / 3).max(LEAST_MEMTABLE_BYTES);
        let block_bytes = (cache_bytes as u64).saturating_sub(MEMTABLES_IN_CACHE * memtable_bytes);
        let tree = Tree::open(folder, block_bytes, &watcher, Arc::clone(&health))?;
        *directory.lock() = Directory::load(&tree)?;
        let (flusher, throttle) = (Flusher::new(memtable_bytes), Throttle::new());
        let lendable = Semaphore::new(cache_bytes / 4).into();
        let engine =
            Arc::new(Engine { tree, directory, flusher, throttle, watcher, health, lendable });
        let mut volumes = Self { engine, threads: Vec::new() };
        volumes.spawn("store-flusher", flusher::run)?;
        volumes.spawn("store-compactor", compactor::run)?;
        Ok(volumes)
    }

    /// Starts a thread whose error or panic fails the store.
    fn spawn(&mut self, name: &str, run: fn(&Engine) -> io::Result<()>) -> io::Result<()> {
        let engine = Arc::clone(&self.engine);
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            let ended = panic::catch_unwind(AssertUnwindSafe(|| run(&engine)));
            let ended = ended.unwrap_or_else(|_| Err(io::Error::other("its thread panicked")));
            _ = engine.health.watch(ended);
            engine.flusher.close();
        })?;
        self.threads.push(thread);
        Ok(())
    }

    pub(super) fn erase(
        &self,
        partitions: impl IntoIterator<Item = Range<PartitionId>>,
    ) -> io::Result<bool> {
        let mut erased = false;
        for ids in partitions {
            erased |= self.engine.directory.lock().unlist(ids);
        }
        if erased {
            self.sync()?;
        }
        Ok(erased)
    }

    /// Makes all that has been staged or erased durable.
    pub(super) fn sync(&self) -> io::Result<()> {
        self.engine.flusher.sync(&self.engine.health)
    }
}

impl Drop for Volumes {
    /// Stops the threads. What is staged and not yet durable is left to the log.
    fn drop(&mut self) {
        self.engine.watcher.close();
        self.engine.flusher.close();
        // The threads report their own failures.
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
