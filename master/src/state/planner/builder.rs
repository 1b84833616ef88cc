//! Collects the moves of a plan, and keeps the model of the cluster as it will be after them.

use itertools::Itertools;

use super::cluster::{Cluster, NodeIndex, Partition};
use super::{Move, NodeInfo, Pace, PartitionState};

/// A plan that is being built. Its methods name a partition by its index in `partitions`.
pub(super) struct PlanBuilder {
    pub(super) cluster: Cluster,
    pub(super) partitions: Vec<Partition>,
    moves: Vec<Move>,
    /// How many more moves of data the pace allows.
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

    /// Whether the pace allows another move, and some node has room for a replica.
    pub(super) fn may_start_move(&self) -> bool {
        self.moves_left > 0 && self.cluster.candidates().least_replicas().is_some()
    }

    /// Whether the pace allows a move that only drops a replica, which needs no node with room.
    pub(super) fn may_drop_replica(&self) -> bool {
        self.moves_left > 0
    }

    /// Whether no data is moving: the plan has no move of data, and no pending move can make progress.
    pub(super) fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    pub(super) fn is_empty(&self) -> bool {
        self.moves.is_empty()
    }

    /// Moves a partition to `members`, which must have a quorum. The preferred leader stays if it is
    /// one of them. Otherwise it is the member that leads the fewest partitions, a steady one if
    /// possible.
    pub(super) fn relocate(&mut self, index: usize, mut members: Vec<NodeIndex>) {
        let partition = &self.partitions[index];
        let leader = members.iter().position_min_by_key(|&&member| {
            let node = &self.cluster[member];
            (Some(&member) != partition.members.first(), !node.is_steady(), node.leaders)
        });
        members[..=leader.expect("a quorum has a member")].rotate_right(1);
        self.moves_left -= usize::from(partition.from.is_none());
        self.is_quiet = false;
        self.assign(index, &members);
    }

    /// Makes the member at `position` the partition's preferred leader.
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
