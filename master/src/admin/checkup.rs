//! What is wrong with a cluster, and how much more it can bear.

use std::collections::HashMap;

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};

use super::Live;
use crate::metadata::{NodeNumber, NodeRecord, Placed, Stage, Summary, View, majority};
use crate::planner::Health;

/// How many partitions or volumes a problem names.
const EXAMPLES: usize = 5;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    /// The replicas that are placed on the node.
    pub(crate) replicas: usize,
    /// The moves that involve it.
    pub(crate) moving: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Checkup {
    pub(crate) problems: Vec<String>,
    /// How many more nodes may fail, whichever they are, and leave every group a quorum.
    pub(crate) failures_tolerated: usize,
    pub(crate) survives_zone_loss: bool,
    pub(crate) partitions: usize,
    pub(crate) without_quorum: Vec<PartitionId>,
    /// They have fewer working replicas than their volume asks for.
    pub(crate) lacking: Vec<PartitionId>,
    pub(crate) in_excess: Vec<PartitionId>,
    /// They have a replica that has failed on a live node.
    pub(crate) damaged: Vec<PartitionId>,
    loads: HashMap<NodeNumber, Load>,
}

impl Checkup {
    /// `summary` is `None` if the metadata group has no leader to ask.
    pub(crate) fn of(
        view: &View,
        voters: &[NodeId],
        live: &Live,
        summary: Option<&Summary>,
    ) -> Self {
        let mut checkup =
            Self { failures_tolerated: usize::MAX, survives_zone_loss: true, ..Self::default() };
        let working = view.members().filter(|node| live.has(node.id));
        let zones: HashMap<_, _> = working.map(|node| (node.id, node.zone.as_str())).collect();
        let stopped = summary.map(|summary| summary.stopped_replicas(view)).unwrap_or_default();

        checkup.weigh(
            voters.len(),
            &voters.iter().filter_map(|node| zones.get(node).copied()).collect_vec(),
        );
        for placed in view.partitions() {
            let is_stopped = |&node: &NodeId| stopped.contains(&(placed.id(), node));
            let [settled, _] = placed.electorates().map(|nodes| {
                let working = nodes.iter().filter(|node| !is_stopped(node));
                let working = working.filter_map(|node| zones.get(node).copied()).collect_vec();
                checkup.weigh(nodes.len(), &working);
                working.len()
            });
            checkup.count(placed, settled, placed.involved().iter().any(is_stopped));
        }
        checkup.problems = checkup.list_problems(view, live, summary);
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

    fn count(&mut self, placed: Placed, working: usize, is_damaged: bool) {
        let (members, wanted) =
            (placed.settled_nodes().len(), usize::from(placed.volume.terms.replicas));
        self.partitions += 1;
        for (list, belongs) in [
            (&mut self.without_quorum, working < majority(members)),
            (&mut self.lacking, working < wanted),
            (&mut self.in_excess, members > wanted),
            (&mut self.damaged, is_damaged),
        ] {
            list.extend(belongs.then(|| placed.id()));
        }
        for node in placed.involved() {
            let load = self.loads.entry(NodeNumber::of(*node)).or_default();
            load.replicas += usize::from(placed.nodes().contains(node));
            load.moving += usize::from(placed.journey().is_some());
        }
    }

    fn list_problems(&self, view: &View, live: &Live, summary: Option<&Summary>) -> Vec<String> {
        let no_leader = "the metadata group has no leader: nothing can be changed or repaired until most of its voters are back";
        let mut problems = Vec::from_iter(summary.is_none().then(|| no_leader.to_owned()));
        for (partitions, problem) in [
            (&self.without_quorum, "have no quorum, and serve nothing but stale reads"),
            (&self.lacking, "have fewer working replicas than they should"),
            (
                &self.damaged,
                "have a replica that has stopped or is being rebuilt: see its node's log",
            ),
        ] {
            if !partitions.is_empty() {
                let examples = partitions.iter().take(EXAMPLES).join(", ");
                problems.push(format!(
                    "{} partitions, such as {examples}, {problem}",
                    partitions.len()
                ));
            }
        }
        problems.extend(view.listed().filter_map(|node| {
            Some(format!("node {} at {} {}", node.number(), node.address, ailment(node, live)?))
        }));
        problems.extend(view.members().filter(|node| live.has(node.id)).filter_map(|node| {
            let leaderless = Some(summary?.fresh_gauges(node.number())?.leaderless)
                .filter(|&count| count > 0)?;
            Some(format!(
                "node {} has {leaderless} replicas that stay without a leader",
                node.number()
            ))
        }));
        let full = view.volumes.values().filter(|volume| volume.is_full()).take(EXAMPLES);
        problems.extend(
            full.map(|volume| format!("volume {} has reached its capacity", volume.settings.name)),
        );
        let unfinished = view.volumes.values().filter(|it| view.awaited_backup(it).is_some());
        problems.extend(unfinished.take(EXAMPLES).map(|volume| {
            let name = &volume.settings.name;
            format!("volume {name} is being restored: if that has stopped, run `master restore` again or delete the volume")
        }));
        problems
    }
}

fn ailment(node: &NodeRecord, live: &Live) -> Option<&'static str> {
    Some(match (node.stage, node.health) {
        (Stage::Expected, _) => "is expected, and has not joined: start it on an empty data folder",
        (Stage::Leaving, _) => "is being drained",
        _ if live.has(node.id) && node.is_full => "is out of disk, and gets no more replicas",
        (_, Health::Up) if live.has(node.id) => return None,
        _ if live.has(node.id) => "is starting",
        (_, Health::Lost) => "is lost: start it, replace it or remove it",
        _ => "is down",
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::tests::Replica;

    /// Nodes 1 to 5 vote, in zones a, b, c, a, b. The partitions are on 1 2 3, and on `second`.
    fn checkup(second: [u64; 3], live: &[u64]) -> Checkup {
        let mut replica = Replica::founded(&["a", "b", "c", "a", "b"]);
        replica.create("vol", &[&[1, 2, 3], &second], 2).unwrap();
        let (voters, live) =
            ([1, 2, 3, 4, 5].map(NodeId), Live(live.iter().copied().map(NodeId).collect()));
        Checkup::of(&replica.view(), &voters, &live, Some(&Summary::default()))
    }

    #[test]
    fn the_weakest_group_says_how_much_can_be_borne() {
        let healthy = checkup([3, 4, 5], &[1, 2, 3, 4, 5]);
        assert_eq!((healthy.failures_tolerated, healthy.survives_zone_loss), (1, true));
        assert_eq!(healthy.problems, [""; 0]);
        assert!(!checkup([1, 4, 5], &[1, 2, 3, 4, 5]).survives_zone_loss);

        let hurt = checkup([3, 4, 5], &[1, 2, 3]);
        assert_eq!((hurt.failures_tolerated, hurt.survives_zone_loss), (0, false));
        assert_eq!([&hurt.without_quorum, &hurt.lacking], [&[PartitionId(3)]; 2]);
        assert_eq!(hurt.problems[2..], ["node 4 at h:4 is down", "node 5 at h:5 is down"]);
    }
}
