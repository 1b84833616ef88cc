//! The record of a node, and the mapping between node numbers and Raft ids.
//!
//! An operator knows a node by its number, which outlives its disks. Raft knows it by an id that names
//! one *incarnation* of that number. A node that comes back with an empty disk begins a new
//! incarnation. Every partition then treats it as a different node, and so does not count on it for the
//! votes and acknowledgements that the lost disk gave.

use raftstore::NodeId;
use raftstore_api::{Address, NodeNumber, Zone};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::View;
use crate::base::format::versioned;
use crate::state::planner::{ClusterSize, Health, NodeInfo, Vote};

/// A Raft id is the node's number, plus this constant times the count of earlier incarnations.
const IDS_PER_INCARNATION: u64 = NodeNumber::MAX + 1;
/// How many incarnations a node skips when a recovery gives it up.
const INCARNATIONS_PER_RECOVERY: u64 = 100;

/// The number by which operators know the node with this Raft id.
pub(crate) fn number_of(id: NodeId) -> NodeNumber {
    NodeNumber::in_raft_id(id.0)
}

/// The Raft id that a node has with its first disk.
pub(crate) fn first_incarnation(number: NodeNumber) -> NodeId {
    NodeId(number.get())
}

/// Where one incarnation of a node is, between joining the cluster and leaving it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stage {
    /// An empty folder may join with this number.
    Expected,
    /// The node has joined.
    Member,
    /// The node's replicas and its metadata vote are being moved to other nodes.
    Leaving,
    /// The node has left. Its record stays, so that its id is never given out again.
    Removed,
}

/// What the metadata records of a node number's latest incarnation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    pub(crate) id: NodeId,
    pub(crate) address: Address,
    pub(crate) zone: Zone,
    pub(crate) stage: Stage,
    pub(crate) health: Health,
    /// The node's disk has no room for more replicas.
    pub(crate) is_full: bool,
    /// The node may not have met every other member, because they have not all been up at once since it
    /// joined.
    pub(crate) is_new: bool,
    pub(crate) vote: Vote,
    /// The tickets (random ids) of the data folders that have joined with this number, the latest last.
    /// The latest folder may repeat its join request if the answer is lost, and none of them may begin
    /// another incarnation. A founder's folder is not listed.
    pub(crate) tickets: Vec<Uuid>,
}

versioned!(NodeRecord, "node record", 1);

impl NodeRecord {
    pub(crate) fn founder(id: NodeId, address: Address) -> Self {
        Self {
            stage: Stage::Member,
            health: Health::Up,
            is_new: false,
            ..Self::expected(id, address)
        }
    }

    pub(crate) fn expected(id: NodeId, address: Address) -> Self {
        Self {
            id,
            address,
            zone: Zone::default(),
            stage: Stage::Expected,
            health: Health::Down,
            is_full: false,
            is_new: true,
            vote: Vote::Auto,
            tickets: Vec::new(),
        }
    }

    /// The record that ends this incarnation and expects the next. The operator's settings carry over.
    pub(crate) fn next_incarnation(&self) -> Self {
        let next = Self::expected(NodeId(self.id.0 + IDS_PER_INCARNATION), self.address.clone());
        Self { zone: self.zone.clone(), vote: self.vote, tickets: self.tickets.clone(), ..next }
    }

    /// The id one incarnation below this one. No earlier incarnation has a higher id.
    pub(crate) fn previous_incarnation(&self) -> Option<NodeId> {
        self.id.0.checked_sub(IDS_PER_INCARNATION).map(NodeId)
    }

    /// Like [`next_incarnation`](Self::next_incarnation), but skips many ids. A recovery may have lost
    /// the records of some later incarnations, and their ids must not be used again.
    pub(crate) fn incarnation_after_recovery(&self) -> Self {
        Self {
            id: NodeId(self.id.0 + INCARNATIONS_PER_RECOVERY * IDS_PER_INCARNATION),
            ..self.next_incarnation()
        }
    }

    pub(crate) fn number(&self) -> NodeNumber {
        number_of(self.id)
    }

    /// Whether the node has joined, and has not left.
    pub(crate) fn takes_part(&self) -> bool {
        matches!(self.stage, Stage::Member | Stage::Leaving)
    }

    /// Describes the node to the planner.
    pub(crate) fn info(&self) -> NodeInfo<'_> {
        let is_leaving = self.stage == Stage::Leaving;
        NodeInfo {
            id: self.id,
            zone: self.zone.as_str(),
            // There is no point in waiting for the return of a node that is to leave.
            health: if is_leaving && self.health != Health::Up {
                Health::Lost
            } else {
                self.health
            },
            is_leaving,
            is_full: self.is_full,
            vote: self.vote,
        }
    }
}

impl View {
    /// How many nodes the cluster is meant to have: all but those that are leaving or removed.
    pub(crate) fn size(&self) -> ClusterSize {
        ClusterSize(self.listed().filter(|node| node.stage != Stage::Leaving).count())
    }
}
