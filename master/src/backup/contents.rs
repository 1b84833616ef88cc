//! A volume as a backup holds it, and the checks that it passes in a file and again on a node.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::admin::{MAX_DESCRIPTION_BYTES, MAX_PARTITIONS, MAX_REPLICAS};
use crate::kv::{Layout, Parcel, VersionEpoch};
use crate::metadata::{Profile, Volume, VolumeSettings};

/// What it takes to make a volume again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Blueprint {
    /// The epoch in it is the highest that the volume may have reached.
    pub(crate) settings: VolumeSettings,
    pub(crate) description: String,
    pub(crate) capacity_gib: u32,
    pub(crate) replicas: u8,
    pub(crate) partitions: u32,
}

impl Blueprint {
    pub(super) fn of(volume: &Volume, recoveries: u8) -> Self {
        let mut settings = volume.settings.clone();
        // A partition that has not been written since its recovery shows no sign of it.
        let epoch = &mut settings.shape.version_epoch;
        *epoch = epoch.after(recoveries).unwrap_or(VersionEpoch(u8::MAX));
        Self {
            settings,
            description: volume.terms.description.clone(),
            capacity_gib: volume.terms.capacity_gib,
            replicas: volume.terms.replicas,
            partitions: volume.partitions(),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_laid_out = match &self.settings.shape.layout {
            Layout::Hash => true,
            Layout::Range(splits) => {
                splits.len() + 1 == self.partitions as usize && Layout::check_splits(splits).is_ok()
            }
        };
        ensure!(
            is_laid_out
                && (1..=MAX_PARTITIONS).contains(&self.partitions)
                && (1..=MAX_REPLICAS).contains(&self.replicas)
                && self.capacity_gib > 0
                && self.description.len() <= MAX_DESCRIPTION_BYTES,
            "volume {} has settings that no volume can have",
            self.settings.name
        );
        Ok(())
    }
}

pub(super) fn check_user(user: &Profile) -> Result<()> {
    ensure!(
        user.description.len() <= MAX_DESCRIPTION_BYTES,
        "the description of user {} is over {MAX_DESCRIPTION_BYTES} bytes",
        user.id
    );
    Ok(())
}

/// A parcel of the volume's partition number `slot`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub(crate) slot: u32,
    pub(crate) parcel: Parcel,
}

impl Piece {
    pub(super) fn check(&self, layout: &Layout, partitions: u32) -> Result<()> {
        ensure!(self.slot < partitions, "the volume has no partition number {}", self.slot);
        ensure!(self.parcel.epoch().is_some(), "a version, token or id is 2^53 or more");
        for record in &self.parcel.records {
            ensure!(record.is_within_limits(), "a name, value or owner is outside its limits");
            let slot = layout.slot_of(&record.name, partitions);
            ensure!(slot == self.slot, "a record is in another partition than its own");
        }
        Ok(())
    }
}
