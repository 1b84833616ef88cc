//! The pieces that several of CubeFS's replies share.

use std::time::{Duration, SystemTime};

use raftstore::NodeId;
use serde_json::{Value, json};

use crate::kv::Description;
use crate::metadata::{NodeNumber, NodeRecord, Placed, Stage, Summary, View, Volume};
use crate::node::Node;
use crate::planner::Health;
use crate::timestamp::Timestamp;

/// CubeFS's status of a volume that is not marked as deleted. Ours are gone at once.
pub(super) const NORMAL: u8 = 0;
/// CubeFS's states of a partition.
const READ_WRITE: i8 = 2;
const READ_ONLY: i8 = 1;
pub(super) const UNAVAILABLE: i8 = -1;
/// CubeFS groups a zone's nodes into sets. Here a zone has one.
pub(super) const NODE_SET: u64 = 1;

/// CubeFS's `YYYY-MM-DD hh:mm:ss`, in UTC.
pub(super) fn date_and_time(time: Timestamp) -> String {
    time.rfc3339().trim_end_matches('Z').replace('T', " ")
}

pub(super) fn unix_seconds_ago(age: Duration) -> u64 {
    (SystemTime::now() - age).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// A node's id as an operator knows it, or CubeFS's 0 for none.
pub(super) fn number(node: Option<NodeId>) -> u64 {
    node.map_or(0, |node| NodeNumber::of(node).get())
}

pub(super) fn ratio(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

/// Says which nodes are active: by their committed health, or with no leader by what this node hears.
pub(super) struct Activity(Option<Vec<NodeId>>);

impl Activity {
    pub(super) fn seen_by(node: &Node) -> Self {
        Self(node.metadata.leader().is_none().then(|| node.heard_nodes()))
    }

    pub(super) fn is_active(&self, node: &NodeRecord) -> bool {
        node.takes_part()
            && self.0.as_ref().map_or(node.health == Health::Up, |heard| heard.contains(&node.id))
    }

    pub(super) fn is_writable(&self, node: &NodeRecord) -> bool {
        self.is_active(node) && node.stage == Stage::Member && !node.is_full
    }

    pub(super) fn rows<'a>(&self, nodes: impl IntoIterator<Item = &'a NodeRecord>) -> Vec<Value> {
        let row = |node: &NodeRecord| {
            json!({
                "ID": node.number(),
                "Addr": node.address,
                "Status": self.is_active(node),
                "IsWritable": self.is_writable(node),
                "DomainAddr": "",
            })
        };
        nodes.into_iter().map(row).collect()
    }
}

/// The disks of some nodes, added up. Nodes that share a disk count it once each.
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

    /// In whole GiB, as CubeFS gives a cluster's.
    pub(super) fn statistics(self) -> Value {
        let Self { total_bytes, used_bytes } = self;
        json!({
            "TotalGB": total_bytes >> 30,
            "UsedGB": used_bytes >> 30,
            "AvailGB": (total_bytes - used_bytes) >> 30,
            "UsedRatio": format!("{:.3}", ratio(used_bytes, total_bytes)),
        })
    }
}

pub(super) fn volume_statistics(volume: &Volume, summary: Option<&Summary>) -> Value {
    let (total, used) =
        (volume.terms.capacity_bytes(), summary.and_then(|summary| summary.used_bytes(volume)));
    json!({
        "Name": volume.settings.name,
        "TotalSize": total,
        "UsedSize": used,
        "UsedRatio": used.map(|used| format!("{:.3}", ratio(used, total))),
        "InodeCount": 0,
    })
}

/// A partition as it was found: by its leader's account, or with no leader as it is placed.
pub(super) struct Found {
    pub(super) leader: Option<NodeId>,
    /// In order of number.
    pub(super) members: Vec<NodeId>,
    pub(super) status: i8,
}

impl Found {
    pub(super) fn new(placed: Placed, description: Option<Description>) -> Self {
        let leader = description.as_ref().map(|found| found.leader);
        let mut members =
            description.map_or_else(|| placed.settled_nodes().to_vec(), |found| found.members);
        members.sort_unstable_by_key(|&member| NodeNumber::of(member));
        let status = leader
            .map_or(UNAVAILABLE, |_| if placed.volume.is_full() { READ_ONLY } else { READ_WRITE });
        Self { leader, members, status }
    }

    pub(super) fn hosts<'a>(&self, view: &'a View) -> Vec<&'a str> {
        self.members.iter().map(|&member| view.address(Some(member))).collect()
    }
}
