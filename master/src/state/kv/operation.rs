//! The operations of a [batch](super::Batch), and their outcomes. Both are stored, so add variants only at the end.

use std::time::Duration;

use raftstore::Bytes;
use serde::{Deserialize, Serialize};

use super::{Span, Version};

/// One operation of a batch.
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
    /// A put of a key that expires after this time.
    PutExpiring(&'a str, Condition, #[serde(with = "serde_bytes")] &'a [u8], Duration),
    /// Has a key expire after this time, and leaves its version as it is.
    Touch(&'a str, Condition, Duration),
}

/// What an [`Operation`] acts on.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Key(&'a str),
    Span(&'a Span),
    Lock(&'a str),
}

impl<'a> Operation<'a> {
    /// A put of a key that expires after `ttl`, or with `None` never.
    pub(crate) fn put(
        key: &'a str,
        condition: Condition,
        value: &'a [u8],
        ttl: Option<Duration>,
    ) -> Self {
        ttl.map_or(Self::Put(key, condition, value), |ttl| {
            Self::PutExpiring(key, condition, value, ttl)
        })
    }

    pub(crate) fn target(&self) -> Target<'_> {
        match self {
            Self::Get(key, _)
            | Self::Put(key, ..)
            | Self::Delete(key, _)
            | Self::Check(key, _)
            | Self::Increment(key, ..)
            | Self::PutExpiring(key, ..)
            | Self::Touch(key, ..) => Target::Key(key),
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
            | Self::Increment(_, condition, _)
            | Self::PutExpiring(_, condition, ..)
            | Self::Touch(_, condition, _) => *condition = Condition::Always,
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
        matches!(self, Self::Put(..) | Self::PutExpiring(..) | Self::Increment(..))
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
    /// Like `Found`, for a key that expires after this time.
    FoundExpiring(Version, Bytes, Duration),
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

    /// The bytes of the value that a get has found.
    pub(crate) fn gotten_bytes(&self) -> u32 {
        match self {
            Self::Found(_, value) | Self::FoundExpiring(_, value, _) => value.len() as u32,
            _ => 0,
        }
    }

    /// Whether the operation could not be carried out, which aborts an atomic batch.
    pub(super) fn is_failure(&self) -> bool {
        match self {
            Self::Found(..)
            | Self::FoundExpiring(..)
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
