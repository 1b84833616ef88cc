//! The routes that show the cluster and its metadata group, as the answering node sees them.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use raftstore::{
    Availability, MemberStatus, MemberType, NodeId, PartitionStatus, PeerStatus, ReplicationMode,
};
use serde_json::{Map, Value, json};

use super::envelope::{Answer, success};
use super::{best_view, date_and_time};
use crate::metadata::{FIRST_DATA_PARTITION, Refusal};
use crate::node::Node;

pub(super) async fn get(State(node): State<Arc<Node>>) -> Answer {
    let view = best_view(&node).await;
    let cluster = view.cluster.as_ref().ok_or(Refusal::NotFounded)?;
    let (group, live) = (node.metadata.partition(), node.live_nodes());
    let row = |id: NodeId| json!({ "ID": id.0, "Addr": view.address(Some(id)), "Status": live.contains(&id) });
    let voters =
        group.members().into_iter().filter(|member| member.member_type == MemberType::Active);
    let volumes = view.volumes.values().map(
        |volume| json!({ "Name": volume.settings.name, "TotalSize": volume.capacity_bytes() }),
    );
    let last_partition = if cluster.next_partition == FIRST_DATA_PARTITION {
        0
    } else {
        cluster.next_partition.0 - 1
    };
    success(json!({
        "Name": cluster.name,
        "CreateTime": date_and_time(cluster.created),
        "LeaderAddr": view.address(group.leader_term().0),
        "DisableAutoAlloc": false,
        "Applied": group.applied_index().0,
        "MaxDataPartitionID": last_partition,
        "MaxMetaPartitionID": 0,
        "MaxMetaNodeID": 0,
        // CubeFS's client needs the object, and this release does not measure disks.
        "DataNodeStatInfo": {},
        "MetaNodeStatInfo": { "TotalGB": 0, "UsedGB": 0, "AvailGB": 0, "IncreasedGB": 0, "UsedRatio": "" },
        "VolStatInfo": volumes.collect::<Vec<_>>(),
        "MasterNodes": voters.map(|member| row(member.node)).collect::<Vec<_>>(),
        "DataNodes": view.nodes.keys().copied().map(row).collect::<Vec<_>>(),
        "MetaNodes": [],
    }))
}

pub(super) async fn raft_status(State(node): State<Arc<Node>>) -> Answer {
    let status = node.metadata.partition().status().await?;
    let peers = node.server.status().peers;
    let leads = status.leader == Some(status.node);
    let members = status.members.iter().filter(|_| leads);
    let replicas: Map<_, _> =
        members.map(|member| (member.node.to_string(), replica(&status, member, &peers))).collect();
    success(json!({
        "ID": status.id.0,
        "NodeID": status.node.0,
        "Leader": status.leader.map_or(0, |leader| leader.0),
        "Term": status.term.0,
        "Index": status.last_index.0,
        "Commit": status.committed_index.0,
        "Applied": status.applied_index.0,
        "Vote": status.vote.map_or(0, |vote| vote.0),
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
