//! What a replica persists, and how it learns that a write is durable (thesis §3.8).
//!
//! Raft needs the term, the vote and the entries on disk before any other replica relies on them. A
//! group never waits for the disk. Each flush adds its changes to the shard's current batch of
//! writes, and the host later reports that batch as synced. Until then the group works on, but
//! holds back the votes, acknowledgements and applies that depend on the batch.
//!
//! We store more than the thesis requires: a summary of the log, so that opening a replica need not
//! read its entries, and now and then the commit index (see [`HardState`]). This file also decides
//! which entries stay in memory.

use super::{Group, Role};
use crate::context::Context;
use crate::{HardState, Index, ReplicationMode, Write, WriteId};

/// Tracks which of a replica's changes have yet to be written, or to become durable.
#[derive(Debug)]
pub(super) struct Durability {
    /// The hard state has changed since it was last written, as by a later term or a vote.
    /// Acknowledgements and applies wait until the change is durable.
    pub(super) state_changed: bool,
    /// The hard state is to be written, though nothing has to wait for that.
    state_wanted: bool,
    /// A command has been handed to the state machine, and no stored hard state shows it as
    /// committed.
    pub(super) has_unsaved_commit: bool,
    /// The commit index in the state that was last written.
    pub(super) saved_commit: Index,
    /// The batch that holds the latest hard state.
    state_written: WriteId,
    /// The last batch that truncated or replaced the log. The sync of an earlier batch says nothing
    /// about the entries that are now at the same indexes.
    rewritten: WriteId,
}

impl Durability {
    pub(super) fn new(context: &Context, is_new: bool, saved_commit: Index) -> Self {
        Self {
            state_changed: is_new,
            state_wanted: false,
            has_unsaved_commit: false,
            saved_commit,
            state_written: context.synced,
            rewritten: context.writing,
        }
    }

    /// Whether every change to the hard state that must be waited for is on disk.
    pub(super) fn state_is_durable(&self, context: &Context) -> bool {
        !self.state_changed && self.state_written <= context.synced
    }
}

impl Group {
    /// Adds the replica's unwritten changes to the current batch, in this order: the hard state, a
    /// truncation or an install, the entries, and a compaction.
    pub(super) fn write(&mut self, context: &mut Context) {
        let before = context.outbox.changes.len();
        let is_awaited =
            std::mem::take(&mut self.durability.state_changed) | self.log.take_summary_changed();
        if is_awaited {
            self.durability.state_written = context.writing;
        }
        if is_awaited | std::mem::take(&mut self.durability.state_wanted) {
            self.durability.has_unsaved_commit = false;
            self.durability.saved_commit = self.committed.min(self.log.durable());
            let state = HardState {
                fingerprint: self.fingerprint,
                replica: self.replica,
                term: self.term,
                vote: self.vote,
                terms: self.log.terms().to_vec(),
                memberships: self.log.memberships().cloned().collect(),
                committed: self.durability.saved_commit,
                clock: self.clock.last(),
                recoveries_at_creation: self.recoveries_at_creation,
                contradiction: self.contradiction.as_deref().copied(),
            };
            context.write(self.id, Write::State(Box::new(state)));
        }
        let id = self.id;
        if self.log.has_rewrite() {
            self.durability.rewritten = context.writing;
            // A lane may have put the dropped entries into this same batch. Its record of where the
            // log ended must go, or the sync could mark the log as durable past its new end.
            context.unsynced.logs.retain(|(group, _)| *group != id);
        }
        self.log.take_writes().for_each(|write| context.write(id, write));
        if context.outbox.changes.len() > before {
            context.unsynced.logs.push((id, self.log.last()));
        }
        self.log.take_compaction().into_iter().for_each(|write| context.write(id, write));
    }

    pub(crate) fn has_unsaved_commit(&self) -> bool {
        self.durability.has_unsaved_commit
    }

    /// Makes the next flush store the commit index, if a command has committed since it was last
    /// stored.
    pub(crate) fn save_commit(&mut self) {
        self.durability.state_wanted |= self.durability.has_unsaved_commit;
    }

    /// Marks the log as durable up to `last`, where it ended when the batch `id` was written. If
    /// the log has been truncated or replaced since, the batch held other entries, and counts for
    /// nothing.
    pub(crate) fn on_synced(&mut self, id: WriteId, last: Index) {
        if id >= self.durability.rewritten && !self.log.has_rewrite() {
            self.log.mark_durable(last);
        }
    }

    /// Drops from memory the durable entries that are not about to be applied or sent. Entries that
    /// only a lagging follower needs are kept while the cache budget allows.
    pub(super) fn trim_cache(&mut self, context: &mut Context) {
        // A reserve member may never learn whether the last entries that it got have committed.
        let mut through = match self.standby {
            Some(_) => self.log.last(),
            None => self.apply.needs_cache_after(&self.log),
        };
        let budget = context.settings.cache_bytes;
        let has_room = context.cached_bytes < budget && self.log.cache_bytes() < budget / 4;
        if has_room {
            through = through.min(self.sent_to_all());
        }
        self.log.evict(through);
        context.cached_bytes = context.cached_bytes + self.log.cache_bytes() - self.counted_bytes;
        self.counted_bytes = self.log.cache_bytes();
    }

    /// The last index that has been sent to every follower in `Replicate` mode. In any other role
    /// than leader, it is the end of the log.
    pub(super) fn sent_to_all(&self) -> Index {
        let Role::Leader(leadership) = &self.role else {
            return self.log.last();
        };
        let streaming = leadership
            .followers
            .iter()
            .filter(|follower| follower.gets_log && follower.mode == ReplicationMode::Replicate);
        streaming.map(|follower| follower.next - 1).fold(self.log.last(), Index::min)
    }

    /// Gives back the memory that only a busy group needs.
    pub(crate) fn shrink(&mut self) {
        self.log.shrink();
        self.callers.shrink();
    }
}
