//! The planner's model of the nodes: how many replicas and leaders each has, and which node suits a
//! partition best.
//!
//! A move counts as done from the moment that it is planned, so the next choice allows for it.

use std::collections::BTreeMap;
use std::ops::Index;

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};

use super::candidates::{Candidate, Candidates};
use super::{Health, NodeInfo, Pace, PartitionState};

/// A node's position in the list that the planner was given. Of two equally good nodes, the earlier is
/// chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct NodeIndex(u32);

impl NodeIndex {
    pub(super) const FIRST: Self = Self(0);

    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A zone, identified by the position of its first node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Zone(usize);

/// A node and its load, as they will be once all pending and planned moves have ended.
pub(super) struct Node {
    pub(super) id: NodeId,
    pub(super) zone: Zone,
    pub(super) health: Health,
    pub(super) is_leaving: bool,
    pub(super) replicas: u32,
    pub(super) leaders: u32,
    /// The node may be given replicas: in this plan, or else once its pending moves have ended.
    pub(super) is_open: bool,
    /// How many more replicas the node may be given in this plan.
    room: usize,
}

impl Node {
    fn new(id: NodeId, zone: Zone, health: Health, is_leaving: bool) -> Self {
        Self { id, zone, health, is_leaving, replicas: 0, leaders: 0, is_open: false, room: 0 }
    }

    /// Whether the node is up and is not leaving.
    pub(super) fn is_steady(&self) -> bool {
        self.health == Health::Up && !self.is_leaving
    }

    /// Whether the node is lost or leaving, so that its replicas must move to others.
    pub(super) fn must_be_vacated(&self) -> bool {
        self.health == Health::Lost || self.is_leaving
    }
}

/// A [`PartitionState`] whose nodes are given as indexes.
pub(super) struct Partition {
    pub(super) id: PartitionId,
    pub(super) volume: u64,
    pub(super) wanted: usize,
    pub(super) members: Box<[NodeIndex]>,
    pub(super) from: Option<Box<[NodeIndex]>>,
    pub(super) is_pinned: bool,
    /// The plan already has a move for this partition.
    pub(super) is_planned: bool,
}

impl Partition {
    /// Whether the partition has no move, either pending or planned.
    pub(super) fn is_at_rest(&self) -> bool {
        self.from.is_none() && !self.is_planned
    }
}

/// A place to fill in a partition. It is the place of `leaver`, which is one of `members`, or with no
/// leaver an additional place.
#[derive(Clone, Copy)]
pub(super) struct Vacancy<'a> {
    pub(super) members: &'a [NodeIndex],
    pub(super) leaver: Option<NodeIndex>,
}

/// All the nodes, with the indexes that make choosing among them fast.
#[derive(Default)]
pub(super) struct Cluster {
    nodes: Vec<Node>,
    indexes: BTreeMap<NodeId, NodeIndex>,
    /// How many open nodes each zone has, for those that have any.
    open_nodes: BTreeMap<Zone, usize>,
    candidates: Candidates,
}

impl Index<NodeIndex> for Cluster {
    type Output = Node;

    fn index(&self, index: NodeIndex) -> &Node {
        &self.nodes[index.index()]
    }
}

impl Cluster {
    /// Builds the model: counts the load on each node, and works out how many more replicas `pace` lets
    /// it take.
    pub(super) fn survey<'a>(
        node_infos: &[NodeInfo],
        states: impl Iterator<Item = PartitionState<'a>>,
        pace: Pace,
    ) -> (Self, Vec<Partition>) {
        let (mut cluster, mut zones) = (Self::default(), BTreeMap::new());
        for (position, info) in node_infos.iter().enumerate() {
            let zone = *zones.entry(info.zone).or_insert(Zone(position));
            cluster.admit(Node::new(info.id, zone, info.health, info.is_leaving));
        }
        let partitions = states.map(|state| cluster.count(state)).collect_vec();

        let (mut arriving, mut departing) = (cluster.count_by_node(), cluster.count_by_node());
        for Partition { members, from, .. } in &partitions {
            if let Some(from) = from {
                outside(members, from).for_each(|index| arriving[index.index()] += 1);
                outside(from, members).for_each(|index| departing[index.index()] += 1);
            }
        }
        for (index, info) in (0..).map(NodeIndex).zip(node_infos) {
            let node = &mut cluster.nodes[index.index()];
            let space = pace.replicas_per_node.saturating_sub(node.replicas);
            node.is_open = node.is_steady() && !info.is_full && space > 0;
            if node.is_open {
                let turns = pace.moves_per_node.saturating_sub(arriving[index.index()] as usize);
                let room = turns.min(space.saturating_sub(departing[index.index()]) as usize);
                *cluster.open_nodes.entry(node.zone).or_default() += 1;
                cluster.update(index, |node| node.room = room);
            }
        }
        (cluster, partitions)
    }

    fn admit(&mut self, node: Node) -> NodeIndex {
        let index = NodeIndex(self.nodes.len() as u32);
        self.indexes.insert(node.id, index);
        self.nodes.push(node);
        index
    }

    /// Adds a partition to the load of its nodes.
    fn count(&mut self, state: PartitionState) -> Partition {
        let members = self.indexes(state.nodes);
        for index in &members {
            self.nodes[index.index()].replicas += 1;
        }
        if let Some(leader) = members.first() {
            self.nodes[leader.index()].leaders += 1;
        }
        Partition {
            id: state.id,
            volume: state.volume,
            wanted: usize::from(state.wanted).max(1),
            members,
            from: state.from.map(|from| self.indexes(from)),
            is_pinned: state.is_pinned,
            is_planned: false,
        }
    }

    /// Converts ids to indexes. An unknown id is added to the model as a lost node, in a zone of its
    /// own.
    pub(super) fn indexes(&mut self, ids: &[NodeId]) -> Box<[NodeIndex]> {
        let index = |&id| match self.indexes.get(&id) {
            Some(&index) => index,
            None => self.admit(Node::new(id, Zone(self.nodes.len()), Health::Lost, false)),
        };
        ids.iter().map(index).collect()
    }

    pub(super) fn ids(&self, indexes: &[NodeIndex]) -> Vec<NodeId> {
        indexes.iter().map(|&index| self[index].id).collect()
    }

    /// All the nodes, in order of index.
    pub(super) fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub(super) fn all_indexes(&self) -> impl Iterator<Item = NodeIndex> + use<> {
        (0..self.nodes.len() as u32).map(NodeIndex)
    }

    /// Returns a counter for each node, set to zero.
    pub(super) fn count_by_node(&self) -> Vec<u32> {
        vec![0; self.nodes.len()]
    }

    pub(super) fn candidates(&self) -> &Candidates {
        &self.candidates
    }

    /// How many of `members` are up.
    pub(super) fn live(&self, members: &[NodeIndex]) -> usize {
        members.iter().filter(|&&index| self[index].health == Health::Up).count()
    }

    pub(super) fn has_quorum(&self, members: &[NodeIndex]) -> bool {
        self.live(members) > members.len() / 2
    }

    /// The *crowding* of a zone: how many of the partition's replicas will stay in it. Those on the
    /// leaver and on lost or leaving nodes do not count.
    pub(super) fn crowding(&self, vacancy: Vacancy, zone: Zone) -> usize {
        let stays_there = |&&index: &&NodeIndex| {
            self[index].zone == zone
                && Some(index) != vacancy.leaver
                && !self[index].must_be_vacated()
        };
        vacancy.members.iter().filter(stays_there).count()
    }

    /// The lowest crowding among the zones that have an open node which is not a member already.
    pub(super) fn least_crowding(&self, vacancy: Vacancy) -> Option<usize> {
        let has_spare = |&(&zone, &open): &(&Zone, &usize)| {
            let is_open_there =
                |&&index: &&NodeIndex| self[index].is_open && self[index].zone == zone;
            open > vacancy.members.iter().filter(is_open_there).count()
        };
        // One zone more than there are members is enough to look at: one of those zones holds no
        // member, and no zone can be better than that.
        let zones = self.open_nodes.iter().take(vacancy.members.len() + 1);
        zones.filter(has_spare).map(|(&zone, _)| self.crowding(vacancy, zone)).min()
    }

    /// Chooses the node to fill a vacancy: the one with the fewest replicas in the least crowded zones.
    /// Returns `None` if the nodes there have no room in this plan, because waiting for them costs less
    /// than moving the replica twice.
    pub(super) fn successor(&self, vacancy: Vacancy) -> Option<NodeIndex> {
        let least = self.least_crowding(vacancy)?;
        let is_best = |zone| self.crowding(vacancy, zone) == least;
        self.candidates.lightest(vacancy.members, is_best, u32::MAX)
    }

    /// Moves a partition's load from the nodes `old` to the nodes `new`.
    pub(super) fn shift(&mut self, old: &[NodeIndex], new: &[NodeIndex]) {
        for index in outside(old, new) {
            self.update(index, |node| node.replicas -= 1);
        }
        for index in outside(new, old) {
            self.update(index, |node| {
                node.replicas += 1;
                node.room = node.room.saturating_sub(1);
            });
        }
        if let Some(leader) = old.first() {
            self.nodes[leader.index()].leaders -= 1;
        }
        self.nodes[new[0].index()].leaders += 1;
    }

    /// Changes a node, and keeps its entry among the candidates in step.
    fn update(&mut self, index: NodeIndex, change: impl FnOnce(&mut Node)) {
        let node = &mut self.nodes[index.index()];
        self.candidates.remove(node.zone, Candidate { replicas: node.replicas, index });
        change(node);
        if node.room > 0 {
            self.candidates.insert(node.zone, Candidate { replicas: node.replicas, index });
        }
    }
}

/// Those of `indexes` that are not among `others`.
pub(super) fn outside(
    indexes: &[NodeIndex],
    others: &[NodeIndex],
) -> impl Iterator<Item = NodeIndex> {
    indexes.iter().copied().filter(|index| !others.contains(index))
}

/// Returns `members` without `leaver`, and with `candidate` at the end.
pub(super) fn swapped(
    members: &[NodeIndex],
    leaver: NodeIndex,
    candidate: NodeIndex,
) -> Vec<NodeIndex> {
    outside(members, &[leaver]).chain([candidate]).collect()
}
