//! What a node knows to be wrong with itself, its links and its replicas.
//!
//! Being heard shows only that a node runs. Whether its replicas work is put together, in
//! [`ReplicaHealth`], from the conditions that the nodes give.

use raftstore::NodeId;
use serde::{Deserialize, Serialize};

use super::IdSet;

/// The default is the condition of a node with nothing wrong.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Condition {
    /// Why the node is not ready.
    pub(crate) obstacle: Option<String>,
    /// A worker is stuck, or the node has yet to reopen its replicas.
    pub(crate) is_halted: bool,
    pub(crate) is_disk_full: bool,
    /// Its replicas that have failed, did not open, or are being rebuilt.
    pub(crate) stopped: IdSet,
    /// Its replicas that stay without a leader.
    pub(crate) leaderless: IdSet,
    /// Its replicas, and the followers of its leaders, that stay behind.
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
