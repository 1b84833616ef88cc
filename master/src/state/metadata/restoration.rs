//! The record of a restore from a backup, which is kept for each volume name that has had one.

use raftstore_api::VolumeName;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{View, Volume, VolumeId};
use crate::base::format::versioned;
use crate::state::kv::EpochNumber;

/// The unique id of a backup.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BackupId(pub(crate) Uuid);

/// The latest restore under a volume name. The record outlives the volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Restoration {
    pub(crate) name: VolumeName,
    pub(crate) volume: VolumeId,
    pub(crate) epoch: EpochNumber,
    /// The backup that the volume is being filled from, or `None` once all of it has been loaded.
    pub(crate) awaits: Option<BackupId>,
}

versioned!(Restoration, "record of a restore", 1);

impl View {
    /// The backup that the volume is being filled from, if any. The volume serves nothing until that
    /// ends.
    pub(crate) fn awaited_backup(&self, volume: &Volume) -> Option<BackupId> {
        self.restorations.get(&volume.settings.name).filter(|last| last.volume == volume.id)?.awaits
    }
}
