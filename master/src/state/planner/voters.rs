//! Chooses which nodes vote in the metadata group. The other nodes are passive members of it.

use itertools::Itertools;
use raftstore::NodeId;

use super::{FEWEST_TOLERANT, Health, NodeInfo, Vote};

/// The most voters that the planner chooses by itself.
pub(crate) const MAX_VOTERS: usize = 5;

/// Chooses one, three or five voters, spread over zones. It takes the most that it can, unless only a
/// smaller set would survive the loss of any one zone. An even number would tolerate no more failures
/// than one voter fewer, and would have one more voter to fail.
///
/// Nodes that must vote, and voters that are merely down, are kept whatever their number. The result is
/// `current` if no better set has a live majority.
pub(crate) fn voters(node_infos: &[NodeInfo], current: &[NodeId]) -> Vec<NodeId> {
    let votes_now = |info: &NodeInfo| current.contains(&info.id);
    let (lost, usable): (Vec<_>, Vec<_>) = node_infos
        .iter()
        .filter(|info| info.vote != Vote::Never && !info.is_leaving)
        .filter(|info| info.health == Health::Up || votes_now(info))
        .partition(|info| info.health == Health::Lost);
    let (mut ranked, mut spare): (Vec<_>, Vec<_>) = usable
        .into_iter()
        .partition(|info| info.vote == Vote::Always || info.health == Health::Down);
    let fixed = ranked.len();

    // Rank the others: first a node of the zone with the fewest voters, and then one that votes
    // already.
    while ranked.len() < MAX_VOTERS
        && let Some(best) = spare
            .iter()
            .position_min_by_key(|info| (in_zone(&ranked, info.zone), !votes_now(info), info.id))
    {
        ranked.push(spare.swap_remove(best));
    }
    // A group too small to bear a failure gains nothing by dropping a lost voter.
    ranked.extend(lost.into_iter().take(FEWEST_TOLERANT.saturating_sub(ranked.len())));

    let odd_counts = (fixed..=ranked.len()).rev().filter(|count| count % 2 == 1);
    let odd_sets = odd_counts.map(|count| &ranked[..count]);
    let largest = odd_sets.clone().next().unwrap_or(&ranked);
    let chosen = odd_sets
        .filter(|voters| outlives_any_zone(voters))
        .chain([largest, &ranked])
        .find(|voters| has_quorum(voters));
    match chosen {
        Some(voters) if voters.len() != current.len() || !voters.iter().all(|it| votes_now(it)) => {
            voters.iter().map(|info| info.id).sorted().collect()
        }
        _ => current.to_vec(),
    }
}

fn in_zone(voters: &[&NodeInfo], zone: &str) -> usize {
    voters.iter().filter(|info| info.zone == zone).count()
}

/// Whether a majority of the voters remains after the loss of any one zone.
fn outlives_any_zone(voters: &[&NodeInfo]) -> bool {
    voters.iter().all(|info| 2 * in_zone(voters, info.zone) < voters.len())
}

fn has_quorum(voters: &[&NodeInfo]) -> bool {
    voters.iter().filter(|info| info.health == Health::Up).count() > voters.len() / 2
}
