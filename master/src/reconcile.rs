//! Makes this node's replicas agree with the metadata.
//!
//! A pass compares what should be here with what is, so a crash at any step needs no recovery of
//! its own. It acts only on a view that is durable here: after a restart the node knows every
//! replica that it has, with or without a quorum, and reopens none that it has begun to erase. A
//! replica is deleted only if the view shows that its volume was, never for being unlisted.

use std::collections::HashSet;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::{Partition, PartitionConfig, Pending};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{error, info};

use crate::deadline::Deadline;
use crate::kv;
use crate::metadata::{Change, Deleted, Volume};
use crate::node::Node;

/// How many replicas are opened at once: enough to share their syncs, and a bound on memory.
const BULK: usize = 4096;
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) async fn run(node: &Arc<Node>) -> Result<Infallible> {
    let (deleted, to_erase) = watch::channel(Deleted::default());
    tokio::select! {
            failure = follow_metadata(node, deleted) => failure,
            failure = erase_deleted(node, to_erase) => failure,
    failure = report_retired(node) => failure,
        }
}

async fn follow_metadata(node: &Arc<Node>, deleted: watch::Sender<Deleted>) -> Result<Infallible> {
    let mut views = node.metadata.staged_views();
    // The volumes whose replicas have been started, by first partition.
    let mut started = HashSet::new();
    let mut wanted: Vec<(Arc<Volume>, u32)> = Vec::new();
    loop {
        let view = Arc::clone(&views.borrow_and_update());
        sync_store(node).await?;
        for record in view.nodes.values().filter(|record| !node.founders.nodes().contains(record)) {
            node.server.add_node(record.id, &record.address)?;
        }
        let now_deleted = view.deleted_partitions();
        if now_deleted != *deleted.borrow() {
            delete_replicas(node, &now_deleted).await?;
            started.retain(|&first| !now_deleted.contains(first));
            deleted.send_replace(now_deleted);
        }
        wanted.retain(|(volume, _)| started.contains(&volume.birth.first));
        for volume in view.volumes.values().filter(|volume| started.insert(volume.birth.first)) {
            let slots = volume
                .birth
                .slots()
                .filter(|&slot| volume.birth.founders(slot).contains(&node.id()));
            wanted.extend(slots.map(|slot| (Arc::clone(volume), slot)));
        }
        wanted = start_replicas(node, &wanted).await?;
        node.reconciled.send_replace(view.revision());
        tokio::select! {
            () = sleep(RETRY_INTERVAL), if !wanted.is_empty() => {}
            changed = views.changed() => if changed.is_err() {
                // The metadata's replica has stopped, and the node is about to report why.
                return std::future::pending().await;
            }
        }
    }
}

/// Returns those that did not open.
async fn start_replicas(
    node: &Arc<Node>,
    wanted: &[(Arc<Volume>, u32)],
) -> Result<Vec<(Arc<Volume>, u32)>> {
    let mut failures = Vec::new();
    for bulk in wanted.chunks(BULK) {
        let (opener, owned) = (Arc::clone(node), bulk.to_vec());
        let start_all = move || {
            owned.iter().map(|(volume, slot)| start_replica(&opener, volume, *slot)).collect_vec()
        };
        for (starting, (volume, slot)) in spawn_blocking(start_all).await?.into_iter().zip(bulk) {
            let failure = match starting {
                Ok(pending) => pending.await.err().map(|error| error.to_string()),
                Err(error) => Some(error.to_string()),
            };
            failures.extend(failure.map(|cause| ((Arc::clone(volume), *slot), cause)));
        }
    }
    // The other replicas serve these partitions, and this node forwards to them.
    let unopened = failures.first().map(|((volume, slot), cause)| {
        format!(
            "{} replicas did not open, such as that of partition {}: {cause}",
            failures.len(),
            volume.birth.id(*slot)
        )
    });
    if node.unopened.send_replace(unopened.clone()) != unopened
        && let Some(unopened) = unopened
    {
        error!("{unopened}");
    }
    if wanted.len() > failures.len() {
        info!(replicas = wanted.len() - failures.len(), "opened replicas");
    }
    Ok(failures.into_iter().map(|(replica, _)| replica).collect())
}

fn start_replica(
    node: &Node,
    volume: &Volume,
    slot: u32,
) -> io::Result<Pending<Arc<dyn Partition>>> {
    let (id, founders) = (volume.birth.id(slot), volume.birth.founders(slot).collect_vec());
    let config = PartitionConfig::bootstrap(id, founders.iter().copied()).first_leader(founders[0]);
    kv::start(node, volume, slot, config)
}

async fn delete_replicas(node: &Arc<Node>, deleted: &Deleted) -> Result<()> {
    node.remotes.forget(deleted);
    let doomed = node
        .server
        .stored_partitions()
        .into_iter()
        .filter(|&id| deleted.contains(id))
        .collect_vec();
    if doomed.is_empty() {
        return Ok(());
    }
    // A running machine would be destroyed with a flush of its own. Stopped ones are erased together.
    // One that fails to stop is destroyed by its deletion, which is only slower.
    join_all(
        doomed.iter().filter_map(|&id| node.server.partition(id)).map(|replica| replica.stop()),
    )
    .await;
    let deletions = join_all(doomed.iter().map(|&id| node.server.delete_partition(id))).await;
    match deletions.into_iter().find_map(Result::err) {
        Some(cause) => {
            error!(%cause, "some replicas of deleted volumes remain until the next start")
        }
        None => info!(replicas = doomed.len(), "deleted replicas"),
    }
    // What they had staged must reach the disk before the erasure, not after it.
    sync_store(node).await
}

/// Runs apart from the passes, so that erasing a large volume delays no creation. It goes over all
/// deleted ids, and so also finishes an erasure that a crash cut short.
async fn erase_deleted(node: &Node, mut deleted: watch::Receiver<Deleted>) -> Result<Infallible> {
    loop {
        deleted.changed().await?;
        let (store, Deleted(ids)) = (node.store.clone(), deleted.borrow_and_update().clone());
        let erased = spawn_blocking(move || store.erase(ids)).await?;
        if erased.context("cannot erase a deleted volume")? {
            info!("erased the data of deleted volumes");
        }
    }
}

/// Tells the metadata group of the deletions that this node has carried out, which frees their names.
async fn report_retired(node: &Node) -> Result<Infallible> {
    let mut views = node.metadata.staged_views();
    loop {
        let view = Arc::clone(&views.borrow_and_update());
        let owed = view.retired.values().filter(|retired| retired.holders.contains(&node.id()));
        let volumes = owed.map(|retired| retired.id).collect_vec();
        if !volumes.is_empty() {
            node.reconciled_with(view.revision()).await;
            let report = Change::Released { node: node.id(), volumes };
            if node.metadata.change(&report, Deadline::after(RETRY_INTERVAL)).await.is_err() {
                sleep(RETRY_INTERVAL).await;
                continue;
            }
        }
        if views.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

async fn sync_store(node: &Node) -> Result<()> {
    let store = node.store.clone();
    Ok(spawn_blocking(move || store.sync()).await??)
}
