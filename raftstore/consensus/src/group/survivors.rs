//! The *inquiry*: what a stranded replica asks every surviving node before it goes on without a
//! quorum. The thesis leaves the loss of a majority to an administrator (§3.8), and has no such
//! step.
//!
//! A survivor may have been away while its group changed members. It would then revive the group as
//! it last knew it, beside the true one. Its own membership cannot tell it whom to ask, so with
//! each pre-vote it asks all nodes whether they hold a later one. See [`crate::losses`] for the
//! election itself.

use std::sync::Arc;

use super::{Address, Group, Role};
use crate::context::Context;
use crate::{
    Body, Event, Header, Losses, Membership, Message, NodeId, Position, ReplicaId, ReplicaSummary,
};

impl Group {
    /// Whether an operator's recovery lets this replica go on without a quorum.
    ///
    /// A recovery covers the replicas that were stored at the time. One that was created later may
    /// be an empty founder of a group that has long moved on. It is covered only once it holds an
    /// entry from a term that followed a recovery.
    pub(super) fn is_covered_by_recovery(&self, context: &Context) -> bool {
        self.recoveries_at_creation < context.losses.recoveries
            || Losses::recoveries_by(self.log.last_position().term) > 0
    }

    /// Sends an inquiry to each surviving node that is not among the `electors`, and returns those
    /// nodes. The electors need none, since each refuses its vote to a log that is behind its own.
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

    /// Answers the inquiry of a stranded replica whose log ends at `last`. If that replica has been
    /// removed, it is told so instead.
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

    /// Handles the answer of `node` to an inquiry. `later` is the latest membership of its replica,
    /// if that replica's log is more up to date than this one's. If the membership differs from
    /// this replica's, the group has moved on, and the candidate stands down.
    pub(super) fn on_inquiry_reply(
        &mut self,
        context: &mut Context,
        node: NodeId,
        later: Option<Arc<Membership>>,
    ) {
        // There is one exception. A replica that has itself been removed can never lead. If its
        // latest membership still lists this replica, then this replica is what is left of the
        // group.
        let defers_to_us = |later: &Membership| {
            later.member(node).is_none() && later.replica(context.node, self.replica).is_some()
        };
        let stands_down =
            later.is_some_and(|later| later != *self.log.membership() && !defers_to_us(&later));
        let Role::Candidate(candidacy) = &mut self.role else {
            return;
        };
        // Only a pre-vote has unanswered nodes. So the call to `count_vote` below never counts the
        // candidate's own real vote, which may not be durable yet.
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

    /// Reports each node that a stranded candidate needs and has no link with. A shard reports a
    /// node once.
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

/// Tells a stranded replica, whose log ends at `last`, whether this node holds a more up-to-date
/// log of the same founding. `summary` describes the node's replica, if it has one.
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
