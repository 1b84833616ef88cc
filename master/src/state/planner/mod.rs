//! Where replicas, leaders and metadata votes should be: pure functions of what the metadata says.
//!
//! A plan takes its steps in order of urgency, and no step undoes an earlier one: [`repair`], then
//! [`balance`] over zones and over nodes, then [`leaders`]. Each move strictly lowers what its own
//! step measures, so on a cluster that stays as it is the plans run out.

mod balance;
mod builder;
mod candidates;
mod cluster;
mod initial;
mod leaders;
mod repair;
mod size;
#[cfg(test)]
mod tests;
mod voters;

use raftstore::{NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use builder::PlanBuilder;
use cluster::{Cluster, Vacancy};
pub(crate) use initial::initial_placement;
pub(crate) use size::{ClusterSize, FEWEST_TOLERANT};
pub(crate) use voters::{MAX_VOTERS, voters};

/// A node, as a place for replicas.
#[derive(Clone, Debug)]
pub(crate) struct NodeInfo<'a> {
    pub(crate) id: NodeId,
    pub(crate) zone: &'a str,
    pub(crate) health: Health,
    pub(crate) is_leaving: bool,
    pub(crate) is_full: bool,
    pub(crate) vote: Vote,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Health {
    Up,
    /// Silent, but not yet for `--repair-after`.
    Down,
    /// Silent for longer, or its disk is gone.
    Lost,
}

/// Whether a node votes in the metadata group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Vote {
    Auto,
    Always,
    Never,
}

/// Where one partition stands. Those of one volume must come consecutively.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PartitionState<'a> {
    pub(crate) id: PartitionId,
    pub(crate) volume: u64,
    /// How many replicas it should have, once there are the nodes for them.
    pub(crate) wanted: u8,
    /// Where they should be, the preferred leader first. A node that is no site counts as lost.
    pub(crate) nodes: &'a [NodeId],
    /// While a move is under way, the members before it.
    pub(crate) from: Option<&'a [NodeId]>,
    /// An operator placed it, so balancing leaves it alone.
    pub(crate) is_pinned: bool,
}

/// A new value for [`PartitionState::nodes`]. The same set in another order moves no data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Move {
    pub(crate) partition: PartitionId,
    pub(crate) nodes: Vec<NodeId>,
}

/// How much may go on at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    /// Moves under way that add a replica to one node.
    pub(crate) moves_per_node: usize,
    /// Moves under way in all.
    pub(crate) moves: usize,
    /// Changes of preferred leader in one plan.
    pub(crate) leader_changes: usize,
    pub(crate) replicas_per_node: u32,
    /// Without it there is only repair, draining and following a changed replica count.
    pub(crate) balance: bool,
}

impl Pace {
    const UNLIMITED: Self = Self {
        moves_per_node: usize::MAX,
        moves: usize::MAX,
        leader_changes: usize::MAX,
        replicas_per_node: u32::MAX,
        balance: true,
    };
}

/// What to start now, most urgent first, with at most one move for each partition.
///
/// A move needs a live majority of the members before it and of those after it, and none is planned
/// without both.
pub(crate) fn plan<'a>(
    node_infos: &[NodeInfo],
    partitions: impl Iterator<Item = PartitionState<'a>>,
    pace: Pace,
) -> Vec<Move> {
    let mut plan = PlanBuilder::new(node_infos, partitions, pace);
    repair::redirect_stranded_moves(&mut plan);
    repair::mend_partitions(&mut plan);
    if pace.balance {
        balance::spread_over_zones(&mut plan);
        balance::even_out_replicas(&mut plan);
        leaders::even_out(&mut plan, pace.leader_changes);
    }
    plan.into_moves()
}

/// The best node to take over the replica that `leaving` holds.
pub(crate) fn replacement<'a>(
    node_infos: &[NodeInfo],
    partitions: impl Iterator<Item = PartitionState<'a>>,
    of: PartitionState<'a>,
    leaving: NodeId,
) -> Option<NodeId> {
    let (mut cluster, _) = Cluster::survey(node_infos, partitions, Pace::UNLIMITED);
    let members = cluster.indexes(of.nodes);
    let leaver = members.iter().copied().find(|&index| cluster[index].id == leaving);
    cluster.successor(Vacancy { members: &members, leaver }).map(|index| cluster[index].id)
}
