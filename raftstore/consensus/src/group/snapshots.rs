//! Compaction, and the snapshots that repair a follower whose entries have been compacted.
//!
//! The host makes, stores and moves the snapshots. This file decides when one is needed, whether one
//! that arrives replaces the log, and how much log to keep so that none is.

use std::sync::Arc;

use super::{Address, Group, Role};
use crate::clock::PartitionClock;
use crate::context::Context;
use crate::{Header, Index, NodeId, ReplicationMode, Retention, SnapshotMeta};

impl Group {
    /// Returns whether the snapshot replaces the log. If the log already has its last entry, the
    /// entries are the cheaper way there, and those after it may have been acknowledged.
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
            // Wait before the next try, and do not let a request wait on such tries for ever.
            follower.nudge = false;
            follower.sent = context.now + context.settings.election_timeout / 2;
            self.catch_ups_of(node).for_each(|catch_up| catch_up.lose_round());
        }
    }

    /// Where a snapshot that ends at `index` stands, if the log still reaches back that far.
    pub(crate) fn snapshot_meta(&self, index: Index) -> Option<SnapshotMeta> {
        (self.log.compacted()..=self.apply.handed).contains(&index).then(|| SnapshotMeta {
            position: self.log.position(index),
            tag: self.log.tagged_position(index).tag,
            membership: Arc::clone(self.log.membership_at(index)),
            clock: self.clock.last(),
        })
    }

    /// The state machine is durable up to `through`. Drops as much of the log as `retention` allows,
    /// and the rest once the followers have it. Returns the index before the log's first entry.
    pub(crate) fn compact(&mut self, through: Index, retention: Retention) -> Index {
        let goal = through.min(self.apply.handed);
        if goal > self.log.compacted() {
            self.compaction = Some(Box::new((goal, retention)));
            self.cut_prefix(self.needed_by_followers(goal, retention));
        }
        self.log.compacted()
    }

    pub(super) fn resume_compaction(&mut self) {
        if let Some(&(goal, retention)) = self.compaction.as_deref()
            && self.needed_by_followers(goal, retention) == goal
        {
            self.compaction = None;
            self.cut_prefix(goal);
        }
    }

    /// The point, `goal` at most, after which some follower within its allowance needs the log.
    fn needed_by_followers(&self, goal: Index, retention: Retention) -> Index {
        let Role::Leader(leadership) = &self.role else {
            return goal;
        };
        let compacted = self.log.compacted();
        let needs = leadership.followers.iter().filter(|follower| follower.gets_log).filter_map(
            |follower| {
                // A probe is a guess, which may be past entries that a broken link has lost.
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
            // The partition clock is continued from the last entry, and none may be left. A stored
            // snapshot holds a reading of it. Where there is none, the hard state has to.
            self.durability.state_changed |= self.on_disk && through == self.apply.handed;
        }
    }
}
