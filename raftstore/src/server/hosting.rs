//! Opens replicas with the user's factory: those that are stored, and those that other nodes ask for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use consensus::{Header, NodeId, PartitionId};
use parking_lot::RwLock;

use super::lifetime::Pools;
use crate::api::{BoxError, Error, Event, PartitionConfig, Pending, Start, StateMachine};
use crate::apply::Opener;
use crate::node::Node;

/// How many stored replicas are opened at once: enough to keep the apply pools busy, and a bound on memory.
const BULK: usize = 4096;

type Configure = dyn Fn(PartitionConfig) -> Option<PartitionConfig> + Send + Sync;
type Make = dyn Fn(PartitionId) -> Result<Box<dyn StateMachine>, BoxError> + Send + Sync;

/// The two functions of [`RaftServer::host_with`](crate::RaftServer::host_with).
pub(super) struct Factory {
    pub(super) configure: Box<Configure>,
    pub(super) make: Box<Make>,
}

/// A node's means of opening replicas by itself.
pub(super) struct Hosting {
    pub(super) node: Arc<Node>,
    pools: Pools,
    factory: RwLock<Option<Arc<Factory>>>,
}

impl Hosting {
    pub(super) fn new(node: Arc<Node>, pools: Pools) -> Self {
        Self { node, pools, factory: RwLock::new(None) }
    }

    pub(super) fn set_factory(&self, factory: Factory) -> Result<(), Error> {
        let mut place = self.factory.write();
        if place.is_some() {
            return Err(Error::AlreadyHosting);
        }
        *place = Some(Arc::new(factory));
        self.node.errands.is_hosting.store(true, Relaxed);
        Ok(())
    }

    /// Drops the factory, which may hold a handle of the server, when the node has stopped.
    pub(super) fn drop_factory(&self) {
        let factory = self.factory.write().take();
        drop(factory);
    }

    /// Starts to open a replica. Returns `None` if there is no factory, or if that declines.
    pub(super) fn open(&self, id: PartitionId, start: Start) -> Option<Pending<()>> {
        self.open_with(PartitionConfig { start, ..PartitionConfig::join(id) })
    }

    pub(super) fn open_with(&self, config: PartitionConfig) -> Option<Pending<()>> {
        let (id, factory) = (config.id, self.factory.read().clone()?);
        let config = (factory.configure)(config)?;
        let (promise, pending) = Pending::new();
        let pool = &self.pools[self.node.peers.mailboxes.position_of(id)];
        let machine = Box::new(move || (factory.make)(id));
        Opener::start(&self.node, pool, PartitionConfig { id, ..config }, machine, |opened| {
            promise.settle(opened.map(drop))
        });
        Some(pending)
    }

    /// Opens the stored replicas that are not open. Each failure is reported, and the first is returned.
    pub(super) async fn reopen_stored(&self) -> Result<(), Error> {
        let mut result = Ok(());
        for bulk in self.node.stored_partitions().chunks(BULK) {
            let closed = bulk.iter().filter(|&&id| self.node.replica(id).is_none());
            let openings: Vec<_> =
                closed.filter_map(|&id| Some((id, self.open(id, Start::Blank)?))).collect();
            for (partition, opening) in openings {
                match opening.await {
                    Ok(()) | Err(Error::AlreadyOpen(_)) => {}
                    Err(error) => {
                        tracing::error!(%partition, "a stored replica does not open: {}", error.to_string().escape_debug());
                        self.node.publish(Event::Fatal {
                            partition: Some(partition),
                            error: error.clone(),
                        });
                        result = result.and(Err(error));
                    }
                }
            }
        }
        result
    }

    /// Opens a new replica under the id that `header` is addressed to, as the replica on `peer` asks.
    pub(super) async fn accept(&self, peer: NodeId, header: Header) -> Result<(), Error> {
        let (node, id) = (&self.node, header.group);
        if node.holds(id) {
            return Err(Error::AlreadyOpen(id));
        }
        // The promises that were made under a dropped replica's id are forgotten, so it stays dropped.
        if header.to <= node.tombstone(id).map_err(Error::failed)? {
            return Err(Error::Removed);
        }
        // So are those of a disk that this node has lost, and a leader that never met that disk cannot tell.
        let in_book = |witness: &NodeId| node.transport.nodes().iter().any(|it| it.0 == *witness);
        if let Some(witness) = node.peers.knowing_another_disk().into_iter().find(in_book) {
            return Err(Error::failed(format_args!(
                "node {witness} knew node {} with another disk: call `replace_node` there",
                node.id()
            )));
        }
        self.open(id, Start::Invited(peer, header)).ok_or(Error::NotHosting(node.id()))?.await
    }
}
