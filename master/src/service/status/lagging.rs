//! Tells replicas that stay behind, or stay without a leader, from those that are so for a moment.
//!
//! Under load a follower is always a little short of the commit index, and every election leaves
//! replicas without a leader. So the node looks at its replicas again and again. A replica that is
//! short gets the commit index of that moment as its *goal*, and is in trouble only if it takes long to
//! reach that.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use raftstore::{Index, Lag, NodeId, PartitionId, RaftServer};
use tokio::time::sleep;

use super::LocalStatus;
use crate::base::deadline::Deadline;

/// How long replicas get to catch up when somebody waits for the answer.
pub(crate) const CATCH_UP_TIME: Duration = Duration::from_secs(1);
const CATCH_UP_POLL: Duration = Duration::from_millis(50);
/// How long a replica may be behind, or without a leader, before that is a problem.
const PATIENCE: Duration = Duration::from_secs(5);

/// A partition, and the node that a replica of it is on.
pub(crate) type ReplicaName = (PartitionId, NodeId);

/// The replicas that have been in trouble for longer than [`PATIENCE`].
#[derive(Debug, Default)]
pub(crate) struct Laggards {
    /// The replicas that stay behind: this node's own, and the followers of the partitions that it
    /// leads. One that needs a snapshot is listed at once.
    pub(crate) behind: Vec<ReplicaName>,
    /// This node's replicas that stay without a leader.
    pub(crate) leaderless: Vec<PartitionId>,
}

/// What one look has found of a replica that is behind. The default stands for a replica with no
/// leader, which never reaches its goal.
#[derive(Clone, Copy, Default)]
struct LagSample {
    /// The index that the replica has reached, or `None` if it is not following a log.
    reached: Option<Index>,
    /// The commit index at the time of the look.
    goal: Index,
}

impl LagSample {
    fn of(lag: &Lag) -> (ReplicaName, Self) {
        let reached = (lag.following && !lag.restoring).then_some(lag.reached_index);
        ((lag.partition, lag.node), Self { reached, goal: lag.committed_index })
    }
}

/// The goal that each watched replica has yet to reach, and when that goal was set.
struct Watchlist<K>(HashMap<K, (Index, Instant)>);

impl<K> Default for Watchlist<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Copy + Eq + Hash> Watchlist<K> {
    /// Takes in one look. A replica keeps its goal until it reaches it, and then gets the next. A
    /// replica that the look did not find has recovered, and is forgotten.
    fn observe(&mut self, found: impl IntoIterator<Item = (K, LagSample)>, now: Instant) {
        let follow = |(key, sample): (K, LagSample)| {
            let unmet = self.0.get(&key).filter(|(goal, _)| sample.reached < Some(*goal));
            (key, unmet.copied().unwrap_or((sample.goal, now)))
        };
        self.0 = found.into_iter().map(follow).collect();
    }

    /// The replicas whose goal was set at `then` or earlier, and is still unmet.
    fn short_since(&self, then: Instant) -> impl Iterator<Item = K> {
        self.0.iter().filter(move |(_, (_, since))| *since <= then).map(|(key, _)| *key)
    }

    /// The replicas that have been short of one goal for [`PATIENCE`] or longer.
    fn overdue(&self, now: Instant) -> impl Iterator<Item = K> {
        now.checked_sub(PATIENCE).into_iter().flat_map(|then| self.short_since(then))
    }
}

/// What a node remembers between its regular looks at its replicas.
#[derive(Default)]
pub(crate) struct LagWatch {
    behind: Watchlist<ReplicaName>,
    leaderless: Watchlist<PartitionId>,
}

impl LagWatch {
    /// Takes another look, and stores the findings in `local`. If the node's workers do not answer, the
    /// last findings stay.
    pub(crate) async fn look(&mut self, local: &LocalStatus) {
        let Some(Ok(lags)) = Deadline::standard().limit(local.server.lags()).await else { return };
        let now = Instant::now();
        self.behind.observe(lags.iter().map(LagSample::of), now);
        let leaderless = local.leaderless_replicas().into_iter();
        self.leaderless.observe(leaderless.map(|id| (id, LagSample::default())), now);
        let restoring = lags.iter().filter(|lag| lag.restoring).map(|it| (it.partition, it.node));
        *local.laggards.lock() = Arc::new(Laggards {
            behind: self.behind.overdue(now).chain(restoring).collect(),
            leaderless: self.leaderless.overdue(now).collect(),
        });
    }
}

/// Waits up to [`CATCH_UP_TIME`] for the voters that pass `matters` to reach what is committed at the
/// time of the call. Returns those that do not, or `None` if the node's workers do not answer.
pub(crate) async fn stragglers(
    server: &RaftServer,
    matters: impl Fn(&Lag) -> bool,
) -> Option<Vec<ReplicaName>> {
    let (started, patience) = (Instant::now(), Deadline::after(CATCH_UP_TIME));
    let (mut watchlist, mut now) = (Watchlist::default(), started);
    loop {
        let lags = Deadline::standard().limit(server.lags()).await?.ok()?;
        watchlist.observe(lags.iter().filter(|lag| matters(lag)).map(LagSample::of), now);
        let left: Vec<_> = watchlist.short_since(started).collect();
        if left.is_empty() || patience.limit(sleep(CATCH_UP_POLL)).await.is_none() {
            return Some(left);
        }
        now = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes a look each second for a minute, and gives the seconds at which a replica was overdue.
    fn overdue_at(look: impl Fn(u64) -> Option<(u64, LagSample)>) -> Vec<u64> {
        let (start, mut watchlist) = (Instant::now(), Watchlist::default());
        let is_overdue = |&second: &u64| {
            let now = start + Duration::from_secs(second);
            watchlist.observe(look(second), now);
            watchlist.overdue(now).next().is_some()
        };
        (0..60).filter(is_overdue).collect()
    }

    fn short(reached: u64, goal: u64) -> Option<(u64, LagSample)> {
        Some((1, LagSample { reached: Some(Index(reached)), goal: Index(goal) }))
    }

    #[test]
    fn a_follower_that_keeps_pace_with_a_busy_leader_is_not_behind() {
        assert_eq!(overdue_at(|second| short(100 * second, 100 * second + 250)), [0; 0]);
    }

    #[test]
    fn a_follower_is_behind_from_when_it_is_overdue_until_it_has_caught_up() {
        let stuck_for_a_while = |second| short(7, 8 + second).filter(|_| second < 8);
        assert_eq!(overdue_at(stuck_for_a_while), [5, 6, 7]);
        assert_eq!(overdue_at(|second| short(second, 1000 + second)).len(), 55);
    }

    #[test]
    fn replicas_that_take_turns_to_have_no_leader_do_not_stay_without_one() {
        assert_eq!(overdue_at(|second| Some((second / 3, LagSample::default()))), [0; 0]);
        assert_eq!(overdue_at(|_| Some((1, LagSample::default()))).len(), 55);
    }
}
