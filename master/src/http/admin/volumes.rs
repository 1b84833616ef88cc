//! The routes that create, show, list and delete volumes.

use std::sync::Arc;

use axum::extract::State;
use serde_json::json;

use super::envelope::{Answer, Code, Failure, success};
use super::{date_and_time, deadline, shape};
use crate::http::parameters::{BadParameter, Parameters};
use crate::kv::Shape;
use crate::metadata::{Refusal, Volume, VolumeName, VolumeSettings};
use crate::node::Node;

const MAX_REPLICAS: u8 = 7;
const MAX_OWNER_BYTES: usize = 21;
const MAX_DESCRIPTION_BYTES: usize = 1024;
/// CubeFS's status of a volume that is not marked as deleted. Ours are gone at once.
const NORMAL: u8 = 0;

pub(super) async fn create(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let (shape, partitions) = shape::parse(&parameters)?;
    let settings = settings(&parameters, shape)?;
    // CubeFS's client sends 0 for the default.
    let replicas =
        parameters.number("replicaNum", 0..=MAX_REPLICAS)?.filter(|&replicas| replicas > 0);
    let done = format!("created volume {} with {partitions} partitions", settings.name);
    node.create_volume(settings, partitions, replicas, deadline()).await?;
    success(done)
}

fn settings(parameters: &Parameters, shape: Shape) -> Result<VolumeSettings, BadParameter> {
    let name = parameters.required("name")?;
    let owner: String = parameters.required("owner")?;
    let is_word = owner.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if owner.len() > MAX_OWNER_BYTES
        || !is_word
        || !owner.starts_with(|c: char| c.is_ascii_alphabetic())
    {
        let rule = format!(
            "it must be at most {MAX_OWNER_BYTES} letters, digits or `_`, and start with a letter"
        );
        return Err(BadParameter::new("owner", rule));
    }
    let capacity_gib = parameters
        .number("capacity", 1..=u32::MAX)?
        .ok_or_else(|| BadParameter::missing("capacity"))?;
    let description = parameters.text("description").unwrap_or_default().to_owned();
    if description.len() > MAX_DESCRIPTION_BYTES {
        return Err(BadParameter::new(
            "description",
            format!("it is over the limit of {MAX_DESCRIPTION_BYTES} bytes"),
        ));
    }
    Ok(VolumeSettings { name, owner, description, capacity_gib, shape })
}

async fn named_volume(node: &Node, parameters: &Parameters) -> Result<Arc<Volume>, Failure> {
    let name: VolumeName = parameters.required("name")?;
    let view = node.metadata.current_view(deadline()).await?;
    Ok(Arc::clone(view.volumes.get(&name).ok_or(Refusal::NoVolume)?))
}

pub(super) async fn get(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let volume = named_volume(&node, &parameters).await?;
    let (settings, placement) = (&volume.settings, &volume.birth.placement);
    let mut fields = json!({
        "ID": volume.id,
        "Name": settings.name,
        "Owner": settings.owner,
        "Description": settings.description,
        "CreateTime": date_and_time(volume.created),
        "Status": NORMAL,
        "Capacity": settings.capacity_gib,
        "DpReplicaNum": placement.replicas,
        "DpCnt": placement.partitions,
        "RwDpCnt": node.survey(&volume).await.iter().flatten().count(),
        "MaxDataPartitionID": volume.birth.id_range().end.0 - 1,
        "MpCnt": 0,
        "MpReplicaNum": 0,
        "MaxMetaPartitionID": 0,
    });
    for (key, value) in shape::describe(&settings.shape) {
        fields[key] = value;
    }
    success(fields)
}

pub(super) async fn list(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let keywords = parameters.text("keywords").unwrap_or_default();
    let view = node.metadata.current_view(deadline()).await?;
    let volumes =
        view.volumes.values().filter(|volume| volume.settings.name.as_str().contains(keywords));
    let rows = volumes.map(|volume| {
        json!({
            "Name": volume.settings.name,
            "Owner": volume.settings.owner,
            "CreateTime": volume.created.since_1970().as_secs(),
            "Status": NORMAL,
            "TotalSize": volume.capacity_bytes(),
        })
    });
    success(rows.collect::<Vec<_>>())
}

pub(super) async fn delete(State(node): State<Arc<Node>>, parameters: Parameters) -> Answer {
    let auth_key: String = parameters.required("authKey")?;
    // In CubeFS this takes a deletion back. Ignoring it would do the opposite of what was asked.
    if parameters.text("delete").is_some_and(|delete| delete != "true") {
        return Err(BadParameter::new(
            "delete",
            "it must be true, since a deletion cannot be undone",
        )
        .into());
    }
    let volume = named_volume(&node, &parameters).await?;
    if !auth_key.eq_ignore_ascii_case(&format!("{:x}", md5::compute(&volume.settings.owner))) {
        return Err(Failure::new(
            Code::WrongAuthKey,
            "authKey is not the MD5 of the volume's owner",
        ));
    }
    node.delete_volume(&volume, deadline()).await?;
    success(format!("deleted volume {}", volume.settings.name))
}
