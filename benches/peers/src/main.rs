//! `peer`: TiKV's `raft` and `raft-engine` as one node of a benchmark, driven for speed.
//!
//! One thread steps every group, and another writes and syncs for all of them. Each proposal is
//! one entry. A node cannot restart, send a snapshot or survive the loss of another.

#![forbid(unsafe_code)]

mod cache;
mod group;
mod intake;
mod link;
mod store;
mod wire;
mod writer;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};

use anyhow::Result;
use bench_harness::{NodeStatus, Refusal, Setup, System};
use bytes::Bytes;

use intake::Intake;
use link::Links;
use store::{Event, Store, Summary};
use writer::Writer;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<()> {
    // A node that lived on without one of its threads would leave the benchmark waiting.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1);
    }));
    bench_harness::serve::<Peer>()
}

struct Peer {
    node: usize,
    listener: TcpListener,
    links: Arc<Links>,
    intake: Arc<Intake>,
    events: mpsc::Sender<Event>,
    /// Until it is opened, and moves to its thread.
    store: Option<Store>,
}

impl Peer {
    fn summary(&self) -> Summary {
        let (reply, summary) = mpsc::channel();
        let sent = self.events.send(Event::Summarize(reply));
        sent.ok().and_then(|()| summary.recv().ok()).expect("the store runs as long as the process")
    }
}

impl System for Peer {
    async fn start(setup: &Setup) -> Result<(Self, SocketAddr)> {
        let listener = TcpListener::bind(setup.listen)?;
        let address = listener.local_addr()?;
        let (events, inbox) = mpsc::channel();
        let links = Arc::new(Links::default());
        let writer = Writer::start(&setup.folder, Arc::clone(&links), events.clone())?;
        let (intake, answers) = Intake::start(events.clone());
        let store = Store::new(setup, inbox, writer, Arc::clone(&links), answers)?;
        let peer = Self { node: setup.node, listener, links, intake, events, store: Some(store) };
        Ok((peer, address))
    }

    async fn open(&mut self, addresses: &[SocketAddr]) -> Result<()> {
        let Some(store) = self.store.take() else {
            anyhow::bail!("the partitions are open already");
        };
        (self.links).connect(self.node, addresses, &self.listener, &self.events)?;
        spawn("store", move || store.run())
    }

    fn led(&self) -> Vec<u64> {
        self.summary().led
    }

    fn status(&self) -> NodeStatus {
        self.summary().status
    }

    fn propose(&self, partition: u64, command: Bytes) -> impl Future<Output = Result<(), Refusal>> {
        let answer = self.intake.push(partition as usize, command);
        async { answer.await.unwrap_or(Err(Refusal::Unknown)) }
    }

    fn propose_batch(
        &self,
        commands: Vec<(u64, Bytes)>,
    ) -> impl Future<Output = Vec<Result<(), Refusal>>> {
        let answers = self.intake.push_batch(commands);
        async { answers.await.expect("the intake runs as long as the process") }
    }

    async fn counts(&self) -> Result<Vec<u64>> {
        Ok(self.summary().counts)
    }
}

/// Starts a thread whose failure ends the process.
fn spawn(name: &'static str, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(move || {
        if let Err(error) = work() {
            eprintln!("the peer's {name} thread has failed: {error:#}");
            std::process::exit(1);
        }
    })?;
    Ok(())
}
