//! The records of which nodes each partition should be on.
//!
//! A volume's [`InitialPlacement`] places all its partitions by one short pattern. It never changes,
//! because it names each partition's founders: founders that disagreed on the membership would form
//! separate Raft groups with one id. Only a partition that has been placed again has a [`Placement`]
//! record of its own. [`Placed`] combines the two.

use std::ops::{Deref, Range};

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::{Revision, Volume};
use crate::base::format::versioned;
use crate::state::kv::Region;
use crate::state::planner::PartitionState;

/// A list of distinct nodes. In a partition's list, the first is the preferred leader.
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

/// The size of a quorum among this many voters.
pub(crate) fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

/// Whether two lists of distinct nodes are equal but for their order.
pub(crate) fn are_same_nodes(these: &[NodeId], those: &[NodeId]) -> bool {
    these.len() == those.len() && these.iter().all(|node| those.contains(node))
}

/// The ids of a volume's first partitions, and the nodes that each was created on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct InitialPlacement {
    /// The id of the first partition. The others follow consecutively.
    pub(crate) first: PartitionId,
    pub(crate) partitions: u32,
    /// The founders of the first partitions. The pattern repeats for the rest, and is never empty.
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

/// Where a partition should be. The record overrides the volume's initial placement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) partition: PartitionId,
    pub(crate) revision: Revision,
    pub(crate) nodes: NodeList,
    /// The move towards `nodes`, until the partition reports that they are its members.
    pub(crate) pending_move: Option<PendingMove>,
    /// An operator chose the placement. Balancing leaves it alone, and it keeps its number of replicas.
    pub(crate) is_pinned: bool,
}

versioned!(Placement, "placement record", 1);

/// A move that is under way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PendingMove {
    /// The partition's members before the move.
    pub(crate) from: NodeList,
    /// The nodes in `from`, and every node that has been a target of the move, which can be redirected.
    /// Any of them may be a member at present.
    pub(crate) involved: NodeList,
}

/// A partition, with where it should be as of one view.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed<'a> {
    pub(crate) volume: &'a Volume,
    pub(super) id: PartitionId,
    pub(super) placement: Option<&'a Placement>,
}

impl<'a> Placed<'a> {
    pub(crate) fn id(self) -> PartitionId {
        self.id
    }

    /// The partition's position among the volume's first ones, unless a split has made it.
    fn first_slot(self) -> Option<u32> {
        let initial = &self.volume.initial;
        initial.id_range().contains(&self.id).then(|| (self.id.0 - initial.first.0) as u32)
    }

    /// The region that the partition was created with, unless a split has made it.
    pub(crate) fn first_region(self) -> Option<Region> {
        let Volume { settings, initial, .. } = self.volume;
        self.first_slot().map(|slot| settings.shape.layout.region(slot, initial.partitions))
    }

    /// The nodes that the partition was created on.
    pub(crate) fn founders(self) -> &'a [NodeId] {
        match self.first_slot() {
            Some(slot) => self.volume.initial.founders(slot),
            None => self.volume.birth(self.id).map_or(&[], |birth| &birth.founders),
        }
    }

    /// The nodes that the partition should be on, the preferred leader first.
    pub(crate) fn nodes(self) -> &'a [NodeId] {
        self.placement.map_or_else(|| self.founders(), |placed| &placed.nodes)
    }

    /// The revision of the partition's placement, which is zero for an initial placement.
    pub(crate) fn revision(self) -> Revision {
        self.placement.map_or_else(Revision::default, |placement| placement.revision)
    }

    /// Whether the partition has a [`Placement`] record of its own.
    pub(crate) fn has_been_placed_again(self) -> bool {
        self.placement.is_some()
    }

    pub(crate) fn is_pinned(self) -> bool {
        self.placement.is_some_and(|placement| placement.is_pinned)
    }

    pub(crate) fn pending_move(self) -> Option<&'a PendingMove> {
        self.placement?.pending_move.as_ref()
    }

    /// The last members that the partition is known to have had: during a move, those from before it.
    pub(crate) fn last_known_members(self) -> &'a [NodeId] {
        self.pending_move().map_or_else(|| self.nodes(), |pending_move| &pending_move.from)
    }

    /// Every node that may be a member of the partition.
    pub(crate) fn involved(self) -> &'a [NodeId] {
        self.pending_move().map_or_else(|| self.nodes(), |pending_move| &pending_move.involved)
    }

    /// The voters before and after the pending move. The partition may need a majority of each set.
    /// With no move, the two sets are the same.
    pub(crate) fn voter_sets(self) -> [&'a [NodeId]; 2] {
        [self.last_known_members(), self.nodes()]
    }

    /// Describes the partition to the planner.
    pub(crate) fn planner_state(self) -> PartitionState<'a> {
        let (nodes, is_pinned) = (self.nodes(), self.is_pinned());
        PartitionState {
            id: self.id(),
            volume: self.volume.id.0,
            wanted: if is_pinned { nodes.len() as u8 } else { self.volume.limits.replicas },
            nodes,
            from: self.pending_move().map(|pending_move| &*pending_move.from),
            // A change of leader would call a hand-over off.
            is_pinned: is_pinned || self.volume.is_handing_over(self.id),
        }
    }

    /// Builds the record that places the partition on `nodes`. Merely reordering the nodes starts no
    /// move, and a move that is already pending keeps its origin.
    pub(super) fn moved_to(
        self,
        nodes: NodeList,
        is_pinned: bool,
        revision: Revision,
    ) -> Placement {
        let is_move = self.pending_move().is_some() || !are_same_nodes(self.nodes(), &nodes);
        let pending_move = is_move.then(|| PendingMove {
            from: self.last_known_members().iter().copied().collect(),
            involved: self.involved().iter().chain(&*nodes).copied().collect(),
        });
        Placement { partition: self.id(), revision, nodes, pending_move, is_pinned }
    }
}
