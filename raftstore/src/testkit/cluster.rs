//! A test cluster of real nodes in one process, with loopback QUIC, temporary folders and short
//! timeouts.
//!
//! Two nodes may link only while both are running and neither is cut off. So no node dials the port of
//! a stopped node, which another test may be using by then.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use consensus::{NodeId, PartitionId};
use tempfile::TempDir;

use super::wait_for;
use crate::api::{
    BoxError, Error, IntoMachine, Partition, PartitionConfig, Pending, RequestOptions, Start,
    StateMachine,
};
use crate::node::Config;
use crate::node::input::ShutdownMode;
use crate::server::RaftServer;

const HEARTBEAT: Duration = Duration::from_millis(50);
const ELECTION_TIMEOUT: Duration = Duration::from_millis(400);

/// Adjusts a node's configuration each time that it starts.
type Configure = dyn Fn(NodeId, Config) -> Config + Send + Sync;
/// Makes the state machine for a place.
type Make = dyn Fn(&Place) -> Result<Box<dyn StateMachine>, BoxError> + Send + Sync;

/// Tells the function that makes a [`Cluster`]'s state machines which replica a machine is for.
#[derive(Debug)]
#[non_exhaustive]
pub struct Place {
    /// The replica's node.
    pub node: NodeId,
    /// The replica's partition.
    pub partition: PartitionId,
    /// A folder for this machine alone. It already exists, and is the same after a restart.
    pub folder: PathBuf,
}

impl Place {
    fn new(node: NodeId, partition: PartitionId, node_folder: &Path) -> Self {
        let folder = node_folder.join(format!("machines/{partition}"));
        std::fs::create_dir_all(&folder).expect("a folder for the state machine");
        Self { node, partition, folder }
    }
}

/// One node of the cluster, which has a server while it is running.
#[derive(Debug, Default)]
struct Slot {
    server: Option<RaftServer>,
    is_cut_off: bool,
    /// The configuration that each replica was created with. A restart needs it for a replica that a
    /// crash caught before it was stored.
    replicas: BTreeMap<PartitionId, PartitionConfig>,
}

/// A cluster of real nodes in one process, for tests. The nodes are numbered from 1, and have a
/// heartbeat of 50 ms and an election timeout of 400 ms. Dropping the cluster stops them and deletes
/// their data.
///
/// The methods panic when they cannot do as asked, and when they have waited for a minute. They need a
/// tokio runtime with timers.
pub struct Cluster {
    slots: BTreeMap<NodeId, Slot>,
    name: String,
    configure: Box<Configure>,
    make: Arc<Make>,
    is_hosting: bool,
    folder: TempDir,
}

impl Cluster {
    /// Starts a cluster with this many nodes, and no partitions. The cluster calls `machine` for a
    /// state machine whenever it opens a replica.
    pub async fn start<M: IntoMachine>(
        nodes: u64,
        machine: impl Fn(&Place) -> Result<M, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self::start_with(nodes, |_, config| config, machine).await
    }

    /// Works like [`start`](Self::start), and lets `configure` adjust a node's configuration each time
    /// that the node starts.
    pub async fn start_with<M: IntoMachine>(
        nodes: u64,
        configure: impl Fn(NodeId, Config) -> Config + Send + Sync + 'static,
        machine: impl Fn(&Place) -> Result<M, BoxError> + Send + Sync + 'static,
    ) -> Self {
        let mut cluster = Self {
            slots: BTreeMap::new(),
            name: format!("test-{:016x}", fastrand::u64(..)),
            configure: Box::new(configure),
            make: Arc::new(move |place| machine(place).map(M::into_machine)),
            is_hosting: false,
            folder: tempfile::tempdir().expect("a temporary folder"),
        };
        for _ in 0..nodes {
            cluster.add_node().await;
        }
        cluster
    }

    /// Starts one more node, with no partitions, and returns its id.
    pub async fn add_node(&mut self) -> NodeId {
        let node = NodeId(self.slots.len() as u64 + 1);
        self.slots.insert(node, Slot::default());
        self.restart(node).await;
        node
    }

    /// Makes every node [host](RaftServer::host) replicas, from now on and after each restart. You can then
    /// found partitions and move replicas through any node's [`server`](Self::server).
    pub async fn host(&mut self) {
        self.is_hosting = true;
        for (&node, _) in self.slots.iter().filter(|(_, slot)| slot.server.is_some()) {
            self.host_on(node).await;
        }
    }

    async fn host_on(&self, node: NodeId) {
        let (make, folder) = (Arc::clone(&self.make), self.folder(node));
        let hosting = self.server(node).host(move |id| make(&Place::new(node, id, &folder)));
        hosting.await.unwrap_or_else(|error| panic!("node {node} cannot host: {error}"));
    }

    /// Founds a partition on these nodes. It does not wait for a leader.
    pub async fn bootstrap(
        &mut self,
        id: impl Into<PartitionId>,
        members: impl IntoIterator<Item = impl Into<NodeId>>,
    ) {
        let members: Vec<NodeId> = members.into_iter().map(Into::into).collect();
        let config = PartitionConfig::bootstrap(id, members.clone());
        for node in members {
            let created = self.create_partition(node, config.clone()).await;
            created.unwrap_or_else(|error| panic!("node {node} cannot open {config:?}: {error}"));
        }
    }

    /// Calls [`RaftServer::create_partition`] on one node, with a new state machine.
    pub fn create_partition(
        &mut self,
        node: impl Into<NodeId>,
        config: PartitionConfig,
    ) -> Pending<Arc<dyn Partition>> {
        let (node, partition) = (node.into(), config.id);
        self.slot(node).replicas.insert(partition, config.clone());
        let place = Place::new(node, partition, &self.folder(node));
        let machine = (self.make)(&place)
            .unwrap_or_else(|error| panic!("no state machine for {place:?}: {error}"));
        self.server(node).create_partition(config, machine)
    }

    /// Returns the server of a node, which must be running.
    pub fn server(&self, node: impl Into<NodeId>) -> &RaftServer {
        let node = node.into();
        let server = self.slots.get(&node).and_then(|slot| slot.server.as_ref());
        server.unwrap_or_else(|| panic!("node {node} is not running"))
    }

    /// Returns a handle to a node's replica of a partition, which must be running.
    pub fn partition(
        &self,
        node: impl Into<NodeId>,
        id: impl Into<PartitionId>,
    ) -> Arc<dyn Partition> {
        let (node, id) = (node.into(), id.into());
        let replica = self.server(node).partition(id);
        replica.unwrap_or_else(|| panic!("node {node} runs no replica of partition {id}"))
    }

    /// The running replicas of a partition, on the nodes that are not cut off.
    pub fn replicas(&self, id: impl Into<PartitionId>) -> Vec<(NodeId, Arc<dyn Partition>)> {
        let id = id.into();
        let reachable = self.slots.iter().filter(|(_, slot)| !slot.is_cut_off);
        reachable
            .filter_map(|(&node, slot)| Some((node, slot.server.as_ref()?.partition(id)?)))
            .collect()
    }

    /// The folder that holds all of a node's data. To simulate a lost disk, delete it while the node is
    /// down.
    pub fn folder(&self, node: impl Into<NodeId>) -> PathBuf {
        self.folder.path().join(node.into().to_string())
    }

    /// Waits for a leader that a quorum confirms, and returns its node.
    pub async fn leader(&self, id: impl Into<PartitionId>) -> NodeId {
        let id = id.into();
        wait_for(&format!("partition {id} has a leader"), async || {
            let replicas = self.replicas(id).into_iter();
            let (node, replica) = replicas
                .filter(|(_, replica)| replica.is_leader())
                .max_by_key(|(_, replica)| replica.leader_term().1)?;
            (replica.read_barrier().await.is_ok() && replica.is_leader()).then_some(node)
        })
        .await
    }

    /// Applies a command exactly once, and returns its reply. The command has a request id, and is
    /// retried across leader changes.
    pub async fn submit(&self, id: impl Into<PartitionId>, command: impl Into<Bytes>) -> Bytes {
        let (id, command) = (id.into(), command.into());
        let options = RequestOptions::new().request_id(fastrand::u128(..));
        wait_for(&format!("partition {id} applies a command"), async || {
            let leader = self.server(self.leader(id).await).partition(id)?;
            match leader.submit_with(command.clone(), options).await {
                Err(error @ Error::TooLarge(_)) => panic!("{error}"),
                result => result.ok(),
            }
        })
        .await
    }

    /// Ends all of a node's links, and allows no new ones until the node is [healed](Self::heal). The
    /// node stays cut off across a restart.
    pub fn cut_off(&mut self, node: impl Into<NodeId>) {
        self.slot(node.into()).is_cut_off = true;
        self.rewire();
    }

    /// Lets a node that was cut off link again.
    pub fn heal(&mut self, node: impl Into<NodeId>) {
        self.slot(node.into()).is_cut_off = false;
        self.rewire();
    }

    /// Shuts a node down: it hands its leaderships over and flushes its state machines.
    pub async fn stop(&mut self, node: impl Into<NodeId>) {
        let node = node.into();
        self.forget_departed(node);
        let stopped = self.server(node).shutdown().await;
        stopped.unwrap_or_else(|error| panic!("node {node} did not shut down cleanly: {error}"));
        self.slot(node).server = None;
        self.rewire();
    }

    /// Stops a node with no handover, and drops its state machines unflushed. This simulates a killed
    /// process and not a power cut, so whatever was written to files stays.
    pub async fn crash(&mut self, node: impl Into<NodeId>) {
        let node = node.into();
        self.forget_departed(node);
        let server = self.server(node).clone();
        self.slot(node).server = None;
        self.rewire();
        // A crash has no outcome to report.
        let _ = server.running.stop(ShutdownMode::Abrupt).await;
    }

    /// Starts a node that was stopped or has crashed, on a new port, and reopens its replicas.
    pub async fn restart(&mut self, node: impl Into<NodeId>) {
        let node = node.into();
        assert!(self.slot(node).server.is_none(), "node {node} is running");
        let config = Config::new(node, ([127, 0, 0, 1], 0), self.folder(node))
            .cluster_name(&self.name)
            .heartbeat(HEARTBEAT)
            .election_timeout(ELECTION_TIMEOUT);
        let server = RaftServer::start((self.configure)(node, config)).await;
        let server = server.unwrap_or_else(|error| panic!("node {node} does not start: {error}"));
        let slot = self.slot(node);
        for id in server.stored_partitions() {
            slot.replicas.entry(id).or_insert(PartitionConfig::join(id));
        }
        slot.server = Some(server);
        let configs = slot.replicas.clone().into_values();
        self.rewire();

        let openings = configs.map(|config| (config.id, self.create_partition(node, config)));
        for (id, opening) in openings.collect::<Vec<_>>() {
            match opening.await {
                Ok(_) | Err(Error::Removed) => {}
                Err(error) => panic!("node {node} cannot reopen partition {id}: {error}"),
            }
        }
        if self.is_hosting {
            self.host_on(node).await;
        }
    }

    /// Forgets the replicas that joined a partition and have since left it, which a restart would
    /// otherwise create again as blank ones. A founder can stay listed, because its tombstone keeps it
    /// from reopening.
    fn forget_departed(&mut self, node: NodeId) {
        let stored = self.server(node).stored_partitions();
        let replicas = &mut self.slot(node).replicas;
        replicas.retain(|id, config| {
            matches!(config.start, Start::Bootstrap(_)) || stored.contains(id)
        });
    }

    /// Gives each running node the current addresses of the others, and blocks the links to nodes that
    /// are stopped or cut off.
    fn rewire(&self) {
        for slot in self.slots.values() {
            let Some(server) = &slot.server else {
                continue;
            };
            let transport = &server.node().transport;
            for (&peer, other) in &self.slots {
                let is_apart = slot.is_cut_off || other.is_cut_off || other.server.is_none();
                if is_apart {
                    transport.block(peer, true);
                }
                if let Some(running) = &other.server {
                    transport.add_node(peer, running.local_addr().to_string());
                }
                transport.block(peer, is_apart);
            }
            server.node().share_address_book();
        }
    }

    fn slot(&mut self, node: NodeId) -> &mut Slot {
        let slot = self.slots.get_mut(&node);
        slot.unwrap_or_else(|| panic!("the cluster has no node {node}"))
    }
}

impl Drop for Cluster {
    /// Stops the nodes before their folder is deleted. The waiting is done on other threads, because
    /// this one may belong to an executor, where `block_on` would panic.
    fn drop(&mut self) {
        (self.slots.values_mut()).for_each(|slot| slot.is_cut_off = true);
        self.rewire();
        std::thread::scope(|scope| {
            for server in self.slots.values().flat_map(|slot| &slot.server) {
                scope.spawn(|| {
                    let runtime = tokio::runtime::Builder::new_current_thread().build();
                    runtime
                        .map(|runtime| runtime.block_on(server.running.stop(ShutdownMode::Abrupt)))
                });
            }
        });
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(&self.slots).finish()
    }
}
