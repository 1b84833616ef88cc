//! The records that are about the cluster as a whole: its settings, allocators and rate limits.

use std::time::Duration;

use raftstore::{Command, Index, PartitionId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{NodeList, VolumeId};
use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;
use crate::state::kv::HandOverId;

/// Identifies the command that last changed a record. A command that was decided on an earlier revision
/// is refused. The low bits are the log index, and the high bits count the metadata group's recoveries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Revision(pub(super) Index);

impl Revision {
    const INDEX_BITS: u32 = 45;

    /// The revision that a command gives to what it changes. A recovery can take the log back, so the
    /// count of recoveries makes the revision higher than any that the lost nodes may have reached.
    pub(super) fn of(command: &Command) -> Self {
        Self(command.index() + (u64::from(command.recoveries()) << Self::INDEX_BITS))
    }

    /// The id of a hand-over that begins at this revision.
    pub(super) fn hand_over_id(self) -> HandOverId {
        HandOverId(self.0.0)
    }

    /// How many times the metadata group had been recovered at this revision.
    pub(crate) fn recoveries(self) -> u8 {
        (self.0.0 >> Self::INDEX_BITS) as u8
    }
}

/// The one record of the cluster's identity, settings and id allocators.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cluster {
    pub(crate) name: String,
    /// Distinguishes the cluster from another that was founded with the same name and nodes.
    pub(crate) uuid: Uuid,
    pub(crate) created: Timestamp,
    /// The revision of the latest change to any record.
    pub(crate) revision: Revision,
    /// The revision of the nodes' records.
    pub(crate) nodes_revision: Revision,
    /// While this is set, no volume is created, and nothing is moved for the sake of balance.
    pub(crate) is_frozen: bool,
    pub(crate) next_volume: VolumeId,
    /// Every id below this has been given out, and none is given out twice.
    pub(crate) next_partition: PartitionId,
    /// The incarnations of nodes that recoveries have given up.
    pub(crate) lost: NodeList,
}

versioned!(Cluster, "cluster record", 1);

/// A limit on how many requests to one route each node serves in a second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RateLimit {
    /// The route's operation id in the API's description, in lower case.
    pub(crate) route: String,
    pub(crate) per_second: u32,
    /// How long a request may wait for its turn.
    pub(crate) patience: Duration,
}

versioned!(RateLimit, "rate limit", 1);
