//! The planner's picture of the nodes: what each holds, and which of them suits a partition best.
//!
//! A move counts as done from the moment that it is planned, so the next choice allows for it.

use std::collections::BTreeMap;
use std::ops::Index;

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};

use super::takers::{Taker, Takers};
use super::{Health, Pace, Site, Standing};

/// A node's position among the sites. Of two equally good nodes, the earlier is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Seat(u32);

impl Seat {
    pub(super) const FIRST: Self = Self(0);

    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// Named by the position of its first site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Zone(usize);

pub(super) struct Node {
    pub(super) id: NodeId,
    pub(super) zone: Zone,
    pub(super) health: Health,
    pub(super) is_leaving: bool,
    pub(super) replicas: u32,
    pub(super) leaders: u32,
    /// It may be given replicas, if not now then once its moves have ended.
    is_open: bool,
    /// How many more it may be given in this plan.
    room: usize,
}

impl Node {
    fn new(id: NodeId, zone: Zone, health: Health, is_leaving: bool) -> Self {
        Self { id, zone, health, is_leaving, replicas: 0, leaders: 0, is_open: false, room: 0 }
    }

    /// Up, and here to stay.
    pub(super) fn is_steady(&self) -> bool {
        self.health == Health::Up && !self.is_leaving
    }

    /// Its replicas belong elsewhere.
    pub(super) fn is_going(&self) -> bool {
        self.health == Health::Lost || self.is_leaving
    }
}

/// A [`Standing`], in seats.
pub(super) struct Partition {
    pub(super) id: PartitionId,
    pub(super) volume: u64,
    pub(super) wanted: usize,
    pub(super) members: Box<[Seat]>,
    pub(super) from: Option<Box<[Seat]>>,
    pub(super) is_pinned: bool,
    pub(super) is_planned: bool,
}

impl Partition {
    pub(super) fn is_at_rest(&self) -> bool {
        self.from.is_none() && !self.is_planned
    }
}

/// A place to fill in a partition: that of `leaver`, who is among `members`, or else a new one.
#[derive(Clone, Copy)]
pub(super) struct Vacancy<'a> {
    pub(super) members: &'a [Seat],
    pub(super) leaver: Option<Seat>,
}

#[derive(Default)]
pub(super) struct Cluster {
    nodes: Vec<Node>,
    seats: BTreeMap<NodeId, Seat>,
    /// How many open nodes each zone has, for those that have any.
    open_nodes: BTreeMap<Zone, usize>,
    takers: Takers,
}

impl Index<Seat> for Cluster {
    type Output = Node;

    fn index(&self, seat: Seat) -> &Node {
        &self.nodes[seat.index()]
    }
}

impl Cluster {
    pub(super) fn survey<'a>(
        sites: &[Site],
        standings: impl Iterator<Item = Standing<'a>>,
        pace: Pace,
    ) -> (Self, Vec<Partition>) {
        let (mut cluster, mut zones) = (Self::default(), BTreeMap::new());
        for (position, site) in sites.iter().enumerate() {
            let zone = *zones.entry(site.zone).or_insert(Zone(position));
            cluster.admit(Node::new(site.id, zone, site.health, site.is_leaving));
        }
        let partitions = standings.map(|standing| cluster.count(standing)).collect_vec();

        let (mut arriving, mut departing) = (cluster.tally(), cluster.tally());
        for Partition { members, from, .. } in &partitions {
            if let Some(from) = from {
                outside(members, from).for_each(|seat| arriving[seat.index()] += 1);
                outside(from, members).for_each(|seat| departing[seat.index()] += 1);
            }
        }
        for (seat, site) in (0..).map(Seat).zip(sites) {
            let node = &mut cluster.nodes[seat.index()];
            let space = pace.replicas_per_node.saturating_sub(node.replicas);
            node.is_open = node.is_steady() && !site.is_full && space > 0;
            if node.is_open {
                let turns = pace.moves_per_node.saturating_sub(arriving[seat.index()] as usize);
                let room = turns.min(space.saturating_sub(departing[seat.index()]) as usize);
                *cluster.open_nodes.entry(node.zone).or_default() += 1;
                cluster.update(seat, |node| node.room = room);
            }
        }
        (cluster, partitions)
    }

    fn admit(&mut self, node: Node) -> Seat {
        let seat = Seat(self.nodes.len() as u32);
        self.seats.insert(node.id, seat);
        self.nodes.push(node);
        seat
    }

    fn count(&mut self, standing: Standing) -> Partition {
        let members = self.seats(standing.nodes);
        for seat in &members {
            self.nodes[seat.index()].replicas += 1;
        }
        if let Some(leader) = members.first() {
            self.nodes[leader.index()].leaders += 1;
        }
        Partition {
            id: standing.id,
            volume: standing.volume,
            wanted: usize::from(standing.wanted).max(1),
            members,
            from: standing.from.map(|from| self.seats(from)),
            is_pinned: standing.is_pinned,
            is_planned: false,
        }
    }

    /// An id that is no site is given a seat as a lost node, in a zone of its own.
    pub(super) fn seats(&mut self, ids: &[NodeId]) -> Box<[Seat]> {
        let seat = |&id| match self.seats.get(&id) {
            Some(&seat) => seat,
            None => self.admit(Node::new(id, Zone(self.nodes.len()), Health::Lost, false)),
        };
        ids.iter().map(seat).collect()
    }

    pub(super) fn ids(&self, seats: &[Seat]) -> Vec<NodeId> {
        seats.iter().map(|&seat| self[seat].id).collect()
    }

    /// In order of seat.
    pub(super) fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// A zero for each seat.
    pub(super) fn tally(&self) -> Vec<u32> {
        vec![0; self.nodes.len()]
    }

    pub(super) fn takers(&self) -> &Takers {
        &self.takers
    }

    pub(super) fn live(&self, members: &[Seat]) -> usize {
        members.iter().filter(|&&seat| self[seat].health == Health::Up).count()
    }

    pub(super) fn has_quorum(&self, members: &[Seat]) -> bool {
        self.live(members) > members.len() / 2
    }

    /// How many of the replicas that will stay are in `zone`.
    pub(super) fn crowding(&self, vacancy: Vacancy, zone: Zone) -> usize {
        let stays_there = |&&seat: &&Seat| {
            self[seat].zone == zone && Some(seat) != vacancy.leaver && !self[seat].is_going()
        };
        vacancy.members.iter().filter(stays_there).count()
    }

    /// The crowding of the best zone that has an open node to spare.
    pub(super) fn least_crowding(&self, vacancy: Vacancy) -> Option<usize> {
        let has_spare = |&(&zone, &open): &(&Zone, &usize)| {
            let is_open_there = |&&seat: &&Seat| self[seat].is_open && self[seat].zone == zone;
            open > vacancy.members.iter().filter(is_open_there).count()
        };
        // Of more zones than there are members, one holds none, and no zone is better than that.
        let zones = self.open_nodes.iter().take(vacancy.members.len() + 1);
        zones.filter(has_spare).map(|(&zone, _)| self.crowding(vacancy, zone)).min()
    }

    /// The lightest node of the best zones. If those are busy there is none: waiting for them costs
    /// less than moving twice.
    pub(super) fn successor(&self, vacancy: Vacancy) -> Option<Seat> {
        let least = self.least_crowding(vacancy)?;
        let is_best = |zone| self.crowding(vacancy, zone) == least;
        self.takers.lightest(vacancy.members, is_best, u32::MAX)
    }

    /// Counts a partition on `new` instead of on `old`.
    pub(super) fn shift(&mut self, old: &[Seat], new: &[Seat]) {
        for seat in outside(old, new) {
            self.update(seat, |node| node.replicas -= 1);
        }
        for seat in outside(new, old) {
            self.update(seat, |node| {
                node.replicas += 1;
                node.room = node.room.saturating_sub(1);
            });
        }
        if let Some(leader) = old.first() {
            self.nodes[leader.index()].leaders -= 1;
        }
        self.nodes[new[0].index()].leaders += 1;
    }

    fn update(&mut self, seat: Seat, change: impl FnOnce(&mut Node)) {
        let node = &mut self.nodes[seat.index()];
        self.takers.remove(node.zone, Taker { replicas: node.replicas, seat });
        change(node);
        if node.room > 0 {
            self.takers.insert(node.zone, Taker { replicas: node.replicas, seat });
        }
    }
}

/// Those of `seats` that are not among `others`.
pub(super) fn outside(seats: &[Seat], others: &[Seat]) -> impl Iterator<Item = Seat> {
    seats.iter().copied().filter(|seat| !others.contains(seat))
}

/// `members`, with `taker` last instead of `leaver`.
pub(super) fn swapped(members: &[Seat], leaver: Seat, taker: Seat) -> Vec<Seat> {
    outside(members, &[leaver]).chain([taker]).collect()
}
