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
/// An election is over in fewer.
const LEADERLESS_REPORTS: usize = 5;

pub(crate) async fn send(node: Arc<Node>) -> Result<Infallible> {
    // The first report is what says that the node is up, so it waits for the replicas.
    node.readiness.wait_for(|_| true).await;
    let mut sizes: HashMap<PartitionId, Usage> = HashMap::new();
    let (mut number, mut tidied_at) = (0, node.metadata.view().revision());
    let mut leaderless = [0; LEADERLESS_REPORTS];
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
        let report =
            Report { node: node.id(), number, gauges: gauges(&node, &mut leaderless)?, sizes };
        let is_noted = node.metadata.report(report, Deadline::after(2 * REPORT_INTERVAL)).await;
        // A new leader is told everything at once.
        if is_noted || number == 0 {
            sleep(REPORT_INTERVAL).await;
        }
        number = if is_noted { number + 1 } else { 0 };
    }
}

/// `leaderless` has the counts of the last few calls.
fn gauges(node: &Node, leaderless: &mut [usize]) -> Result<Gauges> {
    let folder = &node.settings.store_folder;
    let disk = block_in_place(|| DiskSpace::of(folder))
        .with_context(|| format!("cannot measure the disk of {}", folder.display()))?;
    let (status, last_pass) = (node.server.status(), node.readiness.replicas.borrow());
    let view = node.metadata.view();
    let stopped = last_pass.iter().flat_map(|pass| {
        pass.stopped.iter().chain(pass.unfilled.iter().filter(|&&id| node.is_unfilled(&view, id)))
    });
    let leads_metadata = usize::from(node.metadata.partition().is_leader());
    leaderless.rotate_right(1);
    leaderless[0] = status.leaderless;
    Ok(Gauges {
        leaderless: leaderless.iter().copied().min().unwrap_or(0) as u32,
        total_bytes: disk.total_bytes,
        free_bytes: disk.free_bytes,
        is_disk_full: status.disk_full,
        running: status.partitions.saturating_sub(1) as u32,
        leading: status.leading.saturating_sub(leads_metadata) as u32,
        stopped: stopped.take(MAX_STOPPED).copied().map(Id).collect(),
    })
}
