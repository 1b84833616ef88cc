//! The routes by which CubeFS's clients find a volume's partitions.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use serde::Serialize;
use serde_json::json;
use utoipa_axum::routes;

use super::envelope::{Answer, success};
use super::figures::{Found, NORMAL, volume_statistics};
use super::volumes::{OwnedVolume, named_volume};
use super::{Routes, best_view};
use crate::admin::{authorize, deadline};
use crate::http::parameters::Parameters;
use crate::metadata::{Placed, View, Volume, VolumeName};
use crate::node::Node;
use crate::survey::SURVEY_TIME;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(volume))
        .routes(routes!(statistics))
        .routes(routes!(partitions))
        .routes(routes!(meta_partitions))
}

/// There may be 100,000 of these, so they are not built as JSON values.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Row<'a> {
    #[serde(rename = "PartitionID")]
    id: u64,
    status: i8,
    replica_num: u8,
    hosts: Vec<&'a str>,
    leader_addr: &'a str,
    epoch: u64,
    is_recover: bool,
    is_discard: bool,
    partition_type: u8,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct WithPartitions<'a> {
    data_partitions: Vec<Row<'a>>,
    #[serde(flatten)]
    rest: serde_json::Value,
}

async fn rows<'a>(node: &Node, view: &'a View, volume: &Volume) -> Vec<Row<'a>> {
    let size = view.size();
    let row = |(description, placed): (_, Placed)| {
        let found = Found::new(placed, description);
        Row {
            id: placed.id().0,
            status: found.status,
            replica_num: size.replicas_keeping(volume.terms.replicas, placed.nodes().len()) as u8,
            hosts: found.hosts(view),
            leader_addr: view.address(found.leader),
            epoch: volume.route_epoch.0,
            is_recover: placed.journey().is_some(),
            is_discard: false,
            partition_type: 0,
        }
    };
    node.survey(view, volume, SURVEY_TIME)
        .await
        .into_iter()
        .zip(view.partitions_of(volume))
        .map(row)
        .collect()
}

/// Where a volume's partitions are, and who leads them. It answers without a quorum too
#[utoipa::path(get, path = "/client/partitions", operation_id = "clientDataPartitions", tag = "views",
    params(("name" = String, Query)))]
async fn partitions(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let (name, view): (VolumeName, _) = (parameters.required("name")?, best_view(&node).await);
    let (view, volume) = match view.volumes.get(&name).cloned() {
        Some(volume) => (view, volume),
        None => named_volume(&node, &parameters).await?,
    };
    let rest = json!({ "VolReadOnly": volume.is_full() });
    success(WithPartitions { data_partitions: rows(&node, &view, &volume).await, rest })
}

/// A volume with its partitions and its owner's keys
#[utoipa::path(
    method(get, post),
    path = "/client/vol",
    operation_id = "clientVol",
    tag = "admin",
    params(OwnedVolume, ("Skip-Owner-Validation" = Option<bool>, Header, description = "With true, authKey is not needed"))
)]
async fn volume(
    State(node): State<Arc<Node>>,
    headers: HeaderMap,
    parameters: Parameters,
) -> Answer {
    let (view, volume) = named_volume(&node, &parameters).await?;
    let settings = &volume.settings;
    if headers.get("skip-owner-validation").is_none_or(|skip| skip != "true") {
        authorize(&view, &settings.name, &parameters.required::<String>("authKey")?)?;
    }
    let owner = view.users.get(&settings.owner).map(|owner| &owner.profile);
    let rest = json!({
        "Name": settings.name,
        "Owner": settings.owner,
        "Status": NORMAL,
        "FollowerRead": false,
        "MetaPartitions": [],
        "OSSSecure": owner.map(|owner| json!({ "AccessKey": owner.access_key, "SecretKey": owner.secret_key })),
        "CreateTime": volume.created.seconds(),
        "VolType": 0,
    });
    success(WithPartitions { data_partitions: rows(&node, &view, &volume).await, rest })
}

/// A volume's capacity, and the bytes of its keys and values
#[utoipa::path(get, path = "/client/volStat", operation_id = "clientVolStat", tag = "views", params(("name" = String, Query)))]
async fn statistics(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let (_, volume) = named_volume(&node, &parameters).await?;
    success(volume_statistics(&volume, Some(&node.metadata.summary(deadline()).await?)))
}

/// A volume's meta partitions: none, since there is no file system
#[utoipa::path(get, path = "/client/metaPartitions", operation_id = "clientMetaPartitions", tag = "views",
    params(("name" = String, Query)))]
async fn meta_partitions(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    named_volume(&node, &parameters).await?;
    success(json!([]))
}
