//! What a worker is given. Its channel has no bound of its own, because each kind of input has one:
//! requests have their budget, frames their permit, and the rest answer something that has begun.

use std::collections::BTreeSet;
use std::sync::Arc;

use consensus::host::News;
use consensus::{Header, Instant, LinkId, ShardMessage, SnapshotMeta, WriteId};
use crossbeam_channel::Sender;
use tokio::sync::OwnedSemaphorePermit;

use super::fetching::Fetched;
use crate::api::partition::Promise;
use crate::apply::Ready;
use crate::format::call::Call;
use crate::format::frame::Messages;
use crate::node::batch::Batch;
use crate::node::lifetime::Manner;
use crate::node::replica::Replica;
use crate::node::request::{Answer, Request};
use crate::snapshot::Content;
use crate::transport::{Link, Permit};
use crate::{Error, Index, Lag, NodeId, PartitionId, PartitionStatus};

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
    Order(Arc<Replica>, Order),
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
    News(News<Content>),
    /// The snapshot that was waiting for a turn to be written has one.
    Turn(OwnedSemaphorePermit),
    /// Its state machine or its storage has failed.
    Failed(Error),
}

/// What a replica's handle asks of its worker.
pub(crate) enum Order {
    Truncate(Index, Promise<Index>),
    Status(Promise<PartitionStatus>),
    Stop(Promise<()>),
    Delete(Promise<()>),
}

/// What concerns the worker as a whole, or a partition that it may not have.
pub(crate) enum Control {
    Open(Box<Ready>),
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
    Checkpoint(wal::Preparing),
    /// Hand all leaderships over, and then drop this.
    HandOver(Sender<()>),
    ShutDown(Manner),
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
