//! Chooses each partition's preferred leader, so that the nodes lead about equally many partitions.
//!
//! A node that is only down stays the preferred leader, so that it gets the same partitions back when
//! it returns.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter::successors;

use itertools::Itertools;

use super::balance::mean_of;
use super::builder::PlanBuilder;
use super::cluster::{Cluster, NodeIndex, Partition};

/// Plans up to `changes_left` changes of leader. Those from a node above the mean to one below it come
/// first. The others would be wasted while replicas are moving, so they wait until none is.
pub(super) fn even_out(plan: &mut PlanBuilder, mut changes_left: usize) {
    let mean = mean_of(plan.cluster.nodes(), |node| node.leaders);
    sweep(plan, &mut changes_left, Some(mean));
    if plan.is_quiet() {
        sweep(plan, &mut changes_left, None);
        if plan.is_empty() {
            relay(plan, changes_left);
        }
    }
}

/// Makes one pass over the partitions, and changes each leader for which there is a better one.
fn sweep(plan: &mut PlanBuilder, changes_left: &mut usize, mean: Option<f64>) {
    for index in 0..plan.partitions.len() {
        if *changes_left == 0 {
            return;
        }
        if let Some(position) = better_leader(&plan.cluster, &plan.partitions[index], mean) {
            plan.prefer(index, position);
            *changes_left -= 1;
        }
    }
}

/// Returns the position among the members of a better leader, if there is one. That is the steady
/// member that leads the fewest partitions, provided that the present leader is lost or leaving, or
/// leads at least two more. With `mean`, a change for the sake of balance must also cross that mean.
fn better_leader(cluster: &Cluster, partition: &Partition, mean: Option<f64>) -> Option<usize> {
    let members = &partition.members;
    if !may_change_leader(cluster, partition) {
        return None;
    }
    let position = members.iter().position_min_by_key(|&&index| {
        if cluster[index].is_steady() { cluster[index].leaders } else { u32::MAX }
    })?;
    let (leader, successor) = (&cluster[members[0]], &cluster[members[position]]);
    let crosses = |mean| f64::from(leader.leaders) > mean && f64::from(successor.leaders) < mean;
    let is_fairer =
        leader.is_steady() && leader.leaders > successor.leaders + 1 && mean.is_none_or(crosses);
    ((is_fairer || leader.must_be_vacated()) && successor.is_steady()).then_some(position)
}

fn may_change_leader(cluster: &Cluster, partition: &Partition) -> bool {
    partition.is_at_rest() && !partition.is_pinned && cluster.has_quorum(&partition.members)
}

/// One partition's change of leader.
#[derive(Clone, Copy)]
struct Handover {
    from: NodeIndex,
    /// The partition's index in the plan.
    index: usize,
    /// The new leader's position among the partition's members.
    position: usize,
}

/// Evens out leaders through chains of handovers.
///
/// A busy node may lead no partition that has a member which leads two fewer. It can still hand one
/// partition to a third node, which hands another on, and so forth. Only the first and the last node of
/// the chain end with different counts.
fn relay(plan: &mut PlanBuilder, mut changes_left: usize) {
    let led = (0..plan.partitions.len()).into_group_map_by(|&it| plan.partitions[it].members[0]);
    let mut search = Search { led: led.into_iter().collect(), dead_ends: BTreeSet::new() };
    let givers = search.led.keys().copied().filter(|&node| plan.cluster[node].is_steady());
    for giver in givers.sorted_by_key(|&node| Reverse(plan.cluster[node].leaders)) {
        let chain = search.shortest_chain(plan, giver);
        let Some(left) = changes_left.checked_sub(chain.len()) else { return };
        changes_left = left;
        chain.iter().for_each(|handover| plan.prefer(handover.index, handover.position));
    }
}

/// A breadth-first search for chains of handovers.
struct Search {
    /// The indexes of the partitions that each node leads.
    led: BTreeMap<NodeIndex, Vec<usize>>,
    /// The nodes that a failed search has reached. They led to no node that was light enough for that
    /// giver, so they are of no use to the givers that follow, which lead no more than it does.
    dead_ends: BTreeSet<NodeIndex>,
}

impl Search {
    /// Returns the fewest handovers from `giver` to a node that leads at least two partitions fewer.
    /// The chain is empty if no such node can be reached.
    fn shortest_chain(&mut self, plan: &PlanBuilder, giver: NodeIndex) -> Vec<Handover> {
        let cluster = &plan.cluster;
        let mut reached = BTreeMap::from([(giver, None)]);
        let mut queue = VecDeque::from([giver]);
        while let Some(from) = queue.pop_front() {
            for &index in self.led.get(&from).into_iter().flatten() {
                let partition = &plan.partitions[index];
                for (position, &successor) in partition.members.iter().enumerate() {
                    let is_new =
                        !reached.contains_key(&successor) && !self.dead_ends.contains(&successor);
                    if !is_new
                        || !cluster[successor].is_steady()
                        || !may_change_leader(cluster, partition)
                    {
                        continue;
                    }
                    let last = Handover { from, index, position };
                    if cluster[successor].leaders + 1 < cluster[giver].leaders {
                        return successors(Some(last), |later| reached[&later.from]).collect();
                    }
                    reached.insert(successor, Some(last));
                    queue.push_back(successor);
                }
            }
        }
        self.dead_ends.extend(reached.into_keys());
        Vec::new()
    }
}
