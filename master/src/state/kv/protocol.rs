//! The commands and queries of a volume's partition, and its replies. To add an operation, add a
//! variant at the end.

use std::time::Duration;

use raftstore::{Bytes, Index, NodeId};
use serde::{Deserialize, Serialize};

use super::{
    BackupChunk, Bookmark, Chore, RouteEpoch, Span, Standing, Step, TransactionId, Version,
};
use crate::base::format::{self, versioned};
use crate::store::Direction;

/// A command in the partition's log.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Write<'a> {
    pub(crate) epoch: RouteEpoch,
    #[serde(borrow)]
    pub(crate) action: Action<'a>,
}

versioned!(Write<'_>, "key-value command", 1);

impl Write<'_> {
    /// The part of an encoded command that holds its action.
    pub(super) fn action_bytes(command: &[u8]) -> &[u8] {
        postcard::take_from_bytes::<(u8, RouteEpoch)>(command).map_or(command, |(_, action)| action)
    }

    /// Whether an encoded command stores nothing new, and so is accepted even on a full disk.
    pub(crate) fn frees_space(command: &[u8]) -> bool {
        format::decode(command).is_ok_and(|write: Write| match write.action {
            Action::Batch(batch) => !batch.operations.iter().any(Operation::stores),
            Action::Transaction(_, Step::Prepare(proposal)) => {
                !proposal.work.operations().iter().any(Operation::stores)
            }
            Action::Release { .. } | Action::Claim(_) | Action::Transaction(..) => true,
            Action::Acquire { .. } | Action::Advance { .. } | Action::Load(_) => false,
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
    /// Changes no key. The machine keeps the reply under the command's request id, and that ties an
    /// idempotency key to the request with this hash.
    Claim([u8; 16]),
    /// Stores one chunk of a backup.
    Load(BackupChunk),
    Transaction(TransactionId, #[serde(borrow)] Step<'a>),
}

/// A read of the partition, which does not enter the log.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Query<'a> {
    /// Lets a node with no replica learn who leads.
    Describe,
    /// Runs a batch that only reads.
    Batch(RouteEpoch, #[serde(borrow)] Batch<'a>),
    Scan(RouteEpoch, Scan),
    /// Asks who holds a lock.
    Lock(RouteEpoch, &'a str),
    /// Reads the next chunk of an export.
    Export(RouteEpoch, Bookmark),
    /// Asks what is to be done about the transactions that are overdue.
    Chores,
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
    /// Nothing was done: a key is not this partition's, or was routed by another epoch.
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
