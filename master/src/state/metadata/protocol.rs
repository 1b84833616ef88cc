//! The commands of the metadata group, and their outcomes. New operations are new variants.
//!
//! Policy is not here, since every release must apply a command alike. Whoever proposes one has
//! decided it on a view, and it carries the revisions that the decision rests on.

use raftstore::{NodeId, PartitionId};
use raftstore_api::users::Permission;
use raftstore_api::{UserId, VolumeName};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    BackupId, InitialPlacement, NodeList, NodeRecord, Profile, ProfileUpdate, RateLimit, Revision,
    VolumeId, VolumeLimits, VolumeSettings,
};
use crate::base::format::versioned;
use crate::state::kv::Watermark;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Change {
    /// Any founder may propose it. The first one counts, and the rest change nothing.
    Found {
        name: String,
        uuid: Uuid,
        nodes: Vec<NodeRecord>,
    },
    SetNodes {
        nodes_revision: Revision,
        nodes: Vec<NodeRecord>,
    },
    SetFrozen(bool),
    /// Only in the logs of release 0.1. The volume takes no notice of earlier ones of its name.
    CreateVolumeV1(Creation),
    UpdateVolume {
        nodes_revision: Revision,
        name: VolumeName,
        revision: Revision,
        limits: VolumeLimits,
        /// Hands the partitions that an operator placed back to the planner.
        unpin: bool,
    },
    /// Only in the logs of release 0.1. It leaves no record of the volume's numbers.
    DeleteVolumeV1(VolumeId),
    /// The node has stopped its replicas of these deleted volumes, and will never start them again.
    Released {
        node: NodeId,
        volumes: Vec<VolumeId>,
    },
    /// It takes effect whole, or not at all.
    Place {
        nodes_revision: Revision,
        orders: Vec<Order>,
    },
    /// Those whose placement has changed again are passed over.
    Arrived(Vec<Arrival>),
    CreateUser(Profile),
    DeleteUser(UserId),
    SetRateLimit(RateLimit),
    RemoveRateLimit {
        route: String,
    },
    /// Only in the logs of release 0.1. The volume's epoch is in its settings.
    BeginRestoreV1(Creation, BackupId),
    /// These volumes are filled. It takes effect whole, or not at all.
    FinishRestore(Vec<VolumeId>),
    /// A recovery has given these lives up, and the other records now say so.
    WriteOff(NodeList),
    /// Creates a volume whose numbers are above those of all earlier volumes of its name.
    CreateVolume(Creation),
    DeleteVolume(VolumeId),
    /// Creates a volume that serves nothing until it has been filled from the backup. Its numbers
    /// are above `floor` too.
    BeginRestore {
        creation: Creation,
        backup: BackupId,
        floor: Watermark,
    },
    /// Lets clients be shown a live volume's numbers up to `ceiling`.
    ReserveNumbers {
        volume: VolumeId,
        ceiling: Watermark,
    },
    UpdateUser(UserId, ProfileUpdate),
    SetOwner {
        volume: VolumeId,
        revision: Revision,
        owner: UserId,
    },
    /// Replaces these users' grants on a volume, and `None` revokes one. It takes effect whole, or
    /// not at all.
    SetGrants {
        volume: VolumeId,
        grants: Vec<(UserId, Option<Permission>)>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Creation {
    pub(crate) nodes_revision: Revision,
    pub(crate) settings: VolumeSettings,
    pub(crate) limits: VolumeLimits,
    /// Its first id must be the next one, so no other volume has been placed meanwhile.
    pub(crate) initial: InitialPlacement,
    /// Made a user too, unless there is one of that id.
    pub(crate) owner: Profile,
}

versioned!(Change, "metadata command", 1);

/// A new placement for a partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) partition: PartitionId,
    /// Of the placement that it replaces.
    pub(crate) revision: Revision,
    pub(crate) nodes: NodeList,
    pub(crate) is_pinned: bool,
}

/// A partition has committed the members that this revision of its placement asks for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Arrival {
    pub(crate) partition: PartitionId,
    pub(crate) revision: Revision,
}

pub(crate) type Outcome = Result<(), Refusal>;

versioned!(Outcome, "metadata reply", 1);

/// Why a command changed nothing.
#[derive(Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("no leader: the cluster has not been founded yet")]
    NotFounded,
    #[error("other changes kept overtaking this one, and it was not made: try again")]
    Overtaken,
    #[error("a partition needs one node or more, each named once")]
    BadPlacement,
    #[error("duplicate vol: a volume of that name exists")]
    DuplicateVolume,
    #[error("vol not exists")]
    NoVolume,
    #[error("a deleted volume keeps that name until more of nodes {} have heard of its deletion", super::numbers(.0))]
    NameRetired(NodeList),
    #[error("duplicate user id: a user of that id exists")]
    DuplicateUser,
    #[error("another user has that access key")]
    DuplicateAccessKey,
    #[error("user not exists")]
    NoUser,
    #[error("the user owns volumes, such as {0}: delete them, or give them another owner")]
    UserOwnsVolume(VolumeName),
    #[error(
        "the user owns the volume, so it may read and write until the volume has another owner"
    )]
    IsOwner,
    #[error("volume {0} has no numbers left to jump to: all stay below 2^53")]
    NoNumbersLeft(VolumeName),
}
