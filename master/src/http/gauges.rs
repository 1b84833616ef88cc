//! The gauges that are set when the metrics are read. They ask no other node, so a scrape answers at
//! once on the worst of days.

use metrics::{counter, gauge};
use parking_lot::Mutex;
use raftstore::NodeId;

use super::{Kind, data};
use crate::admin::{Checkup, Live};
use crate::condition::Condition;
use crate::exporter;
use crate::metadata::{Revision, View};
use crate::node::Node;

/// Each volume that is named is a series of its own, so a scrape names only so many.
const MAX_NAMED_VOLUMES: usize = 20;

/// A checkup visits every partition, so it is repeated only when its basis has changed.
static EXAMINED: Mutex<Option<Basis>> = Mutex::new(None);

/// What a checkup rests on.
#[derive(PartialEq)]
struct Basis {
    revision: Revision,
    voters: Vec<NodeId>,
    live: Live,
    /// This node's own.
    condition: Condition,
}

/// Makes the series of what has not happened yet, or a rate would miss the first time.
pub(crate) fn register() {
    gauge!("master_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    for name in [
        "master_http_refused_connections_total",
        "master_placements_total",
        "master_replicas_rebuilt_total",
        "master_set_aside_total",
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

/// Brings the gauges up to date, and returns the text of every series. It blocks.
pub(super) fn scrape(node: &Node) -> String {
    let (view, condition) = (node.metadata.view(), node.condition());
    let full = view.volumes.values().filter(|volume| volume.is_full());
    let stopped = node.readiness.replicas.borrow().as_ref().map_or(0, |pass| pass.stopped.len());
    let lagging = condition.behind.iter().map(|behind| behind.partitions.len()).sum::<usize>();
    gauge!("master_ready").set(u8::from(condition.obstacle.is_none()));
    gauge!("master_metadata_has_leader").set(u8::from(node.metadata.leader().is_some()));
    gauge!("master_volumes").set(view.volumes.len() as f64);
    gauge!("master_full_volumes").set(full.count() as f64);
    gauge!("master_moving_partitions").set(view.moving.len() as f64);
    gauge!("master_stopped_replicas").set(stopped as f64);
    gauge!("master_lagging_replicas").set(lagging as f64);
    gauge!("master_nodes").set(view.members().count() as f64);
    gauge!("master_live_nodes").set(node.heard_nodes().len() as f64);
    examine(node, &view, condition);
    exporter::measure_process();
    exporter::render() + &exporter::render_once(|| name_fragile_volumes(&view))
}

fn examine(node: &Node, view: &View, condition: Condition) {
    let mut examined = EXAMINED.lock();
    let (revision, voters, live) = (view.revision(), node.metadata.voters(), node.live(view));
    let basis = Basis { revision, voters, live, condition };
    if examined.as_ref() != Some(&basis) {
        let Basis { voters, live, condition, .. } = examined.insert(basis);
        let own = [(node.id(), Some(condition.clone()))].into();
        let checkup = Checkup::of(view, voters, node.metadata.leader().is_some(), live, &own);
        gauge!("master_partitions").set(checkup.partitions as f64);
        gauge!("master_under_replicated_partitions").set(checkup.lacking.len() as f64);
        gauge!("master_partitions_without_quorum").set(checkup.without_quorum.len() as f64);
        gauge!("master_failures_tolerated").set(checkup.failures_tolerated as f64);
    }
}

fn name_fragile_volumes(view: &View) {
    for volume in view.fragile_volumes().take(MAX_NAMED_VOLUMES) {
        let name = volume.settings.name.to_string();
        gauge!("master_fragile_volume_replicas", "volume" => name).set(volume.terms.replicas);
    }
}
