//! The load generator.
//!
//! At a fixed rate a proposal's latency runs from when it was due, not from when there was room to
//! send it, so a stall cannot hide the proposals that it held up. All proposals of a batch are timed
//! from when the first was due until the last is answered.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use hdrhistogram::Histogram;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::{sleep, sleep_until};

use crate::{Load, LoadReport, Refusal, System};

/// How long a call with a failed proposal still counts as outstanding, as a client's back-off would.
const BACK_OFF: Duration = Duration::from_millis(5);

/// Batches are made smaller until a node can have this many calls outstanding.
const LEAST_CALLS: usize = 4;

/// Makes a histogram for latencies in microseconds, precise to three significant figures.
pub fn latency_histogram() -> Histogram<u64> {
    Histogram::new(3).expect("three figures is a valid precision")
}

/// Picks partitions and commands for one node.
struct Chooser {
    partitions: Vec<u64>,
    /// The running sum of the partitions' weights. It is empty if all weights are equal.
    cumulative: Vec<f64>,
    /// This node's part of the whole cluster's load.
    share: f64,

    command_bytes: usize,
    random: fastrand::Rng,
}

impl Chooser {
    fn new(partitions: Vec<u64>, all: u64, load: &Load) -> Self {
        let weight = |partition: u64| ((partition + 1) as f64).powf(-load.skew);
        let mut sum = 0.0;
        let sums = partitions.iter().map(|&partition| {
            sum += weight(partition);
            sum
        });
        let cumulative = sums.filter(|_| load.skew > 0.0).collect();
        let share = sum / (0..all).map(weight).sum::<f64>();
        Self {
            partitions,
            cumulative,
            share,
            command_bytes: load.command_bytes,
            random: fastrand::Rng::new(),
        }
    }

    fn next(&mut self) -> (u64, Bytes) {
        let at = match self.cumulative.last() {
            None => self.random.usize(..self.partitions.len()),
            Some(total) => {
                let point = self.random.f64() * total;
                self.cumulative.partition_point(|sum| *sum < point)
            }
        };
        let mut command = vec![0; self.command_bytes];
        self.random.fill(&mut command);
        (self.partitions[at], command.into())
    }
}

/// The partitions of one call, and what became of the proposal to each.
enum Answers {
    One([u64; 1], [Result<(), Refusal>; 1]),
    Many(Vec<u64>, Vec<Result<(), Refusal>>),
}

impl Answers {
    fn iter(&self) -> impl Iterator<Item = (u64, Result<(), Refusal>)> {
        let (partitions, results) = match self {
            Self::One(partitions, results) => (&partitions[..], &results[..]),
            Self::Many(partitions, results) => (&partitions[..], &results[..]),
        };
        partitions.iter().copied().zip(results.iter().copied())
    }
}

pub(crate) async fn run(system: &impl System, partitions: u64, load: &Load) -> LoadReport {
    let mut chooser = Chooser::new(system.led(), partitions, load);
    // Rounding up gives every leader some load. The small subtraction keeps a floating-point error
    // from rounding an exact share up too.
    let places = (load.outstanding as f64 * chooser.share - 1e-6).ceil() as usize;
    let gap = load
        .rate
        .filter(|_| places > 0)
        .map(|rate| Duration::from_secs_f64(1.0 / (rate * chooser.share)));
    let mut report =
        LoadReport { per_second: vec![0; load.seconds as usize], ..LoadReport::default() };
    if places > 0 {
        (report.acknowledged, report.unknown) =
            (vec![0; partitions as usize], vec![0; partitions as usize]);
    }
    let mut latencies = latency_histogram();

    let mut due = Instant::now();
    let start = due + load.warm_up;
    let end = start + Duration::from_secs(load.seconds);
    let cpu = tokio::spawn(async move {
        sleep_until(start.into()).await;
        let before = cpu_time();
        sleep_until(end.into()).await;
        cpu_time() - before
    });

    // A node keeps several calls under way, or it would sit idle while each makes its round trip.
    let batch = load.batch.min(places / LEAST_CALLS).max(1);
    let (mut pending, mut unanswered) = (FuturesUnordered::new(), 0);
    let mut now = due;
    while now < end || !pending.is_empty() {
        while now < end && unanswered + batch <= places && due <= now {
            let sent = gap.map_or(now, |_| due);
            let overdue = gap.map_or(batch, |gap| 1 + (now - due).div_duration_f64(gap) as usize);
            let count = overdue.min(batch);
            due += gap.unwrap_or_default() * count as u32;
            unanswered += count;
            let call = if load.batch == 1 {
                let (partition, command) = chooser.next();
                let proposal = system.propose(partition, command);
                proposal.map(move |result| Answers::One([partition], [result])).left_future()
            } else {
                let commands: Vec<_> = (0..count).map(|_| chooser.next()).collect();
                let partitions = commands.iter().map(|(partition, _)| *partition).collect();
                let proposals = system.propose_batch(commands);
                proposals.map(|results| Answers::Many(partitions, results)).right_future()
            };
            pending.push(async move {
                let answers = call.await;
                if answers.iter().any(|(_, result)| result.is_err()) {
                    Box::pin(sleep(BACK_OFF)).await;
                }
                (sent, answers)
            });
        }
        let answered = if now < end && (places == 0 || unanswered + batch <= places) {
            let wake = if places == 0 { end } else { due };
            tokio::select! {
                biased;
                Some(answered) = pending.next() => Some(answered),
                () = sleep_until(wake.into()) => None,
            }
        } else {
            pending.next().await
        };
        now = Instant::now();
        let Some((sent, answers)) = answered else {
            continue;
        };
        let mut acknowledged = 0;
        for (partition, result) in answers.iter() {
            unanswered -= 1;
            match result {
                Ok(()) => {
                    report.acknowledged[partition as usize] += 1;
                    acknowledged += 1;
                }
                Err(Refusal::Unknown) => report.unknown[partition as usize] += 1,
                Err(Refusal::NotApplied) => report.refused += 1,
            }
        }
        if acknowledged > 0 && (start..end).contains(&now) {
            report.per_second[(now - start).as_secs() as usize] += acknowledged;
            let microseconds = (now - sent).as_micros() as u64;
            latencies.record_n(microseconds, acknowledged).expect("the histogram grows by itself");
        }
    }
    report.cpu = cpu.await.expect("reading a clock does not panic");
    report.latencies = latencies
        .iter_recorded()
        .map(|step| (step.value_iterated_to(), step.count_at_value()))
        .collect();
    report
}

pub(crate) fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("CPU time is not negative")
}
