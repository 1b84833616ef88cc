//! What a node knows of its own health, without asking any other.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use itertools::Itertools;
use parking_lot::Mutex;
use raftstore::{PartitionId, PeerStatus, RaftServer, Refusal};
use tokio::task::block_in_place;
use tracing::info;

use super::condition::Behind;
use super::reach::{LastVerdict, Reach};
use super::{Condition, IdSet, Laggards, MissingLink};
use crate::node::peers::Peers;
use crate::node::{Locator, Metadata, Node, ReconcileStatus, Reconciled};
use crate::state::metadata::{Placed, number_of};

const STUCK: &str = "a worker is stuck, so its partitions take no requests: restart the node";

/// Says whether this node is alive and ready, and which of its replicas are in trouble.
pub(crate) struct LocalStatus {
    pub(super) server: RaftServer,
    pub(super) metadata: Metadata,
    locator: Locator,
    pub(super) peers: Peers,
    reconciled: ReconcileStatus,
    /// Whether the node has been ready at any time since it started.
    has_been_ready: AtomicBool,
    /// The findings of the last [look](super::LagWatch::look) at the replicas, about a second ago.
    pub(super) laggards: Mutex<Arc<Laggards>>,
    pub(super) verdict: LastVerdict,
}

impl LocalStatus {
    pub(crate) fn new(node: &Node) -> Self {
        Self {
            server: node.server.clone(),
            metadata: node.metadata.clone(),
            locator: node.locator.clone(),
            peers: node.peers.clone(),
            reconciled: node.reconciled.clone(),
            has_been_ready: AtomicBool::new(false),
            laggards: Mutex::default(),
            verdict: LastVerdict::default(),
        }
    }

    pub(crate) fn has_been_ready(&self) -> bool {
        self.has_been_ready.load(Ordering::Relaxed)
    }

    /// Whether the node reaches most partitions, though not the metadata group.
    pub(crate) fn can_serve_only_keys(&self) -> bool {
        let reach = Reach::new(self, self.server.status().peers);
        !reach.has_metadata() && reach.has_most_partitions()
    }

    /// Records that the node has finished starting, and logs that the first time.
    pub(crate) fn mark_ready(&self) {
        if !self.has_been_ready.swap(true, Ordering::Relaxed) {
            info!(replicas = self.server.status().partitions, "ready");
        }
    }

    /// Why the process needs a restart, if it does. A lost quorum is not such a reason.
    pub(crate) fn restart_reason(&self) -> Option<&'static str> {
        self.server.status().stuck.then_some(STUCK)
    }

    /// Why the node is not ready, or `None` if it is. Once it has started, a node stays ready unless a
    /// worker is stuck, or it is cut off from both the metadata group and most partitions.
    pub(crate) fn obstacle(&self) -> Option<String> {
        let status = self.server.status();
        if status.stuck {
            return Some(STUCK.to_owned());
        }
        if !self.has_been_ready() {
            return Some(self.obstacle_to_starting(status.peers));
        }
        let reach = Reach::new(self, status.peers);
        (!reach.has_metadata() && !reach.has_most_partitions()).then(|| {
            format!(
                "the node is cut off from the metadata group and from most partitions{}",
                reach.describe_silent_peers()
            )
        })
    }

    /// Explains why a node that has not been ready yet is still waiting.
    fn obstacle_to_starting(&self, peers: Vec<PeerStatus>) -> String {
        let number = number_of(self.server.node_id());
        let has_new_log = |refusal: &Option<_>| *refusal == Some(Refusal::ThisNodeHasAnotherDisk);
        if let Some(peer) = peers.iter().find(|peer| has_new_log(&peer.refusal)) {
            return format!(
                "node {number} has lost its log, so it has forgotten its votes and takes no part: start it on its \
                 old data folder, or if that is lost empty this one and run `master node replace {number} --addr {}`",
                peer.address
            );
        }
        if let Some(Reconciled { unopened: Some(unopened), .. }) = &*self.reconciled.last() {
            return unopened.clone();
        }
        if self.metadata.leader().is_some() {
            return "the node is catching up with the metadata group and opening its replicas"
                .to_owned();
        }
        format!(
            "the metadata group has no leader{}",
            Reach::new(self, peers).describe_silent_peers()
        )
    }

    /// This node's replicas that have failed, did not open, or are being rebuilt.
    pub(crate) fn stopped_replicas(&self) -> Vec<PartitionId> {
        let (view, last_pass) = (self.metadata.view(), self.reconciled.last());
        let stopped = last_pass.iter().flat_map(|pass| {
            let rebuilding =
                pass.rebuilding.iter().filter(|&&id| self.locator.is_rebuilding(&view, id));
            pass.stopped.iter().chain(rebuilding)
        });
        stopped.copied().unique().collect()
    }

    /// Sums up what is wrong with this node. The cost grows with the number of replicas in trouble, and
    /// not with the number of healthy ones.
    pub(super) fn condition(&self) -> Condition {
        let (status, heard) = (self.server.status(), self.peers.heard());
        let laggards = Arc::clone(&self.laggards.lock());
        let behind = laggards.behind.iter().map(|&(id, node)| (node, id)).into_group_map();
        let behind = behind.into_iter().sorted_by_key(|&(node, _)| node);
        let behind = behind.map(|(node, ids)| Behind { node, partitions: IdSet::from_iter(ids) });
        let unheard = status.peers.iter().filter(|peer| !heard.contains(&peer.node));
        let missing_links = unheard.map(|peer| MissingLink {
            peer: peer.node,
            refusal: peer.refusal.as_ref().map(ToString::to_string),
        });
        let has_reopened = self.reconciled.last().is_some();
        Condition {
            obstacle: self.obstacle(),
            is_halted: status.stuck || !has_reopened,
            is_disk_full: status.disk_full,
            stopped: self.stopped_replicas().into_iter().collect(),
            leaderless: laggards.leaderless.iter().copied().collect(),
            behind: behind.collect(),
            missing_links: missing_links.collect(),
        }
    }

    /// This node's replicas that have no leader at this moment. One that is arriving or leaving is left
    /// out, since it has no leader as a matter of course.
    pub(super) fn leaderless_replicas(&self) -> Vec<PartitionId> {
        if self.server.status().leaderless == 0 {
            return Vec::new();
        }
        let view = self.metadata.view();
        let resident = view.partitions().filter(|&placed| self.locator.is_placed_here(placed));
        let has_no_leader =
            |&id: &PartitionId| self.server.partition(id).is_some_and(|it| !it.has_quorum());
        block_in_place(|| resident.map(Placed::id).filter(has_no_leader).collect())
    }
}
