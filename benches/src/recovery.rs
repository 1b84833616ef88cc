//! `bench failover` times the recovery from a node's death, and `bench catch-up` times a node's return.

use std::time::Duration;

use anyhow::{Result, ensure};
use bench_harness::{Load, LoadReport, Order};
use serde::Serialize;

use crate::cluster::{Cluster, Contender};
use crate::options::Options;
use crate::report::Report;
use crate::resources::timed;

/// Long enough for every partition to settle, so that none has a timer when the node dies.
const SETTLING: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize)]
struct Failover {
    partitions: u64,
    /// How many partitions the killed node led.
    lost_leaders: u64,
    /// From SIGKILL until every partition has acknowledged a write.
    writable_sec: f64,
}

#[derive(Debug, Serialize)]
struct CatchUp {
    partitions: u64,
    ops_per_sec: u64,
    /// How long the node was away under that load.
    away_sec: u64,
    /// The time from the node's restart until each of its replicas has passed a read barrier.
    caught_up_sec: f64,
    /// The leader changes that the other nodes saw.
    leader_changes: u64,
}

pub(crate) fn failover(options: &Options, report: &mut Report) -> Result<()> {
    for &partitions in &options.partitions {
        let progress = report.progress(format!("failover, {partitions} partitions"), 2);
        let mut cluster = Cluster::start(&Contender::Raftstore, options, partitions)?;
        cluster.open()?;
        std::thread::sleep(SETTLING);
        let lost_leaders =
            cluster.nodes[0].ask::<bench_harness::NodeStatus>(&Order::NodeStatus)?.leading;
        progress.inc(1);
        let writable_sec = timed(|| {
            cluster.kill_first();
            cluster.write_to_each()
        })?;
        drop(progress);
        report.row(&Failover { partitions, lost_leaders, writable_sec })?;
    }
    Ok(())
}

pub(crate) fn catch_up(options: &Options, rate: u32, report: &mut Report) -> Result<()> {
    let away_sec = options.seconds;
    for &partitions in &options.partitions {
        let progress = report.progress(format!("catch-up, {partitions} partitions"), 2);
        let mut cluster = Cluster::start(&Contender::Raftstore, options, partitions)?;
        cluster.open()?;
        let killed = cluster.kill_first();
        cluster.write_to_each()?;
        cluster.ask_all::<()>(&Order::CatchUp)?;
        let counts = cluster.ask_all::<Vec<u64>>(&Order::Counts)?;
        let most = |partition| counts.iter().map(|node| node[partition]).fold(0, u64::max);
        let counts_before: Vec<u64> = (0..partitions as usize).map(most).collect();
        let leader_changes_before = cluster.status()?.leader_changes;

        // The load goes on for as long again after the node has returned.
        let seconds = away_sec * 2;
        let load = Load {
            warm_up: Duration::ZERO,
            seconds,
            command_bytes: 128,
            outstanding: 3072,
            batch: 1,
            rate: Some(rate.into()),
            skew: 0.0,
        };
        cluster.send_all(&Order::Load(load))?;
        std::thread::sleep(Duration::from_secs(away_sec));
        progress.inc(1);
        let mut revived = None;
        let caught_up_sec = timed(|| revived.insert(cluster.revive(killed)?).ask(&Order::CatchUp))?;
        ensure!(
            caught_up_sec < away_sec as f64,
            "the load ended before the node had caught up: give more --seconds"
        );
        let reports: Vec<LoadReport> = cluster.receive_all()?;
        let leader_changes = cluster.status()?.leader_changes - leader_changes_before;
        cluster.nodes.extend(revived);
        cluster.check_counts(&counts_before, &reports)?;

        drop(progress);
        let ops_per_sec =
            reports.iter().flat_map(|report| &report.per_second).sum::<u64>() / seconds;
        report.row(&CatchUp {
            partitions,
            ops_per_sec,
            away_sec,
            caught_up_sec,
            leader_changes,
        })?;
    }
    Ok(())
}
