//! Where partitions should be.
//!
//! A volume's birth places all its partitions by one short pattern, and never changes: founders that
//! disagreed would be separate groups with one id. Only a partition that has been placed again since
//! has a record of its own.

use std::ops::{Deref, Range};

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::{Revision, Volume};
use crate::base::format::versioned;
use crate::state::planner::PartitionState;

/// Distinct nodes. Where they are a partition's, the first is to lead.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeList(pub(crate) Vec<NodeId>);

impl Deref for NodeList {
    type Target = [NodeId];

    fn deref(&self) -> &[NodeId] {
        &self.0
    }
}

impl FromIterator<NodeId> for NodeList {
    fn from_iter<I: IntoIterator<Item = NodeId>>(nodes: I) -> Self {
        Self(nodes.into_iter().unique().collect())
    }
}

/// How many of these voters are a quorum.
pub(crate) fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

pub(crate) fn are_same_nodes(these: &[NodeId], those: &[NodeId]) -> bool {
    these.len() == those.len() && these.iter().all(|node| those.contains(node))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct InitialPlacement {
    pub(crate) first: PartitionId,
    pub(crate) partitions: u32,
    /// The founders of the first partitions, which repeat for the rest. It is not empty.
    pub(crate) pattern: Vec<NodeList>,
}

impl InitialPlacement {
    pub(crate) fn id_range(&self) -> Range<PartitionId> {
        self.first..self.id(self.partitions)
    }

    pub(crate) fn id(&self, slot: u32) -> PartitionId {
        PartitionId(self.first.0 + u64::from(slot))
    }

    pub(crate) fn slots(&self) -> Range<u32> {
        0..self.partitions
    }

    pub(crate) fn founders(&self, slot: u32) -> &[NodeId] {
        &self.pattern[slot as usize % self.pattern.len()]
    }
}

/// Where a partition should be, in place of where it was born.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) partition: PartitionId,
    pub(crate) revision: Revision,
    pub(crate) nodes: NodeList,
    /// Present until the partition's members are `nodes`.
    pub(crate) pending_move: Option<PendingMove>,
    /// An operator chose it. Balancing leaves it alone, and it keeps its number of replicas.
    pub(crate) is_pinned: bool,
}

versioned!(Placement, "placement record", 1);

/// A move that is under way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PendingMove {
    /// The members before it.
    pub(crate) from: NodeList,
    /// Those, and every node that it has been aimed at: any of them may be a member by now.
    pub(crate) involved: NodeList,
}

/// A partition, with where it should be as of one view.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed<'a> {
    pub(crate) volume: &'a Volume,
    pub(crate) slot: u32,
    pub(super) placement: Option<&'a Placement>,
}

impl<'a> Placed<'a> {
    pub(crate) fn id(self) -> PartitionId {
        self.volume.partition(self.slot)
    }

    /// The first is to lead.
    pub(crate) fn nodes(self) -> &'a [NodeId] {
        self.placement
            .map_or_else(|| self.volume.initial.founders(self.slot), |placed| &placed.nodes)
    }

    pub(crate) fn revision(self) -> Revision {
        self.placement.map_or_else(Revision::default, |placement| placement.revision)
    }

    /// Whether it has ever been placed again.
    pub(crate) fn has_been_placed_again(self) -> bool {
        self.placement.is_some()
    }

    pub(crate) fn is_pinned(self) -> bool {
        self.placement.is_some_and(|placement| placement.is_pinned)
    }

    pub(crate) fn pending_move(self) -> Option<&'a PendingMove> {
        self.placement?.pending_move.as_ref()
    }

    /// The nodes that it was last known to have reached.
    pub(crate) fn settled_nodes(self) -> &'a [NodeId] {
        self.pending_move().map_or_else(|| self.nodes(), |pending_move| &pending_move.from)
    }

    /// Every node that may have a member of it.
    pub(crate) fn involved(self) -> &'a [NodeId] {
        self.pending_move().map_or_else(|| self.nodes(), |pending_move| &pending_move.involved)
    }

    /// The sets of voters that it may need a majority of.
    pub(crate) fn voter_sets(self) -> [&'a [NodeId]; 2] {
        [self.settled_nodes(), self.nodes()]
    }

    pub(crate) fn planner_state(self) -> PartitionState<'a> {
        let (nodes, is_pinned) = (self.nodes(), self.is_pinned());
        PartitionState {
            id: self.id(),
            volume: self.volume.id.0,
            wanted: if is_pinned { nodes.len() as u8 } else { self.volume.limits.replicas },
            nodes,
            from: self.pending_move().map(|pending_move| &*pending_move.from),
            is_pinned,
        }
    }

    /// The record that sends it to `nodes`.
    pub(super) fn aimed_at(
        self,
        nodes: NodeList,
        is_pinned: bool,
        revision: Revision,
    ) -> Placement {
        let is_move = self.pending_move().is_some() || !are_same_nodes(self.nodes(), &nodes);
        let pending_move = is_move.then(|| PendingMove {
            from: self.settled_nodes().iter().copied().collect(),
            involved: self.involved().iter().chain(&*nodes).copied().collect(),
        });
        Placement { partition: self.id(), revision, nodes, pending_move, is_pinned }
    }
}
