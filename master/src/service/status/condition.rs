//! What a node knows to be wrong with itself, its links and its replicas.
//!
//! That a node is heard shows only that it runs. [`ReplicaHealth`](super::ReplicaHealth) works out
//! whether its replicas work, from the conditions that all the nodes give.

use raftstore::NodeId;
use serde::{Deserialize, Serialize};

use super::IdSet;

/// A node's own account of its troubles. The default is the condition of a node with nothing wrong.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Condition {
    /// Why the node is not ready, or `None` if it is.
    pub(crate) obstacle: Option<String>,
    /// Whether a worker is stuck, or the node has yet to reopen its replicas.
    pub(crate) is_halted: bool,
    pub(crate) is_disk_full: bool,
    /// The node's replicas that have failed, did not open, or are being rebuilt.
    pub(crate) stopped: IdSet,
    /// The node's replicas that stay without a leader.
    pub(crate) leaderless: IdSet,
    /// The replicas that stay behind: the node's own, and the followers of the partitions that it
    /// leads.
    pub(crate) behind: Vec<Behind>,
    pub(crate) missing_links: Vec<MissingLink>,
}

/// The replicas on one node that stay behind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Behind {
    pub(crate) node: NodeId,
    pub(crate) partitions: IdSet,
}

/// A peer that has not been heard for an election timeout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MissingLink {
    pub(crate) peer: NodeId,
    /// Why one of the two nodes refuses the link, if one does.
    pub(crate) refusal: Option<String>,
}
