//! A volume as a backup holds it: its settings, its grants and its chunks.
//!
//! The checks here run when a backup file is read, and again on the node that is asked to restore it.

use anyhow::{Result, ensure};
use raftstore_api::limits::{MAX_DESCRIPTION_BYTES, MAX_PARTITIONS, MAX_REPLICAS};
use raftstore_api::users::Permission;
use raftstore_api::{AccessKey, UserId};
use serde::{Deserialize, Serialize};

use crate::base::timestamp::Timestamp;
use crate::state::kv::{BackupChunk, Layout, NumberBound, Shape};
use crate::state::metadata::{Profile, User, Volume, VolumeSettings};

/// The settings that it takes to create a volume again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct VolumeSpec {
    /// In a file of version 1, the epoch in these settings is the highest that the volume may have
    /// reached.
    pub(crate) settings: VolumeSettings,
    pub(crate) description: String,
    pub(crate) capacity_gib: u32,
    pub(crate) replicas: u8,
    pub(crate) partitions: u32,
}

impl VolumeSpec {
    pub(super) fn of(volume: &Volume) -> Self {
        Self {
            settings: VolumeSettings {
                shape: Shape { layout: volume.layout().clone(), ..volume.settings.shape },
                ..volume.settings.clone()
            },
            description: volume.limits.description.clone(),
            capacity_gib: volume.limits.capacity_gib,
            replicas: volume.limits.replicas,
            partitions: volume.partitions(),
        }
    }

    /// Fails if the settings are outside the limits for a volume, or the layout does not fit the
    /// partitions.
    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.settings.shape.layout.check(self.partitions).is_ok()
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

/// A grant on a volume, with enough to tell its user from another of the same id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedGrant {
    pub(crate) user: UserId,
    pub(crate) access_key: AccessKey,
    pub(crate) user_created: Timestamp,
    pub(crate) permission: Permission,
}

impl SavedGrant {
    /// Whether `user` is the one that the grant was made to. Either the access key or the creation time
    /// must match: a user keeps the first through a restore, and the second through a key rotation.
    pub(crate) fn is_for(&self, user: &User) -> bool {
        user.profile.id == self.user
            && (user.profile.access_key == self.access_key || user.created == self.user_created)
    }
}

/// A backup chunk, with the position in its volume of the partition that it belongs to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PartitionChunk {
    pub(crate) slot: u32,
    pub(crate) chunk: BackupChunk,
}

impl PartitionChunk {
    /// Fails unless the chunk's numbers and records are within their limits, and each record belongs in
    /// this partition.
    pub(super) fn check(&self, layout: &Layout, partitions: u32) -> Result<()> {
        ensure!(self.slot < partitions, "the volume has no partition number {}", self.slot);
        ensure!(
            self.chunk.highest_number() < NumberBound::LIMIT,
            "a version, token or id is 2^53 or more"
        );
        for record in &self.chunk.records {
            ensure!(record.is_within_limits(), "a name, value or owner is outside its limits");
            let slot = layout.slot_of(&record.name, partitions);
            ensure!(slot == self.slot, "a record is in another partition than its own");
        }
        Ok(())
    }
}
