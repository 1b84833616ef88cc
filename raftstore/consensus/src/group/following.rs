//! The follower's side of replication.
//!
//! A follower acknowledges only what is durable, and commits only what it has seen to match the log
//! of the leader that it follows now.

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

#[derive(Debug)]
pub(super) struct Following {
    pub(super) leader: Address,
    pub(super) bond: Bond,
    /// When the leader was last heard. While the bond holds, the link keeps this time instead.
    pub(super) heard: Instant,
    /// The log is this leader's up to here, though maybe not durably yet.
    pub(super) matched: Index,
    acknowledged: Index,
    owes_reply: bool,
}

impl Group {
    /// The link to the leader has ended. The leader keeps this follower's loyalty for an election
    /// timeout from `heard`, so a brief reconnect causes no election.
    pub(super) fn unbond(&mut self, context: &mut Context, heard: Instant) {
        if let Role::Follower(following) = &mut self.role {
            following.bond.cut(&mut context.links, following.leader.node);
            following.heard = following.heard.max(heard);
            let (leader, loyal_until) =
                (following.leader.node, following.heard + context.settings.election_timeout);
            self.line_up(context, leader, loyal_until.max(context.now));
        }
    }

    /// Takes the sender of a leader's message as the leader. Returns false if it is not.
    pub(super) fn follow(&mut self, context: &mut Context, from: Address, header: Header) -> bool {
        if self.removed || header.to <= self.tombstone || header.to < self.replica {
            return false;
        }
        if header.term < self.term {
            // Only the term matters here: it makes the old leader step down.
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
            // again: it has kept every promise, so it may keep its log too.
            self.take_name(header);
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

    /// Bonds with the leader. Only a message that keeps its order with the leader's withdrawal may
    /// lead here: a snapshot or a bulk append can arrive after it.
    pub(super) fn vouch(&mut self, context: &mut Context) {
        if !self.stalled
            && let Role::Follower(Following { leader, bond, .. }) = &mut self.role
        {
            bond.tie(&mut context.links, leader.node, self.id, self.term);
        }
    }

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
        // Committed entries are the same in every later leader's log, even if compacted here.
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

    pub(super) fn stand_by(&mut self, context: &mut Context, membership: Arc<Membership>) {
        // The entries that they wait for will not come.
        self.fail_reads(context);
        self.view_changed |= self.standby.as_ref() != Some(&membership);
        self.standby = Some(membership);
        self.matched_through(self.committed);
    }

    /// The log is known to be the leader's up to `index`, and the leader is to be told.
    pub(super) fn matched_through(&mut self, index: Index) {
        if let Role::Follower(following) = &mut self.role {
            following.matched = following.matched.max(index);
            following.owes_reply = true;
        }
    }

    /// Entries past the match may be left from another leader, so they are not the committed ones.
    pub(super) fn learn_commit(&mut self, committed: Index) {
        if let Role::Follower(following) = &self.role {
            self.committed = self.committed.max(committed.min(following.matched));
        }
    }

    /// Tells the leader how far the log is durably its own, once for any number of appends.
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
