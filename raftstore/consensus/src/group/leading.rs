//! Leading: taking office, proposals, the commit rule, the quorum check, and stepping down.

use std::time::Duration;

use smallvec::SmallVec;

use super::changes::Change;
use super::progress::Progress;
use super::transfer::Transfer;
use super::{Address, Group, Role};
use crate::context::Context;
use crate::links::Traffic;
use crate::{
    Body, CallerId, Command, Elapsed, Entry, Failure, Index, Instant, NodeId, Payload, Proposal,
    ReplicationMode,
};

/// While a state machine waits for some time to come, its log is never silent for longer than this.
/// A restart continues the partition clock from the last entry, so this bounds the time that it loses.
const TICK_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Leadership {
    /// Every other member, in order of node id.
    pub(super) followers: SmallVec<[Progress; 2]>,
    /// The index of this term's first entry.
    pub(super) first: Index,
    /// The group joins no lane before this, because a follower has lately refused its runs.
    pub(super) lane_after: Instant,
    pub(super) change: Option<Box<Change>>,
    pub(super) transfer: Option<Box<Transfer>>,
}

impl Leadership {
    pub(super) fn progress(&self, node: NodeId) -> Option<&Progress> {
        self.position(node).map(|at| &self.followers[at])
    }

    pub(super) fn follower(&mut self, node: NodeId) -> Option<&mut Progress> {
        self.position(node).map(|at| &mut self.followers[at])
    }

    /// The follower at `address`. An earlier replica on the same node does not speak for it.
    pub(super) fn replica(&mut self, address: Address) -> Option<&mut Progress> {
        self.follower(address.node).filter(|follower| follower.address == address)
    }

    /// Until it has committed an entry of its own, a leader may not know all that is committed.
    pub(super) fn is_established(&self, committed: Index) -> bool {
        committed >= self.first
    }

    /// Whether `node` is the leader itself, or a follower that passes `test`.
    pub(super) fn counts(
        &self,
        context: &Context,
        node: NodeId,
        test: impl Fn(&Progress) -> bool,
    ) -> bool {
        node == context.node || self.progress(node).is_some_and(test)
    }

    fn position(&self, node: NodeId) -> Option<usize> {
        self.followers.binary_search_by_key(&node, |follower| follower.address.node).ok()
    }
}

impl Group {
    pub(super) fn become_leader(&mut self, context: &mut Context) {
        let first = self.append_own(context, Payload::Tick(context.wall_clock));
        let leadership = Leadership {
            followers: SmallVec::new(),
            first,
            lane_after: Instant::START,
            change: None,
            transfer: None,
        };
        self.role = Role::Leader(Box::new(leadership));
        self.standby = None;
        self.view_changed = true;
        self.track_members(context);
        if self.is_stranded(context) {
            let salvaged = context.losses.salvage(self.log.membership(), context.node);
            self.append_membership(context, salvaged);
        }
    }

    /// Makes the followers those of the latest membership. Each new one is taken to have all but the
    /// last entry: that is usually so after an election, and a wrong guess costs one round trip.
    pub(super) fn track_members(&mut self, context: &mut Context) {
        let sender = self.sender();
        let Role::Leader(leadership) = &mut self.role else {
            return;
        };
        let membership = self.log.membership();
        leadership.followers.retain_mut(|follower| {
            let Some(member) = membership.replica(follower.address.node, follower.address.replica)
            else {
                follower.reset(context);
                sender.send(context, follower.address, Body::Withdraw);
                return false;
            };
            if std::mem::replace(&mut follower.gets_log, member.gets_log()) != member.gets_log()
                || !follower.gets_log
            {
                follower.informed = false;
                follower.probe(context, self.log.last());
            }
            true
        });
        let missing = membership.members().iter().filter(|member| member.node != context.node);
        let missing: Vec<_> =
            missing.filter(|member| leadership.progress(member.node).is_none()).collect();
        leadership.followers.reserve_exact(missing.len());
        for member in missing {
            let is_linked = context.links.is_up(member.node);
            let mode = if is_linked { ReplicationMode::Replicate } else { ReplicationMode::Probe };
            leadership.followers.push(Progress::new(member, self.log.last(), mode, context.now));
        }
        leadership.followers.sort_by_key(|follower| follower.address.node);
    }

    pub(crate) fn propose(
        &mut self,
        context: &Context,
        proposal: Proposal,
        caller: CallerId,
    ) -> Result<(), Proposal> {
        if !self.takes_proposals(context) {
            return Err(proposal);
        }
        let Proposal { request, data } = proposal;
        let command = Command { time: context.wall_clock, request, data };
        let index = self.append_own(context, Payload::Command(command));
        self.callers.push(index, caller);
        Ok(())
    }

    /// Whether a large command would soon be on its way to a quorum. An entry can never be taken
    /// back, so one that would only queue is better left outside the log, where it can time out.
    pub(crate) fn has_room_for_large(&self, context: &Context) -> bool {
        let Role::Leader(leadership) = &self.role else {
            return true;
        };
        let is_free = |follower: &Progress| {
            !follower.queued && context.links.has_room(follower.address.node, Traffic::Bulk)
        };
        self.reserved
            || (self.log.weight_after(self.committed) < context.settings.window_bytes / 2
                && self.log.membership().agreed(|node| leadership.counts(context, node, is_free)))
    }

    /// When a leader is to append a tick: once the state machine's wake has come, or the log has been
    /// silent for long.
    pub(crate) fn tick_due(&self, wake: Elapsed) -> Option<Instant> {
        let silent_until = self.clock.moment_of(self.clock.last()) + TICK_INTERVAL;
        matches!(self.role, Role::Leader(_)).then(|| self.clock.moment_of(wake).min(silent_until))
    }

    /// Appends a tick, or returns when to try again.
    pub(crate) fn tick(&mut self, context: &Context) -> Option<Instant> {
        if !self.takes_proposals(context) {
            return Some(context.now + context.settings.heartbeat);
        }
        self.append_own(context, Payload::Tick(context.wall_clock));
        None
    }

    pub(super) fn append_own(&mut self, context: &Context, payload: Payload) -> Index {
        self.log.push(Entry { term: self.term, clock: self.clock.stamp(context.now), payload })
    }

    /// A leader that is handing over takes nothing new, so that it leaves nothing in doubt.
    pub(super) fn takes_proposals(&self, context: &Context) -> bool {
        let Role::Leader(leadership) = &self.role else {
            return false;
        };
        self.is_voter(context)
            && !leadership.transfer.as_ref().is_some_and(|transfer| transfer.is_draining())
    }

    pub(super) fn is_voter(&self, context: &Context) -> bool {
        self.log
            .membership()
            .replica(context.node, self.replica)
            .is_some_and(|member| member.votes())
    }

    /// A leader's part of a flush.
    pub(super) fn lead(&mut self, context: &mut Context) {
        if matches!(self.role, Role::Leader(_)) {
            self.advance_commit(context);
            self.drive_membership(context);
            self.replicate(context);
            self.drive_transfer(context);
        }
    }

    /// The leader counts itself only for what is durable. An entry of an earlier term can be on a
    /// majority and still be overwritten, so it commits only beneath one of this term.
    fn advance_commit(&mut self, context: &mut Context) {
        let Role::Leader(leadership) = &mut self.role else {
            return;
        };
        if self.committed == self.log.last() {
            return;
        }
        let agreed = self.log.membership().agreed(|node| match leadership.progress(node) {
            Some(follower) => follower.matched,
            None => self.log.durable(),
        });
        if agreed > self.committed && agreed >= leadership.first {
            // A new leader with no commands has no append coming that would carry its commit index.
            if self.log.last() == leadership.first {
                let followers = leadership.followers.iter_mut();
                followers.for_each(|follower| follower.nudge |= follower.gets_log);
            }
            let before = std::mem::replace(&mut self.committed, agreed);
            self.dismiss_removed(context, before);
        }
    }

    pub(super) fn leader_timer(
        &self,
        context: &Context,
        leadership: &Leadership,
    ) -> Option<Instant> {
        let is_bonded = |node| leadership.counts(context, node, |follower| follower.bond.holds());
        let is_busy = leadership.change.is_some() || leadership.transfer.is_some();
        let followers = leadership.followers.iter();
        // With no quorum of bonds, the quorum is checked whenever another follower falls silent.
        let check = (!self.log.membership().agreed(is_bonded)).then(|| {
            let is_active = |node| leadership.counts(context, node, |it| it.is_active(context));
            let unbonded = followers.clone().filter(|follower| !follower.bond.holds());
            let next =
                unbonded.map(|it| it.silent_at(context)).filter(|at| *at > context.now).min();
            next.filter(|_| self.log.membership().agreed(is_active)).unwrap_or(context.now)
        });
        let retries = followers
            .filter_map(|follower| follower.retry_at(context, self.log.last(), self.committed));
        retries.chain(check).chain(is_busy.then(|| context.now + context.settings.heartbeat)).min()
    }

    pub(super) fn on_leader_timer(&mut self, context: &mut Context) {
        let Role::Leader(leadership) = &mut self.role else {
            return;
        };
        let is_active =
            |node| leadership.counts(context, node, |follower| follower.is_active(context));
        if !self.log.membership().agreed(is_active) {
            self.lose_leader(context);
            return;
        }
        for follower in &mut leadership.followers {
            if follower
                .retry_at(context, self.log.last(), self.committed)
                .is_some_and(|at| at <= context.now)
            {
                let unanswered = follower.unanswered.saturating_add(1);
                if !follower.is_active(context) {
                    // A replica that is not there must not keep the link's window from the others.
                    follower.reset(context);
                }
                follower.unanswered = unanswered;
                follower.nudge = true;
            }
        }
    }

    /// Ends a leadership that has been taken out of the role.
    pub(super) fn step_down(&mut self, context: &mut Context, leadership: Leadership) {
        for mut follower in leadership.followers {
            follower.reset(context);
            self.sender().send(context, follower.address, Body::Withdraw);
        }
        // Another leader may put other entries at these indexes.
        let committed = self.committed;
        self.abandon(context, |index| index > committed);
        if let Some(change) = leadership.change {
            context.finish(self.id, change.ticket, Err(Failure::Interrupted));
        }
        if let Some(transfer) = leadership.transfer {
            self.await_successor(context, &transfer);
        }
    }
}
