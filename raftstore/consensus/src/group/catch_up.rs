//! Deciding when a follower has caught up, so that it may be given a vote or the leadership.
//!
//! The log keeps growing meanwhile, so the leader works in rounds (thesis §4.2.1). The goal of a
//! round is the log as it was when the round began. A follower has caught up when it gets through
//! one round in less than an election timeout, or when it has the whole log.
//!
//! We ask more than the thesis does of a new voter or a successor: it must also have *applied* the
//! round's committed entries. One that has only logged them may be restoring a snapshot, and could
//! serve nothing if it came to lead.

use super::progress::Progress;
use super::{Address, Group, Role, Sender};
use crate::context::Context;
use crate::{Body, Index, Instant, NodeId, ReplicationMode};

/// How many rounds a member may take to catch up before it is judged too slow for the load.
const ROUNDS: u8 = 10;

/// The leader's last index and commit index at some moment. A follower must log up to the first,
/// and may have to apply up to the second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Goal {
    pub(super) last: Index,
    pub(super) committed: Index,
}

/// The leader's record of one follower's attempt to catch up.
#[derive(Debug)]
pub(super) struct CatchUp {
    /// Where the leader's log stood when this round began.
    goal: Goal,
    /// When this round began.
    started: Instant,
    /// How many rounds have taken too long, or have been lost to a snapshot that was not delivered.
    rounds: u8,
    /// The follower's match index when it last made progress, and when that was.
    moved: (Index, Instant),
    /// How far the follower has said that it has applied, or `None` if it only needs to log the
    /// entries.
    applied: Option<Index>,
    /// When the follower may next be asked how far it has applied.
    ask_again: Instant,
}

/// How an attempt to catch up stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    CaughtUp,
    Pending,
    /// The follower has made no progress for too long, or has used up its rounds.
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

    /// Judges the follower's progress. If it has finished a round too slowly, the next round begins
    /// with `leader`, the present state of the leader's log, as its goal.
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
            // Waiting for the state machine counts as progress, because a restore may take long. If
            // the machine is really stuck, its replica cuts the bond, and this branch is not
            // reached.
            self.moved.1 = now;
            if now >= self.ask_again {
                self.ask_again = now + timeout / 2;
                sender.send(context, follower.address, Body::AskApplied(self.goal.committed));
            }
        }
        let is_stuck = now - self.moved.1 > context.settings.catch_up_timeout();
        if is_stuck || self.rounds >= ROUNDS { Verdict::Failed } else { Verdict::Pending }
    }

    /// Counts one round against the limit of [`ROUNDS`].
    pub(super) fn lose_round(&mut self) {
        self.rounds = self.rounds.saturating_add(1);
    }
}

impl Group {
    /// The attempts to catch up that the follower on `node` is making, for a change or a transfer.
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

    /// Records a follower's report that it has applied the log up to `index`.
    pub(super) fn on_follower_applied(&mut self, from: Address, index: Index) {
        if self.log.membership().replica(from.node, from.replica).is_some() {
            for catch_up in self.catch_ups_of(from.node) {
                catch_up.applied = catch_up.applied.map(|applied| applied.max(index));
            }
        }
    }
}
