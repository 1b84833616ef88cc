//! Records in the metadata the nodes that `master recover` gave up while this node was stopped.
//!
//! The library has already dropped the lost nodes from the *stranded* partitions, which are those that
//! had no quorum without them. The planner moves only partitions that have a quorum by their placement.
//! So each stranded partition is placed on its survivors here, and the planner grows it back from there.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use raftstore::NodeId;
use tokio::time::sleep;
use tracing::error;

use crate::base::deadline::Deadline;
use crate::node::Metadata;
use crate::service::admin::Failure;
use crate::state::metadata::{
    Change, NodeList, NodeRecord, Placed, PlacementChange, View, majority,
};

/// The most partitions that are placed in one entry.
const BULK: usize = 4096;

/// Commits changes until the metadata reflects the loss of the `lost` nodes, and then stays idle.
pub(super) async fn write_off(
    lost: Vec<NodeId>,
    metadata: Metadata,
    retry_interval: Duration,
) -> Result<Infallible> {
    let decide = |view: &View| {
        let change = next_change(view, &lost);
        let is_done = change.is_none();
        Ok::<_, Failure>((change, is_done))
    };
    if !lost.is_empty() {
        loop {
            match metadata.decide(Deadline::standard(), decide).await {
                Ok(true) => break,
                Ok(false) => {}
                Err(_) => sleep(retry_interval).await,
            }
        }
        report_extinct(&metadata.view(), &lost);
    }
    std::future::pending().await
}

/// Resolves once this node's view records its last recovery. Until then the node cannot tell which
/// nodes are left, and a stranded replica must ask them all before it leads.
pub(super) async fn written_off(lost: &[NodeId], metadata: &Metadata) {
    _ = metadata.staged_views().wait_for(|view| is_written_off(view, lost)).await;
}

fn is_written_off(view: &View, lost: &[NodeId]) -> bool {
    lost.iter().all(|id| view.lost_nodes().contains(id))
}

/// Returns the next step of the write-off, or `None` when it is complete. Stranded partitions are placed
/// first, then the lost nodes' records get a new incarnation, and last the loss itself is recorded.
fn next_change(view: &View, lost: &[NodeId]) -> Option<Change> {
    let nodes_revision = view.nodes_revision();
    let orders = view.partitions().filter_map(|placed| place_on_survivors(placed, lost));
    let orders = orders.take(BULK).collect_vec();
    if !orders.is_empty() {
        return Some(Change::Place { nodes_revision, orders });
    }
    let nodes = lost
        .iter()
        .filter_map(|&id| view.member(id))
        .map(NodeRecord::incarnation_after_recovery)
        .collect_vec();
    if !nodes.is_empty() {
        return Some(Change::SetNodes { nodes_revision, nodes });
    }
    (!is_written_off(view, lost)).then(|| Change::WriteOff(NodeList(lost.to_vec())))
}

fn survivors(nodes: &[NodeId], lost: &[NodeId]) -> NodeList {
    nodes.iter().copied().filter(|node| !lost.contains(node)).collect()
}

/// Returns the order that places a stranded partition on its survivors. There is none if the
/// partition still has a quorum, or has no survivor.
fn place_on_survivors(placed: Placed, lost: &[NodeId]) -> Option<PlacementChange> {
    let lacks_quorum = |voters: &&[NodeId]| survivors(voters, lost).len() < majority(voters.len());
    if !placed.nodes().iter().any(|node| lost.contains(node))
        || !placed.voter_sets().iter().any(lacks_quorum)
    {
        return None;
    }
    let choices = [placed.nodes(), placed.involved()].map(|nodes| survivors(nodes, lost));
    let nodes = choices.into_iter().find(|nodes| !nodes.is_empty())?;
    Some(PlacementChange {
        partition: placed.id(),
        revision: placed.revision(),
        nodes,
        is_pinned: false,
    })
}

/// Logs each volume that has lost every replica of some partition.
fn report_extinct(view: &View, lost: &[NodeId]) {
    for volume in view.volumes.values() {
        let is_extinct = |placed: &Placed| survivors(placed.involved(), lost).is_empty();
        let partitions = view.partitions_of(volume).filter(is_extinct).count();
        if partitions > 0 {
            let volume = &volume.settings.name;
            error!(%volume, partitions, "every replica of these partitions was lost: delete the volume, and restore it from a backup");
        }
    }
}
