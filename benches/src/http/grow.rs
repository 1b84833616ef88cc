//! `bench grow`: loads one volume with random keys in batches, and measures each step of its growth.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use futures_util::future::try_join_all;
use raftstore::Bytes;
use raftstore_api::data::{Base64, BatchOperation, BatchRequest, BatchResults, Verb};
use raftstore_api::{Effect, VolumeName};
use raftstore_client::Client;
use serde::Serialize;

use super::master::{create_volume, start_nodes};
use super::servers::free_addresses;
use crate::chart::{self, Panel};
use crate::options::{Options, between, build};
use crate::report::{MIB, Report, rounded};

const BATCH_KEYS: u64 = 1000;
/// The run ends early once the disk has less room than this.
const LEAST_FREE_BYTES: u64 = 4 << 30;

#[derive(Debug, Args)]
pub(crate) struct GrowOptions {
    /// How many keys to load. The run ends early if the disk is nearly full
    #[arg(long, default_value_t = 100_000_000, value_parser = value_parser!(u64).range(BATCH_KEYS..=10_000_000_000))]
    keys: u64,
    /// How many keys each row of results covers
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(BATCH_KEYS..))]
    step: u64,
    /// The size of each value
    #[arg(long, default_value_t = 100, value_parser = between(0, 8 << 10))]
    value_bytes: usize,
    /// How many batches of 1,000 keys are out at a time
    #[arg(long, default_value_t = 4, value_parser = between(1, 1000))]
    clients: usize,
    /// How many nodes run, each with a replica of every partition
    #[arg(long, default_value_t = 1, value_parser = between(1, 3))]
    replicas: usize,
    /// The master's binary. Without it, the workspace's is built
    #[arg(long, value_name = "FILE")]
    master: Option<PathBuf>,
    /// Also draw the results into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

/// One step. The CPU time, the disk and the bytes written cover all nodes together.
#[derive(Serialize)]
struct Row {
    keys: u64,
    keys_per_sec: u64,
    p99_ms: f64,
    max_ms: f64,
    cpu_us_per_key: f64,
    written_bytes_per_key: u64,
    /// The most that any node has had resident since it started.
    peak_rss_mib: f64,
    disk_mib: f64,
}

/// Runs the benchmark on a volume with the first of the partition counts.
pub(crate) fn run(options: &Options, grow: &GrowOptions, report: &mut Report) -> Result<()> {
    let program = grow.master.clone().map_or_else(|| build("..", "master"), Ok)?;
    let addresses = free_addresses(grow.replicas)?;
    let servers = start_nodes(&program, &options.data_dir, &addresses)?;
    let volume = create_volume(&addresses[0], None, options.partitions[0], "disk")?;
    let client = Client::new(addresses, Default::default())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let progress = report.progress("loading".into(), grow.keys);
    let (mut rows, mut keys) = (Vec::new(), 0);
    while keys < grow.keys {
        let disk = rustix::fs::statvfs(&options.data_dir)?;
        if disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES {
            eprintln!("the disk is nearly full, so the run ends at {keys} keys");
            break;
        }
        let batches = grow.step.min(grow.keys - keys).div_ceil(BATCH_KEYS);
        let (started, cpu, written) =
            (Instant::now(), servers.cpu_time()?, servers.written_bytes()?);
        let latencies = runtime.block_on(load(&client, &volume, grow, batches))?;
        let (added, elapsed) = (batches * BATCH_KEYS, started.elapsed());
        keys += added;
        let quantile = |share: f64| {
            let latency = latencies[(latencies.len() as f64 * share).ceil() as usize - 1];
            rounded(latency.as_secs_f64() * 1e3)
        };
        let row = Row {
            keys,
            keys_per_sec: (added as f64 / elapsed.as_secs_f64()) as u64,
            p99_ms: quantile(0.99),
            max_ms: quantile(1.0),
            cpu_us_per_key: rounded((servers.cpu_time()? - cpu).as_secs_f64() * 1e6 / added as f64),
            written_bytes_per_key: (servers.written_bytes()? - written) / added,
            peak_rss_mib: rounded(servers.peak_resident_bytes()? as f64 / MIB),
            disk_mib: rounded(servers.disk_bytes() as f64 / MIB),
        };
        report.row(&row)?;
        rows.push(row);
        progress.set_position(keys);
    }
    grow.chart.as_deref().map_or(Ok(()), |path| chart::draw_growth(path, &panels(&rows)))
}

/// Writes so many batches, and returns their latencies in ascending order. Any refusal ends the run.
async fn load(
    client: &Client,
    volume: &VolumeName,
    grow: &GrowOptions,
    batches: u64,
) -> Result<Vec<Duration>> {
    let left = Cell::new(batches);
    let write_some = async |_| {
        let mut latencies = Vec::new();
        while left.replace(left.get().saturating_sub(1)) > 0 {
            let ops = (0..BATCH_KEYS).map(|_| random_put(grow.value_bytes)).collect();
            let body = Bytes::from(serde_json::to_vec(&BatchRequest { atomic: false, ops })?);
            let request = http::Request::post(format!("/v1/volumes/{volume}/batch"))
                .header(http::header::CONTENT_TYPE, "application/json")
                .body(body)?;
            let started = Instant::now();
            let reply = client.send(Effect::Change, &request).await?;
            latencies.push(started.elapsed());
            let BatchResults { results } = serde_json::from_slice(reply.body())?;
            let refused = results.iter().find(|result| result.status != 200);
            ensure!(refused.is_none(), "a put was refused: {refused:?}");
        }
        Ok(latencies)
    };
    let mut latencies = try_join_all((0..grow.clients).map(write_some)).await?.concat();
    latencies.sort();
    Ok(latencies)
}

fn random_put(value_bytes: usize) -> BatchOperation {
    let mut value = vec![0; value_bytes];
    fastrand::fill(&mut value);
    let (key, value) = (Some(format!("{:016x}", fastrand::u64(..))), Some(Base64(value)));
    BatchOperation { op: Verb::Put, key, value, ..BatchOperation::default() }
}

fn panels(rows: &[Row]) -> Vec<Panel> {
    let panel = |title, value: fn(&Row) -> f64| Panel {
        title,
        points: rows.iter().map(|row| (row.keys as f64 / 1e6, value(row))).collect(),
    };
    vec![
        panel("Thousands of keys a second", |row| row.keys_per_sec as f64 / 1e3),
        panel("p99 of a batch, in ms", |row| row.p99_ms),
        panel("CPU for a key, in µs", |row| row.cpu_us_per_key),
        panel("Peak memory, in MiB", |row| row.peak_rss_mib),
        panel("Disk, in MiB", |row| row.disk_mib),
        panel("Bytes written for a key", |row| row.written_bytes_per_key as f64),
    ]
}
