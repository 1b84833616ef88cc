//! The gauges that are set when the metrics are scraped.
//!
//! They ask no other node, so a scrape answers at once even when the rest of the cluster is down.

use std::sync::Arc;

use metrics::{counter, gauge};
use parking_lot::Mutex;
use raftstore::NodeId;

use super::{ClusterHealth, Condition, LocalStatus};
use crate::base::telemetry::Telemetry;
use crate::node::peers::{Live, Peers};
use crate::node::{Metadata, Node, ReconcileStatus};
use crate::state::metadata::{Revision, View};

/// The most volumes that a scrape names. Each one is a series of its own.
const MAX_NAMED_VOLUMES: usize = 20;

/// The inputs from which the gauges of cluster health were last computed.
#[derive(PartialEq)]
struct HealthInputs {
    revision: Revision,
    voters: Vec<NodeId>,
    live: Live,
    /// This node's own condition. The other nodes are not asked for theirs.
    condition: Condition,
}

/// Sets the build's version, and creates the counters of rare events at 0. Otherwise a rate over such a
/// counter would miss its first event.
pub(crate) fn register_metrics() {
    gauge!("master_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    for name in [
        "master_hand_overs_called_off_total",
        "master_http_refused_connections_total",
        "master_metadata_flushes_total",
        "master_partitions_differing_total",
        "master_partitions_verified_total",
        "master_placements_total",
        "master_replicas_rebuilt_total",
        "master_set_aside_total",
        "master_store_flushes_total",
        "master_store_throttled_writes_total",
        "master_transactions_overdue_total",
    ] {
        counter!(name).increment(0);
    }
    ["master_lock_waiters", "master_watchers"].into_iter().for_each(|name| gauge!(name).set(0));
    counter!("master_snapshots_restored_total", "machine" => "metadata").increment(0);
    for kind in ["split", "merge"] {
        counter!("master_hand_overs_total", "kind" => kind).increment(0);
    }
    for engine in ["disk", "memory"] {
        counter!("master_snapshots_restored_total", "machine" => "keys", "engine" => engine)
            .increment(0);
    }
}

/// Sets the gauges that describe the cluster, and renders all metrics.
pub(crate) struct ScrapeGauges {
    metadata: Metadata,
    peers: Peers,
    reconciled: ReconcileStatus,
    telemetry: Telemetry,
    local: Arc<LocalStatus>,
    /// Computing cluster health visits every partition, so it is repeated only when this has changed.
    examined: Mutex<Option<HealthInputs>>,
}

impl ScrapeGauges {
    pub(crate) fn new(node: &Node, local: Arc<LocalStatus>) -> Self {
        Self {
            metadata: node.metadata.clone(),
            peers: node.peers.clone(),
            reconciled: node.reconciled.clone(),
            telemetry: node.telemetry.clone(),
            local,
            examined: Mutex::default(),
        }
    }

    /// Brings the gauges up to date, and returns the text of every series. It blocks.
    pub(crate) fn scrape(&self) -> String {
        let (view, condition) = (self.metadata.view(), self.local.condition());
        let full = view.volumes.values().filter(|volume| volume.is_full());
        let stopped = self.reconciled.last().as_ref().map_or(0, |pass| pass.stopped.len());
        let lagging = condition.behind.iter().map(|behind| behind.partitions.len()).sum::<usize>();
        gauge!("master_ready").set(u8::from(condition.obstacle.is_none()));
        gauge!("master_metadata_has_leader").set(u8::from(self.metadata.leader().is_some()));
        gauge!("master_volumes").set(view.volumes.len() as f64);
        gauge!("master_full_volumes").set(full.count() as f64);
        gauge!("master_moving_partitions").set(view.moving.len() as f64);
        gauge!("master_stopped_replicas").set(stopped as f64);
        gauge!("master_lagging_replicas").set(lagging as f64);
        gauge!("master_nodes").set(view.members().count() as f64);
        gauge!("master_live_nodes").set(self.peers.heard().len() as f64);
        self.examine(&view, condition);
        self.telemetry.render(|| name_fragile_volumes(&view))
    }

    /// Sets the gauges of cluster health, unless their inputs are the same as last time.
    fn examine(&self, view: &View, condition: Condition) {
        let mut examined = self.examined.lock();
        let (revision, voters, live) =
            (view.revision(), self.metadata.voters(), self.peers.live(view));
        let basis = HealthInputs { revision, voters, live, condition };
        if examined.as_ref() != Some(&basis) {
            let HealthInputs { voters, live, condition, .. } = examined.insert(basis);
            let own = [(self.peers.own_id(), Some(condition.clone()))].into();
            let health =
                ClusterHealth::of(view, voters, self.metadata.leader().is_some(), live, &own);
            gauge!("master_partitions").set(health.partitions as f64);
            gauge!("master_under_replicated_partitions").set(health.lacking.len() as f64);
            gauge!("master_partitions_without_quorum").set(health.without_quorum.len() as f64);
            gauge!("master_failures_tolerated").set(health.failures_tolerated as f64);
        }
    }
}

/// Sets a gauge for each of the first volumes that ask for too few replicas to bear a failure.
fn name_fragile_volumes(view: &View) {
    for volume in view.fragile_volumes().take(MAX_NAMED_VOLUMES) {
        let name = volume.settings.name.to_string();
        gauge!("master_fragile_volume_replicas", "volume" => name).set(volume.limits.replicas);
    }
}
