//! What a node knows to be wrong with itself, its links and its replicas.
//!
//! Being heard shows only that a node runs. Whether its replicas work is put together, in
//! [`Fitness`], from the conditions that the nodes give.

mod fitness;

use itertools::Itertools;
use raftstore::NodeId;
use serde::{Deserialize, Serialize};

use crate::census::Gaps;
use crate::format;
use crate::node::Node;
pub(crate) use fitness::Fitness;

/// The default is the condition of a node with nothing wrong.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Condition {
    /// Why the node is not ready.
    pub(crate) obstacle: Option<String>,
    /// A worker is stuck, or the node has yet to reopen its replicas.
    pub(crate) is_halted: bool,
    pub(crate) is_disk_full: bool,
    /// Its replicas that have failed, did not open, or are being rebuilt.
    pub(crate) stopped: Gaps,
    /// Its replicas that stay without a leader.
    pub(crate) leaderless: Gaps,
    /// Its replicas, and the followers of its leaders, that stay behind.
    pub(crate) behind: Vec<Behind>,
    pub(crate) missing_links: Vec<MissingLink>,
}

/// The replicas on one node that stay behind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Behind {
    #[serde(with = "format::node_id")]
    pub(crate) node: NodeId,
    pub(crate) partitions: Gaps,
}

/// A peer that has not been heard for an election timeout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MissingLink {
    #[serde(with = "format::node_id")]
    pub(crate) peer: NodeId,
    /// Why one of the two nodes refuses the link, if one does.
    pub(crate) refusal: Option<String>,
}

impl Node {
    /// Its cost grows with the number of replicas in trouble, and not with the rest.
    pub(crate) fn condition(&self) -> Condition {
        let (status, heard) = (self.server.status(), self.heard_nodes());
        let laggards = self.readiness.laggards();
        let behind = laggards.behind.iter().map(|&(id, node)| (node, id)).into_group_map();
        let behind = behind.into_iter().sorted_by_key(|&(node, _)| node);
        let behind = behind.map(|(node, ids)| Behind { node, partitions: Gaps::from_iter(ids) });
        let unheard = status.peers.iter().filter(|peer| !heard.contains(&peer.node));
        let missing_links = unheard.map(|peer| MissingLink {
            peer: peer.node,
            refusal: peer.refusal.as_ref().map(ToString::to_string),
        });
        let has_reopened = self.readiness.replicas.borrow().is_some();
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
}
