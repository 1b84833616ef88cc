//! Handing leadership over: catch the successor up, stop taking proposals until all have committed,
//! and invite it to campaign.
//!
//! The successor runs a pre-vote first, so one that cannot win does not unseat the leader.

use super::catch_up::{CatchUp, Goal, Verdict};
use super::{Address, Group, Role};
use crate::context::Context;
use crate::{Body, Failure, Instant, NodeId, Ticket};

#[derive(Debug)]
pub(super) struct Transfer {
    to: NodeId,
    ticket: Ticket,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    CatchingUp(CatchUp),
    /// Proposals wait, until the deadline at most.
    Draining {
        deadline: Instant,
        invited: bool,
    },
}

/// A transfer whose leader has stepped down, and waits to see who won.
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

    pub(super) fn catch_up(&mut self, node: NodeId) -> Option<&mut CatchUp> {
        match &mut self.stage {
            Stage::CatchingUp(catch_up) if self.to == node => Some(catch_up),
            _ => None,
        }
    }
}

impl Group {
    /// Hands over to `to`; with `None`, to the voter that is furthest on.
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

    pub(super) fn drive_transfer(&mut self, context: &mut Context) {
        if let Err(failure) = self.advance_transfer(context)
            && let Role::Leader(leadership) = &mut self.role
            && let Some(transfer) = leadership.transfer.take()
        {
            context.finish(self.id, transfer.ticket, Err(failure));
        }
        // A leader that has lost its vote has taken no proposal since, and leaves with the commit.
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

    pub(super) fn on_timeout_now(&mut self, context: &mut Context, from: Address) {
        if matches!(&self.role, Role::Follower(following) if following.leader == from)
            && self.may_campaign(context)
        {
            self.lose_leader(context);
            self.start_pre_vote(context, true);
        }
    }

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
        // Rotating by group id spreads a node's many groups over peers that are equally far on.
        let turn =
            |node: NodeId| node.0.wrapping_add(self.id.0) % (leadership.followers.len() as u64 + 1);
        voters
            .max_by_key(|follower| (follower.matched, turn(follower.address.node)))
            .map(|follower| follower.address)
    }

    pub(super) fn await_successor(&mut self, context: &mut Context, transfer: &Transfer) {
        self.end_succession(context);
        let deadline = context.now + context.settings.election_timeout * 2;
        self.succession =
            Some(Box::new(Succession { to: transfer.to, ticket: transfer.ticket, deadline }));
    }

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

    pub(super) fn end_succession(&mut self, context: &mut Context) {
        if let Some(succession) = self.succession.take() {
            context.finish(self.id, succession.ticket, Err(Failure::Interrupted));
        }
    }
}
