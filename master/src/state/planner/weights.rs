//! Evens out the nodes' bytes and load, once their counts of replicas and of leaders are even.
//!
//! A heavy node passes a partition to a light one, and takes a lighter one back unless it has more. So the counts
//! stay even, and no other step undoes this one. Each exchange narrows the gap between the two nodes by much.

use itertools::Itertools;

use super::balance::is_movable;
use super::builder::PlanBuilder;
use super::cluster::{NodeIndex, Vacancy, outside, swapped};
use crate::state::usage::Weight;

/// Two nodes are even enough if they differ by less than this share of the heavier one's weight.
const TOLERATED_SHARE: u64 = 8;
/// They are also even enough if they differ by less than this.
const TOLERATED: Weight = Weight { bytes: 64 << 20, load: 2_000 };
/// How many of the heaviest nodes are each tried with as many of the lightest.
const TRIED_NODES: usize = 4;

/// What is evened out, and by passing what.
#[derive(Clone, Copy, PartialEq)]
enum Measure {
    /// Bytes, by replicas.
    Bytes,
    /// Load, by leaderships.
    Load,
}

impl Measure {
    fn of(self, weight: Weight) -> u64 {
        if self == Self::Bytes { weight.bytes } else { weight.load }
    }

    /// Those of a partition's members that bear its weight.
    fn bearers(self, members: &[NodeIndex]) -> &[NodeIndex] {
        if self == Self::Bytes { members } else { &members[..1] }
    }

    fn may_pass(self, plan: &PlanBuilder, index: usize, [from, to]: [NodeIndex; 2]) -> bool {
        let (cluster, partition) = (&plan.cluster, &plan.partitions[index]);
        let vacancy = Vacancy { members: &partition.members, leaver: Some(from) };
        let crowding = |node: NodeIndex| cluster.crowding(vacancy, cluster[node].zone);
        let is_member = partition.members.contains(&to);
        self.bearers(&partition.members).contains(&from)
            && is_movable(cluster, partition)
            && match self {
                Self::Bytes => !is_member && cluster[to].is_open && crowding(to) <= crowding(from),
                Self::Load => is_member,
            }
    }

    fn pass(self, plan: &mut PlanBuilder, index: usize, [from, to]: [NodeIndex; 2]) {
        let members = &plan.partitions[index].members;
        match self {
            Self::Bytes => plan.relocate(index, swapped(members, from, to)),
            Self::Load => {
                plan.prefer(index, members.iter().position(|&it| it == to).expect("it is a member"))
            }
        }
    }
}

/// Plans at most one exchange. `weights` has that of each of the plan's partitions.
pub(super) fn even_out(plan: &mut PlanBuilder, weights: &[Weight]) {
    _ = [Measure::Bytes, Measure::Load].into_iter().any(|measure| exchange(plan, weights, measure));
}

fn exchange(plan: &mut PlanBuilder, weights: &[Weight], measure: Measure) -> bool {
    let mut totals = vec![0; plan.cluster.nodes().len()];
    for (partition, &weight) in plan.partitions.iter().zip(weights) {
        measure
            .bearers(&partition.members)
            .iter()
            .for_each(|it| totals[it.index()] += measure.of(weight));
    }
    let steady = plan.cluster.all_indexes().filter(|&node| plan.cluster[node].is_steady());
    let nodes = steady.sorted_by_key(|node| totals[node.index()]).collect_vec();
    for &heavy in nodes.iter().rev().take(TRIED_NODES) {
        for light in outside(&nodes, &[heavy]).take(TRIED_NODES) {
            let (more, less) = (totals[heavy.index()], totals[light.index()]);
            let gap = more.saturating_sub(less);
            if gap > measure.of(TOLERATED).max(more / TOLERATED_SHARE)
                && let Some(passes) = best_exchange(plan, weights, measure, [heavy, light], gap)
            {
                passes.into_iter().for_each(|(index, way)| measure.pass(plan, index, way));
                return true;
            }
        }
    }
    false
}

/// A partition, by its index in the plan, and the nodes that it passes from and to.
type Pass = (usize, [NodeIndex; 2]);

/// The partition that the heavy node gives, and what it takes back, which together come closest to closing the gap.
/// They must take at least a quarter off it.
fn best_exchange(
    plan: &PlanBuilder,
    weights: &[Weight],
    measure: Measure,
    [heavy, light]: [NodeIndex; 2],
    gap: u64,
) -> Option<Vec<Pass>> {
    let passable = |way| {
        let indexes = (0..weights.len()).filter(move |&index| measure.may_pass(plan, index, way));
        indexes.map(move |index| (measure.of(weights[index]), (index, way)))
    };
    let count = |node: NodeIndex| match measure {
        Measure::Bytes => plan.cluster[node].replicas,
        Measure::Load => plan.cluster[node].leaders,
    };
    let nothing = (count(heavy) > count(light)).then(|| (0, Vec::new()));
    let direct = passable([light, heavy]).map(|(weight, pass)| (weight, vec![pass]));
    // A leadership passes only between members, so it may have to come back by way of a third node.
    let led =
        plan.partitions.iter().filter(|it| measure == Measure::Load && it.members[0] == light);
    let thirds = led.flat_map(|it| outside(&it.members, &[heavy, light]).collect_vec()).unique();
    let relayed = thirds.take(TRIED_NODES).filter_map(|third| {
        let [first, second] = [[light, third], [third, heavy]].map(|way| passable(way).min());
        let ((one, first), (other, second)) = first.zip(second)?;
        (one + other < gap / TOLERATED_SHARE).then(|| (other, vec![first, second]))
    });
    let returns = nothing.into_iter().chain(direct).chain(relayed);
    let returns = returns.sorted_by_key(|(weight, _)| *weight).collect_vec();
    let exchanges = passable([heavy, light]).flat_map(|(weight, given)| {
        let at = returns.partition_point(|&(back, _)| back + gap / 2 < weight);
        let nearest = returns[at.saturating_sub(1)..].iter().take(2);
        nearest.map(move |(back, taken)| {
            (gap.abs_diff(2 * weight.saturating_sub(*back)), given, taken)
        })
    });
    let worthwhile = exchanges.filter(|&(left, ..)| left <= gap - gap / 4);
    let (_, given, taken) = worthwhile.min_by_key(|&(left, _, taken)| (left, taken.len()))?;
    Some([&[given], &taken[..]].concat())
}
