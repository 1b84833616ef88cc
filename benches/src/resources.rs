//! Measures the memory, disk, threads and descriptors that nodes use, and runs `bench idle`.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bench_harness::{Load, LoadReport, Order, REPLICAS};
use procfs::WithCurrentSystemInfo;
use serde::Serialize;
use walkdir::WalkDir;

use crate::cluster::{Cluster, Contender};
use crate::options::Options;
use crate::report::{MIB, Report, rounded};

/// How long the nodes are left alone after the last election, so that they can checkpoint its writes.
const SETTLING: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) resident_bytes: u64,
    pub(crate) disk_bytes: u64,
    threads: u64,
    descriptors: usize,
    mappings: usize,
}

impl Usage {
    /// Measures every node, and returns the highest use of each resource.
    pub(crate) fn largest(cluster: &Cluster) -> Result<Self> {
        cluster.nodes.iter().try_fold(Self::default(), |most, node| {
            let process = procfs::process::Process::new(node.id().try_into()?)?;
            let stat = process.stat()?;
            // A file can be compacted away between being listed and being asked about.
            let files = WalkDir::new(&node.setup.folder)
                .into_iter()
                .filter_map(|entry| entry.ok()?.metadata().ok());
            Ok(Self {
                resident_bytes: most.resident_bytes.max(stat.rss_bytes().get()),
                disk_bytes: most.disk_bytes.max(files.map(|file| file.blocks() * 512).sum()),
                threads: most.threads.max(stat.num_threads.try_into()?),
                descriptors: most.descriptors.max(process.fd_count()?),
                mappings: most.mappings.max(process.maps()?.len()),
            })
        })
    }
}

#[derive(Debug, Serialize)]
struct Idle {
    partitions: u64,
    /// From the first creation until every replica has a leader.
    create_sec: f64,
    /// From SIGKILL of all nodes until every replica has a leader again.
    restart_sec: f64,
    /// The CPU use of the busiest node, in percent of one core.
    cpu_percent: f64,
    /// The traffic on loopback, with its IP and UDP headers, divided by the number of nodes.
    sent_kib_per_sec: f64,
    rss_mib: f64,
    /// What opening the partitions added to the resident memory.
    bytes_per_replica: u64,
    threads: u64,
    descriptors: usize,
    mappings: usize,
}

pub(crate) fn idle(options: &Options, report: &mut Report) -> Result<()> {
    let seconds = options.seconds;
    for &partitions in &options.partitions {
        let progress = report.progress(format!("idle, {partitions} partitions"), seconds);
        let mut cluster = Cluster::start(&Contender::Raftstore, options, partitions)?;
        let empty = Usage::largest(&cluster)?;
        let created = timed(|| cluster.open())?;
        std::thread::sleep(SETTLING.min(Duration::from_secs(seconds)));

        let sent_before = loopback_bytes()?;
        let nothing = Load {
            warm_up: Duration::ZERO,
            seconds,
            command_bytes: 0,
            outstanding: 0,
            batch: 1,
            rate: None,
            skew: 0.0,
        };
        cluster.send_all(&Order::Load(nothing))?;
        for _ in progress.wrap_iter(0..seconds) {
            std::thread::sleep(Duration::from_secs(1));
        }
        let sent = loopback_bytes()? - sent_before;
        let cpu = cluster
            .receive_all::<LoadReport>()?
            .iter()
            .map(|report| report.cpu)
            .max()
            .unwrap_or_default();
        let usage = Usage::largest(&cluster)?;
        let restarted = timed(|| cluster.restart().and_then(|()| cluster.open()))?;

        drop(progress);
        report.row(&Idle {
            partitions,
            create_sec: created,
            restart_sec: restarted,
            cpu_percent: rounded(cpu.as_secs_f64() * 100.0 / seconds as f64),
            sent_kib_per_sec: rounded(sent as f64 / 1024.0 / seconds as f64 / options.nodes as f64),
            rss_mib: rounded(usage.resident_bytes as f64 / MIB),
            bytes_per_replica: usage.resident_bytes.saturating_sub(empty.resident_bytes)
                * options.nodes as u64
                / (partitions * REPLICAS as u64),
            threads: usage.threads,
            descriptors: usage.descriptors,
            mappings: usage.mappings,
        })?;
    }
    Ok(())
}

/// How many seconds `work` takes.
pub(crate) fn timed(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work().map(|()| rounded(started.elapsed().as_secs_f64()))
}

fn loopback_bytes() -> Result<u64> {
    Ok(procfs::net::dev_status()?.get("lo").context("there is no loopback device")?.sent_bytes)
}
