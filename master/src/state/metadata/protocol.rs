//! The commands of the metadata group, and their outcomes. To add an operation, add a variant at the
//! end.
//!
//! Commands carry decisions, not policy, because every release must apply a command in the same way.
//! The proposer decides on a view, and puts in the command the revisions that the decision rests on. If
//! one of them has changed by the time the command is applied, it gets [`Refusal::Superseded`].

use raftstore::{NodeId, PartitionId};
use raftstore_api::users::Permission;
use raftstore_api::{UserId, VolumeName};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    BackupId, Birth, InitialPlacement, NodeList, NodeRecord, Profile, ProfileUpdate, RateLimit,
    Revision, SplitBytes, VolumeId, VolumeLimits, VolumeSettings,
};
use crate::base::format::versioned;
use crate::state::kv::{HandOverId, NumberBound, Region, RouteTable};

/// A command in the metadata group's log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Change {
    /// Creates the cluster's record and those of its founders. Any founder may propose it. The first
    /// such command counts, and the rest change nothing.
    Found {
        name: String,
        uuid: Uuid,
        nodes: Vec<NodeRecord>,
    },
    /// Adds or replaces the records of these nodes, and leaves the others as they are.
    SetNodes {
        nodes_revision: Revision,
        nodes: Vec<NodeRecord>,
    },
    /// Freezes or thaws the cluster. See [`Cluster::is_frozen`](super::Cluster::is_frozen).
    SetFrozen(bool),
    /// Creates a volume whose numbers ignore those of earlier volumes of its name. Only release 0.1
    /// logged this.
    CreateVolumeV1(Creation),
    /// Replaces a volume's limits.
    UpdateVolume {
        nodes_revision: Revision,
        name: VolumeName,
        revision: Revision,
        limits: VolumeLimits,
        /// Hands the partitions that an operator placed back to the planner.
        unpin: bool,
    },
    /// Deletes a volume, and leaves no record of its numbers. Only release 0.1 logged this.
    DeleteVolumeV1(VolumeId),
    /// The node has stopped its replicas of these deleted volumes, and will never start them again.
    Released {
        node: NodeId,
        volumes: Vec<VolumeId>,
    },
    /// Gives partitions new placements. Either all the orders take effect, or none does.
    Place {
        nodes_revision: Revision,
        orders: Vec<PlacementChange>,
    },
    /// Ends the pending moves of these partitions. An arrival is ignored if its partition's placement
    /// has changed again.
    Arrived(Vec<Arrival>),
    CreateUser(Profile),
    DeleteUser(UserId),
    SetRateLimit(RateLimit),
    RemoveRateLimit {
        route: String,
    },
    /// Begins a restore, with the volume's epoch given in its settings. Only release 0.1 logged this.
    BeginRestoreV1(Creation, BackupId),
    /// Marks these volumes as fully restored, so that they start to serve: all of them, or none.
    FinishRestore(Vec<VolumeId>),
    /// Records that a recovery has given up these incarnations of nodes. It is proposed last, once the
    /// node records and the placements reflect the loss.
    WriteOff(NodeList),
    /// Creates a volume whose numbers are above those of all earlier volumes of its name.
    CreateVolume(Creation, SplitBytes),
    /// Deletes a volume, and keeps a record of its numbers for the next volume of its name.
    DeleteVolume(VolumeId),
    /// Creates a volume that serves nothing until it has been filled from the backup. Its numbers are
    /// above those of earlier volumes of its name, and above `floor`.
    BeginRestore {
        creation: Creation,
        backup: BackupId,
        floor: NumberBound,
        split_bytes: SplitBytes,
    },
    /// Raises a live volume's reservation, so that clients may be shown its numbers up to `ceiling`.
    ReserveNumbers {
        volume: VolumeId,
        ceiling: NumberBound,
    },
    UpdateUser(UserId, ProfileUpdate),
    SetOwner {
        volume: VolumeId,
        revision: Revision,
        owner: UserId,
    },
    /// Replaces these users' grants on a volume, where `None` revokes a grant. Either all the grants
    /// change, or none does.
    SetGrants {
        volume: VolumeId,
        grants: Vec<(UserId, Option<Permission>)>,
    },
    Grow(VolumeId, GrowthChange),
}

/// A change to a volume's [`Growth`](super::Growth). One that does not fit the routes or the hand-overs under way
/// is refused as superseded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum GrowthChange {
    SetSplitBytes(SplitBytes),
    /// Begins to hand the upper part of a partition over to a new one.
    Split {
        from: PartitionId,
        region: Region,
        birth: Birth,
    },
    /// Begins to hand all of a partition over to the one before it.
    Merge {
        from: PartitionId,
        to: PartitionId,
    },
    /// Routes a hand-over's region to the taker, which has activated it.
    Route(HandOverId),
    /// Forgets a hand-over, and deletes the partition that it has left with no region. If it was not routed, it
    /// has been called off for this reason.
    End(HandOverId, String),
    /// Gives a try at rebuilding the routes its id.
    BeginRebuild,
    /// Replaces the routes, unless another try has begun. It ends all hand-overs, and deletes the other partitions.
    EndRebuild(HandOverId, RouteTable),
}

/// Everything that is needed to create a volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Creation {
    pub(crate) nodes_revision: Revision,
    pub(crate) settings: VolumeSettings,
    pub(crate) limits: VolumeLimits,
    /// Where the partitions start. Its first id must be the cluster's next partition id, which proves
    /// that no other volume has been created since the proposer's view.
    pub(crate) initial: InitialPlacement,
    /// The volume's owner, which is created as a user unless a user of that id exists.
    pub(crate) owner: Profile,
}

versioned!(Change, "metadata command", 1);

/// A new placement for a partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PlacementChange {
    pub(crate) partition: PartitionId,
    /// The revision of the placement that this order replaces.
    pub(crate) revision: Revision,
    pub(crate) nodes: NodeList,
    pub(crate) is_pinned: bool,
}

/// A report that a partition has committed the members which this revision of its placement asks for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Arrival {
    pub(crate) partition: PartitionId,
    pub(crate) revision: Revision,
}

/// The reply to a [`Change`].
pub(crate) type Outcome = Result<(), Refusal>;

versioned!(Outcome, "metadata reply", 1);

/// Why a command changed nothing.
#[derive(Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("no leader: the cluster has not been founded yet")]
    NotFounded,
    /// A concurrent change superseded the view that the command was decided on.
    #[error("other changes kept overtaking this one, and it was not made: try again")]
    Superseded,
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
