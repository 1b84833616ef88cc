//! The *floor* measures what the machine alone allows: it sends the same commands through three
//! synced journals and QUIC links, with no Raft.
//!
//! Each node turns its proposals into one stream of records (`outbox.rs`, `record.rs`). The stream
//! goes to the node's own journal (`journal.rs`), and over the links (`links.rs`) to both other
//! nodes' journals. Those answer with how much of it they have synced. A proposal resolves once it
//! is synced here and on one other node. There is no checksum and no recovery, and nothing is kept
//! for a partition but its count.

mod journal;
mod links;
mod outbox;
mod record;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use bench_harness::{NodeStatus, REPLICAS, Refusal, Setup, System};
use bytes::Bytes;

use journal::Journal;
use links::Links;
use outbox::Outbox;

/// The most of a node's stream that the slowest journal may have left to sync.
const WINDOW_BYTES: usize = 16 << 20;

/// One node of the floor.
pub struct Floor {
    setup: Setup,
    journal: Journal,
    links: Links,
    outbox: Arc<Outbox>,
}

impl System for Floor {
    async fn start(setup: &Setup) -> Result<(Self, SocketAddr)> {
        let links = Links::listen(setup.listen)?;
        let address = links.address()?;
        let floor = Self {
            setup: setup.clone(),
            journal: Journal::start(&setup.folder, setup.partitions)?,
            links,
            outbox: Arc::default(),
        };
        Ok((floor, address))
    }

    async fn open(&mut self, addresses: &[SocketAddr]) -> Result<()> {
        let (earlier, _) = addresses.split_at(self.setup.node);
        let [own, others @ ..] = self.journal.inputs.clone();
        let followers = self.links.connect(earlier, others).await?;
        let outbox = Arc::clone(&self.outbox);
        // The outbox shares the load generator's thread, so it runs only when the generator has
        // nothing more to propose. Proposals thus gather into batches without a timer.
        tokio::spawn(async move { or_exit(outbox.run(own, followers).await) });
        Ok(())
    }

    fn led(&self) -> Vec<u64> {
        (self.setup.node as u64..self.setup.partitions).step_by(REPLICAS).collect()
    }

    fn status(&self) -> NodeStatus {
        NodeStatus { leading: self.led().len() as u64, ..NodeStatus::default() }
    }

    fn propose(&self, partition: u64, command: Bytes) -> impl Future<Output = Result<(), Refusal>> {
        let answer = self.outbox.push([(partition, command)]);
        async { answer.await.map_err(|_| Refusal::Unknown) }
    }

    fn propose_batch(
        &self,
        commands: Vec<(u64, Bytes)>,
    ) -> impl Future<Output = Vec<Result<(), Refusal>>> {
        let (count, answer) = (commands.len(), self.outbox.push(commands));
        async move { vec![answer.await.map_err(|_| Refusal::Unknown); count] }
    }

    async fn counts(&self) -> Result<Vec<u64>> {
        Ok(self.journal.counts())
    }
}

/// Exits the process on an error. Nothing here recovers from a fault, and a node that lived on
/// would leave the benchmark waiting.
fn or_exit(result: Result<()>) {
    if let Err(error) = result {
        eprintln!("the floor has failed: {error:#}");
        std::process::exit(1);
    }
}
