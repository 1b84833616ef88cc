//! The routes that say what is wrong. They answer without a quorum too.

use std::sync::Arc;

use axum::extract::State;
use itertools::Itertools;
use raftstore::{NodeId, PartitionId};
use serde_json::json;
use tokio::task::block_in_place;
use utoipa_axum::routes;

use super::envelope::{Answer, success};
use super::figures::{Activity, number};
use super::{Routes, best_knowledge};
use crate::admin::{Checkup, Live};
use crate::metadata::{Gauges, NodeRecord, Stage, Summary, View};
use crate::node::Node;
use crate::planner::Health;

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(status)).routes(routes!(diagnose))
}

/// A checkup, with what it rests on.
struct Examination {
    view: Arc<View>,
    /// `None` if the metadata group has no leader to ask.
    summary: Option<Summary>,
    voters: Vec<NodeId>,
    live: Live,
    checkup: Checkup,
}

impl Examination {
    /// Asks every node that `node` hears for its condition.
    async fn by(node: &Node) -> Self {
        let (view, summary) = best_knowledge(node).await;
        let (voters, live) = (node.metadata.voters(), node.live(&view));
        let heard = view.members().map(|member| member.id).filter(|&id| live.has(id));
        let conditions = node.conditions_of(heard.collect()).await;
        let checkup =
            block_in_place(|| Checkup::of(&view, &voters, summary.is_some(), &live, &conditions));
        Self { view, summary, voters, live, checkup }
    }
}

/// What is wrong with the cluster, how many more failures it can bear, and each node's load
#[utoipa::path(
    get,
    path = "/admin/clusterStatus",
    operation_id = "adminClusterStatus",
    tag = "views"
)]
async fn status(State(node): State<Arc<Node>>) -> Answer {
    let Examination { view, summary, voters, live, checkup } = Examination::by(&node).await;
    let activity = Activity::seen_by(&node);
    let row = |record: &NodeRecord| {
        let is_up = live.has(record.id) && activity.is_active(record);
        let gauges = summary
            .as_ref()
            .filter(|_| is_up)
            .and_then(|summary| summary.fresh_gauges(record.number()));
        let load = checkup.load(record.number());
        json!({
            "ID": record.number(),
            "Addr": record.address,
            "Zone": record.zone,
            "State": match record.stage {
                Stage::Expected => "expected",
                Stage::Leaving => "draining",
                _ if is_up => "up",
                _ if record.health == Health::Lost => "lost",
                _ => "down",
            },
            "Voter": voters.contains(&record.id),
            "Replicas": load.replicas,
            "Moving": load.moving,
            "Running": gauges.map(|gauges| gauges.running),
            "Leaders": gauges.map(|gauges| gauges.leading),
            "TotalBytes": gauges.map(|gauges| gauges.total_bytes),
            "UsedBytes": gauges.map(Gauges::used_bytes),
        })
    };
    success(json!({
        "Name": node.seat.cluster_name,
        "Healthy": checkup.problems.is_empty(),
        "Problems": checkup.problems,
        "FailuresTolerated": checkup.failures_tolerated,
        "SurvivesZoneLoss": checkup.survives_zone_loss,
        "Warnings": checkup.warnings,
        "Leader": number(node.metadata.leader()),
        "Frozen": view.is_frozen(),
        "Volumes": view.volumes.len(),
        "Partitions": checkup.partitions,
        "Moving": view.moving.len(),
        "UnderReplicated": checkup.lacking.len(),
        "WithoutQuorum": checkup.without_quorum.len(),
        "Nodes": view.listed().map(row).collect_vec(),
    }))
}

/// The partitions that have no quorum, too few or too many replicas, or one that has stopped
#[utoipa::path(
    method(get, post),
    path = "/dataPartition/diagnose",
    operation_id = "adminDiagnoseDataPartition",
    tag = "views"
)]
async fn diagnose(State(node): State<Arc<Node>>) -> Answer {
    let Examination { view, live, checkup, .. } = Examination::by(&node).await;
    let ids = |ids: &[PartitionId]| ids.iter().map(|id| id.0).collect_vec();
    let inactive = view.listed().filter(|record| !live.has(record.id));
    success(json!({
        "InactiveDataNodes": inactive.map(|record| &record.address).collect_vec(),
        "CorruptDataPartitionIDs": ids(&checkup.without_quorum),
        "LackReplicaDataPartitionIDs": ids(&checkup.lacking),
        "BadReplicaDataPartitionIDs": ids(&checkup.damaged),
        "ExcessReplicaDpIDs": ids(&checkup.in_excess),
        "BadDataPartitionInfos": [],
    }))
}
