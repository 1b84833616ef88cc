//! A replica's side of a [lane](crate::lane): when it may join one, and how it takes back what the
//! lane has done in its name.
//!
//! A lane extends the batching of thesis §10.2.2 across groups. A run stands for an append, a
//! lane's acknowledgement for a successful reply, and its watermark for the commit index. The lane
//! knows no other rule of Raft, so a group joins only while it has nothing to do but replicate.
//!
//! While a group is in a lane, its own log ends early: the lane holds the entries that it has not
//! yet *released* to the state machine. [`Group::absorb_released`] accounts for the released entries.
//! When the group leaves, [`Group::take_over`] gives it the others, and
//! [`Group::resume_after_lane`] restarts ordinary replication.

use super::{Group, Role};
use crate::clock::PartitionClock;
use crate::context::{Context, PeerShard};
use crate::lane::{Follower, Route, TailState};
use crate::{
    AppendOutcome, Body, CallerId, Entry, Index, Message, NodeId, Position, Run, TaggedPosition,
    WriteId,
};

impl Group {
    /// The followers that a lane would have to serve, or `None` unless this replica leads and has
    /// nothing to do but replicate. Members with no link are left out, since a new link takes the
    /// group out of its lane.
    pub(crate) fn lane_route(&self, context: &Context) -> Option<Route> {
        let Role::Leader(leadership) = &self.role else {
            return None;
        };
        let (changed, membership) = self.log.latest_membership();
        let is_steady = leadership.change.is_none()
            && leadership.transfer.is_none()
            && leadership.is_established(self.committed)
            && *changed <= self.committed
            && self.is_voter(context);
        let is_free = !self.reserved && context.now >= leadership.lane_after;
        if !(is_steady && is_free && self.log.is_written() && self.is_fit_for_lane(context)) {
            return None;
        }
        let mut followers = smallvec::SmallVec::new();
        for follower in &leadership.followers {
            let node = follower.address.node;
            if !context.links.is_up(node) {
                continue;
            }
            if !follower.bond.holds() || !follower.has_answered || follower.must_send {
                return None;
            }
            if follower.gets_log {
                let is_ready =
                    follower.matched >= leadership.first && follower.is_up_to_date(self.log.last());
                let shard = PeerShard { node, worker: follower.worker.filter(|_| is_ready)? };
                followers.push(Follower { shard, votes: membership.member(node)?.votes() });
            }
        }
        let voters = membership.members().iter().filter(|member| member.votes()).count();
        Route::new(followers, voters)
    }

    /// Whether `run`, from the node `leader`, continues this follower's log. This is Raft's log
    /// check for a group's first run. If it passes, the replica's pending writes are queued, so
    /// that they reach the journal ahead of the run.
    ///
    /// A bond is tied before the logs are compared, so the bond alone is not enough. The log must
    /// be known to match the leader's to its very end, and that end must be of the run's term.
    pub(crate) fn accept_run(&mut self, context: &mut Context, leader: NodeId, run: &Run) -> bool {
        let Role::Follower(following) = &self.role else {
            return false;
        };
        let previous = Position { term: run.term, index: run.first - 1 };
        let accepts = following.leader.node == leader
            && following.bond.holds()
            && self.term == run.term
            && following.matched == self.log.last()
            && self.log_end() == TaggedPosition { position: previous, tag: run.tag }
            && self.standby.is_none()
            && self.is_fit_for_lane(context);
        if accepts {
            self.write(context);
        }
        accepts
    }

    /// Checks the conditions for a lane that are the same on leaders and followers. A lane counts
    /// one simple majority, writes nothing but commands, and gives them straight to the state
    /// machine.
    fn is_fit_for_lane(&self, context: &Context) -> bool {
        !self.log.membership().is_joint()
            && !self.log.has_structural_write()
            && self.durability.state_is_durable(context)
            && self.apply.takes_entries()
    }

    pub(crate) fn log_end(&self) -> TaggedPosition {
        self.log.tagged_position(self.log.last())
    }

    pub(crate) fn clock(&self) -> PartitionClock {
        self.clock
    }

    /// Whether the replica can handle the message without leaving its lane. Such a message does not
    /// depend on where the log ends, and changes neither the term, nor the role, nor the log.
    pub(crate) fn handles_in_lane(&self, Message { header, body }: &Message) -> bool {
        let is_routine = matches!(
            body,
            Body::AppendReply { outcome: AppendOutcome::Matched(_), vouches: true, .. }
                | Body::Confirm(_)
                | Body::Confirmed(_)
                | Body::ReadIndex(_)
                | Body::ReadIndexReply(..)
        );
        is_routine && header.term == self.term && header.fingerprint == self.fingerprint
    }

    /// Whether the state machine has been handed every entry that the replica holds outside its
    /// lane.
    pub(crate) fn is_drained(&self) -> bool {
        self.apply.handed == self.log.last()
    }

    /// Whether the replica must be told when its lane releases a run: it has entries of its own
    /// that must be applied first, or a read waits for entries.
    pub(crate) fn watches_lane(&self) -> bool {
        !self.is_drained() || self.awaits_entries()
    }

    /// Commits the replica's whole log. Call this only when a run that follows that log has
    /// committed, which commits everything before it.
    pub(crate) fn commit_all(&mut self) {
        self.committed = self.log.last();
    }

    /// Moves the log's end, the commit index and the apply cursor past the entries that the lane
    /// has released. The entries that it has not released stay unknown to the group.
    pub(crate) fn absorb_released(&mut self, context: &mut Context, tail: &TailState) {
        self.clock = tail.clock;
        if tail.released > self.log.last() {
            self.log.skip_to(tail.released);
            self.apply.skip_to(tail.released);
            self.committed = tail.released;
            self.durability.has_unsaved_commit = true;
        }
        self.count_lane_progress(context, tail);
    }

    /// Adds to the log the entries that a lane has put in the batch `write` and has not released,
    /// with their callers. They count as durable once that batch is.
    pub(crate) fn take_over(
        &mut self,
        context: &mut Context,
        write: WriteId,
        entries: impl Iterator<Item = (Entry, Option<CallerId>)>,
    ) {
        for (entry, caller) in entries {
            self.log.push_written(entry);
            caller.into_iter().for_each(|caller| self.callers.push(self.log.last(), caller));
        }
        match context.waiting_for(write) {
            Some(batch) => batch.logs.push((self.id, self.log.last())),
            None => self.log.mark_durable(self.log.last()),
        }
    }

    /// Resumes ordinary replication, once the replica has left its lane and holds its whole log
    /// again. The lane's answers no longer reach the group, so a leader asks each follower that may
    /// lack something.
    pub(crate) fn resume_after_lane(&mut self, context: &mut Context, tail: &TailState) {
        self.count_lane_progress(context, tail);
        if let Role::Leader(leadership) = &mut self.role {
            for (node, _) in &tail.matched {
                let follower = leadership.follower(*node).expect("the members have not changed");
                follower.must_send |= follower.committed < self.log.last();
            }
        }
    }

    /// Handles an exception: the follower on `node` has refused this group's runs, or no longer
    /// vouches for them. It may have missed their commit too, so the leader sends it an append. The
    /// group stays out of lanes for a heartbeat.
    pub(crate) fn on_exception(&mut self, context: &Context, node: NodeId) {
        if let Role::Leader(leadership) = &mut self.role {
            leadership.lane_after = context.now + context.settings.heartbeat;
            if let Some(follower) = leadership.follower(node) {
                follower.committed = Index(0);
                follower.must_send = true;
            }
        }
    }

    /// Updates a leader's progress records, or a follower's match, with what the lane has
    /// replicated.
    fn count_lane_progress(&mut self, context: &mut Context, tail: &TailState) {
        let last = self.log.last();
        match &mut self.role {
            Role::Leader(leadership) => {
                for &(node, matched) in &tail.matched {
                    let follower = leadership.follower(node).expect("the members have not changed");
                    follower.next = last + 1;
                    follower.sent = context.now;
                    follower.acknowledge(context, matched.min(last));
                    follower.committed = follower.committed.max(tail.announced);
                }
            }
            Role::Follower(following) => following.matched = last,
            Role::Leaderless | Role::Candidate(_) => {}
        }
    }
}
