//! Handing committed entries to the state machine (thesis §3.5), in order and once each.
//!
//! The state machine runs outside this crate, so a group only tracks how far it has *handed* the
//! log to the host. Entries come from the cache, or are fetched from disk if the state machine has
//! fallen behind.
//!
//! The thesis applies an entry once it is committed. We also wait until it is durable on this
//! replica. Otherwise a state machine that stores itself could be ahead of its own log after a
//! crash.

use super::{Group, Role};
use crate::context::Context;
use crate::log::Log;
use crate::{Body, Entry, Event, Fetch, Index, Instant, Payload};

/// A busy follower gathers up to this many bytes of entries before it hands them to its state
/// machine.
const GATHER_BYTES: usize = 4 << 10;

/// How far the log has been handed to the state machine, and what holds up the rest.
#[derive(Debug)]
pub(super) struct ApplyCursor {
    /// The host has been given every entry up to here, though they may not be applied yet.
    pub(super) handed: Index,
    /// The commit index that the host was last told.
    announced: Index,
    /// The state machine's queue is full, so it is given no more entries.
    paused: bool,
    /// The next entries to apply are being read from disk.
    fetching: bool,
    /// When entries were last handed over.
    handed_at: Instant,
    /// The last index of the snapshot that the state machine is restoring, or 0 if it restores
    /// none.
    restoring: Index,
}

impl ApplyCursor {
    pub(super) fn new(applied: Index) -> Self {
        Self {
            handed: applied,
            announced: applied,
            paused: false,
            fetching: false,
            handed_at: Instant::START,
            restoring: Index(0),
        }
    }

    pub(super) fn is_restoring(&self) -> bool {
        self.restoring > Index(0)
    }

    /// Whether entries go to the state machine as soon as they are committed and durable.
    pub(super) fn takes_entries(&self) -> bool {
        !self.paused && !self.fetching
    }

    /// Records that a lane has handed the entries up to `last` to the state machine.
    pub(super) fn skip_to(&mut self, last: Index) {
        (self.handed, self.announced) = (last, last);
    }

    /// The index after which entries should stay in memory for the state machine. A machine that
    /// has fallen behind is fed from disk, so it keeps none there.
    pub(super) fn needs_cache_after(&self, log: &Log) -> Index {
        if self.paused || self.handed + 1 < log.first_cached() { log.last() } else { self.handed }
    }
}

impl Group {
    /// Gives the host the next work for the state machine: an installed snapshot to restore, and
    /// the entries that are committed and durable. A replica that finds its own removal committed
    /// then leaves.
    pub(super) fn hand_to_apply(&mut self, context: &mut Context) {
        if !self.durability.state_is_durable(context) || self.log.durable() < self.log.compacted() {
            return;
        }
        // Only an install puts the start of the log past what has been handed over.
        if self.apply.handed < self.log.compacted() {
            self.apply.handed = self.log.compacted();
            context.emit(self.id, Event::Restore(self.apply.handed));
            // The entries that the snapshot covers are never applied here, so their callers get no
            // reply.
            let handed = self.apply.handed;
            self.abandon(context, |index| index <= handed);
            // A replica may not campaign while it restores. A founder's first state, at index 1, is
            // exempt, or the founder could miss its first election.
            if self.apply.handed > Index(1) {
                self.apply.restoring = self.apply.handed;
                context.emit(self.id, Event::AwaitApply(self.apply.handed));
            }
        }
        if self.may_gather(context) {
            return;
        }
        let from = self.apply.handed + 1;
        let through = self.committed.min(self.log.durable());
        let mut entries = Vec::new();
        if from <= through && self.apply.takes_entries() {
            if from == self.log.first_cached() && through <= self.sent_to_all() {
                entries = self.log.take_cached(through);
            } else if from >= self.log.first_cached() {
                entries = self.log.cached(from, through, usize::MAX).cloned().collect();
            } else {
                self.apply.fetching = true;
                let through = through.min(self.log.first_cached() - 1);
                context.emit(self.id, Event::Fetch(Fetch { from, through, follower: None }));
            }
        }
        if !entries.is_empty() || self.apply.announced < self.committed {
            self.emit_apply(context, entries);
        }
        let has_left = !matches!(self.role, Role::Leader(_)) && through == self.committed;
        if has_left
            && self.log.membership_at(self.committed).has_dropped(context.node, self.replica)
        {
            self.leave(context);
        }
    }

    /// Whether a follower may put off applying, to hand over several entries at once. No caller
    /// waits for a follower's state machine unless there are reads.
    ///
    /// The delay needs no timer. The log has an uncommitted end, so the leader will send again once
    /// that commits, or else the leader will be lost. If full disks keep the end from committing,
    /// only a stale read sees the delay.
    fn may_gather(&self, context: &Context) -> bool {
        matches!(self.role, Role::Follower(_))
            && self.committed < self.log.last()
            && self.log.cache_bytes() < GATHER_BYTES
            && self.log.first_cached() == self.apply.handed + 1
            && context.now - self.apply.handed_at < context.commit_notice_delay
            && self.reads.is_none()
            && self.standby.is_none()
    }

    /// Takes the `entries` that the host has read for `fetch`, and sends or applies them. The list
    /// is empty if they have left the log meanwhile.
    pub(crate) fn on_fetched(&mut self, context: &mut Context, fetch: Fetch, entries: Vec<Entry>) {
        match fetch.follower {
            Some((node, term)) if term == self.term => {
                self.send_fetched(context, node, fetch.from, entries)
            }
            Some(_) => {}
            None => {
                self.apply.fetching = false;
                // After an install the disk may hold other entries at these indexes, or none. And a
                // fetch from before a reopening may reach past what is now known to be committed.
                let is_next =
                    fetch.from == self.apply.handed + 1 && fetch.from > self.log.compacted();
                if is_next && fetch.through <= self.committed.min(self.log.durable()) {
                    self.emit_apply(context, entries);
                }
            }
        }
    }

    /// Handles the host's report that the state machine has applied the log up to `index`. That may
    /// end a restore, and a follower passes it on to its leader.
    pub(crate) fn on_applied(&mut self, context: &mut Context, index: Index) {
        if index >= self.apply.restoring {
            self.apply.restoring = Index(0);
        }
        if let Role::Follower(following) = &self.role {
            self.sender().send(context, following.leader, Body::Applied(index));
        }
    }

    pub(crate) fn pause_apply(&mut self, paused: bool) {
        self.apply.paused = paused;
    }

    fn emit_apply(&mut self, context: &mut Context, entries: Vec<Entry>) {
        let first = self.apply.handed + 1;
        self.apply.handed = self.apply.handed + entries.len() as u64;
        self.apply.announced = self.committed;
        if !entries.is_empty() {
            self.apply.handed_at = context.now;
            self.durability.has_unsaved_commit |= self.apply.handed > self.durability.saved_commit
                && entries.iter().any(|entry| matches!(entry.payload, Payload::Command(_)));
        }
        let callers = self.callers.take_through(self.apply.handed);
        context.emit(self.id, Event::Apply { first, entries, committed: self.committed, callers });
    }
}
