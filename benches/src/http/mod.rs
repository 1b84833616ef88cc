//! `bench http`: puts and linearizable gets against the master, and the same against etcd.
//!
//! `master.rs` and `etcd.rs` each start a cluster (`servers.rs`), and implement [`Service`] for it.
//! [`measure`] writes every key once, and then runs puts and gets for each number of clients.
//! `grow.rs`, `split.rs` and `watch.rs` are benchmarks of their own on the same servers.

mod etcd;
pub(crate) mod grow;
mod master;
mod servers;
pub(crate) mod split;
pub(crate) mod watch;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use bench_harness::{KEY_BYTES, KeyLoad, KeyReport, Work};
use clap::{Args, value_parser};
use raftstore_api::Address;
use serde::Serialize;

use crate::options::{Options, between};
use crate::report::{MIB, Report, rounded};
use etcd::Etcd;
use master::Master;
use servers::Servers;

const FILLING_CLIENTS: usize = 256;

#[derive(Debug, Args)]
pub(crate) struct HttpOptions {
    /// Load these nodes, in a volume that is deleted afterwards, and start none
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    addr: Vec<Address>,
    /// A file whose first line is sent as the bearer token
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The numbers of clients to run. Each has one request out at a time
    #[arg(long, value_delimiter = ',', default_value = "256,1", value_parser = between(1, 10_000))]
    clients: Vec<usize>,
    /// How many keys the requests choose among. All are written first
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(1..100_000_000))]
    keys: u32,
    /// The size of each value
    #[arg(long, default_value_t = 128, value_parser = between(KEY_BYTES as u64, 4 << 20))]
    value_bytes: usize,
    /// The volume's engine
    #[arg(long, default_value = "disk", value_parser = ["disk", "memory"])]
    engine: String,
    /// Send each put to the master with an Idempotency-Key of its own
    #[arg(long)]
    idempotent: bool,
    /// Make each measured put to the master an atomic batch, which also puts a second random key
    #[arg(long)]
    pairs: bool,
    /// Have the master's clients share one HTTP/2 connection to each node. Without it, each client has
    /// an HTTP/1.1 connection of its own
    #[arg(long)]
    http2: bool,
    /// Have the master's clients be tasks of one `raftstore-client`, which routes, batches and retries their calls.
    /// Without it, each call is one request
    #[arg(long, conflicts_with = "idempotent")]
    routed: bool,
    /// At the end, time one client's puts until a watch reports them
    #[arg(long)]
    events: bool,
    /// Leave the gets out
    #[arg(long)]
    puts_only: bool,
    /// How many times to repeat it all, each on a new cluster
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// The master's binary. Without it, the workspace's is built
    #[arg(long, value_name = "FILE", conflicts_with = "addr")]
    master: Option<PathBuf>,
    /// Also run three nodes of this etcd binary, in alternation
    #[arg(long, value_name = "FILE")]
    etcd: Option<PathBuf>,
    /// The gRPC connections that etcd's clients share
    #[arg(long, default_value_t = 3, requires = "etcd", value_parser = between(1, 10_000))]
    etcd_connections: usize,
    /// Spread those over all of etcd's nodes, a follower first. Without it, they go to its leader
    #[arg(long, requires = "etcd")]
    etcd_spread: bool,
}

/// A cluster that is ready for load.
trait Service {
    fn load(&self, load: KeyLoad) -> Result<KeyReport>;

    /// Returns the cluster's processes, if they were started here.
    fn servers(&self) -> Option<&Servers>;

    /// Returns how many times the nodes have flushed their stores, added up.
    fn flushes(&self) -> Result<u64>;
}

#[derive(Serialize)]
struct Row {
    system: &'static str,
    partitions: u64,
    operation: Work,
    clients: usize,
    ops_per_sec: u64,
    p50_ms: f64,
    p99_ms: f64,
    max_ms: f64,
    refused: u64,
    /// The flushes of all three nodes together. `cpu_us_per_op` covers all three too.
    flushes: u64,
    cpu_us_per_op: Option<f64>,
    client_cpu_us_per_op: f64,
    /// The resident memory of the largest node, at the end of the run.
    rss_mib: Option<f64>,
}

pub(crate) fn run(options: &Options, http: &HttpOptions, report: &mut Report) -> Result<()> {
    for _ in 0..http.rounds {
        for &partitions in &options.partitions {
            let master = Master::start(options, http, partitions)?;
            measure(&master, ("raftstore", partitions), options, http, report)?;
        }
        if let Some(program) = &http.etcd {
            measure(&Etcd::start(program, options, http)?, ("etcd", 1), options, http, report)?;
        }
    }
    Ok(())
}

fn measure(
    service: &dyn Service,
    (system, partitions): (&'static str, u64),
    options: &Options,
    http: &HttpOptions,
    report: &mut Report,
) -> Result<()> {
    let runs =
        http.clients.iter().flat_map(|&clients| [(Work::Put, clients), (Work::Get, clients)]);
    let runs = runs.filter(|&(work, _)| work == Work::Put || !http.puts_only);
    let runs = runs.chain(http.events.then_some((Work::Event, 1)));
    let runs: Vec<_> = [(Work::Fill, FILLING_CLIENTS)].into_iter().chain(runs).collect();
    let progress = report.progress(format!("{system}, {partitions} partitions"), runs.len() as u64);
    let (HttpOptions { keys, value_bytes, .. }, duration) =
        (http, Duration::from_secs(options.seconds));
    let cpu_time = || service.servers().map(Servers::cpu_time).transpose();
    for (work, clients) in progress.wrap_iter(runs.into_iter()) {
        let (flushes_before, before) = (service.flushes()?, cpu_time()?);
        let load = KeyLoad { work, clients, keys: *keys, value_bytes: *value_bytes, duration };
        let seen = service.load(load)?;
        let cpu = cpu_time()?.zip(before).map(|(after, before)| after - before);
        let resident = service.servers().map(Servers::largest_resident_bytes).transpose()?;
        let milliseconds = |time: Duration| rounded(time.as_secs_f64() * 1e3);
        let per_operation = |cpu: Duration| rounded(cpu.as_secs_f64() * 1e6 / seen.done as f64);
        report.row(&Row {
            system,
            partitions,
            operation: work,
            clients,
            ops_per_sec: (seen.done as f64 / seen.elapsed.as_secs_f64()) as u64,
            p50_ms: milliseconds(seen.p50),
            p99_ms: milliseconds(seen.p99),
            max_ms: milliseconds(seen.max),
            refused: seen.refused,
            flushes: service.flushes()?.saturating_sub(flushes_before),
            cpu_us_per_op: cpu.map(per_operation),
            client_cpu_us_per_op: per_operation(seen.cpu),
            rss_mib: resident.map(|bytes| rounded(bytes as f64 / MIB)),
        })?;
    }
    Ok(())
}
