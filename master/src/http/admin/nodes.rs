//! The routes that show, add, replace and remove nodes.

use std::collections::BTreeMap;
use std::time::SystemTime;

use itertools::Itertools;
use raftstore_api::nodes::*;
use raftstore_api::{NoParameters, NodeName, NodeNumber};

use super::figures::{Activity, NODE_SET, ratio};
use super::{Answer, Context, Routes, best_view, best_view_and_summary, parameters};
use crate::base::deadline::Deadline;
use crate::http::parameters::BadParameter;
use crate::service::admin::find_node;
use crate::service::status::reasons_not_to_stop;
use crate::state::metadata::{Gauges, MAX_REPLICAS_PER_NODE, Stage};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(parameters(LIST, list))
        .routes(parameters(GET, get))
        .routes(parameters(SETTINGS, settings))
        .routes(parameters(SAFE_TO_STOP, safe_to_stop))
        .routes(parameters(ADD, add))
        .routes(parameters(REPLACE, replace))
        .routes(parameters(REMOVE, remove))
        .routes(parameters(KEEP, keep))
}

fn node_name(WhichNode { addr, id }: WhichNode) -> Result<NodeName, BadParameter> {
    match (addr, id) {
        (Some(address), None) => Ok(NodeName::Address(address)),
        (None, Some(number)) => Ok(NodeName::Number(number)),
        _ => Err(BadParameter::new("addr", "give either it or id")),
    }
}

async fn list(app: Context, _: NoParameters) -> Answer<Vec<NodeRow>> {
    let view = best_view(&app.node).await;
    Ok(Activity::seen_by(&app.node).rows(view.listed()))
}

async fn get(app: Context, which: WhichNode) -> Answer<NodeInfo> {
    let name = node_name(which)?;
    let ((view, summary), activity) =
        (best_view_and_summary(&app.node).await, Activity::seen_by(&app.node));
    let record = find_node(&view, &name)?;
    let (disk, age) =
        summary.and_then(|mut summary| summary.nodes.remove(&record.number())).unzip();
    let (disk, reported) = (disk.as_ref(), age.map(|age| SystemTime::now() - age));
    let held = view.partitions().filter(|placed| placed.involved().contains(&record.id));
    let partitions = held.map(|placed| placed.id().0).collect_vec();
    let has_room = partitions.len() < MAX_REPLICAS_PER_NODE as usize;
    Ok(NodeInfo {
        id: record.number(),
        addr: record.address.clone(),
        zone: record.zone.clone(),
        total_weight: disk.map(|disk| disk.total_bytes),
        used_weight: disk.map(Gauges::used_bytes),
        available_space: disk.map(|disk| disk.free_bytes),
        usage_ratio: disk.map(|disk| ratio(disk.used_bytes(), disk.total_bytes)),
        report_time: reported.map(|time| humantime::format_rfc3339_millis(time).to_string()),
        is_active: activity.is_active(record),
        is_write_able: activity.is_writable(record),
        to_be_offline: record.stage == Stage::Leaving,
        can_alloc_partition: activity.is_writable(record) && has_room,
        max_replicas: MAX_REPLICAS_PER_NODE,
        data_partition_count: partitions.len(),
        persistence_data_partitions: partitions,
        node_set: NODE_SET,
        raft_heartbeat_port: record.address.port().to_owned(),
        raft_replica_port: record.address.port().to_owned(),
    })
}

/// Shows CubeFS's node settings. Only the limit on replicas has a meaning here, and the rest are 0.
async fn settings(_: Context, _: NoParameters) -> Answer<BTreeMap<String, String>> {
    const UNSET: [&str; 7] = [
        "maxMpCntLimit",
        "batchCount",
        "markDeleteRate",
        "deleteWorkerSleepMs",
        "autoRepairRate",
        "dpMaxRepairErrCnt",
        "loadFactor",
    ];
    let all =
        UNSET.map(|name| (name, 0)).into_iter().chain([("maxDpCntLimit", MAX_REPLICAS_PER_NODE)]);
    Ok(all.map(|(name, value)| (name.to_owned(), value.to_string())).collect())
}

async fn safe_to_stop(app: Context, which: WhichNode) -> Answer<SafeToStop> {
    let name = node_name(which)?;
    let view = app.node.metadata.current_view(Deadline::standard()).await?;
    let record = find_node(&view, &name)?;
    let reasons = reasons_not_to_stop(&app.status, &view, record.id).await;
    Ok(SafeToStop { id: record.number(), safe: reasons.is_empty(), reasons })
}

async fn add(app: Context, AddNode { addr, zone_name }: AddNode) -> Answer<NodeNumber> {
    let number = app.nodes.expect(addr, zone_name.clone().unwrap_or_default()).await?;
    // `expect` leaves a known node as it is, so a request for another zone has had no effect.
    if let (Some(zone), Some(known)) = (zone_name, app.node.metadata.view().nodes.get(&number))
        && zone != known.zone
    {
        let problem = format!("node {number} has that address, and is in zone {}", known.zone);
        return Err(BadParameter::new("zoneName", problem).into());
    }
    Ok(number)
}

async fn replace(app: Context, ReplaceNode { addr, id, force }: ReplaceNode) -> Answer<String> {
    let number =
        app.nodes.replace(&node_name(WhichNode { addr, id })?, force == Some(true)).await?;
    Ok(format!("node {number} may now join with an empty data folder"))
}

async fn remove(app: Context, which: WhichNode) -> Answer<String> {
    let number = app.nodes.remove(&node_name(which)?).await?;
    Ok(format!("node {number} is being drained, and is then removed"))
}

async fn keep(app: Context, which: WhichNode) -> Answer<String> {
    Ok(format!("node {} stays", app.nodes.keep(&node_name(which)?).await?))
}
