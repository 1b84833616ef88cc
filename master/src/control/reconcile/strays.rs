//! Drops *strays*: replicas that are stored here but placed elsewhere, and that the library has not
//! been told to drop. A stray was either removed while this node was away, or is a blank replica
//! whose move was redirected to another node.
//!
//! A placement is no proof that a replica is not needed. So the partition's leader has to say that this
//! node is not a member, and say it again once the replica is stopped and can promise nothing more.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::PartitionId;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::info;

use super::Reconciler;
use crate::base::deadline::Deadline;
use crate::state::metadata::View;

const BULK: usize = 4096;
/// How long a stray is left alone. In this time most hear of their removal, and go by themselves.
const GRACE: Duration = Duration::from_secs(2);
const ASKING_TIME: Duration = Duration::from_secs(2);

pub(super) async fn drop_strays(
    shared: Arc<Reconciler>,
    mut strays: watch::Receiver<Vec<PartitionId>>,
) -> Result<Infallible> {
    loop {
        let suspects = strays.wait_for(|strays| !strays.is_empty()).await?.clone();
        sleep(GRACE).await;
        for bulk in suspects.chunks(BULK) {
            let dismissed = dismissed(&shared, &shared.metadata.view(), bulk).await;
            if !dismissed.is_empty() {
                let _turn = shared.turn.lock().await;
                drop_replicas(&shared, dismissed).await?;
            }
        }
    }
}

/// Returns the partitions among `ids` that this node is out of: the view does not involve it, so it
/// is not about to become a member, and the leader says that it is not one.
async fn dismissed(shared: &Reconciler, view: &View, ids: &[PartitionId]) -> Vec<PartitionId> {
    let (node, deadline) = (shared.replicas.server.node_id(), Deadline::after(ASKING_TIME));
    let ask = async |&id: &PartitionId| {
        let placed = view.partition(id).filter(|placed| !placed.involved().contains(&node))?;
        let description = shared.locator.ask_leader(placed, deadline).await?;
        (!description.members.contains(&node)).then_some(id)
    };
    join_all(ids.iter().map(ask)).await.into_iter().flatten().collect()
}

/// Stops these replicas, asks their leaders again, and deletes those that are still dismissed. It
/// reopens the others that it has stopped. The caller holds the reconciler's lock.
async fn drop_replicas(shared: &Reconciler, mut ids: Vec<PartitionId>) -> Result<()> {
    let Reconciler { replicas, metadata, .. } = shared;
    let stored = replicas.server.stored_partitions();
    // A contradicted replica may hold the only copy of some writes, so it is not dropped here. Its
    // data has to be set aside first.
    let contradicted = replicas.server.contradicted_partitions();
    ids.retain(|id| stored.binary_search(id).is_ok() && contradicted.binary_search(id).is_err());
    let running = ids.iter().filter_map(|&id| replicas.server.partition(id)).collect_vec();
    let stops = join_all(running.iter().map(|replica| replica.stop())).await;
    let stopped =
        running.iter().zip(stops).filter_map(|(replica, stop)| stop.ok().map(|()| replica.id()));
    let stopped = stopped.collect_vec();

    let view = metadata.view();
    let deleted = replicas.delete_and_erase(dismissed(shared, &view, &ids).await).await?;
    if !deleted.is_empty() {
        info!(replicas = deleted.len(), "dropped replicas that had moved away");
    }

    let spared = stopped.into_iter().filter(|id| deleted.binary_search(id).is_err()).collect_vec();
    replicas.open(&view, &spared).await;
    Ok(())
}
