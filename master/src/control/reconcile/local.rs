//! Opens, deletes and erases this node's replicas of volumes' partitions. The other files decide which.
//!
//! To *delete* a replica removes its log from the library. To *erase* it removes its data from the
//! store.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::{Error, NodeId, Partition, PartitionConfig, PartitionId, Pending, RaftServer};
use tokio::task::spawn_blocking;
use tracing::{debug, error, info};

use crate::base::deadline::Deadline;
use crate::node::folder::Refills;
use crate::state::kv::{self, Write};
use crate::state::metadata::{Deleted, METADATA_PARTITION, Placed, View};
use crate::state::usage::Meters;
use crate::store::Store;

/// How many replicas are opened at once: enough to share their syncs, and a bound on memory.
const BULK: usize = 4096;

/// How long the opening of a replica waits for an earlier replica of the same partition to close.
const CLOSING_TIME: Duration = Duration::from_secs(30);

/// This node's replicas, apart from that of the metadata group.
#[derive(Clone)]
pub(super) struct LocalReplicas {
    pub(super) server: RaftServer,
    pub(super) store: Store,
    pub(super) meters: Meters,
    pub(super) refills: Refills,
}

impl LocalReplicas {
    /// Lists the replicas that have a log on this node, in order of id.
    pub(super) fn stored(&self) -> impl Iterator<Item = PartitionId> + use<> {
        self.server.stored_partitions().into_iter().filter(|&id| id != METADATA_PARTITION)
    }

    pub(super) async fn sync_metadata(&self) -> Result<()> {
        let store = self.store.clone();
        Ok(spawn_blocking(move || store.sync_metadata()).await??)
    }

    /// Opens replicas that are not running. Returns those that did not open, with the cause.
    pub(super) async fn open(
        &self,
        view: &Arc<View>,
        ids: &[PartitionId],
    ) -> Result<Vec<(PartitionId, Error)>> {
        let mut failures = Vec::new();
        for bulk in ids.chunks(BULK) {
            let (removed, failed): (Vec<_>, Vec<_>) = self
                .open_bulk(view, bulk.to_vec(), initial_config)
                .await?
                .into_iter()
                .partition(|(_, cause)| *cause == Error::Removed);
            failures.extend(failed);
            // This node founded these partitions, and was later removed from them. It must not
            // found them again, so its replicas start blank and join.
            let removed = removed.into_iter().map(|(id, _)| id).collect();
            failures.extend(
                self.open_bulk(view, removed, |_, placed| PartitionConfig::join(placed.id()))
                    .await?,
            );
        }
        match ids.len() - failures.len() {
            0 => {}
            replicas if view.moving.is_empty() => info!(replicas, "opened replicas"),
            replicas => debug!(replicas, "opened replicas"),
        }
        Ok(failures)
    }

    /// Opens replicas, and retries those that are busy. A partition that returns to this node just
    /// after it has left must wait for its previous replica to close.
    async fn open_bulk(
        &self,
        view: &Arc<View>,
        mut ids: Vec<PartitionId>,
        config: fn(NodeId, Placed) -> PartitionConfig,
    ) -> Result<Vec<(PartitionId, Error)>> {
        let (mut failures, deadline) = (Vec::new(), Deadline::after(CLOSING_TIME));
        loop {
            let (busy, failed): (Vec<_>, Vec<_>) = self
                .try_to_open(view, ids, config)
                .await?
                .into_iter()
                .partition(|(_, cause)| *cause == Error::Busy);
            failures.extend(failed);
            if busy.is_empty() || !deadline.pause().await {
                failures.extend(busy);
                return Ok(failures);
            }
            ids = busy.into_iter().map(|(id, _)| id).collect();
        }
    }

    async fn try_to_open(
        &self,
        view: &Arc<View>,
        ids: Vec<PartitionId>,
        config: fn(NodeId, Placed) -> PartitionConfig,
    ) -> Result<Vec<(PartitionId, Error)>> {
        let (this, view) = (self.clone(), Arc::clone(view));
        let start_all = move || {
            let start = |placed: Placed| this.start(placed, config(this.server.node_id(), placed));
            ids.into_iter().filter_map(|id| Some((id, start(view.partition(id)?)))).collect_vec()
        };
        let mut failures = Vec::new();
        for (id, starting) in spawn_blocking(start_all).await? {
            let failure = match starting {
                Ok(pending) => pending.await.err(),
                Err(error) => Some(Error::Failed(error.to_string())),
            };
            failures.extend(failure.map(|cause| (id, cause)));
        }
        Ok(failures)
    }

    /// Stops and deletes this node's replicas of deleted volumes. Their data is erased later.
    pub(super) async fn delete_all(&self, deleted: &Deleted) -> Result<()> {
        let doomed = self
            .server
            .stored_partitions()
            .into_iter()
            .filter(|&id| deleted.contains(id))
            .collect_vec();
        if doomed.is_empty() {
            return Ok(());
        }
        // The replicas are stopped first. Deleting a running one would destroy its state machine
        // with a flush of its own, while stopped ones are erased together. A replica that fails to
        // stop is destroyed by its deletion, which is only slower.
        join_all(
            doomed.iter().filter_map(|&id| self.server.partition(id)).map(|replica| replica.stop()),
        )
        .await;
        let deletions = join_all(doomed.iter().map(|&id| self.server.delete_partition(id))).await;
        match deletions.into_iter().find_map(Result::err) {
            Some(cause) => {
                error!(%cause, "some replicas of deleted volumes remain until the next start")
            }
            None => info!(replicas = doomed.len(), "deleted replicas"),
        }
        Ok(())
    }

    /// Deletes replicas that are not running, and erases their data. Returns those that are gone.
    pub(super) async fn delete_and_erase(
        &self,
        doomed: Vec<PartitionId>,
    ) -> Result<Vec<PartitionId>> {
        let deletions = join_all(doomed.iter().map(|&id| self.server.delete_partition(id))).await;
        let deleted =
            doomed.into_iter().zip(deletions).filter_map(|(id, done)| done.ok().map(|()| id));
        let deleted = deleted.collect_vec();

        let (store, ranges) =
            (self.store.clone(), deleted.iter().copied().map(range_of).collect_vec());
        spawn_blocking(move || store.erase(ranges)).await?.context("cannot erase a replica")?;
        Ok(deleted)
    }

    /// Starts one replica, which must not be running. It blocks on the store.
    fn start(
        &self,
        placed: Placed,
        config: PartitionConfig,
    ) -> io::Result<Pending<Arc<dyn Partition>>> {
        let (node, meters) = (self.server.node_id(), self.meters.clone());
        let machine = kv::open(&self.store, meters, node, placed.volume, placed.slot)?;
        let config = self.refills.permit(placed.id(), config).frees_space(Write::frees_space);
        Ok(self.server.create_partition(config.starts_empty(), machine))
    }
}

/// Chooses how a replica starts. Only a founder of the partition starts with a membership. Any
/// other replica starts blank, or as it was stored.
fn initial_config(node: NodeId, placed: Placed) -> PartitionConfig {
    let founders = placed.volume.initial.founders(placed.slot);
    if !founders.contains(&node) {
        return PartitionConfig::join(placed.id());
    }
    PartitionConfig::bootstrap(placed.id(), founders.iter().copied()).first_leader(founders[0])
}

/// Returns the range of ids that holds just this partition.
pub(super) fn range_of(id: PartitionId) -> Range<PartitionId> {
    id..PartitionId(id.0 + 1)
}
