//! A thousand durable counters, each replicated on three nodes.
//!
//! The three nodes share one process so that the example runs anywhere. In a service each has its own.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use raftstore::{BoxError, Bytes, Command, Config, Error, Partition, PartitionConfig, RaftServer};
use raftstore::{RequestOptions, Snapshot, StateMachine};
use tokio::task::JoinSet;
use tokio::time::{Duration, sleep};

const NODES: [u64; 3] = [1, 2, 3];
const COUNTERS: u64 = 1000;
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Counter(u64);

impl StateMachine for Counter {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        // Refuse a malformed command in the reply, because an `Err` would stop the replica.
        let Ok(amount) = command.data().try_into() else {
            return Ok("expected eight bytes".into());
        };
        self.0 = self.0.wrapping_add(u64::from_le_bytes(amount));
        Ok(self.0.to_string().into())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(self.0.to_le_bytes().to_vec().into())
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        let mut bytes = [0; 8];
        snapshot.read_exact(&mut bytes)?;
        self.0 = u64::from_le_bytes(bytes);
        Ok(())
    }
}

/// Adds to a counter, with retries. The request id keeps a retry from adding the amount twice.
async fn add(counter: Arc<dyn Partition>, amount: u64) -> Result<Bytes, Error> {
    let once = RequestOptions::new().request_id(fastrand::u128(..));
    let send = || counter.submit_with(amount.to_le_bytes().to_vec().into(), once);
    for _ in 0..10 {
        match send().await {
            Err(error) if error.is_outcome_unknown() || error.is_transient() => sleep(PAUSE).await,
            answer => return answer,
        }
    }
    send().await
}

/// Starts the cluster, adds `amount` to every counter, stops it, and returns the totals.
async fn add_to_all(folder: &Path, amount: u64) -> Result<Vec<Bytes>, BoxError> {
    let mut servers = Vec::new();
    for node in NODES {
        let config = Config::new(node, ([127, 0, 0, 1], 0), folder.join(node.to_string()));
        servers.push(RaftServer::start(config).await?);
    }
    for server in &servers {
        for peer in &servers {
            server.add_node(peer.node_id(), peer.local_addr())?;
        }
        for id in 0..COUNTERS {
            // This founds the partition the first time, and reopens it afterwards.
            let config = PartitionConfig::bootstrap(id, NODES);
            server.create_partition(config, Counter::default()).await?;
        }
    }

    // Any node will do: a command waits for a leader, and is forwarded to it.
    let mut additions = JoinSet::new();
    for id in 0..COUNTERS {
        additions.spawn(add(servers[0].partition(id).ok_or("the counter has stopped")?, amount));
    }
    let totals = additions.join_all().await.into_iter().collect::<Result<_, _>>()?;

    for server in servers {
        server.shutdown().await?;
    }
    Ok(totals)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    add_to_all(folder.path(), 40).await?;
    let totals = add_to_all(folder.path(), 2).await?;
    assert!(totals.iter().all(|total| total == "42"));
    println!("{} counters stand at 42 after a restart", totals.len());
    Ok(())
}
