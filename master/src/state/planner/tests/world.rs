//! A model cluster for the planner's tests. It carries plans out, and checks each against the rules.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};

use crate::state::planner::{
    Health, Move, NodeInfo, Pace, PartitionState, Vote, initial_placement, plan,
};

const ZONES: &str = "abcdefghij";
const MAX_ROUNDS: usize = 2000;

pub(super) const PACE: Pace =
    Pace { moves_per_node: 2, moves: 8, leader_changes: 8, ..Pace::UNLIMITED };

/// One partition's placement, as the metadata would record it.
#[derive(Clone, Debug)]
pub(super) struct Record {
    pub(super) volume: u64,
    pub(super) wanted: u8,
    pub(super) nodes: Vec<NodeId>,
    pub(super) from: Option<Vec<NodeId>>,
    pub(super) is_pinned: bool,
}

/// The nodes and partitions of the model cluster. Nodes are numbered from 1, and partitions from 0.
#[derive(Clone, Debug, Default)]
pub(super) struct World {
    pub(super) node_infos: Vec<NodeInfo<'static>>,
    pub(super) records: Vec<Record>,
    /// How many moves of data have been started.
    pub(super) moved: usize,
}

pub(super) fn ids(numbers: &[u64]) -> Vec<NodeId> {
    numbers.iter().copied().map(NodeId).collect()
}

/// The difference between the greatest and the least of the figures.
pub(super) fn range(figures: impl IntoIterator<Item = usize>) -> usize {
    figures.into_iter().minmax().into_option().map_or(0, |(least, most)| most - least)
}

impl World {
    /// Creates one node for each letter of `zones`, in the zone of that name.
    pub(super) fn new(zones: &str) -> Self {
        let mut world = Self::default();
        world.join(zones);
        world
    }

    pub(super) fn join(&mut self, zones: &str) {
        for zone in zones.chars() {
            self.node_infos.push(NodeInfo {
                id: NodeId(self.node_infos.len() as u64 + 1),
                zone: ZONES.matches(zone).next().unwrap(),
                health: Health::Up,
                is_leaving: false,
                is_full: false,
                vote: Vote::Auto,
            });
        }
    }

    pub(super) fn node(&mut self, number: usize) -> &mut NodeInfo<'static> {
        &mut self.node_infos[number - 1]
    }

    pub(super) fn info(&self, id: NodeId) -> &NodeInfo<'static> {
        &self.node_infos[id.0 as usize - 1]
    }

    /// Adds a partition on exactly these nodes.
    pub(super) fn place(&mut self, nodes: &[u64]) -> &mut Record {
        let (wanted, nodes) = (nodes.len() as u8, ids(nodes));
        self.records.push(Record { volume: 0, wanted, nodes, from: None, is_pinned: false });
        self.records.last_mut().unwrap()
    }

    /// Adds a volume, and returns its pattern.
    pub(super) fn create(&mut self, partitions: u32, wanted: u8) -> Option<Vec<Vec<NodeId>>> {
        let pattern = initial_placement(&self.node_infos, self.states(), partitions, wanted)?;
        let volume = self.records.last().map_or(1, |last| last.volume + 1);
        let created = pattern.iter().cycle().take(partitions as usize).cloned();
        let record = |nodes| Record { volume, wanted, nodes, from: None, is_pinned: false };
        self.records.extend(created.map(record));
        Some(pattern)
    }

    pub(super) fn states(&self) -> impl Iterator<Item = PartitionState<'_>> {
        self.records.iter().zip(0..).map(|(record, id)| PartitionState {
            id: PartitionId(id),
            volume: record.volume,
            wanted: record.wanted,
            nodes: &record.nodes,
            from: record.from.as_deref(),
            is_pinned: record.is_pinned,
        })
    }

    pub(super) fn plan(&self, pace: Pace) -> Vec<Move> {
        plan(&self.node_infos, self.states(), pace)
    }

    /// Plans once, and starts the moves. Returns how many there were.
    pub(super) fn step(&mut self, pace: Pace) -> usize {
        let moves = self.plan(pace);
        assert!(moves.iter().map(|it| it.partition).all_unique());
        let (mut leader_changes, mut candidates) = (0, Vec::new());
        let moved_before = self.moved;
        for Move { partition, nodes } in &moves {
            let record = &self.records[partition.0 as usize];
            self.check(record, nodes);
            let record = &mut self.records[partition.0 as usize];
            let old = std::mem::replace(&mut record.nodes, nodes.clone());
            if record.from.is_none() && old.iter().sorted().eq(nodes.iter().sorted()) {
                leader_changes += 1;
            } else {
                self.moved += usize::from(record.from.is_none());
                let from = record.from.get_or_insert_with(|| old.clone());
                candidates
                    .extend(nodes.iter().filter(|id| !from.contains(id) && !old.contains(id)));
            }
        }
        assert!(leader_changes <= pace.leader_changes);
        assert!(self.moved == moved_before || self.moving().count() <= pace.moves);
        let arriving = self
            .moving()
            .flat_map(|(from, nodes)| nodes.iter().copied().filter(|id| !from.contains(id)));
        let (arriving, replicas) = (arriving.counts(), self.replicas());
        for candidate in candidates {
            assert!(arriving[&candidate] <= pace.moves_per_node, "node {candidate} is swamped");
            assert!(replicas[candidate.0 as usize - 1] <= pace.replicas_per_node as usize);
        }
        moves.len()
    }

    /// Asserts that moving a partition to `nodes` is safe, and is not needless.
    fn check(&self, record: &Record, nodes: &[NodeId]) {
        let present = record.from.as_ref().unwrap_or(&record.nodes);
        let is_steady = |id| self.info(id).health == Health::Up && !self.info(id).is_leaving;
        let broken = |rule| format!("{rule}: {record:?} to {nodes:?}");
        assert!(nodes.iter().all_unique() && nodes != record.nodes, "{}", broken("no move"));
        assert!(self.has_quorum(present) && self.has_quorum(nodes), "{}", broken("no quorum"));
        for &id in nodes.iter().filter(|id| !present.contains(id)) {
            let has_space = !self.info(id).is_full || record.nodes.contains(&id);
            assert!(is_steady(id) && has_space, "{}", broken("an unfit node"));
        }
        if record.from.is_some() {
            let is_stranded =
                record.nodes.iter().any(|&id| !present.contains(&id) && !is_steady(id));
            assert!(
                is_stranded || !self.has_quorum(&record.nodes),
                "{}",
                broken("a sound move was disturbed")
            );
        } else if present.len() <= usize::from(record.wanted) {
            assert!(nodes.len() >= present.len(), "{}", broken("a replica was dropped"));
            for info in present.iter().filter(|id| !nodes.contains(id)).map(|&id| self.info(id)) {
                let must_go = info.health == Health::Lost || info.is_leaving;
                let may_go = !record.is_pinned && present.iter().all(|&id| is_steady(id));
                assert!(must_go || may_go, "{}", broken("needless"));
            }
        }
    }

    fn moving(&self) -> impl Iterator<Item = (&[NodeId], &[NodeId])> {
        self.records.iter().filter_map(|it| Some((it.from.as_deref()?, it.nodes.as_slice())))
    }

    pub(super) fn has_quorum(&self, nodes: &[NodeId]) -> bool {
        nodes.iter().filter(|&&id| self.info(id).health == Health::Up).count() > nodes.len() / 2
    }

    /// Ends each move that can end, if `is_done` returns `true` for it. Returns how many could have
    /// ended.
    pub(super) fn finish(&mut self, mut is_done: impl FnMut() -> bool) -> usize {
        let can_end = |record: &Record| {
            record.from.as_ref().is_some_and(|from| {
                let is_there = |&id| from.contains(&id) || self.info(id).health == Health::Up;
                self.has_quorum(from)
                    && self.has_quorum(&record.nodes)
                    && record.nodes.iter().all(is_there)
            })
        };
        let ending = self.records.iter().positions(can_end).collect_vec();
        for &index in ending.iter().filter(|_| is_done()) {
            self.records[index].from = None;
        }
        ending.len()
    }

    /// Plans and finishes moves until the plan is empty. Returns how many plans that took.
    pub(super) fn settle(&mut self, pace: Pace) -> usize {
        let rounds = (1..MAX_ROUNDS).find(|_| self.step(pace) + self.finish(|| true) == 0);
        let stuck = self.moving().find(|(from, _)| self.has_quorum(from));
        assert_eq!(stuck, None, "a move that has a quorum cannot end");
        rounds.expect("the planner never settled")
    }

    /// How many replicas each node has.
    pub(super) fn replicas(&self) -> Vec<usize> {
        self.count_by_node(self.records.iter().flat_map(|record| &record.nodes))
    }

    pub(super) fn leaders(&self) -> Vec<usize> {
        self.count_by_node(self.records.iter().map(|record| &record.nodes[0]))
    }

    pub(super) fn count_by_node<'a>(&self, nodes: impl Iterator<Item = &'a NodeId>) -> Vec<usize> {
        let mut counts = vec![0; self.node_infos.len()];
        nodes.for_each(|id| counts[id.0 as usize - 1] += 1);
        counts
    }

    pub(super) fn by_zone(&self, nodes: &[NodeId]) -> HashMap<&str, usize> {
        nodes.iter().counts_by(|&id| self.info(id).zone)
    }

    /// The greatest difference in replicas between two nodes of one zone.
    pub(super) fn range_within_zones(&self) -> usize {
        let mut zones = BTreeMap::<_, Vec<_>>::new();
        for (info, replicas) in self.node_infos.iter().zip(self.replicas()) {
            if info.health == Health::Up && !info.is_leaving {
                zones.entry(info.zone).or_default().push(replicas);
            }
        }
        zones.into_values().map(range).max().unwrap_or(0)
    }
}
