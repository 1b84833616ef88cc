//! The routes that create, show, change and delete volumes.

use itertools::Itertools;
use raftstore_api::volumes::*;

use super::figures::{NORMAL, date_and_time};
use super::{Answer, Context, Routes, description, named_volume, parameters};
use crate::base::deadline::Deadline;
use crate::http::parameters::BadParameter;
use crate::node::SURVEY_TIME;
use crate::service::admin::{CapacityChange, NewVolume, VolumeUpdate};
use crate::state::kv::{self, Shape};
use crate::state::metadata::{Volume, VolumeSettings};

const DEFAULT_PARTITIONS: u32 = 3;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(parameters(CREATE, create))
        .routes(parameters(GET, get))
        .routes(parameters(LIST, list))
        .routes(parameters(UPDATE, update))
        .routes(parameters(EXPAND, expand))
        .routes(parameters(SHRINK, shrink))
        .routes(parameters(DELETE, delete))
}

/// Works out a new volume's shape (its layout and engine) and its partition count from the request.
fn shape(request: &CreateVolume) -> Result<(Shape, u32), BadParameter> {
    let (layout, partitions) = match (request.layout, &request.split_keys) {
        (None | Some(Layout::Hash), None) => {
            (kv::Layout::Hash, request.dp_count.unwrap_or(DEFAULT_PARTITIONS))
        }
        (None | Some(Layout::Hash), Some(_)) => {
            return Err(BadParameter::new("splitKeys", "only layout=range takes them"));
        }
        (Some(Layout::Range), list) => {
            let splits =
                list.iter().flat_map(|list| list.split(',')).map(str::to_owned).collect_vec();
            kv::Layout::check_splits(&splits).map_err(|why| BadParameter::new("splitKeys", why))?;
            let partitions = splits.len() as u32 + 1;
            if request.dp_count.is_some_and(|asked| asked != partitions) {
                let problem = format!("splitKeys make it {partitions}, so leave it out");
                return Err(BadParameter::new("dpCount", problem));
            }
            (kv::Layout::Range(splits), partitions)
        }
    };
    let engine = match request.engine {
        None | Some(Engine::Disk) => kv::Engine::Disk,
        Some(Engine::Memory) => kv::Engine::Memory,
    };
    Ok((Shape { layout, engine, ..Shape::default() }, partitions))
}

async fn create(app: Context, request: CreateVolume) -> Answer<String> {
    let (shape, partitions) = shape(&request)?;
    let done = format!("created volume {} with {partitions} partitions", request.name);
    let volume = NewVolume {
        settings: VolumeSettings { name: request.name, owner: request.owner, shape },
        description: description(request.description)?.unwrap_or_default(),
        capacity_gib: request.capacity,
        partitions,
        replicas: request.replica_num.filter(|&replicas| replicas > 0),
    };
    app.volumes.check_zones(&volume.settings.name, request.zone_name.as_deref()).await?;
    app.volumes.create(volume).await?;
    Ok(done)
}

async fn get(app: Context, WhichVolume { name }: WhichVolume) -> Answer<VolumeInfo> {
    let (view, volume) = named_volume(&app.node, &name).await?;
    let Volume { settings, limits, .. } = &*volume;
    let with_leader =
        app.node.locator.survey(&view, &volume, SURVEY_TIME).await.iter().flatten().count();
    let zones = view.zones_of(&volume);
    let (layout, split_keys) = match &settings.shape.layout {
        kv::Layout::Hash => (Layout::Hash, None),
        kv::Layout::Range(splits) => (Layout::Range, Some(splits.clone())),
    };
    Ok(VolumeInfo {
        used_size: app.node.metadata.summary(Deadline::standard()).await?.used_bytes(&volume),
        id: volume.id.0,
        name,
        owner: settings.owner.clone(),
        description: limits.description.clone(),
        create_time: date_and_time(volume.created),
        capacity: limits.capacity_gib,
        dp_replica_num: limits.replicas,
        dp_cnt: volume.partitions(),
        rw_dp_cnt: if volume.is_full() { 0 } else { with_leader },
        fewest_replicas: view.partitions_of(&volume).map(|it| it.last_known_members().len()).min(),
        max_data_partition_id: volume.initial.id_range().end.0 - 1,
        zone_name: zones.iter().join(","),
        cross_zone: zones.len() > 1,
        layout,
        split_keys,
        engine: match settings.shape.engine {
            kv::Engine::Disk => Engine::Disk,
            kv::Engine::Memory => Engine::Memory,
        },
        unused: UnusedVolumeFields::default(),
    })
}

async fn list(app: Context, Search { keywords }: Search) -> Answer<Vec<VolumeRow>> {
    let keywords = keywords.unwrap_or_default();
    let view = app.node.metadata.current_view(Deadline::standard()).await?;
    let summary = app.node.metadata.summary(Deadline::standard()).await?;
    let volumes = view.volumes.values().filter(|it| it.settings.name.as_str().contains(&keywords));
    let rows = volumes.map(|volume| VolumeRow {
        name: volume.settings.name.clone(),
        owner: volume.settings.owner.clone(),
        create_time: volume.created.seconds(),
        status: NORMAL,
        total_size: volume.limits.capacity_bytes(),
        used_size: summary.used_bytes(volume),
    });
    Ok(rows.collect())
}

async fn update(app: Context, request: UpdateVolume) -> Answer<String> {
    let UpdateVolume { name, auth_key, owner, .. } = request;
    let update = VolumeUpdate {
        description: description(request.description)?,
        capacity: request.capacity.map(|capacity| (CapacityChange::Any, capacity)),
        replicas: request.replica_num.filter(|&replicas| replicas > 0),
        unpin: request.unpin == Some(true),
    };
    app.volumes.check_zones(&name, request.zone_name.as_deref()).await?;
    let done = format!("updated volume {name}");
    match owner {
        Some(owner) => {
            Ok(app.volumes.update_with_owner(&name, &auth_key, update, &owner).await?.after(done))
        }
        None => app.volumes.update(&name, &auth_key, update).await.map(|()| done),
    }
}

async fn expand(app: Context, request: ResizeVolume) -> Answer<String> {
    resize(&app, request, CapacityChange::Expand).await
}

async fn shrink(app: Context, request: ResizeVolume) -> Answer<String> {
    resize(&app, request, CapacityChange::Shrink).await
}

async fn resize(app: &Context, request: ResizeVolume, way: CapacityChange) -> Answer<String> {
    let update =
        VolumeUpdate { capacity: Some((way, request.capacity)), ..VolumeUpdate::default() };
    app.volumes.update(&request.name, &request.auth_key, update).await?;
    Ok(format!("updated volume {}", request.name))
}

async fn delete(app: Context, OwnedVolume { name, auth_key }: OwnedVolume) -> Answer<String> {
    app.volumes.delete(&name, &auth_key).await?;
    Ok(format!("deleted volume {name}"))
}
