//! The routes that create, show, change and delete volumes.

use itertools::Itertools;
use raftstore_api::limits::MAX_SPLIT_KEYS;
use raftstore_api::volumes::*;

use super::figures::{NORMAL, date_and_time};
use super::{Answer, Context, Routes, description, named_volume, parameters};
use crate::base::deadline::Deadline;
use crate::http::parameters::BadParameter;
use crate::node::SURVEY_TIME;
use crate::service::admin::{CapacityChange, NewVolume, VolumeUpdate};
use crate::state::kv::{self, Shape};
use crate::state::metadata::{SplitBytes, Volume, VolumeSettings};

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
            if splits.len() > MAX_SPLIT_KEYS {
                return Err(BadParameter::new(
                    "splitKeys",
                    format!("there may be {MAX_SPLIT_KEYS} at most"),
                ));
            }
            let (partitions, layout) = (splits.len() as u32 + 1, kv::Layout::Range(splits));
            layout.check(partitions).map_err(|why| BadParameter::new("splitKeys", why))?;
            if request.dp_count.is_some_and(|asked| asked != partitions) {
                let problem = format!("splitKeys make it {partitions}, so leave it out");
                return Err(BadParameter::new("dpCount", problem));
            }
            (layout, partitions)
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
        split_bytes: request.split_bytes.map(SplitBytes).unwrap_or_default(),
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
    // The split keys that the cluster chooses are parts of users' keys, which no public view may show.
    let is_restored = view.restorations.get(&name).is_some_and(|last| last.volume == volume.id);
    let are_operators = *volume.layout() == settings.shape.layout && !is_restored;
    let split_keys = match volume.layout() {
        kv::Layout::Range(splits) if are_operators || !app.may_be_public => Some(splits.clone()),
        _ => None,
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
        max_data_partition_id: volume.routed().max().map_or(0, |id| id.0),
        zone_name: zones.iter().join(","),
        cross_zone: zones.len() > 1,
        layout: layout(&volume),
        split_keys,
        split_bytes: volume.split_bytes().0,
        engine: match settings.shape.engine {
            kv::Engine::Disk => Engine::Disk,
            kv::Engine::Memory => Engine::Memory,
        },
        unused: UnusedVolumeFields::default(),
    })
}

pub(in crate::http) fn layout(volume: &Volume) -> Layout {
    match volume.layout().scheme() {
        kv::Scheme::Hash => Layout::Hash,
        kv::Scheme::Range => Layout::Range,
    }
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
        split_bytes: request.split_bytes.map(SplitBytes),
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
