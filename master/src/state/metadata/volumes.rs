//! The records of volumes, live and deleted.

use itertools::Itertools;
use raftstore::PartitionId;
use raftstore_api::{UserId, VolumeName, Zone};
use serde::{Deserialize, Serialize};

use super::{InitialPlacement, NodeList, Revision, View};
use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;
use crate::state::kv::{RouteEpoch, Shape, Watermark};
use crate::state::planner::FEWEST_TOLERANT;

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
pub(crate) struct VolumeLimits {
    pub(crate) description: String,
    pub(crate) capacity_gib: u32,
    /// How many replicas each partition is to have.
    pub(crate) replicas: u8,
    /// It was last seen to have reached its capacity.
    pub(crate) is_full: bool,
}

impl VolumeLimits {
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
    pub(crate) limits: VolumeLimits,
    pub(crate) route_epoch: RouteEpoch,
    pub(crate) initial: InitialPlacement,
    /// The floor of its [`Numbering`](super::Numbering), if it has one. The view fills it in.
    #[serde(skip)]
    pub(crate) own_floor: Option<Watermark>,
}

versioned!(Volume, "volume record", 1);

impl Volume {
    pub(crate) fn partitions(&self) -> u32 {
        self.initial.partitions
    }

    /// The id of the volume's partition number `slot`, counting from 0.
    pub(crate) fn partition(&self, slot: u32) -> PartitionId {
        self.initial.id(slot)
    }

    /// The versions, tokens and ids that it gives out are above this.
    pub(crate) fn floor(&self) -> Watermark {
        self.own_floor.unwrap_or_else(|| self.settings.shape.version_epoch.floor())
    }

    /// Whether it has reached its capacity, so that writes which add data are refused.
    pub(crate) fn is_full(&self) -> bool {
        self.limits.is_full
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

versioned!(RetiredVolume, "retired volume record", 1);

impl RetiredVolume {
    pub(super) fn can_serve(&self) -> bool {
        self.holders.len() >= usize::from(self.quorum)
    }
}

impl View {
    /// The zones that the volume's replicas are placed in, in order.
    pub(crate) fn zones_of<'a>(&'a self, volume: &'a Volume) -> Vec<&'a Zone> {
        let nodes = self.partitions_of(volume).flat_map(|placed| placed.nodes()).unique();
        nodes.filter_map(|&node| Some(&self.member(node)?.zone)).sorted().dedup().collect()
    }

    /// The volumes that cannot bear a failure, only because they ask for too few replicas.
    pub(crate) fn fragile_volumes(&self) -> impl Iterator<Item = &Volume> {
        let has_nodes = self.size().can_bear_a_failure();
        let volumes = self.volumes.values().map(|volume| &**volume);
        volumes.filter(move |it| has_nodes && usize::from(it.limits.replicas) < FEWEST_TOLERANT)
    }
}
