//! Identifiers, counters and log positions. Each is a type of its own, so that they cannot be mixed
//! up.

use std::fmt;
use std::ops::{Add, Sub};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Elapsed, Entry, Member, Membership, Payload};

/// Defines a public wrapper around a `u64`.
macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl From<u64> for $name {
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

number! {
    /// Names a node: one process with one data folder.
    NodeId
}

number! {
    /// Names one Raft group: a replicated log and its state machine. An id is never reused.
    PartitionId
}

number! {
    /// Names one incarnation of a replica on its node. A replica that is removed and added again
    /// gets a higher id, so the second is never relied on for the votes or entries of the first.
    ReplicaId
}

number! {
    /// Names one unbroken connection to a peer. It means nothing outside this process.
    LinkId
}

number! {
    /// A Raft term: the number of an election, and of the leadership that follows it. A term has at
    /// most one leader.
    Term
}

number! {
    /// The number of an entry in its log. The first entry is at 1, and 0 means "before any entry".
    Index
}

number! {
    /// Names a read, a membership change or a transfer until it finishes. The host picks it.
    Ticket
}

number! {
    /// Names a batch of writes. Batches become durable in the order of their ids.
    WriteId
}

number! {
    /// Numbers a batch of reads that one exchange of messages confirms. A shard's rounds only grow.
    Round
}

number! {
    /// Names whoever waits for the answer to a request. The runtime picks it.
    CallerId
}

number! {
    /// Names a session within its partition. An id is never used again.
    SessionId
}

number! {
    /// Numbers the commands of one session in order. The first is 1, and 0 means "before any command".
    Sequence
}

number! {
    /// Numbers the runs of one lane in order. The first is 1, and 0 means "before any run".
    RunId
}

/// Names one of a node's workers, and so its shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u8);

/// Names a lane among those of one shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId(pub u32);

/// A replica's place in its worker's tables. Slots are dense, so that they can index arrays, and a
/// slot is reused once its replica has closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub u32);

impl Slot {
    /// The slot as an index into an array.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Names one founding of a group, by a hash of its founders or at random. Replicas with different fingerprints
/// have different histories even if their groups have the same id, so they ignore each other's
/// messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    /// The fingerprint of a blank replica, which has no history yet.
    pub const NONE: Self = Self(0);
    /// The fingerprint of every replica from format version 1, which did not record the founders.
    pub const UNRECORDED: Self = Self(1);

    /// A fingerprint made from any number, which is never one of the two above.
    pub fn from_number(number: u64) -> Self {
        Self(number.max(Self::UNRECORDED.0 + 1))
    }

    /// The fingerprint of a group with these founders.
    ///
    /// Each founder computes it alone, so it can depend only on what they all know: the list of
    /// their nodes. A lone founder can add a random `salt`, which tells a second founding on its
    /// node from the first.
    pub(crate) fn of_founding(founders: &Membership, salt: u64) -> Self {
        let seed = if founders.members().len() == 1 { salt } else { 0 };
        let add = |hash, member: &Member| xxh3_64_with_seed(&member.node.0.to_le_bytes(), hash);
        Self::from_number(founders.members().iter().fold(seed, add))
    }
}

/// An entry's term and index. Two logs that share a position are equal up to it (thesis §3.5).
///
/// Positions compare by term and then by index. So of two logs, the one that ends at the greater
/// position is the more up to date (§3.6.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    /// The term of the leader that made the entry.
    pub term: Term,
    /// The entry's index.
    pub index: Index,
}

/// A short hash that tells apart two leaderships with the same term.
///
/// Raft never has two, unless a node forgets its vote. Their entries would then have equal
/// positions, and without the tag they would pass the log check as each other's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TermTag(pub [u8; 3]);

impl TermTag {
    /// The tag of a term that did not begin with a timed tick. It matches every other tag.
    pub const UNKNOWN: Self = Self([0; 3]);

    /// The tag of the term that begins with `entry`: a hash of the clocks in that first tick.
    pub(crate) fn of_first(entry: &Entry) -> Self {
        match entry.payload {
            Payload::Tick(time) if entry.clock != Elapsed::UNTIMED => {
                let [a, b, c, ..] =
                    xxh3_64_with_seed(&time.0.to_le_bytes(), entry.clock.0).to_le_bytes();
                Self([a | 1, b, c])
            }
            _ => Self::UNKNOWN,
        }
    }

    /// Whether both tags are known, and are not the same.
    pub(crate) fn differs_from(self, other: Self) -> bool {
        self != other && self != Self::UNKNOWN && other != Self::UNKNOWN
    }
}

/// A position, with the tag of its term.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaggedPosition {
    /// The entry's term and index.
    pub position: Position,
    /// The tag of the leadership that made the entry.
    pub tag: TermTag,
}

impl ReplicaId {
    /// The id of a blank replica: one that started with no state, and has not been given an id by a
    /// leader.
    pub const NONE: Self = Self(0);
    /// The id of every founder. The founders are the replicas that a group is created with.
    pub const FOUNDER: Self = Self(1);
}

impl Term {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Add<u64> for Index {
    type Output = Self;

    fn add(self, entries: u64) -> Self {
        Self(self.0 + entries)
    }
}

impl Sub<u64> for Index {
    type Output = Self;

    fn sub(self, entries: u64) -> Self {
        Self(self.0 - entries)
    }
}

impl Sub for Index {
    type Output = u64;

    fn sub(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }
}

/// Names a command within its partition, so that a repeat of it gets the first reply and is not
/// applied again.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct RequestId(pub [u8; 16]);

impl From<[u8; 16]> for RequestId {
    fn from(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }
}

impl From<u128> for RequestId {
    fn from(number: u128) -> Self {
        Self(number.to_be_bytes())
    }
}
