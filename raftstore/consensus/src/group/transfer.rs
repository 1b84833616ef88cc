//! Leadership transfer (thesis §3.10).
//!
//! The leader waits for the successor to catch up, stops taking proposals until all its entries
//! have committed, and then sends `TimeoutNow`. The successor campaigns at once. Its requests are
//! marked as invited, so voters grant them although they have a live leader (§4.2.3). If the leader
//! is still in office an election timeout after it stopped taking proposals, the transfer fails and
//! it resumes.
//!
//! We depart from the thesis in two ways. The successor catches up *before* proposals stop, which
//! keeps the pause short. And it runs a pre-vote first, so a successor that cannot win does not
//! unseat the leader.
//!
//! A leader that a membership change leaves without a vote also steps down here (§4.2.2).

use super::catch_up::{CatchUp, Goal, Verdict};
use super::{Address, Group, Role};
use crate::context::Context;
use crate::{Body, Failure, Instant, NodeId, Ticket};

/// A leadership transfer, while this replica still leads.
#[derive(Debug)]
pub(super) struct Transfer {
    to: NodeId,
    ticket: Ticket,
    stage: Stage,
}

/// How far a transfer has come. While the successor is catching up, the leader still takes
/// proposals.
#[derive(Debug)]
enum Stage {
    CatchingUp(CatchUp),
    /// The leader takes no proposals, until `deadline` at most. `invited` is set once it has sent
    /// `TimeoutNow`.
    Draining {
        deadline: Instant,
        invited: bool,
    },
}

/// A transfer whose leader has stepped down. The former leader waits to see who wins, so that it
/// can answer the caller.
#[derive(Debug)]
pub(super) struct Succession {
    to: NodeId,
    ticket: Ticket,
    deadline: Instant,
}

impl Transfer {
    pub(super) fn is_draining(&self) -> bool {
        matches!(self.stage, Stage::Draining { .. })
    }

    /// The successor's attempt to catch up, if it is on `node` and is still at that stage.
    pub(super) fn catch_up(&mut self, node: NodeId) -> Option<&mut CatchUp> {
        match &mut self.stage {
            Stage::CatchingUp(catch_up) if self.to == node => Some(catch_up),
            _ => None,
        }
    }
}

impl Group {
    /// Starts a transfer to the voter on `to`. With `None`, it picks the bonded voter that has the
    /// most of the log.
    pub(crate) fn transfer(
        &mut self,
        context: &mut Context,
        to: Option<NodeId>,
        ticket: Ticket,
    ) -> Result<(), Failure> {
        let to = to.or_else(|| self.best_successor().map(|address| address.node));
        let Role::Leader(leadership) = &mut self.role else {
            return Err(Failure::NotLeader);
        };
        let to = to.ok_or(Failure::NoSuccessor)?;
        if leadership.transfer.is_some() {
            return Err(Failure::Busy);
        }
        if to == context.node {
            context.finish(self.id, ticket, Ok(()));
            return Ok(());
        }
        let goal = Goal { last: self.log.last(), committed: self.committed };
        let stage = Stage::CatchingUp(CatchUp::new(goal, true, context.now));
        leadership.transfer = Some(Box::new(Transfer { to, ticket, stage }));
        Ok(())
    }

    /// Moves a transfer on, and ends it if it has failed. Also makes a leader that is no longer a
    /// voter step down.
    pub(super) fn drive_transfer(&mut self, context: &mut Context) {
        if let Err(failure) = self.advance_transfer(context)
            && let Role::Leader(leadership) = &mut self.role
            && let Some(transfer) = leadership.transfer.take()
        {
            context.finish(self.id, transfer.ticket, Err(failure));
        }
        // A leader that has lost its vote has taken no proposal since. It steps down once its whole
        // log has committed, and invites a successor so that the group need not wait for a timeout.
        if self.committed == self.log.last() && !self.is_voter(context) {
            if let Some(successor) = self.best_successor() {
                self.sender().send(context, successor, Body::TimeoutNow);
            }
            self.lose_leader(context);
        }
    }

    fn advance_transfer(&mut self, context: &mut Context) -> Result<(), Failure> {
        let sender = self.sender();
        let Role::Leader(leadership) = &mut self.role else {
            return Ok(());
        };
        let Some(transfer) = &mut leadership.transfer else {
            return Ok(());
        };
        let to = transfer.to;
        let last = self.log.last();
        let is_voter = self.log.membership().member(to).is_some_and(|member| member.is_active());
        let follower =
            leadership.followers.iter().find(|follower| follower.address.node == to && is_voter);
        let follower = follower.ok_or(Failure::NotAVoter(to))?;
        if let Stage::CatchingUp(catch_up) = &mut transfer.stage {
            match catch_up.judge(
                context,
                sender,
                follower,
                Goal { last, committed: self.committed },
            ) {
                Verdict::Pending if follower.is_active(context) => return Ok(()),
                Verdict::Pending | Verdict::Failed => return Err(Failure::NotCaughtUp(to)),
                Verdict::CaughtUp => {
                    let deadline = context.now + context.settings.election_timeout;
                    transfer.stage = Stage::Draining { deadline, invited: false };
                }
            }
        }
        match &mut transfer.stage {
            Stage::Draining { deadline, invited } if context.now >= *deadline => {
                return Err(if *invited { Failure::Interrupted } else { Failure::NotCaughtUp(to) });
            }
            Stage::Draining { invited, .. }
                if !*invited && follower.matched == last && self.committed == last =>
            {
                *invited = true;
                sender.send(context, follower.address, Body::TimeoutNow);
            }
            _ => {}
        }
        Ok(())
    }

    /// Starts an invited election, if the invitation is from this replica's own leader. It does not
    /// wait in the shard's queue of campaigns.
    pub(super) fn on_timeout_now(&mut self, context: &mut Context, from: Address) {
        if matches!(&self.role, Role::Follower(following) if following.leader == from)
            && self.may_campaign(context)
        {
            self.lose_leader(context);
            self.start_pre_vote(context, true);
        }
    }

    /// The bonded voter with the highest match index, among those that keep their vote.
    fn best_successor(&self) -> Option<Address> {
        let Role::Leader(leadership) = &self.role else {
            return None;
        };
        let is_active =
            |node| self.log.membership().member(node).is_some_and(|member| member.is_active());
        let voters = leadership
            .followers
            .iter()
            .filter(|follower| follower.bond.holds() && is_active(follower.address.node));
        // Ties are broken by group id, which spreads a node's many groups over its peers.
        let turn =
            |node: NodeId| node.0.wrapping_add(self.id.0) % (leadership.followers.len() as u64 + 1);
        voters
            .max_by_key(|follower| (follower.matched, turn(follower.address.node)))
            .map(|follower| follower.address)
    }

    /// Keeps the ticket of `transfer` open after stepping down, for two election timeouts at most.
    pub(super) fn await_successor(&mut self, context: &mut Context, transfer: &Transfer) {
        self.end_succession(context);
        let deadline = context.now + context.settings.election_timeout * 2;
        self.succession =
            Some(Box::new(Succession { to: transfer.to, ticket: transfer.ticket, deadline }));
    }

    /// Ends the wait for a successor, because `leader` is known to lead. The transfer has succeeded
    /// only if that is the node it was meant for.
    pub(super) fn resolve_succession(&mut self, context: &mut Context, leader: NodeId) {
        match self.succession.take_if(|succession| succession.to == leader) {
            Some(succession) => context.finish(self.id, succession.ticket, Ok(())),
            None => self.end_succession(context),
        }
    }

    pub(super) fn expire_succession(&mut self, context: &mut Context) {
        if self.succession.as_ref().is_some_and(|succession| context.now >= succession.deadline) {
            self.end_succession(context);
        }
    }

    /// Ends the wait for a successor, if there is one, with [`Failure::Interrupted`].
    pub(super) fn end_succession(&mut self, context: &mut Context) {
        if let Some(succession) = self.succession.take() {
            context.finish(self.id, succession.ticket, Err(Failure::Interrupted));
        }
    }
}
