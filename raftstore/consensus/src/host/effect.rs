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
    /// Its size.
    fn bytes(&self) -> u64;

    /// Whether it lives in the log's own record, and has no file.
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
    /// Everything else, in order.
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
    /// Whether the records before this one make sense without it. A hard state is the first of its
    /// replica's writes in a flush, and an install needs the state and the snapshot that precede it.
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
    /// Where it stands.
    pub meta: SnapshotMeta,
    /// The snapshot.
    pub content: S,
    /// It is needed only until a state machine that stores itself has restored it.
    pub is_transient: bool,
    /// It has come from elsewhere, and an [`Install`](Write::Install) follows.
    pub is_installed: bool,
}

/// Something that the runtime must do or know.
#[derive(Debug)]
pub enum Effect<S> {
    /// A request has ended, with no reply but this.
    Answer(CallerId, Result<(), Refusal>),
    /// A peer's request goes back undone, because this node does not lead in the term that it named.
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
    /// Send a snapshot, and answer with [`Update::SnapshotSent`](super::Update::SnapshotSent) unless it is
    /// inline. An inline one goes on the log's channel, ahead of the packets of the same flush.
    SendSnapshot(Slot, Box<OutgoingSnapshot<S>>),
    /// No restart can need this snapshot any more.
    Discard(S),
    /// The replica's term, leader or membership is new.
    View(Slot, View),
    /// The replica has begun to close by itself.
    Closing(Slot, SelfClosing),
    /// The replica has closed, so its state machine may end. Its slot is free from here on.
    Closed {
        /// The replica.
        slot: Slot,
        /// The node failed before the replica's last writes were known to be durable.
        is_interrupted: bool,
    },
    /// Something about a partition that people should hear of, or that needs a look at the disk.
    Notice(PartitionId, Notice),
}

/// A request on its way to another node.
#[derive(Clone, Debug)]
pub struct Forward {
    /// The node that is thought to lead.
    pub leader: NodeId,
    /// The term in which it must lead.
    pub term: Term,
    /// The partition.
    pub partition: PartitionId,
    /// What its answer is to name.
    pub ticket: Ticket,
    /// How long it may wait there.
    pub timeout: Duration,
    /// What it asks for.
    pub operation: Operation,
    /// It takes the bulk channel, and small requests overtake it.
    pub is_bulk: bool,
}

/// A snapshot on its way to a follower.
#[derive(Debug)]
pub struct OutgoingSnapshot<S> {
    /// The follower's node.
    pub to: NodeId,
    /// Who speaks to whom.
    pub header: Header,
    /// Where the snapshot stands.
    pub meta: SnapshotMeta,
    /// The snapshot.
    pub content: S,
}

/// One step for a state machine. A replica's tasks run in the order of their effects.
#[derive(Debug)]
pub enum Task<S> {
    /// Apply these entries, maybe none, which follow those given before.
    Apply {
        /// The index of the first.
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
        /// Where that is.
        meta: SnapshotMeta,
        /// The replica's last snapshot was too large to be inline.
        is_large: bool,
    },
    /// On disk: just say how much is durable.
    Poll,
    /// On disk: make everything durable.
    Flush,
}

/// Why a replica closes though nobody has asked for that.
#[derive(Clone, Copy, Debug)]
pub enum SelfClosing {
    /// Its removal has committed, so its data is dropped.
    Removed,
    /// This leader has another entry at this index, which the replica knows to be committed. Its data
    /// is kept, and it may open again only with an [emptied](crate::HardState::emptied) state.
    Contradicted(NodeId, Index),
}

/// News of a partition, which may have no open replica here.
#[derive(Clone, Copy, Debug)]
pub enum Notice {
    /// This node has a replica from another founding. It comes once for each node.
    Conflict(NodeId),
    /// A stranded replica on this node asks about the partition, which is not open here. Give what is
    /// stored of it to [`Host::answer_inquiry`](super::Host::answer_inquiry).
    Inquiry(NodeId, Header, Position),
    /// The replica is stranded, and will not lead because this node holds a later membership.
    Superseded(NodeId),
    /// The replica is stranded, and cannot lead until this node answers. It comes once for each node.
    AwaitsSurvivor(NodeId),
}
