//! Raft for thousands of groups on one node, with no I/O, clock, thread or ambient randomness. This
//! crate is a part of `raftstore`, and its interface changes with it.
//!
//! This page explains Raft as the crate does it, and then what it takes to run many groups at once. A
//! reference such as §3.4, here and in the other files, is to Diego Ongaro's thesis, *Consensus:
//! Bridging Theory and Practice* (Stanford University, 2014).
//!
//! # One group
//!
//! Raft keeps the same *log* of commands on several nodes. Each copy, a *replica*, applies the commands
//! in order to a deterministic *state machine*, so all reach the same state. The replicas of one log
//! are a *group*, which users know as a partition. A group works while a *quorum*, a majority of its
//! voters, can communicate. Any two quorums share a voter, and nearly every safety argument rests on
//! that. Crashes, lost messages and bad timing can stop a group, but cannot make its replicas disagree
//! (§3.9).
//!
//! **Terms** (§3.3). One replica, the *leader*, decides the order of the log, and the others follow it.
//! Leaderships are numbered by [`Term`], and a term has at most one leader. Messages carry the sender's
//! term, so a leader that has been replaced meets a higher term and steps down.
//!
//! **Elections** (§3.4). A voter that has lost its leader enters the next term and asks the others for
//! votes. Each has one vote in a term, and stores it before it answers (§3.8). It refuses a candidate
//! whose log is less up to date than its own, so the winner holds every committed entry (§3.6.1). Three
//! extensions are always on. With *pre-vote* (§9.6), a candidate raises its term only after a quorum
//! has said that it could win. A voter with a live leader refuses candidates (§4.2.3). With
//! *check-quorum* (§6.2), a leader that has not heard from a quorum for an election timeout steps down.
//!
//! **Replication** (§3.5). The leader adds each command to its log as an [`Entry`], and sends it out in
//! an *append*, which also names the index and term of the entry before. A follower that lacks that
//! entry rejects the append, and the leader goes back until the logs match. The follower then replaces
//! whatever differs. By induction, two logs that share an entry are equal up to that entry.
//!
//! **Commitment** (§3.6.2). An entry of the leader's own term is *committed* once it is durable on a
//! quorum, and all entries before it are committed with it. Only committed entries are applied. An
//! entry of an earlier term can be on a quorum and still be overwritten, so counting its copies proves
//! nothing. A leader therefore begins its term with an entry of its own, which commits those that it
//! inherited.
//!
//! **Reads** (§6.4). A leader may have been replaced without knowing it. So before it serves a
//! linearizable read, it asks a quorum whether it still leads, and waits until its state machine has
//! reached the commit index. This is *ReadIndex*, and it writes nothing to the log. A follower can get
//! the index from its leader and serve the read itself. We do not use the clock-based leases of §6.4.1.
//!
//! **Membership** (chapter 4). The [`Membership`] is an entry in the log, and takes effect on a replica
//! as soon as its log holds it. A node first joins without a vote and catches up (§4.2.1). The voters
//! then change through a *joint* membership, whose quorum is a majority of the old voters and a
//! majority of the new (§4.3). The thesis recommends changing one voter at a time instead; we always go
//! through the joint step, which can replace several voters in one change.
//!
//! **Snapshots** (chapter 5). Once the state machine's state is durable, each replica *compacts* its
//! log by dropping the entries that the state covers. A follower that needs entries which its leader
//! has dropped is sent a snapshot of the state instead.
//!
//! **Client retries** (§6.3). A client that gets no answer cannot know whether its command committed,
//! and a retry may put the command in the log twice. So a command can carry a [`RequestId`]. Every
//! replica keeps a [`Receipt`] with the first reply for ten minutes, and answers a repeat from it. The
//! thesis keeps a session for each client instead. Receipts expire by the *partition clock*
//! ([`Elapsed`]), which leaders write into the entries, so all replicas drop a receipt at the same
//! point in the log.
//!
//! # Thousands of groups
//!
//! One group is limited by its one leader, so a store splits its data over many groups and spreads
//! their leaders over the nodes. That is *multi-raft*. The groups stay independent, each with its own
//! terms, log and members. But if each also had its own heartbeats, timers and disk syncs, a node would
//! do little else. So the groups share that work:
//!
//! - **Shards.** A node divides its groups among worker threads, and the groups of one worker are its
//!   *shard*. A group is a plain struct. The worker takes all queued inputs in one *turn*, and the
//!   writes that follow from them go to disk in batches that the groups share.
//! - **Bonds.** Two nodes share a *link*, a connection that loses nothing unless it ends. A leader's
//!   append *vouches* that it leads in this term, and the follower's reply vouches that it follows.
//!   That *bond* lasts until either side withdraws or the link ends. Meanwhile one [`Heartbeat`]
//!   between the two nodes stands in for the heartbeats of all their groups. A bond replaces timers,
//!   not quorums: it commits nothing, and confirms a read only if the leader asks about it afresh.
//! - **Settled groups.** A group is *settled* when every linked follower is bonded and knows the whole
//!   log and the commit index, and no request is pending. It then has no timer and sends nothing, so it
//!   costs only memory. When a link ends, the groups that relied on it get timers again.
//! - **Lanes.** An append and a reply for each busy group cost more than small commands do. So groups
//!   whose leaders are on one worker, and whose followers are on the same workers, lend the ends of
//!   their logs to a *lane*. The lane replicates a turn's commands as one [`Block`], with a [`Run`] for
//!   each group, and a follower acknowledges the block with one number. A lane only adds commands,
//!   within one term and one membership. For anything else, such as a vote, the group first takes its
//!   log back.
//! - **Paced campaigns.** A restart or a lost node calls for elections in very many groups. If all
//!   began at once, their messages would queue for longer than an election timeout, and all would start
//!   over. So a shard runs a limited number at a time. When a leader's link ends, its followers
//!   campaign in an order that they all compute alike, where §3.4 relies on random timeouts alone.
//!
//! # When Raft's assumptions fail
//!
//! Raft assumes that a group has one origin, that no node forgets what it has stored (§3.8), and that a
//! quorum comes back in the end. An operator error or a lost disk can break each of these, so we add:
//!
//! - **Fingerprints.** A group begins on its *founders*, which all start with the same membership. Any
//!   other replica starts *blank*, and waits for a leader. Every message carries the [`Fingerprint`] of
//!   its sender's founding, so groups that have the same id but different founders never mix their
//!   logs.
//! - **Start history.** A node that starts on an older copy of its data has forgotten votes and
//!   entries. Its peers remember how far it had come, and it checks that against its [`StartHistory`]
//!   before they link. If a node forgets unnoticed, a [`TermTag`] tells two leaders of one term apart,
//!   and a replica whose committed entries are *contradicted* by a leader stops and keeps them.
//! - **Recovery.** An operator can declare nodes lost for good ([`Losses`]). A group that this leaves
//!   with no quorum is *stranded*, and elects a leader by the votes of all its survivors. Entries that
//!   only the lost nodes held are gone, even if they were committed.
//!
//! # Driving a host
//!
//! The crate only makes decisions. A *runtime* owns the threads, clocks, disk, links and state
//! machines, and gives each worker a [`Host`](host::Host). The `raftstore` crate is one runtime and the
//! simulator in this crate's tests is the other, so the simulator tests the decisions that ship. In
//! each turn, a runtime:
//!
//! 1. Gathers the inputs that have arrived, then reads its clocks, and calls
//!    [`advance`](host::Host::advance). An earlier reading would backdate the commands among the
//!    inputs.
//! 2. Gives the host those inputs: [`request`](host::Host::request) for a caller,
//!    [`receive`](host::Host::receive) for a packet, [`report`](host::Host::report) for news of a state
//!    machine, and so on. A few times in each heartbeat it also calls [`tick`](host::Host::tick), which
//!    runs the timers. Nothing leaves the host yet.
//! 3. Calls [`end_turn`](host::Host::end_turn), and carries out all the [`Effects`](host::Effects)
//!    before the next input. It sends the packets in order, starts writing the records in order, and
//!    queues the state machines' tasks. It repeats this step while [`has_work`](host::Host::has_work)
//!    is true.
//!
//! When a batch of records has become durable, the runtime calls [`synced`](host::Host::synced) as an
//! input of a later turn. The host holds back every vote and acknowledgement until then, so the runtime
//! never has to order a packet after a write. The node also has one [`NodeHeartbeats`], which says when
//! to send a heartbeat and when to end a link.
//!
//! # Reading order
//!
//! 1. The vocabulary: `ids.rs`, `entry.rs`, `message.rs`, `membership.rs`, `log.rs` and `stored.rs`.
//! 2. Basic Raft, in `group/`: `mod.rs`, `election.rs`, `leading.rs`, `replication.rs`, `progress.rs`,
//!    `following.rs`, `storage.rs` and `apply.rs`.
//! 3. Its extensions, in `group/`: `reads.rs`, `changes.rs`, `catch_up.rs`, `transfer.rs` and
//!    `snapshots.rs`. Then `requests.rs`, `sessions.rs` and `clock.rs`, for retries.
//! 4. Many groups: `context.rs`, `output.rs`, `shard/`, `links.rs`, `heartbeats.rs`, `campaigns.rs`,
//!    `lane/` and `group/lane.rs`.
//! 5. Broken assumptions: `group/history.rs`, `start_history.rs`, `losses.rs` and `group/survivors.rs`.
//! 6. The interface: `host/`, and then `tests/simulator/`, whose `scripts/` show single races step by
//!    step.

#![forbid(unsafe_code)]

mod awaited;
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
mod sessions;
mod settings;
mod shard;
mod slots;
mod start_history;
mod status;
mod stored;
mod timers;
mod wakes;

pub use clock::Elapsed;
pub use entry::{Command, Entry, Label, LabelKind, Payload, Proposal, Timestamp};
pub use heartbeats::{Heartbeat, HeartbeatEvent, LinkFault, NodeHeartbeats};
pub use ids::{
    CallerId, Fingerprint, Index, LaneId, LinkId, NodeId, PartitionId, Position, ReplicaId,
    RequestId, Round, RunId, Sequence, SessionId, Slot, TaggedPosition, Term, TermTag, Ticket,
    WorkerId, WriteId,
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
pub use sessions::{SessionRecord, SessionTable, Turn};
use settings::Retention;
pub use settings::{Instant, Settings};
pub use start_history::{Stamp, StartHistory};

pub use status::{FollowerStatus, ReplicationMode, Status, View};
pub use stored::{Contradiction, HardState, Opening, Origin, ReplicaSummary, SnapshotMeta};
