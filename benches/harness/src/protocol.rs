//! What `bench` and its nodes say to each other.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Every partition has three replicas.
pub const REPLICAS: usize = 3;

/// The nodes that hold a partition, with its leader first. The partitions of one leader go through
/// every pair of other nodes in turn, so a larger cluster has as many replica sets as it can.
pub fn placement(partition: u64, nodes: usize) -> [usize; REPLICAS] {
    let (round, leader) = (partition as usize / nodes, partition as usize % nodes);
    let mut pairs = (1..nodes).flat_map(|one| (one + 1..nodes).map(move |other| (one, other)));
    let count = (nodes - 1) * (nodes - 2) / 2;
    let (one, other) = pairs.nth(round % count).expect("there are three nodes or more");
    [leader, (leader + one) % nodes, (leader + other) % nodes]
}

/// The first line that a node reads. It answers with its address.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    /// Which node this is, from 0.
    pub node: usize,
    /// How many nodes there are.
    pub nodes: usize,
    /// Where to listen: any loopback port at first, and the same one after a restart.
    pub listen: SocketAddr,
    /// The node's data folder.
    pub folder: PathBuf,
    /// How many partitions there are.
    pub partitions: u64,
    /// How large the counting state machine's snapshot is made.
    pub snapshot_bytes: usize,
    /// Whether single proposals are made in sessions. Only Raftstore has those.
    pub sessions: bool,
}

/// An order from `bench`. Each line after the [`Setup`] is one, and gets one line in answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Open every partition, with the nodes at these addresses. Answers `null`.
    Open(Vec<SocketAddr>),
    /// Answers a [`NodeStatus`].
    NodeStatus,
    /// Load the partitions that are led here. Answers a [`LoadReport`].
    Load(Load),
    /// Answers how many commands each partition has applied, with 0 for those that are not here.
    Counts,
    /// Write to each partition that is led here, unless an earlier `WriteNew` has. Answers the
    /// partitions that acknowledged.
    WriteNew,
    /// Wait until every replica has caught up. Answers `null`.
    CatchUp,
}

/// The state of one node's replicas.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct NodeStatus {
    /// How many replicas lead.
    pub leading: u64,
    /// How many replicas know no leader.
    pub leaderless: u64,
    /// How many times a replica has learned of a new leader since the node started.
    pub leader_changes: u64,
}

/// A load on the whole cluster. Each node takes the share of the partitions that it leads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Load {
    /// How long it runs before it is measured.
    pub warm_up: Duration,
    /// How long it is measured.
    pub seconds: u64,
    /// The size of each command.
    pub command_bytes: usize,
    /// The most proposals that are unanswered at once.
    pub outstanding: usize,
    /// The most proposals in one call. With 1, the call for a single proposal is used.
    pub batch: usize,
    /// Proposals a second to offer. Without it, each answer is followed by a new proposal.
    pub rate: Option<f64>,
    /// Partition `p` is chosen in proportion to `1 / (p + 1)^skew`, so 0 is uniform.
    pub skew: f64,
}

/// What one node saw of a load.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoadReport {
    /// Acknowledgements in each measured second.
    pub per_second: Vec<u64>,
    /// The latencies of those acknowledgements, as pairs of microseconds and how many took that long.
    pub latencies: Vec<(u64, u64)>,
    /// The CPU time of the whole process while it was measured.
    pub cpu: Duration,
    /// Acknowledgements for each partition, from the start of the warm-up to the last answer.
    pub acknowledged: Vec<u64>,
    /// Proposals to each partition whose outcome is unknown.
    pub unknown: Vec<u64>,
    /// Proposals that were refused, and not applied.
    pub refused: u64,
}
