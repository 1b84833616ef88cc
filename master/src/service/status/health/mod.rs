//! Judges what is wrong with a cluster, and how many more failures it can bear.
//!
//! [`ClusterHealth::of`] feeds the nodes' conditions into a [`ReplicaHealth`], and counts the working
//! replicas of the metadata group and of every partition. [`problems`] and [`warnings`] then put the
//! findings into words. All of this is computed from its arguments, with no I/O and no clock.

mod problems;
#[cfg(test)]
mod tests;
mod warnings;

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};
use raftstore_api::NodeNumber;

use super::{Condition, ReplicaHealth};
use crate::node::peers::Live;
use crate::state::metadata::{METADATA_PARTITION, Placed, View, majority, number_of};

/// How many partitions, volumes or links one kind of finding names.
const EXAMPLES: usize = 5;

/// The nodes that were asked for their condition, with `None` for one that did not answer.
type Conditions = BTreeMap<NodeId, Option<Condition>>;

/// How much is placed on one node.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    /// How many replicas are placed on the node.
    pub(crate) replicas: usize,
    /// How many pending moves involve the node.
    pub(crate) moving: usize,
}

/// The verdict on a cluster at one moment.
#[derive(Debug, Default)]
pub(crate) struct ClusterHealth {
    /// What is out of order. The cluster is healthy if this is empty.
    pub(crate) problems: Vec<String>,
    /// What works as it was set up, and still needs an operator's attention.
    pub(crate) warnings: Vec<String>,
    /// How many more nodes may fail, whichever they are, and leave every group a working quorum.
    pub(crate) failures_tolerated: usize,
    /// Whether every group would keep a working quorum if any one zone were lost.
    pub(crate) survives_zone_loss: bool,
    pub(crate) partitions: usize,
    /// The partitions in which no majority of the replicas runs.
    pub(crate) without_quorum: Vec<PartitionId>,
    /// The partitions with fewer working replicas than their volume asks for and the cluster has nodes
    /// for.
    pub(crate) lacking: Vec<PartitionId>,
    /// The partitions with more replicas than their volume asks for.
    pub(crate) in_excess: Vec<PartitionId>,
    /// The partitions with a replica that has failed, or is being rebuilt, on a live node.
    pub(crate) damaged: Vec<PartitionId>,
    loads: HashMap<NodeNumber, Load>,
}

impl ClusterHealth {
    /// Judges a cluster. `voters` and `has_leader` describe the metadata group. A live node that is
    /// missing from `conditions` was not asked, and is taken to be sound.
    pub(crate) fn of(
        view: &View,
        voters: &[NodeId],
        has_leader: bool,
        live: &Live,
        conditions: &Conditions,
    ) -> Self {
        let mut health =
            Self { failures_tolerated: usize::MAX, survives_zone_loss: true, ..Self::default() };
        let mut replicas = ReplicaHealth::of(live.nodes());
        conditions.iter().for_each(|(&node, condition)| replicas.learn(node, condition.as_ref()));
        let zones: HashMap<_, _> =
            view.members().map(|node| (node.id, node.zone.as_str())).collect();
        let working_zones = |id, nodes: &[NodeId]| {
            let working = replicas.working(id, nodes);
            working.iter().filter_map(|node| zones.get(node).copied()).collect_vec()
        };

        health.weigh(voters.len(), &working_zones(METADATA_PARTITION, voters));
        let size = view.size();
        for placed in view.partitions() {
            let (id, members) = (placed.id(), placed.last_known_members());
            let working = working_zones(id, members);
            health.weigh(members.len(), &working);
            if placed.pending_move().is_some() {
                health.weigh(placed.nodes().len(), &working_zones(id, placed.nodes()));
            }
            let wanted = size.replicas_keeping(placed.volume.limits.replicas, members.len());
            health.count(placed, working.len() < wanted, &replicas);
        }
        let findings = problems::Findings { view, live, conditions, replicas: &replicas };
        health.problems = findings.list(&health, has_leader);
        health.warnings = warnings::list(view, voters);
        health
    }

    pub(crate) fn load(&self, node: NodeNumber) -> Load {
        self.loads.get(&node).copied().unwrap_or_default()
    }

    /// Lowers `failures_tolerated` and `survives_zone_loss` to what one set of voters can bear.
    /// `working` has the zone of each voter that works.
    fn weigh(&mut self, voters: usize, working: &[&str]) {
        let spare = working.len().checked_sub(majority(voters));
        let in_one_zone =
            working.iter().map(|zone| working.iter().filter(|other| *other == zone).count());
        self.failures_tolerated = self.failures_tolerated.min(spare.unwrap_or(0));
        self.survives_zone_loss &= spare.is_some() && in_one_zone.max() <= spare;
    }

    /// Adds a partition to the lists that it belongs in, and to its nodes' loads.
    fn count(&mut self, placed: Placed, is_lacking: bool, replicas: &ReplicaHealth) {
        let (id, members) = (placed.id(), placed.last_known_members());
        let is_damaged = placed.involved().iter().any(|&node| replicas.has_stopped(id, node));
        self.partitions += 1;
        for (list, belongs) in [
            (&mut self.without_quorum, replicas.running(id, members) < majority(members.len())),
            (&mut self.lacking, is_lacking),
            (&mut self.in_excess, members.len() > placed.volume.limits.replicas.into()),
            (&mut self.damaged, is_damaged),
        ] {
            list.extend(belongs.then_some(id));
        }
        for node in placed.involved() {
            let load = self.loads.entry(number_of(*node)).or_default();
            load.replicas += usize::from(placed.nodes().contains(node));
            load.moving += usize::from(placed.pending_move().is_some());
        }
    }
}
