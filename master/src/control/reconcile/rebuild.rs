//! Replaces this node's replicas that have failed, or will not open, by new ones.
//!
//! A failed replica may hold a vote or an entry that others count on, so it is not just emptied.
//! Its partition first commits its removal, which takes a quorum without it. Until then the replica
//! stays as it is. It is then deleted, the node reports it as missing, and the leader
//! adds and fills a new one.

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
/// How long a failed replica is left alone. A command that no replica can apply stops them all
/// within this time. The partition then has no quorum to remove any of them, so none is deleted.
const GRACE: Duration = Duration::from_secs(1);
const ASKING_TIME: Duration = Duration::from_secs(2);
/// How long after a rebuild the same replica is not rebuilt again, so that one which fails at once
/// is not refilled over and over.
const RESPITE: Duration = Duration::from_secs(30);
/// How long the removal of a failed metadata replica may take. A node is of little use without the
/// metadata, so it then exits rather than wait for a quorum.
const METADATA_TIME: Duration = Duration::from_secs(30);

/// Rebuilds the replicas that the last pass found stopped.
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
            rebuilt
                .extend(rebuild(&shared, bulk).await?.into_iter().map(|id| (id, Instant::now())));
        }
    }
}

/// Ends the node once a leader has contradicted one of its replicas, by disagreeing with what the
/// replica knows to be committed. Such a replica is not removed and deleted like other failed ones.
/// The node restarts, sets its data aside, and has the replica refilled.
pub(super) async fn watch_for_contradictions(
    server: RaftServer,
    refills: Refills,
    timeout: Duration,
) -> Result<Infallible> {
    while server.contradicted_partitions().is_empty() || refills.has_failed {
        sleep(timeout).await;
    }
    // One operator error contradicts many replicas, each when its leader reaches it. Waiting lets
    // one restart serve them all.
    sleep(3 * timeout).await;
    Err(anyhow!("a leader has contradicted replicas on this node"))
}

/// Removes these failed replicas from their partitions, where a leader answers, and deletes them.
/// Returns those that are gone.
pub(super) async fn rebuild(shared: &Reconciler, ids: &[PartitionId]) -> Result<Vec<PartitionId>> {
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

    // No replica starts while this lock is held, so the replica that is removed from its partition
    // is the same one that is deleted.
    let _turn = turn.lock().await;
    let (stored, deadline) = (replicas.server.stored_partitions(), Deadline::after(ASKING_TIME));
    let contradicted = replicas.server.contradicted_partitions();
    able.retain(|placed| {
        stored.binary_search(&placed.id()).is_ok()
            && contradicted.binary_search(&placed.id()).is_err()
            && replicas.server.partition(placed.id()).is_none()
    });
    let remove = async |placed: &Placed<'_>| {
        let peers = locator.handle(placed.id());
        remove_self(&*peers, replicas.server.node_id(), deadline).await.then_some(placed.id())
    };
    let removed = join_all(able.iter().map(remove)).await.into_iter().flatten().collect();
    let dropped = replicas.delete_and_erase(removed).await?;
    for id in &dropped {
        warn!(partition = %id, "dropped a failed replica: its peers will fill a new one");
        metrics::counter!("master_replicas_rebuilt_total").increment(1);
    }
    Ok(dropped)
}

/// Removes and deletes this node's failed replica of the metadata group, and returns the error that
/// the node is to end with. Everything else depends on that replica, so the new one is opened by a
/// restart: the error is a [`Restart`] if the replica is gone, and a plain failure if not.
pub(crate) async fn rebuild_metadata(server: &RaftServer, cause: Error) -> anyhow::Error {
    let failure = anyhow!("the metadata group has stopped on this node: {cause}");
    let others = server.status().peers.into_iter().map(|peer| peer.node).collect_vec();
    if others.is_empty() || !matches!(cause, Error::Failed(_)) {
        return failure;
    }
    error!("{failure}");
    sleep(GRACE).await;
    let peers = server.remote(METADATA_PARTITION, others);
    if remove_self(&*peers, server.node_id(), Deadline::after(METADATA_TIME)).await
        && server.delete_partition(METADATA_PARTITION).await.is_ok()
    {
        return Restart("its replica of the metadata is to be filled again").into();
    }
    failure
}

/// Asks the partition to remove `node`. Returns whether that was committed by the deadline.
async fn remove_self(partition: &dyn Partition, node: NodeId, deadline: Deadline) -> bool {
    deadline.retry(|| partition.change_member(&[MemberChange::Remove(node)])).await.is_ok()
}
