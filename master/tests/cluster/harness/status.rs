//! Reads one field of every node in a cluster's status, in the order of the nodes' ids.

use raftstore_api::cluster::{ClusterStatus, NodeState, NodeStatus};

pub(crate) fn column<T>(status: &ClusterStatus, field: impl Fn(&NodeStatus) -> T) -> Vec<T> {
    status.nodes.iter().map(field).collect()
}

pub(crate) fn ids(status: &ClusterStatus) -> Vec<u16> {
    column(status, |node| node.id.get().try_into().unwrap())
}

pub(crate) fn states(status: &ClusterStatus) -> Vec<NodeState> {
    column(status, |node| node.state)
}

/// Whether each node votes in the metadata group.
pub(crate) fn votes(status: &ClusterStatus) -> Vec<bool> {
    column(status, |node| node.voter)
}

/// How many replicas each node runs, or `None` for a node that has not reported.
pub(crate) fn running_replicas(status: &ClusterStatus) -> Vec<Option<u32>> {
    column(status, |node| node.running)
}

/// Whether a node runs as many replicas as are placed on it.
pub(crate) fn runs_its_replicas(node: &NodeStatus) -> bool {
    node.running.is_some_and(|running| running as usize == node.replicas)
}
