//! Sees each record that a merge is about to write. It drops those of dead spaces, and interrupts a
//! merge that would fill the disk or hold the writers up.

use std::io;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use lsm_tree::compaction::filter::Context;
use lsm_tree::compaction::{CompactionFilter, Factory, ItemAccessor, Verdict};
use parking_lot::Mutex;

use super::Directory;
use super::records::SpaceId;
use super::throttle::LAGGING_TABLES;
use super::tree::Flushed;
use crate::base::disk_space::{self, DiskSpace};

/// A merge is checked each time that it has kept this many bytes.
const CHECK_BYTES: usize = 1 << 20;

/// Why a merge was called off.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(super) enum Interruption {
    #[error("the disk has no room for the merge")]
    NoRoom,
    #[error("flushed tables are waiting for a more urgent merge")]
    Writers,
    #[error("the store is closing")]
    Closing,
}

impl Interruption {
    pub(super) fn of(error: &lsm_tree::Error) -> Option<Self> {
        let lsm_tree::Error::Io(error) = error else { return None };
        if disk_space::is_full(error) {
            return Some(Self::NoRoom);
        }
        error.get_ref()?.downcast_ref().copied()
    }
}

/// What a merge needs to know of the rest of the store.
pub(super) struct Watcher {
    folder: PathBuf,
    directory: Arc<Mutex<Directory>>,
    /// The [backlog](Flushed::backlog) of level 0.
    backlog: AtomicUsize,
    /// When the compactor began to reclaim space, while it is doing so. Such merges give way to heavy writes.
    pub(super) reclaiming_since: Mutex<Option<Instant>>,
    /// Compaction is waiting for disk space. Slowing the writers would not help it, and would slow the
    /// deletes that may.
    pub(super) is_stalled: AtomicBool,
    is_closed: AtomicBool,
}

impl Watcher {
    pub(super) fn new(folder: &Path, directory: Arc<Mutex<Directory>>) -> Self {
        let (backlog, reclaiming_since, is_stalled, is_closed) = Default::default();
        Self {
            folder: folder.to_owned(),
            directory,
            backlog,
            reclaiming_since,
            is_stalled,
            is_closed,
        }
    }

    pub(super) fn note_flushed(&self, flushed: Flushed) {
        self.backlog.store(flushed.backlog(), Relaxed);
    }

    /// The backlog that writers must be slowed for. There is none while compaction is stalled.
    pub(super) fn backlog(&self) -> usize {
        if self.is_stalled.load(Relaxed) { 0 } else { self.backlog.load(Relaxed) }
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// How many bytes a merge may write to the disk.
    pub(super) fn room(&self) -> io::Result<u64> {
        Ok(DiskSpace::of(&self.folder)?.spare_bytes())
    }

    fn check(&self) -> io::Result<()> {
        let interruption = if self.is_closed.load(Relaxed) {
            Interruption::Closing
        } else if self.room()? < CHECK_BYTES as u64 {
            Interruption::NoRoom
        } else if self.reclaiming_since.lock().is_some() && self.backlog() >= LAGGING_TABLES {
            Interruption::Writers
        } else {
            return Ok(());
        };
        Err(io::Error::other(interruption))
    }
}

/// The watcher in the form that the tree takes. A panic in a merge fails the whole store, so nothing
/// goes on to use a state that it has broken.
pub(super) struct Watching(pub(super) AssertUnwindSafe<Arc<Watcher>>);

impl Factory for Watching {
    fn name(&self) -> &str {
        "watcher"
    }

    fn make_filter(&self, _: &Context) -> Box<dyn CompactionFilter> {
        let last = (SpaceId::DIRECTORY, false);
        Box::new(Filter { watcher: Arc::clone(&self.0), last, unchecked_bytes: 0 })
    }
}

/// Watches one merge.
struct Filter {
    watcher: Arc<Watcher>,
    /// The space of the last record, and whether it is dead. Records come in order of key.
    last: (SpaceId, bool),
    unchecked_bytes: usize,
}

impl CompactionFilter for Filter {
    fn filter_item(&mut self, item: ItemAccessor<'_>, _: &Context) -> lsm_tree::Result<Verdict> {
        let space = SpaceId::of(item.key());
        if space != self.last.0 {
            self.last = (space, self.watcher.directory.lock().are_dead(space, space));
        }
        if self.last.1 {
            // This needs no tombstone. It may uncover an older record, but that one is dead too.
            return Ok(Verdict::Destroy);
        }
        self.unchecked_bytes += item.key().len() + item.value()?.len();
        if self.unchecked_bytes >= CHECK_BYTES {
            self.unchecked_bytes = 0;
            self.watcher.check()?;
        }
        Ok(Verdict::Keep)
    }
}
