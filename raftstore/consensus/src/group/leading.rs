//! The leader's role: taking office, appending proposals, the commit rule, check-quorum, and
//! stepping down. Sending the entries is in `replication.rs`.
//!
//! A leader only ever adds to its log (thesis §3.5). Its commit index is the highest index that is
//! durable on a quorum, provided that the entry there is of the leader's own term (§3.6.2). So a
//! leader begins its term with an entry that holds no command. The thesis calls that a no-op
//! (§6.4); ours is a *tick*, which carries the time. Once that entry commits, the leader is
//! *established*.
//!
//! A leader that has lost touch with a quorum steps down, so that its callers can try elsewhere
//! (§6.2). The thesis checks this with rounds of heartbeats. Here a bonded follower counts as
//! heard, so a leader with a quorum of bonds needs no timer for the check.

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

/// The longest that a log goes without an entry while its state machine waits for a wake. A restart
/// continues the partition clock from the last entry, so this bounds how much of the time before
/// the restart is lost.
const TICK_INTERVAL: Duration = Duration::from_secs(60);

/// The state that only a leader has. It lasts for one term at most.
#[derive(Debug)]
pub(super) struct Leadership {
    /// The progress of every other member, in order of node id.
    pub(super) followers: SmallVec<[Progress; 2]>,
    /// The index of this term's first entry.
    pub(super) first: Index,
    /// The group joins no lane before this moment, because a follower has recently refused its
    /// runs.
    pub(super) lane_after: Instant,
    /// The membership change that a caller has asked for, until it ends.
    pub(super) change: Option<Box<Change>>,
    /// The leadership transfer that is under way.
    pub(super) transfer: Option<Box<Transfer>>,
}

impl Leadership {
    pub(super) fn progress(&self, node: NodeId) -> Option<&Progress> {
        self.position(node).map(|at| &self.followers[at])
    }

    pub(super) fn follower(&mut self, node: NodeId) -> Option<&mut Progress> {
        self.position(node).map(|at| &mut self.followers[at])
    }

    /// The progress of the follower at `address`. The replica id must match, so that a message from
    /// an earlier incarnation on the same node counts for nothing.
    pub(super) fn replica(&mut self, address: Address) -> Option<&mut Progress> {
        self.follower(address.node).filter(|follower| follower.address == address)
    }

    /// Whether the leader has committed an entry of its own term. Until then it holds every
    /// committed entry, but its commit index may not cover them all.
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
    /// Takes office after a won election, and appends the term's first entry. The leader of a
    /// stranded group also appends a membership without the lost nodes.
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

    /// Brings the list of followers in line with the latest membership. An added follower is
    /// assumed to have all but the last entry. That is usually so after an election, and a wrong
    /// guess costs one round trip.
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
                follower.has_answered = false;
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

    /// Appends a command to the log, to be sent and written in the next flush. Gives the proposal
    /// back if this replica takes none at the moment.
    pub(crate) fn propose(
        &mut self,
        context: &Context,
        proposal: Proposal,
        caller: CallerId,
    ) -> Result<(), Proposal> {
        if !self.takes_proposals(context) {
            return Err(proposal);
        }
        let Proposal { label, data } = proposal;
        let command = Command { time: context.wall_clock, label, data };
        let index = self.append_own(context, Payload::Command(command));
        self.callers.push(index, caller);
        Ok(())
    }

    /// Whether a large command would soon be on its way to a quorum. An entry cannot be taken back
    /// once it is in the log. So a command that would only queue is better left outside, where it
    /// can time out with a known outcome.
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

    /// When a leader is to append a tick: once the partition clock reaches `wake`, the reading that
    /// the state machine waits for, or after [`TICK_INTERVAL`] with no entry. Returns `None` in any
    /// other role.
    pub(crate) fn tick_due(&self, wake: Elapsed) -> Option<Instant> {
        let silent_until = self.clock.moment_of(self.clock.last()) + TICK_INTERVAL;
        matches!(self.role, Role::Leader(_)).then(|| self.clock.moment_of(wake).min(silent_until))
    }

    /// Appends a tick. If the replica takes no proposals at the moment, returns when to try again.
    pub(crate) fn tick(&mut self, context: &Context) -> Option<Instant> {
        if !self.takes_proposals(context) {
            return Some(context.now + context.settings.heartbeat);
        }
        self.append_own(context, Payload::Tick(context.wall_clock));
        None
    }

    /// Appends an entry of this leader's term, stamped with the partition clock, and returns its
    /// index.
    pub(super) fn append_own(&mut self, context: &Context, payload: Payload) -> Index {
        self.log.push(Entry { term: self.term, clock: self.clock.stamp(context.now), payload })
    }

    /// Whether this replica leads and may add to its log. A leader that has lost its vote, or is in
    /// the last stage of a transfer, takes nothing more, so that no command is in doubt when it
    /// steps down.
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

    /// Does a leader's part of a flush. In any other role it does nothing.
    pub(super) fn lead(&mut self, context: &mut Context) {
        if matches!(self.role, Role::Leader(_)) {
            self.advance_commit(context);
            self.drive_membership(context);
            self.replicate(context);
            self.drive_transfer(context);
        }
    }

    /// Moves the commit index up to the highest index that is durable on a quorum. The leader sends
    /// entries before its own write has synced, so it counts itself only for what is durable here
    /// (thesis §10.2.1).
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
        // An entry of an earlier term can be on a quorum and still be overwritten, by a candidate
        // whose log ends in a later term. So it commits only beneath an entry of this term.
        if agreed > self.committed && agreed >= leadership.first {
            // A new leader with no commands has no append coming that would carry its commit index.
            if self.log.last() == leadership.first {
                let followers = leadership.followers.iter_mut();
                followers.for_each(|follower| follower.must_send |= follower.gets_log);
            }
            let before = std::mem::replace(&mut self.committed, agreed);
            self.dismiss_removed(context, before);
        }
    }

    /// On a leader, sends the commit index at once to the followers that lack it.
    pub(crate) fn announce_commit(&mut self, context: &mut Context) {
        if let Role::Leader(leadership) = &mut self.role {
            for follower in &mut leadership.followers {
                follower.must_send |= follower.gets_log && follower.committed < self.committed;
            }
            self.replicate(context);
        }
    }

    /// When the leader next has to retry a follower, check its quorum, or look at a change or
    /// transfer. Returns `None` if there is no such work.
    pub(super) fn leader_timer(
        &self,
        context: &Context,
        leadership: &Leadership,
    ) -> Option<Instant> {
        let is_bonded = |node| leadership.counts(context, node, |follower| follower.bond.holds());
        let is_busy = leadership.change.is_some() || leadership.transfer.is_some();
        let followers = leadership.followers.iter();
        // Without a quorum of bonds, the quorum is checked whenever another unbonded follower has
        // been silent for too long, and at once if the quorum is already gone.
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

    /// Steps down if no quorum is in touch (check-quorum). Otherwise marks each follower whose
    /// retry is due, so that the flush sends it a message.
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
                    // The node may be linked while its replica is gone. Appends that will never be
                    // answered must not keep the link's window from other groups.
                    follower.reset(context);
                }
                follower.unanswered = unanswered;
                follower.must_send = true;
            }
        }
    }

    /// Ends `leadership`, which the caller has already taken out of the role. Withdraws from every
    /// follower, and ends the requests whose outcome this replica can no longer know.
    pub(super) fn step_down(&mut self, context: &mut Context, leadership: Leadership) {
        for mut follower in leadership.followers {
            follower.reset(context);
            self.sender().send(context, follower.address, Body::Withdraw);
        }
        // The next leader may keep the uncommitted entries or replace them, so their outcome is
        // unknown.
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
