//! CubeFS's routes for the cluster as a whole.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{ConnectInfo, State};
use itertools::Itertools;
use serde_json::{Map, Value, json};
use utoipa_axum::routes;

use super::envelope::{Answer, success};
use super::figures::{Activity, Disks, NODE_SET, date_and_time, ratio, volume_statistics};
use super::{Routes, best_knowledge, best_view};
use crate::admin::deadline;
use crate::http::parameters::Parameters;
use crate::metadata::{
    Change, FIRST_DATA_PARTITION, MAX_REPLICAS_PER_NODE, NodeRecord, Refusal, View, Zone,
};
use crate::node::Node;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(get))
        .routes(routes!(caller))
        .routes(routes!(node_settings))
        .routes(routes!(statistics))
        .routes(routes!(topology))
        .routes(routes!(list_zones))
        .routes(routes!(freeze))
}

/// The cluster, its nodes and its volumes. It answers without a quorum too
#[utoipa::path(get, path = "/admin/getCluster", operation_id = "adminGetCluster", tag = "views")]
async fn get(State(node): State<Arc<Node>>) -> Answer {
    let ((view, summary), activity) = (best_knowledge(&node).await, Activity::seen_by(&node));
    let (cluster, summary) = (view.cluster.as_ref().ok_or(Refusal::NotFounded)?, summary.as_ref());
    let voters = node.metadata.voters();
    let last_partition = Some(cluster.next_partition).filter(|&next| next > FIRST_DATA_PARTITION);
    success(json!({
        "Name": cluster.name,
        "CreateTime": date_and_time(cluster.created),
        "LeaderAddr": view.address(node.metadata.leader()),
        "DisableAutoAlloc": cluster.is_frozen,
        "Applied": node.metadata.partition().applied_index().0,
        "MaxDataPartitionID": last_partition.map_or(0, |next| next.0 - 1),
        "MaxMetaPartitionID": 0,
        "MaxMetaNodeID": 0,
        // CubeFS's client needs the object, even when the disks are not known.
        "DataNodeStatInfo": summary.map_or(json!({}), |summary| Disks::of(view.members(), summary).statistics()),
        "MetaNodeStatInfo": Disks::default().statistics(),
        "VolStatInfo": view.volumes.values().map(|volume| volume_statistics(volume, summary)).collect_vec(),
        "BadPartitionIDs": leaving_replicas(&view),
        "MasterNodes": activity.rows(view.members().filter(|member| voters.contains(&member.id))),
        "DataNodes": activity.rows(view.listed()),
        "MetaNodes": [],
    }))
}

/// For each node, the partitions that are moving off it.
fn leaving_replicas(view: &View) -> Vec<Value> {
    let mut by_node: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for placed in view.moving.iter().filter_map(|&id| view.partition(id)) {
        for &node in placed.settled_nodes().iter().filter(|node| !placed.nodes().contains(node)) {
            by_node.entry(view.address(Some(node))).or_default().push(placed.id().0);
        }
    }
    by_node
        .into_iter()
        .map(|(address, ids)| json!({ "Path": address, "PartitionIDs": ids }))
        .collect()
}

/// The cluster's name, and the caller's IP address
#[utoipa::path(get, path = "/admin/getIp", operation_id = "adminGetIp", tag = "views")]
async fn caller(
    State(node): State<Arc<Node>>,
    ConnectInfo(client): ConnectInfo<SocketAddr>,
) -> Answer {
    success(
        json!({ "Cluster": node.seat.cluster_name, "Ip": client.ip().to_canonical(), "EbsAddr": "" }),
    )
}

/// CubeFS's settings for nodes. Only the cap on replicas applies here, and 0 is its word for unset
#[utoipa::path(
    method(get, post),
    path = "/admin/getNodeInfo",
    operation_id = "adminGetNodeInfo",
    tag = "views"
)]
async fn node_settings() -> Answer {
    success(json!({
        "maxDpCntLimit": MAX_REPLICAS_PER_NODE.to_string(),
        "maxMpCntLimit": "0",
        "batchCount": "0",
        "markDeleteRate": "0",
        "deleteWorkerSleepMs": "0",
        "autoRepairRate": "0",
        "dpMaxRepairErrCnt": "0",
        "loadFactor": "0",
    }))
}

fn zones(view: &View) -> BTreeMap<&Zone, Vec<&NodeRecord>> {
    view.listed().into_group_map_by(|node| &node.zone).into_iter().collect()
}

/// The disks of the cluster, and of each zone
#[utoipa::path(get, path = "/cluster/stat", operation_id = "adminClusterStat", tag = "views")]
async fn statistics(State(node): State<Arc<Node>>) -> Answer {
    let view = node.metadata.current_view(deadline()).await?;
    let (summary, activity) = (node.metadata.summary(deadline()).await?, Activity::seen_by(&node));
    let of_nodes = |nodes: &[&NodeRecord]| {
        let Disks { total_bytes, used_bytes } = Disks::of(nodes.iter().copied(), &summary);
        let two_places = |figure: f64| (figure * 100.0).round() / 100.0;
        json!({
            "TotalGB": two_places(ratio(total_bytes, 1 << 30)),
            "UsedGB": two_places(ratio(used_bytes, 1 << 30)),
            "AvailGB": two_places(ratio(total_bytes - used_bytes, 1 << 30)),
            "UsedRatio": two_places(ratio(used_bytes, total_bytes)),
            "TotalNodes": nodes.len(),
            "WritableNodes": nodes.iter().filter(|node| activity.is_writable(node)).count(),
        })
    };
    let zones = zones(&view).into_iter().map(|(zone, nodes)| {
        (
            zone.to_string(),
            json!({ "DataNodeStat": of_nodes(&nodes), "MetaNodeStat": of_nodes(&[]) }),
        )
    });
    success(json!({
        "DataNodeStatInfo": Disks::of(view.members(), &summary).statistics(),
        "MetaNodeStatInfo": Disks::default().statistics(),
        "ZoneStatInfo": zones.collect::<Map<_, _>>(),
    }))
}

fn zone_status(nodes: &[&NodeRecord], activity: &Activity) -> &'static str {
    if nodes.iter().any(|node| activity.is_active(node)) { "available" } else { "unavailable" }
}

/// The zones, and whether each has an active node. It answers without a quorum too
#[utoipa::path(get, path = "/zone/list", operation_id = "getAllZones", tag = "views")]
async fn list_zones(State(node): State<Arc<Node>>) -> Answer {
    let (view, activity) = (best_view(&node).await, Activity::seen_by(&node));
    let row = |(zone, nodes): (_, Vec<_>)| json!({ "Name": zone, "Status": zone_status(&nodes, &activity) });
    success(zones(&view).into_iter().map(row).collect_vec())
}

/// The zones and their nodes. It answers without a quorum too
#[utoipa::path(get, path = "/topo/get", operation_id = "getTopologyView", tag = "views")]
async fn topology(State(node): State<Arc<Node>>) -> Answer {
    let (view, activity) = (best_view(&node).await, Activity::seen_by(&node));
    let zones = zones(&view).into_iter().map(|(zone, nodes)| {
        json!({
            "Name": zone,
            "Status": zone_status(&nodes, &activity),
            "NodeSet": { NODE_SET.to_string(): {
                "DataNodeLen": nodes.len(),
                "MetaNodeLen": 0,
                "DataNodes": activity.rows(nodes),
                "MetaNodes": [],
            }},
        })
    });
    success(json!({ "Zones": zones.collect_vec() }))
}

/// Stop or resume the creation of volumes, and balancing. Repair and draining go on
#[utoipa::path(method(get, post), path = "/cluster/freeze", operation_id = "adminClusterFreeze", tag = "admin",
    params(("enable" = bool, Query)))]
async fn freeze(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let is_frozen = parameters.required("enable")?;
    node.commit(Change::SetFrozen(is_frozen)).await?;
    success(if is_frozen { "the cluster is frozen" } else { "the cluster is not frozen" })
}
