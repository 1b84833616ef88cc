//! Finishes the deletion of volumes on this node, after a pass has deleted their replicas. One task
//! erases their data, and another reports to the metadata group.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use raftstore::NodeId;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tracing::info;

use crate::base::deadline::Deadline;
use crate::node::{Metadata, ReconcileStatus};
use crate::state::metadata::{Change, Deleted, View};
use crate::store::Store;

const REPORT_TIME: Duration = Duration::from_secs(5);

/// Erases the data of deleted volumes from the store. It runs apart from the passes, so that
/// its wait for the disk delays no creation. It goes over all deleted ids each time, and so also
/// finishes an erasure that a crash cut short.
pub(super) async fn erase_deleted(
    store: Store,
    mut deleted: watch::Receiver<Deleted>,
) -> Result<Infallible> {
    loop {
        deleted.changed().await?;
        let (store, Deleted(ids)) = (store.clone(), deleted.borrow_and_update().clone());
        let erased = spawn_blocking(move || store.erase(ids)).await?;
        if erased.context("cannot erase a deleted volume")? {
            info!("erased the data of deleted volumes");
        }
    }
}

/// Tells the metadata group which deleted volumes this node has stopped serving. A volume's name is
/// not free while a node may still run its replicas.
pub(super) async fn report_retired(
    node: NodeId,
    metadata: Metadata,
    status: ReconcileStatus,
) -> Result<Infallible> {
    let owed = |view: &View| {
        let owed = view.retired.values().filter(|retired| retired.holders.contains(&node));
        owed.map(|retired| retired.id).collect_vec()
    };
    loop {
        let view = metadata.wait_for(|view| !owed(view).is_empty()).await;
        status.wait_for(|pass| pass.revision >= view.revision()).await;
        let report = Change::Released { node, volumes: owed(&view) };
        let deadline = Deadline::after(REPORT_TIME);
        if metadata.change(&report, deadline).await.is_ok() {
            deadline.limit(metadata.wait_for(|later| later.revision() > view.revision())).await;
        } else {
            deadline.pause().await;
        }
    }
}
