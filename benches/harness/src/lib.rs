//! Runs one node of a benchmark, whichever system is being measured.
//!
//! `bench` starts the processes, and drives each through its standard input and output, with one
//! JSON value to a line (`protocol.rs`). Raftstore, the floor and the peer all implement [`System`]
//! and call [`serve`], so the same code (`load.rs`) loads, times and counts all three.
//!
//! [`KeyLoad`] is separate from that. It is the client load that `bench http` puts on the master
//! and etcd.

mod keys;
mod load;
mod protocol;

use std::io::{BufRead, Write};
use std::net::SocketAddr;

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::join_all;

pub use keys::{KEY_BYTES, KeyClient, KeyLoad, KeyReport, Work};
pub use load::latency_histogram;
pub use protocol::{Load, LoadReport, NodeStatus, Order, REPLICAS, Setup, placement};

/// Why a proposal was not acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It was not applied.
    NotApplied,
    /// It may have been applied.
    Unknown,
}

/// One node of a replicated system that can be measured. Partitions are numbered from 0.
///
/// All methods run on one single-threaded tokio runtime, which is blocked between orders. So the
/// system must do its background work on threads of its own.
#[expect(async_fn_in_trait, reason = "the futures never leave their thread")]
pub trait System: Sized {
    /// Opens the data folder and listens. Returns the address that the other nodes should dial.
    async fn start(setup: &Setup) -> Result<(Self, SocketAddr)>;

    /// Learns every node's address, and creates or reopens every partition. Each is to be held and led as
    /// [`placement`] says. It need not wait for the elections.
    async fn open(&mut self, addresses: &[SocketAddr]) -> Result<()>;

    /// The partitions that this node leads.
    fn led(&self) -> Vec<u64>;

    /// How many of its replicas lead or have no leader, and how often they have changed leader.
    fn status(&self) -> NodeStatus;

    /// Proposes a command at once, and resolves when it is durable on a quorum and applied here.
    fn propose(&self, partition: u64, command: Bytes) -> impl Future<Output = Result<(), Refusal>>;

    /// Proposes several commands at once, and resolves when all have been answered.
    fn propose_batch(
        &self,
        commands: Vec<(u64, Bytes)>,
    ) -> impl Future<Output = Vec<Result<(), Refusal>>>;

    /// How many commands this node has applied to each partition.
    async fn counts(&self) -> Result<Vec<u64>>;

    /// Resolves once every replica here has applied all that was acknowledged before the call.
    async fn catch_up(&self) -> Result<()> {
        anyhow::bail!("this system cannot tell when it has caught up")
    }
}

/// Runs a node: reads its [`Setup`], and then carries out [`Order`]s until its input ends.
pub fn serve<S: System>() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut lines = std::io::stdin().lock().lines();
    let setup: Setup = serde_json::from_str(&lines.next().transpose()?.unwrap_or_default())?;
    let (mut system, address) = runtime.block_on(S::start(&setup))?;
    answer(&address)?;
    let mut written = vec![false; setup.partitions as usize];
    for line in lines {
        match serde_json::from_str(&line?)? {
            Order::Open(addresses) => answer(&runtime.block_on(system.open(&addresses))?),
            Order::NodeStatus => answer(&system.status()),
            Order::Load(load) => {
                answer(&runtime.block_on(load::run(&system, setup.partitions, &load)))
            }
            Order::Counts => answer(&runtime.block_on(system.counts())?),
            Order::WriteNew => answer(&runtime.block_on(write_new(&system, &mut written))),
            Order::CatchUp => answer(&runtime.block_on(system.catch_up())?),
        }?;
    }
    Ok(())
}

async fn write_new(system: &impl System, written: &mut [bool]) -> Vec<u64> {
    let mut partitions = system.led();
    partitions.retain(|&partition| !written[partition as usize]);
    let command = Bytes::from_static(b"is this partition writable?");
    let results =
        join_all(partitions.iter().map(|&partition| system.propose(partition, command.clone())))
            .await;
    for (&partition, result) in partitions.iter().zip(results) {
        written[partition as usize] = result.is_ok();
    }
    partitions.retain(|&partition| written[partition as usize]);
    partitions
}

fn answer(value: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(value)?)?)
}
