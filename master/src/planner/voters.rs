//! Which nodes vote in the metadata group.

use itertools::Itertools;
use raftstore::NodeId;

use super::{FEWEST_TOLERANT, Health, Site, Vote};

pub(crate) const MAX_VOTERS: usize = 5;

/// One, three or five nodes, spread over zones, and fewer if only that outlives the loss of any one
/// zone. An even number would bear no more failures than one voter fewer, with one more to fail. Nodes
/// that must vote, and voters that are merely down, are kept whatever their number.
///
/// It is `current` if no better set has a live majority.
pub(crate) fn voters(sites: &[Site], current: &[NodeId]) -> Vec<NodeId> {
    let votes_now = |site: &Site| current.contains(&site.id);
    let (lost, usable): (Vec<_>, Vec<_>) = sites
        .iter()
        .filter(|site| site.vote != Vote::Never && !site.is_leaving)
        .filter(|site| site.health == Health::Up || votes_now(site))
        .partition(|site| site.health == Health::Lost);
    let (mut ranked, mut spare): (Vec<_>, Vec<_>) = usable
        .into_iter()
        .partition(|site| site.vote == Vote::Always || site.health == Health::Down);
    let fixed = ranked.len();

    while ranked.len() < MAX_VOTERS
        && let Some(best) = spare
            .iter()
            .position_min_by_key(|site| (in_zone(&ranked, site.zone), !votes_now(site), site.id))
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
            voters.iter().map(|site| site.id).sorted().collect()
        }
        _ => current.to_vec(),
    }
}

fn in_zone(voters: &[&Site], zone: &str) -> usize {
    voters.iter().filter(|site| site.zone == zone).count()
}

fn outlives_any_zone(voters: &[&Site]) -> bool {
    voters.iter().all(|site| 2 * in_zone(voters, site.zone) < voters.len())
}

fn has_quorum(voters: &[&Site]) -> bool {
    voters.iter().filter(|site| site.health == Health::Up).count() > voters.len() / 2
}
