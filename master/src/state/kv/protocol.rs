//! The commands and queries of a volume's partition, and its replies. To add an operation, add a
//! variant at the end.

use std::time::Duration;

use raftstore::{Bytes, Index, NodeId};
use serde::{Deserialize, Serialize};

use super::hand_over::{self, Cursor, Reading, Sample};
use super::{
    BackupChunk, Bookmark, Chore, HandOverId, KeyedRequest, Region, RouteEpoch, Share, Span,
    Standing, Step, TransactionId, Transfer, Version,
};
use crate::base::format::{self, versioned};
use crate::store::Direction;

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
            Action::Acquire { .. } | Action::Advance { .. } | Action::Load(_) => false,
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
            | Self::Release { name, .. }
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

/// One operation of a [`Batch`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Operation<'a> {
    Get(&'a str, Condition),
    Put(&'a str, Condition, #[serde(with = "serde_bytes")] &'a [u8]),
    Delete(&'a str, Condition),
    DeleteRange(Span),
    /// Changes nothing, and fails unless the condition holds.
    Check(&'a str, Condition),
    /// Changes nothing, and fails if the span has any key.
    CheckEmpty(Span),
    /// Changes nothing, and fails unless the lock of this name is held with this token.
    CheckLock(&'a str, Version),
    /// Adds to a value that is a number in decimal text. An absent key counts as 0.
    Increment(&'a str, Condition, i64),
}

/// What an [`Operation`] acts on.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Key(&'a str),
    Span(&'a Span),
    Lock(&'a str),
}

impl Operation<'_> {
    pub(crate) fn target(&self) -> Target<'_> {
        match self {
            Self::Get(key, _)
            | Self::Put(key, ..)
            | Self::Delete(key, _)
            | Self::Check(key, _)
            | Self::Increment(key, ..) => Target::Key(key),
            Self::DeleteRange(span) | Self::CheckEmpty(span) => Target::Span(span),
            Self::CheckLock(name, _) => Target::Lock(name),
        }
    }

    /// The key or the lock's name by which the operation is routed, or `None` for a range.
    pub(crate) fn key(&self) -> Option<&str> {
        match self.target() {
            Target::Key(name) | Target::Lock(name) => Some(name),
            Target::Span(_) => None,
        }
    }

    pub(crate) fn is_get(&self) -> bool {
        matches!(self, Self::Get(..))
    }

    /// Whether the operation changes nothing.
    pub(crate) fn is_read(&self) -> bool {
        matches!(self, Self::Get(..) | Self::Check(..) | Self::CheckEmpty(_) | Self::CheckLock(..))
    }

    /// The same operation with no condition that could fail, for when it is known to have held.
    pub(super) fn unconditional(mut self) -> Self {
        match &mut self {
            Self::Get(_, condition)
            | Self::Put(_, condition, _)
            | Self::Delete(_, condition)
            | Self::Check(_, condition)
            | Self::Increment(_, condition, _) => *condition = Condition::Always,
            Self::CheckLock(name, _) => return Self::Check(name, Condition::Always),
            Self::DeleteRange(_) | Self::CheckEmpty(_) => {}
        }
        self
    }

    /// The outcome of an operation on a range in a region that has none of its keys.
    pub(crate) fn outcome_on_nothing(&self) -> Outcome {
        match self {
            Self::CheckEmpty(_) => Outcome::Checked,
            _ => Outcome::RangeDeleted { keys: 0, rest: None },
        }
    }

    /// Whether the operation needs room, in its volume and on the disk.
    pub(crate) fn stores(&self) -> bool {
        matches!(self, Self::Put(..) | Self::Increment(..))
    }
}

/// What must be true of a key for an operation on it to be carried out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Condition {
    Always,
    Absent,
    Present,
    At(Version),
}

impl Condition {
    pub(super) fn holds(self, current: Option<Version>) -> bool {
        match self {
            Self::Always => true,
            Self::Absent => current.is_none(),
            Self::Present => current.is_some(),
            Self::At(version) => current == Some(version),
        }
    }
}

/// A request for one page of the keys in a span.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scan {
    pub(crate) span: Span,
    pub(crate) direction: Direction,
    pub(crate) with_values: bool,
    pub(crate) max_items: u32,
    /// The most that the items may [weigh](Item::weight) together.
    pub(crate) max_weight: u32,
    /// The scan does not wait for transactions that were prepared after this index. They were undecided
    /// when it began, so each of their keys had its old value then. Otherwise it could wait for ever.
    pub(crate) horizon: Option<Index>,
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
}

versioned!(Reply, "key-value reply", 1);

/// The result of one [`Operation`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Found(Version, Bytes),
    Written(Version),
    Deleted,
    NoKey,
    /// The condition does not hold. The key has this version, or with `None` is absent.
    Unmet(Option<Version>),
    /// This many keys were deleted. With `rest`, the command reached its limit on deleted keys: the
    /// batch has ended, and the range has yet to be deleted from that key on.
    RangeDeleted {
        keys: u64,
        rest: Option<String>,
    },
    /// The value is larger than what is left of the batch's allowance.
    OverAllowance,
    /// The partition has no version left to give.
    Exhausted,
    Checked,
    /// The key has been written with this version, and holds this number.
    Incremented(Version, i64),
    /// The span that was to be empty has a key.
    NotEmpty,
    /// The lock is free, or is held with another token.
    LockLost,
    NotANumber,
    Overflow,
}

impl Outcome {
    /// Adds up the outcomes of one operation on a range, in two regions or steps.
    pub(crate) fn and(self, other: &Self) -> Self {
        match (self, other) {
            (Self::RangeDeleted { keys, .. }, Self::RangeDeleted { keys: more, .. }) => {
                Self::RangeDeleted { keys: keys + more, rest: None }
            }
            (Self::NotEmpty, _) => Self::NotEmpty,
            (_, other) => other.clone(),
        }
    }
    /// Whether the operation could not be carried out, which aborts an atomic batch.
    pub(super) fn is_failure(&self) -> bool {
        match self {
            Self::Found(..)
            | Self::Written(_)
            | Self::Deleted
            | Self::NoKey
            | Self::Checked
            | Self::Incremented(..) => false,
            Self::RangeDeleted { rest, .. } => rest.is_some(),
            Self::Unmet(_)
            | Self::OverAllowance
            | Self::Exhausted
            | Self::NotEmpty
            | Self::LockLost
            | Self::NotANumber
            | Self::Overflow => true,
        }
    }
}

/// One page of a scan's results.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    pub(crate) items: Vec<Item>,
    /// The first key that there was no room for, and the weight of its item.
    pub(crate) next: Option<(String, u32)>,
}

/// One key that a scan has found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Item {
    pub(crate) key: String,
    pub(crate) version: Version,
    /// Empty in a scan without values.
    #[serde(with = "serde_bytes")]
    pub(crate) value: Vec<u8>,
}

impl Item {
    /// An upper bound on the bytes of an item as JSON, with its key escaped and its value in base64.
    pub(crate) fn weight(key: &[u8], value_bytes: usize) -> u32 {
        let escaped = key.iter().filter(|byte| matches!(byte, ..b' ' | b'"' | b'\\')).count();
        (64 + key.len() + 5 * escaped + value_bytes.div_ceil(3) * 4) as u32
    }
}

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
