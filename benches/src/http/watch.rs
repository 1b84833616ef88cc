//! `bench watch`: times the events of many watchers on one node, and then many keys that expire at once.
//!
//! No watch resumes, so one that a node drops fails the run. So does a missing event, or a key that expires early.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench_harness::REPLICAS;
use clap::Args;
use futures_util::future::{try_join, try_join_all, try_join3};
use futures_util::{StreamExt, TryStreamExt, stream};
use raftstore_api::data::{Base64, BatchOperation, BatchRequest, Verb};
use raftstore_client::{Client, Event, Stream, Volume, WriteOptions};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use tokio::time::{Instant, sleep_until, timeout};

use super::master::{create_volume, start_nodes, synced};
use super::servers::{Servers, free_addresses};
use crate::options::{Options, between, build};
use crate::report::{MIB, Report, rounded};

const VALUE_BYTES: usize = 128;
const BATCH_KEYS: usize = 1000;
/// How many watches are being opened, or puts are under way, at most.
const AT_ONCE: usize = 256;
/// The keys that expire are given this long to be written, for each batch of them.
const TIME_PER_BATCH: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, Args)]
pub(crate) struct WatchOptions {
    /// How many watches the first node has, each on a connection of its own
    #[arg(long, default_value_t = 5000, value_parser = between(1, 8000))]
    watchers: usize,
    /// How many of them watch each prefix, and so get each of its changes
    #[arg(long, default_value_t = 1, value_parser = between(1, 8000))]
    fan_out: usize,
    /// Puts a second, to each prefix in turn
    #[arg(long, default_value_t = 1000, value_parser = between(1, 1_000_000))]
    rate: usize,
    /// How many keys expire at once
    #[arg(long, default_value_t = 100_000, value_parser = between(1, 1_000_000))]
    expiring: usize,
    /// The master's binary. Without it, the workspace's is built
    #[arg(long, value_name = "FILE")]
    master: Option<PathBuf>,
}

#[derive(Serialize)]
struct Row {
    partitions: u64,
    /// A change is timed from when its put was due, and an expiry from the key's end, until the event.
    timed: &'static str,
    count: usize,
    p50_ms: f64,
    p99_ms: f64,
    max_ms: f64,
    /// The resident memory of the largest node.
    rss_mib: f64,
}

struct Run<'a> {
    options: &'a WatchOptions,
    partitions: u64,
    servers: Servers,
    /// It reaches only the first node, and retries nothing.
    direct: Volume,
    routed: Volume,
}

pub(crate) fn run(options: &Options, watch: &WatchOptions, report: &mut Report) -> Result<()> {
    let program = watch.master.clone().map_or_else(|| build("..", "master"), Ok)?;
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    for &partitions in &options.partitions {
        let addresses = free_addresses(REPLICAS)?;
        let servers = start_nodes(&program, &options.data_dir, &addresses)?;
        let name = create_volume(&addresses[0], None, partitions, "disk")?;
        let alone = raftstore_client::Options { discover: false, ..Default::default() };
        let direct = Client::new([addresses[0].clone()], alone)?.volume(name.clone()).direct();
        let routed = Client::new(addresses, Default::default())?.volume(name);
        let run = Run { options: watch, partitions, servers, direct, routed };
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            report.row(&run.changes(options.seconds as usize).await?)?;
            run.expiries().await?.iter().try_for_each(|row| report.row(row))
        })?;
    }
    Ok(())
}

impl Run<'_> {
    async fn changes(&self, seconds: usize) -> Result<Row> {
        let WatchOptions { watchers, fan_out, rate, .. } = *self.options;
        let (prefixes, puts) = (watchers.div_ceil(fan_out), rate * seconds);
        let prefix = |number: usize| format!("w{:04}/", number % prefixes);
        let opening = stream::iter(0..watchers)
            .map(async |number| synced(&self.direct, &prefix(number)).await);
        let mut watches: Vec<_> = opening.buffered(AT_ONCE).try_collect().await?;

        let started = Instant::now();
        let due = |number: usize| started + Duration::from_secs(number as u64) / rate as u32;
        let put = async |number| {
            sleep_until(due(number)).await;
            let key = format!("{}{number}", prefix(number));
            self.routed.put(&key, vec![0; VALUE_BYTES], WriteOptions::default()).await?;
            anyhow::Ok(())
        };
        let follow = async |(watcher, events): (usize, &mut Stream<Event>)| {
            let mut latencies = Vec::new();
            for _ in (watcher % prefixes..puts).step_by(prefixes) {
                let key = next_key(events).await?;
                let number =
                    key.strip_prefix(&prefix(watcher)).context("a watcher got another's key")?;
                latencies.push(due(number.parse()?).elapsed());
            }
            anyhow::Ok(latencies)
        };
        let writing = stream::iter(0..puts).map(Ok).try_for_each_concurrent(AT_ONCE, put);
        let ((), latencies) =
            try_join(writing, try_join_all(watches.iter_mut().enumerate().map(follow))).await?;
        self.row("change", latencies.concat())
    }

    /// Times the keys' deletions, and the single puts that are made meanwhile.
    async fn expiries(&self) -> Result<[Row; 2]> {
        let keys: Vec<_> = (0..self.options.expiring).map(|number| format!("e/{number}")).collect();
        let end = Instant::now() + TIME_PER_BATCH * keys.len().div_ceil(BATCH_KEYS).max(10) as u32;
        for keys in keys.chunks(BATCH_KEYS) {
            let (value, ttl_ms) = (
                Some(Base64(vec![0; VALUE_BYTES])),
                Some((end - Instant::now()).as_millis() as u64 + 1),
            );
            let put = |key: &String| BatchOperation {
                op: Verb::Put,
                key: Some(key.clone()),
                value: value.clone(),
                ttl_ms,
                ..Default::default()
            };
            let results = self
                .routed
                .batch(&BatchRequest { atomic: false, ops: keys.iter().map(put).collect() }, None)
                .await?;
            ensure!(results.iter().all(|it| it.error.is_none()), "a key could not be written");
        }
        let (mut events, is_over) = (synced(&self.direct, "e/").await?, Cell::new(false));
        let follow = async {
            let mut latencies = Vec::new();
            for _ in &keys {
                next_key(&mut events).await?;
                latencies.push(
                    Instant::now()
                        .checked_duration_since(end)
                        .context("a key has expired early")?,
                );
            }
            is_over.set(true);
            Ok(latencies)
        };
        let probe = async || {
            let mut latencies = Vec::new();
            sleep_until(end).await;
            while !is_over.get() {
                let (started, key) = (Instant::now(), format!("p/{}", fastrand::u32(..)));
                self.direct.put(&key, vec![0; VALUE_BYTES], WriteOptions::default()).await?;
                latencies.push(started.elapsed());
            }
            anyhow::Ok(latencies)
        };
        let (expiries, some, others) = try_join3(follow, probe(), probe()).await?;
        Ok([self.row("expiry", expiries)?, self.row("put meanwhile", [some, others].concat())?])
    }

    fn row(&self, timed: &'static str, mut latencies: Vec<Duration>) -> Result<Row> {
        latencies.sort();
        let last =
            latencies.len().checked_sub(1).with_context(|| format!("no {timed} was timed"))?;
        let [p50_ms, p99_ms, max_ms] =
            [50, 99, 100].map(|it| rounded(latencies[last * it / 100].as_secs_f64() * 1e3));
        let rss_mib = rounded(self.servers.largest_resident_bytes()? as f64 / MIB);
        Ok(Row {
            partitions: self.partitions,
            timed,
            count: latencies.len(),
            p50_ms,
            p99_ms,
            max_ms,
            rss_mib,
        })
    }
}

/// The key of the next change.
async fn next_key(events: &mut Stream<Event>) -> Result<String> {
    loop {
        let event = timeout(PATIENCE, events.try_next()).await.context("an event is missing")??;
        if let Event::Put { key, .. } | Event::Delete { key, .. } =
            event.context("a watch has ended")?
        {
            return Ok(key);
        }
    }
}
