//! The few of a node's metrics that the status page plots. They are read from the exporter's text, so
//! the request path pays nothing more for them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::exporter;
use crate::timestamp::Timestamp;

/// How many samples took at most so many seconds, with the bounds as Prometheus writes them.
type Buckets = BTreeMap<String, u64>;

/// Counts since the node started. The page takes their differences.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Traffic {
    /// By the node's own clock.
    at_ms: Timestamp,
    proposals: u64,
    requests: Buckets,
    syncs: Buckets,
}

impl Traffic {
    pub(super) fn so_far() -> Self {
        Self { at_ms: Timestamp::now(), ..Self::read(&exporter::render()) }
    }

    /// Series that differ only in other labels are added up.
    fn read(metrics: &str) -> Self {
        let mut traffic = Self::default();
        for (series, count) in metrics.lines().filter_map(|line| line.rsplit_once(' ')) {
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            let bound = labels.split(',').find_map(|label| label.strip_prefix("le=\""));
            let total = match (name, bound.map(|bound| bound.trim_end_matches(['"', '}']))) {
                ("raftstore_proposals_total", _) => &mut traffic.proposals,
                ("master_key_request_seconds_bucket", Some(bound)) => {
                    traffic.requests.entry(bound.to_owned()).or_default()
                }
                ("raftstore_wal_sync_seconds_bucket", Some(bound)) => {
                    traffic.syncs.entry(bound.to_owned()).or_default()
                }
                _ => continue,
            };
            *total += count.parse::<u64>().unwrap_or_default();
        }
        traffic
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_added_up_over_operations() {
        let traffic = Traffic::read(
            "# TYPE raftstore_proposals_total counter\n\
             raftstore_proposals_total 7\n\
             master_key_request_seconds_bucket{operation=\"get\",le=\"0.5\"} 1\n\
             master_key_request_seconds_bucket{operation=\"put\",le=\"0.5\"} 2\n\
             master_key_request_seconds_count{operation=\"put\"} 2\n\
             raftstore_wal_sync_seconds_bucket{le=\"+Inf\"} 4\n",
        );
        let (requests, syncs) = ([("0.5".into(), 3)].into(), [("+Inf".into(), 4)].into());
        assert_eq!(traffic, Traffic { at_ms: Timestamp(0), proposals: 7, requests, syncs });
    }
}
