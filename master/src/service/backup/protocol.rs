//! What `master backup` and `master restore` ask of a node. New operations are new variants.

use serde::{Deserialize, Serialize};

use super::{PartitionChunk, Past, SavedGrant, VolumeSpec};
use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;
use crate::state::kv::{Bookmark, Watermark};
use crate::state::metadata::{BackupId, Profile, User, VolumeId};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Request {
    Catalog,
    /// The pieces from here on, as many as make a batch.
    Read(Cursor),
    /// Makes a volume that serves nothing yet, or finds the one that this backup has begun.
    Begin {
        backup: BackupId,
        spec: Box<VolumeSpec>,
        owner: Profile,
        past: Past,
    },
    /// At most one piece for each partition.
    Load {
        backup: BackupId,
        volume: VolumeId,
        chunks: Vec<PartitionChunk>,
    },
    /// Those whose id is taken are passed over.
    AddUsers(Vec<Profile>),
    /// Lets the volumes serve, all at once.
    Finish(Vec<VolumeId>),
    /// Those whose user the cluster does not have are passed over.
    AddGrants {
        backup: BackupId,
        volume: VolumeId,
        grants: Vec<SavedGrant>,
    },
}

versioned!(Request, "backup request", 2);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    Catalog(Catalog),
    /// With the place after them.
    Chunks(Vec<PartitionChunk>, Cursor),
    /// The partition no longer has the export, and must be read again from its start.
    ExportLost,
    VolumeDeleted,
    Begun {
        volume: VolumeId,
        replicas: u8,
    },
    Done,
}

versioned!(Answer, "answer to a backup request", 2);

/// The cluster's users and volumes, at one instant.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Catalog {
    pub(crate) cluster_name: String,
    /// By the clock of the node that answers.
    pub(crate) time: Timestamp,
    pub(crate) users: Vec<User>,
    pub(crate) volumes: Vec<Listing>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub(crate) id: VolumeId,
    pub(crate) spec: VolumeSpec,
    /// The backup that it is being restored from.
    pub(crate) awaits: Option<BackupId>,
    /// No number that clients have seen of it is above this.
    pub(crate) ceiling: Watermark,
    pub(crate) grants: Vec<SavedGrant>,
}

/// A place in the reading of a volume.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) volume: VolumeId,
    pub(crate) slot: u32,
    /// `None` at the partition's start.
    pub(crate) bookmark: Option<Bookmark>,
}
