//! The follower's side of log replication (thesis §3.5).
//!
//! A follower accepts an append only if its log holds the entry that precedes the new ones. It
//! skips the entries that it already has, and truncates its log at the first that conflicts. It
//! acknowledges only what is durable (§3.8), and commits only entries that it has seen to match the
//! log of its current leader.
//!
//! We depart from the thesis in three ways. A success is not answered at once: one reply after the
//! sync covers any number of appends. An append also ties a bond, and a bonded follower runs no
//! election timer. And the log check compares the term's tag too, and stops the replica if a leader
//! differs from a committed entry (see `history.rs`).

use std::sync::Arc;

use super::election::ElectionTimer;
use super::{Address, Group, Role};
use crate::clock::PartitionClock;
use crate::context::Context;
use crate::links::Bond;
use crate::{
    AppendOutcome, Body, Entry, Header, Index, Instant, Membership, NodeId, Position,
    TaggedPosition, TermTag,
};

/// The state that only a follower has. It belongs to one leader in one term.
#[derive(Debug)]
pub(super) struct Following {
    pub(super) leader: Address,
    pub(super) bond: Bond,
    /// When the leader was last heard. While the bond holds, the link keeps this time instead.
    pub(super) heard: Instant,
    /// The log is known to equal this leader's up to here, though it may not be durable yet.
    pub(super) matched: Index,
    /// The index in the last acknowledgement that was sent.
    acknowledged: Index,
    /// The leader has sent something that has not been acknowledged in full.
    owes_reply: bool,
}

impl Group {
    /// Cuts the bond, because the link to the leader has ended. The replica goes on following for
    /// an election timeout from `heard`, so a brief reconnect causes no election.
    pub(super) fn unbond(&mut self, context: &mut Context, heard: Instant) {
        if let Role::Follower(following) = &mut self.role {
            following.bond.cut(&mut context.links, following.leader.node);
            following.heard = following.heard.max(heard);
            let (leader, loyal_until) =
                (following.leader.node, following.heard + context.settings.election_timeout);
            self.schedule_by_rank(context, leader, loyal_until.max(context.now));
        }
    }

    /// Accepts the sender of an append, a standby notice or a snapshot as the leader, and enters
    /// its term. Returns false if the message is to be ignored, as when its term is stale or it is
    /// for an earlier incarnation of the replica.
    pub(super) fn follow(&mut self, context: &mut Context, from: Address, header: Header) -> bool {
        if self.removed || header.to <= self.tombstone || header.to < self.replica {
            return false;
        }
        if header.term < self.term {
            // Only the term in this reply matters: it makes the old leader step down.
            let outcome = AppendOutcome::Matched(Index(0));
            self.sender().send(
                context,
                from,
                Body::AppendReply { outcome, committed: Index(0), vouches: false, worker: None },
            );
            return false;
        }
        if header.term > self.term {
            self.enter_term(context, header.term);
        } else if self.is_taking_over() {
            return false;
        }
        if header.to > self.replica {
            // A blank replica gets its id here. So does one that missed its removal and was added
            // again. That one has forgotten no vote and no entry, so it may keep its log.
            self.adopt_replica_id(header);
        }
        if matches!(self.role, Role::Leaderless | Role::Candidate(_)) {
            self.view_changed = true;
            self.role = Role::Follower(Following {
                leader: from,
                bond: Bond::default(),
                heard: context.now,
                matched: self.committed,
                acknowledged: Index(0),
                owes_reply: false,
            });
        }
        let Role::Follower(following) = &mut self.role else {
            return false;
        };
        following.heard = context.now;
        if !following.bond.holds() {
            self.timer = ElectionTimer::after(context, context.settings.election_timeout);
        }
        true
    }

    /// Ties the bond with the leader. Call this only for a message that keeps its order with the
    /// leader's withdrawal. A snapshot or a bulk append can arrive after the withdrawal, and would
    /// leave this replica with no timer, bonded to a leader that has gone.
    pub(super) fn vouch(&mut self, context: &mut Context) {
        if !self.stalled
            && let Role::Follower(Following { leader, bond, .. }) = &mut self.role
        {
            bond.tie(&mut context.links, leader.node, self.id, self.term);
        }
    }

    /// Handles an append from the current leader: checks that the log holds `previous`, adds
    /// `entries` after it, and takes the leader's commit index. Only a rejection is answered here.
    /// Success is answered by [`acknowledge`](Self::acknowledge).
    pub(super) fn append(
        &mut self,
        context: &mut Context,
        leader: NodeId,
        previous: TaggedPosition,
        entries: Vec<Entry>,
        committed: Index,
    ) {
        self.view_changed |= self.standby.take().is_some();
        if self.is_contradicted_by(context, leader, previous) {
            return;
        }
        // The log check. It is needed only above the commit index: committed entries are the same
        // in every later leader's log, even if they have been compacted here.
        let mut index = previous.position.index;
        if index > self.committed && !self.log.contains(previous) {
            let before_twin = self.log.start_of_twin_term(previous).map(|start| start - 1);
            let at_most =
                Position { index: index.min(before_twin.unwrap_or(index)), ..previous.position };
            let hint =
                self.log.last_possible_match(at_most).unwrap_or(self.log.position(self.committed));
            self.reply(context, AppendOutcome::Rejected { previous: index, hint });
            return;
        }
        let membership = self.log.latest_membership().0;
        let mut last = previous;
        for entry in entries {
            index = index + 1;
            let is_first = entry.term != last.position.term;
            let tag = if is_first { TermTag::of_first(&entry) } else { last.tag };
            last = TaggedPosition { position: Position { term: entry.term, index }, tag };
            if index <= self.log.last() {
                if self.is_contradicted_by(context, leader, last) {
                    return;
                }
                // Only a conflict may truncate the log. A repeated or delayed append must not drop
                // later entries, which may have been acknowledged.
                if index <= self.committed || self.log.contains(last) {
                    continue;
                }
                self.log.truncate(index - 1);
                self.view_changed = true;
            }
            self.clock = PartitionClock::continuing(entry.clock, context.now);
            self.log.push(entry);
        }
        self.view_changed |= self.log.latest_membership().0 != membership;
        self.matched_through(index);
        self.learn_commit(committed);
    }

    /// Handles the leader's notice that this replica is a reserve member of `membership`, and gets
    /// no entries.
    pub(super) fn stand_by(&mut self, context: &mut Context, membership: Arc<Membership>) {
        // Pending reads wait for entries that will not come.
        self.fail_reads(context);
        self.view_changed |= self.standby.as_ref() != Some(&membership);
        self.standby = Some(membership);
        self.matched_through(self.committed);
    }

    /// Records that the log equals the leader's up to `index`, and that the leader is owed a reply.
    pub(super) fn matched_through(&mut self, index: Index) {
        if let Role::Follower(following) = &mut self.role {
            following.matched = following.matched.max(index);
            following.owes_reply = true;
        }
    }

    /// Takes the leader's commit index, but only as far as the logs are known to match. Entries
    /// past the match may be left from another leader, and then are not the ones that committed.
    pub(super) fn learn_commit(&mut self, committed: Index) {
        if let Role::Follower(following) = &self.role {
            self.committed = self.committed.max(committed.min(following.matched));
        }
    }

    /// Tells the leader how far the log is both matched and durable, in one reply for any number of
    /// appends. The reply also waits for the hard state, so that a restart cannot take the replica
    /// back to a term in which an older leader could overwrite those entries.
    pub(super) fn acknowledge(&mut self, context: &mut Context) {
        let Role::Follower(following) = &mut self.role else {
            return;
        };
        let reach = following.matched.min(self.log.durable());
        let has_news = reach == following.matched || reach > following.acknowledged;
        if following.owes_reply && has_news && self.durability.state_is_durable(context) {
            following.acknowledged = reach;
            following.owes_reply = reach < following.matched;
            self.reply(context, AppendOutcome::Matched(reach));
        }
    }

    fn reply(&self, context: &mut Context, outcome: AppendOutcome) {
        if let Role::Follower(following) = &self.role {
            let body = Body::AppendReply {
                outcome,
                committed: self.committed,
                vouches: following.bond.holds(),
                worker: self.apply.takes_entries().then_some(context.worker),
            };
            self.sender().send(context, following.leader, body);
        }
    }
}
