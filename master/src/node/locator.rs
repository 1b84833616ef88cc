//! Gives out handles that reach a partition from this node, wherever its replicas are.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use raftstore::{MemberType, Partition, PartitionId, RaftServer, RequestOptions};

use super::Metadata;
use crate::base::deadline::Deadline;
use crate::base::format;
use crate::state::kv::{Description, Query, Reply};
use crate::state::metadata::{Placed, View, Volume};

/// How many partitions a [survey](Locator::survey) asks at once.
const CONCURRENT_QUERIES: usize = 8192;
/// How long a survey waits for partitions that have no leader.
pub(crate) const SURVEY_TIME: Duration = Duration::from_secs(1);
const TIME_PER_PARTITION: Duration = Duration::from_micros(150);

/// A deadline of `time` from now, plus an allowance for work on each of the volume's partitions.
pub(crate) fn deadline_for(volume: &Volume, time: Duration) -> Deadline {
    Deadline::after(time + TIME_PER_PARTITION * volume.partitions())
}

/// Finds a partition's leader and members from this node, whether or not it has a replica.
#[derive(Clone)]
pub(crate) struct Locator {
    server: RaftServer,
    metadata: Metadata,
}

impl Locator {
    pub(crate) fn new(server: RaftServer, metadata: Metadata) -> Self {
        Self { server, metadata }
    }

    /// Returns a handle that reaches the partition's leader. A replica that has a leader is the cheapest way
    /// there, but may leave, so take a fresh handle for each attempt.
    pub(crate) fn handle(&self, id: PartitionId) -> Arc<dyn Partition> {
        let local = self.server.partition(id).filter(|local| local.has_quorum());
        local.unwrap_or_else(|| self.server.locate(id))
    }

    /// This node's replica, if it has one that is fit for stale reads.
    pub(crate) fn local_copy(&self, id: PartitionId) -> Option<Arc<dyn Partition>> {
        let local = self.server.partition(id)?;
        self.is_resident(&*local, self.metadata.view().partition(id)?).then_some(local)
    }

    /// A handle that waits and reads on the partition's leader, whatever replica this node has.
    pub(crate) fn remote(&self, id: PartitionId) -> Arc<dyn Partition> {
        match self.metadata.view().partition(id) {
            Some(placed) => {
                self.server.remote(id, placed.voter_sets().concat().into_iter().unique())
            }
            None => self.server.locate(id),
        }
    }

    /// Whether the partition is known to have been deleted, with its volume or by a merge.
    pub(crate) fn is_deleted(&self, id: PartitionId) -> bool {
        let view = self.metadata.view();
        id < view.next_partition() && view.partition(id).is_none()
    }

    /// Whether this node's replica of the partition is being rebuilt: it is placed here, but has yet to
    /// open or to become a voter.
    pub(crate) fn is_rebuilding(&self, view: &View, id: PartitionId) -> bool {
        view.partition(id).is_some_and(|placed| self.is_placed_here(placed))
            && self.server.partition(id).is_none_or(|local| !self.votes_in(&*local))
    }

    /// Whether the local replica is a voter, and is neither arriving nor leaving.
    fn is_resident(&self, local: &dyn Partition, placed: Placed) -> bool {
        self.is_placed_here(placed) && self.votes_in(local)
    }

    /// Whether the partition is placed on this node, both before and after any pending move.
    pub(crate) fn is_placed_here(&self, placed: Placed) -> bool {
        placed.voter_sets().iter().all(|nodes| nodes.contains(&self.server.node_id()))
    }

    fn votes_in(&self, local: &dyn Partition) -> bool {
        let mut members = local.members().into_iter();
        members
            .any(|one| one.node == self.server.node_id() && one.member_type == MemberType::Active)
    }

    /// Finds the leader and members of each of a volume's partitions, in slot order. An entry is `None`
    /// if no leader was found in `time`, which [`deadline_for`] extends for a large volume.
    pub(crate) async fn survey(
        &self,
        view: &View,
        volume: &Volume,
        time: Duration,
    ) -> Vec<Option<Description>> {
        let deadline = deadline_for(volume, time);
        let describe = |slot| async move {
            (slot, self.describe(view.placed(volume, volume.partition(slot)), deadline).await)
        };
        // Answers are taken in any order, so that a partition with no leader does not use up the
        // others' time.
        let answers =
            stream::iter(0..volume.partitions()).map(describe).buffer_unordered(CONCURRENT_QUERIES);
        let mut answers: Vec<_> = answers.collect().await;
        answers.sort_unstable_by_key(|&(slot, _)| slot);
        answers.into_iter().map(|(_, found)| found).collect()
    }

    /// Finds one partition's leader and members. The local replica answers if it is a voter that knows
    /// its leader and no move is pending. Otherwise the leader is asked.
    async fn describe(&self, placed: Placed<'_>, deadline: Deadline) -> Option<Description> {
        if placed.pending_move().is_none()
            && let Some(replica) = self.local_copy(placed.id())
            && let (Some(leader), _) = replica.leader_term()
        {
            let members = replica.members().iter().map(|member| member.node).collect_vec();
            return Some(Description { leader, members });
        }
        self.ask_leader(placed, deadline).await
    }

    /// Asks the partition's leader for its members, and retries until the deadline. The answer is
    /// linearizable.
    pub(crate) async fn ask_leader(
        &self,
        placed: Placed<'_>,
        deadline: Deadline,
    ) -> Option<Description> {
        loop {
            let wait = Some(deadline.leader_wait()).filter(|wait| !wait.is_zero())?;
            let (query, options) =
                (format::encode(&Query::Describe), RequestOptions::new().timeout(wait));
            let pending = self.handle(placed.id()).query_with(query.into(), options);
            if let Ok(reply) = deadline.limit(pending).await?
                && let Ok(Reply::Described(description)) = format::decode(&reply)
            {
                return Some(description);
            }
            deadline.pause().await.then_some(())?;
        }
    }
}
