//! The routes that show, add, replace and remove nodes.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use itertools::Itertools;
use serde_json::json;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::envelope::{Answer, success};
use super::figures::{Activity, NODE_SET, ratio};
use super::{Routes, best_knowledge, best_view};
use crate::admin::{NodeName, deadline};
use crate::http::parameters::{BadParameter, Parameters};
use crate::metadata::{Gauges, MAX_REPLICAS_PER_NODE, Stage, Zone};
use crate::node::Node;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list))
        .routes(routes!(get))
        .routes(routes!(safe_to_stop))
        .routes(routes!(add))
        .routes(routes!(replace))
        .routes(routes!(decommission))
        .routes(routes!(cancel_decommission))
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes")]
struct WhichNode {
    /// The node's host:port
    addr: Option<String>,
    /// The node's id, in place of addr
    id: Option<u64>,
}

fn node_name(parameters: &Parameters) -> Result<NodeName, BadParameter> {
    match (parameters.optional("addr")?, parameters.optional("id")?) {
        (Some(address), None) => Ok(NodeName::Address(address)),
        (None, Some(number)) => Ok(NodeName::Number(number)),
        _ => Err(BadParameter::new("addr", "give either it or id")),
    }
}

/// Every node. It answers without a quorum too
#[utoipa::path(
    get,
    path = "/admin/cluster/getAllDataNodes",
    operation_id = "adminGetClusterDataNodes",
    tag = "views"
)]
async fn list(State(node): State<Arc<Node>>) -> Answer {
    let view = best_view(&node).await;
    success(Activity::seen_by(&node).rows(view.listed()))
}

/// One node, with its disk and the partitions that are placed on it
#[utoipa::path(
    get,
    path = "/dataNode/get",
    operation_id = "getDataNode",
    tag = "views",
    params(WhichNode)
)]
async fn get(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let name = node_name(&parameters)?;
    let ((view, summary), activity) = (best_knowledge(&node).await, Activity::seen_by(&node));
    let record = name.find(&view)?;
    let (disk, age) =
        summary.and_then(|mut summary| summary.nodes.remove(&record.number())).unzip();
    let (disk, reported) = (disk.as_ref(), age.map(|age| SystemTime::now() - age));
    let held = view.partitions().filter(|placed| placed.involved().contains(&record.id));
    let partitions = held.map(|placed| placed.id().0).collect_vec();
    let has_room = partitions.len() < MAX_REPLICAS_PER_NODE as usize;
    success(json!({
        "ID": record.number(),
        "Addr": record.address,
        "Zone": record.zone,
        "TotalWeight": disk.map(|disk| disk.total_bytes),
        "UsedWeight": disk.map(Gauges::used_bytes),
        "AvailableSpace": disk.map(|disk| disk.free_bytes),
        "UsageRatio": disk.map(|disk| ratio(disk.used_bytes(), disk.total_bytes)),
        "ReportTime": reported.map(|time| humantime::format_rfc3339_millis(time).to_string()),
        "IsActive": activity.is_active(record),
        "IsWriteAble": activity.is_writable(record),
        "ToBeOffline": record.stage == Stage::Leaving,
        "CanAllocPartition": activity.is_writable(record) && has_room,
        "maxDpCntLimit": MAX_REPLICAS_PER_NODE,
        "DataPartitionCount": partitions.len(),
        "PersistenceDataPartitions": partitions,
        "NodeSetID": NODE_SET,
        "RaftHeartbeatPort": record.address.port(),
        "RaftReplicaPort": record.address.port(),
    }))
}

/// Whether every partition and the metadata group have a caught-up quorum without a node
#[utoipa::path(
    get,
    path = "/dataNode/safeToStop",
    operation_id = "safeToStopDataNode",
    tag = "admin",
    params(WhichNode)
)]
async fn safe_to_stop(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let name = node_name(&parameters)?;
    let view = node.metadata.current_view(deadline()).await?;
    let record = name.find(&view)?;
    let reasons = node.reasons_not_to_stop(&view, record.id).await;
    success(json!({ "ID": record.number(), "Safe": reasons.is_empty(), "Reasons": reasons }))
}

/// The id of the node at an address. A new one is expected to join with that id
#[utoipa::path(method(get, post), path = "/dataNode/add", operation_id = "addDataNode", tag = "admin",
    params(("addr" = String, Query), ("zoneName" = Option<String>, Query)))]
async fn add(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let zone: Option<Zone> = parameters.optional("zoneName")?;
    let number =
        node.expect_node(parameters.required("addr")?, zone.clone().unwrap_or_default()).await?;
    // A node that was known already has been left as it is.
    if let (Some(zone), Some(known)) = (zone, node.metadata.view().nodes.get(&number))
        && zone != known.zone
    {
        let problem = format!("node {number} has that address, and is in zone {}", known.zone);
        return Err(BadParameter::new("zoneName", problem).into());
    }
    success(number)
}

/// Give a node's disk up, so that an empty folder may join with its id
#[utoipa::path(method(get, post), path = "/dataNode/replace", operation_id = "replaceDataNode", tag = "admin",
    params(WhichNode, ("force" = Option<bool>, Query, description = "Even if a partition has no quorum without it")))]
async fn replace(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let force = parameters.optional("force")?.unwrap_or(false);
    let number = node.replace_node(&node_name(&parameters)?, force).await?;
    success(format!("node {number} may now join with an empty data folder"))
}

/// Start to move everything off a node, which is then removed
#[utoipa::path(
    method(get, post),
    path = "/dataNode/decommission",
    operation_id = "decommissionDataNode",
    tag = "admin",
    params(WhichNode)
)]
async fn decommission(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let number = node.remove_node(&node_name(&parameters)?).await?;
    success(format!("node {number} is being drained, and is then removed"))
}

/// Keep a node that is being drained
#[utoipa::path(
    method(get, post),
    path = "/dataNode/cancelDecommission",
    operation_id = "cancelDecommissionDataNode",
    tag = "admin",
    params(WhichNode)
)]
async fn cancel_decommission(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    success(format!("node {} stays", node.keep_node(&node_name(&parameters)?).await?))
}
