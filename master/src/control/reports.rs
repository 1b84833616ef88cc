//! Sends the metadata's leader a report once a second: this node's disk space, its replicas, and
//! their sizes and load.
//!
//! Reports are numbered. Report 0 has the size of every replica, and each later one has only the
//! changes. If the leader does not take a report, the numbers start again from 0.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use raftstore::{PartitionId, RaftServer};
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::base::deadline::Deadline;
use crate::base::disk_space::DiskSpace;
use crate::node::{Metadata, Node, ReconcileStatus};
use crate::service::status::LocalStatus;
use crate::state::metadata::{Gauges, REPORT_INTERVAL, Report};
use crate::state::usage::{Meters, Usage};

/// The most stopped replicas that a report names.
const MAX_STOPPED: usize = 1000;

/// The replicas' operations a second, averaged over the last few seconds. An idle replica has no entry.
struct Loads {
    rates: HashMap<PartitionId, f64>,
    updated: Instant,
}

impl Loads {
    /// What was counted this many seconds ago weighs 1/e as much as what is new.
    const MEMORY_SECONDS: f64 = 3.0;

    fn update(&mut self, counts: Vec<(PartitionId, u64)>) -> Vec<(PartitionId, u64)> {
        let seconds =
            std::mem::replace(&mut self.updated, Instant::now()).elapsed().as_secs_f64().max(1e-3);
        let kept = (-seconds / Self::MEMORY_SECONDS).exp();
        self.rates.values_mut().for_each(|rate| *rate *= kept);
        for (id, count) in counts {
            *self.rates.entry(id).or_default() += (1.0 - kept) * count as f64 / seconds;
        }
        self.rates.retain(|_, rate| *rate >= 0.5);
        self.rates.iter().map(|(&id, rate)| (id, rate.round() as u64)).collect()
    }
}

/// Sends this node's reports.
pub(super) struct Reporter {
    server: RaftServer,
    metadata: Metadata,
    reconciled: ReconcileStatus,
    local: Arc<LocalStatus>,
    meters: Meters,
    store_folder: PathBuf,
}

impl Reporter {
    pub(super) fn new(node: &Node, local: Arc<LocalStatus>, meters: Meters) -> Self {
        Self {
            server: node.server.clone(),
            metadata: node.metadata.clone(),
            reconciled: node.reconciled.clone(),
            local,
            meters,
            store_folder: node.settings.store_folder.clone(),
        }
    }

    pub(super) async fn run(self) -> Result<Infallible> {
        // The first report is what marks the node as up, so it waits until the first pass has
        // reopened the replicas.
        self.reconciled.wait_for(|_| true).await;
        let mut sizes: HashMap<PartitionId, Usage> = HashMap::new();
        let (mut number, mut tidied_at) = (0, self.metadata.view().revision());
        let mut loads = Loads { rates: HashMap::new(), updated: Instant::now() };
        loop {
            let mut changed = self.meters.collect();
            sizes.extend(changed.iter().copied());
            let view = self.metadata.view();
            if std::mem::replace(&mut tidied_at, view.revision()) != view.revision() {
                let deleted = view.deleted_partitions();
                sizes.retain(|&id, _| !deleted.contains(id));
            }
            if number == 0 {
                changed = sizes.iter().map(|(&id, &usage)| (id, usage)).collect();
            }

            let report = Report {
                node: self.server.node_id(),
                number,
                gauges: self.gauges()?,
                sizes: changed,
                loads: loads.update(self.meters.collect_operations()),
            };
            let is_noted = self.metadata.report(report, Deadline::after(2 * REPORT_INTERVAL)).await;
            // If a report of changes was not taken, as by a new leader, the full report follows
            // with no pause.
            if is_noted || number == 0 {
                sleep(REPORT_INTERVAL).await;
            }
            number = if is_noted { number + 1 } else { 0 };
        }
    }

    fn gauges(&self) -> Result<Gauges> {
        let folder = &self.store_folder;
        let disk = block_in_place(|| DiskSpace::of(folder))
            .with_context(|| format!("cannot measure the disk of {}", folder.display()))?;
        let status = self.server.status();
        let leads_metadata = usize::from(self.metadata.partition().is_leader());
        Ok(Gauges {
            total_bytes: disk.total_bytes,
            free_bytes: disk.free_bytes,
            is_disk_full: status.disk_full,
            running: status.partitions.saturating_sub(1) as u32,
            leading: status.leading.saturating_sub(leads_metadata) as u32,
            stopped: self.local.stopped_replicas().into_iter().take(MAX_STOPPED).collect(),
        })
    }
}
