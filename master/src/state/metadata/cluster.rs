//! The records that are about the cluster as a whole: its settings, allocators and rate limits.

use std::time::Duration;

use raftstore::{Command, Index, PartitionId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{NodeList, VolumeId};
use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;

/// The log index of the command that last changed something, below a count of recoveries. A command
/// that was decided on an earlier revision is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Revision(pub(super) Index);

impl Revision {
    const INDEX_BITS: u32 = 45;

    /// After a recovery it outranks all that the lost nodes may have gone on to.
    pub(super) fn of(command: &Command) -> Self {
        Self(command.index() + (u64::from(command.recoveries()) << Self::INDEX_BITS))
    }

    pub(crate) fn recoveries(self) -> u8 {
        (self.0.0 >> Self::INDEX_BITS) as u8
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cluster {
    pub(crate) name: String,
    /// Tells it from another cluster that was founded with the same name and nodes.
    pub(crate) uuid: Uuid,
    pub(crate) created: Timestamp,
    /// Of any record.
    pub(crate) revision: Revision,
    /// The revision of the nodes' records.
    pub(crate) nodes_revision: Revision,
    /// No volume is created, and nothing is moved for the sake of balance.
    pub(crate) is_frozen: bool,
    pub(crate) next_volume: VolumeId,
    /// Every id below this has been given out, and none is given out twice.
    pub(crate) next_partition: PartitionId,
    /// The lives that recoveries have given up.
    pub(crate) lost: NodeList,
}

versioned!(Cluster, "cluster record", 1);

/// How often each node serves a route.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RateLimit {
    /// The route's operation id in the API's description, in lower case.
    pub(crate) route: String,
    pub(crate) per_second: u32,
    /// How long a request may wait for its turn.
    pub(crate) patience: Duration,
}

versioned!(RateLimit, "rate limit", 1);
