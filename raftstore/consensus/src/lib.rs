//! Raft for many groups, with no I/O, clock, thread or ambient randomness.
//!
//! A runtime gives each of its workers a [`Host`](host::Host), and the node one [`NodeHeartbeats`]. It feeds
//! them messages, time and finished disk work, and carries out what they return. The simulator in this
//! crate's tests is one runtime and the `raftstore` crate is the other, so both run the same code.
//!
//! A host holds a *shard* of groups. Each group is a whole Raft replica. A busy group lends the end of
//! its log to a *lane*, which replicates the commands of many groups as one block.
//!
//! This crate is a part of `raftstore`, and its interface changes with it.

#![forbid(unsafe_code)]

mod cache;
mod campaigns;
mod clock;
mod commits;
mod context;
mod entry;
mod group;
mod groups;
mod heartbeats;
pub mod host;
mod ids;
mod lane;
mod links;
mod log;
mod losses;
mod membership;
mod message;
mod output;
mod prefetch;
mod requests;
mod settings;
mod shard;
mod slots;
mod start_history;
mod status;
mod stored;
mod timers;
mod wakes;

pub use clock::Elapsed;
pub use entry::{Command, Entry, Payload, Proposal, Timestamp};
pub use heartbeats::{Heartbeat, HeartbeatEvent, LinkFault, NodeHeartbeats};
pub use ids::{
    CallerId, Fingerprint, Index, LaneId, LinkId, NodeId, PartitionId, Position, ReplicaId,
    RequestId, Round, RunId, Slot, TaggedPosition, Term, TermTag, Ticket, WorkerId, WriteId,
};
pub use lane::{Block, Run};
pub use links::Digest;
pub use losses::Losses;
pub use membership::{Member, MemberChange, MemberType, Membership, MembershipError};
pub use message::{
    AppendOutcome, Body, BondedFollower, Header, Message, Packet, ShardBody, ShardMessage,
    VotePhase,
};
use output::Event;
pub use output::{Change, Failure, Fetch, Release, Write};
pub use prefetch::{FAR_AHEAD, NEAR_AHEAD, prefetch, prefetch_start};
pub use requests::{Admission, Receipt, RequestTable};
use settings::Retention;
pub use settings::{Instant, Settings};
pub use start_history::{Stamp, StartHistory};

pub use status::{FollowerStatus, ReplicationMode, Status, View};
pub use stored::{Contradiction, HardState, Opening, Origin, ReplicaSummary, SnapshotMeta};
