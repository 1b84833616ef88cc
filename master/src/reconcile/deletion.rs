//! Carries out the deletion of volumes on this node: their replicas, and then their data.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use itertools::Itertools;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tracing::{error, info};

use super::sync_store;
use crate::deadline::Deadline;
use crate::metadata::{Change, Deleted, View};
use crate::node::Node;

const REPORT_TIME: Duration = Duration::from_secs(5);

pub(super) async fn delete_replicas(node: &Node, deleted: &Deleted) -> Result<()> {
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
pub(super) async fn erase_deleted(
    node: Arc<Node>,
    mut deleted: watch::Receiver<Deleted>,
) -> Result<Infallible> {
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
pub(super) async fn report_retired(node: Arc<Node>) -> Result<Infallible> {
    let owed = |view: &View| {
        let owed = view.retired.values().filter(|retired| retired.holders.contains(&node.id()));
        owed.map(|retired| retired.id).collect_vec()
    };
    loop {
        let view = node.metadata.wait_for(|view| !owed(view).is_empty()).await;
        node.readiness.wait_for(|pass| pass.revision >= view.revision()).await;
        let report = Change::Released { node: node.id(), volumes: owed(&view) };
        let deadline = Deadline::after(REPORT_TIME);
        if node.metadata.change(&report, deadline).await.is_ok() {
            deadline
                .limit(node.metadata.wait_for(|later| later.revision() > view.revision()))
                .await;
        } else {
            deadline.pause().await;
        }
    }
}
