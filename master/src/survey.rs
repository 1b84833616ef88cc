//! Finds out who leads partitions, and who their members really are.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use raftstore::RequestOptions;

use crate::deadline::Deadline;
use crate::format;
use crate::kv::{Description, Query, Reply};
use crate::metadata::{Placed, View, Volume};
use crate::node::Node;

/// How many partitions are asked at once.
const CONCURRENT_QUERIES: usize = 8192;
/// How long a survey waits for partitions that have no leader.
pub(crate) const SURVEY_TIME: Duration = Duration::from_secs(1);
const TIME_PER_PARTITION: Duration = Duration::from_micros(150);

/// A deadline that also allows for something to be done to each of a volume's partitions.
pub(crate) fn deadline_for(volume: &Volume, time: Duration) -> Deadline {
    Deadline::after(time + TIME_PER_PARTITION * volume.partitions())
}

impl Node {
    /// Each partition's leader and members, in order, or `None` where no leader is found in `time`.
    pub(crate) async fn survey(
        &self,
        view: &View,
        volume: &Volume,
        time: Duration,
    ) -> Vec<Option<Description>> {
        let deadline = deadline_for(volume, time);
        let describe =
            |slot| async move { (slot, self.describe(view.placed(volume, slot), deadline).await) };
        // In any order, so that a partition with no leader does not use up the others' time.
        let answers =
            stream::iter(volume.birth.slots()).map(describe).buffer_unordered(CONCURRENT_QUERIES);
        let mut answers: Vec<_> = answers.collect().await;
        answers.sort_unstable_by_key(|&(slot, _)| slot);
        answers.into_iter().map(|(_, found)| found).collect()
    }

    /// As this node's replica knows it if that is a settled member, and otherwise from the leader.
    async fn describe(&self, placed: Placed<'_>, deadline: Deadline) -> Option<Description> {
        if placed.journey().is_none()
            && let Some(replica) = self.local_copy(placed.volume, placed.slot)
            && let (Some(leader), _) = replica.leader_term()
        {
            let members = replica.members().iter().map(|member| member.node).collect_vec();
            return Some(Description { leader, members });
        }
        self.ask_leader(placed, deadline).await
    }

    /// The answer is linearizable.
    pub(crate) async fn ask_leader(
        &self,
        placed: Placed<'_>,
        deadline: Deadline,
    ) -> Option<Description> {
        loop {
            let wait = Some(deadline.leader_wait()).filter(|wait| !wait.is_zero())?;
            let (query, options) =
                (format::encode(&Query::Describe), RequestOptions::new().timeout(wait));
            let pending = self.handle(placed.volume, placed.slot).query_with(query.into(), options);
            if let Ok(reply) = deadline.limit(pending).await?
                && let Ok(Reply::Described(description)) = format::decode(&reply)
            {
                return Some(description);
            }
            deadline.pause().await.then_some(())?;
        }
    }
}
