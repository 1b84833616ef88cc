//! `bench`: three node processes on loopback, loaded and measured. docs/performance.md has the method.

#![forbid(unsafe_code)]

mod chart;
mod cluster;
mod node;
mod options;
mod recovery;
mod report;
mod resources;
mod throughput;

use anyhow::Result;
use clap::Parser;

use cluster::Contender;
use options::{Benchmark, Options};
use report::Report;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<()> {
    let options = Options::parse();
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
        Benchmark::Idle => resources::idle(&options, &mut report)?,
        Benchmark::Failover => recovery::failover(&options, &mut report)?,
        Benchmark::CatchUp { rate } => recovery::catch_up(&options, *rate, &mut report)?,
    }
    report.finish();
    Ok(())
}
