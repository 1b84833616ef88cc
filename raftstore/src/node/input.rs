//! What a worker is given. Its channel has no bound of its own, because each kind of input has one:
//! requests have their budget, frames their permit, and the rest answer something that has begun.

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
use super::request::{Answer, Request};
use crate::api::{Error, Lag, PartitionStatus, Promise};
use crate::format::call::Call;
use crate::format::frame::Messages;
use crate::snapshot::Content;
use crate::transport::{Link, Permit};

pub(crate) enum Input {
    Request(Request),
    Batch(Batch),
    /// They are all this worker's, unless the sender has another number of workers.
    Messages(Arrival, Arc<Messages>),
    Shard(Arrival, ShardMessage),
    Calls(Arrival, Vec<Call>),
    Answer(Box<Answer>),
    Synced(WriteId),
    Tick,
    Report(Arc<Replica>, Box<Report>),
    ReplicaControl(Arc<Replica>, ReplicaControl),
    Control(Control),
}

/// How a frame came. Its permit is held until the last worker is done with it.
#[derive(Clone)]
pub(crate) struct Arrival {
    pub(crate) peer: NodeId,
    pub(crate) link: LinkId,
    pub(crate) _permit: Arc<Permit>,
}

/// What another thread has to say about a replica.
pub(crate) enum Report {
    Update(Update<Content>),
    /// The snapshot that was waiting for a turn to be written has one.
    Turn(OwnedSemaphorePermit),
    /// Its state machine or its storage has failed.
    Failed(Error),
}

/// What a replica's handle asks of its worker.
pub(crate) enum ReplicaControl {
    Truncate(Index, Promise<Index>),
    Status(Promise<PartitionStatus>),
    Stop(Promise<()>),
    Delete(Promise<()>),
}

/// What concerns the worker as a whole, or a partition that it may not have.
pub(crate) enum Control {
    Open(Box<OpenedReplica>),
    Delete(PartitionId, Promise<()>),
    LinkUp(Link),
    /// The link to this peer has ended. The peer was last heard then.
    LinkDown(NodeId, Instant),
    /// The linked peers that are short of room.
    FullPeers(BTreeSet<NodeId>),
    AddressBook,
    Snapshot(Box<IncomingFile>),
    Fetched(Fetched),
    Lags(Promise<Vec<Lag>>),
    /// The journal is due for a checkpoint.
    Checkpoint(wal::CheckpointGuard),
    /// Hand all leaderships over, and then drop this.
    HandOver(Sender<()>),
    ShutDown(ShutdownMode),
    /// The node stops for good.
    Fail(Error),
    Exit,
    /// Wait until this is disconnected, as a stuck worker would.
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

/// Is called once a replica has opened, or has failed to.
pub(crate) type OnOpened = Box<dyn FnOnce(Result<Arc<Replica>, Error>) + Send>;

/// A replica whose state machine is ready for its worker.
pub(crate) struct OpenedReplica {
    pub(crate) replica: Arc<Replica>,
    pub(crate) opened: Opened<Content>,
    /// Answers whoever has asked for the replica.
    pub(crate) done: OnOpened,
}

pub(crate) type Wanted = (Arc<Replica>, Fetch);
/// The entries; none if they have left the log, and `None` if they cannot be read just now.
pub(crate) type Read = Result<Option<Vec<Entry>>, Error>;

/// What a job that reads the log has read, and what it did not get to.
pub(crate) struct Fetched {
    pub(crate) done: Vec<(Wanted, Read)>,
    pub(crate) undone: VecDeque<Wanted>,
}
