//! Raft for many groups, with no I/O, clock, thread or ambient randomness.
//!
//! A host gives each of its workers a [`Shard`], and the node one [`Pulse`]. It feeds them
//! messages, time and finished disk work, and carries out what they return. The simulator in this
//! crate's tests is one host and the `raftstore` crate is the other, so both run the same code.
//!
//! This crate is a part of `raftstore`, and its interface changes with it.

#![forbid(unsafe_code)]

mod clock;
mod context;
mod entry;
mod group;
mod ids;
mod lineage;
mod links;
mod log;
mod losses;
mod membership;
mod message;
mod output;
mod prefetch;
mod pulse;
mod requests;
mod settings;
mod shard;
mod status;
mod stored;
mod wakes;

pub use clock::Elapsed;
pub use entry::{Command, Entry, Payload, Timestamp};
pub use ids::{
    Fingerprint, Index, Landmark, LinkId, NodeId, PartitionId, Position, ReplicaId, RequestId,
    Round, Term, TermTag, Ticket, WriteId,
};
pub use lineage::{Lineage, Stamp};
pub use links::Digest;
pub use losses::Losses;
pub use membership::{Member, MemberChange, MemberType, Membership, MembershipError};
pub use message::{AppendOutcome, Body, Header, Message, Poll};
pub use output::{Event, Failure, Fetch, Outbox, Write};
pub use prefetch::{FAR_AHEAD, NEAR_AHEAD, prefetch};
pub use pulse::{Heartbeat, LinkFault, Pulse, PulseEvent};
pub use requests::{Admission, Receipt, RequestTable};
pub use settings::{Instant, Retention, Settings};
pub use shard::Shard;
pub use status::{FollowerStatus, ReplicationMode, Status, View};
pub use stored::{Contradiction, HardState, Holding, Opening, Origin, SnapshotMeta};
