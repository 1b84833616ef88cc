//! Which member of each partition should lead it.
//!
//! A node that is only down keeps its claim, so that it gets the same partitions back when it returns.

use itertools::Itertools;

use super::balance::mean_of;
use super::cluster::{Cluster, Partition};
use super::draft::Draft;

/// Changes that cross the mean come first. The others would be wasted while replicas are moving.
pub(super) fn even_out(draft: &mut Draft, mut changes_left: usize) {
    let mean = mean_of(draft.cluster.nodes(), |node| node.leaders);
    sweep(draft, &mut changes_left, Some(mean));
    if draft.is_quiet() {
        sweep(draft, &mut changes_left, None);
    }
}

fn sweep(draft: &mut Draft, changes_left: &mut usize, mean: Option<f64>) {
    for index in 0..draft.partitions.len() {
        if *changes_left == 0 {
            return;
        }
        if let Some(position) = better_leader(&draft.cluster, &draft.partitions[index], mean) {
            draft.prefer(index, position);
            *changes_left -= 1;
        }
    }
}

/// Its position among the members.
fn better_leader(cluster: &Cluster, partition: &Partition, mean: Option<f64>) -> Option<usize> {
    let members = &partition.members;
    if !partition.is_at_rest() || partition.is_pinned {
        return None;
    }
    let position = members.iter().position_min_by_key(|&&seat| {
        if cluster[seat].is_steady() { cluster[seat].leaders } else { u32::MAX }
    })?;
    let (leader, heir) = (&cluster[members[0]], &cluster[members[position]]);
    let crosses = |mean| f64::from(leader.leaders) > mean && f64::from(heir.leaders) < mean;
    let is_fairer =
        leader.is_steady() && leader.leaders > heir.leaders + 1 && mean.is_none_or(crosses);
    ((is_fairer || leader.is_going()) && heir.is_steady() && cluster.has_quorum(members))
        .then_some(position)
}
