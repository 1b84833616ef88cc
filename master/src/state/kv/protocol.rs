//! What a volume's partition is asked, and what it answers. New operations are new variants.

use std::time::Duration;

use raftstore::{Bytes, NodeId};
use serde::{Deserialize, Serialize};

use super::{BackupChunk, Bookmark, RouteEpoch, Span, Version};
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
    /// Whether an encoded command stores nothing new, and so is taken on a full disk too.
    pub(crate) fn frees_space(command: &[u8]) -> bool {
        format::decode(command).is_ok_and(|write: Write| match write.action {
            Action::Batch(batch) => {
                !batch.operations.iter().any(|it| matches!(it, Operation::Put(..)))
            }
            Action::Release { .. } | Action::Claim(_) => true,
            Action::Acquire { .. } | Action::Advance { .. } | Action::Load(_) => false,
        })
    }
}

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
    /// Does nothing. Its request id ties an idempotency key to the request with this hash.
    Claim([u8; 16]),
    /// Stores a part of a backup.
    Load(BackupChunk),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Query<'a> {
    /// Lets a node with no replica learn who leads.
    Describe,
    /// A batch of nothing but gets.
    Batch(RouteEpoch, #[serde(borrow)] Batch<'a>),
    Scan(RouteEpoch, Scan),
    Lock(RouteEpoch, &'a str),
    /// The next parcel of an export, or the first of a new one.
    Export(RouteEpoch, Option<Bookmark>),
}

versioned!(Query<'_>, "key-value query", 1);

/// Operations on keys, each of which sees those before it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Batch<'a> {
    pub(crate) mode: Mode,
    /// The most bytes of values that its gets may return.
    pub(crate) allowance: u32,
    #[serde(borrow)]
    pub(crate) operations: Vec<Operation<'a>>,
}

/// What a batch does at an operation that cannot be carried out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Mode {
    /// It changes nothing.
    Atomic,
    /// It goes on to the next.
    Separate,
    /// The same, but it ends before a get that is over the allowance, of which there may be more.
    Tentative,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Operation<'a> {
    Get(&'a str, Condition),
    Put(&'a str, Condition, #[serde(with = "serde_bytes")] &'a [u8]),
    Delete(&'a str, Condition),
    DeleteRange(Span),
}

impl Operation<'_> {
    /// `None` for a range.
    pub(crate) fn key(&self) -> Option<&str> {
        match self {
            Self::Get(key, _) | Self::Put(key, ..) | Self::Delete(key, _) => Some(key),
            Self::DeleteRange(_) => None,
        }
    }

    pub(crate) fn is_get(&self) -> bool {
        matches!(self, Self::Get(..))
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scan {
    pub(crate) span: Span,
    pub(crate) direction: Direction,
    pub(crate) with_values: bool,
    pub(crate) max_items: u32,
    /// The most that the items may [weigh](Item::weight) together.
    pub(crate) max_weight: u32,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply {
    Described(Description),
    /// Nothing was done: a key is not this partition's, or was routed by another epoch.
    WrongRoute,
    /// Nothing was done: the partition or the sequence has no numbers left to give.
    Exhausted,
    /// Those of the batch's first operations. The rest were not started.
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
    Exported(BackupChunk, Bookmark),
    /// Nothing was done: the parcel is not the next of its export, or of its restore.
    OutOfTurn,
}

versioned!(Reply, "key-value reply", 1);

/// What came of one operation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Found(Version, Bytes),
    Written(Version),
    Deleted,
    NoKey,
    /// The condition does not hold of the key, which has this version.
    Unmet(Option<Version>),
    /// This many keys went. With `rest`, the batch has ended and the range goes on from that key.
    RangeDeleted {
        keys: u64,
        rest: Option<String>,
    },
    OverAllowance,
    /// The partition has no version left to give.
    Exhausted,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    pub(crate) items: Vec<Item>,
    /// The first key that there was no room for, and the weight of its item.
    pub(crate) next: Option<(String, u32)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Item {
    pub(crate) key: String,
    pub(crate) version: Version,
    /// Empty in a scan without values.
    #[serde(with = "serde_bytes")]
    pub(crate) value: Vec<u8>,
}

impl Item {
    /// At least the bytes that an item takes as JSON, with its key escaped and its value in base64.
    pub(crate) fn weight(key: &[u8], value_bytes: usize) -> u32 {
        let escaped = key.iter().filter(|byte| matches!(byte, ..b' ' | b'"' | b'\\')).count();
        (64 + key.len() + 5 * escaped + value_bytes.div_ceil(3) * 4) as u32
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub(crate) owner: String,
    pub(crate) token: Version,
    /// What is left of the lease.
    pub(crate) left: Duration,
}

/// Where a partition that has a leader is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) leader: NodeId,
    pub(crate) members: Vec<NodeId>,
}
