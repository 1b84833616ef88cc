//! The record of a node.
//!
//! An operator knows a node by its number, which outlives its disks. Raft knows it by an id that
//! names one *life* of that number. A node that comes back empty begins a new life, so to every
//! partition it is a stranger, and nothing that the lost disk promised is taken to be its own.

use raftstore::NodeId;
use raftstore_api::{Address, NodeNumber, Zone};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::View;
use crate::base::format::versioned;
use crate::state::planner::{ClusterSize, Health, NodeInfo, Vote};

/// An id is this times the count of earlier lives, plus the number.
const IDS_PER_INCARNATION: u64 = NodeNumber::MAX + 1;
/// How many lives a node skips when a recovery gives it up.
const INCARNATIONS_PER_RECOVERY: u64 = 100;

/// The number by which operators know the node with this Raft id.
pub(crate) fn number_of(id: NodeId) -> NodeNumber {
    NodeNumber::in_raft_id(id.0)
}

/// The Raft id that a node has with its first disk.
pub(crate) fn first_incarnation(number: NodeNumber) -> NodeId {
    NodeId(number.get())
}

/// How far one life of a node has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stage {
    /// An empty folder may join with this number.
    Expected,
    Member,
    /// Its replicas and its vote are being moved to others.
    Leaving,
    /// The record stays, so that the id is never given out again.
    Removed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    pub(crate) id: NodeId,
    pub(crate) address: Address,
    pub(crate) zone: Zone,
    pub(crate) stage: Stage,
    pub(crate) health: Health,
    /// Its disk has no room for more replicas.
    pub(crate) is_full: bool,
    /// It may not have met every other member: they have not all been up at once since it joined.
    pub(crate) is_new: bool,
    pub(crate) vote: Vote,
    /// Each names a folder that has joined with this number, the latest last. That one may ask again
    /// if the answer is lost, and none may begin another life. A founder's folder has none.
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

    /// Ends this life, and waits for the next. What the operator has said of the node stays.
    pub(crate) fn next_incarnation(&self) -> Self {
        let next = Self::expected(NodeId(self.id.0 + IDS_PER_INCARNATION), self.address.clone());
        Self { zone: self.zone.clone(), vote: self.vote, tickets: self.tickets.clone(), ..next }
    }

    /// The id just below this life's, which is no less than that of any life before it.
    pub(crate) fn previous_incarnation(&self) -> Option<NodeId> {
        self.id.0.checked_sub(IDS_PER_INCARNATION).map(NodeId)
    }

    /// The same after a recovery, which may have lost the record of some later lives.
    pub(crate) fn incarnation_after_recovery(&self) -> Self {
        Self {
            id: NodeId(self.id.0 + INCARNATIONS_PER_RECOVERY * IDS_PER_INCARNATION),
            ..self.next_incarnation()
        }
    }

    pub(crate) fn number(&self) -> NodeNumber {
        number_of(self.id)
    }

    /// Whether it has joined, and has not left.
    pub(crate) fn takes_part(&self) -> bool {
        matches!(self.stage, Stage::Member | Stage::Leaving)
    }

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
    pub(crate) fn size(&self) -> ClusterSize {
        ClusterSize(self.listed().filter(|node| node.stage != Stage::Leaving).count())
    }
}
