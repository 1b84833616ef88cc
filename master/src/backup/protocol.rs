//! What `master backup` and `master restore` ask of a node. New operations are new variants.

use serde::{Deserialize, Serialize};

use super::{Blueprint, Piece};
use crate::format::Format;
use crate::kv::Bookmark;
use crate::metadata::{BackupId, Profile, VolumeId};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Request {
    Catalog,
    /// The pieces from here on, as many as make a batch.
    Read(Cursor),
    /// Makes a volume that serves nothing yet, or finds the one that this backup has begun. The
    /// blueprint's epoch is the highest in the backup.
    Begin {
        backup: BackupId,
        blueprint: Blueprint,
        owner: Profile,
    },
    /// At most one piece for each partition.
    Load {
        backup: BackupId,
        volume: VolumeId,
        pieces: Vec<Piece>,
    },
    /// Those whose id is taken are passed over.
    AddUsers(Vec<Profile>),
    /// Lets the volumes serve, all at once.
    Finish(Vec<VolumeId>),
}

impl Format for Request {
    const NAME: &'static str = "backup request";
    const VERSION: u8 = 1;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    Catalog(Catalog),
    /// With the place after them.
    Pieces(Vec<Piece>, Cursor),
    /// The partition no longer has the export, and must be read again from its start.
    ExportLost,
    VolumeDeleted,
    Begun(Listing),
    Done,
}

impl Format for Answer {
    const NAME: &'static str = "answer to a backup request";
    const VERSION: u8 = 1;
}

/// The cluster's users and volumes, at one instant.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Catalog {
    pub(crate) cluster_name: String,
    pub(crate) users: Vec<Profile>,
    pub(crate) volumes: Vec<Listing>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub(crate) id: VolumeId,
    pub(crate) blueprint: Blueprint,
    /// The backup that it is being restored from.
    pub(crate) awaits: Option<BackupId>,
}

/// A place in the reading of a volume.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) volume: VolumeId,
    pub(crate) slot: u32,
    /// `None` at the partition's start.
    pub(crate) bookmark: Option<Bookmark>,
}
