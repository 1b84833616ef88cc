//! The commands and queries of a volume's partition, and its replies. To add an operation, add a
//! variant at the end.

use std::time::Duration;

use raftstore::{Bytes, Index, NodeId};
use serde::{Deserialize, Serialize};

use super::hand_over::{self, Cursor, Reading, Sample};
use super::{
    BackupChunk, Bookmark, ChangePage, ChangeScan, Chore, HandOverId, KeyedRequest, Operation,
    Outcome, Page, Region, RouteEpoch, Scan, Share, Standing, Step, Ticket, TransactionId,
    Transfer, Version, Waiter,
};
use crate::base::format::{self, versioned};

/// A command in the partition's log.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Write<'a> {
    /// This is always the first epoch, and nothing reads it. The logs of format version 1 have it.
    pub(super) epoch: RouteEpoch,
    #[serde(borrow)]
    pub(crate) action: Action<'a>,
}

versioned!(Write<'_>, "key-value command", 1);

impl Write<'_> {
    /// Encodes the command that carries out an action.
    pub(crate) fn encode(action: Action) -> Bytes {
        format::encode(&Write { epoch: RouteEpoch::FIRST, action }).into()
    }

    /// The part of an encoded command that holds its action.
    pub(super) fn action_bytes(command: &[u8]) -> &[u8] {
        postcard::take_from_bytes::<(u8, RouteEpoch)>(command).map_or(command, |(_, action)| action)
    }

    /// Whether an encoded command stores nothing new, and so is accepted even on a full disk.
    pub(crate) fn frees_space(command: &[u8]) -> bool {
        format::decode(command).is_ok_and(|write: Write| match write.action {
            Action::HandOver(_, step) => !matches!(step, hand_over::Step::Copy { .. }),
            Action::Acquire { .. }
            | Action::Await { .. }
            | Action::Renew { .. }
            | Action::Advance { .. }
            | Action::Load(_) => false,
            action => !action.operations().iter().any(Operation::stores),
        })
    }
}

/// What a command does.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Action<'a> {
    Batch(#[serde(borrow)] Batch<'a>),
    /// Takes a lock, or renews it.
    Acquire {
        name: &'a str,
        owner: &'a str,
        lease: Duration,
    },
    Release {
        name: &'a str,
        owner: &'a str,
    },
    /// Takes ids from a sequence.
    Advance {
        name: &'a str,
        count: u32,
    },
    /// A [`Claim`](Self::Claim) as format version 1 logged it, with no point.
    ClaimV1([u8; 16]),
    /// Stores one chunk of a backup.
    Load(BackupChunk),
    Transaction(TransactionId, #[serde(borrow)] Step<'a>),
    /// Runs a share of a batch. With a request, it runs each operation only once.
    Share(#[serde(borrow)] Share<'a>, Option<KeyedRequest>),
    /// Changes no key. The machine that owns the point keeps the reply under the command's request id, and that
    /// ties an idempotency key to the request with this hash.
    Claim {
        point: &'a str,
        hash: [u8; 16],
    },
    HandOver(HandOverId, hand_over::Step),
    /// Like `Acquire`, but takes or keeps a place in the lock's queue if it is refused.
    Await {
        name: &'a str,
        owner: &'a str,
        lease: Duration,
        waiter: Waiter,
    },
    /// Gives up a place in a lock's queue.
    Leave {
        name: &'a str,
        ticket: Ticket,
    },
    /// Like `Acquire`, but only if the lock is held with this token.
    Renew {
        name: &'a str,
        owner: &'a str,
        lease: Duration,
        token: Version,
    },
    /// Like `Release`, but only if the lock is held with this token.
    ReleaseToken {
        name: &'a str,
        owner: &'a str,
        token: Version,
    },
    /// Turns the partition's [history](super::history) on, or keeps it on, if the partition owns this region.
    Watch(Region),
}

impl Action<'_> {
    /// The operations on keys that the command runs or prepares.
    pub(crate) fn operations(&self) -> &[Operation<'_>] {
        match self {
            Self::Batch(batch) | Self::Share(Share { batch, .. }, _) => &batch.operations,
            Self::Transaction(_, Step::Prepare(proposal)) => proposal.work.operations(),
            _ => &[],
        }
    }

    /// The name of the lock or the sequence that the command changes.
    pub(super) fn name(&self) -> Option<&str> {
        match self {
            Self::Acquire { name, .. }
            | Self::Await { name, .. }
            | Self::Leave { name, .. }
            | Self::Renew { name, .. }
            | Self::Release { name, .. }
            | Self::ReleaseToken { name, .. }
            | Self::Advance { name, .. } => Some(name),
            _ => None,
        }
    }
}

/// A read of the partition, which does not enter the log.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Query<'a> {
    /// Lets a node with no replica learn who leads.
    Describe,
    /// Runs a batch that only reads.
    Batch(#[serde(borrow)] Batch<'a>),
    /// Scans the keys that lie in a region.
    Scan(Region, Scan),
    /// Asks who holds a lock.
    Lock(&'a str),
    /// Reads the next chunk of an export.
    Export(Bookmark),
    /// Asks what is to be done about the transactions that are overdue.
    Chores,
    /// Runs a share that only reads.
    Share(#[serde(borrow)] Share<'a>),
    /// Asks where the keys have gone that the partition refuses.
    LastTransfer,
    /// Reads the next parcel of a hand-over's copy. The first reading begins the copy.
    Parcel { of: Transfer, is_first: bool },
    /// Samples some more of the partition's records.
    Samples(Cursor),
    /// Samples the requests that have come since this was last asked.
    Requests,
    /// Asks whether the replica has reported its size as of this index, and has it hurry if not.
    IsMeasured(Index),
    /// Asks for the last id that a sequence has given out.
    Sequence(&'a str),
    /// Asks whether a lock is free for this waiter.
    IsTurnOf(&'a str, Waiter),
    /// Asks for the partition's last version, if the region's history is whole from this one on, or else from now.
    Position(Region, Option<Version>),
    /// Reads a page of the changes in a region.
    Changes(Region, ChangeScan),
}

versioned!(Query<'_>, "key-value query", 1);

/// Operations on keys that run in order, so that each sees the effects of those before it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Batch<'a> {
    pub(crate) mode: Mode,
    /// The most bytes of values that the batch's gets may return together.
    pub(crate) allowance: u32,
    #[serde(borrow)]
    pub(crate) operations: Vec<Operation<'a>>,
}

/// What a batch does when one of its operations cannot be carried out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Mode {
    /// The whole batch is aborted, and changes nothing.
    Atomic,
    /// The batch records that operation's outcome, and goes on to the next.
    Separate,
    /// Like `Separate`, but the batch ends before a get that is over the allowance. The caller may have
    /// more allowance to give, and can then send the rest again.
    StopAtAllowance,
}

/// The reply to a [`Write`] or a [`Query`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply {
    Described(Description),
    /// Nothing was done: the partition does not own all that the request needs.
    WrongRoute,
    /// Nothing was done: the partition or the sequence has no numbers left to give.
    Exhausted,
    /// The outcomes of the batch's operations, in order. If there are fewer outcomes than operations,
    /// the rest were not started.
    Outcomes(Vec<Outcome>),
    /// Nothing was done: the operation at this place in an atomic batch had this outcome.
    Aborted(u32, Outcome),
    Page(Page),
    /// Who holds the lock, now that the request has been carried out or refused.
    Held(Holder),
    NotHeld,
    /// The first of the ids that were taken.
    Advanced(u64),
    Done,
    Exported(BackupChunk),
    /// Nothing was done: the chunk is not the next of its export or its restore, or the export has been
    /// dropped.
    OutOfOrder,
    /// Nothing was done: the command's request id has been used for another command.
    IdReused,
    /// Nothing was done: the partition has no room to keep the reply under the command's request id.
    TooManyIds,
    /// Nothing was done: a transaction holds something that the request needs.
    Blocked,
    /// A transaction holds a key of the page. The scan is to be repeated with this [horizon](Scan::horizon).
    ScanBlocked(Index),
    Transaction(Standing),
    Chores(Vec<Chore>),
    /// Nothing was done: writes must wait for a moment, so that a hand-over can catch up.
    Slowed,
    HandOver(hand_over::Standing),
    LastTransfer(Option<Transfer>),
    /// `None` says that the replica has lost the copy.
    Parcel(Option<Reading>),
    /// The samples, and where to go on.
    Samples(Vec<Sample>, Option<Cursor>),
    IsMeasured(bool),
    /// The lock was not taken: this owner holds it, or with `None` it is kept for the first in its queue. A waiter
    /// has a place there.
    Queued(Option<Holder>),
    QueueFull,
    /// Nothing was done: the lock is not held with that token.
    WrongToken,
    IsTurn(bool),
    LastId(Option<u64>),
    Position(Version),
    Changes(ChangePage),
    /// The partition does not have all the changes that were asked for.
    NoHistory,
}

versioned!(Reply, "key-value reply", 1);

/// The owner that holds a lock, with its fencing token.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub(crate) owner: String,
    pub(crate) token: Version,
    /// What is left of the lease.
    pub(crate) left: Duration,
}

/// A partition's leader and members, as the leader reports them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) leader: NodeId,
    pub(crate) members: Vec<NodeId>,
}
