//! The command line of `bench`, and the building of the other binaries that it runs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench_harness::Load;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};

use crate::cluster::Contender;
use crate::http::HttpOptions;
use crate::http::grow::GrowOptions;
use crate::http::split::SplitOptions;
use crate::http::watch::WatchOptions;

/// The warm-up is long enough for a journal to have grown to its full size.
const WARM_UP_SECONDS: u64 = 10;

/// Benchmarks a cluster whose nodes are each a process on loopback with its own synced log.
#[derive(Debug, Parser)]
#[command(name = "bench", version)]
pub(crate) struct Options {
    #[command(subcommand)]
    pub(crate) benchmark: Benchmark,
    /// The partition counts to run, each partition with three replicas
    #[arg(long, global = true, value_delimiter = ',', default_value = "1,100,1000,10000", value_parser = value_parser!(u64).range(1..=1_000_000))]
    pub(crate) partitions: Vec<u64>,
    /// How many nodes share the replicas. The floor and the peer run only on three
    #[arg(long, global = true, default_value_t = 3, value_parser = between(3, 16))]
    pub(crate) nodes: usize,
    /// How long each run is measured
    #[arg(long, global = true, default_value_t = 8, value_parser = value_parser!(u64).range(1..=86_400))]
    pub(crate) seconds: u64,
    /// Print one JSON object for each run, in place of the table
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Where the nodes keep their data. It decides which disk is measured
    #[arg(long, global = true, default_value = ".")]
    pub(crate) data_dir: PathBuf,
    /// The size of the counting state machine's snapshots. Over 16 KiB they are files, and rare
    #[arg(long, global = true, default_value_t = 8, value_parser = between(8, 1 << 30))]
    pub(crate) snapshot_bytes: usize,
    /// Make Raftstore's single proposals, those of `--batch 1`, in one session for each partition
    #[arg(long, global = true)]
    pub(crate) sessions: bool,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Benchmark {
    /// Durable proposals a second, and their latency
    Throughput {
        #[command(flatten)]
        load: LoadOptions,
        #[command(flatten)]
        rivals: Rivals,
    },
    /// The same bytes through three synced journals and the QUIC links, with no Raft
    Floor {
        #[command(flatten)]
        load: LoadOptions,
    },
    /// Puts and linearizable gets a second over the master's HTTP API, and those of etcd
    Http(HttpOptions),
    /// Loads one volume with random keys, and shows how rate, latency, memory and disk change
    Grow(GrowOptions),
    /// Fill a volume of one partition, and time puts while the cluster splits it
    Split(SplitOptions),
    /// Time the events of many watchers on one node, and then many keys that expire at once
    Watch(WatchOptions),
    /// What idle partitions cost, and how long they take to create and to restart
    Idle,
    /// The time from killing a node until every partition has taken a write
    Failover,
    /// How long a restarted node takes to catch up while every partition is busy
    CatchUp {
        /// Proposals a second that the other two nodes keep taking
        #[arg(long, default_value_t = 50_000, value_parser = value_parser!(u32).range(1..))]
        rate: u32,
    },
    #[command(hide = true)]
    Node,
    #[command(hide = true)]
    FloorNode,
}

#[derive(Debug, Args)]
pub(crate) struct LoadOptions {
    /// The size of each command
    #[arg(long, default_value_t = 128, value_parser = between(0, raftstore::MAX_BYTES as u64))]
    command_bytes: usize,
    /// The most proposals that are unanswered at once, on all nodes together
    #[arg(long, default_value_t = 3072, value_parser = between(1, 10_000_000))]
    outstanding: usize,
    /// The most proposals in one call. With 1 they are made one by one, as by `submit`
    #[arg(long, default_value_t = 64, value_parser = between(1, 65_536))]
    batch: usize,
    /// Offer this many proposals a second, and time each from when it was due
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Choose partitions by Zipf's law with this exponent, from 0 (uniform) to 4
    #[arg(long, default_value_t = 0.0, value_parser = skew)]
    skew: f64,
    /// How many times to repeat each run. The chart and the ratios use medians
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=100))]
    pub(crate) rounds: u32,
    /// Draw proposals a second against partitions in this SVG file
    #[arg(long, value_name = "FILE")]
    pub(crate) chart: Option<PathBuf>,
}

impl LoadOptions {
    pub(crate) fn load(&self, seconds: u64) -> Load {
        let Self { command_bytes, outstanding, batch, skew, .. } = *self;
        let warm_up = Duration::from_secs(seconds.min(WARM_UP_SECONDS));
        Load {
            warm_up,
            seconds,
            command_bytes,
            outstanding,
            batch,
            rate: self.rate.map(f64::from),
            skew,
        }
    }
}

#[derive(Debug, Args)]
pub(crate) struct Rivals {
    /// Also run the floor and the peer (TiKV's raft with raft-engine), in alternation, and print ratios
    #[arg(long, conflicts_with = "only")]
    compare: bool,
    /// Run just these systems
    #[arg(long, value_delimiter = ',', default_value = "raftstore")]
    only: Vec<SystemName>,
    /// The peer's binary. Without it, benches/peers is built
    #[arg(long, value_name = "FILE")]
    peer: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum SystemName {
    Raftstore,
    Peer,
    Floor,
}

impl Rivals {
    pub(crate) fn contenders(&self) -> Result<Vec<Contender>> {
        let names = if self.compare { SystemName::value_variants() } else { &self.only };
        let contender = |name: &SystemName| match name {
            SystemName::Raftstore => Ok(Contender::Raftstore),
            SystemName::Floor => Ok(Contender::Floor),
            SystemName::Peer => {
                self.peer.clone().map_or_else(|| build("peers", "peer"), Ok).map(Contender::Peer)
            }
        };
        names.iter().map(contender).collect()
    }
}

/// Builds a release binary, and returns its path. `workspace` is a folder relative to benches/.
pub(crate) fn build(workspace: &str, binary: &str) -> Result<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(workspace);
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "--locked", "--target-dir", "target", "--bin", binary]);
    let status = cargo.current_dir(&folder).status();
    let status = status.with_context(|| format!("cannot run cargo in {}", folder.display()))?;
    ensure!(status.success(), "{binary} in {} did not build", folder.display());
    Ok(folder.join("target/release").join(binary))
}

pub(crate) fn between(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

fn skew(text: &str) -> Result<f64> {
    let skew = text.parse()?;
    ensure!((0.0..=4.0).contains(&skew), "it is not from 0 to 4");
    Ok(skew)
}
