//! `bench split`: fills a volume that starts with one partition, and lets the cluster split it. Meanwhile it times
//! single puts to all parts of the volume.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use futures_util::future::{join, join_all};
use raftstore_api::data::{Base64, BatchOperation, BatchRequest, Verb};
use raftstore_api::partitions::{self, VolumeRanges};
use raftstore_api::volumes::{self, CreateVolume, WhichVolume};
use raftstore_client::{Client, Volume, WriteOptions};
use serde::Serialize;
use tokio::time::sleep;

use super::master::{new_volume, start_nodes};
use super::servers::free_addresses;
use crate::options::{Options, between, build};
use crate::report::{MIB, Report, rounded};

const BATCH_BYTES: usize = 256 << 10;
const BATCH_CLIENTS: usize = 2;
const PROBE_PAUSE: Duration = Duration::from_millis(5);
/// The cluster is at rest once nothing has been split or moved for this long.
const QUIET_TIME: Duration = Duration::from_secs(12);
const PATIENCE: Duration = Duration::from_secs(900);

#[derive(Debug, Args)]
pub(crate) struct SplitOptions {
    /// How many MiB of keys and values to load
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u64).range(1..=1 << 20))]
    mebibytes: u64,
    /// The size of each value
    #[arg(long, default_value_t = 1000, value_parser = between(32, 64 << 10))]
    value_bytes: usize,
    /// How many nodes run. Each partition has three replicas
    #[arg(long, default_value_t = 5, value_parser = between(3, 9))]
    nodes: usize,
    /// Load a range volume with rising keys. Without it, a hash volume gets random ones
    #[arg(long)]
    ordered: bool,
    /// The master's binary. Without it, the workspace's is built
    #[arg(long, value_name = "FILE")]
    master: Option<PathBuf>,
}

/// The single puts of one phase, and the volume at its end.
#[derive(Serialize)]
struct Row {
    phase: &'static str,
    seconds: u64,
    puts: usize,
    p99_ms: f64,
    max_ms: f64,
    /// Single puts and batches together.
    failed: u64,
    partitions: usize,
    used_mib: f64,
    /// The bytes of the emptiest and of the fullest node, over the mean.
    emptiest: f64,
    fullest: f64,
}

struct Run<'a> {
    options: &'a SplitOptions,
    client: Client,
    which: WhichVolume,
    volume: Volume,
    written: Cell<u64>,
    failed: Cell<u64>,
    latencies: RefCell<Vec<Duration>>,
}

pub(crate) fn run(options: &Options, split: &SplitOptions, report: &mut Report) -> Result<()> {
    let program = split.master.clone().map_or_else(|| build("..", "master"), Ok)?;
    let addresses = free_addresses(split.nodes)?;
    let _servers = start_nodes(&program, &options.data_dir, &addresses)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let client = Client::new(addresses, Default::default())?;
    let create =
        CreateVolume { layout: split.ordered.then_some(volumes::Layout::Range), ..new_volume(1)? };
    let (volume, which) =
        (client.volume(create.name.clone()).direct(), WhichVolume { name: create.name.clone() });
    let (written, failed, latencies) = Default::default();
    let run = Run { options: split, client, which, volume, written, failed, latencies };
    runtime.block_on(async {
        run.client.call(volumes::CREATE, &create).await?;
        let fill = async {
            join_all((0..BATCH_CLIENTS).map(|_| run.fill())).await;
            Ok(())
        };
        report.row(&run.phase("loading", fill).await?)?;
        report.row(&run.phase("settling", run.wait_for_rest()).await?)
    })
}

impl Run<'_> {
    /// Does some work, and times single puts meanwhile.
    async fn phase(
        &self,
        phase: &'static str,
        work: impl Future<Output = Result<()>>,
    ) -> Result<Row> {
        let (started, is_over) = (Instant::now(), Cell::new(false));
        let work = async { (work.await, is_over.set(true)).0 };
        join(work, join_all((0..2).map(|_| self.probe(&is_over)))).await.0?;
        let mut latencies = self.latencies.take();
        latencies.sort();
        let quantile = |share: f64| {
            rounded(
                latencies[(latencies.len() as f64 * share).ceil() as usize - 1].as_secs_f64() * 1e3,
            )
        };
        let ranges = self.ranges().await?.ranges;
        let (mut nodes, placed) =
            (BTreeMap::new(), self.client.call(volumes::PARTITIONS, &self.which).await?);
        for partition in placed.data_partitions {
            let bytes = ranges.iter().find(|it| it.id == partition.id).and_then(|it| it.used_size);
            partition
                .hosts
                .into_iter()
                .for_each(|host| *nodes.entry(host).or_insert(0) += bytes.unwrap_or(0));
        }
        let mean = nodes.values().sum::<u64>().max(1) as f64 / self.options.nodes as f64;
        let least = nodes.values().min().filter(|_| nodes.len() == self.options.nodes);
        let share = |bytes: Option<&u64>| rounded(bytes.copied().unwrap_or(0) as f64 / mean);
        Ok(Row {
            phase,
            seconds: started.elapsed().as_secs(),
            puts: latencies.len(),
            p99_ms: quantile(0.99),
            max_ms: quantile(1.0),
            failed: self.failed.take(),
            partitions: ranges.len(),
            used_mib: rounded(
                ranges.iter().filter_map(|it| it.used_size).sum::<u64>() as f64 / MIB,
            ),
            emptiest: share(least),
            fullest: share(nodes.values().max()),
        })
    }

    /// The next key to load.
    fn key(&self) -> String {
        let number = self.written.replace(self.written.get() + 1);
        format!("{:016x}", if self.options.ordered { number } else { fastrand::u64(..) })
    }

    async fn fill(&self) {
        let SplitOptions { mebibytes, value_bytes, .. } = *self.options;
        let put = |_| {
            let mut value = vec![0; value_bytes];
            fastrand::fill(&mut value);
            BatchOperation {
                op: Verb::Put,
                key: Some(self.key()),
                value: Some(Base64(value)),
                ..Default::default()
            }
        };
        while self.written.get() * (16 + value_bytes as u64) < mebibytes << 20 {
            let batch = BatchRequest {
                atomic: false,
                ops: (0..BATCH_BYTES / value_bytes).map(put).collect(),
            };
            let results = self.volume.batch(&batch, None).await;
            let failure = results.map(|all| all.into_iter().find(|result| result.status != 200));
            if !matches!(failure, Ok(None)) {
                self.fail(&failure);
            }
        }
    }

    async fn probe(&self, is_over: &Cell<bool>) {
        while !is_over.get() {
            let (key, started) =
                (format!("{:016x}-probe", fastrand::u64(..=self.written.get())), Instant::now());
            let put = self.volume.put(&key, Vec::new(), WriteOptions::default()).await;
            put.err().into_iter().for_each(|error| self.fail(&error));
            self.latencies.borrow_mut().push(started.elapsed());
            sleep(PROBE_PAUSE).await;
        }
    }

    fn fail(&self, cause: &dyn std::fmt::Debug) {
        eprintln!("a request has failed: {cause:?}");
        self.failed.update(|failed| failed + 1);
    }

    async fn ranges(&self) -> Result<VolumeRanges> {
        Ok(self.client.call(partitions::RANGES, &self.which).await?)
    }

    async fn wait_for_rest(&self) -> Result<()> {
        let (started, mut last_busy) = (Instant::now(), Instant::now());
        while last_busy.elapsed() < QUIET_TIME {
            ensure!(started.elapsed() < PATIENCE, "the cluster does not come to rest");
            let placed = self.client.call(volumes::PARTITIONS, &self.which).await?.data_partitions;
            if !self.ranges().await?.hand_overs.is_empty() || placed.iter().any(|it| it.is_recover)
            {
                last_busy = Instant::now();
            }
            sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }
}
