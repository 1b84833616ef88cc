//! The names of things, each a type of its own so that they cannot be mixed up.

use std::fmt;
use std::ops::{Add, Sub};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Elapsed, Entry, Member, Membership, Payload};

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
    /// Names one replicated log and its state machine. An id is never reused.
    PartitionId
}

number! {
    /// Names one incarnation of a replica on its node. A replica that is removed and added again has a
    /// higher id, so nothing promised by the first can be asked of the second.
    ReplicaId
}

number! {
    /// Names one unbroken connection to a peer. It means nothing outside this process.
    LinkId
}

number! {
    /// A Raft term. It has at most one leader.
    Term
}

number! {
    /// A position in a log. The first entry is at 1, and 0 means "before any entry".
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
    /// Names the reads that one exchange of messages confirms.
    Round
}

number! {
    /// Names whoever waits for the answer to a request. The runtime picks it.
    CallerId
}
number! {
    /// Counts the runs of one lane. The first is 1, and 0 means "before any run".
    RunId
}

/// Names one of a node's workers, and so its shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u8);

/// Names a lane among those of one shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId(pub u32);

/// A replica's place in its worker's tables. Places are dense, so they index arrays, and one is used
/// again once its replica has closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub u32);

impl Slot {
    /// The place as an index into an array.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Names one founding of a group. Replicas with different fingerprints have different histories,
/// even though their groups have the same id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    /// A blank replica has no history yet.
    pub const NONE: Self = Self(0);
    /// Format version 1 did not record a replica's founders, so all its replicas share this one.
    pub const UNRECORDED: Self = Self(1);

    /// It must come from what all founders know alike, which is their list. A lone founder can add
    /// a `salt` of its own, so that a second founding on its node is told from the first.
    pub(crate) fn of_founding(founders: &Membership, salt: u64) -> Self {
        let seed = if founders.members().len() == 1 { salt } else { 0 };
        let add = |hash, member: &Member| xxh3_64_with_seed(&member.node.0.to_le_bytes(), hash);
        Self(founders.members().iter().fold(seed, add).max(Self::UNRECORDED.0 + 1))
    }
}

/// An entry's place in a log. Two logs that share a position agree up to it.
///
/// The greater position belongs to the more up-to-date log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    /// The term of the leader that made the entry.
    pub term: Term,
    /// Where the entry is.
    pub index: Index,
}

/// Tells apart two leaderships that have the same term. Raft never has two, unless a node forgets
/// its vote, and their entries would then pass for each other's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TermTag(pub [u8; 3]);

impl TermTag {
    /// The tag of a term that began with an untimed entry. It differs from no other.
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

    pub(crate) fn differs_from(self, other: Self) -> bool {
        self != other && self != Self::UNKNOWN && other != Self::UNKNOWN
    }
}

/// A position, with the tag of its term.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaggedPosition {
    /// Where the entry is.
    pub position: Position,
    /// Which leadership made it.
    pub tag: TermTag,
}

impl ReplicaId {
    /// The id of a blank replica, which no leader has named yet.
    pub const NONE: Self = Self(0);
    /// The id of every replica that a group is born with.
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
