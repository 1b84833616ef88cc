//! Opens, deletes and erases this node's replicas of volumes' partitions. The other files decide which.
//!
//! To *delete* a replica removes its log from the library. To *erase* it removes its data from the
//! store.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use itertools::Itertools;
use parking_lot::RwLock;
use raftstore::{Error, PartitionConfig, PartitionId, RaftServer};
use tokio::task::spawn_blocking;
use tracing::{debug, error, info};

use crate::node::folder::Refills;
use crate::state::kv::{self, Dues, Write};
use crate::state::metadata::{Deleted, METADATA_PARTITION, Placed, View};
use crate::state::usage::Meters;
use crate::store::Store;

/// How many replicas are opened at once: enough to share their syncs, and a bound on memory.
const BULK: usize = 4096;

/// This node's replicas, apart from that of the metadata group.
pub(super) struct LocalReplicas {
    pub(super) server: RaftServer,
    pub(super) store: Store,
    /// Where the machines report their sizes, and their transactions.
    reports: (Meters, Dues),
    refills: Refills,
    /// The view by which replicas are opened, which is durable on this node. None is opened while this is
    /// `None`: before the first pass, and while the data of deleted replicas is being erased.
    view: Arc<RwLock<Option<Arc<View>>>>,
}

impl LocalReplicas {
    pub(super) fn new(
        server: RaftServer,
        store: Store,
        reports: (Meters, Dues),
        refills: Refills,
    ) -> Self {
        Self { server, store, reports, refills, view: Arc::default() }
    }

    /// Has the library open replicas when it is asked to, by this node or by a leader that adds it. This
    /// comes before the first view is set, so the stored replicas are left to the first pass.
    pub(super) async fn host(&self) -> Result<()> {
        let (store, reports, refills) =
            (self.store.clone(), self.reports.clone(), self.refills.clone());
        let (node, known, view) = (self.server.node_id(), self.view.clone(), self.view.clone());
        let configure = move |config: PartitionConfig| {
            known.read().as_ref()?.partition(config.id())?;
            Some(refills.permit(config).frees_space(Write::frees_space))
        };
        let factory = move |id| {
            let view = view.read().clone().ok_or("the node is erasing replicas")?;
            let placed = view.partition(id).ok_or("its volume has been deleted")?;
            Ok(kv::open(&store, reports.clone(), node, placed)?)
        };
        Ok(self.server.host_with(configure, factory).await?)
    }

    /// Sets the view by which replicas are opened. The caller holds the reconciler's lock.
    pub(super) fn set_view(&self, view: &Arc<View>) {
        *self.view.write() = Some(Arc::clone(view));
    }

    /// Lists the replicas that have a log on this node, in order of id.
    pub(super) fn stored(&self) -> impl Iterator<Item = PartitionId> + use<> {
        self.server.stored_partitions().into_iter().filter(|&id| id != METADATA_PARTITION)
    }

    pub(super) async fn sync_metadata(&self) -> Result<()> {
        let store = self.store.clone();
        Ok(spawn_blocking(move || store.sync_metadata()).await??)
    }

    /// Reopens stored replicas, and starts those that this node is a founder of. Returns those that did not
    /// open, with the cause.
    pub(super) async fn open(&self, view: &View, ids: &[PartitionId]) -> Vec<(PartitionId, Error)> {
        let (mut opened, mut failures) = (0, Vec::new());
        for bulk in ids.chunks(BULK) {
            let open =
                |placed: Placed| (placed.id(), self.server.open_partition(self.config(placed)));
            for (id, opening) in
                bulk.iter().filter_map(|&id| view.partition(id)).map(open).collect_vec()
            {
                match opening.await {
                    Ok(()) => opened += 1,
                    // A founder that has left its partition returns only when a leader asks for it.
                    Err(Error::Removed | Error::Busy | Error::AlreadyOpen(_)) => {}
                    Err(cause) => failures.push((id, cause)),
                }
            }
        }
        match opened {
            0 => {}
            replicas if view.moving.is_empty() => info!(replicas, "opened replicas"),
            replicas => debug!(replicas, "opened replicas"),
        }
        failures
    }

    /// Founders all know each other from the metadata, so each starts by itself, and a volume is created even
    /// if one of them is down.
    fn config(&self, placed: Placed) -> PartitionConfig {
        let founders = placed.founders();
        if !self.is_founder(placed) {
            return PartitionConfig::join(placed.id());
        }
        let config = PartitionConfig::bootstrap(placed.id(), founders.iter().copied());
        config.first_leader(founders[0]).starts_empty()
    }

    pub(super) fn is_founder(&self, placed: Placed) -> bool {
        placed.founders().contains(&self.server.node_id())
    }

    /// Stops and deletes this node's replicas of deleted volumes. Their data is erased later. Returns
    /// whether there were any.
    pub(super) async fn delete_all(&self, deleted: &Deleted) -> bool {
        let doomed = self
            .server
            .stored_partitions()
            .into_iter()
            .filter(|&id| deleted.contains(id))
            .collect_vec();
        if doomed.is_empty() {
            return false;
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
                error!(%cause, "some replicas of deleted volumes remain until the next pass")
            }
            None => info!(replicas = doomed.len(), "deleted replicas"),
        }
        true
    }

    /// Deletes replicas that are not running, and erases their data. Returns those that are gone. The
    /// caller holds the reconciler's lock.
    pub(super) async fn delete_and_erase(
        &self,
        doomed: Vec<PartitionId>,
    ) -> Result<Vec<PartitionId>> {
        // A replica that opened between the two steps would lose its data to the second.
        let view = self.view.write().take();
        let deletions = join_all(doomed.iter().map(|&id| self.server.delete_partition(id))).await;
        let deleted =
            doomed.into_iter().zip(deletions).filter_map(|(id, done)| done.ok().map(|()| id));
        let deleted = deleted.collect_vec();

        let (store, ranges) =
            (self.store.clone(), deleted.iter().copied().map(range_of).collect_vec());
        spawn_blocking(move || store.erase(ranges)).await?.context("cannot erase a replica")?;
        *self.view.write() = view;
        Ok(deleted)
    }
}

/// Returns the range of ids that holds just this partition.
pub(super) fn range_of(id: PartitionId) -> Range<PartitionId> {
    id..PartitionId(id.0 + 1)
}
