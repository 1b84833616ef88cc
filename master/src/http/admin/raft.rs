//! The routes that show and steer the metadata group, whose voters are CubeFS's masters.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use raftstore::{Availability, Error, MemberStatus, PartitionStatus, PeerStatus, ReplicationMode};
use serde_json::{Map, Value, json};
use utoipa_axum::routes;

use super::envelope::{Answer, success};
use super::figures::number;
use super::{Routes, brief};
use crate::admin::{Code, deadline};
use crate::enrolment::{GroupStatus, STATUS_ROUTE};
use crate::http::parameters::Parameters;
use crate::metadata::NodeNumber;
use crate::node::Node;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(add_voter))
        .routes(routes!(remove_voter))
        .routes(routes!(lead))
        .routes(routes!(status))
}

/// Make a node of the cluster a voter of the metadata group, for good
#[utoipa::path(method(get, post), path = "/raftNode/add", operation_id = "addRaftNode", tag = "admin",
    params(("id" = u64, Query), ("addr" = String, Query)))]
async fn add_voter(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    set_vote(&node, &parameters, true).await
}

/// Take a node's vote in the metadata group away, for good. It keeps its replicas
#[utoipa::path(method(get, post), path = "/raftNode/remove", operation_id = "removeRaftNode", tag = "admin",
    params(("id" = u64, Query), ("addr" = String, Query)))]
async fn remove_voter(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    set_vote(&node, &parameters, false).await
}

async fn set_vote(node: &Node, parameters: &Parameters, votes: bool) -> Answer {
    let number = parameters.required("id")?;
    node.set_vote(number, &parameters.required("addr")?, votes).await?;
    success(format!(
        "node {number} {} in the metadata group",
        if votes { "votes" } else { "does not vote" }
    ))
}

/// Make the node that is asked the leader of the metadata group
#[utoipa::path(
    method(get, post),
    path = "/master/changeleader",
    operation_id = "adminChangeMasterLeader",
    tag = "admin"
)]
async fn lead(State(node): State<Arc<Node>>) -> Answer {
    let number = NodeNumber::of(node.id());
    match deadline().limit(node.metadata.partition().try_to_leader()).await {
        Some(Ok(())) => success(format!("node {number} leads the metadata group")),
        // With the code for no leader, CubeFS's SDK would go on to make the next node lead.
        Some(Err(error)) if !error.is_outcome_unknown() => {
            Code::Other.refuse(format!("node {number} cannot lead the metadata group: {error}"))
        }
        _ => Err(Error::OutcomeUnknown.into()),
    }
}

/// The state of the metadata group on its leader, or on this node if the leader does not answer
#[utoipa::path(method(get, post), path = "/get/raftStatus", operation_id = "raftStatus", tag = "views",
    params(("local" = Option<bool>, Query, description = "This node's, even if another leads")))]
async fn status(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let leader = node.metadata.leader().filter(|&leader| leader != node.id());
    if parameters.optional("local")? != Some(true)
        && let Some(leader) = leader.and_then(|leader| node.book.address_of(leader))
        && let Some(Ok(GroupStatus(json))) = brief()
            .limit(node.caller.exchange(&leader, STATUS_ROUTE, &GroupStatus::default()))
            .await
        && let Ok(status) = serde_json::from_str::<Value>(&json)
    {
        return success(status);
    }
    success(group_status(&node).await?)
}

pub(in crate::http) async fn group_status(node: &Node) -> Result<Value, Error> {
    let status = node.metadata.partition().status().await?;
    let peers = node.server.status().peers;
    let leads = status.leader == Some(status.node);
    let members = status.members.iter().filter(|_| leads);
    let replicas: Map<_, _> = members
        .map(|member| (NodeNumber::of(member.node).to_string(), replica(&status, member, &peers)))
        .collect();
    Ok(json!({
        "ID": status.id.0,
        "NodeID": number(Some(status.node)),
        "Leader": number(status.leader),
        "Term": status.term.0,
        "Index": status.last_index.0,
        "Commit": status.committed_index.0,
        "Applied": status.applied_index.0,
        "Vote": number(status.vote),
        "Stopped": false,
        "RestoringSnapshot": status.restoring,
        "State": if leads { "StateLeader" } else { "StateFollower" },
        "Replicas": replicas,
    }))
}

/// A member as its leader sees it.
fn replica(leader: &PartitionStatus, member: &MemberStatus, peers: &[PeerStatus]) -> Value {
    let Some(progress) = member.progress else {
        let last = leader.last_index.0;
        return json!({ "Match": last, "Commit": leader.committed_index.0, "Next": last + 1, "Active": true });
    };
    let silence =
        peers.iter().find(|peer| peer.node == member.node).and_then(|peer| peer.silent_for);
    json!({
        "Match": progress.matched_index.0,
        "Commit": progress.committed_index.0,
        "Next": progress.next_index.0,
        "Inflight": progress.in_flight,
        "State": match progress.mode {
            ReplicationMode::Replicate => "ReplicaStateReplicate",
            ReplicationMode::Snapshot => "ReplicaStateSnapshot",
            _ => "ReplicaStateProbe",
        },
        "Snapshoting": progress.mode == ReplicationMode::Snapshot,
        "Active": member.availability == Availability::Available,
        "LastActive": silence.map(|silence| humantime::format_rfc3339_millis(SystemTime::now() - silence).to_string()),
    })
}
