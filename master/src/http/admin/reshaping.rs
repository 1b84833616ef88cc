//! The routes that split and merge partitions, and list their ranges.

use std::collections::HashMap;

use itertools::Itertools;
use raftstore::PartitionId;
use raftstore_api::limits::MAX_KEY_BYTES;
use raftstore_api::partitions::*;
use raftstore_api::volumes::WhichVolume;

use super::partitions::named_partition;
use super::{Answer, Context, Routes, best_view, brief, parameters};
use crate::http::parameters::BadParameter;
use crate::service::admin::Cut;
use crate::state::kv::hand_over::Goal;
use crate::state::metadata::{HandOver, Refusal};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(parameters(RANGES, ranges))
        .routes(parameters(SPLIT, split))
        .routes(parameters(MERGE, merge))
        .routes(parameters(CREATE, create))
}

async fn ranges(app: Context, WhichVolume { name }: WhichVolume) -> Answer<VolumeRanges> {
    let view = best_view(&app.node).await;
    let volume = view.volumes.get(&name).ok_or(Refusal::NoVolume)?;
    let weights = app
        .node
        .metadata
        .weights(Some(volume.id), brief())
        .await
        .ok()
        .map(HashMap::<_, _>::from_iter);
    let range = |(id, slot): (PartitionId, u32)| {
        let weight = weights.as_ref().map(|all| all.get(&id).copied().unwrap_or_default());
        let region = volume.region(slot);
        PartitionRange {
            id: id.0,
            start: region.start().to_owned(),
            end: region.end().map(str::to_owned),
            used_size: weight.map(|weight| weight.bytes),
            load: weight.map(|weight| weight.load),
        }
    };
    let hand_over = |HandOver { transfer, is_merge, is_routed }: &HandOver| HandOverInfo {
        from: transfer.from.0,
        to: transfer.to.0,
        start: transfer.region.start().to_owned(),
        is_merge: *is_merge,
        is_routed: *is_routed,
    };
    let setback = volume.growth.as_ref().and_then(|growth| growth.setback.as_ref());
    Ok(VolumeRanges {
        layout: super::volumes::layout(volume),
        split_bytes: volume.split_bytes().0,
        ranges: volume.routed().zip(0..).map(range).collect(),
        hand_overs: volume.hand_overs().iter().map(hand_over).collect(),
        called_off: setback.map(|(it, reason)| CalledOff {
            from: it.from.0,
            to: it.to.0,
            reason: reason.clone(),
        }),
    })
}

async fn split(app: Context, SplitPartition { id, key }: SplitPartition) -> Answer<String> {
    if key.as_ref().is_some_and(|key| key.len() > MAX_KEY_BYTES) {
        return Err(BadParameter::new(
            "key",
            format!("it is over the limit of {MAX_KEY_BYTES} bytes"),
        )
        .into());
    }
    app.reshaping
        .split(PartitionId(id), key.as_deref().map_or(Cut::For(Goal::Halves), Cut::At))
        .await?;
    Ok(format!("partition {id} is being split"))
}

async fn merge(app: Context, which: WhichPartition) -> Answer<String> {
    let id = named_partition(&*best_view(&app.node).await, which)?.id();
    let next = app.reshaping.merge(id).await?;
    Ok(format!("partition {next} is being merged into {id}"))
}

async fn create(
    app: Context,
    CreatePartitions { name, count }: CreatePartitions,
) -> Answer<String> {
    let largest = app.reshaping.split_largest(&name, count.unwrap_or(1)).await?;
    Ok(format!("these partitions are being split: {}", largest.iter().join(", ")))
}
