//! A thousand durable counters, each replicated on three nodes. In a service, each node has its own process.

use std::path::Path;

use raftstore::{BoxError, Command, Config, RaftServer, TypedMachine};

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Counter(u64);

impl TypedMachine for Counter {
    type Command = u64;
    type Reply = u64;

    fn apply(&mut self, amount: u64, _: &Command) -> u64 {
        self.0 = self.0.wrapping_add(amount);
        self.0
    }
}

/// Starts the cluster, adds `amount` to every counter, stops it, and returns the totals.
async fn add_to_all(folder: &Path, amount: u64) -> Result<Vec<u64>, BoxError> {
    let mut servers: Vec<RaftServer> = Vec::new();
    for node in 1..=3 {
        let config = Config::new(node, ([127, 0, 0, 1], 0), folder.join(node.to_string()));
        let seed = servers.first().map(RaftServer::local_addr);
        let server = RaftServer::start(config.seeds(seed)).await?;
        server.host(|_| Ok(Counter::default())).await?;
        servers.push(server);
    }
    let mut totals = Vec::new();
    for id in 0..1000 {
        // This founds the partition the first time, and finds it afterwards.
        servers[0].found(id, [1, 2, 3]).await?;
        // Any node will do. The command is retried across elections, and applies once.
        totals.push(servers[1].typed::<Counter>(id).submit(&amount).await?);
    }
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
    assert!(totals.iter().all(|&total| total == 42));
    println!("{} counters stand at 42 after a restart", totals.len());
    Ok(())
}
