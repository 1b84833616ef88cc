//! Builds the status page's map from the nodes' summaries.
//!
//! The map gives every partition's health and leader in one character. Each distinct pair of the two is
//! a *kind*, and a partition's character is an index into the list of kinds.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};
use raftstore_api::{NodeNumber, VolumeName};
use serde::Serialize;
use tokio::task::block_in_place;

use super::summary::NodeSummary;
use super::{ReplicaHealth, Status, SummaryQuestion};
use crate::base::telemetry::Traffic;
use crate::state::metadata::{Placed, View, majority, number_of};
use crate::state::planner::ClusterSize;

/// The character of the first kind. Even with 1,000 nodes, the last kind's is far below the surrogates,
/// which are not valid characters.
const FIRST_KIND: u32 = '0' as u32;

/// A partition's health, as the map shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Health {
    Healthy,
    Moving,
    UnderReplicated,
    Leaderless,
    NoQuorum,
    /// No node has said that it leads, but one that is up and might be the leader has not answered.
    Unknown,
}

/// What one character of the map stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Kind {
    health: Health,
    leader: Option<NodeNumber>,
}

/// A volume, and how many cells it has.
#[derive(Debug, Serialize)]
struct VolumeRange<'a> {
    name: &'a VolumeName,
    partitions: u64,
}

/// Cells whose partitions have consecutive ids, from `first` on.
#[derive(Debug, Serialize)]
struct Run {
    first: u64,
    length: u64,
}

/// The health and the leader of every volume's partitions.
#[derive(Debug, Default, Serialize)]
struct Map<'a> {
    /// The volumes, in the order in which `cells` has their partitions.
    volumes: Vec<VolumeRange<'a>>,
    runs: Vec<Run>,
    kinds: Vec<Kind>,
    /// One character for each partition, in the order of `runs`: its index in `kinds`, counted from `0`.
    cells: String,
}

/// What the status page draws its map and its plots from.
#[derive(Serialize)]
pub(crate) struct Overview<'a> {
    /// The node that answers.
    node: NodeNumber,
    version: &'static str,
    map: Map<'a>,
    traffic: BTreeMap<NodeNumber, Traffic>,
}

/// Asks every node that is up for its summary, and puts the answers together.
pub(crate) async fn map<'a>(status: &Status, view: &'a View) -> Overview<'a> {
    let heard = status.peers.live(view).nodes().sorted().collect_vec();
    let summaries = status.ask_all(heard.clone(), SummaryQuestion).await;
    Overview {
        node: number_of(status.peers.own_id()),
        version: env!("CARGO_PKG_VERSION"),
        map: block_in_place(|| Map::of(view, &heard, &summaries)),
        traffic: summaries
            .into_iter()
            .map(|(id, summary)| (number_of(id), summary.traffic))
            .collect(),
    }
}

/// The nodes' summaries, arranged so that each partition can be looked up.
struct Findings<'a> {
    heard: &'a [NodeId],
    summaries: &'a BTreeMap<NodeId, NodeSummary>,
    leaders: HashMap<PartitionId, NodeId>,
    replicas: ReplicaHealth,
    size: ClusterSize,
}

impl<'a> Map<'a> {
    /// Builds the map. `heard` is the sorted list of nodes that are up, whether or not they have
    /// answered.
    fn of(view: &'a View, heard: &[NodeId], summaries: &BTreeMap<NodeId, NodeSummary>) -> Self {
        let (mut leaders, mut replicas) =
            (HashMap::new(), ReplicaHealth::of(heard.iter().copied()));
        for (&node, summary) in summaries {
            leaders.extend(summary.leading.ids().map(|id| (id, node)));
            replicas.learn(node, Some(&summary.condition));
        }
        let findings = Findings { heard, summaries, leaders, replicas, size: view.size() };
        let (mut map, mut characters) = (Self::default(), BTreeMap::new());
        for volume in view.volumes_by_age() {
            let runs = volume
                .id_runs()
                .into_iter()
                .map(|ids| Run { first: ids.start.0, length: ids.end.0 - ids.start.0 });
            let partitions = runs.clone().map(|run| run.length).sum();
            map.volumes.push(VolumeRange { name: &volume.settings.name, partitions });
            map.runs.extend(runs);
        }
        for placed in view.partitions() {
            let kind = findings.judge(placed);
            map.cells.push(*characters.entry(kind).or_insert_with(|| {
                map.kinds.push(kind);
                char::from_u32(FIRST_KIND + map.kinds.len() as u32 - 1).expect("kinds are few")
            }));
        }
        map
    }
}

impl Findings<'_> {
    fn judge(&self, placed: Placed) -> Kind {
        let (id, members) = (placed.id(), placed.last_known_members());
        let is_heard = |node: &NodeId| self.heard.binary_search(node).is_ok();
        let is_mute = |node: &NodeId| is_heard(node) && !self.summaries.contains_key(node);
        let wanted = self.size.replicas_keeping(placed.volume.limits.replicas, members.len());
        let leader = self.leaders.get(&id);
        let health = match leader {
            _ if self.replicas.running(id, members) < majority(members.len()) => Health::NoQuorum,
            None if placed.involved().iter().any(is_mute) => Health::Unknown,
            None => Health::Leaderless,
            _ if self.replicas.working(id, members).len() < wanted => Health::UnderReplicated,
            _ if placed.pending_move().is_some() => Health::Moving,
            _ => Health::Healthy,
        };
        Kind { health, leader: leader.copied().map(number_of) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::service::status::Condition;
    use crate::state::metadata::tests::Replica;

    fn summary(leading: &[u64], stopped: &[u64]) -> NodeSummary {
        let gaps = |ids: &[u64]| ids.iter().copied().map(PartitionId).collect();
        let condition = Condition { stopped: gaps(stopped), ..Condition::default() };
        NodeSummary { leading: gaps(leading), condition, ..NodeSummary::default() }
    }

    #[test]
    fn each_partition_gets_the_character_of_its_health_and_leader() {
        let mut replica = Replica::founded(&["a"; 6]);
        let nodes: [&[u64]; 7] =
            [&[1, 2, 3], &[1, 2, 3], &[2, 3, 5], &[1, 2, 3], &[1, 5, 6], &[4, 1, 2], &[1, 2, 3]];
        replica.create("vol", &nodes, 7).unwrap();
        // Node 4 is up and does not answer. Nodes 5 and 6 are down.
        let summaries =
            [(1, summary(&[2, 3, 8], &[])), (2, summary(&[4], &[])), (3, summary(&[], &[3]))];
        let summaries = summaries.map(|(node, summary)| (NodeId(node), summary)).into();
        let view = replica.view();
        let map = Map::of(&view, &[1, 2, 3, 4].map(NodeId), &summaries);

        assert_eq!(map.cells, "0123450");
        let kinds = map.kinds.iter().map(|kind| (kind.health, kind.leader.map(NodeNumber::get)));
        assert_eq!(
            Vec::from_iter(kinds),
            [
                (Health::Healthy, Some(1)),
                (Health::UnderReplicated, Some(1)),
                (Health::UnderReplicated, Some(2)),
                (Health::Leaderless, None),
                (Health::NoQuorum, None),
                (Health::Unknown, None),
            ]
        );
    }
}
