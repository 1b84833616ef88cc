//! Replaces this node's replicas that have failed, or will not open, by new ones.
//!
//! A failed replica may hold a vote or an entry that others count on, so it is not just emptied. Its
//! partition first commits its removal, which takes a quorum without it; until then it stays as it
//! is. It is then deleted, a blank one is opened in its place, and the leader adds that and fills it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::{Error, MemberChange, NodeId, Partition, PartitionId, RaftServer};
use tokio::time::sleep;
use tracing::{error, warn};

use super::Reconciler;
use crate::base::deadline::Deadline;
use crate::node::Restart;
use crate::node::folder::Refills;
use crate::state::metadata::{METADATA_PARTITION, Placed};

const BULK: usize = 1024;
/// A command that no replica can apply stops them all within this time, and then none is removed.
const GRACE: Duration = Duration::from_secs(1);
const ASKING_TIME: Duration = Duration::from_secs(2);
/// A replica that fails again at once is not refilled over and over.
const RESPITE: Duration = Duration::from_secs(30);
/// A node is of little use without the metadata, so it does not wait longer for a quorum.
const METADATA_TIME: Duration = Duration::from_secs(30);

pub(super) async fn rebuild_failed(shared: Arc<Reconciler>) -> Result<Infallible> {
    let mut rebuilt: HashMap<PartitionId, Instant> = HashMap::new();
    loop {
        shared.status.wait_for(|pass| !pass.stopped.is_empty()).await;
        sleep(GRACE).await;
        rebuilt.retain(|_, when| when.elapsed() < RESPITE);
        let pass = shared.status.last().clone();
        let stopped = pass.into_iter().flat_map(|pass| pass.stopped);
        let suspects = stopped.filter(|id| !rebuilt.contains_key(id)).collect_vec();
        for bulk in suspects.chunks(BULK) {
            for id in rebuild(&shared, bulk).await? {
                warn!(partition = %id, "dropped a failed replica: its peers will fill a new one");
                metrics::counter!("master_replicas_rebuilt_total").increment(1);
                rebuilt.insert(id, Instant::now());
            }
        }
    }
}

/// Ends the node once a leader has contradicted one of its replicas. Such a replica is not removed and
/// deleted like other failed ones: the node restarts, sets its data aside, and has it refilled.
pub(super) async fn watch_for_contradictions(
    server: RaftServer,
    refills: Refills,
    timeout: Duration,
) -> Result<Infallible> {
    while server.contradicted_partitions().is_empty() || refills.has_failed {
        sleep(timeout).await;
    }
    // One slip contradicts many replicas, each as its leader reaches it. One restart serves them all.
    sleep(3 * timeout).await;
    Err(anyhow!("a leader has contradicted replicas on this node"))
}

/// Returns those that it has removed and deleted.
async fn rebuild(shared: &Reconciler, ids: &[PartitionId]) -> Result<Vec<PartitionId>> {
    let Reconciler { replicas, metadata, locator, turn, .. } = shared;
    let (view, deadline) = (metadata.view(), Deadline::after(ASKING_TIME));
    let with_quorum = async |&id: &PartitionId| {
        let placed = view.partition(id)?;
        locator.ask_leader(placed, deadline).await.map(|_| placed)
    };
    let mut able: Vec<Placed> =
        join_all(ids.iter().map(with_quorum)).await.into_iter().flatten().collect();
    if able.is_empty() {
        return Ok(Vec::new());
    }

    // No replica starts during the turn, so the one that is removed is the one that is deleted.
    let _turn = turn.lock().await;
    let (stored, deadline) = (replicas.server.stored_partitions(), Deadline::after(ASKING_TIME));
    let contradicted = replicas.server.contradicted_partitions();
    able.retain(|placed| {
        stored.binary_search(&placed.id()).is_ok()
            && contradicted.binary_search(&placed.id()).is_err()
            && replicas.server.partition(placed.id()).is_none()
    });
    let remove = async |placed: &Placed<'_>| {
        let peers = locator.handle(placed.volume, placed.slot);
        resign(&*peers, replicas.server.node_id(), deadline).await.then_some(placed.id())
    };
    let removed = join_all(able.iter().map(remove)).await.into_iter().flatten().collect();
    replicas.delete_and_erase(removed).await
}

/// Does the same for the node's replica of the metadata group, and says how the node is to end. All
/// else hangs on that replica, so the new one is opened by a restart.
pub(crate) async fn rebuild_metadata(server: &RaftServer, cause: Error) -> anyhow::Error {
    let failure = anyhow!("the metadata group has stopped on this node: {cause}");
    let others = server.status().peers.into_iter().map(|peer| peer.node).collect_vec();
    if others.is_empty() || !matches!(cause, Error::Failed(_)) {
        return failure;
    }
    error!("{failure}");
    sleep(GRACE).await;
    let peers = server.remote(METADATA_PARTITION, others);
    if resign(&*peers, server.node_id(), Deadline::after(METADATA_TIME)).await
        && server.delete_partition(METADATA_PARTITION).await.is_ok()
    {
        return Restart("its replica of the metadata is to be filled again").into();
    }
    failure
}

/// Whether the partition has committed a membership without `node` by the deadline.
async fn resign(partition: &dyn Partition, node: NodeId, deadline: Deadline) -> bool {
    deadline.retry(|| partition.change_member(&[MemberChange::Remove(node)])).await.is_ok()
}
