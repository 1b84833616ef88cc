//! The inputs that other threads send to a worker.
//!
//! A worker's channel has no bound of its own, because each kind of input is bounded already. Requests
//! hold a share of the budget, frames hold a permit from their link, and the other inputs answer work
//! that has already begun.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use consensus::host::{Opened, Update};
use consensus::{
    Entry, Fetch, Header, Index, Instant, LinkId, NodeId, PartitionId, ShardMessage, SnapshotMeta,
    WriteId,
};
use crossbeam_channel::Sender;
use tokio::sync::OwnedSemaphorePermit;

use super::batch::Batch;
use super::replica::Replica;
use super::request::{Answer, Request, Responder};
use crate::api::{Error, Lag, PartitionStatus, Promise};
use crate::format::call::Call;
use crate::format::frame::Messages;
use crate::snapshot::Content;
use crate::transport::{Link, Permit};

/// One item in a worker's mailbox.
pub(crate) enum Input {
    /// A call from a handle on this node.
    Request(Request),
    /// This worker's part of a `submit_batch` call.
    Batch(Batch),
    /// A frame of Raft messages for single groups. The groups all belong to this worker, unless the
    /// sender has a different number of workers. Each worker concerned then gets the whole frame.
    Messages(Arrival, Arc<Messages>),
    /// A message for this worker's shard as a whole, such as a lane's block.
    Shard(Arrival, ShardMessage),
    /// What a peer sends outside Raft, such as forwarded requests and their answers.
    Calls(Arrival, Vec<Call>),
    /// The answer to a request that a peer forwarded here, which the worker sends back.
    Answer(Box<Answer>),
    /// The journal has made the host's writes durable, up to this one.
    Synced(WriteId),
    /// The tick loop asks the worker to run its timers.
    Tick,
    Report(Arc<Replica>, Box<Report>),
    ReplicaControl(Arc<Replica>, ReplicaControl),
    Control(Control),
}

/// The peer and the link that a frame came from. The permit counts the frame against the link's receive
/// budget, until the last worker is done with it.
#[derive(Clone)]
pub(crate) struct Arrival {
    pub(crate) peer: NodeId,
    pub(crate) link: LinkId,
    pub(crate) _permit: Arc<Permit>,
}

/// What another thread reports to a worker about one of its replicas.
pub(crate) enum Report {
    /// An update that the worker passes straight to its host.
    Update(Update<Content>),
    /// A large snapshot that was waiting has been given one of the node's permits to write a snapshot.
    Turn(OwnedSemaphorePermit),
    /// The replica's state machine or its storage has failed.
    Failed(Error),
}

/// What a replica's handle asks of its worker.
pub(crate) enum ReplicaControl {
    Truncate(Index, Promise<Index>),
    /// Answer once the replica has applied this index.
    Await(Index, Box<Responder>),
    Status(Promise<PartitionStatus>),
    Stop(Promise<()>),
    Delete(Promise<()>),
}

/// An input that concerns the worker as a whole, or a partition that it may not be running.
pub(crate) enum Control {
    /// Start running a replica whose state machine the apply pool has opened.
    Open(Box<OpenedReplica>),
    /// Delete the partition's replica, whether or not it is running.
    Delete(PartitionId, Promise<()>),
    LinkUp(Link),
    /// The link to this peer has ended. The instant is when the peer was last heard from.
    LinkDown(NodeId, Instant),
    /// The set of linked peers that are short of disk space has changed to this.
    FullPeers(BTreeSet<NodeId>),
    /// The address book has changed.
    AddressBook,
    /// A snapshot file has arrived from a leader.
    Snapshot(Box<IncomingFile>),
    /// A job that reads entries from the log has ended.
    Fetched(Fetched),
    /// List the voters that lag.
    Lags(Promise<Vec<Lag>>),
    /// The journal is due for a checkpoint. Compact the logs that are cheap to compact, and then drop
    /// the guard.
    Checkpoint(wal::CheckpointGuard),
    /// Hand over all leaderships, and then drop the sender.
    HandOver(Sender<()>),
    /// Close every replica.
    ShutDown(ShutdownMode),
    /// Stop the node for good, and close every replica with this error.
    Fail(Error),
    /// End the worker's thread after this turn.
    Exit,
    /// Block until this channel is disconnected, as a stuck worker would.
    #[cfg(test)]
    Hang(crossbeam_channel::Receiver<()>),
}

/// A snapshot file that has come from a leader, and is verified and synced.
pub(crate) struct IncomingFile {
    pub(crate) peer: NodeId,
    pub(crate) link: LinkId,
    pub(crate) header: Header,
    pub(crate) meta: SnapshotMeta,
    pub(crate) content: Content,
}

/// How a node stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ShutdownMode {
    /// Hand leaderships over and flush the state machines.
    Graceful,
    /// Say nothing to anyone and flush nothing, much as if the process had been killed.
    Abrupt,
}

/// A callback that runs once a replica has opened, or has failed to.
pub(crate) type OnOpened = Box<dyn FnOnce(Result<Arc<Replica>, Error>) + Send>;

/// A replica whose state machine is ready for its worker.
pub(crate) struct OpenedReplica {
    pub(crate) replica: Arc<Replica>,
    pub(crate) opened: Opened<Content>,
    /// Answers whoever has asked for the replica.
    pub(crate) done: OnOpened,
}

/// A range of entries to read from the log, with the replica that wants them.
pub(crate) type Wanted = (Arc<Replica>, Fetch);
/// The result of reading entries from the log. The list is empty if the entries have left the log.
/// `None` means that the system is short of descriptors or memory, and the read should be retried.
pub(crate) type Read = Result<Option<Vec<Entry>>, Error>;

/// The result of a job that reads the log: the reads that it made, and those that it did not get to.
pub(crate) struct Fetched {
    pub(crate) done: Vec<(Wanted, Read)>,
    pub(crate) undone: VecDeque<Wanted>,
}
