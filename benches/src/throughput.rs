//! `bench throughput` and `bench floor`: a load on fresh nodes, and a check of what they applied.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bench_harness::{Load, LoadReport, Order, latency_histogram};
use serde::Serialize;

use crate::chart::{self, Series};
use crate::cluster::{Cluster, Contender};
use crate::options::{LoadOptions, Options};
use crate::report::{MIB, Report, rounded};
use crate::resources::Usage;

#[derive(Debug, Serialize)]
struct Run {
    system: &'static str,
    partitions: u64,
    ops_per_sec: u64,
    mib_per_sec: f64,
    p50_ms: f64,
    p99_ms: f64,
    /// The CPU time of all nodes together, for each operation.
    cpu_us_per_op: f64,
    refused: u64,
    unknown: u64,
    leader_changes: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    minutes: Vec<Minute>,
}

/// One minute of a long run. Memory and disk are the largest node's, at the minute's end.
#[derive(Debug, Serialize)]
struct Minute {
    ops_per_sec: u64,
    rss_mib: f64,
    disk_mib: f64,
}

#[derive(Debug, Serialize)]
struct Ratio {
    partitions: u64,
    against: &'static str,
    raftstore_ops_per_sec: u64,
    its_ops_per_sec: u64,
    ratio: f64,
}

pub(crate) fn run(
    options: &Options,
    load_options: &LoadOptions,
    contenders: &[Contender],
    report: &mut Report,
) -> Result<()> {
    let load = load_options.load(options.seconds);
    let mut runs = Vec::new();
    for &partitions in &options.partitions {
        // The contenders alternate, so that whatever else the machine is doing affects them all alike.
        for contender in (0..load_options.rounds).flat_map(|_| contenders) {
            let run = measure(options, contender, partitions, &load, report)?;
            report.row(&run)?;
            runs.push(run);
        }
    }
    let series: Vec<_> =
        contenders.iter().map(|contender| medians(contender, &options.partitions, &runs)).collect();
    if let Some((ours, others)) =
        series.split_first().filter(|_| contenders[0] == Contender::Raftstore)
    {
        for other in others {
            for (&(partitions, our_rate), &(_, their_rate)) in ours.points.iter().zip(&other.points)
            {
                let ratio = rounded(our_rate as f64 / their_rate as f64);
                report.row(&Ratio {
                    partitions,
                    against: other.name,
                    raftstore_ops_per_sec: our_rate,
                    its_ops_per_sec: their_rate,
                    ratio,
                })?;
            }
        }
    }
    load_options.chart.as_ref().map_or(Ok(()), |path| chart::draw(path, &series))
}

fn measure(
    options: &Options,
    contender: &Contender,
    partitions: u64,
    load: &Load,
    report: &Report,
) -> Result<Run> {
    let progress =
        report.progress(format!("{}, {partitions} partitions", contender.name()), load.seconds);
    let mut cluster = Cluster::start(contender, options, partitions)?;
    cluster.open()?;
    let leader_changes_before = cluster.status()?.leader_changes;

    cluster.send_all(&Order::Load(*load))?;
    let start = Instant::now() + load.warm_up;
    let mut usages = Vec::new();
    for second in 1..=load.seconds {
        std::thread::sleep(
            (start + Duration::from_secs(second)).saturating_duration_since(Instant::now()),
        );
        progress.inc(1);
        if second % 60 == 0 {
            usages.push(Usage::largest(&cluster)?);
        }
    }
    let reports: Vec<LoadReport> = cluster.receive_all()?;
    let leader_changes = cluster.status()?.leader_changes - leader_changes_before;
    cluster.check_counts(&vec![0; partitions as usize], &reports)?;

    let per_second: Vec<u64> = (0..load.seconds as usize)
        .map(|at| reports.iter().map(|report| report.per_second[at]).sum())
        .collect();
    let operations: u64 = per_second.iter().sum();
    ensure!(operations > 0, "no proposal was acknowledged while the run was measured");
    let mut latencies = latency_histogram();
    for &(microseconds, count) in reports.iter().flat_map(|report| &report.latencies) {
        latencies.record_n(microseconds, count)?;
    }
    let cpu: Duration = reports.iter().map(|report| report.cpu).sum();
    let minutes = per_second.chunks(60).zip(usages).map(|(seconds, usage)| Minute {
        ops_per_sec: seconds.iter().sum::<u64>() / 60,
        rss_mib: rounded(usage.resident_bytes as f64 / MIB),
        disk_mib: rounded(usage.disk_bytes as f64 / MIB),
    });
    Ok(Run {
        system: contender.name(),
        partitions,
        ops_per_sec: operations / load.seconds,
        mib_per_sec: rounded(
            operations as f64 * load.command_bytes as f64 / MIB / load.seconds as f64,
        ),
        p50_ms: rounded(latencies.value_at_quantile(0.5) as f64 / 1e3),
        p99_ms: rounded(latencies.value_at_quantile(0.99) as f64 / 1e3),
        cpu_us_per_op: rounded(cpu.as_secs_f64() * 1e6 / operations as f64),
        refused: reports.iter().map(|report| report.refused).sum(),
        unknown: reports.iter().flat_map(|report| &report.unknown).sum(),
        leader_changes,
        minutes: minutes.collect(),
    })
}

fn medians(contender: &Contender, partition_counts: &[u64], runs: &[Run]) -> Series {
    let median = |&partitions: &u64| {
        let same = runs
            .iter()
            .filter(|run| run.system == contender.name() && run.partitions == partitions);
        let mut rates: Vec<_> = same.map(|run| run.ops_per_sec).collect();
        rates.sort_unstable();
        (partitions, rates[(rates.len() - 1) / 2].midpoint(rates[rates.len() / 2]))
    };
    Series { name: contender.name(), points: partition_counts.iter().map(median).collect() }
}
