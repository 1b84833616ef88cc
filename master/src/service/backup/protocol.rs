//! What `master backup` and `master restore` ask of a node, and what it answers. To add an operation,
//! add a variant at the end.

use raftstore::PartitionId;
use serde::{Deserialize, Serialize};

use super::{PartitionChunk, SavedGrant, UsedNumbers, VolumeSpec};
use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;
use crate::state::kv::{Bookmark, NumberBound, TransactionId};
use crate::state::metadata::{BackupId, Profile, SplitBytes, User, VolumeId};

/// A request of the backup client. Both commands send `Catalog`. A backup then sends `Capture`, `Read`,
/// `Renew` and `Release`, and a restore sends the others.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Request {
    Catalog,
    /// Reads one batch of chunks, from the cursor on. These are the partitions from its slot on, or the first of them.
    Read(Cursor, Vec<PartitionId>),
    /// Creates a volume that serves nothing yet, or finds the one that a restore of this backup has
    /// begun.
    Begin {
        backup: BackupId,
        spec: Box<VolumeSpec>,
        owner: Profile,
        past: UsedNumbers,
        split_bytes: SplitBytes,
    },
    /// Loads chunks into a volume that is being restored, at most one for each partition.
    Load {
        backup: BackupId,
        volume: VolumeId,
        chunks: Vec<PartitionChunk>,
    },
    /// Creates users. One whose id is taken is skipped.
    AddUsers(Vec<Profile>),
    /// Puts the restored volumes into service, all at once.
    Finish(Vec<VolumeId>),
    /// Adds grants on a volume that is being restored. One whose user the cluster lacks is skipped.
    AddGrants {
        backup: BackupId,
        volume: VolumeId,
        grants: Vec<SavedGrant>,
    },
    /// Begins an export on every partition of a volume, all at one instant.
    Capture(VolumeId),
    /// Keeps a volume's exports for another [`EXPORT_TIME`](crate::state::kv::EXPORT_TIME).
    Renew(VolumeId, TransactionId),
    /// Drops a volume's exports.
    Release(VolumeId, TransactionId),
}

versioned!(Request, "backup request", 2);

/// A node's answer to a [`Request`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    Catalog(Catalog),
    /// A batch of chunks, and the cursor from which to read on.
    Chunks(Vec<PartitionChunk>, Cursor),
    /// The partition's leader does not have the export at the cursor's chunk.
    ExportLost,
    VolumeDeleted,
    /// The volume is ready to be loaded. `replicas` is the count that the cluster's size allows it.
    Begun {
        volume: VolumeId,
        replicas: u8,
    },
    Done,
    /// The volume's exports have begun, and can be read from this cursor on. The settings and the partitions are
    /// those of that instant.
    Captured(Cursor, Box<VolumeSpec>, Vec<PartitionId>),
}

versioned!(Answer, "answer to a backup request", 2);

/// The cluster's users and volumes, at one instant.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Catalog {
    pub(crate) cluster_name: String,
    /// When the catalog was made, by the clock of the node that answers.
    pub(crate) time: Timestamp,
    pub(crate) users: Vec<User>,
    pub(crate) volumes: Vec<Listing>,
}

/// One volume in the [`Catalog`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub(crate) id: VolumeId,
    pub(crate) spec: VolumeSpec,
    /// The backup that the volume is being restored from, if its restore is unfinished.
    pub(crate) awaits: Option<BackupId>,
    /// No version, token or id that clients have seen of the volume is above this.
    pub(crate) ceiling: NumberBound,
    pub(crate) grants: Vec<SavedGrant>,
    pub(crate) split_bytes: SplitBytes,
}

/// How far the reading of a volume has come.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) volume: VolumeId,
    pub(crate) slot: u32,
    pub(crate) bookmark: Bookmark,
}
