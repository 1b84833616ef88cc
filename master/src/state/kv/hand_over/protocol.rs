//! The steps of a hand-over, and a partition's answers. They are logged and stored, so add variants only at
//! the end.

use raftstore::{Index, PartitionId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Change;
use crate::state::kv::history::Floor;
use crate::state::kv::{Region, Version};

/// Names a hand-over, or a rebuilding of routes. A later one has a higher id, even after a recovery.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct HandOverId(pub(crate) u64);

/// What a hand-over moves, and between whom.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Transfer {
    pub(crate) id: HandOverId,
    pub(crate) from: PartitionId,
    pub(crate) to: PartitionId,
    pub(crate) region: Region,
}

/// What a partition is to do about a hand-over. Every step may be repeated, or come late.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Step {
    /// The taker gets ready for the copy of the one driver that has this random name.
    Open(Transfer, Uuid),
    /// The taker stores a parcel. Parcels of one group have no record in common, so they may come in any order.
    Copy {
        group: u32,
        changes: Vec<Change>,
    },
    Activate(Baton),
    /// The taker will never activate, unless it has.
    Bar,
    /// The giver takes writes to the region only part of the time, so that the copy can catch up.
    Slow(Transfer),
    Freeze(Transfer),
    /// The giver will never freeze, unless it has.
    CallOff,
    /// The giver serves the region again. This may be sent only once the taker is barred.
    Thaw,
    /// The giver lets go of the region. This may be sent only once the taker has activated.
    Finish,
    /// Removes some of the records that the partition does not own.
    Sweep,
    /// The partition obeys no earlier hand-over, and says what it has.
    Report,
    /// After a `Report` of this id, the partition owns this region, and counts versions as after so many
    /// recoveries.
    Reset(Region, u8),
}

/// What the taker needs so that its numbers stay above the giver's, and watches can go on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Baton {
    pub(crate) last_version: Version,
    pub(crate) recoveries: u8,
    pub(crate) floors: Vec<Floor>,
}

/// Where a hand-over stands on a partition, after a [`Step`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Standing {
    /// The step was for an earlier hand-over or another driver, or does not fit what the partition owns.
    Stale,
    /// The step has been taken, and the hand-over goes on.
    Going,
    /// The partition has records that must be swept away first.
    Littered,
    /// The giver waits for transactions to end, and lets no new one prepare.
    Draining,
    /// The giver is to vanish, and a backup is still reading it.
    Exporting,
    Frozen(Baton),
    /// The taker has activated, or the giver has finished.
    Completed,
    CalledOff,
    /// Nothing is left to sweep, as of this index.
    Swept(Index),
    Reported(Tenure),
}

/// What a partition has the records of, and since when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tenure {
    /// The region that it owns, with any that it has frozen.
    pub(crate) region: Region,
    /// The last hand-over that it activated. That is 0 for one of a volume's first partitions, and `None` for
    /// one that has yet to own anything.
    pub(crate) activated: Option<HandOverId>,
    /// Whether it is in no hand-over.
    pub(crate) is_idle: bool,
}

/// The next parcel of a copy, as the giver's replica reads it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reading {
    pub(crate) changes: Vec<Change>,
    /// The next parcel may have records that this round has had.
    pub(crate) ends_round: bool,
    /// The memory that the names of the next round's records take so far.
    pub(crate) backlog_bytes: usize,
    /// The replica has applied the freeze, so the region changes no more.
    pub(crate) is_frozen: bool,
}
