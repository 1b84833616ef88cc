//! Handing a replica's changes to the host's disk, and learning which of them are durable.

use super::{Group, Role};
use crate::context::Context;
use crate::{HardState, Index, ReplicationMode, Write, WriteId};

#[derive(Debug)]
pub(super) struct Durability {
    /// The id, the term or the vote is not the one last written.
    pub(super) state_changed: bool,
    /// The hard state is to be written, though nothing has to wait for that.
    state_wanted: bool,
    /// A command has been handed to apply that no stored state shows to be committed.
    pub(super) has_unsaved_commit: bool,
    /// The commit index in the state that was last written.
    pub(super) saved_commit: Index,
    /// The batch that holds the latest hard state.
    state_written: WriteId,
    /// The last batch that dropped entries. Earlier ones say nothing about the entries now at the
    /// same indexes.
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

    pub(super) fn state_is_durable(&self, context: &Context) -> bool {
        !self.state_changed && self.state_written <= context.synced
    }
}

impl Group {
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
            // A lane may have put the entries that are now dropped into this same batch.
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

    /// Has the next flush store the commit index, if a command has committed since it last did.
    pub(crate) fn save_commit(&mut self) {
        self.durability.state_wanted |= self.durability.has_unsaved_commit;
    }

    /// The batch `id` is durable. When it was written the log ended at `last`.
    pub(crate) fn on_synced(&mut self, id: WriteId, last: Index) {
        if id >= self.durability.rewritten && !self.log.has_rewrite() {
            self.log.mark_durable(last);
        }
    }

    /// Keeps in memory only the entries that are about to be applied or sent.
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

    /// The last entry that no follower is waiting to be streamed.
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
