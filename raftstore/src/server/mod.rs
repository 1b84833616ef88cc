//! The handles that users hold, and the start and stop of the node behind them.
//!
//! [`RaftServer::start`] has `lifetime` build the shared [`Node`] and start the workers with their
//! apply pools. The same thread then runs the tick loop in `ticker`, which also drives the gauges in
//! `monitor`. A partition's `handle` checks a call, charges it to a budget, and queues it for a worker;
//! the answer comes back through a [`Pending`]. `privacy` sets the data folder's permissions, and
//! [`StoppedNode`] reads the folder of a node that is not running.
//!
//! `partitions` has the calls that involve other nodes. Behind them, `hosting` opens replicas with the user's
//! factory, `founding` creates partitions, `verifying` compares replicas, and `errands` answers what other
//! nodes ask for those.
//!
//! This folder may use every other but `testkit` and `typed`, and decides nothing about Raft. A server's disk work
//! runs on the node's own threads, so only the methods of `StoppedNode` block their caller on the disk.

mod errands;
mod founding;
mod handle;
mod hosting;
mod lifetime;
mod monitor;
mod partitions;
mod privacy;
mod stopped;
mod ticker;
mod verifying;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use consensus::{NodeId, PartitionId};

use self::handle::{Handle, Target};
use self::lifetime::Running;
pub use self::stopped::{EntryContent, LogEntry, StoppedNode, StoredReplica};
use crate::api::{
    Error, Events, IntoMachine, Lag, Partition, PartitionConfig, Pending, Promise, Room,
    ServerStatus, StartError,
};
use crate::apply::{MakeMachine, Opener};
use crate::node::batch::Batch;
use crate::node::input::{Control, ShutdownMode};
use crate::node::{Config, Node};
use crate::transport::check_address;
use crate::worker;

/// One node, which hosts any number of partitions. Clones are cheap, and share the node.
///
/// The node runs on threads of its own, so a busy or blocked executor delays no heartbeat. It runs
/// until [`shutdown`](Self::shutdown), or until all clones of the server and all its partition handles
/// are dropped. Dropping them stops the node in the background, without handing over its leaderships or
/// flushing its state machines.
#[derive(Clone)]
pub struct RaftServer {
    pub(crate) running: Arc<Running>,
}

impl RaftServer {
    /// Binds the address, opens the data folder, and recovers the log. No partition runs until it is
    /// given its state machine, by [`host`](Self::host) or [`create_partition`](Self::create_partition).
    pub async fn start(config: Config) -> Result<Self, StartError> {
        let server = Self { running: Arc::new(Running::start(config).await?) };
        // It is not too late to restrict the folder here. No partition has started, so a new folder
        // holds nothing yet that other users should not read, and the log has restricted its own
        // folder.
        let folder = server.node().config.folder.clone();
        let closing = server.node().runtime.spawn_blocking(move || privacy::restrict(&folder));
        closing.await.map_err(|error| StartError::System(error.into()))?;
        Ok(server)
    }

    /// Replaces this node's secrets, authorities, certificate and cluster keys by those of `config`,
    /// whose other settings are not read. If the credentials cannot work, the error says why, and
    /// nothing changes.
    ///
    /// A link stays up if its peer would still be accepted. Any other link ends at once, and is made
    /// again if the peer has newer credentials.
    pub fn reload_credentials(&self, config: &Config) -> Result<(), StartError> {
        let Node { config: running, transport, .. } = &**self.node();
        running.check_exposure(&config.trust)?;
        transport.set_trust(&config.trust).map_err(|error| StartError::Config(error.to_string()))
    }

    /// This node's id.
    pub fn node_id(&self) -> NodeId {
        self.node().id()
    }

    /// The UDP address that this node listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.node().transport.local_addr()
    }

    /// Enters a node in this node's *address book*, or changes its address there. Two nodes connect
    /// once each has the other in its book. The address is `host:port`, and a host name is resolved
    /// again at each reconnect.
    ///
    /// The book may include this node. Without [`seeds`](Config::seeds) it is not stored, so fill it after
    /// each start. With them the change is stored and shared, but a running node has the last word on its
    /// own address.
    pub fn add_node(&self, node: impl Into<NodeId>, address: impl ToString) -> Result<(), Error> {
        self.node().check_running()?;
        let address = address.to_string();
        check_address(&address)?;
        let node = node.into();
        if self.node().identity.has_lost(node) {
            return Err(Error::LostNode(node));
        }
        self.node().transport.add_node(node, address);
        self.node().share_address_book();
        Ok(())
    }

    /// The nodes that were given up by [`StoppedNode::recover`].
    pub fn lost_nodes(&self) -> Vec<NodeId> {
        self.node().identity.losses().nodes
    }

    /// Takes a node out of the address book, and ends the link to it. This changes no partition's
    /// members. With [`seeds`](Config::seeds), all nodes drop it. Stop it first, or it joins again.
    pub fn remove_node(&self, node: impl Into<NodeId>) {
        self.node().transport.remove_node(node.into());
        self.node().share_address_book();
    }

    /// Lets a node that has lost its disk link again under its old id.
    ///
    /// That node has forgotten its votes and its log. So first remove it from every partition, and
    /// afterwards bring it back through [`PartitionConfig::join`]. The call fails with
    /// [`Error::StillAMember`] while a replica stored here lists the node.
    pub fn replace_node(&self, node: impl Into<NodeId>) -> Pending<()> {
        let peer = node.into();
        self.call(|node, promise| {
            let owned = Arc::clone(node);
            node.runtime.spawn_blocking(move || promise.settle(owned.forget_disk(peer)));
        })
    }

    /// Starts this node's replica of a partition. If the data folder holds one, it is reopened, and
    /// otherwise `config` says how to create it. The call resolves to a handle once the state machine
    /// has its stored state, and does not wait for a leader.
    ///
    /// To start thousands of replicas, make all the calls and then await them.
    pub fn create_partition(
        &self,
        config: PartitionConfig,
        machine: impl IntoMachine,
    ) -> Pending<Arc<dyn Partition>> {
        self.call(|node, promise| {
            let running = Arc::clone(&self.running);
            let machine: MakeMachine = Box::new(move || Ok(machine.into_machine()));
            Opener::start(node, self.running.pool(config.id), config, machine, move |opened| {
                promise
                    .settle(opened.map(|replica| Handle::shared(running, Target::Local(replica))));
            });
        })
    }

    /// Returns a handle to this node's replica of a partition, if that replica is running.
    pub fn partition(&self, id: impl Into<PartitionId>) -> Option<Arc<dyn Partition>> {
        let replica = self.node().replica(id.into()).filter(|replica| replica.is_running())?;
        Some(Handle::shared(Arc::clone(&self.running), Target::Local(replica)))
    }

    /// Returns a handle to a partition that needs no replica on this node. The handle asks `nodes` who
    /// leads, and follows the leader from then on. If this node does have a replica, the handle asks
    /// that instead.
    pub fn remote(
        &self,
        id: impl Into<PartitionId>,
        nodes: impl IntoIterator<Item = impl Into<NodeId>>,
    ) -> Arc<dyn Partition> {
        let target =
            Target::remote(self.node(), id.into(), nodes.into_iter().map(Into::into).collect());
        Handle::shared(Arc::clone(&self.running), target)
    }

    /// Submits many commands, for any partitions, in one call. The call resolves once every command has
    /// a result, and gives the results in the order of the commands. Each command costs much less than
    /// it does with [`submit`](Partition::submit).
    ///
    /// A batch is not atomic. Each command succeeds or fails as if it had been submitted by itself, and
    /// those for one partition apply in the order given. For a partition with no replica here, the
    /// server asks the nodes in its address book who leads.
    ///
    /// A batch holds up to [`MAX_BATCH_COMMANDS`](crate::MAX_BATCH_COMMANDS) commands, with up to
    /// [`MAX_BYTES`](crate::MAX_BYTES) bytes in all. If the call itself fails, no command was applied.
    pub fn submit_batch(
        &self,
        commands: impl IntoIterator<Item = (impl Into<PartitionId>, Bytes)>,
    ) -> Pending<Vec<Result<Bytes, Error>>> {
        let commands = commands.into_iter().map(|(id, command)| (id.into(), command));
        Pending::begin(|promise| {
            self.node().check_running()?;
            Batch::submit(self.node(), commands, promise)
        })
    }

    /// Deletes this node's replica of a partition, running or not, with its log and snapshots. A
    /// running state machine is [destroyed](crate::StateMachine::destroy). Repeating the call does no harm.
    ///
    /// No other node is told. To drop a whole partition, make the call on every node that has a
    /// replica. To take one node out, use [`change_member`](Partition::change_member) instead. A
    /// tombstone stays behind, so the partition cannot be founded on this node again.
    pub fn delete_partition(&self, id: impl Into<PartitionId>) -> Pending<()> {
        let id = id.into();
        self.call(|node, promise| node.mailbox(id).tell(Control::Delete(id, promise)))
    }

    /// The partitions that have a replica in the data folder or running, in order of id.
    pub fn stored_partitions(&self) -> Vec<PartitionId> {
        self.node().stored_partitions()
    }

    /// The partitions whose replicas here have stopped, or did not open, with [`Error::Contradicted`].
    /// Each may hold the only copy of acknowledged writes.
    pub fn contradicted_partitions(&self) -> Vec<PartitionId> {
        self.node().contradicted.lock().iter().copied().collect()
    }

    /// Tells the node how much disk space is left, so that it refuses commands while a state machine
    /// still has room to write. Without this call, it refuses them only when the log finds the disk
    /// full.
    pub fn set_room(&self, room: Room) {
        self.node().snapshots.room.set(room);
    }

    /// Returns the node's state. The cost does not grow with the number of partitions.
    pub fn status(&self) -> ServerStatus {
        self.node().status()
    }

    /// Lists the voters that are behind their partition's commit index at this moment. The list has
    /// this node's replicas that have not applied that index. For the partitions that this node leads,
    /// it also has the linked followers that have not stored the index, or are not following.
    ///
    /// Under load most voters are a little behind at any moment. A voter is falling behind if a later
    /// call finds that it has still not reached this call's `committed_index`. The call visits only
    /// partitions that have work, so idle ones cost nothing.
    pub fn lags(&self) -> Pending<Vec<Lag>> {
        self.call(worker::gather_lags)
    }

    /// Subscribes to what happens on this node from now on.
    pub fn events(&self) -> Events {
        self.node().peers.events.subscribe()
    }

    /// Hands this node's leaderships over, stops its replicas, closes the log, and frees the port and
    /// the folder. Later calls on the server and its handles fail with [`Error::ShutDown`].
    ///
    /// The call waits at most two election timeouts for new leaders, five for state machines, and 30 s
    /// for the disk. An error means that the disk has failed or hangs, or that one of the server's
    /// threads has panicked. What was acknowledged is still safe.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.running.stop(ShutdownMode::Graceful).await
    }

    /// Starts a call with `start`, unless the node has stopped.
    fn call<T>(&self, start: impl FnOnce(&Arc<Node>, Promise<T>)) -> Pending<T> {
        Pending::begin(|promise| self.node().check_running().map(|()| start(self.node(), promise)))
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        self.running.node()
    }
}

impl fmt::Debug for RaftServer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RaftServer").field("node", &self.node_id()).finish_non_exhaustive()
    }
}
