//! Keeps the state machines' data on disk, in one sled database that all partitions on a node share.
//!
//! Sled is far slower than the Raft log, so a command does not wait for it. A change reaches the disk
//! in these steps, and until the last one the log is its durable copy:
//!
//! 1. A state machine writes into its partition's [`Space`], where it can read the change back at once.
//! 2. The machine *stages* its changes with the log index that they bring it to. They move to the
//!    partition's [`overlay`] in memory.
//! 3. The [`flusher`] thread writes all overlays to the [`disk`] in one round, and flushes once. A
//!    partition's changes are stored atomically with their index.
//!
//! A read merges those layers, newest first ([`view`]). [`keys`] says where a record lies, and
//! [`snapshot`] is the format in which a partition's records are copied to another node.
//!
//! The store imports only `base`, and of a record it knows only the table, the key and the bytes. Its
//! calls can block: a read may go to the disk, and staging waits while the flusher is too far behind,
//! which bounds the overlays ([`budget`]). The flusher reads the clock to time its rounds.

mod applied;
mod budget;
mod deferred;
mod disk;
mod flusher;
mod keys;
mod overlay;
mod owner;
pub(crate) mod snapshot;
mod space;
#[cfg(test)]
mod tests;
mod view;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use raftstore::PartitionId;

pub(crate) use applied::{Applied, Extent, Meter};
use budget::Budget;
pub(crate) use budget::DEFAULT_CACHE_BYTES;
use disk::Disk;
#[cfg(test)]
pub(crate) use disk::HEAD_BYTES;
use flusher::Flusher;
pub(crate) use keys::Table;
pub(crate) use owner::Owner;
pub(crate) use space::Space;
pub(crate) use view::Direction;

/// A handle to the node's database. Clones share the database, which closes when the last is dropped.
/// The methods block on the disk.
#[derive(Clone)]
pub(crate) struct Store(Arc<Open>);

struct Open {
    disk: Arc<Disk>,
    flusher: Arc<Flusher>,
    thread: Option<JoinHandle<()>>,
}

impl Store {
    #[cfg(test)]
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        Self::with_cache(folder, DEFAULT_CACHE_BYTES)
    }

    /// Opens the store, which keeps about `cache_bytes` in memory however much it holds.
    pub(crate) fn with_cache(folder: &Path, cache_bytes: usize) -> io::Result<Self> {
        let budget = Budget::of(cache_bytes);
        let disk = Arc::new(Disk::open(folder, budget)?);
        let flusher = Arc::new(Flusher::new(budget.round_bytes));
        let thread = thread::Builder::new().name("store-flusher".into()).spawn({
            let (disk, flusher) = (Arc::clone(&disk), Arc::clone(&flusher));
            move || flusher.run(&disk)
        })?;
        Ok(Self(Arc::new(Open { disk, flusher, thread: Some(thread) })))
    }

    /// Makes all staged changes durable, except those of a partition whose snapshot is being written.
    pub(crate) fn sync(&self) -> io::Result<()> {
        self.flusher().sync()
    }

    /// Drops all records of partitions that will never be opened again, and says if there were any.
    pub(crate) fn erase(
        &self,
        partitions: impl IntoIterator<Item = Range<PartitionId>>,
    ) -> io::Result<bool> {
        let mut erased = false;
        for ids in partitions {
            erased |= self.disk().erase(keys::partitions(ids))?;
        }
        if erased {
            self.sync()?;
        }
        Ok(erased)
    }

    /// Waits until the store can no longer make changes durable, and returns the cause.
    pub(crate) async fn failure(&self) -> io::Error {
        tokio::select! {
            biased;
            cause = self.disk().failure() => cause,
            cause = self.flusher().failure() => io::Error::other(cause),
        }
    }

    /// Whether a flush is held up by a full disk.
    pub(crate) fn is_waiting_for_room(&self) -> bool {
        self.disk().is_waiting_for_room()
    }

    fn disk(&self) -> &Disk {
        &self.0.disk
    }

    fn flusher(&self) -> &Flusher {
        &self.0.flusher
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.flusher.close();
        // The thread reports its own failure.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
