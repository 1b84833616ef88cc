//! The routes by which CubeFS's clients find a volume's partitions.

use raftstore_api::volumes::*;
use utoipa::openapi::RefOr;
use utoipa::openapi::path::ParameterIn;

use super::figures::{FoundPartition, NORMAL, volume_statistics};
use super::{Answer, Context, Routes, best_view, named_volume, parameters};
use crate::base::deadline::Deadline;
use crate::http::catalogue::text_parameter;
use crate::http::parameters::BadParameter;
use crate::node::{Node, SURVEY_TIME};
use crate::service::admin::authorize;
use crate::state::metadata::{Placed, View, Volume};

const SKIP_OWNER_VALIDATION: &str = "Skip-Owner-Validation";

pub(super) fn routes() -> Routes {
    let mut open = parameters(OPEN, open);
    let header = text_parameter(SKIP_OWNER_VALIDATION, ParameterIn::Header);
    let header = header.description(Some("With true, authKey is not needed")).build();
    for operation in open.1.paths.values_mut().flat_map(|it| [&mut it.get, &mut it.post]).flatten()
    {
        operation.parameters.get_or_insert_default().push(RefOr::T(header.clone()));
    }
    Routes::default()
        .routes(open)
        .routes(parameters(STATISTICS, statistics))
        .routes(parameters(PARTITIONS, partitions))
        .routes(parameters(META_PARTITIONS, meta_partitions))
}

/// Lists a volume's partitions, after asking their leaders who the members are.
async fn rows(node: &Node, view: &View, volume: &Volume) -> Vec<PartitionRow> {
    let size = view.size();
    let row = |(description, placed): (_, Placed)| {
        let found = FoundPartition::new(placed, description);
        PartitionRow {
            id: placed.id().0,
            status: found.status,
            replica_num: size.replicas_keeping(volume.limits.replicas, placed.nodes().len()),
            hosts: found.hosts(view),
            leader_addr: view.address(found.leader).to_owned(),
            epoch: volume.route_epoch.0,
            is_recover: placed.pending_move().is_some(),
            is_discard: false,
            partition_type: 0,
        }
    };
    let found = node.locator.survey(view, volume, SURVEY_TIME).await;
    found.into_iter().zip(view.partitions_of(volume)).map(row).collect()
}

async fn partitions(app: Context, WhichVolume { name }: WhichVolume) -> Answer<VolumePartitions> {
    let view = best_view(&app.node).await;
    let (view, volume) = match view.volumes.get(&name).cloned() {
        Some(volume) => (view, volume),
        None => named_volume(&app.node, &name).await?,
    };
    let data_partitions = rows(&app.node, &view, &volume).await;
    Ok(VolumePartitions { data_partitions, vol_read_only: volume.is_full() })
}

async fn open(app: Context, OpenVolume { name, auth_key }: OpenVolume) -> Answer<OpenedVolume> {
    let (view, volume) = named_volume(&app.node, &name).await?;
    if app.head.headers.get(SKIP_OWNER_VALIDATION).is_none_or(|skip| skip != "true") {
        authorize(&view, &name, &auth_key.ok_or_else(|| BadParameter::missing("authKey"))?)?;
    }
    let owner = view.users.get(&volume.settings.owner).map(|owner| owner.profile.clone());
    Ok(OpenedVolume {
        data_partitions: rows(&app.node, &view, &volume).await,
        name,
        owner: volume.settings.owner.clone(),
        status: NORMAL,
        follower_read: false,
        meta_partitions: Vec::new(),
        owner_keys: owner
            .map(|it| OwnerKeys { access_key: it.access_key, secret_key: it.secret_key }),
        create_time: volume.created.seconds(),
        vol_type: 0,
    })
}

async fn statistics(app: Context, WhichVolume { name }: WhichVolume) -> Answer<VolumeStatistics> {
    let (_, volume) = named_volume(&app.node, &name).await?;
    Ok(volume_statistics(&volume, Some(&app.node.metadata.summary(Deadline::standard()).await?)))
}

/// Lists CubeFS's meta partitions of a volume, of which there are none here.
async fn meta_partitions(app: Context, WhichVolume { name }: WhichVolume) -> Answer<Vec<u64>> {
    named_volume(&app.node, &name).await.map(|_| Vec::new())
}
