//! Tells the metadata's leader of this node's disk, replicas and their sizes, once a second.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use raftstore::PartitionId;
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::deadline::Deadline;
use crate::disk_space::DiskSpace;
use crate::metadata::{Gauges, Id, REPORT_INTERVAL, Report};
use crate::node::Node;
use crate::usage::Usage;

/// How many stopped replicas a report names.
const MAX_STOPPED: usize = 1000;

pub(crate) async fn send(node: Arc<Node>) -> Result<Infallible> {
    // The first report is what says that the node is up, so it waits for the replicas.
    node.readiness.wait_for(|_| true).await;
    let mut sizes: HashMap<PartitionId, Usage> = HashMap::new();
    let (mut number, mut tidied_at) = (0, node.metadata.view().revision());
    loop {
        let mut changed = node.meters.collect();
        sizes.extend(changed.iter().copied());
        let view = node.metadata.view();
        if std::mem::replace(&mut tidied_at, view.revision()) != view.revision() {
            let deleted = view.deleted_partitions();
            sizes.retain(|&id, _| !deleted.contains(id));
        }
        if number == 0 {
            changed = sizes.iter().map(|(&id, &usage)| (id, usage)).collect();
        }
        let sizes = changed.into_iter().map(|(id, usage)| (Id(id), usage)).collect();
        let report = Report { node: node.id(), number, gauges: gauges(&node)?, sizes };
        let is_noted = node.metadata.report(report, Deadline::after(2 * REPORT_INTERVAL)).await;
        // A new leader is told everything at once.
        if is_noted || number == 0 {
            sleep(REPORT_INTERVAL).await;
        }
        number = if is_noted { number + 1 } else { 0 };
    }
}

fn gauges(node: &Node) -> Result<Gauges> {
    let folder = &node.settings.store_folder;
    let disk = block_in_place(|| DiskSpace::of(folder))
        .with_context(|| format!("cannot measure the disk of {}", folder.display()))?;
    let status = node.server.status();
    let leads_metadata = usize::from(node.metadata.partition().is_leader());
    Ok(Gauges {
        total_bytes: disk.total_bytes,
        free_bytes: disk.free_bytes,
        is_disk_full: status.disk_full,
        running: status.partitions.saturating_sub(1) as u32,
        leading: status.leading.saturating_sub(leads_metadata) as u32,
        stopped: node.stopped_replicas().into_iter().take(MAX_STOPPED).map(Id).collect(),
    })
}
