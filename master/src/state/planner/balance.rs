//! Plans the optional moves, which spread a healthy partition over zones and even out the nodes'
//! replica counts.
//!
//! They touch only partitions whose members are all up, so a move never leaves a partition less able to
//! survive a failure. Evening out never makes a partition's spread worse. It moves a replica only to a
//! node with at least two fewer, so another move of its kind cannot undo it.

use std::cmp::Reverse;
use std::ops::Range;

use itertools::Itertools;

use super::builder::PlanBuilder;
use super::cluster::{Cluster, Node, NodeIndex, Partition, Vacancy, swapped};

/// Moves a replica of each partition out of its most crowded zone, where a less crowded zone has room.
pub(super) fn spread_over_zones(plan: &mut PlanBuilder) {
    for index in 0..plan.partitions.len() {
        let (cluster, partition) = (&plan.cluster, &plan.partitions[index]);
        if !plan.may_start_move() {
            return;
        }
        if is_movable(cluster, partition)
            && let Some(members) = better_spread(cluster, &partition.members)
        {
            plan.relocate(index, members);
        }
    }
}

/// Returns `members` with one replica moved to a less crowded zone, if there is such a move.
fn better_spread(cluster: &Cluster, members: &[NodeIndex]) -> Option<Vec<NodeIndex>> {
    let vacancy = |leaver| Vacancy { members, leaver: Some(leaver) };
    let crowded = members.iter().filter_map(|&index| {
        let crowding = cluster.crowding(vacancy(index), cluster[index].zone);
        (crowding > 0).then_some((crowding, cluster[index].replicas, index))
    });
    let (crowding, _, leaver) = crowded.max()?;
    cluster.least_crowding(vacancy(leaver)).filter(|&least| least < crowding)?;
    Some(swapped(members, leaver, cluster.successor(vacancy(leaver))?))
}

/// Whether balancing may move the partition.
pub(super) fn is_movable(cluster: &Cluster, partition: &Partition) -> bool {
    partition.is_at_rest()
        && !partition.is_pinned
        && partition.members.len() == partition.wanted
        && partition.members.iter().all(|&index| cluster[index].is_steady())
}

/// Moves replicas from the nodes that have many to those that have few.
///
/// A replica that goes from a node above the cluster's mean to one below it is very likely there to
/// stay, so those moves come first. Moves across a zone's mean come next, and then any others. These
/// may have to be followed by another move, so they wait until no data is moving.
pub(super) fn even_out_replicas(plan: &mut PlanBuilder) {
    let nodes = plan.cluster.nodes();
    let mean = mean_of(nodes, |node| node.replicas);
    let zones = nodes.iter().into_group_map_by(|node| node.zone);
    let zone_mean = |node: &Node| mean_of(zones[&node.zone].iter().copied(), |it| it.replicas);
    let (cluster_means, zone_means) =
        (vec![mean; nodes.len()], nodes.iter().map(zone_mean).collect_vec());

    even_out_across(plan, Some(&cluster_means));
    for means in [Some(zone_means.as_slice()), None] {
        if plan.is_quiet() {
            even_out_across(plan, means);
        }
    }
}

/// The mean of `figure` over the steady nodes among `nodes`.
pub(super) fn mean_of<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    figure: impl Fn(&Node) -> u32,
) -> f64 {
    let steady = nodes.into_iter().filter(|node| node.is_steady());
    let figures = steady.map(|node| f64::from(figure(node))).collect_vec();
    figures.iter().sum::<f64>() / figures.len().max(1) as f64
}

/// Evens out replica counts. If `means` gives a mean for each node, a replica moves only from a node
/// that is above its mean to one that is below its own.
///
/// Up to three sweeps are made. The first takes moves that also spread their volume more evenly, the
/// second those that leave the volume as even as it was, and the third any others.
fn even_out_across(plan: &mut PlanBuilder, means: Option<&[f64]>) {
    for least_volume_gap in [2, 1, i64::MIN] {
        let mut sweep = Sweep { means, least_volume_gap, has_passed_over: false };
        let mut start = 0;
        while start < plan.partitions.len() && may_gain(plan) {
            let rest = &plan.partitions[start..];
            let end = start + rest.iter().take_while(|it| it.volume == rest[0].volume).count();
            sweep.volume(plan, start..end);
            start = end;
        }
        if !sweep.has_passed_over {
            return;
        }
    }
}

/// Whether a move may start, and some steady node has at least two replicas more than a candidate.
fn may_gain(plan: &PlanBuilder) -> bool {
    let least = plan.cluster.candidates().least_replicas().filter(|_| plan.may_start_move());
    let steady = || plan.cluster.nodes().iter().filter(|node| node.is_steady());
    least.is_some_and(|least| steady().any(|node| node.replicas > least + 1))
}

/// One pass over the partitions.
struct Sweep<'a> {
    means: Option<&'a [f64]>,
    /// How many more replicas of the volume the giving node must have than the candidate.
    least_volume_gap: i64,
    /// A move was rejected only because of `least_volume_gap`, so another sweep is worthwhile.
    has_passed_over: bool,
}

impl Sweep<'_> {
    /// Sweeps the partitions of one volume. `shares` counts that volume's replicas on each node.
    fn volume(&mut self, plan: &mut PlanBuilder, indexes: Range<usize>) {
        let mut shares = plan.cluster.count_by_node();
        for partition in &plan.partitions[indexes.clone()] {
            partition.members.iter().for_each(|member| shares[member.index()] += 1);
        }
        for index in indexes {
            if !plan.may_start_move() {
                return;
            }
            let partition = &plan.partitions[index];
            if let Some((giver, candidate)) = self.choose(&plan.cluster, partition, &shares) {
                shares[giver.index()] -= 1;
                shares[candidate.index()] += 1;
                plan.relocate(index, swapped(&partition.members, giver, candidate));
            }
        }
    }

    /// Chooses the member that gives up its replica of the partition, and the candidate that gets it.
    fn choose(
        &mut self,
        cluster: &Cluster,
        partition: &Partition,
        shares: &[u32],
    ) -> Option<(NodeIndex, NodeIndex)> {
        if !is_movable(cluster, partition) {
            return None;
        }
        let gap = |giver: NodeIndex, candidate: NodeIndex| {
            i64::from(shares[giver.index()]) - i64::from(shares[candidate.index()])
        };
        let options = partition.members.iter().filter_map(|&giver| {
            let candidate = self.candidate(cluster, &partition.members, giver)?;
            Some((gap(giver, candidate) >= self.least_volume_gap, giver, candidate))
        });
        let (suits_volume, giver, candidate) =
            options.min_by_key(|&(suits_volume, giver, _)| {
                Reverse((suits_volume, cluster[giver].replicas))
            })?;
        self.has_passed_over |= !suits_volume;
        suits_volume.then_some((giver, candidate))
    }

    /// Finds the lightest node that could take the replica of `giver`: one with at least two replicas
    /// fewer, in a zone that is no more crowded.
    fn candidate(
        &self,
        cluster: &Cluster,
        members: &[NodeIndex],
        giver: NodeIndex,
    ) -> Option<NodeIndex> {
        let excess = |index: NodeIndex| {
            self.means.map(|means| f64::from(cluster[index].replicas) - means[index.index()])
        };
        if excess(giver).is_some_and(|excess| excess <= 0.0) {
            return None;
        }
        let vacancy = Vacancy { members, leaver: Some(giver) };
        let is_no_worse = |zone| {
            cluster.crowding(vacancy, zone) <= cluster.crowding(vacancy, cluster[giver].zone)
        };
        let candidate =
            cluster.candidates().lightest(members, is_no_worse, cluster[giver].replicas - 1)?;
        excess(candidate).is_none_or(|excess| excess < 0.0).then_some(candidate)
    }
}
