//! What a host asks of the runtime around it.

use std::time::Duration;

use bytes::Bytes;

use super::{LeaderHint, Operation, Refusal};
use crate::{
    CallerId, Change, Entry, Fetch, Header, Index, NodeId, Packet, PartitionId, Position, Release,
    ReplicaId, Slot, SnapshotMeta, Term, Ticket, View, Write, WriteId,
};

/// A snapshot as the runtime holds it. The host only passes it around.
pub trait Snapshot: Clone {
    /// The snapshot's size.
    fn bytes(&self) -> u64;

    /// Whether the snapshot is stored in a record of the log, and has no file.
    fn is_inline(&self) -> bool;
}

/// The work that a flush leaves for the runtime, which carries out all of it before the next input.
///
/// The three lists do not depend on each other: whatever must wait for the disk is held back until
/// the runtime reports the batch as synced.
#[derive(Debug)]
pub struct Effects<S> {
    /// Packets, to send in order on the current link to each node.
    pub packets: Vec<(NodeId, Packet)>,
    /// Records, to make durable in order. A crash may keep any prefix that ends just before a record
    /// which [begins a step](Record::begins_step), and no other part.
    pub records: Vec<Record<S>>,
    /// What to give [`Host::synced`](super::Host::synced) once all records so far are durable.
    pub write_id: Option<WriteId>,
    /// All other effects, to carry out in order.
    pub others: Vec<Effect<S>>,
}

impl<S> Default for Effects<S> {
    fn default() -> Self {
        Self { packets: Vec::new(), records: Vec::new(), write_id: None, others: Vec::new() }
    }
}

/// One change to what the node stores.
#[derive(Clone, Debug)]
pub enum Record<S> {
    /// A change to the logs.
    Log(Change),
    /// Make this the replica's snapshot.
    Snapshot(Box<StoredSnapshot<S>>),
    /// Drop the replica, and leave a tombstone for the ids up to this one.
    Tombstone(PartitionId, ReplicaId),
}

impl<S> Record<S> {
    /// Whether the journal may be split just before this record, because the records before it make
    /// sense without it. A hard state is the first of its replica's writes in a flush, so it begins a
    /// step. An install does not: it must not be parted from the state and the snapshot that precede
    /// it.
    pub fn begins_step(&self) -> bool {
        match self {
            Self::Log(Change::Group(_, write)) => {
                matches!(write, Write::State(_) | Write::Append(..))
            }
            Self::Log(Change::Block(_)) => true,
            Self::Snapshot(stored) => !stored.is_installed,
            Self::Tombstone(..) => true,
        }
    }
}

/// A snapshot that becomes a replica's own.
#[derive(Clone, Debug)]
pub struct StoredSnapshot<S> {
    /// The replica's partition.
    pub partition: PartitionId,
    /// The place in the log that the snapshot stands for.
    pub meta: SnapshotMeta,
    /// The snapshot.
    pub content: S,
    /// The snapshot is needed only until an on-disk state machine has restored it.
    pub is_transient: bool,
    /// The snapshot was not taken by this replica, and an [`Install`](Write::Install) follows.
    pub is_installed: bool,
}

/// Something that the runtime must do or know.
#[derive(Debug)]
pub enum Effect<S> {
    /// Answer a caller whose request has ended with no reply from a state machine.
    Answer(CallerId, Result<(), Refusal>),
    /// Send a peer's request back, not carried out, because this node does not lead in the term that
    /// the request named.
    Redirect(CallerId, LeaderHint),
    /// The log has durably been cut up to this index, as the caller asked.
    Truncated(CallerId, Index),
    /// Send a request to the leader.
    Forward(Box<Forward>),
    /// Ask this node who leads the partition.
    Locate(NodeId, PartitionId),
    /// Queue a task for a replica's state machine.
    Task(Slot, Task<S>),
    /// Queue each run of a block for its state machine.
    Release(Release),
    /// Read entries from the disk, and answer with [`Update::Fetched`](super::Update::Fetched).
    Fetch(Slot, Fetch),
    /// Send a snapshot, and answer with [`Update::SnapshotSent`](super::Update::SnapshotSent) unless
    /// it is inline. An inline one goes on the log's channel, ahead of the packets of the same flush.
    SendSnapshot(Slot, Box<OutgoingSnapshot<S>>),
    /// Delete this snapshot, which no restart can need any more.
    Discard(S),
    /// The replica's term, leader or membership has changed.
    View(Slot, View),
    /// The replica has begun to close by itself.
    Closing(Slot, SelfClosing),
    /// The replica has closed, so its state machine may end. Its slot may be given to another replica.
    Closed {
        /// The replica.
        slot: Slot,
        /// The node failed before the replica's last writes were known to be durable.
        is_interrupted: bool,
    },
    /// News of a partition that an operator should hear, or that the runtime must answer from the disk.
    Notice(PartitionId, Notice),
}

/// A request on its way to another node.
#[derive(Clone, Debug)]
pub struct Forward {
    /// The node that is thought to lead.
    pub leader: NodeId,
    /// The term in which that node must lead. In any other it sends the request back.
    pub term: Term,
    /// The partition.
    pub partition: PartitionId,
    /// Identifies the request in its answer.
    pub ticket: Ticket,
    /// How long the request may wait on the leader's node.
    pub timeout: Duration,
    /// What the request asks for.
    pub operation: Operation,
    /// The request takes the bulk channel, where small requests can overtake it.
    pub is_bulk: bool,
}

/// A snapshot on its way to a follower.
#[derive(Debug)]
pub struct OutgoingSnapshot<S> {
    /// The follower's node.
    pub to: NodeId,
    /// The sending and receiving replicas, and the leader's term.
    pub header: Header,
    /// The place in the log that the snapshot stands for.
    pub meta: SnapshotMeta,
    /// The snapshot.
    pub content: S,
}

/// One step for a state machine. A replica's tasks run in the order of their effects.
#[derive(Debug)]
pub enum Task<S> {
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
    /// Answer a query; with `None`, a read barrier.
    Read(Option<Bytes>, CallerId),
    /// Answer once this index has been applied.
    Await(Index, CallerId),
    /// Replace the state with a snapshot.
    Restore(Box<(SnapshotMeta, S)>),
    /// Save the state, and answer with [`Update::Saved`](super::Update::Saved).
    Save(Save),
    /// The replica has learned of a new leader, or has lost the last.
    Leader(Option<NodeId>, Term),
    /// Answer with [`Update::Applied`](super::Update::Applied) and this index.
    Report(Index),
}

/// How a state is to be saved. A replica has one save under way at most.
#[derive(Debug)]
pub enum Save {
    /// Take a snapshot of the state as it is at this point in the queue.
    Snapshot {
        /// The place in the log that the snapshot will stand for.
        meta: SnapshotMeta,
        /// The replica's last snapshot was too large to be inline.
        is_large: bool,
    },
    /// Report how much an on-disk state machine has made durable by itself.
    Poll,
    /// Have an on-disk state machine make all its state durable.
    Flush,
}

/// Why a replica closes though nobody has asked for that.
#[derive(Clone, Copy, Debug)]
pub enum SelfClosing {
    /// The replica's removal has committed, so its data is dropped.
    Removed,
    /// The given leader has a different entry at the given index, which the replica knows to be
    /// committed. The replica's data is kept, and it may open again only with an
    /// [emptied](crate::HardState::emptied) state.
    Contradicted(NodeId, Index),
}

/// News of a partition, which may have no open replica here.
#[derive(Clone, Copy, Debug)]
pub enum Notice {
    /// The given node has a replica from another founding. This is reported once for each node.
    Conflict(NodeId),
    /// A stranded replica on the given node asks about the partition, which is not open here. Give what
    /// is stored of it to [`Host::answer_inquiry`](super::Host::answer_inquiry).
    Inquiry(NodeId, Header, Position),
    /// The replica on the given node counts on one here, and none is open. If none is stored either, the
    /// runtime may open one as [`Origin::Invited`](crate::Origin::Invited).
    Wanted(NodeId, Header),
    /// The replica is stranded, and will not lead because the given node holds a later membership.
    Superseded(NodeId),
    /// The replica is stranded, and cannot lead until the given node answers. This is reported once for
    /// each node.
    AwaitsSurvivor(NodeId),
}
