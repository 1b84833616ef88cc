//! Works out which replicas can be counted on, from the conditions of their own nodes and of their
//! leaders' nodes.

use std::collections::HashSet;

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};

use super::{Condition, ReplicaName};

/// Tells which replicas run, and which of those work.
///
/// A replica *runs* if its node is heard and not halted, and the replica has not stopped. It *works* if
/// it could also stand in for another at once: it has a leader, has caught up, has disk space, and has
/// links to the rest.
#[derive(Default)]
pub(crate) struct ReplicaHealth {
    running_nodes: HashSet<NodeId>,
    /// The nodes that are out of disk or did not answer. Their replicas may run, but none counts as
    /// working.
    unfit_nodes: HashSet<NodeId>,
    stopped: HashSet<ReplicaName>,
    leaderless: HashSet<ReplicaName>,
    behind: HashSet<ReplicaName>,
    /// The pairs of nodes that have no link. Each pair is here in both orders.
    unlinked: HashSet<(NodeId, NodeId)>,
}

impl ReplicaHealth {
    /// Starts with the assumption that every replica on the `heard` nodes works.
    pub(crate) fn of(heard: impl IntoIterator<Item = NodeId>) -> Self {
        Self { running_nodes: heard.into_iter().collect(), ..Self::default() }
    }

    /// Takes in the condition that `node` has given. `None` means that the node did not answer.
    pub(crate) fn learn(&mut self, node: NodeId, condition: Option<&Condition>) {
        if condition.is_none_or(|it| it.is_disk_full) {
            self.unfit_nodes.insert(node);
        }
        let Some(condition) = condition else { return };
        if condition.is_halted {
            // The rest of the condition is ignored, since what a halted node last saw of its followers
            // is out of date.
            self.running_nodes.remove(&node);
            return;
        }
        self.stopped.extend(condition.stopped.ids().map(|id| (id, node)));
        self.leaderless.extend(condition.leaderless.ids().map(|id| (id, node)));
        for behind in &condition.behind {
            self.behind.extend(behind.partitions.ids().map(|id| (id, behind.node)));
        }
        let peers = condition.missing_links.iter().map(|link| link.peer);
        self.unlinked.extend(peers.flat_map(|peer| [(node, peer), (peer, node)]));
    }

    pub(crate) fn has_stopped(&self, id: PartitionId, node: NodeId) -> bool {
        self.stopped.contains(&(id, node))
    }

    /// The replicas that run and stay behind.
    pub(crate) fn behind(&self) -> impl Iterator<Item = ReplicaName> {
        self.behind.iter().copied().filter(|&(id, node)| self.runs(id, node))
    }

    /// The replicas that run and stay without a leader.
    pub(crate) fn leaderless(&self) -> impl Iterator<Item = ReplicaName> {
        self.leaderless.iter().copied().filter(|&(id, node)| self.runs(id, node))
    }

    /// How many of a partition's replicas on `nodes` run.
    pub(crate) fn running(&self, id: PartitionId, nodes: &[NodeId]) -> usize {
        nodes.iter().filter(|&&node| self.runs(id, node)).count()
    }

    /// Those of `nodes` whose replica of the partition works. Where links are missing, the nodes that
    /// lack the most are left out until the rest all have links to each other.
    pub(crate) fn working(&self, id: PartitionId, nodes: &[NodeId]) -> Vec<NodeId> {
        let works = |&node: &NodeId| {
            self.runs(id, node)
                && !self.unfit_nodes.contains(&node)
                && !self.leaderless.contains(&(id, node))
                && !self.behind.contains(&(id, node))
        };
        let mut working = nodes.iter().copied().filter(works).collect_vec();
        while let Some(position) = self.least_linked(&working) {
            working.remove(position);
        }
        working
    }

    fn runs(&self, id: PartitionId, node: NodeId) -> bool {
        self.running_nodes.contains(&node) && !self.has_stopped(id, node)
    }

    /// The position of the node that lacks the most links to the others, if any lacks one.
    fn least_linked(&self, nodes: &[NodeId]) -> Option<usize> {
        let missing = |&node: &NodeId| {
            nodes.iter().filter(|&&other| self.unlinked.contains(&(node, other))).count()
        };
        let counts = nodes.iter().map(missing).enumerate().filter(|&(_, count)| count > 0);
        counts.max_by_key(|&(_, count)| count).map(|(position, _)| position)
    }
}
