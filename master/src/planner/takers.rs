//! The nodes that can be given a replica now, kept so that finding the lightest one that a partition
//! may use takes a few steps, however many nodes and zones there are.

use std::collections::{BTreeMap, BTreeSet};

use super::cluster::{Seat, Zone};

/// Lightest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Taker {
    pub(super) replicas: u32,
    pub(super) seat: Seat,
}

#[derive(Default)]
pub(super) struct Takers {
    zones: BTreeMap<Zone, BTreeSet<Taker>>,
    /// The lightest of each zone.
    heads: BTreeSet<(Taker, Zone)>,
}

impl Takers {
    pub(super) fn insert(&mut self, zone: Zone, taker: Taker) {
        self.edit(zone, |takers| takers.insert(taker));
    }

    pub(super) fn remove(&mut self, zone: Zone, taker: Taker) {
        self.edit(zone, |takers| takers.remove(&taker));
    }

    fn edit(&mut self, zone: Zone, change: impl FnOnce(&mut BTreeSet<Taker>) -> bool) {
        let takers = self.zones.entry(zone).or_default();
        if let Some(&head) = takers.first() {
            self.heads.remove(&(head, zone));
        }
        change(takers);
        self.heads.extend(takers.first().map(|&head| (head, zone)));
    }

    /// How many replicas the lightest of all has.
    pub(super) fn least_replicas(&self) -> Option<u32> {
        self.heads.first().map(|(head, _)| head.replicas)
    }

    /// The lightest that is not among `members`, is in a zone that suits, and has fewer replicas than `limit`.
    pub(super) fn lightest(
        &self,
        members: &[Seat],
        suits: impl Fn(Zone) -> bool,
        limit: u32,
    ) -> Option<Seat> {
        let mut best = Taker { replicas: limit, seat: Seat::FIRST };
        for &(head, zone) in &self.heads {
            if head >= best {
                break;
            }
            if suits(zone) {
                let outsider = self.zones[&zone].iter().find(|it| !members.contains(&it.seat));
                best = outsider.map_or(best, |&outsider| best.min(outsider));
            }
        }
        (best.replicas < limit).then_some(best.seat)
    }
}
