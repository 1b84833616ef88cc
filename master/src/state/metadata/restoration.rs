//! The record of a volume's name having been restored from a backup.

use raftstore_api::VolumeName;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{View, Volume, VolumeId};
use crate::base::format::versioned;
use crate::state::kv::EpochNumber;

/// Tells one backup from any other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BackupId(pub(crate) Uuid);

/// The last restore under a name. It outlives the volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Restoration {
    pub(crate) name: VolumeName,
    pub(crate) volume: VolumeId,
    pub(crate) epoch: EpochNumber,
    /// Present until all of this backup has been loaded.
    pub(crate) awaits: Option<BackupId>,
}

versioned!(Restoration, "record of a restore", 1);

impl View {
    /// The backup that the volume is being filled from. Until that ends it serves nothing.
    pub(crate) fn awaited_backup(&self, volume: &Volume) -> Option<BackupId> {
        self.restorations.get(&volume.settings.name).filter(|last| last.volume == volume.id)?.awaits
    }
}
