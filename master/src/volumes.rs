//! Creates and deletes volumes, and finds out who leads their partitions.
//!
//! Either change is one entry in the metadata group, and the nodes finish it by themselves. All the
//! rest here only waits, so that the caller's next request, to any node, sees the result.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use raftstore::{Error, NodeId, RequestOptions};

use crate::deadline::Deadline;
use crate::format;
use crate::kv::{Description, Query, Reply};
use crate::metadata::{
    Change, Limits, Outcome, Placement, Refusal, Rule, View, Volume, VolumeSettings,
};
use crate::node::Node;

const DEFAULT_REPLICAS: u8 = 3;
/// How many partitions are asked at once.
const CONCURRENT_QUERIES: usize = 8192;
/// How long a volume's partitions get to elect leaders, or to go away.
const SETTLING_TIME: Duration = Duration::from_secs(10);
/// How long a survey waits for partitions that have no leader.
const SURVEY_TIME: Duration = Duration::from_secs(1);
/// Added to the time for settling or for a survey, for every partition.
const TIME_PER_PARTITION: Duration = Duration::from_micros(150);

#[derive(Debug, thiserror::Error)]
pub(crate) enum VolumeError {
    #[error(transparent)]
    Metadata(#[from] Error),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{replicas} replicas need as many nodes, and the cluster has {nodes}")]
    TooFewNodes { replicas: u8, nodes: usize },
    #[error(
        "the volume was created, but {leaderless} of its {partitions} partitions have no leader yet; silent nodes: {silent:?}"
    )]
    Leaderless { leaderless: usize, partitions: u32, silent: Vec<u64> },
    #[error(
        "the volume was deleted, but nodes {holders:?} have not all heard: they may still serve it, and its name stays taken until they have"
    )]
    StillServing { holders: Vec<u64> },
}

impl Node {
    /// Resolves once every partition has a leader. `deadline` is for the metadata group alone.
    pub(crate) async fn create_volume(
        &self,
        settings: VolumeSettings,
        partitions: u32,
        replicas: Option<u8>,
        deadline: Deadline,
    ) -> Result<(), VolumeError> {
        let view = self.founded_view(deadline).await?;
        let placement = place(&view, &self.live_nodes(), partitions, replicas)?;
        let change = Change::CreateVolume { settings, placement, limits: Limits::CURRENT };
        let volume = match self.metadata.change(&change, deadline).await? {
            Outcome::Created(volume) => volume,
            Outcome::Refused(refusal) => return Err(refusal.into()),
            Outcome::Done => return Err(Error::OutcomeUnknown.into()),
        };

        let deadline = Deadline::after(SETTLING_TIME + TIME_PER_PARTITION * partitions);
        self.catch_up_replicas(deadline).await;
        let leaderless = self
            .survey_until(&volume, deadline)
            .await
            .iter()
            .filter(|found| found.is_none())
            .count();
        if leaderless == 0 {
            return Ok(());
        }
        let live = self.live_nodes();
        let silent = volume.birth.placement.nodes.iter().filter(|node| !live.contains(node));
        Err(VolumeError::Leaderless {
            leaderless,
            partitions,
            silent: silent.map(|node| node.0).collect(),
        })
    }

    /// Resolves once the volume is deleted and none of its partitions can have a quorum again.
    pub(crate) async fn delete_volume(
        &self,
        volume: &Volume,
        deadline: Deadline,
    ) -> Result<(), VolumeError> {
        if let Outcome::Refused(refusal) =
            self.metadata.change(&Change::DeleteVolume(volume.id), deadline).await?
        {
            return Err(refusal.into());
        }
        let deadline =
            Deadline::after(SETTLING_TIME + TIME_PER_PARTITION * volume.birth.placement.partitions);
        self.catch_up_replicas(deadline).await;
        let is_gone = |view: &View| {
            view.deleted_partitions().contains(volume.birth.first)
                && !view.retired.contains_key(&volume.id)
        };
        deadline.limit(self.metadata.wait_for(is_gone)).await;
        let view = self.metadata.view();
        if is_gone(&view) {
            return Ok(());
        }
        let holders = view
            .retired
            .get(&volume.id)
            .map_or(&volume.birth.placement.nodes, |retired| &retired.holders);
        Err(VolumeError::StillServing { holders: holders.iter().map(|node| node.0).collect() })
    }

    /// Each partition's leader and members, in order, or `None` where no leader can be found.
    pub(crate) async fn survey(&self, volume: &Volume) -> Vec<Option<Description>> {
        let deadline =
            Deadline::after(SURVEY_TIME + TIME_PER_PARTITION * volume.birth.placement.partitions);
        self.survey_until(volume, deadline).await
    }

    async fn survey_until(&self, volume: &Volume, deadline: Deadline) -> Vec<Option<Description>> {
        let describe = |slot| async move { (slot, self.describe(volume, slot, deadline).await) };
        // In any order, so that a partition with no leader does not use up the others' time.
        let answers =
            stream::iter(volume.birth.slots()).map(describe).buffer_unordered(CONCURRENT_QUERIES);
        let mut answers: Vec<_> = answers.collect().await;
        answers.sort_unstable_by_key(|&(slot, _)| slot);
        answers.into_iter().map(|(_, found)| found).collect()
    }

    async fn describe(
        &self,
        volume: &Volume,
        slot: u32,
        deadline: Deadline,
    ) -> Option<Description> {
        loop {
            let local = self.server.partition(volume.birth.id(slot));
            if let Some(replica) = &local
                && let (Some(leader), _) = replica.leader_term()
            {
                return Some(Description {
                    leader,
                    members: replica.members().iter().map(|member| member.node).collect(),
                });
            }
            let wait = Some(deadline.leader_wait()).filter(|wait| !wait.is_zero())?;
            let partition = self.handle(volume, slot);
            let pending = partition.query_with(
                format::encode(&Query::Describe).into(),
                RequestOptions::new().timeout(wait),
            );
            if let Ok(reply) = deadline.limit(pending).await?
                && let Ok(Reply::Described(description)) = format::decode(&reply)
            {
                return Some(description);
            }
            deadline.pause().await.then_some(())?;
        }
    }

    /// A node that has just started may be asked before any founder has recorded the cluster.
    async fn founded_view(&self, deadline: Deadline) -> Result<Arc<View>, Error> {
        loop {
            let view = self.metadata.current_view(deadline).await?;
            if view.cluster.is_some() {
                return Ok(view);
            }
            deadline.pause().await.then_some(()).ok_or(Error::NoLeader)?;
        }
    }

    /// The change has been made, so a failure to see it here in time is not an error.
    async fn catch_up_replicas(&self, deadline: Deadline) {
        if let Ok(view) = self.metadata.current_view(deadline).await {
            deadline.limit(self.reconciled_with(view.revision())).await;
        }
    }
}

/// Spreads a volume over the live nodes, and as few others as its replica count needs.
fn place(
    view: &View,
    live: &[NodeId],
    partitions: u32,
    replicas: Option<u8>,
) -> Result<Placement, VolumeError> {
    let known = view.nodes.len();
    let replicas = replicas.unwrap_or(known.min(DEFAULT_REPLICAS.into()) as u8);
    if usize::from(replicas) > known {
        return Err(VolumeError::TooFewNodes { replicas, nodes: known });
    }
    let (mut nodes, silent): (Vec<_>, Vec<_>) =
        view.nodes.keys().partition(|node| live.contains(node));
    let missing = usize::from(replicas).saturating_sub(nodes.len());
    nodes.extend(&silent[..missing]);
    nodes.sort_unstable();
    Ok(Placement { rule: Rule::RoundRobin, partitions, replicas, nodes })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::NodeRecord;

    #[test]
    fn a_silent_node_gets_replicas_only_when_the_live_ones_are_too_few() {
        let nodes = (1..=5).map(NodeId).map(|id| (id, NodeRecord { id, address: String::new() }));
        let view = View { nodes: nodes.collect(), ..View::default() };
        let live = [2, 4, 5].map(NodeId);
        assert_eq!(place(&view, &live, 10, None).unwrap().nodes, live);
        assert_eq!(place(&view, &live, 10, Some(4)).unwrap().nodes, [1, 2, 4, 5].map(NodeId));
        assert!(matches!(
            place(&view, &live, 10, Some(6)),
            Err(VolumeError::TooFewNodes { replicas: 6, nodes: 5 })
        ));
    }
}
