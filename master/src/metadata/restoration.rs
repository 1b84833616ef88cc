//! The record of a volume's name having been restored from a backup.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{View, Volume, VolumeId, VolumeName};
use crate::format::Format;
use crate::kv::VersionEpoch;

/// Tells one backup from any other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BackupId(pub(crate) Uuid);

/// The last restore under a name. It outlives the volume, so that the next one takes a later epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Restoration {
    pub(crate) name: VolumeName,
    pub(crate) volume: VolumeId,
    pub(crate) epoch: VersionEpoch,
    /// Present until all of this backup has been loaded.
    pub(crate) awaits: Option<BackupId>,
}

impl Format for Restoration {
    const NAME: &'static str = "record of a restore";
    const VERSION: u8 = 1;
}

impl View {
    /// No partition's epoch is further than this above its volume's. A recovery need not strand the
    /// metadata group, but each gives up a node.
    pub(crate) fn most_recoveries(&self) -> u8 {
        self.lost_nodes().len().try_into().unwrap_or(u8::MAX).max(self.revision().recoveries())
    }

    /// The backup that the volume is being filled from. Until that ends it serves nothing.
    pub(crate) fn awaited_backup(&self, volume: &Volume) -> Option<BackupId> {
        self.restorations.get(&volume.settings.name).filter(|last| last.volume == volume.id)?.awaits
    }
}
