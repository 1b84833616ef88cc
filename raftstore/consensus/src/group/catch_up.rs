//! Deciding when a follower has caught up, so that it may be given a vote or the leadership.
//!
//! The log keeps growing meanwhile, so the leader works in rounds, as section 4.2.1 of the Raft
//! thesis does. A follower has caught up when it gets through one round in less than an election
//! timeout. A newcomer or a successor must have *applied* the round's entries: one that has only
//! logged them may be restoring a snapshot, and could serve nothing if it came to lead.

use super::progress::Progress;
use super::{Address, Group, Role, Sender};
use crate::context::Context;
use crate::{Body, Index, Instant, NodeId, ReplicationMode};

/// How many rounds a member may take to catch up before it is judged too slow for the load.
const ROUNDS: u8 = 10;

/// Where the leader's log stands.
#[derive(Clone, Copy, Debug)]
pub(super) struct Goal {
    pub(super) last: Index,
    pub(super) committed: Index,
}

#[derive(Debug)]
pub(super) struct CatchUp {
    /// Where the leader's log stood when this round began.
    goal: Goal,
    started: Instant,
    rounds: u8,
    /// The follower's match when it last moved, and when that was.
    moved: (Index, Instant),
    /// How far the follower has said that it has applied; `None` if that does not matter.
    applied: Option<Index>,
    ask_again: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    CaughtUp,
    Pending,
    Failed,
}

impl CatchUp {
    pub(super) fn new(goal: Goal, must_apply: bool, now: Instant) -> Self {
        Self {
            goal,
            started: now,
            rounds: 0,
            moved: (Index(0), now),
            applied: must_apply.then_some(Index(0)),
            ask_again: now,
        }
    }

    pub(super) fn judge(
        &mut self,
        context: &mut Context,
        sender: Sender,
        follower: &Progress,
        leader: Goal,
    ) -> Verdict {
        let (now, timeout) = (context.now, context.settings.election_timeout);
        if follower.matched > self.moved.0 || follower.mode == ReplicationMode::Snapshot {
            self.moved = (follower.matched, now);
        }
        let has_applied = |index| self.applied.is_none_or(|applied| applied >= index);
        let has_logged = follower.bond.holds() && follower.matched >= self.goal.last;
        if has_logged && has_applied(self.goal.committed) {
            let has_all = follower.matched == leader.last && has_applied(leader.committed);
            if has_all || now - self.started < timeout {
                return Verdict::CaughtUp;
            }
            self.lose_round();
            (self.goal, self.started, self.ask_again) = (leader, now, now);
        } else if has_logged {
            // A restore may take long. A state machine that is stuck cuts its bond instead.
            self.moved.1 = now;
            if now >= self.ask_again {
                self.ask_again = now + timeout / 2;
                sender.send(context, follower.address, Body::AskApplied(self.goal.committed));
            }
        }
        let is_stuck = now - self.moved.1 > context.settings.catch_up_timeout();
        if is_stuck || self.rounds >= ROUNDS { Verdict::Failed } else { Verdict::Pending }
    }

    pub(super) fn lose_round(&mut self) {
        self.rounds = self.rounds.saturating_add(1);
    }
}

impl Group {
    /// The changes and transfers that wait for the follower on `node`.
    pub(super) fn catch_ups_of(&mut self, node: NodeId) -> impl Iterator<Item = &mut CatchUp> {
        let leadership = match &mut self.role {
            Role::Leader(leadership) => Some(&mut **leadership),
            _ => None,
        };
        leadership.into_iter().flat_map(move |leadership| {
            let changes = leadership.change.iter_mut().flat_map(|change| &mut change.catching_up);
            let changes = changes.filter(move |(member, _)| *member == node).map(|(_, it)| it);
            changes.chain(leadership.transfer.as_mut().and_then(|it| it.catch_up(node)))
        })
    }

    pub(super) fn on_follower_applied(&mut self, from: Address, index: Index) {
        if self.log.membership().replica(from.node, from.replica).is_some() {
            for catch_up in self.catch_ups_of(from.node) {
                catch_up.applied = catch_up.applied.map(|applied| applied.max(index));
            }
        }
    }
}
