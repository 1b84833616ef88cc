//! The routes that show partitions, compare their replicas, and place one by hand.

use raftstore::{NodeId, PartitionId};
use raftstore_api::partitions::*;
use raftstore_api::{Code, NoParameters, NodeName};

use super::figures::{FoundPartition, NODE_SET, UNAVAILABLE, unix_seconds_ago};
use super::{Answer, Context, Routes, best_view, best_view_and_summary, brief, parameters};
use crate::service::admin::{Failure, Relocation, compare_replicas, find_partition, refuse};
use crate::state::metadata::{NodeRecord, Placed, View, number_of};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(parameters(GET, get))
        .routes(parameters(DIAGNOSE, diagnose))
        .routes(parameters(VERIFY, verify))
        .routes(parameters(DISCARDED, discarded))
        .routes(parameters(MOVE, move_replica))
        .routes(parameters(ADD_REPLICA, add_replica))
        .routes(parameters(REMOVE_REPLICA, remove_replica))
        .routes(parameters(CHANGE_LEADER, change_leader))
        .routes(parameters(GET_META, refuse_meta))
        .routes(parameters(CHANGE_META_LEADER, refuse_meta))
}

pub(super) fn named_partition(
    view: &View,
    WhichPartition { id, name }: WhichPartition,
) -> Answer<Placed<'_>> {
    let placed = find_partition(view, PartitionId(id))?;
    if name.is_some_and(|name| name != placed.volume.settings.name.as_str()) {
        return refuse(
            Code::NoPartition,
            format!("data partition not exists: partition {id} is another volume's"),
        );
    }
    Ok(placed)
}

async fn get(app: Context, which: WhichPartition) -> Answer<PartitionInfo> {
    let node = &*app.node;
    let (view, summary) = best_view_and_summary(node).await;
    let placed = named_partition(&view, which)?;
    let (id, volume) = (placed.id(), placed.volume);
    let found = FoundPartition::new(placed, node.locator.ask_leader(placed, brief()).await);
    let live = node.peers.live(&view);
    let sizes = match summary {
        Some(_) => node.metadata.sizes(id, brief()).await.ok(),
        None => None,
    };
    let report = |member| summary.as_ref()?.nodes.get(&view.member(member)?.number());
    let reported = |member| report(member).map(|(_, age)| unix_seconds_ago(*age));
    let works = |member| {
        live.has(member) && report(member).is_none_or(|(gauges, _)| !gauges.stopped.contains(&id))
    };
    let address = |member| view.address(Some(member)).to_owned();
    let records = || found.members.iter().filter_map(|&member| view.nodes.get(&number_of(member)));
    let peer = |record: &NodeRecord| Peer {
        id: record.number(),
        addr: record.address.clone(),
        heartbeat_port: record.address.port().to_owned(),
        replica_port: record.address.port().to_owned(),
    };
    let replica = |&member: &NodeId| {
        let sizes = sizes.as_ref().filter(|_| report(member).is_some());
        ReplicaInfo {
            addr: address(member),
            node: number_of(member),
            is_leader: found.leader == Some(member),
            status: if works(member) { found.status } else { UNAVAILABLE },
            report_time: reported(member),
            used_size: sizes.map(|sizes| sizes.get(&number_of(member)).copied().unwrap_or(0)),
        }
    };
    let missing = found.members.iter().filter(|&&member| !works(member));
    Ok(PartitionInfo {
        id: id.0,
        vol_name: volume.settings.name.clone(),
        vol_id: volume.id.0,
        replica_num: view.size().replicas_keeping(volume.limits.replicas, placed.nodes().len()),
        status: found.status,
        is_recover: placed.pending_move().is_some(),
        is_pinned: placed.is_pinned(),
        leader_addr: view.address(found.leader).to_owned(),
        hosts: found.hosts(&view),
        zones: records().map(|member| member.zone.clone()).collect(),
        node_sets: vec![NODE_SET; found.members.len()],
        peers: records().map(peer).collect(),
        replicas: found.members.iter().map(replica).collect(),
        missing_nodes: missing.map(|&member| (address(member), reported(member))).collect(),
    })
}

async fn diagnose(app: Context, _: NoParameters) -> Answer<Diagnosis> {
    let (view, summary) = best_view_and_summary(&app.node).await;
    let live = app.node.peers.live(&view);
    let health = app.status.cluster_health(&view, &live, summary.is_some()).await;
    let ids = |ids: &[PartitionId]| ids.iter().map(|id| id.0).collect();
    let inactive = view.listed().filter(|record| !live.has(record.id));
    Ok(Diagnosis {
        inactive_data_nodes: inactive.map(|record| record.address.clone()).collect(),
        without_quorum: ids(&health.without_quorum),
        under_replicated: ids(&health.lacking),
        with_stopped_replica: ids(&health.damaged),
        over_replicated: ids(&health.in_excess),
        bad_data_partition_infos: Vec::new(),
    })
}

async fn verify(app: Context, which: WhichPartition) -> Answer<Comparison> {
    let view = best_view(&app.node).await;
    let id = named_partition(&view, which)?.id();
    let found = compare_replicas(&*app.node.server.locate(id)).await;
    let found = found.map_err(|cause| {
        Failure::new(Code::Other, format!("partition {id} was not compared: {cause}"))
    })?;
    let address = |node| view.address(Some(node)).to_owned();
    Ok(Comparison {
        id: id.0,
        index: found.index.0,
        agreeing: found.agreeing.into_iter().map(address).collect(),
        differing: found.differing.into_iter().map(address).collect(),
        unchecked: found.unchecked.into_iter().map(|(node, why)| (address(node), why)).collect(),
        has_majority: found.has_majority,
    })
}

async fn discarded(_: Context, _: NoParameters) -> Answer<Discarded> {
    Ok(Discarded::default())
}

async fn move_replica(
    app: Context,
    MoveReplica { id, addr, to_addr }: MoveReplica,
) -> Answer<String> {
    let (from, to) = (NodeName::Address(addr), to_addr.map(NodeName::Address));
    app.partitions.relocate(PartitionId(id), Relocation::Move { from, to }).await?;
    Ok(format!("a replica of partition {id} is moving"))
}

async fn add_replica(app: Context, WhichReplica { id, addr }: WhichReplica) -> Answer<String> {
    app.partitions.relocate(PartitionId(id), Relocation::Add(NodeName::Address(addr))).await?;
    Ok(format!("a replica of partition {id} is being added"))
}

async fn remove_replica(app: Context, WhichReplica { id, addr }: WhichReplica) -> Answer<String> {
    app.partitions.relocate(PartitionId(id), Relocation::Remove(NodeName::Address(addr))).await?;
    Ok(format!("a replica of partition {id} is being removed"))
}

async fn change_leader(app: Context, WhichReplica { id, addr }: WhichReplica) -> Answer<String> {
    app.partitions.change_leader(PartitionId(id), &NodeName::Address(addr)).await?;
    Ok(format!("partition {id} has its new leader"))
}

/// Answers the routes for CubeFS's meta partitions, which do not exist here.
async fn refuse_meta<Q>(_: Context, _: Q) -> Answer<String> {
    refuse(Code::NoMetaPartition, "meta partition not exists: there is no file system here")
}
