//! How far someone has followed the changes of a volume: a version for each run of points.
//!
//! A partition's versions only grow, and a taker counts on from its giver's. So the changes at one point are
//! in order of version through any splits and merges, and a frontier needs no partition's id.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use itertools::Itertools;
use raftstore_api::limits::{MAX_KEY_BYTES, MAX_WATCHED_PARTITIONS};
use serde::{Deserialize, Serialize};

use super::span::shared_length;
use super::{Region, Version};

/// Each entry gives the version from its point up to the next entry's. Before the first, the version is 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Frontier(BTreeMap<Vec<u8>, Version>);

/// A frontier in few bytes. Each point is given by how much it shares with the one before, and the rest.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PackedFrontier(Vec<(u16, Vec<u8>, Version)>);

impl Frontier {
    pub(crate) fn at(&self, point: &[u8]) -> Version {
        let mut before = self.0.range::<[u8], _>((Unbounded, Included(point)));
        before.next_back().map(|(_, &version)| version).unwrap_or_default()
    }

    /// Raises every point of a region to at least this version.
    pub(crate) fn raise(&mut self, region: &Region, version: Version) {
        let (start, end) = (region.range().start, region.range().end);
        for point in [start, end] {
            if !self.0.contains_key(point) {
                self.0.insert(point.to_vec(), self.at(point));
            }
        }
        let within = self.0.range_mut::<[u8], _>((Included(start), Excluded(end)));
        within.for_each(|(_, own)| *own = version.max(*own));

        let before = self.0.range::<[u8], _>((Unbounded, Excluded(start))).next_back();
        let mut last = before.map(|(_, &version)| version).unwrap_or_default();
        let is_repeat = |_: &Vec<u8>, own: &mut Version| std::mem::replace(&mut last, *own) == *own;
        self.0.extract_if(start.to_vec()..=end.to_vec(), is_repeat).for_each(drop);
    }

    /// Raises this frontier to another, within a region.
    pub(crate) fn join(&mut self, other: &Self, region: &Region) {
        other.pieces(region).for_each(|(piece, version)| self.raise(&piece, version));
    }

    /// Divides a region into the pieces that have one version each, in order.
    pub(crate) fn pieces<'a>(
        &'a self,
        region: &'a Region,
    ) -> impl Iterator<Item = (Region, Version)> + 'a {
        let (start, end) = (region.range().start, region.range().end);
        let later = self.0.range::<[u8], _>((Excluded(start), Unbounded));
        let steps = later.map(|(point, &version)| (&point[..], version));
        let steps = [(start, self.at(start))].into_iter().chain(steps);
        let steps = steps.take_while(move |(point, _)| *point < end).chain([(end, Version(0))]);
        steps
            .tuple_windows()
            .map(|((start, version), (end, _))| (Region::between(start, end), version))
    }

    /// The first piece of a region in which this frontier is behind `goal`, with its version here.
    pub(crate) fn first_behind(&self, goal: &Self, region: &Region) -> Option<(Region, Version)> {
        goal.pieces(region)
            .find_map(|(piece, wanted)| self.pieces(&piece).find(|(_, own)| *own < wanted))
    }

    pub(crate) fn pack(&self) -> PackedFrontier {
        let mut last = &[][..];
        let steps = self.0.iter().map(|(point, &version)| {
            let shared = shared_length(std::mem::replace(&mut last, point), point);
            (shared as u16, point[shared..].to_vec(), version)
        });
        PackedFrontier(steps.collect())
    }

    /// Returns `None` for what no frontier of a watch packs to.
    pub(crate) fn unpack(PackedFrontier(steps): PackedFrontier) -> Option<Self> {
        let (mut frontier, mut point) = (Self::default(), Vec::new());
        for (shared, rest, version) in steps {
            point = [point.get(..shared.into())?, &rest].concat();
            if point.len() > MAX_KEY_BYTES + 1 || frontier.0.len() > 4 * MAX_WATCHED_PARTITIONS {
                return None;
            }
            frontier.0.insert(point.clone(), version);
        }
        Some(frontier)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frontier_agrees_with_a_plain_list_and_keeps_no_needless_step() {
        let mut random = fastrand::Rng::with_seed(1);
        let (point, all) = (|at: usize| format!("p{at:02}"), Region::new("p00", Some("p20")));
        for _ in 0..50 {
            let (mut frontier, mut list) = (Frontier::default(), [Version(0); 20]);
            for _ in 0..20 {
                let (start, version) = (random.usize(..20), Version(random.u64(..9)));
                let (end, before) = (random.usize(start..=20), (frontier.clone(), list));
                frontier.raise(&Region::new(&point(start), Some(&point(end))), version);
                list[start..end].iter_mut().for_each(|own| *own = version.max(*own));

                assert!((0..20).all(|at| frontier.at(point(at).as_bytes()) == list[at]));
                assert!(frontier.pieces(&all).map(|it| it.1).eq(list.into_iter().dedup()));
                let behind = before.0.first_behind(&frontier, &all);
                let first = (0..20).find(|&at| before.1[at] < list[at]);
                assert_eq!(behind.map(|it| it.0.start().to_owned()), first.map(point));
                assert_eq!(Frontier::unpack(frontier.pack()).as_ref(), Some(&frontier));
            }
        }
    }
}
