//! Drops replicas that are placed elsewhere, and that the library has not been told to drop: those
//! that were removed while this node was away, and blank ones whose move was aimed elsewhere.
//!
//! A placement is no proof that a replica is not needed. Its partition's leader has to say that this
//! node is not a member, and say it again once the replica is stopped and can promise nothing more.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::PartitionId;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::info;

use super::replicas::{only, open_replicas};
use super::{Turn, sync_store};
use crate::deadline::Deadline;
use crate::metadata::View;
use crate::node::Node;

const BULK: usize = 4096;
/// In this time most strays hear of their removal, and go by themselves.
const GRACE: Duration = Duration::from_secs(2);
const ASKING_TIME: Duration = Duration::from_secs(2);

pub(super) async fn drop_strays(
    node: Arc<Node>,
    turn: Turn,
    mut strays: watch::Receiver<Vec<PartitionId>>,
) -> Result<Infallible> {
    loop {
        let suspects = strays.wait_for(|strays| !strays.is_empty()).await?.clone();
        sleep(GRACE).await;
        for bulk in suspects.chunks(BULK) {
            let dismissed = dismissed(&node, &node.metadata.view(), bulk).await;
            if !dismissed.is_empty() {
                let _turn = turn.lock().await;
                drop_replicas(&node, dismissed).await?;
            }
        }
    }
}

/// Those whose leaders say that this node is no member, and that it is not about to become one of.
async fn dismissed(node: &Node, view: &View, ids: &[PartitionId]) -> Vec<PartitionId> {
    let deadline = Deadline::after(ASKING_TIME);
    let ask = async |&id: &PartitionId| {
        let placed = view.partition(id).filter(|placed| !placed.involved().contains(&node.id()))?;
        let description = node.ask_leader(placed, deadline).await?;
        (!description.members.contains(&node.id())).then_some(id)
    };
    join_all(ids.iter().map(ask)).await.into_iter().flatten().collect()
}

async fn drop_replicas(node: &Arc<Node>, mut ids: Vec<PartitionId>) -> Result<()> {
    let stored = node.server.stored_partitions();
    // A contradicted replica may hold the only copy of some writes, and is set aside first.
    let contradicted = node.server.contradicted_partitions();
    ids.retain(|id| stored.binary_search(id).is_ok() && contradicted.binary_search(id).is_err());
    let running = ids.iter().filter_map(|&id| node.server.partition(id)).collect_vec();
    let stops = join_all(running.iter().map(|replica| replica.stop())).await;
    let stopped =
        running.iter().zip(stops).filter_map(|(replica, stop)| stop.ok().map(|()| replica.id()));
    let stopped = stopped.collect_vec();

    let view = node.metadata.view();
    let deleted = delete_and_erase(node, dismissed(node, &view, &ids).await).await?;
    if !deleted.is_empty() {
        info!(replicas = deleted.len(), "dropped replicas that had moved away");
    }

    let spared = stopped.into_iter().filter(|id| deleted.binary_search(id).is_err()).collect_vec();
    open_replicas(node, &view, &spared).await?;
    Ok(())
}

/// Drops replicas that are not running, with their data. Returns those that are gone.
pub(super) async fn delete_and_erase(
    node: &Node,
    doomed: Vec<PartitionId>,
) -> Result<Vec<PartitionId>> {
    let deletions = join_all(doomed.iter().map(|&id| node.server.delete_partition(id))).await;
    let deleted = doomed.into_iter().zip(deletions).filter_map(|(id, done)| done.ok().map(|()| id));
    let deleted = deleted.collect_vec();
    // What they had staged must reach the disk before the erasure, not after it.
    sync_store(node).await?;
    let (store, ranges) = (node.store.clone(), deleted.iter().copied().map(only).collect_vec());
    spawn_blocking(move || store.erase(ranges)).await?.context("cannot erase a replica")?;
    Ok(deleted)
}
