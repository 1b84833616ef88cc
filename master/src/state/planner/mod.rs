//! Decides where replicas, leaders and metadata votes should be.
//!
//! The planner is pure functions of what the metadata says. It does no I/O, reads no clock, and imports
//! only `usage` from the rest of the master. Its callers commit what it returns.
//!
//! [`plan`] takes the nodes ([`NodeInfo`]) and the partitions ([`PartitionState`]), and builds a model
//! of the load on each node ([`cluster`], [`candidates`]). Its steps then add [`Move`]s to a
//! [`builder`], in order of urgency:
//!
//! 1. [`repair`] replaces lost and leaving replicas, and follows a changed replica count.
//! 2. [`balance`] spreads each partition over zones, and then evens out the nodes' replica counts.
//! 3. [`leaders`] evens out the preferred leaders.
//!
//! No step undoes an earlier one, and each move strictly lowers what its own step measures. So on a
//! cluster that does not change, repeated planning ends with an empty plan. Then [`exchange`] evens out the
//! nodes' bytes and load ([`weights`]).
//!
//! [`initial_placement`] places a new volume, [`voters()`] chooses the metadata group's voters, and
//! [`size`] says how many replicas a small cluster gives a partition.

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
mod weights;

use raftstore::{NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use crate::state::usage::Weight;
use builder::PlanBuilder;
use cluster::{Cluster, Vacancy};
pub(crate) use initial::initial_placement;
pub(crate) use size::{ClusterSize, FEWEST_TOLERANT};
pub(crate) use voters::{MAX_VOTERS, voters};

/// What the planner is told about a node.
#[derive(Clone, Debug)]
pub(crate) struct NodeInfo<'a> {
    pub(crate) id: NodeId,
    pub(crate) zone: &'a str,
    pub(crate) health: Health,
    pub(crate) is_leaving: bool,
    pub(crate) is_full: bool,
    pub(crate) vote: Vote,
}

/// Whether a node is reachable, as the controller last recorded it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Health {
    Up,
    /// The node is silent, but has not yet been so for `--repair-after`. It keeps its replicas.
    Down,
    /// The node has been silent for longer, or its disk is gone. Its replicas are moved to others.
    Lost,
}

/// An operator's choice of whether a node votes in the metadata group. `Auto` leaves it to the planner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Vote {
    Auto,
    Always,
    Never,
}

/// What the planner is told about a partition. The partitions of one volume must be given
/// consecutively.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PartitionState<'a> {
    pub(crate) id: PartitionId,
    pub(crate) volume: u64,
    /// How many replicas the partition should have, once there are enough nodes.
    pub(crate) wanted: u8,
    /// Where the replicas should be, the preferred leader first. A node that has no [`NodeInfo`] counts
    /// as lost.
    pub(crate) nodes: &'a [NodeId],
    /// While a move is under way, the members before it.
    pub(crate) from: Option<&'a [NodeId]>,
    /// An operator placed the partition, so balancing leaves it alone.
    pub(crate) is_pinned: bool,
}

/// A new value for [`PartitionState::nodes`]. The same nodes in another order change only the preferred
/// leader, and move no data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Move {
    pub(crate) partition: PartitionId,
    pub(crate) nodes: Vec<NodeId>,
}

/// The limits on how much a plan may start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    /// The most moves under way that add a replica to any one node.
    pub(crate) moves_per_node: usize,
    /// The most moves under way in the whole cluster.
    pub(crate) moves: usize,
    /// The most changes of preferred leader in one plan.
    pub(crate) leader_changes: usize,
    /// The most replicas that one node may hold.
    pub(crate) replicas_per_node: u32,
    /// Whether to balance. If not, the plan only repairs, drains and follows a changed replica count.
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

/// Returns the moves to start now, most urgent first, with at most one for each partition.
///
/// A move needs a live majority of the members before it and of those after it, and none is planned
/// without both.
pub(crate) fn plan<'a>(
    node_infos: &[NodeInfo],
    partitions: impl Iterator<Item = PartitionState<'a>>,
    pace: Pace,
) -> Vec<Move> {
    let mut plan = PlanBuilder::new(node_infos, partitions, pace);
    repair::redirect_stuck_moves(&mut plan);
    repair::mend_partitions(&mut plan);
    if pace.balance {
        balance::spread_over_zones(&mut plan);
        balance::even_out_replicas(&mut plan);
        leaders::even_out(&mut plan, pace.leader_changes);
    }
    plan.into_moves()
}

/// Returns the few moves that best even out the nodes' bytes or load, given each partition's weight. It is
/// for a cluster whose [`plan`] is empty.
pub(crate) fn exchange<'a>(
    node_infos: &[NodeInfo],
    partitions: impl Iterator<Item = PartitionState<'a>>,
    weights: &[Weight],
    pace: Pace,
) -> Vec<Move> {
    let mut plan = PlanBuilder::new(node_infos, partitions, pace);
    weights::even_out(&mut plan, weights);
    plan.into_moves()
}

/// Chooses the best node to take over the replica of the partition `of` that `leaving` holds.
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
