//! Computes the values that several admin replies share, in the forms that CubeFS uses.

use std::time::{Duration, SystemTime};

use raftstore::NodeId;
use raftstore_api::cluster::DiskStatistics;
use raftstore_api::nodes::NodeRow;
use raftstore_api::volumes::VolumeStatistics;

use crate::base::timestamp::Timestamp;
use crate::node::Node;
use crate::state::kv::Description;
use crate::state::metadata::{NodeRecord, Placed, Stage, Summary, View, Volume, number_of};
use crate::state::planner::Health;

/// CubeFS's status for a volume that is not marked as deleted. Every volume here has it, since a
/// deleted volume is gone at once.
pub(super) const NORMAL: u8 = 0;
/// CubeFS's states of a partition.
const READ_WRITE: i8 = 2;
const READ_ONLY: i8 = 1;
pub(super) const UNAVAILABLE: i8 = -1;
/// The id of every node set. CubeFS groups a zone's nodes into sets, and here a zone has just one.
pub(super) const NODE_SET: u64 = 1;

/// Formats a time as CubeFS does: `YYYY-MM-DD hh:mm:ss`, in UTC.
pub(super) fn date_and_time(time: Timestamp) -> String {
    time.rfc3339().trim_end_matches('Z').replace('T', " ")
}

pub(super) fn unix_seconds_ago(age: Duration) -> u64 {
    (SystemTime::now() - age).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Converts a Raft id to the node number that an operator knows, or to CubeFS's 0 for no node.
pub(super) fn number(node: Option<NodeId>) -> u64 {
    node.map_or(0, |node| number_of(node).get())
}

pub(super) fn ratio(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

/// Decides which nodes are shown as active.
///
/// While the metadata group has a leader, this holds `None`, and each node's committed health decides.
/// With no leader nothing updates that health, so this holds the nodes that this node hears.
pub(super) struct Activity(Option<Vec<NodeId>>);

impl Activity {
    pub(super) fn seen_by(node: &Node) -> Self {
        Self(node.metadata.leader().is_none().then(|| node.peers.heard()))
    }

    pub(super) fn is_active(&self, node: &NodeRecord) -> bool {
        node.takes_part()
            && self.0.as_ref().map_or(node.health == Health::Up, |heard| heard.contains(&node.id))
    }

    /// Whether the node is an active member that is not leaving, and whose disk is not full.
    pub(super) fn is_writable(&self, node: &NodeRecord) -> bool {
        self.is_active(node) && node.stage == Stage::Member && !node.is_full
    }

    pub(super) fn rows<'a>(&self, nodes: impl IntoIterator<Item = &'a NodeRecord>) -> Vec<NodeRow> {
        let row = |node: &NodeRecord| NodeRow {
            id: node.number(),
            addr: node.address.clone(),
            is_active: self.is_active(node),
            is_writable: self.is_writable(node),
            domain_addr: String::new(),
        };
        nodes.into_iter().map(row).collect()
    }
}

/// The disk space of some nodes, added up. A disk that several nodes share is counted for each of them.
#[derive(Clone, Copy, Default)]
pub(super) struct Disks {
    pub(super) total_bytes: u64,
    pub(super) used_bytes: u64,
}

impl Disks {
    pub(super) fn of<'a>(
        nodes: impl IntoIterator<Item = &'a NodeRecord>,
        summary: &Summary,
    ) -> Self {
        let reports = nodes.into_iter().filter_map(|node| summary.fresh_gauges(node.number()));
        reports.fold(Self::default(), |sum, disk| Self {
            total_bytes: sum.total_bytes + disk.total_bytes,
            used_bytes: sum.used_bytes + disk.used_bytes(),
        })
    }

    /// Gives the totals in whole GiB, as CubeFS does for a cluster.
    pub(super) fn statistics(self) -> DiskStatistics {
        let Self { total_bytes, used_bytes } = self;
        DiskStatistics {
            total_gib: total_bytes >> 30,
            used_gib: used_bytes >> 30,
            free_gib: (total_bytes - used_bytes) >> 30,
            used_ratio: format!("{:.3}", ratio(used_bytes, total_bytes)),
        }
    }
}

pub(super) fn volume_statistics(volume: &Volume, summary: Option<&Summary>) -> VolumeStatistics {
    let total_size = volume.limits.capacity_bytes();
    let used_size = summary.and_then(|summary| summary.used_bytes(volume));
    let used_ratio = used_size.map(|used| format!("{:.3}", ratio(used, total_size)));
    VolumeStatistics {
        name: volume.settings.name.clone(),
        total_size,
        used_size,
        used_ratio,
        inode_count: 0,
    }
}

/// A partition's leader, members and CubeFS status. They come from the leader's own description, or
/// from the placement in the metadata if no leader answered.
pub(super) struct FoundPartition {
    pub(super) leader: Option<NodeId>,
    /// The members, sorted by node number.
    pub(super) members: Vec<NodeId>,
    pub(super) status: i8,
}

impl FoundPartition {
    pub(super) fn new(placed: Placed, description: Option<Description>) -> Self {
        let leader = description.as_ref().map(|found| found.leader);
        let mut members =
            description.map_or_else(|| placed.last_known_members().to_vec(), |found| found.members);
        members.sort_unstable_by_key(|&member| number_of(member));
        let status = leader
            .map_or(UNAVAILABLE, |_| if placed.volume.is_full() { READ_ONLY } else { READ_WRITE });
        Self { leader, members, status }
    }

    pub(super) fn hosts(&self, view: &View) -> Vec<String> {
        self.members.iter().map(|&member| view.address(Some(member)).to_owned()).collect()
    }
}
