//! The routes that show one partition, and place it by hand.

use std::sync::Arc;

use axum::extract::State;
use itertools::Itertools;
use raftstore::{NodeId, PartitionId};
use serde_json::{Map, json};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::envelope::{Answer, success};
use super::figures::{Found, NODE_SET, UNAVAILABLE, number, unix_seconds_ago};
use super::volumes::named_volume;
use super::{Routes, best_knowledge, brief};
use crate::admin::{Code, NodeName, Relocation, find_partition};
use crate::http::parameters::{BadParameter, Parameters};
use crate::metadata::{Id, NodeNumber};
use crate::node::Node;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(get))
        .routes(routes!(discarded))
        .routes(routes!(create))
        .routes(routes!(decommission))
        .routes(routes!(change_leader))
        .routes(routes!(add_replica))
        .routes(routes!(delete_replica))
        .routes(routes!(get_meta))
        .routes(routes!(change_meta_leader))
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes")]
struct WhichReplica {
    /// The partition
    id: u64,
    /// The node's host:port
    addr: String,
}

fn partition_id(parameters: &Parameters) -> Result<PartitionId, BadParameter> {
    parameters.required("id").map(PartitionId)
}

fn replica(parameters: &Parameters) -> Result<(PartitionId, NodeName), BadParameter> {
    Ok((partition_id(parameters)?, NodeName::Address(parameters.required("addr")?)))
}

/// One partition, with its members and its leader. It answers without a quorum too
#[utoipa::path(get, path = "/dataPartition/get", operation_id = "adminGetDataPartition", tag = "views",
    params(("id" = u64, Query), ("name" = Option<String>, Query, description = "The volume that must hold it")))]
async fn get(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let id = partition_id(&parameters)?;
    let (view, summary) = best_knowledge(&node).await;
    let placed = find_partition(&view, id)?;
    let volume = placed.volume;
    if parameters.text("name").is_some_and(|name| name != volume.settings.name.as_str()) {
        return Code::NoPartition
            .refuse(format!("data partition not exists: partition {id} is another volume's"));
    }
    let (found, live) =
        (Found::new(placed, node.ask_leader(placed, brief()).await), node.live(&view));
    let sizes = match summary {
        Some(_) => node.metadata.sizes(id, brief()).await.ok(),
        None => None,
    };
    let report = |member| summary.as_ref()?.nodes.get(&view.member(member)?.number());
    let reported = |member| report(member).map(|(_, age)| unix_seconds_ago(*age));
    let works = |member| {
        live.has(member)
            && report(member).is_none_or(|(gauges, _)| !gauges.stopped.contains(&Id(id)))
    };
    let record = |&member: &NodeId| view.nodes.get(&NodeNumber::of(member));
    let peers = found.members.iter().filter_map(record).map(|peer| {
        let port = peer.address.port();
        json!({ "id": peer.number(), "addr": peer.address, "raftHeartbeat": port, "raftReplica": port })
    });
    let replicas = found.members.iter().map(|&member| {
        let sizes = sizes.as_ref().filter(|_| report(member).is_some());
        json!({
            "Addr": view.address(Some(member)),
            "NodeID": number(Some(member)),
            "IsLeader": found.leader == Some(member),
            "Status": if works(member) { found.status } else { UNAVAILABLE },
            "ReportTime": reported(member),
            "UsedSize": sizes.map(|sizes| sizes.get(&NodeNumber::of(member)).copied().unwrap_or(0)),
        })
    });
    let missing = found.members.iter().filter(|&&member| !works(member));
    let missing =
        missing.map(|&member| (view.address(Some(member)).to_owned(), json!(reported(member))));
    success(json!({
        "PartitionID": id.0,
        "VolName": volume.settings.name,
        "VolID": volume.id,
        "ReplicaNum": view.size().replicas_keeping(volume.terms.replicas, placed.nodes().len()),
        "Status": found.status,
        "IsRecover": placed.journey().is_some(),
        "IsPinned": placed.is_pinned(),
        "LeaderAddr": view.address(found.leader),
        "Hosts": found.hosts(&view),
        "Zones": found.members.iter().filter_map(record).map(|member| &member.zone).collect_vec(),
        "NodeSets": vec![NODE_SET; found.members.len()],
        "Peers": peers.collect_vec(),
        "Replicas": replicas.collect_vec(),
        "MissingNodes": missing.collect::<Map<_, _>>(),
    }))
}

/// The discarded partitions: none, since a partition is given up only with its volume
#[utoipa::path(
    get,
    path = "/admin/getDiscardDp",
    operation_id = "adminGetDiscardDp",
    tag = "views"
)]
async fn discarded() -> Answer {
    success(json!({ "DiscardDps": [] }))
}

/// Always refused: a volume's partition count is fixed
#[utoipa::path(method(get, post), path = "/dataPartition/create", operation_id = "adminCreateDataPartition", tag = "admin",
    params(("name" = String, Query), ("count" = u32, Query)))]
async fn create(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let partitions = named_volume(&node, &parameters).await?.1.partitions();
    Code::Other.refuse(format!(
        "the volume's keys are routed to its {partitions} partitions, so their count is fixed: choose it with dpCount when a volume is made"
    ))
}

/// Start to move a partition's replica off a node
#[utoipa::path(method(get, post), path = "/dataPartition/decommission", operation_id = "adminDecommissionDataPartition",
    tag = "admin", params(WhichReplica, ("toAddr" = Option<String>, Query, description = "The node that takes it")))]
async fn decommission(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let ((id, from), to) =
        (replica(&parameters)?, parameters.optional("toAddr")?.map(NodeName::Address));
    node.relocate(id, Relocation::Move { from, to }).await?;
    success(format!("a replica of partition {id} is moving"))
}

/// Start to give a partition one more replica
#[utoipa::path(
    method(get, post),
    path = "/dataReplica/add",
    operation_id = "adminAddDataReplica",
    tag = "admin",
    params(WhichReplica)
)]
async fn add_replica(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let (id, to) = replica(&parameters)?;
    node.relocate(id, Relocation::Add(to)).await?;
    success(format!("a replica of partition {id} is being added"))
}

/// Start to take a replica away from a partition
#[utoipa::path(
    method(get, post),
    path = "/dataReplica/delete",
    operation_id = "adminDeleteDataReplica",
    tag = "admin",
    params(WhichReplica)
)]
async fn delete_replica(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let (id, from) = replica(&parameters)?;
    node.relocate(id, Relocation::Remove(from)).await?;
    success(format!("a replica of partition {id} is being removed"))
}

/// Make a node a partition's leader. It answers once that has happened
#[utoipa::path(
    method(get, post),
    path = "/dataPartition/changeleader",
    operation_id = "adminDataPartitionChangeLeader",
    tag = "admin",
    params(WhichReplica)
)]
async fn change_leader(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let (id, to) = replica(&parameters)?;
    node.change_leader(id, &to).await?;
    success(format!("partition {id} has its new leader"))
}

/// Always refused: there are no meta partitions
#[utoipa::path(get, path = "/metaPartition/get", operation_id = "clientMetaPartition", tag = "views", params(("id" = u64, Query)))]
async fn get_meta(parameters: Parameters) -> Answer {
    partition_id(&parameters)?;
    Code::NoMetaPartition.refuse("meta partition not exists: there is no file system here")
}

/// Always refused: there are no meta partitions
#[utoipa::path(
    method(get, post),
    path = "/metaPartition/changeleader",
    operation_id = "adminChangeMetaPartitionLeader",
    tag = "admin",
    params(WhichReplica)
)]
async fn change_meta_leader(parameters: Parameters) -> Answer {
    get_meta(parameters).await
}
