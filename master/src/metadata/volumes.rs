//! The records of volumes, live and deleted.

use raftstore::PartitionId;
use serde::{Deserialize, Serialize};

use super::{Birth, NodeList, Revision, UserId, VolumeName};
use crate::format::Format;
use crate::kv::{RouteEpoch, Shape, Watermark};
use crate::timestamp::Timestamp;

/// Tells a volume from an earlier one of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct VolumeId(pub(crate) u64);

/// What a volume's creator chooses. Only the owner can change later.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct VolumeSettings {
    pub(crate) name: VolumeName,
    pub(crate) owner: UserId,
    pub(crate) shape: Shape,
}

/// What can change in a volume's life.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) description: String,
    pub(crate) capacity_gib: u32,
    /// How many replicas each partition is to have.
    pub(crate) replicas: u8,
    /// It was last seen to have reached its capacity.
    pub(crate) is_full: bool,
}

impl Terms {
    pub(crate) fn capacity_bytes(&self) -> u64 {
        u64::from(self.capacity_gib) << 30
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Volume {
    pub(crate) id: VolumeId,
    pub(crate) created: Timestamp,
    pub(crate) revision: Revision,
    pub(crate) settings: VolumeSettings,
    pub(crate) terms: Terms,
    pub(crate) route_epoch: RouteEpoch,
    pub(crate) birth: Birth,
    /// The floor of its [`Numbering`](super::Numbering), if it has one. The view fills it in.
    #[serde(skip)]
    pub(crate) own_floor: Option<Watermark>,
}

impl Format for Volume {
    const NAME: &'static str = "volume record";
    const VERSION: u8 = 1;
}

impl Volume {
    pub(crate) fn partitions(&self) -> u32 {
        self.birth.partitions
    }

    /// The id of the volume's partition number `slot`, counting from 0.
    pub(crate) fn partition(&self, slot: u32) -> PartitionId {
        self.birth.id(slot)
    }

    /// The versions, tokens and ids that it gives out are above this.
    pub(crate) fn floor(&self) -> Watermark {
        self.own_floor.unwrap_or_else(|| self.settings.shape.version_epoch.floor())
    }

    /// Whether it has reached its capacity, so that writes which add data are refused.
    pub(crate) fn is_full(&self) -> bool {
        self.terms.is_full
    }
}

/// A deleted volume that could still take writes, on nodes that have not heard of its deletion. Its
/// name is not free: they would acknowledge writes that were meant for the new volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RetiredVolume {
    pub(crate) id: VolumeId,
    pub(crate) name: VolumeName,
    /// The nodes that may still run its replicas.
    pub(crate) holders: NodeList,
    /// The fewest nodes that are a quorum of any of its partitions.
    pub(crate) quorum: u8,
}

impl Format for RetiredVolume {
    const NAME: &'static str = "retired volume record";
    const VERSION: u8 = 1;
}

impl RetiredVolume {
    pub(super) fn can_serve(&self) -> bool {
        self.holders.len() >= usize::from(self.quorum)
    }
}
