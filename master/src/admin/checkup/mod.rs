//! What is wrong with a cluster, and how much more it can bear.

mod problems;
#[cfg(test)]
mod tests;
mod warnings;

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};

use super::Live;
use crate::condition::{Condition, Fitness};
use crate::metadata::{METADATA_PARTITION, NodeNumber, Placed, View, majority};

/// How many partitions, volumes or links one kind of finding names.
const EXAMPLES: usize = 5;

/// The nodes that were asked for their condition, with `None` for one that did not answer.
type Conditions = BTreeMap<NodeId, Option<Condition>>;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    /// The replicas that are placed on the node.
    pub(crate) replicas: usize,
    /// The moves that involve it.
    pub(crate) moving: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Checkup {
    /// What is out of order. The cluster is healthy if there is nothing.
    pub(crate) problems: Vec<String>,
    /// What works as it was set up, and still needs an operator's attention.
    pub(crate) warnings: Vec<String>,
    /// How many more nodes may fail, whichever they are, and leave every group a working quorum.
    pub(crate) failures_tolerated: usize,
    pub(crate) survives_zone_loss: bool,
    pub(crate) partitions: usize,
    pub(crate) without_quorum: Vec<PartitionId>,
    /// They have fewer working replicas than their volume asks for and the cluster has nodes for.
    pub(crate) lacking: Vec<PartitionId>,
    pub(crate) in_excess: Vec<PartitionId>,
    /// They have a replica that has failed on a live node.
    pub(crate) damaged: Vec<PartitionId>,
    loads: HashMap<NodeNumber, Load>,
}

impl Checkup {
    /// A live node that is missing from `conditions` is taken to be sound. `has_leader` is about the
    /// metadata group, and `voters` are that group's.
    pub(crate) fn of(
        view: &View,
        voters: &[NodeId],
        has_leader: bool,
        live: &Live,
        conditions: &Conditions,
    ) -> Self {
        let mut checkup =
            Self { failures_tolerated: usize::MAX, survives_zone_loss: true, ..Self::default() };
        let mut fitness = Fitness::of(live.0.iter().copied());
        conditions.iter().for_each(|(&node, condition)| fitness.learn(node, condition.as_ref()));
        let zones: HashMap<_, _> =
            view.members().map(|node| (node.id, node.zone.as_str())).collect();
        let working_zones = |id, nodes: &[NodeId]| {
            let working = fitness.working(id, nodes);
            working.iter().filter_map(|node| zones.get(node).copied()).collect_vec()
        };

        checkup.weigh(voters.len(), &working_zones(METADATA_PARTITION, voters));
        let size = view.size();
        for placed in view.partitions() {
            let (id, members) = (placed.id(), placed.settled_nodes());
            let working = working_zones(id, members);
            checkup.weigh(members.len(), &working);
            if placed.journey().is_some() {
                checkup.weigh(placed.nodes().len(), &working_zones(id, placed.nodes()));
            }
            let wanted = size.replicas_keeping(placed.volume.terms.replicas, members.len());
            checkup.count(placed, working.len() < wanted, &fitness);
        }
        let findings = problems::Findings { view, live, conditions, fitness: &fitness };
        checkup.problems = findings.list(&checkup, has_leader);
        checkup.warnings = warnings::list(view, voters);
        checkup
    }

    pub(crate) fn load(&self, node: NodeNumber) -> Load {
        self.loads.get(&node).copied().unwrap_or_default()
    }

    /// Takes in one set of voters, given the zone of each that works.
    fn weigh(&mut self, voters: usize, working: &[&str]) {
        let spare = working.len().checked_sub(majority(voters));
        let in_one_zone =
            working.iter().map(|zone| working.iter().filter(|other| *other == zone).count());
        self.failures_tolerated = self.failures_tolerated.min(spare.unwrap_or(0));
        self.survives_zone_loss &= spare.is_some() && in_one_zone.max() <= spare;
    }

    fn count(&mut self, placed: Placed, is_lacking: bool, fitness: &Fitness) {
        let (id, members) = (placed.id(), placed.settled_nodes());
        let is_damaged = placed.involved().iter().any(|&node| fitness.has_stopped(id, node));
        self.partitions += 1;
        for (list, belongs) in [
            (&mut self.without_quorum, fitness.running(id, members) < majority(members.len())),
            (&mut self.lacking, is_lacking),
            (&mut self.in_excess, members.len() > placed.volume.terms.replicas.into()),
            (&mut self.damaged, is_damaged),
        ] {
            list.extend(belongs.then_some(id));
        }
        for node in placed.involved() {
            let load = self.loads.entry(NodeNumber::of(*node)).or_default();
            load.replicas += usize::from(placed.nodes().contains(node));
            load.moving += usize::from(placed.journey().is_some());
        }
    }
}
