//! Log compaction, and the snapshots that repair a follower whose missing entries have been
//! compacted (thesis chapter 5).
//!
//! Each replica compacts its own log, behind a snapshot of an in-memory state machine (§5.1) or
//! behind what an on-disk one has made durable (§5.2). The host makes, stores and moves the
//! snapshots, and `replication.rs` finds out that a follower needs one. This file decides whether a
//! snapshot that arrives replaces the log, and how much log a leader keeps so that its followers
//! need none.
//!
//! In §5.1, a follower whose log already holds a snapshot's last entry drops the entries that the
//! snapshot covers. Ours keeps its whole log and does not install the snapshot.

use std::sync::Arc;

use super::{Address, Group, Role};
use crate::clock::PartitionClock;
use crate::context::Context;
use crate::{Header, Index, NodeId, ReplicationMode, Retention, SnapshotMeta};

impl Group {
    /// Handles a snapshot from the leader on `node`, and returns whether it replaces the log.
    ///
    /// It does not if its last entry is already committed here, or is in the log. Applying the
    /// entries is then cheaper than a restore, and the entries after it must stay because they may
    /// have been acknowledged.
    pub(crate) fn receive_snapshot(
        &mut self,
        context: &mut Context,
        node: NodeId,
        header: Header,
        snapshot: SnapshotMeta,
    ) -> bool {
        let (from, position) = (Address { node, replica: header.from }, snapshot.position);
        if self.is_contradicted()
            || !self.shares_history(context, from, header, None)
            || !self.follow(context, from, header)
            || self.is_contradicted_by(context, node, snapshot.tagged_position())
        {
            return false;
        }
        let installs =
            position.index > self.committed && !self.log.contains(snapshot.tagged_position());
        if installs {
            self.clock = PartitionClock::continuing(snapshot.clock, context.now);
            self.log.install(snapshot, self.committed);
            self.compaction = None;
            self.view_changed = true;
        }
        self.matched_through(position.index);
        self.learn_commit(position.index);
        installs
    }

    /// Handles the end of an attempt to send a snapshot to `node`. The leader goes back to probing,
    /// which shows whether the follower has installed it.
    pub(crate) fn snapshot_sent(&mut self, context: &mut Context, node: NodeId, delivered: bool) {
        let Role::Leader(leadership) = &mut self.role else {
            return;
        };
        let Some(follower) =
            leadership.follower(node).filter(|follower| follower.mode == ReplicationMode::Snapshot)
        else {
            return;
        };
        follower.probe(context, follower.next);
        if !delivered {
            // Pause before the next attempt. The failure also costs a round of catching up, so that
            // a change or a transfer does not wait on failing snapshots for ever.
            follower.must_send = false;
            follower.sent = context.now + context.settings.election_timeout / 2;
            self.catch_ups_of(node).for_each(|catch_up| catch_up.lose_round());
        }
    }

    /// Describes a snapshot that ends at `index`. Returns `None` if the log no longer reaches back
    /// that far, or if the state machine has not been handed that index.
    pub(crate) fn snapshot_meta(&self, index: Index) -> Option<SnapshotMeta> {
        (self.log.compacted()..=self.apply.handed).contains(&index).then(|| SnapshotMeta {
            position: self.log.position(index),
            tag: self.log.tagged_position(index).tag,
            membership: Arc::clone(self.log.membership_at(index)),
            clock: self.clock.last(),
        })
    }

    /// Compacts the log, given that the state machine is durable up to `through`. Entries that a
    /// follower within `retention` still needs are dropped later, once it has them. Returns the
    /// index before the log's first entry.
    pub(crate) fn compact(&mut self, through: Index, retention: Retention) -> Index {
        let goal = through.min(self.apply.handed);
        if goal > self.log.compacted() {
            self.compaction = Some(Box::new((goal, retention)));
            self.cut_prefix(self.needed_by_followers(goal, retention));
        }
        self.log.compacted()
    }

    /// Finishes a compaction that was held back, once no follower needs any of its entries.
    pub(super) fn resume_compaction(&mut self) {
        if let Some(&(goal, retention)) = self.compaction.as_deref()
            && self.needed_by_followers(goal, retention) == goal
        {
            self.compaction = None;
            self.cut_prefix(goal);
        }
    }

    /// The highest index, `goal` at most, up to which the log can be dropped without taking entries
    /// that a follower needs. A follower that is further behind than `retention` allows is not
    /// waited for.
    fn needed_by_followers(&self, goal: Index, retention: Retention) -> Index {
        let Role::Leader(leadership) = &self.role else {
            return goal;
        };
        let compacted = self.log.compacted();
        let needs = leadership.followers.iter().filter(|follower| follower.gets_log).filter_map(
            |follower| {
                // A probe's `next` is a guess, and may be past entries that a broken link has lost.
                // So it is used only if no match within the log is known.
                let is_known = follower.matched >= compacted.max(Index(1));
                let has = if follower.mode == ReplicationMode::Probe && !is_known {
                    follower.next - 1
                } else {
                    follower.matched
                };
                let (has, allowance) = if follower.bond.holds() {
                    (has.max(compacted), retention.present.max(retention.absent))
                } else {
                    (has, retention.absent)
                };
                (compacted <= has && has < goal && goal - has <= allowance).then_some(has)
            },
        );
        needs.fold(goal, Index::min)
    }

    fn cut_prefix(&mut self, through: Index) {
        if through > self.log.compacted() {
            self.log.compact(through);
            // After a restart the partition clock continues from the last entry, and this cut may
            // leave none. A stored snapshot holds a reading of the clock. An on-disk machine stores
            // no snapshot, so the hard state must be written with the reading.
            self.durability.state_changed |= self.on_disk && through == self.apply.handed;
        }
    }
}
