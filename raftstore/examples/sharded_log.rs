//! A sharded, durable log: named topics of records, each topic a partition of its own.
//!
//! The program creates topics at run time, appends exactly once while a leader is killed, tails a topic
//! from a follower, moves a replica to a new node, restarts everything, and checks every record. Its nodes
//! share one process so that it runs anywhere. In a service each has its own.

use std::collections::BTreeMap;
use std::path::Path;

use raftstore::{BoxError, Command, Config, Consistency, Index, RaftServer, StateMachine};
use raftstore::{PartitionId, Typed, TypedMachine};
use serde::{Deserialize, Serialize};

/// The partition that holds the [`Catalog`]. Every other one holds a [`Topic`].
const CATALOG: PartitionId = PartitionId(0);
const FIRST_NODES: [u64; 3] = [1, 2, 3];
const TOPICS: [&str; 3] = ["orders", "payments", "refunds"];
const RECORDS: usize = 2000;

/// Gives each topic's name a partition.
#[derive(Default, Serialize, Deserialize)]
struct Catalog(BTreeMap<String, PartitionId>);

impl TypedMachine for Catalog {
    type Command = String;
    type Reply = PartitionId;

    fn apply(&mut self, name: String, _: &Command) -> PartitionId {
        let next = PartitionId(self.0.len() as u64 + 1);
        *self.0.entry(name).or_insert(next)
    }
}

/// The records of one topic. An append is answered with the record's offset.
#[derive(Default, Serialize, Deserialize)]
struct Topic(Vec<String>);

impl TypedMachine for Topic {
    type Command = String;
    type Reply = usize;

    fn apply(&mut self, record: String, _: &Command) -> usize {
        self.0.push(record);
        self.0.len() - 1
    }
}

/// Starts a node, which joins the cluster of `seed` and reopens the replicas that it has stored.
async fn start(
    folder: &Path,
    node: u64,
    seed: Option<&RaftServer>,
) -> Result<RaftServer, BoxError> {
    let config = Config::new(node, ([127, 0, 0, 1], 0), folder.join(node.to_string()));
    let server = RaftServer::start(config.seeds(seed.map(RaftServer::local_addr))).await?;
    let machine = |id| -> Box<dyn StateMachine> {
        if id == CATALOG { Box::new(Catalog::default()) } else { Box::new(Topic::default()) }
    };
    server.host(move |id| Ok(machine(id))).await?;
    Ok(server)
}

async fn start_all(folder: &Path, nodes: &[u64]) -> Result<BTreeMap<u64, RaftServer>, BoxError> {
    let mut servers = BTreeMap::new();
    for &node in nodes {
        let server = start(folder, node, servers.values().next()).await?;
        servers.insert(node, server);
    }
    Ok(servers)
}

/// Finds a topic by name from any node, and creates it if it is new. Each step is safe to repeat.
async fn open_topic(server: &RaftServer, name: &str) -> Result<Typed<Topic>, BoxError> {
    server.found(CATALOG, FIRST_NODES).await?;
    let id = server.typed::<Catalog>(CATALOG).submit(&name.to_owned()).await?;
    server.found(id, FIRST_NODES).await?;
    Ok(server.typed(id))
}

/// Follows a topic on this node's replica, with no polling, until it has `count` records.
async fn tail(topic: Typed<Topic>, count: usize) -> Result<Vec<String>, BoxError> {
    let (mut records, mut reached) = (Vec::new(), Index(0));
    while records.len() < count {
        reached = topic.partition().wait_applied(reached + 1).await?;
        let seen = records.len();
        records.extend(topic.read(Consistency::Stale, move |it| it.0[seen..].to_vec()).await?);
    }
    Ok(records)
}

/// Appends records in one session, which keeps their order and applies each once. `half_way` runs while
/// the first half are still on their way.
async fn append(
    topic: &Typed<Topic>,
    records: &[String],
    half_way: impl FnOnce(),
) -> Result<(), BoxError> {
    let session = topic.session().await?;
    let (first, second) = records.split_at(records.len() / 2);
    let mut appends: Vec<_> = first.iter().map(|record| session.submit(record)).collect();
    half_way();
    appends.extend(second.iter().map(|record| session.submit(record)));
    for (offset, append) in appends.into_iter().enumerate() {
        assert_eq!(append.await?, offset);
    }
    Ok(session.close().await?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let root = tempfile::tempdir()?;
    let folder = root.path();
    let random_records = || (0..RECORDS).map(|_| fastrand::u64(..).to_string()).collect::<Vec<_>>();
    let written = BTreeMap::from(TOPICS.map(|name| (name, random_records())));

    // Node 4 has no replicas yet. It creates the topics, and writes to them, all the same.
    let mut servers = start_all(folder, &[1, 2, 3, 4]).await?;
    let writer = servers[&4].clone();
    for name in ["payments", "refunds"] {
        append(&open_topic(&writer, name).await?, &written[name], || {}).await?;
    }
    let orders = open_topic(&writer, "orders").await?;
    let id = orders.partition().id();

    // Tail the orders on a follower, and append them while their leader dies. Dropping a server stops it
    // as a crash would, with no word to the others.
    servers[&1].locate(id).try_to_leader().await?;
    let tailing = tokio::spawn(tail(servers[&2].typed(id), RECORDS));
    append(&orders, &written["orders"], || drop(servers.remove(&1))).await?;
    assert_eq!(tailing.await??, written["orders"]);
    println!("a follower has seen {RECORDS} orders, each once, though their leader was killed");

    // A new node joins through any other, and takes over the dead node's replica.
    servers.insert(5, start(folder, 5, Some(&writer)).await?);
    writer.move_replica(id, 1, 5).await?;
    println!("the replica of node 1 has moved to node 5");

    // Restart everything. The nodes get new ports, and find each other again.
    for server in servers.into_values() {
        server.shutdown().await?;
    }
    let servers = start_all(folder, &[1, 2, 3, 4, 5]).await?;
    for (name, records) in &written {
        let holders = if *name == "orders" { [2, 3, 5] } else { FIRST_NODES };
        for node in holders {
            let topic = open_topic(&servers[&node], name).await?;
            let stored = topic.read(Consistency::Linearizable, |it| it.0.clone()).await?;
            assert_eq!(stored, *records, "{name} on node {node}");
        }
    }
    println!("after a restart, every replica of {} topics has all its records", written.len());
    for server in servers.into_values() {
        server.shutdown().await?;
    }
    Ok(())
}
