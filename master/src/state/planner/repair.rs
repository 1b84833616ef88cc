//! Plans the moves that a partition needs: off lost and leaving nodes, and to its wanted replica count.

use itertools::Itertools;

use super::Health;
use super::builder::PlanBuilder;
use super::cluster::{Cluster, NodeIndex, Partition, Vacancy, outside, swapped};
use super::size::stops_at_two;

/// Why a partition must move. Needs sort most urgent first, so among repairs the partition with the
/// fewest live replicas leads.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Repair { live: usize },
    Drain,
    Resize,
}

/// Redirects the pending moves that cannot end, or should not.
///
/// A move cannot end while one of its new members is away, or too many of the members that it keeps
/// are. It should not end on a node that is leaving. The partition's old members take such places back,
/// and any of them that is lost or leaving is replaced afresh. If the result would have no quorum, or
/// would stop at two replicas, the partition goes back to its old members.
pub(super) fn redirect_stuck_moves(plan: &mut PlanBuilder) {
    for index in 0..plan.partitions.len() {
        let (cluster, partition) = (&plan.cluster, &plan.partitions[index]);
        let Partition { members, from: Some(from), .. } = partition else { continue };
        let is_stuck = !cluster.has_quorum(members);
        let failed = members.iter().copied().filter(|member| match from.contains(member) {
            true => is_stuck && cluster[*member].health != Health::Up,
            false => !cluster[*member].is_steady(),
        });
        let failed = failed.collect_vec();
        if failed.is_empty() || !cluster.has_quorum(from) {
            continue;
        }
        let returning = outside(from, members).sorted_by_key(|&member| frailty(cluster, member));
        let kept = outside(members, &failed).chain(returning.take(failed.len())).collect();
        let members = mended(cluster, kept, partition.wanted);
        let is_sound = cluster.has_quorum(&members)
            && !stops_at_two(from.len(), members.len(), partition.wanted);
        let members = if is_sound { members } else { from.to_vec() };
        plan.relocate(index, members);
    }
}

/// Plans a move for each partition that has a [`Need`], most urgent first, as far as the pace allows.
pub(super) fn mend_partitions(plan: &mut PlanBuilder) {
    let partitions = plan.partitions.iter().enumerate();
    let needs = partitions.filter_map(|(index, it)| Some((need(&plan.cluster, it)?, index)));
    for (_, index) in needs.sorted() {
        let Partition { members, wanted, .. } = &plan.partitions[index];
        if plan.may_start_move() || (members.len() > *wanted && plan.may_drop_replica()) {
            let mended = mended(&plan.cluster, members.to_vec(), *wanted);
            if *mended != **members {
                plan.relocate(index, mended);
            }
        }
    }
}

/// Says why a partition must move, unless it is already moving or has no quorum to move with.
fn need(cluster: &Cluster, partition: &Partition) -> Option<Need> {
    let members = &partition.members;
    let need = if members.iter().any(|&index| cluster[index].health == Health::Lost) {
        Need::Repair { live: cluster.live(members) }
    } else if members.iter().any(|&index| cluster[index].is_leaving) {
        Need::Drain
    } else if members.len() != partition.wanted {
        Need::Resize
    } else {
        return None;
    };
    (partition.is_at_rest() && cluster.has_quorum(members)).then_some(need)
}

/// Returns members that are as near to `wanted` sound replicas as the nodes allow. It drops surplus
/// members, replaces lost and leaving ones, and then adds any that are missing.
///
/// Only live nodes are added, and silent ones are the first to be dropped, so members that had a quorum
/// still have one.
fn mended(cluster: &Cluster, mut members: Vec<NodeIndex>, wanted: usize) -> Vec<NodeIndex> {
    while members.len() > wanted {
        let everyone = Vacancy { members: &members, leaver: None };
        let least_missed = members.iter().position_max_by_key(|&&index| {
            let node = &cluster[index];
            (frailty(cluster, index), cluster.crowding(everyone, node.zone), node.replicas)
        });
        members.remove(least_missed.expect("there are too many"));
    }
    let going = members.iter().copied().filter(|&index| cluster[index].must_be_vacated());
    for leaver in going.sorted_by_key(|&index| frailty(cluster, index)).rev() {
        if let Some(candidate) =
            cluster.successor(Vacancy { members: &members, leaver: Some(leaver) })
        {
            members = swapped(&members, leaver, candidate);
        }
    }
    let before = members.len();
    while members.len() < wanted
        && let Some(candidate) = cluster.successor(Vacancy { members: &members, leaver: None })
    {
        members.push(candidate);
    }
    if stops_at_two(before, members.len(), wanted) {
        members.pop();
    }
    members
}

/// A sort key that orders members from the soundest to the least useful: steady, leaving, down, lost.
fn frailty(cluster: &Cluster, index: NodeIndex) -> impl Ord + use<> {
    let node = &cluster[index];
    (node.health == Health::Lost, node.health == Health::Down, node.is_leaving)
}
