//! When a replica's state is made durable, and how much of its log then goes.
//!
//! The log is cut only up to `durable`: an index that the state machine has flushed, or that a
//! snapshot holds whose record precedes the cut in the journal. Sizes are estimates, from the
//! average entry.

use std::time::Duration;

use consensus::{Header, Instant, Origin, Retention};
use tokio::sync::OwnedSemaphorePermit;

use super::Worker;
use crate::apply::{Opened, Save, Saved, Task, Turn};
use crate::monitor::SNAPSHOT_FAILURES;
use crate::node::group;
use crate::partition::Promise;
use crate::snapshot::{Content, INLINE_BYTES};
use crate::{Config, Error, Index, NodeId, PartitionId, Room};

/// How much log a snapshot that fits in the log's own record waits for.
const INLINE_STEP_BYTES: u64 = 4 << 10;
/// How often an on-disk machine is asked how much it has made durable by itself.
const POLL_STEP_BYTES: u64 = 64 << 10;
/// The least that a leader keeps for a follower that is catching up.
const CATCH_UP_BYTES: u64 = 256 << 20;
/// Every replica keeps this part of the retained log, since it may lead next.
const TAIL_DIVISOR: u64 = 64;
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

/// What is waiting for the state to be saved.
pub(super) enum Want {
    Truncate(Index, Promise<Index>),
    Send(NodeId, Header),
}

/// The part of a [`Compactor`] that an idle replica does not have.
#[derive(Default)]
pub(super) struct Work {
    pub(super) wants: Vec<Want>,
    /// The followers that a snapshot is on its way to.
    pub(super) sending: Vec<NodeId>,
    /// A snapshot that Raft has accepted, until the turn's end.
    pub(super) incoming: Option<Content>,
    /// The stored snapshot failed to arrive somewhere, and may be the reason.
    pub(super) is_suspect: bool,
}

pub(super) struct Compactor {
    pub(super) on_disk: bool,
    /// The entries after `start`, up to `handed`, weigh `log_bytes`.
    start: Index,
    pub(super) handed: Index,
    log_bytes: u64,
    /// The next save is due when `log_bytes` reaches this.
    due_bytes: u64,
    pub(super) durable: Index,
    /// The size of the last snapshot.
    snapshot_bytes: u64,
    /// The snapshot that the log's record names, while it is a file or has yet to be restored.
    pub(super) recorded: Option<Content>,
    pub(super) is_saving: bool,
    /// The save under way is for the node's budget, so no tail is kept.
    is_squeezed: bool,
    pub(super) work: Option<Box<Work>>,
}

/// The log of all of a worker's replicas.
#[derive(Default)]
pub(super) struct LogBudget {
    pub(super) bytes: u64,
    next_sweep: Instant,
}

impl Compactor {
    pub(super) fn new(opened: &Opened, config: &Config, budget: &mut LogBudget) -> Self {
        let (start, last, applied) = match opened.opening.origin {
            Origin::Stored { compacted, last, applied, .. } => (compacted, last, applied),
            _ => Default::default(),
        };
        let mut compactor = Self {
            on_disk: opened.on_disk,
            start,
            handed: applied,
            log_bytes: opened.log_bytes / (last - start).max(1) * (applied - start),
            due_bytes: 0,
            durable: applied,
            snapshot_bytes: opened.snapshot.as_ref().map_or(0, Content::bytes),
            recorded: opened.snapshot.clone().filter(|content| matches!(content, Content::File(_))),
            is_saving: false,
            is_squeezed: false,
            work: (opened.first_state.clone())
                .map(|content| Box::new(Work { incoming: Some(content), ..Work::default() })),
        };
        budget.bytes += compactor.log_bytes;
        compactor.schedule(config);
        compactor
    }

    /// Counts entries that have been handed to apply. Returns whether a save is due.
    pub(super) fn grow(&mut self, last: Index, bytes: usize, budget: &mut LogBudget) -> bool {
        self.handed = last;
        self.log_bytes += bytes as u64;
        budget.bytes += bytes as u64;
        self.log_bytes >= self.due_bytes && !self.is_saving
    }

    /// A snapshot of this size has replaced the log up to `index`.
    pub(super) fn restart(
        &mut self,
        index: Index,
        snapshot_bytes: u64,
        config: &Config,
        budget: &mut LogBudget,
    ) {
        budget.bytes -= std::mem::take(&mut self.log_bytes);
        (self.start, self.handed, self.durable, self.snapshot_bytes) =
            (index, index, index, snapshot_bytes);
        self.schedule(config);
    }

    /// Fails whoever is waiting, and returns the recorded snapshot.
    pub(super) fn end(self, error: &Error, budget: &mut LogBudget) -> Option<Content> {
        budget.bytes -= self.log_bytes;
        for want in self.work.into_iter().flat_map(|work| work.wants) {
            if let Want::Truncate(_, promise) = want {
                promise.settle(Err(error.clone()));
            }
        }
        self.recorded
    }

    fn is_inline(&self) -> bool {
        !self.on_disk && self.snapshot_bytes <= INLINE_BYTES as u64
    }

    fn entry_bytes(&self) -> u64 {
        (self.log_bytes / (self.handed - self.start).max(1)).max(1)
    }

    fn unsaved_bytes(&self) -> u64 {
        self.entry_bytes() * (self.handed - self.durable)
    }

    fn schedule(&mut self, config: &Config) {
        let step = match (self.on_disk, self.is_inline()) {
            (true, _) => config.snapshot_after_bytes.min(POLL_STEP_BYTES),
            (_, true) => config.snapshot_after_bytes.min(INLINE_STEP_BYTES),
            _ => config.snapshot_after_bytes.max(self.snapshot_bytes * 2),
        };
        self.due_bytes = self.log_bytes.saturating_add(step);
    }

    /// How far to cut, and what to keep beyond that for followers. An inline snapshot is cheaper to
    /// send than any log, so none is kept in its place.
    fn plan(&self, config: &Config, is_squeezed: bool) -> (Index, Retention) {
        let entries = |bytes: u64| bytes / self.entry_bytes();
        let retained = if self.is_inline() || is_squeezed { 0 } else { config.retained_log_bytes };
        let tail = entries((retained / TAIL_DIVISOR).min(config.snapshot_after_bytes));
        let catch_up = CATCH_UP_BYTES.max(retained).max(self.snapshot_bytes * 2);
        (
            self.durable - tail.min(self.durable.0),
            Retention { absent: entries(retained), present: entries(catch_up) },
        )
    }

    /// The log has been cut up to `index`.
    pub(super) fn forget_through(&mut self, index: Index, budget: &mut LogBudget) {
        if index > self.start {
            let left = self.log_bytes.min(self.entry_bytes() * (self.handed - index));
            budget.bytes -= self.log_bytes - left;
            self.due_bytes = self.due_bytes.saturating_sub(self.log_bytes - left);
            (self.start, self.log_bytes) = (index, left);
        }
    }
}

impl Worker {
    pub(super) fn on_log_grown(&mut self, id: PartitionId) {
        let compactor = &self.hosted[&id].compactor;

        match compactor.on_disk {
            true if compactor.unsaved_bytes() < self.node.config.snapshot_after_bytes => {
                self.start_save(id, Save::Poll)
            }
            _ => self.make_durable(id),
        }
    }

    /// When all logs together are over their budget, compacts those that hold more than their share.
    ///
    /// So it does on a full disk, where no write may come to prompt it. Then it drops only what is
    /// saved already, since saving takes room.
    pub(super) fn keep_log_in_budget(&mut self) {
        let config = &self.node.config;
        let is_over = self.log_budget.bytes > config.log_bytes / config.workers as u64;
        if !(is_over || self.node.room() != Room::Plenty) || self.now < self.log_budget.next_sweep {
            return;
        }
        self.log_budget.next_sweep = self.now + SWEEP_INTERVAL;
        let share = self.log_budget.bytes / self.hosted.len().max(1) as u64 / 2;
        let mut chosen = Vec::new();
        for (&id, hosted) in &mut self.hosted {
            let compactor = &mut hosted.compactor;
            // A snapshot that is larger than the log would cost more disk than it gives back.
            let least =
                if compactor.on_disk { share } else { share.max(compactor.snapshot_bytes / 2) };
            if compactor.log_bytes <= least || compactor.is_saving {
                continue;
            }
            if compactor.unsaved_bytes() > least && (is_over || compactor.on_disk) {
                compactor.is_squeezed = true;
                chosen.push(id);
            } else {
                // Most of it is saved already, and kept for followers.
                let (through, retention) = compactor.plan(config, true);
                self.shard.compact(id, through, retention);
            }
        }
        for id in chosen {
            if is_over { self.make_durable(id) } else { self.start_save(id, Save::Poll) }
        }
    }

    pub(crate) fn truncate(&mut self, id: PartitionId, index: Index, promise: Promise<Index>) {
        if let Some(hosted) = self.hosted.get_mut(&id) {
            let want = Want::Truncate(index.min(hosted.compactor.handed), promise);
            hosted.compactor.work.get_or_insert_default().wants.push(want);
            self.serve_wants(id, None);
        }
    }

    pub(super) fn make_durable(&mut self, id: PartitionId) {
        if self.hosted[&id].compactor.on_disk {
            self.start_save(id, Save::Flush)
        } else {
            self.take_snapshot(id)
        }
    }

    pub(super) fn take_snapshot(&mut self, id: PartitionId) {
        let is_inline = self.hosted[&id].compactor.is_inline();
        self.start_snapshot(id, if is_inline { Turn::Unlikely } else { Turn::Needed });
    }

    /// The snapshot that was waiting for a turn has one.
    pub(crate) fn on_turn(&mut self, id: PartitionId, turn: OwnedSemaphorePermit) {
        if let Some(hosted) = self.hosted.get_mut(&id) {
            hosted.compactor.is_saving = false;
            self.start_snapshot(id, Turn::Granted(turn));
        }
    }

    fn start_snapshot(&mut self, id: PartitionId, turn: Turn) {
        // There is no metadata while an install waits for its restore, which serves the wants too.
        if let Some(meta) = self.shard.snapshot_meta(id, self.hosted[&id].compactor.handed) {
            self.start_save(id, Save::Snapshot(meta, turn));
        }
    }

    fn start_save(&mut self, id: PartitionId, save: Save) {
        if let Some(hosted) = self.hosted.get_mut(&id).filter(|hosted| !hosted.compactor.is_saving)
        {
            hosted.compactor.is_saving = true;
            hosted.replica.enqueue(Task::Save(save));
        }
    }

    pub(crate) fn on_saved(&mut self, id: PartitionId, saved: Saved) {
        let Some(compactor) = self.hosted.get_mut(&id).map(|hosted| &mut hosted.compactor) else {
            return;
        };
        compactor.is_saving = false;
        let mut fresh = None;
        match saved {
            Saved::Durable(index) => compactor.durable = compactor.durable.max(index),
            // An install has overtaken it.
            Saved::Snapshot(meta, _)
                if self.shard.snapshot_meta(id, meta.position.index).is_none() => {}
            Saved::Snapshot(meta, content) => {
                self.counters.snapshots_taken.increment(1);
                compactor.snapshot_bytes = content.bytes();
                if !compactor.on_disk {
                    compactor.durable = meta.position.index;
                    self.journal
                        .batch
                        .set_snapshot(group(id), &content.record(&meta, compactor.on_disk));
                    let kept = matches!(content, Content::File(_)).then(|| content.clone());
                    if let Some(replaced) = std::mem::replace(&mut compactor.recorded, kept) {
                        self.journal.after_sync(move || replaced.discard());
                    }
                }
                fresh = Some((meta, content));
            }
            Saved::Failed(error) => {
                metrics::counter!(SNAPSHOT_FAILURES).increment(1);
                tracing::warn!(partition = %id, "cannot write a snapshot, so the log is kept: {error}");
                compactor.schedule(&self.node.config);
                return self.fail_wants(
                    id,
                    &Error::failed(format_args!("cannot write a snapshot: {error}")),
                );
            }
        }
        let is_squeezed = std::mem::take(&mut compactor.is_squeezed);
        let (through, retention) = compactor.plan(&self.node.config, is_squeezed);

        compactor.schedule(&self.node.config);
        self.shard.compact(id, through, retention);
        self.serve_wants(id, fresh);
    }

    /// Cuts the log for a caller, whatever followers may need. The state is durable up to `index`.
    pub(super) fn cut(&mut self, id: PartitionId, index: Index, promise: Promise<Index>) {
        let reached = self.shard.compact(id, index, Retention::default());
        self.journal.after_sync(move || promise.settle(Ok(reached)));
    }
}
