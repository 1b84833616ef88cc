//! The moves that a partition needs: off lost and leaving nodes, and to its wanted replica count.

use itertools::Itertools;

use super::Health;
use super::cluster::{Cluster, Partition, Seat, Vacancy, outside, swapped};
use super::draft::Draft;
use super::size::stops_at_two;

/// Most urgent first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Repair { live: usize },
    Drain,
    Resize,
}

/// A move cannot end while a new member is away or too many that it keeps are, and should not onto a
/// node that is leaving. Its old members take such places back, and those that must go are replaced afresh.
pub(super) fn redirect_stranded_moves(draft: &mut Draft) {
    for index in 0..draft.partitions.len() {
        let (cluster, partition) = (&draft.cluster, &draft.partitions[index]);
        let Partition { members, from: Some(from), .. } = partition else { continue };
        let is_stuck = !cluster.has_quorum(members);
        let failed = members.iter().copied().filter(|seat| match from.contains(seat) {
            true => is_stuck && cluster[*seat].health != Health::Up,
            false => !cluster[*seat].is_steady(),
        });
        let failed = failed.collect_vec();
        if failed.is_empty() || !cluster.has_quorum(from) {
            continue;
        }
        let returning = outside(from, members).sorted_by_key(|&seat| frailty(cluster, seat));
        let kept = outside(members, &failed).chain(returning.take(failed.len())).collect();
        let members = mended(cluster, kept, partition.wanted);
        let is_sound = cluster.has_quorum(&members)
            && !stops_at_two(from.len(), members.len(), partition.wanted);
        let members = if is_sound { members } else { from.to_vec() };
        draft.relocate(index, members);
    }
}

pub(super) fn mend_partitions(draft: &mut Draft) {
    let partitions = draft.partitions.iter().enumerate();
    let needs = partitions.filter_map(|(index, it)| Some((need(&draft.cluster, it)?, index)));
    for (_, index) in needs.sorted() {
        let Partition { members, wanted, .. } = &draft.partitions[index];
        if draft.may_start_move() || (members.len() > *wanted && draft.may_drop_replica()) {
            let mended = mended(&draft.cluster, members.to_vec(), *wanted);
            if *mended != **members {
                draft.relocate(index, mended);
            }
        }
    }
}

fn need(cluster: &Cluster, partition: &Partition) -> Option<Need> {
    let members = &partition.members;
    let need = if members.iter().any(|&seat| cluster[seat].health == Health::Lost) {
        Need::Repair { live: cluster.live(members) }
    } else if members.iter().any(|&seat| cluster[seat].is_leaving) {
        Need::Drain
    } else if members.len() != partition.wanted {
        Need::Resize
    } else {
        return None;
    };
    (partition.is_at_rest() && cluster.has_quorum(members)).then_some(need)
}

/// As near to `wanted` sound members as there are nodes for. Only live nodes come in, and the silent
/// are the first to be dropped, so members that had a quorum still have one.
fn mended(cluster: &Cluster, mut members: Vec<Seat>, wanted: usize) -> Vec<Seat> {
    while members.len() > wanted {
        let everyone = Vacancy { members: &members, leaver: None };
        let least_missed = members.iter().position_max_by_key(|&&seat| {
            let node = &cluster[seat];
            (frailty(cluster, seat), cluster.crowding(everyone, node.zone), node.replicas)
        });
        members.remove(least_missed.expect("there are too many"));
    }
    let going = members.iter().copied().filter(|&seat| cluster[seat].is_going());
    for leaver in going.sorted_by_key(|&seat| frailty(cluster, seat)).rev() {
        if let Some(taker) = cluster.successor(Vacancy { members: &members, leaver: Some(leaver) })
        {
            members = swapped(&members, leaver, taker);
        }
    }
    let before = members.len();
    while members.len() < wanted
        && let Some(taker) = cluster.successor(Vacancy { members: &members, leaver: None })
    {
        members.push(taker);
    }
    if stops_at_two(before, members.len(), wanted) {
        members.pop();
    }
    members
}

/// Orders members from the soundest to the one that is least use.
fn frailty(cluster: &Cluster, seat: Seat) -> impl Ord + use<> {
    let node = &cluster[seat];
    (node.health == Health::Lost, node.health == Health::Down, node.is_leaving)
}
