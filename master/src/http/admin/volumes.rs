//! The routes that create, show, change and delete volumes.

use std::sync::Arc;

use axum::extract::State;
use itertools::Itertools;
use serde_json::json;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::envelope::{Answer, success};
use super::figures::{NORMAL, date_and_time};
use super::{Routes, description, shape};
use crate::admin::{
    CapacityChange, Code, Failure, MAX_REPLICAS, NewVolume, VolumeUpdate, authorize, deadline,
};
use crate::http::parameters::{BadParameter, Parameters};
use crate::metadata::{Refusal, UserId, View, Volume, VolumeName, VolumeSettings, Zone};
use crate::node::Node;
use crate::survey::SURVEY_TIME;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(create))
        .routes(routes!(get))
        .routes(routes!(list))
        .routes(routes!(update))
        .routes(routes!(expand))
        .routes(routes!(shrink))
        .routes(routes!(delete))
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query, rename_all = "camelCase")]
#[expect(dead_code, reason = "it only describes")]
pub(super) struct OwnedVolume {
    name: String,
    /// The hex MD5 of the volume's owner
    auth_key: String,
}

fn capacity(parameters: &Parameters) -> Result<Option<u32>, BadParameter> {
    parameters.number("capacity", 1..=u32::MAX)
}

fn replicas(parameters: &Parameters) -> Result<Option<u8>, BadParameter> {
    // CubeFS's client sends 0 for no choice.
    Ok(parameters.number("replicaNum", 0..=MAX_REPLICAS)?.filter(|&replicas| replicas > 0))
}

/// The volume that the parameter `name` names, in the current view.
pub(super) async fn named_volume(
    node: &Node,
    parameters: &Parameters,
) -> Result<(Arc<View>, Arc<Volume>), Failure> {
    let name: VolumeName = parameters.required("name")?;
    let view = node.metadata.current_view(deadline()).await?;
    let volume = Arc::clone(view.volumes.get(&name).ok_or(Refusal::NoVolume)?);
    Ok((view, volume))
}

/// The zones that the volume's replicas are placed in, in order.
fn zones_of<'a>(view: &'a View, volume: &'a Volume) -> Vec<&'a Zone> {
    let nodes = view.partitions_of(volume).flat_map(|placed| placed.nodes()).unique();
    nodes.filter_map(|&node| Some(&view.member(node)?.zone)).sorted().dedup().collect()
}

/// A volume cannot be confined to some zones, so `zoneName` is taken only if it confines nothing.
/// With each update `cfs-cli` also sends back the zones that `getVol` has shown it.
async fn check_zones(node: &Node, parameters: &Parameters) -> Result<(), Failure> {
    let Some(given) = parameters.text("zoneName") else { return Ok(()) };
    let given = given.split(',').sorted().dedup().collect_vec();
    let view = node.metadata.current_view(deadline()).await?;
    let all = view.members().map(|member| &member.zone).sorted().dedup().collect_vec();
    let present = view.volumes.get(&parameters.required::<VolumeName>("name")?);
    let is_given =
        |zones: &[&Zone]| zones.iter().map(|zone| zone.as_str()).eq(given.iter().copied());
    if is_given(&all) || present.is_some_and(|volume| is_given(&zones_of(&view, volume))) {
        return Ok(());
    }
    let problem = format!(
        "a volume is spread over all zones, so it must be empty or {}",
        all.iter().join(",")
    );
    Err(BadParameter::new("zoneName", problem).into())
}

/// Create a volume, and its owner if there is no such user. It answers once every partition has a leader
#[utoipa::path(method(get, post), path = "/admin/createVol", operation_id = "adminCreateVol", tag = "admin", params(
    ("name" = String, Query),
    ("owner" = String, Query),
    ("capacity" = u32, Query, description = "GiB"),
    ("dpCount" = Option<u32>, Query, description = "Partitions"),
    ("replicaNum" = Option<u8>, Query),
    ("description" = Option<String>, Query),
    ("layout" = Option<String>, Query, description = "hash or range"),
    ("splitKeys" = Option<String>, Query, description = "Where a range volume is split, with commas between"),
    ("engine" = Option<String>, Query, description = "sled or memory"),
    ("zoneName" = Option<String>, Query, description = "It must name every zone, with commas between"),
))]
async fn create(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let (shape, partitions) = shape::parse(&parameters)?;
    let (name, owner) = (parameters.required("name")?, parameters.required("owner")?);
    let done = format!("created volume {name} with {partitions} partitions");
    let volume = NewVolume {
        settings: VolumeSettings { name, owner, shape },
        description: description(parameters.text("description"))?.unwrap_or_default(),
        capacity_gib: capacity(&parameters)?.ok_or_else(|| BadParameter::missing("capacity"))?,
        partitions,
        replicas: replicas(&parameters)?,
    };
    check_zones(&node, &parameters).await?;
    node.create_volume(volume).await?;
    success(done)
}

/// One volume
#[utoipa::path(get, path = "/admin/getVol", operation_id = "adminGetVol", tag = "views", params(("name" = String, Query)))]
async fn get(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let (view, volume) = named_volume(&node, &parameters).await?;
    let Volume { settings, terms, .. } = &*volume;
    let with_leader = node.survey(&view, &volume, SURVEY_TIME).await.iter().flatten().count();
    let zones = zones_of(&view, &volume);
    let mut fields = json!({
        "ID": volume.id,
        "Name": settings.name,
        "Owner": settings.owner,
        "Description": terms.description,
        "CreateTime": date_and_time(volume.created),
        "Status": NORMAL,
        "Capacity": terms.capacity_gib,
        "DpReplicaNum": terms.replicas,
        "DpCnt": volume.partitions(),
        "RwDpCnt": if volume.is_full() { 0 } else { with_leader },
        "FewestReplicas": view.partitions_of(&volume).map(|it| it.settled_nodes().len()).min(),
        "UsedSize": node.metadata.summary(deadline()).await?.used_bytes(&volume),
        "MaxDataPartitionID": volume.birth.id_range().end.0 - 1,
        "ZoneName": zones.iter().join(","),
        "CrossZone": zones.len() > 1,
        "FollowerRead": false,
        "Forbidden": false,
        "VolType": 0,
        "MpCnt": 0,
        "MpReplicaNum": 0,
        "MaxMetaPartitionID": 0,
        "InodeCount": 0,
        "DentryCount": 0,
    });
    for (key, value) in shape::describe(&settings.shape) {
        fields[key] = value;
    }
    success(fields)
}

/// The volumes
#[utoipa::path(get, path = "/vol/list", operation_id = "adminListVols", tag = "views",
    params(("keywords" = Option<String>, Query, description = "A part of the name")))]
async fn list(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let keywords = parameters.text("keywords").unwrap_or_default();
    let view = node.metadata.current_view(deadline()).await?;
    let summary = node.metadata.summary(deadline()).await?;
    let volumes =
        view.volumes.values().filter(|volume| volume.settings.name.as_str().contains(keywords));
    let rows = volumes.map(|volume| {
        json!({
            "Name": volume.settings.name,
            "Owner": volume.settings.owner,
            "CreateTime": volume.created.seconds(),
            "Status": NORMAL,
            "TotalSize": volume.terms.capacity_bytes(),
            "UsedSize": summary.used_bytes(volume),
        })
    });
    success(rows.collect_vec())
}

/// Change a volume. A new replica count is reached afterwards, by moves
#[utoipa::path(method(get, post), path = "/vol/update", operation_id = "adminUpdateVol", tag = "admin", params(
    OwnedVolume,
    ("owner" = Option<String>, Query, description = "A user that exists. The old owner loses its access"),
    ("zoneName" = Option<String>, Query, description = "It must name every zone, or those that the volume is in"),
    ("capacity" = Option<u32>, Query, description = "GiB"),
    ("description" = Option<String>, Query),
    ("replicaNum" = Option<u8>, Query),
    ("unpin" = Option<bool>, Query, description = "Hand partitions that were placed by hand back to the planner"),
))]
async fn update(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let update = VolumeUpdate {
        description: description(parameters.text("description"))?,
        capacity: capacity(&parameters)?.map(|capacity| (CapacityChange::Any, capacity)),
        replicas: replicas(&parameters)?,
        unpin: parameters.optional("unpin")?.unwrap_or(false),
    };
    check_zones(&node, &parameters).await?;
    match parameters.optional("owner")? {
        Some(owner) => change_with_owner(&node, &parameters, update, owner).await,
        None => change(&node, &parameters, update).await,
    }
}

/// The owner changes last, since `authKey` is the old one's. So it is checked first, and only a
/// change that is made meanwhile can leave the request half done.
async fn change_with_owner(
    node: &Node,
    parameters: &Parameters,
    update: VolumeUpdate,
    owner: UserId,
) -> Answer {
    let (view, volume) = named_volume(node, parameters).await?;
    let (name, auth_key) = (&volume.settings.name, parameters.required::<String>("authKey")?);
    if !view.users.contains_key(&owner) {
        return Err(Refusal::NoUser.into());
    }
    node.update_volume(name, &auth_key, update).await?;
    let changed =
        node.set_owner(name, &owner, |view, _| authorize(view, name, &auth_key).map(drop));
    let unconfirmed = changed.await.map_err(|failure| {
        let message =
            format!("the volume was updated, but perhaps not its owner: {}", failure.message);
        Failure::new(Code::OutcomeUnknown, message)
    })?;
    success(unconfirmed.after(format!("updated volume {name}")))
}

/// Raise a volume's capacity
#[utoipa::path(method(get, post), path = "/vol/expand", operation_id = "adminVolExpand", tag = "admin",
    params(OwnedVolume, ("capacity" = u32, Query, description = "GiB")))]
async fn expand(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    resize(&node, &parameters, CapacityChange::Expand).await
}

/// Lower a volume's capacity, to no less than 1.01 times what it holds
#[utoipa::path(method(get, post), path = "/vol/shrink", operation_id = "adminVolShrink", tag = "admin",
    params(OwnedVolume, ("capacity" = u32, Query, description = "GiB")))]
async fn shrink(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    resize(&node, &parameters, CapacityChange::Shrink).await
}

async fn resize(node: &Node, parameters: &Parameters, way: CapacityChange) -> Answer {
    let capacity = capacity(parameters)?.ok_or_else(|| BadParameter::missing("capacity"))?;
    change(
        node,
        parameters,
        VolumeUpdate { capacity: Some((way, capacity)), ..VolumeUpdate::default() },
    )
    .await
}

async fn change(node: &Node, parameters: &Parameters, update: VolumeUpdate) -> Answer {
    let (name, auth_key): (_, String) =
        (parameters.required("name")?, parameters.required("authKey")?);
    node.update_volume(&name, &auth_key, update).await?;
    success(format!("updated volume {name}"))
}

/// Delete a volume, for good
#[utoipa::path(
    method(get, post),
    path = "/vol/delete",
    operation_id = "adminDeleteVol",
    tag = "admin",
    params(OwnedVolume)
)]
async fn delete(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let (name, auth_key): (_, String) =
        (parameters.required("name")?, parameters.required("authKey")?);
    node.delete_volume(&name, &auth_key).await?;
    success(format!("deleted volume {name}"))
}
