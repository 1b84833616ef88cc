//! A plan in the making: the moves so far, and the cluster as it will be after them.

use itertools::Itertools;

use super::cluster::{Cluster, NodeIndex, Partition};
use super::{Move, NodeInfo, Pace, PartitionState};

pub(super) struct PlanBuilder {
    pub(super) cluster: Cluster,
    pub(super) partitions: Vec<Partition>,
    moves: Vec<Move>,
    moves_left: usize,
    is_quiet: bool,
}

impl PlanBuilder {
    pub(super) fn new<'a>(
        node_infos: &[NodeInfo],
        states: impl Iterator<Item = PartitionState<'a>>,
        pace: Pace,
    ) -> Self {
        let (cluster, partitions) = Cluster::survey(node_infos, states, pace);
        let under_way = partitions.iter().filter_map(|it| it.from.as_deref()).collect_vec();
        let moves_left = pace.moves.saturating_sub(under_way.len());
        let is_quiet = !under_way.iter().any(|from| cluster.has_quorum(from));
        Self { cluster, partitions, moves: Vec::new(), moves_left, is_quiet }
    }

    pub(super) fn may_start_move(&self) -> bool {
        self.moves_left > 0 && self.cluster.candidates().least_replicas().is_some()
    }

    /// Dropping a replica needs no node to take one.
    pub(super) fn may_drop_replica(&self) -> bool {
        self.moves_left > 0
    }

    /// No move of data is planned, and none that can make progress is under way.
    pub(super) fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    pub(super) fn is_empty(&self) -> bool {
        self.moves.is_empty()
    }

    /// Moves a partition to `members`, which must have a quorum. It keeps its leader if it can.
    pub(super) fn relocate(&mut self, index: usize, mut members: Vec<NodeIndex>) {
        let partition = &self.partitions[index];
        let leader = members.iter().position_min_by_key(|&&index| {
            let node = &self.cluster[index];
            (Some(&index) != partition.members.first(), !node.is_steady(), node.leaders)
        });
        members[..=leader.expect("a quorum has a member")].rotate_right(1);
        self.moves_left -= usize::from(partition.from.is_none());
        self.is_quiet = false;
        self.assign(index, &members);
    }

    /// Has the member at `position` lead a partition.
    pub(super) fn prefer(&mut self, index: usize, position: usize) {
        let mut members = self.partitions[index].members.clone();
        members.swap(0, position);
        self.assign(index, &members);
    }

    fn assign(&mut self, index: usize, members: &[NodeIndex]) {
        let partition = &mut self.partitions[index];
        self.cluster.shift(&partition.members, members);
        (partition.members, partition.is_planned) = (members.into(), true);
        self.moves.push(Move { partition: partition.id, nodes: self.cluster.ids(members) });
    }

    pub(super) fn into_moves(self) -> Vec<Move> {
        self.moves
    }
}
