//! `bench` starts node processes on loopback, loads them, and measures them.
//! docs/internals/performance.md has the method.
//!
//! `options.rs` parses the command line. `throughput.rs`, `resources.rs` and `recovery.rs` each run
//! their benchmarks on a `Cluster` (`cluster.rs`), whose nodes are child processes that take orders
//! through `bench_harness`. A node runs Raftstore (`node.rs`), the *floor* (`bench_floor`, the same
//! I/O with no Raft), or the *peer* (TiKV's raft with raft-engine, in benches/peers). `http/`
//! measures the master and etcd instead. `report.rs` and `chart.rs` show the results.

#![forbid(unsafe_code)]

mod chart;
mod cluster;
mod http;
mod node;
mod options;
mod recovery;
mod report;
mod resources;
mod throughput;

use anyhow::Result;
use clap::Parser;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use cluster::Contender;
use options::{Benchmark, Options};
use report::Report;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<()> {
    let options = Options::parse();
    // Nodes are silent unless `RUST_LOG` asks, since their standard error is the terminal's.
    let targets: Targets =
        std::env::var("RUST_LOG").map_or(Ok(Targets::new()), |text| text.parse())?;
    tracing_subscriber::registry()
        .with(fmt::layer().with_writer(std::io::stderr))
        .with(targets)
        .init();
    let mut report = Report::new(options.json);
    match &options.benchmark {
        Benchmark::Node => return bench_harness::serve::<node::Node>(),
        Benchmark::FloorNode => return bench_harness::serve::<bench_floor::Floor>(),
        Benchmark::Throughput { load, rivals } => {
            throughput::run(&options, load, &rivals.contenders()?, &mut report)?
        }
        Benchmark::Floor { load } => {
            throughput::run(&options, load, &[Contender::Floor], &mut report)?
        }
        Benchmark::Http(load) => http::run(&options, load, &mut report)?,
        Benchmark::Grow(grow) => http::grow::run(&options, grow, &mut report)?,
        Benchmark::Split(split) => http::split::run(&options, split, &mut report)?,
        Benchmark::Watch(watch) => http::watch::run(&options, watch, &mut report)?,
        Benchmark::Idle => resources::idle(&options, &mut report)?,
        Benchmark::Failover => recovery::failover(&options, &mut report)?,
        Benchmark::CatchUp { rate } => recovery::catch_up(&options, *rate, &mut report)?,
    }
    report.finish();
    Ok(())
}
