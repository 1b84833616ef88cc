//! The record of a node.
//!
//! An operator knows a node by its number, which outlives its disks. Raft knows it by an id that
//! names one *life* of that number. A node that comes back empty begins a new life, so to every
//! partition it is a stranger, and nothing that the lost disk promised is taken to be its own.

use std::fmt;
use std::str::FromStr;

use raftstore::NodeId;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{View, Zone};
use crate::address::Address;
use crate::format::{self, Format};
use crate::planner::{ClusterSize, Health, Site, Vote};

/// An id is this times the count of earlier lives, plus the number.
const IDS_PER_LIFE: u64 = 1_000_000_000;
/// How many lives a node skips when a recovery gives it up.
const LIVES_PER_RECOVERY: u64 = 100;

/// What `--id` gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub(crate) struct NodeNumber(u64);

#[derive(Debug, thiserror::Error)]
#[error("a node's id is from 1 to {}", NodeNumber::MAX)]
pub(crate) struct BadNodeNumber;

impl NodeNumber {
    pub(crate) const MAX: u64 = IDS_PER_LIFE - 1;

    pub(crate) fn of(id: NodeId) -> Self {
        Self(id.0 % IDS_PER_LIFE)
    }

    pub(crate) fn get(self) -> u64 {
        self.0
    }

    pub(crate) fn first_life(self) -> NodeId {
        NodeId(self.0)
    }
}

impl TryFrom<u64> for NodeNumber {
    type Error = BadNodeNumber;

    fn try_from(number: u64) -> Result<Self, BadNodeNumber> {
        if (1..=Self::MAX).contains(&number) { Ok(Self(number)) } else { Err(BadNodeNumber) }
    }
}

impl FromStr for NodeNumber {
    type Err = BadNodeNumber;

    fn from_str(text: &str) -> Result<Self, BadNodeNumber> {
        text.parse::<u64>().map_err(|_| BadNodeNumber)?.try_into()
    }
}

impl fmt::Display for NodeNumber {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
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
    #[serde(with = "format::node_id")]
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

impl Format for NodeRecord {
    const NAME: &'static str = "node record";
    const VERSION: u8 = 1;
}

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
    pub(crate) fn reborn(&self) -> Self {
        let next = Self::expected(NodeId(self.id.0 + IDS_PER_LIFE), self.address.clone());
        Self { zone: self.zone.clone(), vote: self.vote, tickets: self.tickets.clone(), ..next }
    }

    /// The id just below this life's, which is no less than that of any life before it.
    pub(crate) fn life_before(&self) -> Option<NodeId> {
        self.id.0.checked_sub(IDS_PER_LIFE).map(NodeId)
    }

    /// The same after a recovery, which may have lost the record of some later lives.
    pub(crate) fn reborn_later(&self) -> Self {
        Self { id: NodeId(self.id.0 + LIVES_PER_RECOVERY * IDS_PER_LIFE), ..self.reborn() }
    }

    pub(crate) fn number(&self) -> NodeNumber {
        NodeNumber::of(self.id)
    }

    /// Whether it has joined, and has not left.
    pub(crate) fn takes_part(&self) -> bool {
        matches!(self.stage, Stage::Member | Stage::Leaving)
    }

    pub(crate) fn site(&self) -> Site<'_> {
        let is_leaving = self.stage == Stage::Leaving;
        Site {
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
