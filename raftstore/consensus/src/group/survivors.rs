//! The question that a stranded replica asks every surviving node before it goes on without a quorum.
//!
//! A survivor may have been away while its group changed members. It would then revive the group as
//! it last knew it, beside the true one. Its own membership cannot tell it whom to ask, so it asks
//! all nodes, as part of each pre-vote. See [`Losses`](crate::Losses) for the election itself.

use std::sync::Arc;

use super::{Address, Group, Role};
use crate::context::Context;
use crate::{
    Body, Event, Header, Losses, Membership, Message, NodeId, Position, ReplicaId, ReplicaSummary,
};

impl Group {
    /// Whether an operator has let this replica go on without a quorum. That covers the replicas
    /// that were stored at the time. One that was made later may be an empty founder of a group that
    /// has long moved on, so it needs an entry from a leader that was itself recovered.
    pub(super) fn is_covered_by_recovery(&self, context: &Context) -> bool {
        self.recoveries_at_creation < context.losses.recoveries
            || Losses::recoveries_by(self.log.last_position().term) > 0
    }

    /// Asks the nodes that have no say in the election, and returns them. The electors need no such
    /// question, since each refuses its vote to a shorter log.
    pub(super) fn ask_other_nodes(
        &self,
        context: &mut Context,
        electors: &[Address],
    ) -> Vec<NodeId> {
        let is_other = |node: &NodeId| {
            *node != context.node
                && !context.losses.nodes.contains(node)
                && electors.iter().all(|elector| elector.node != *node)
        };
        let others: Vec<_> = context.nodes.iter().copied().filter(is_other).collect();
        for &node in &others {
            let to = Address { node, replica: ReplicaId::NONE };
            self.sender().send(context, to, Body::Inquiry(self.log.last_position()));
        }
        others
    }

    pub(super) fn on_inquiry(
        &self,
        context: &mut Context,
        from: Address,
        header: Header,
        last: Position,
    ) {
        let summary = ReplicaSummary {
            fingerprint: self.fingerprint,
            last: self.log.last_position(),
            membership: Arc::clone(self.log.membership()),
        };
        if header.fingerprint != self.fingerprint || !self.tell_if_removed(context, from) {
            answer_inquiry(context, from.node, header, last, Some(summary));
        }
    }

    /// `later` is the membership of a replica on `node` whose log is further on than this one's.
    pub(super) fn on_inquiry_reply(
        &mut self,
        context: &mut Context,
        node: NodeId,
        later: Option<Arc<Membership>>,
    ) {
        // A replica that has itself been removed can never lead. If its last word is that this one
        // is still a member, then this one is what is left of the group.
        let defers_to_us = |later: &Membership| {
            later.member(node).is_none() && later.replica(context.node, self.replica).is_some()
        };
        let stands_down =
            later.is_some_and(|later| later != *self.log.membership() && !defers_to_us(&later));
        let Role::Candidate(candidacy) = &mut self.role else {
            return;
        };
        // Only a pre-vote has unanswered nodes, so this never counts a vote that is not yet durable.
        if !candidacy.unanswered.contains(&node) {
            return;
        }
        if !stands_down {
            candidacy.unanswered.retain(|asked| *asked != node);
            self.count_vote(context, context.node);
        } else {
            self.role = Role::Leaderless;
            if context.conflicts.insert((self.id, node)) {
                context.emit(self.id, Event::Superseded(node));
            }
        }
    }

    /// Names the nodes that a stranded candidate needs and has no link with.
    pub(super) fn report_missing_survivors(&self, context: &mut Context) {
        let Role::Candidate(candidacy) = &self.role else {
            return;
        };
        let electors = self.electors(context);
        let needed = electors.iter().map(|elector| &elector.node).chain(&candidacy.unanswered);
        for &node in needed {
            if !context.links.is_up(node) && context.missed_survivors.insert(node) {
                context.emit(self.id, Event::AwaitsSurvivor(node));
            }
        }
    }
}

/// Tells a stranded replica, whose log ends at `last`, whether this node holds more of its group.
pub(crate) fn answer_inquiry(
    context: &mut Context,
    to: NodeId,
    inquiry: Header,
    last: Position,
    summary: Option<ReplicaSummary>,
) {
    let later = summary.filter(|held| held.fingerprint == inquiry.fingerprint && held.last > last);
    let header = Header { from: ReplicaId::NONE, to: inquiry.from, ..inquiry };
    let body = Body::InquiryReply(later.map(|held| held.membership));
    context.send(to, Message { header, body });
}
