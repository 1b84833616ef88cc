//! Raftstore as a benchmarked system, through its public API and with its default settings.

use std::io::Read;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use bench_harness::{NodeStatus, Refusal, Setup, System, placement};
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use raftstore::{
    BoxError, Bytes, Command, Config, Error, NodeId, Partition, PartitionConfig, Pending,
    RaftServer, Session, Snapshot, StateMachine, Term,
};
use tokio::sync::OnceCell;

/// How many calls are in flight at once, when a call is made on every partition.
const CALLS_AT_ONCE: usize = 2048;

/// How many replicas know a leader, and how many times one has learnt of a leader. Both counts come
/// from `on_leader_change`, so a status in which every replica has a leader has also counted each
/// replica's first leader.
static WITH_LEADER: AtomicU64 = AtomicU64::new(0);
static LEADER_CHANGES: AtomicU64 = AtomicU64::new(0);

struct Counter {
    count: u64,
    snapshot_bytes: usize,
    has_leader: bool,
}

impl StateMachine for Counter {
    fn apply(&mut self, _: &Command) -> Result<Bytes, BoxError> {
        self.count += 1;
        Ok(Bytes::new())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        let mut bytes = self.count.to_le_bytes().to_vec();
        bytes.resize(self.snapshot_bytes, 0);
        Ok(bytes.into())
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        let mut bytes = [0; 8];
        snapshot.read_exact(&mut bytes)?;
        self.count = u64::from_le_bytes(bytes);
        Ok(())
    }

    fn query(&self, _: &[u8]) -> Result<Bytes, BoxError> {
        Ok(Bytes::copy_from_slice(&self.count.to_le_bytes()))
    }

    fn on_leader_change(&mut self, leader: Option<NodeId>, _: Term) {
        LEADER_CHANGES.fetch_add(leader.is_some().into(), SeqCst);
        match (std::mem::replace(&mut self.has_leader, leader.is_some()), self.has_leader) {
            (false, true) => _ = WITH_LEADER.fetch_add(1, SeqCst),
            (true, false) => _ = WITH_LEADER.fetch_sub(1, SeqCst),
            _ => {}
        }
    }
}

pub(crate) struct Node {
    setup: Setup,
    server: RaftServer,
    replicas: u64,
    /// By partition id; `None` where this node has no replica.
    partitions: Vec<Option<Arc<dyn Partition>>>,
    /// With `--sessions`, each partition's session, which its first proposal opens. Otherwise empty.
    sessions: Vec<OnceCell<Session>>,
}

impl Node {
    /// Makes the call that `call` gives for each partition, if any, and returns the results by id.
    async fn on_each<T>(&self, call: impl Fn(u64) -> Option<Pending<T>>) -> Result<Vec<Option<T>>> {
        let mut results = Vec::with_capacity(self.setup.partitions as usize);
        for first in (0..self.setup.partitions).step_by(CALLS_AT_ONCE) {
            let calls: Vec<_> =
                (first..self.setup.partitions).take(CALLS_AT_ONCE).map(&call).collect();
            for call in calls {
                results.push(OptionFuture::from(call).await.transpose()?);
            }
        }
        Ok(results)
    }

    fn replica(&self, id: u64) -> Option<&dyn Partition> {
        self.partitions[id as usize].as_deref()
    }
}

fn outcome(result: Result<Bytes, Error>) -> Result<(), Refusal> {
    match result {
        Ok(_) => Ok(()),
        Err(error) if error.is_outcome_unknown() => Err(Refusal::Unknown),
        Err(_) => Err(Refusal::NotApplied),
    }
}

impl System for Node {
    async fn start(setup: &Setup) -> Result<(Self, SocketAddr)> {
        let server =
            RaftServer::start(Config::new(setup.node as u64, setup.listen, &setup.folder)).await?;
        let address = server.local_addr();
        let sessions =
            (0..setup.partitions).filter(|_| setup.sessions).map(|_| OnceCell::new()).collect();
        Ok((
            Self { setup: setup.clone(), server, replicas: 0, partitions: Vec::new(), sessions },
            address,
        ))
    }

    async fn open(&mut self, addresses: &[SocketAddr]) -> Result<()> {
        for (node, address) in (0..).zip(addresses) {
            self.server.add_node(node, address)?;
        }
        let counter =
            || Counter { count: 0, snapshot_bytes: self.setup.snapshot_bytes, has_leader: false };
        let create = |id| {
            let nodes = placement(id, self.setup.nodes);
            let config = PartitionConfig::bootstrap(id, nodes.map(|node| node as u64));
            let config = config.first_leader(nodes[0] as u64);
            nodes
                .contains(&self.setup.node)
                .then(|| self.server.create_partition(config, counter()))
        };
        self.partitions = self.on_each(create).await?;
        self.replicas = self.partitions.iter().flatten().count() as u64;
        Ok(())
    }

    fn led(&self) -> Vec<u64> {
        self.partitions
            .iter()
            .flatten()
            .filter(|partition| partition.is_leader())
            .map(|partition| partition.id().0)
            .collect()
    }

    fn status(&self) -> NodeStatus {
        NodeStatus {
            leading: self.server.status().leading as u64,
            leaderless: self.replicas - WITH_LEADER.load(SeqCst),
            leader_changes: LEADER_CHANGES.load(SeqCst),
        }
    }

    fn propose(&self, partition: u64, command: Bytes) -> impl Future<Output = Result<(), Refusal>> {
        let replica = self.replica(partition).expect("the partition was led here");
        let pending = match self.sessions.get(partition as usize) {
            None => replica.submit(command),
            Some(cell) if let Some(session) = cell.get() => session.submit(command),
            Some(cell) => {
                let opening = cell.get_or_try_init(|| replica.session());
                let first = async move { opening.await?.submit(command).await };
                return Box::pin(first).map(outcome).left_future();
            }
        };
        pending.map(outcome).right_future()
    }

    fn propose_batch(
        &self,
        commands: Vec<(u64, Bytes)>,
    ) -> impl Future<Output = Vec<Result<(), Refusal>>> {
        let count = commands.len();
        self.server.submit_batch(commands).map(move |results| match results {
            Ok(results) => results.into_iter().map(outcome).collect(),
            Err(error) => vec![outcome(Err(error)); count],
        })
    }

    async fn counts(&self) -> Result<Vec<u64>> {
        let replies = self.on_each(|id| Some(self.replica(id)?.query_local(Bytes::new()))).await?;
        let count = |reply: Bytes| Ok(u64::from_le_bytes(reply[..].try_into()?));
        replies.into_iter().map(|reply| reply.map_or(Ok(0), count)).collect()
    }

    async fn catch_up(&self) -> Result<()> {
        self.on_each(|id| Some(self.replica(id)?.read_barrier())).await.map(drop)
    }
}
