//! A recorder that keeps only the three series that the status page plots.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};
use serde::{Deserialize, Serialize};

use super::BUCKET_SECONDS;
use crate::base::timestamp::Timestamp;

/// A cumulative histogram. It maps each bound, in seconds, to the number of samples that took at most
/// that long. The highest bound is `+Inf`.
type Buckets = BTreeMap<String, u64>;

/// A node's counts since it started. The status page plots the differences between readings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Traffic {
    /// When the counts were read, by the node's own clock.
    at_ms: Timestamp,
    proposals: u64,
    requests: Buckets,
    syncs: Buckets,
}

/// The recorder behind [`Traffic`]. Series that differ only in their labels share one count, and clones
/// of the recorder share all counts.
#[derive(Clone, Default)]
pub(super) struct TrafficRecorder {
    proposals: Arc<AtomicU64>,
    requests: Arc<Latencies>,
    syncs: Arc<Latencies>,
}

/// The number of samples in each bucket. One extra counter holds the samples above the last bound.
#[derive(Default)]
struct Latencies([AtomicU64; BUCKET_SECONDS.len() + 1]);

impl TrafficRecorder {
    pub(super) fn read(&self) -> Traffic {
        let (requests, syncs) = (self.requests.read(), self.syncs.read());
        Traffic {
            at_ms: Timestamp::now(),
            proposals: self.proposals.load(Relaxed),
            requests,
            syncs,
        }
    }
}

impl Latencies {
    fn read(&self) -> Buckets {
        let bounds = BUCKET_SECONDS.iter().map(f64::to_string).chain(["+Inf".to_owned()]);
        let totals = self.0.iter().scan(0, |total, count| {
            *total += count.load(Relaxed);
            Some(*total)
        });
        bounds.zip(totals).collect()
    }
}

impl HistogramFn for Latencies {
    fn record(&self, seconds: f64) {
        self.0[BUCKET_SECONDS.partition_point(|&bound| bound < seconds)].fetch_add(1, Relaxed);
    }
}

impl Recorder for TrafficRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata) -> Counter {
        match key.name() {
            "raftstore_proposals_total" => Counter::from_arc(Arc::clone(&self.proposals)),
            _ => Counter::noop(),
        }
    }

    fn register_gauge(&self, _: &Key, _: &Metadata) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, key: &Key, _: &Metadata) -> Histogram {
        match key.name() {
            "master_key_request_seconds" => Histogram::from_arc(Arc::clone(&self.requests)),
            "raftstore_wal_sync_seconds" => Histogram::from_arc(Arc::clone(&self.syncs)),
            _ => Histogram::noop(),
        }
    }
}

#[cfg(test)]
mod tests {
    use metrics::{counter, histogram};

    use super::*;

    #[test]
    fn buckets_are_cumulative_and_added_up_over_operations() {
        let recorder = TrafficRecorder::default();
        metrics::with_local_recorder(&recorder, || {
            counter!("raftstore_proposals_total").increment(7);
            counter!("raftstore_elections_total").increment(1);
            histogram!("master_key_request_seconds", "operation" => "get").record(0.2);
            histogram!("master_key_request_seconds", "operation" => "put").record(0.3);
            histogram!("raftstore_wal_sync_seconds").record(6.0);
        });
        let Traffic { proposals, requests, syncs, .. } = recorder.read();
        assert_eq!(proposals, 7);
        assert_eq!(["0.1", "0.2", "0.5", "+Inf"].map(|bound| requests[bound]), [0, 1, 2, 2]);
        assert_eq!(["5", "+Inf"].map(|bound| syncs[bound]), [0, 1]);
    }
}
