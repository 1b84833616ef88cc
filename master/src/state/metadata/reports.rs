//! What the nodes report of their load and disks, kept in memory by the metadata group's leader.
//!
//! A report travels as a query, so it never touches the log. A node sends only the partition sizes that
//! have changed, and numbers its reports. A leader that has missed a report, as a new leader has, asks
//! the node to start again with all its sizes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use raftstore::{NodeId, PartitionId};
use raftstore_api::NodeNumber;
use serde::{Deserialize, Serialize};

use super::{Placed, Revision, View, Volume, VolumeId, number_of};
use crate::base::format::versioned;
use crate::state::planner::Health;
use crate::state::usage::{Usage, Weight};

pub(crate) const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// A report is fresh for this long. A node whose last report is older has missed several.
const FRESH: Duration = Duration::from_secs(4);

/// The figures that a node reports about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Gauges {
    /// The size of the file system that holds the store.
    pub(crate) total_bytes: u64,
    pub(crate) free_bytes: u64,
    pub(crate) is_disk_full: bool,
    /// How many replicas of volumes' partitions run on the node.
    pub(crate) running: u32,
    /// How many of those replicas are leaders.
    pub(crate) leading: u32,
    /// The replicas that have failed, did not open, or are being rebuilt. A long list is cut short.
    pub(crate) stopped: Vec<PartitionId>,
}

impl Gauges {
    pub(crate) fn used_bytes(&self) -> u64 {
        self.total_bytes.saturating_sub(self.free_bytes)
    }
}

/// One node's periodic report to the metadata group's leader.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) node: NodeId,
    /// Report 0 has every size, and each later one has the changes since the one before.
    pub(crate) number: u64,
    pub(crate) gauges: Gauges,
    pub(crate) sizes: Vec<(PartitionId, Usage)>,
    /// The operations a second of every replica that has any.
    pub(crate) loads: Vec<(PartitionId, u64)>,
}

/// A query to the metadata group.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Question {
    Report(Report),
    /// Asks for a [`Summary`] of all the reports.
    Summary,
    /// Asks for the size of each replica of one partition.
    Sizes(PartitionId),
    /// Asks for the weights of the partitions of one volume, or of all.
    Weights(Option<VolumeId>),
}

versioned!(Question, "metadata query", 1);

/// The reply to a [`Question`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// The report was accepted.
    Noted,
    /// The leader lacks the report before this one, so the node must start again from report 0.
    StartAgain,
    Summary(Summary),
    Sizes(BTreeMap<NodeNumber, u64>),
    /// A partition that is empty and idle is left out.
    Weights(Vec<(PartitionId, Weight)>),
}

versioned!(Answer, "answer to a metadata query", 1);

/// The latest reports of all nodes, with the partitions' sizes added up by volume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    /// Each member's last report, and its age.
    pub(crate) nodes: BTreeMap<NodeNumber, (Gauges, Duration)>,
    /// Each volume's bytes of keys and values, counted once however many replicas hold them. A volume
    /// is left out if it has a partition none of whose nodes has reported.
    pub(super) volumes: BTreeMap<VolumeId, u64>,
    /// Every node that is up has reported lately, or has had enough time to do so.
    pub(crate) is_complete: bool,
}

impl Summary {
    pub(crate) fn used_bytes(&self, volume: &Volume) -> Option<u64> {
        self.volumes.get(&volume.id).copied()
    }

    pub(crate) fn stopped_replicas(&self, view: &View) -> HashSet<(PartitionId, NodeId)> {
        let reports =
            view.members().filter_map(|node| Some((node.id, self.gauges(node.number())?)));
        reports
            .flat_map(|(node, gauges)| gauges.stopped.iter().map(move |&id| (id, node)))
            .collect()
    }

    pub(crate) fn gauges(&self, node: NodeNumber) -> Option<&Gauges> {
        self.nodes.get(&node).map(|(gauges, _)| gauges)
    }

    pub(crate) fn fresh_gauges(&self, node: NodeNumber) -> Option<&Gauges> {
        self.nodes.get(&node).filter(|(_, age)| *age < FRESH).map(|(gauges, _)| gauges)
    }
}

/// A node's latest report, with the sizes accumulated from all its reports since report 0.
struct LastReport {
    number: u64,
    heard: Instant,
    gauges: Gauges,
    sizes: HashMap<PartitionId, Usage>,
    loads: Vec<(PartitionId, u64)>,
}

/// The reports that this replica has received.
#[derive(Default)]
pub(super) struct NodeReports {
    latest: BTreeMap<NodeId, LastReport>,
    /// The start and the end of the latest period in which reports arrived with no gap as long as
    /// [`FRESH`]. Once that period is longer than `FRESH`, a silent node has had time to report.
    listened: Option<(Instant, Instant)>,
    /// A cache of the volumes' sizes, which is valid for one revision of the view. A report that
    /// changes a size adjusts the total.
    totals: Option<(Revision, BTreeMap<VolumeId, u64>)>,
}

impl NodeReports {
    pub(super) fn answer(&mut self, question: Question, view: &View, now: Instant) -> Answer {
        match question {
            Question::Report(report) => self.post(report, view, now),
            Question::Summary => Answer::Summary(self.summary(view, now)),
            Question::Sizes(id) => {
                let sizes = self.latest.iter().filter_map(|(&node, last)| {
                    Some((view.member(node)?.number(), last.sizes.get(&id)?.bytes))
                });
                Answer::Sizes(sizes.collect())
            }
            Question::Weights(volume) => Answer::Weights(self.weights(volume, view, now)),
        }
    }

    fn weights(
        &self,
        volume: Option<VolumeId>,
        view: &View,
        now: Instant,
    ) -> Vec<(PartitionId, Weight)> {
        let mut loads = HashMap::<PartitionId, u64>::new();
        for last in self.latest.values() {
            let fresh = last.loads.iter().copied().filter(|_| now - last.heard < FRESH);
            for (id, load) in fresh.chain(last.sizes.keys().map(|&id| (id, 0))) {
                loads.entry(id).and_modify(|most| *most = load.max(*most)).or_insert(load);
            }
        }
        let weigh = |(id, load)| {
            let placed =
                view.partition(id).filter(|it| volume.is_none_or(|id| id == it.volume.id))?;
            Some((id, Weight { bytes: self.size(placed)?, load }))
        };
        loads.into_iter().filter_map(weigh).collect()
    }

    /// Takes in a report, unless the one before it was missed.
    fn post(&mut self, report: Report, view: &View, now: Instant) -> Answer {
        let Report { node, number, gauges, sizes: changes, loads } = report;
        let sizes = match self.latest.get_mut(&node) {
            _ if number == 0 => HashMap::new(),
            Some(last) if last.number == number - 1 => std::mem::take(&mut last.sizes),
            _ => return Answer::StartAgain,
        };
        self.latest.insert(node, LastReport { number, heard: now, gauges, sizes, loads });
        self.totals.take_if(|(revision, _)| number == 0 || *revision != view.revision());
        for (id, usage) in changes {
            let placed = view.partition(id).filter(|_| self.totals.is_some());
            let before = placed.and_then(|placed| self.counted_size(placed));
            self.latest.entry(node).and_modify(|last| _ = last.sizes.insert(id, usage));
            if let Some((placed, before)) = placed.zip(before)
                && let Some(after) = self.counted_size(placed)
                && let Some(total) =
                    self.totals.as_mut().and_then(|(_, all)| all.get_mut(&placed.volume.id))
            {
                *total = *total - before + after;
            }
        }
        let since = self.listened.filter(|&(_, until)| now - until < FRESH);
        self.listened = Some((since.map_or(now, |(since, _)| since), now));
        Answer::Noted
    }

    fn summary(&mut self, view: &View, now: Instant) -> Summary {
        if self.totals.as_ref().is_none_or(|(revision, _)| *revision != view.revision()) {
            self.forget(view);
            let total = |volume| {
                view.partitions_of(volume)
                    .map(|placed| self.counted_size(placed))
                    .sum::<Option<u64>>()
            };
            let totals =
                view.volumes.values().filter_map(|volume| Some((volume.id, total(volume)?)));
            self.totals = Some((view.revision(), totals.collect()));
        }
        let nodes = self
            .latest
            .iter()
            .map(|(&node, last)| (number_of(node), (last.gauges.clone(), now - last.heard)));
        let volumes = self.totals.clone().unwrap_or_default().1;
        let summary = Summary { nodes: nodes.collect(), volumes, is_complete: false };
        let mut up = view.members().filter(|node| node.health == Health::Up);
        let is_complete = up.all(|node| summary.fresh_gauges(node.number()).is_some())
            || self
                .listened
                .is_some_and(|(since, until)| until - since > FRESH && now - until < FRESH);
        Summary { is_complete, ..summary }
    }

    /// Drops what was reported of deleted partitions, and by incarnations that have ended.
    fn forget(&mut self, view: &View) {
        let deleted = view.deleted_partitions();
        self.latest.retain(|&node, last| {
            last.sizes.retain(|&id, _| !deleted.contains(id));
            !view.has_ended(node)
        });
    }

    /// What a partition adds to its volume's size. During a hand-over two partitions hold the same keys, and
    /// only the one that exists both before and after counts.
    fn counted_size(&self, placed: Placed) -> Option<u64> {
        let is_spare = placed.volume.hand_overs().iter().any(|it| it.spare() == placed.id());
        if is_spare { Some(0) } else { self.size(placed) }
    }

    /// A partition's size, according to the replica that has applied the most of its log. Returns
    /// `None` if none of its nodes has reported. An empty replica reports no size, so no size means 0.
    fn size(&self, placed: Placed) -> Option<u64> {
        let last = |node| self.latest.get(node);
        placed.last_known_members().iter().find_map(last)?;
        let readings =
            placed.involved().iter().filter_map(|node| last(node)?.sizes.get(&placed.id()));
        Some(readings.max_by_key(|usage| usage.index).map_or(0, |usage| usage.bytes))
    }
}
