//! The routes for the cluster as a whole.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use axum::extract::ConnectInfo;
use itertools::Itertools;
use raftstore_api::cluster::*;
use raftstore_api::{NoParameters, Zone};

use super::figures::{Activity, Disks, NODE_SET, date_and_time, number, ratio, volume_statistics};
use super::{Answer, Context, Routes, best_view, best_view_and_summary, parameters};
use crate::base::deadline::Deadline;
use crate::service::admin::commit;
use crate::state::metadata::{
    Change, FIRST_DATA_PARTITION, Gauges, NodeRecord, Refusal, Stage, View,
};
use crate::state::planner::Health;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(parameters(STATUS, status))
        .routes(parameters(GET, get))
        .routes(parameters(CALLER, caller))
        .routes(parameters(STATISTICS, statistics))
        .routes(parameters(TOPOLOGY, topology))
        .routes(parameters(ZONES, list_zones))
        .routes(parameters(FREEZE, freeze))
}

async fn status(app: Context, _: NoParameters) -> Answer<ClusterStatus> {
    let ((view, summary), activity) =
        (best_view_and_summary(&app.node).await, Activity::seen_by(&app.node));
    let (voters, live) = (app.node.metadata.voters(), app.node.peers.live(&view));
    let health = app.status.cluster_health(&view, &live, summary.is_some()).await;
    let row = |record: &NodeRecord| {
        let is_up = live.has(record.id) && activity.is_active(record);
        let gauges =
            summary.as_ref().filter(|_| is_up).and_then(|it| it.fresh_gauges(record.number()));
        let load = health.load(record.number());
        NodeStatus {
            id: record.number(),
            addr: record.address.clone(),
            zone: record.zone.clone(),
            state: match record.stage {
                Stage::Expected => NodeState::Expected,
                Stage::Leaving => NodeState::Draining,
                _ if is_up => NodeState::Up,
                _ if record.health == Health::Lost => NodeState::Lost,
                _ => NodeState::Down,
            },
            voter: voters.contains(&record.id),
            replicas: load.replicas,
            moving: load.moving,
            running: gauges.map(|gauges| gauges.running),
            leaders: gauges.map(|gauges| gauges.leading),
            total_bytes: gauges.map(|gauges| gauges.total_bytes),
            used_bytes: gauges.map(Gauges::used_bytes),
        }
    };
    Ok(ClusterStatus {
        name: app.node.identity.cluster_name.clone(),
        nodes: view.listed().map(row).collect(),
        healthy: health.problems.is_empty(),
        problems: health.problems,
        failures_tolerated: health.failures_tolerated,
        survives_zone_loss: health.survives_zone_loss,
        warnings: health.warnings,
        leader: number(app.node.metadata.leader()),
        frozen: view.is_frozen(),
        volumes: view.volumes.len(),
        partitions: health.partitions,
        moving: view.moving.len(),
        under_replicated: health.lacking.len(),
        without_quorum: health.without_quorum.len(),
    })
}

async fn get(app: Context, _: NoParameters) -> Answer<ClusterInfo> {
    let ((view, summary), activity) =
        (best_view_and_summary(&app.node).await, Activity::seen_by(&app.node));
    let (cluster, summary) = (view.cluster.as_ref().ok_or(Refusal::NotFounded)?, summary.as_ref());
    let (metadata, voters) = (&app.node.metadata, app.node.metadata.voters());
    let last_partition = Some(cluster.next_partition).filter(|&next| next > FIRST_DATA_PARTITION);
    let disks = summary.map(|summary| Disks::of(view.members(), summary).statistics());
    Ok(ClusterInfo {
        name: cluster.name.clone(),
        create_time: date_and_time(cluster.created),
        leader_addr: view.address(metadata.leader()).to_owned(),
        disable_auto_alloc: cluster.is_frozen,
        applied: metadata.partition().applied_index().0,
        max_data_partition_id: last_partition.map_or(0, |next| next.0 - 1),
        max_meta_partition_id: 0,
        max_meta_node_id: 0,
        data_node_stat_info: DisksIfKnown { known: disks },
        meta_node_stat_info: Disks::default().statistics(),
        vol_stat_info: view.volumes.values().map(|it| volume_statistics(it, summary)).collect(),
        leaving_replicas: leaving_replicas(&view),
        master_nodes: activity.rows(view.members().filter(|member| voters.contains(&member.id))),
        data_nodes: activity.rows(view.listed()),
        meta_nodes: Vec::new(),
    })
}

/// Lists, for each node, the partitions that are moving off it.
fn leaving_replicas(view: &View) -> Vec<LeavingReplicas> {
    let mut by_node: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for placed in view.moving.iter().filter_map(|&id| view.partition(id)) {
        for &node in
            placed.last_known_members().iter().filter(|node| !placed.nodes().contains(node))
        {
            by_node.entry(view.address(Some(node)).to_owned()).or_default().push(placed.id().0);
        }
    }
    by_node
        .into_iter()
        .map(|(address, partitions)| LeavingReplicas { address, partitions })
        .collect()
}

async fn caller(app: Context, _: NoParameters) -> Answer<CallerInfo> {
    let client =
        app.head.extensions.get::<ConnectInfo<SocketAddr>>().expect("the listener adds it");
    let cluster = app.node.identity.cluster_name.clone();
    Ok(CallerInfo { cluster, ip: client.ip(), ebs_addr: String::new() })
}

/// Groups the nodes by zone, in order of the zones' names.
fn zones(view: &View) -> impl Iterator<Item = (Zone, Vec<&NodeRecord>)> {
    BTreeMap::from_iter(view.listed().into_group_map_by(|node| node.zone.clone())).into_iter()
}

async fn statistics(app: Context, _: NoParameters) -> Answer<ClusterStatistics> {
    let view = app.node.metadata.current_view(Deadline::standard()).await?;
    let summary = app.node.metadata.summary(Deadline::standard()).await?;
    let activity = Activity::seen_by(&app.node);
    let of_nodes = |nodes: &[&NodeRecord]| {
        let Disks { total_bytes, used_bytes } = Disks::of(nodes.iter().copied(), &summary);
        let two_places = |part, whole| (ratio(part, whole) * 100.0).round() / 100.0;
        ZoneDisks {
            total_gib: two_places(total_bytes, 1 << 30),
            used_gib: two_places(used_bytes, 1 << 30),
            free_gib: two_places(total_bytes - used_bytes, 1 << 30),
            used_ratio: two_places(used_bytes, total_bytes),
            total_nodes: nodes.len(),
            writable_nodes: nodes.iter().filter(|node| activity.is_writable(node)).count(),
        }
    };
    let of_zone = |nodes: Vec<_>| ZoneStatistics {
        data_node_stat: of_nodes(&nodes),
        meta_node_stat: of_nodes(&[]),
    };
    Ok(ClusterStatistics {
        data_node_stat_info: Disks::of(view.members(), &summary).statistics(),
        meta_node_stat_info: Disks::default().statistics(),
        zone_stat_info: zones(&view).map(|(zone, nodes)| (zone, of_zone(nodes))).collect(),
    })
}

async fn topology(app: Context, _: NoParameters) -> Answer<Topology> {
    let (view, activity) = (best_view(&app.node).await, Activity::seen_by(&app.node));
    let zones = zones(&view).map(|(name, nodes)| {
        let is_available = nodes.iter().any(|node| activity.is_active(node));
        let status = if is_available { "available" } else { "unavailable" }.to_owned();
        let set = NodeSet {
            data_node_len: nodes.len(),
            data_nodes: activity.rows(nodes),
            ..NodeSet::default()
        };
        ZoneTopology { zone: ZoneInfo { name, status }, node_set: [(NODE_SET, set)].into() }
    });
    Ok(Topology { zones: zones.collect() })
}

async fn list_zones(app: Context, none: NoParameters) -> Answer<Vec<ZoneInfo>> {
    Ok(topology(app, none).await?.zones.into_iter().map(|it| it.zone).collect())
}

async fn freeze(app: Context, Freeze { enable }: Freeze) -> Answer<String> {
    commit(&app.node.metadata, Change::SetFrozen(enable)).await?;
    Ok(if enable { "the cluster is frozen" } else { "the cluster is not frozen" }.to_owned())
}
