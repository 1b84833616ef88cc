//! The gauges that are set when the metrics are read. They ask no other node, so a scrape answers at
//! once on the worst of days.

use metrics::{counter, gauge};
use parking_lot::Mutex;
use raftstore::NodeId;
use tokio::task::block_in_place;

use super::{Kind, data};
use crate::admin::{Checkup, Live};
use crate::metadata::{Revision, View};
use crate::node::Node;

/// What the last checkup rested on: the metadata, its voters and the live nodes. A checkup visits
/// every partition, so it is repeated only when one of those has changed.
static EXAMINED: Mutex<Option<(Revision, Vec<NodeId>, Live)>> = Mutex::new(None);

/// Makes the series of what has not happened yet, or a rate would miss the first time.
pub(crate) fn register() {
    gauge!("master_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    for name in [
        "master_http_refused_connections_total",
        "master_placements_total",
        "master_replicas_rebuilt_total",
        "master_store_flushes_total",
        "master_store_reopenings_total",
    ] {
        counter!(name).increment(0);
    }
    counter!("master_snapshots_restored_total", "machine" => "metadata").increment(0);
    for engine in ["sled", "memory"] {
        counter!("master_snapshots_restored_total", "machine" => "keys", "engine" => engine)
            .increment(0);
    }
    Kind::OF_THE_CLUSTER.into_iter().for_each(|kind| kind.counter().increment(0));
    data::register_latencies();
}

pub(super) fn refresh(node: &Node) {
    let view = node.metadata.view();
    let full = view.volumes.values().filter(|volume| volume.is_full());
    let stopped = node.readiness.replicas.borrow().as_ref().map_or(0, |pass| pass.stopped.len());
    gauge!("master_ready").set(u8::from(node.obstacle().is_none()));
    gauge!("master_metadata_has_leader").set(u8::from(node.metadata.leader().is_some()));
    gauge!("master_volumes").set(view.volumes.len() as f64);
    gauge!("master_full_volumes").set(full.count() as f64);
    gauge!("master_moving_partitions").set(view.moving.len() as f64);
    gauge!("master_stopped_replicas").set(stopped as f64);
    gauge!("master_nodes").set(view.members().count() as f64);
    gauge!("master_live_nodes").set(node.heard_nodes().len() as f64);
    block_in_place(|| examine(node, &view));
}

fn examine(node: &Node, view: &View) {
    let mut examined = EXAMINED.lock();
    let basis = (view.revision(), node.metadata.voters(), node.live(view));
    if examined.as_ref() != Some(&basis) {
        let (_, voters, live) = examined.insert(basis);
        let checkup = Checkup::of(view, voters, live, None);
        gauge!("master_partitions").set(checkup.partitions as f64);
        gauge!("master_under_replicated_partitions").set(checkup.lacking.len() as f64);
        gauge!("master_partitions_without_quorum").set(checkup.without_quorum.len() as f64);
        gauge!("master_failures_tolerated").set(checkup.failures_tolerated as f64);
    }
}
