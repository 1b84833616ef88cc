//! Which member of each partition should lead it.
//!
//! A node that is only down keeps its claim, so that it gets the same partitions back when it returns.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter::successors;

use itertools::Itertools;

use super::balance::mean_of;
use super::cluster::{Cluster, Partition, Seat};
use super::draft::Draft;

/// Changes that cross the mean come first. The others would be wasted while replicas are moving.
pub(super) fn even_out(draft: &mut Draft, mut changes_left: usize) {
    let mean = mean_of(draft.cluster.nodes(), |node| node.leaders);
    sweep(draft, &mut changes_left, Some(mean));
    if draft.is_quiet() {
        sweep(draft, &mut changes_left, None);
        if draft.is_empty() {
            relay(draft, changes_left);
        }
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
    if !may_change_leader(cluster, partition) {
        return None;
    }
    let position = members.iter().position_min_by_key(|&&seat| {
        if cluster[seat].is_steady() { cluster[seat].leaders } else { u32::MAX }
    })?;
    let (leader, heir) = (&cluster[members[0]], &cluster[members[position]]);
    let crosses = |mean| f64::from(leader.leaders) > mean && f64::from(heir.leaders) < mean;
    let is_fairer =
        leader.is_steady() && leader.leaders > heir.leaders + 1 && mean.is_none_or(crosses);
    ((is_fairer || leader.is_going()) && heir.is_steady()).then_some(position)
}

fn may_change_leader(cluster: &Cluster, partition: &Partition) -> bool {
    partition.is_at_rest() && !partition.is_pinned && cluster.has_quorum(&partition.members)
}

/// One partition's change of leader.
#[derive(Clone, Copy)]
struct Handover {
    from: Seat,
    index: usize,
    position: usize,
}

/// A node may lead nothing that a node with two fewer could take. Then it hands a partition to a
/// third, which hands another on, and so forth: only the first and the last end with other counts.
fn relay(draft: &mut Draft, mut changes_left: usize) {
    let led = (0..draft.partitions.len()).into_group_map_by(|&it| draft.partitions[it].members[0]);
    let mut search = Search { led: led.into_iter().collect(), dead_ends: BTreeSet::new() };
    let givers = search.led.keys().copied().filter(|&seat| draft.cluster[seat].is_steady());
    for giver in givers.sorted_by_key(|&seat| Reverse(draft.cluster[seat].leaders)) {
        let chain = search.shortest_chain(draft, giver);
        let Some(left) = changes_left.checked_sub(chain.len()) else { return };
        changes_left = left;
        chain.iter().for_each(|handover| draft.prefer(handover.index, handover.position));
    }
}

struct Search {
    /// The indexes of the partitions that each node leads.
    led: BTreeMap<Seat, Vec<usize>>,
    /// They were of no use to one giver, so they are of none to the lighter ones that follow.
    dead_ends: BTreeSet<Seat>,
}

impl Search {
    /// The handovers from `giver` to a node that leads at least two fewer; none if it reaches none.
    fn shortest_chain(&mut self, draft: &Draft, giver: Seat) -> Vec<Handover> {
        let cluster = &draft.cluster;
        let mut reached = BTreeMap::from([(giver, None)]);
        let mut queue = VecDeque::from([giver]);
        while let Some(from) = queue.pop_front() {
            for &index in self.led.get(&from).into_iter().flatten() {
                let partition = &draft.partitions[index];
                for (position, &heir) in partition.members.iter().enumerate() {
                    let is_new = !reached.contains_key(&heir) && !self.dead_ends.contains(&heir);
                    if !is_new
                        || !cluster[heir].is_steady()
                        || !may_change_leader(cluster, partition)
                    {
                        continue;
                    }
                    let last = Handover { from, index, position };
                    if cluster[heir].leaders + 1 < cluster[giver].leaders {
                        return successors(Some(last), |later| reached[&later.from]).collect();
                    }
                    reached.insert(heir, Some(last));
                    queue.push_back(heir);
                }
            }
        }
        self.dead_ends.extend(reached.into_keys());
        Vec::new()
    }
}
