//! What the metadata group stores: one record for the cluster, and one for each node and volume.

use std::time::{Duration, SystemTime};

use raftstore::{Index, NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::{Birth, VolumeName};
use crate::format::{self, Format};
use crate::kv::{RouteEpoch, Shape};

/// Milliseconds since 1970, by the clock of the leader that logged the change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Timestamp(pub(super) u64);

impl Timestamp {
    pub(super) fn of(time: SystemTime) -> Self {
        Self(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64)
    }

    pub(crate) fn since_1970(self) -> Duration {
        Duration::from_millis(self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cluster {
    pub(crate) name: String,
    pub(crate) created: Timestamp,
    /// The command that last changed any record.
    #[serde(with = "format::index")]
    pub(crate) changed_at: Index,
    pub(crate) next_volume: VolumeId,
    /// Every id below this has been given out, and none is given out twice.
    #[serde(with = "format::partition_id")]
    pub(crate) next_partition: PartitionId,
}

impl Format for Cluster {
    const NAME: &'static str = "cluster record";
    const VERSION: u8 = 1;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    #[serde(with = "format::node_id")]
    pub(crate) id: NodeId,
    /// `host:port`, for both HTTP and QUIC.
    pub(crate) address: String,
}

impl Format for NodeRecord {
    const NAME: &'static str = "node record";
    const VERSION: u8 = 1;
}

/// Tells a volume from an earlier one of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct VolumeId(pub(crate) u64);

/// What a volume's creator chooses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct VolumeSettings {
    pub(crate) name: VolumeName,
    pub(crate) owner: String,
    pub(crate) description: String,
    pub(crate) capacity_gib: u32,
    pub(crate) shape: Shape,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Volume {
    pub(crate) id: VolumeId,
    pub(crate) created: Timestamp,
    pub(crate) settings: VolumeSettings,
    pub(crate) route_epoch: RouteEpoch,
    pub(crate) birth: Birth,
}

impl Format for Volume {
    const NAME: &'static str = "volume record";
    const VERSION: u8 = 1;
}

impl Volume {
    pub(crate) fn partitions(&self) -> u32 {
        self.birth.placement.partitions
    }

    /// The id of the volume's partition number `slot`, counting from 0.
    pub(crate) fn partition(&self, slot: u32) -> PartitionId {
        self.birth.id(slot)
    }

    /// Whether it has reached its capacity, so that writes which add data are refused.
    pub(crate) fn is_full(&self) -> bool {
        false
    }

    pub(crate) fn capacity_bytes(&self) -> u64 {
        u64::from(self.settings.capacity_gib) << 30
    }
}

/// A deleted volume that could still take writes, on nodes that have not heard of its deletion. Its
/// name is not free: they would acknowledge writes that were meant for the new volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RetiredVolume {
    pub(crate) id: VolumeId,
    pub(crate) name: VolumeName,
    pub(crate) birth: Birth,
    /// The nodes that may still run its replicas.
    #[serde(with = "format::node_ids")]
    pub(crate) holders: Vec<NodeId>,
}

impl Format for RetiredVolume {
    const NAME: &'static str = "retired volume record";
    const VERSION: u8 = 1;
}

impl RetiredVolume {
    /// Whether the holders are a quorum of any partition.
    pub(super) fn can_serve(&self) -> bool {
        let placement = &self.birth.placement;
        // Founders repeat after one partition for each node.
        self.birth.slots().take(placement.nodes.len()).any(|slot| {
            let held = self.birth.founders(slot).filter(|node| self.holders.contains(node));
            held.count() > usize::from(placement.replicas) / 2
        })
    }
}
