//! Every partition's health and leader, from the nodes' tallies, in one character each.

use std::collections::{BTreeMap, HashMap};

use raftstore::{NodeId, PartitionId};
use serde::Serialize;

use super::tally::Tally;
use crate::condition::Fitness;
use crate::metadata::{NodeNumber, Placed, View, VolumeName, majority};
use crate::planner::ClusterSize;

/// The character of the first kind. With 1,000 nodes the last is still far below the surrogates.
const FIRST_KIND: u32 = '0' as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Health {
    Healthy,
    Moving,
    UnderReplicated,
    Leaderless,
    NoQuorum,
    /// No leader has spoken, but a node that is up and might be it has not answered.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Kind {
    health: Health,
    leader: Option<NodeNumber>,
}

#[derive(Debug, Serialize)]
struct Run<'a> {
    name: &'a VolumeName,
    first: u64,
    partitions: u32,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Map<'a> {
    /// In the order of `cells`.
    volumes: Vec<Run<'a>>,
    kinds: Vec<Kind>,
    /// For each partition in order of id, its place in `kinds`, counted from the character `0`.
    cells: String,
}

/// The tallies, by partition.
struct Findings<'a> {
    heard: &'a [NodeId],
    tallies: &'a BTreeMap<NodeId, Tally>,
    leaders: HashMap<PartitionId, NodeId>,
    fitness: Fitness,
    size: ClusterSize,
}

impl<'a> Map<'a> {
    /// `heard` are the nodes that are up, in order, whether or not they have given a tally.
    pub(crate) fn of(view: &'a View, heard: &[NodeId], tallies: &BTreeMap<NodeId, Tally>) -> Self {
        let (mut leaders, mut fitness) = (HashMap::new(), Fitness::of(heard.iter().copied()));
        for (&node, tally) in tallies {
            leaders.extend(tally.leading.ids().map(|id| (id, node)));
            fitness.learn(node, Some(&tally.condition));
        }
        let findings = Findings { heard, tallies, leaders, fitness, size: view.size() };
        let (mut map, mut characters) = (Self::default(), BTreeMap::new());
        for placed in view.partitions() {
            if placed.slot == 0 {
                let (name, partitions) = (&placed.volume.settings.name, placed.volume.partitions());
                map.volumes.push(Run { name, first: placed.id().0, partitions });
            }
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
        let (id, members) = (placed.id(), placed.settled_nodes());
        let is_heard = |node: &NodeId| self.heard.binary_search(node).is_ok();
        let is_mute = |node: &NodeId| is_heard(node) && !self.tallies.contains_key(node);
        let wanted = self.size.replicas_keeping(placed.volume.terms.replicas, members.len());
        let leader = self.leaders.get(&id);
        let health = match leader {
            _ if self.fitness.running(id, members) < majority(members.len()) => Health::NoQuorum,
            None if placed.involved().iter().any(is_mute) => Health::Unknown,
            None => Health::Leaderless,
            _ if self.fitness.working(id, members).len() < wanted => Health::UnderReplicated,
            _ if placed.journey().is_some() => Health::Moving,
            _ => Health::Healthy,
        };
        Kind { health, leader: leader.copied().map(NodeNumber::of) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::condition::Condition;
    use crate::metadata::tests::Replica;

    fn tally(leading: &[u64], stopped: &[u64]) -> Tally {
        let gaps = |ids: &[u64]| ids.iter().copied().map(PartitionId).collect();
        let condition = Condition { stopped: gaps(stopped), ..Condition::default() };
        Tally { leading: gaps(leading), condition, ..Tally::default() }
    }

    #[test]
    fn each_partition_gets_the_character_of_its_health_and_leader() {
        let mut replica = Replica::founded(&["a"; 6]);
        let nodes: [&[u64]; 7] =
            [&[1, 2, 3], &[1, 2, 3], &[2, 3, 5], &[1, 2, 3], &[1, 5, 6], &[4, 1, 2], &[1, 2, 3]];
        replica.create("vol", &nodes, 7).unwrap();
        // Node 4 is up and does not answer. Nodes 5 and 6 are down.
        let tallies = [(1, tally(&[2, 3, 8], &[])), (2, tally(&[4], &[])), (3, tally(&[], &[3]))];
        let tallies = tallies.map(|(node, tally)| (NodeId(node), tally)).into();
        let view = replica.view();
        let map = Map::of(&view, &[1, 2, 3, 4].map(NodeId), &tallies);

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
