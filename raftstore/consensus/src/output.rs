//! What a shard asks of its host: packets to send, changes to store, and events to act on.
//!
//! Groups and lanes do no I/O, and only add to the shard's [`Outbox`]. After each flush, the host
//! turns the outbox into the [`Effects`](crate::host::Effects) that its runtime carries out.

use std::sync::Arc;

use crate::{
    Block, CallerId, Entry, HardState, Header, Index, MembershipError, NodeId, Packet, PartitionId,
    Position, Slot, SnapshotMeta, Term, Ticket, View, WriteId,
};

/// The work that a flush leaves for the host, which drains all of it before the next input.
///
/// The three lists do not depend on each other: whatever must wait for the disk is held back until
/// the host reports the write as synced.
#[derive(Debug, Default)]
pub(crate) struct Outbox {
    /// Packets, to send in order on the current link to each node.
    pub(crate) packets: Vec<(NodeId, Packet)>,
    /// Changes, to make durable in order.
    pub(crate) changes: Vec<Change>,
    /// The id to give [`Shard::synced`](crate::shard::Shard::synced) once `changes` are durable.
    pub(crate) write_id: Option<WriteId>,
    /// Everything else, in order.
    pub(crate) outputs: Vec<Output>,
}

/// A change to the stored logs.
#[derive(Clone, Debug)]
pub enum Change {
    /// A change to one replica.
    Group(PartitionId, Write),
    /// A lane's block. Each of its runs is added at the end of its group's log.
    Block(Arc<Block>),
}

/// An event of one group, or a lane's release. They share one list because their order matters to a
/// state machine.
#[derive(Debug)]
pub(crate) enum Output {
    Group(PartitionId, Event),
    Release(Release),
}

/// A lane's block that is ready to be applied, because it is committed and is durable here. Each
/// run follows the entries that its state machine has been given before.
#[derive(Debug)]
pub struct Release {
    /// The block.
    pub block: Arc<Block>,
    /// The replica of each run, or `None` for a run that is not to be applied from here.
    pub slots: Vec<Option<Slot>>,
    /// Who waits for each of the block's commands. It is empty on a follower.
    pub callers: Vec<CallerId>,
}

/// One change to what is stored for a replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Write {
    /// Replace the hard state. This is the first write of every replica.
    State(Box<HardState>),
    /// Drop the entries after this index.
    Truncate(Index),
    /// Drop every entry, and make the snapshot last accepted the replica's own.
    Install(SnapshotMeta),
    /// Add an entry at the end.
    Append(Index, Entry),
    /// Drop the entries up to this index.
    Compact(Index),
}

/// Something that the host must do or know about one replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// Apply these entries, maybe none, which follow those given before.
    Apply {
        /// The index of the first entry.
        first: Index,
        /// Entries that are committed, and durable here.
        entries: Vec<Entry>,
        /// The commit index, which may be further on.
        committed: Index,
        /// Who waits for which of the entries, in order.
        callers: Vec<(Index, CallerId)>,
    },
    /// Replace the state machine's state with the installed snapshot, which ends at this index.
    Restore(Index),
    /// Call [`Shard::applied`](crate::shard::Shard::applied) with this index once the state machine
    /// has finished all that it has been given so far.
    AwaitApply(Index),
    /// Read entries from the disk, and give them to
    /// [`Shard::fetched`](crate::shard::Shard::fetched).
    Fetch(Fetch),
    /// Send this node a snapshot that reaches the start of the log. Afterwards call
    /// [`Shard::snapshot_sent`](crate::shard::Shard::snapshot_sent), even if the sending or the
    /// link has failed.
    SendSnapshot(NodeId, Header),
    /// The term, the leader or the membership may have changed.
    View(View),
    /// The outcome of these callers' commands is unknown: they may or may not be applied.
    Abandoned(Vec<CallerId>),
    /// A read, a membership change or a transfer has ended. A read may run once all the entries of
    /// earlier events are applied.
    Finished(Ticket, Result<(), Failure>),
    /// The replica's removal has committed: close it, drop its data and leave a tombstone.
    /// This comes once, and the replica keeps its id from then on.
    Removed,
    /// The named node has a replica from another founding of the group. This comes once for each
    /// node.
    Conflict(NodeId),
    /// A leader has another entry at an index that the replica knows to be committed. Close the
    /// replica and keep its data. Open it again only with an [emptied](HardState::emptied) state.
    Contradicted {
        /// The leader.
        leader: NodeId,
        /// An index at which the logs differ.
        index: Index,
    },
    /// A stranded replica on the named node asks about the group, which is not open here. Give what
    /// is stored of the group to [`Shard::answer_inquiry`](crate::shard::Shard::answer_inquiry).
    Inquiry(NodeId, Header, Position),
    /// The replica on the named node counts on one here, and none is open.
    Wanted(NodeId, Header),
    /// The replica is stranded, and will not lead because the named node holds a later membership.
    Superseded(NodeId),
    /// The replica is stranded, and cannot lead until the named node answers. This comes once for
    /// each node.
    AwaitsSurvivor(NodeId),
}

/// A range of entries to read from disk, because they are no longer in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fetch {
    /// The first entry wanted.
    pub from: Index,
    /// The last entry wanted. The host may stop sooner.
    pub through: Index,
    /// The follower that the entries are for and the leader's term, or `None` if they are to be
    /// applied.
    pub follower: Option<(NodeId, Term)>,
}

/// Why a request failed. It has had no effect, except where a case says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// The replica does not lead, is handing over, or has no leader to ask. Try again later.
    #[error("no leader takes requests here")]
    NotLeader,
    /// Leadership moved while the request was under way. It may still take effect.
    #[error("leadership moved before the outcome was known")]
    Interrupted,
    /// Another change or transfer is under way.
    #[error("another change is under way")]
    Busy,
    /// The change would give an invalid membership.
    #[error(transparent)]
    Membership(#[from] MembershipError),
    /// The target of a transfer is not a voter, so it cannot lead.
    #[error("node {0} is not a voter")]
    NotAVoter(NodeId),
    /// A transfer named no target, and no other voter is in touch.
    #[error("no other voter can take over")]
    NoSuccessor,
    /// The named node did not answer or did not catch up. If it was being added as a voter, it
    /// stays in the partition as a passive member.
    #[error("node {0} did not catch up")]
    NotCaughtUp(NodeId),
}
