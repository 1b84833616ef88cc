//! An index of the nodes that can be given a replica in this plan. It finds the lightest node that a
//! partition may use in a few steps, however many nodes and zones there are. The *lightest* node is the
//! one with the fewest replicas.

use std::collections::{BTreeMap, BTreeSet};

use super::cluster::{NodeIndex, Zone};

/// A node that has room for a replica. Candidates sort lightest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Candidate {
    pub(super) replicas: u32,
    pub(super) index: NodeIndex,
}

/// The candidates, sorted within each zone.
#[derive(Default)]
pub(super) struct Candidates {
    zones: BTreeMap<Zone, BTreeSet<Candidate>>,
    /// The lightest candidate of each zone.
    heads: BTreeSet<(Candidate, Zone)>,
}

impl Candidates {
    pub(super) fn insert(&mut self, zone: Zone, candidate: Candidate) {
        self.edit(zone, |candidates| candidates.insert(candidate));
    }

    pub(super) fn remove(&mut self, zone: Zone, candidate: Candidate) {
        self.edit(zone, |candidates| candidates.remove(&candidate));
    }

    fn edit(&mut self, zone: Zone, change: impl FnOnce(&mut BTreeSet<Candidate>) -> bool) {
        let candidates = self.zones.entry(zone).or_default();
        if let Some(&head) = candidates.first() {
            self.heads.remove(&(head, zone));
        }
        change(candidates);
        self.heads.extend(candidates.first().map(|&head| (head, zone)));
    }

    /// How many replicas the lightest candidate has, or `None` if there is no candidate.
    pub(super) fn least_replicas(&self) -> Option<u32> {
        self.heads.first().map(|(head, _)| head.replicas)
    }

    /// Finds the lightest candidate that is not among `members`, is in a zone that `suits` accepts, and
    /// has fewer replicas than `limit`.
    pub(super) fn lightest(
        &self,
        members: &[NodeIndex],
        suits: impl Fn(Zone) -> bool,
        limit: u32,
    ) -> Option<NodeIndex> {
        let mut best = Candidate { replicas: limit, index: NodeIndex::FIRST };
        for &(head, zone) in &self.heads {
            if head >= best {
                break;
            }
            if suits(zone) {
                let outsider = self.zones[&zone].iter().find(|it| !members.contains(&it.index));
                best = outsider.map_or(best, |&outsider| best.min(outsider));
            }
        }
        (best.replicas < limit).then_some(best.index)
    }
}
