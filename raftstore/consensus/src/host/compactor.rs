//! One replica's account of its log: how large it is, how much of it is saved, and how much may be cut.
//!
//! The log is cut only up to `durable`: an index that the state machine has flushed, or that a snapshot
//! holds whose record precedes the cut in the journal. A cut beyond that, followed by a crash, would
//! lose applied entries. Sizes are estimates, from the average entry.

use super::{Opened, Snapshot};
use crate::{CallerId, Header, Index, NodeId, Origin, Retention};

/// An on-disk state machine is asked how much it has flushed each time its log grows by this much.
const POLL_STEP_BYTES: u64 = 64 << 10;
/// Even a follower keeps some saved log, since it may lead next: up to `retained_bytes` divided by
/// this.
const TAIL_DIVISOR: u64 = 64;
/// Less log than this is never worth a snapshot of its own.
const LEAST_CHEAP_BYTES: u64 = 512;

/// How much log a shard's replicas gather and keep.
#[derive(Clone, Copy, Debug)]
pub struct LogSettings {
    /// How much log one replica gathers before its state is saved.
    pub snapshot_after_bytes: u64,
    /// How much log all replicas may gather together.
    pub total_bytes: u64,
    /// How much saved log a leader keeps for a follower that is away.
    pub retained_bytes: u64,
    /// The smallest allowance of saved log that a leader gives a follower which is catching up.
    pub catch_up_bytes: u64,
    /// A snapshot up to this size is *inline*: it is stored in a log record and not in a file, and so
    /// costs no more than the same amount of log.
    pub inline_bytes: u64,
}

/// What is waiting for the state to be saved.
#[derive(Debug)]
pub(super) enum SaveWaiter {
    /// A caller wants the log cut up to this index.
    Truncate(Index, CallerId),
    /// The follower on this node needs a snapshot.
    Send(NodeId, Header),
}

/// The part of a [`Compactor`] that a small, idle replica does not need. It is allocated on demand.
#[derive(Debug)]
pub(super) struct Work<S> {
    pub(super) save_waiters: Vec<SaveWaiter>,
    /// The followers that a snapshot is on its way to.
    pub(super) sending: Vec<NodeId>,
    /// A snapshot that Raft has accepted, until the flush that records its install.
    pub(super) incoming: Option<S>,
    /// The snapshot that the log's record names, while it is a file or has yet to be restored.
    pub(super) recorded: Option<S>,
    /// The recorded snapshot failed to reach a follower, and may itself be at fault. So the next
    /// follower that needs one gets a fresh snapshot.
    pub(super) is_suspect: bool,
}

/// The sizes and indexes from which one replica's saves and cuts are decided.
#[derive(Debug)]
pub(super) struct Compactor<S> {
    /// The last entry that has been handed to the state machine.
    pub(super) handed: Index,
    /// The estimated size of the entries after `start`, up to `handed`.
    pub(super) log_bytes: u64,
    /// The next save is due when `log_bytes` reaches this.
    due_bytes: u64,
    pub(super) is_saving: bool,
    /// The replica is in the list of those whose log has grown.
    pub(super) is_listed: bool,
    /// The log has grown since that list was last swept.
    pub(super) has_grown: bool,
    /// The state machine stores itself (section 5.2 of the Raft thesis), so it is saved by a flush, and
    /// needs snapshots only for followers.
    pub(super) on_disk: bool,
    /// The save under way is for the node's budget, so its cut keeps saved log only for followers that
    /// are catching up.
    pub(super) is_for_budget: bool,
    /// A checkpoint has asked for the save under way.
    pub(super) is_asked: bool,
    /// The index before the log's first entry.
    start: Index,
    /// The state is saved up to here.
    pub(super) durable: Index,
    /// The size of the last snapshot.
    pub(super) snapshot_bytes: u64,
    pub(super) work: Option<Box<Work<S>>>,
}

impl<S: Snapshot> Compactor<S> {
    pub(super) fn new(opened: &mut Opened<S>, settings: &LogSettings) -> Self {
        let (start, last, applied) = match opened.opening.origin {
            Origin::Stored { compacted, last, applied, .. } => (compacted, last, applied),
            _ => Default::default(),
        };
        let mut compactor = Self {
            handed: applied,
            log_bytes: opened.log_bytes / (last - start).max(1) * (applied - start),
            due_bytes: 0,
            is_saving: false,
            is_listed: false,
            has_grown: false,
            on_disk: opened.opening.on_disk,
            is_for_budget: false,
            is_asked: false,
            start,
            durable: applied,
            snapshot_bytes: opened.snapshot.as_ref().map_or(0, S::bytes),
            work: None,
        };
        if let Some(file) = opened.snapshot.take().filter(|content| !content.is_inline()) {
            compactor.work().recorded = Some(file);
        }
        if let Some(first_state) = opened.first_state.take() {
            compactor.work().incoming = Some(first_state);
        }
        compactor.schedule(settings);
        compactor
    }

    pub(super) fn work(&mut self) -> &mut Work<S> {
        self.work.get_or_insert_with(|| {
            let (save_waiters, sending) = Default::default();
            Box::new(Work {
                save_waiters,
                sending,
                incoming: None,
                recorded: None,
                is_suspect: false,
            })
        })
    }

    /// Frees the [`Work`] if it holds nothing.
    pub(super) fn tidy(&mut self) {
        self.work.take_if(|work| {
            work.save_waiters.is_empty()
                && work.sending.is_empty()
                && work.incoming.is_none()
                && work.recorded.is_none()
        });
    }

    /// Counts entries that have been handed to apply. Returns whether a save is due.
    #[inline]
    pub(super) fn grow(&mut self, last: Index, bytes: u64) -> bool {
        (self.handed, self.has_grown) = (last, true);
        self.log_bytes += bytes;
        self.log_bytes >= self.due_bytes && !self.is_saving
    }

    /// Starts the account afresh, because an installed snapshot has replaced the log up to `index`.
    /// Returns how many bytes of log are gone.
    pub(super) fn restart(
        &mut self,
        index: Index,
        snapshot_bytes: u64,
        settings: &LogSettings,
    ) -> u64 {
        let gone = std::mem::take(&mut self.log_bytes);
        (self.start, self.handed, self.durable) = (index, index, index);
        self.snapshot_bytes = snapshot_bytes;
        self.schedule(settings);
        gone
    }

    /// Notes that the log has been cut up to `index`. Returns how many bytes of log are gone.
    pub(super) fn forget_through(&mut self, index: Index) -> u64 {
        if index <= self.start {
            return 0;
        }
        let left = self.log_bytes.min(self.entry_bytes() * (self.handed - index));
        let gone = self.log_bytes - left;
        self.due_bytes = self.due_bytes.saturating_sub(gone);
        (self.start, self.log_bytes) = (index, left);
        gone
    }

    /// Whether the replica is saved by inline snapshots, going by the size of its last one.
    pub(super) fn is_inline(&self, settings: &LogSettings) -> bool {
        !self.on_disk && self.snapshot_bytes <= settings.inline_bytes
    }

    /// Whether a snapshot now would cost less than storing the entries that it replaces.
    pub(super) fn is_cheap_to_save(&self, settings: &LogSettings) -> bool {
        self.is_inline(settings)
            && self.unsaved_bytes() >= self.snapshot_bytes.max(LEAST_CHEAP_BYTES)
    }

    pub(super) fn unsaved_bytes(&self) -> u64 {
        self.entry_bytes() * (self.handed - self.durable)
    }

    /// Sets when the next save is due. A replica whose snapshot is a file gathers at least twice that
    /// file's size in log, so that a large state is not rewritten for a few entries. This is the
    /// expansion factor of section 5.1.2 of the Raft thesis.
    pub(super) fn schedule(&mut self, settings: &LogSettings) {
        let step = match self.on_disk {
            true => settings.snapshot_after_bytes.min(POLL_STEP_BYTES),
            false if self.is_inline(settings) => settings.snapshot_after_bytes,
            false => settings.snapshot_after_bytes.max(self.snapshot_bytes * 2),
        };
        self.due_bytes = self.log_bytes.saturating_add(step);
    }

    /// Returns how far to cut the log, and how many entries before that point a leader keeps for its
    /// followers. An inline snapshot is cheaper to send than a long log, so a replica that has one
    /// keeps nothing for absent followers.
    pub(super) fn plan(&self, settings: &LogSettings, is_for_budget: bool) -> (Index, Retention) {
        let entries = |bytes: u64| bytes / self.entry_bytes();
        let retained =
            if self.is_inline(settings) || is_for_budget { 0 } else { settings.retained_bytes };
        let tail = entries((retained / TAIL_DIVISOR).min(settings.snapshot_after_bytes));
        let least = if self.is_inline(settings) { 0 } else { settings.catch_up_bytes };
        let catch_up = least.max(retained).max(self.snapshot_bytes * 2);
        let retention = Retention { absent: entries(retained), present: entries(catch_up) };
        (self.durable - tail.min(self.durable.0), retention)
    }

    /// The average size of an entry.
    fn entry_bytes(&self) -> u64 {
        (self.log_bytes / (self.handed - self.start).max(1)).max(1)
    }
}
