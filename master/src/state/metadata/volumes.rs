//! The records of volumes, live and deleted.

use std::sync::Arc;

use itertools::Itertools;
use raftstore_api::{UserId, VolumeName, Zone};
use serde::{Deserialize, Serialize};

use super::{Growth, InitialPlacement, NodeList, Revision, View};
use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;
use crate::state::kv::{NumberBound, RouteEpoch, Shape};
use crate::state::planner::FEWEST_TOLERANT;

/// A volume's id, which is never reused. It distinguishes the volume from an earlier one of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct VolumeId(pub(crate) u64);

/// The settings that are chosen when a volume is created. Of these, only `owner` can change later.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct VolumeSettings {
    pub(crate) name: VolumeName,
    pub(crate) owner: UserId,
    pub(crate) shape: Shape,
}

/// The properties of a volume that an update can change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct VolumeLimits {
    pub(crate) description: String,
    pub(crate) capacity_gib: u32,
    /// How many replicas each partition is to have.
    pub(crate) replicas: u8,
    /// The volume had reached its capacity when it was last measured.
    pub(crate) is_full: bool,
}

impl VolumeLimits {
    pub(crate) fn capacity_bytes(&self) -> u64 {
        u64::from(self.capacity_gib) << 30
    }
}

/// The record of a live volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Volume {
    pub(crate) id: VolumeId,
    pub(crate) created: Timestamp,
    pub(crate) revision: Revision,
    pub(crate) settings: VolumeSettings,
    pub(crate) limits: VolumeLimits,
    pub(crate) route_epoch: RouteEpoch,
    pub(crate) initial: InitialPlacement,
    /// The floor of the volume's [`Numbering`](super::Numbering), if it has one. It is not stored with
    /// the volume, but filled in when the record enters a view.
    #[serde(skip)]
    pub(crate) own_floor: Option<NumberBound>,
    /// This is a record of its own too, and is attached when it enters a view.
    #[serde(skip)]
    pub(crate) growth: Option<Arc<Growth>>,
}

versioned!(Volume, "volume record", 1);

impl Volume {
    /// The bound above which the volume's versions, lock tokens and sequence ids start.
    pub(crate) fn floor(&self) -> NumberBound {
        self.own_floor.unwrap_or_else(|| self.settings.shape.version_epoch.floor())
    }

    /// Whether the volume has reached its capacity, so that writes which add data are refused.
    pub(crate) fn is_full(&self) -> bool {
        self.limits.is_full
    }
}

/// A deleted volume that could still take writes, on nodes that have not heard of its deletion. Its
/// name cannot be reused yet, or those nodes would acknowledge writes that were meant for the new
/// volume.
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
    /// Whether enough holders remain that one of the partitions might still have a quorum.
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

    /// The volumes that cannot survive a node's failure because they ask for too few replicas, although
    /// the cluster has enough nodes.
    pub(crate) fn fragile_volumes(&self) -> impl Iterator<Item = &Volume> {
        let has_nodes = self.size().can_bear_a_failure();
        let volumes = self.volumes.values().map(|volume| &**volume);
        volumes.filter(move |it| has_nodes && usize::from(it.limits.replicas) < FEWEST_TOLERANT)
    }
}
