//! Chooses a new volume's initial placement: a short pattern of replica sets, which its partitions take
//! in rotation.
//!
//! The volume is spread evenly whatever the nodes already hold. Their load decides only which nodes get
//! the replicas that are left over from an even split. Filling an empty node with the new volume
//! instead would put all of that volume's load in one place.

use std::iter;

use itertools::Itertools;
use raftstore::NodeId;

use super::cluster::{Cluster, Node, NodeIndex, Vacancy};
use super::{Health, NodeInfo, Pace, PartitionState};

/// The most replica sets in a pattern.
const MAX_PATTERN: usize = 4096;
/// How many sets are skipped when a volume is so large that it must repeat its pattern. The choice of
/// nodes may need a few rotations before it falls into a cycle.
const RUN_UP: usize = 256;

/// Returns the pattern for a new volume, or `None` if there are too few nodes. Partition number `i`
/// starts on set `i % len`, whose first node is its preferred leader.
///
/// An even rotation of the nodes can be longer than [`MAX_PATTERN`], as with large zones of unequal
/// size. A volume that repeats the pattern then starts a little uneven, and balancing finishes the job.
pub(crate) fn initial_placement<'a>(
    node_infos: &[NodeInfo],
    existing: impl Iterator<Item = PartitionState<'a>>,
    partitions: u32,
    replicas: u8,
) -> Option<Vec<Vec<NodeId>>> {
    let (partitions, replicas) = (partitions as usize, usize::from(replicas));
    let (before, _) = Cluster::survey(node_infos, existing, Pace::UNLIMITED);
    let hosts = hosts(node_infos.iter().zip(before.nodes()).collect(), replicas);
    let as_if_up = hosts.iter().map(|&(info, _)| NodeInfo { health: Health::Up, ..info.clone() });
    let (mut volume, _) = Cluster::survey(&as_if_up.collect_vec(), iter::empty(), Pace::UNLIMITED);

    // A volume this small cannot give every node a partition to lead, so it favours the nodes that lead
    // the fewest.
    let is_small = partitions < hosts.len();
    // Generate up to twice the limit, so that a cycle within the limit can be seen to repeat.
    let sets = (0..partitions.min(2 * MAX_PATTERN)).map(|_| {
        let mut members = Vec::<NodeIndex>::new();
        for _ in 0..replicas {
            members.push(volume.successor(Vacancy { members: &members, leaver: None })?);
        }
        let leader = members.iter().position_min_by_key(|&&index| {
            let (info, node) = hosts[index.index()];
            (info.health != Health::Up, volume[index].leaders, is_small.then_some(node.leaders))
        })?;
        members.swap(0, leader);
        volume.shift(&[], &members);
        Some(volume.ids(&members))
    });
    let sets: Vec<_> = sets.collect::<Option<_>>()?;
    Some(cycle(&sets, if partitions > MAX_PATTERN { RUN_UP } else { 0 }).to_vec())
}

/// Returns the shortest stretch that `sets` repeat from `run_up` on. If they do not repeat, it returns
/// as many of the first sets as a pattern may have.
fn cycle<T: PartialEq>(sets: &[T], run_up: usize) -> &[T] {
    let (steady, longest) = (&sets[run_up..], sets.len().min(MAX_PATTERN));
    let repeats_after = |&length: &usize| {
        run_up.next_multiple_of(length) + length <= sets.len()
            && steady.iter().zip(steady.iter().skip(length)).all(|(one, other)| one == other)
    };
    match (1..longest).find(repeats_after) {
        Some(length) => &sets[run_up.next_multiple_of(length)..][..length],
        None => &sets[..longest],
    }
}

/// A node that may get replicas of the new volume, with its present load.
type Target<'a> = (&'a NodeInfo<'a>, &'a Node);

/// Chooses the nodes to use, in the order in which they get a leftover replica. A node that is down is
/// used only if there are otherwise fewer than `replicas`.
fn hosts(mut all: Vec<Target<'_>>, replicas: usize) -> Vec<Target<'_>> {
    all.retain(|(info, node)| !info.is_full && !node.must_be_vacated());
    all.sort_by_key(|(_, node)| (node.replicas, node.leaders));
    let (mut hosts, mut down): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|(_, node)| node.is_steady());
    let neighbours = |hosts: &[Target], zone| hosts.iter().filter(|it| it.1.zone == zone).count();
    while hosts.len() < replicas
        && let Some(best) = down.iter().position_min_by_key(|it| neighbours(&hosts, it.1.zone))
    {
        hosts.push(down.remove(best));
    }

    // Among equally loaded nodes, those of each zone are spaced evenly through the order. A zone whose
    // nodes all came last could not be given its share, since a partition takes only so many from a
    // zone.
    let peers = hosts.iter().into_group_map_by(|(_, node)| (node.replicas, node.zone));
    let place = |(_, node): &Target| {
        let peers = &peers[&(node.replicas, node.zone)];
        let rank = peers.iter().take_while(|(_, peer)| peer.id != node.id).count();
        (node.replicas, (2 * rank + 1) * hosts.len().pow(2) / peers.len())
    };
    hosts.iter().copied().sorted_by_cached_key(place).collect()
}
