//! Commits whether each node is up, down or lost, and whether its disk is full, when that changes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use raftstore::{NodeId, RaftServer};
use tracing::{info, warn};

use super::{Task, brief, commit};
use crate::node::{Metadata, Node, Settings};
use crate::service::admin::Failure;
use crate::state::metadata::{Change, Gauges, NodeRecord, REPORT_INTERVAL, View};
use crate::state::planner::Health;

/// A node with less free disk space than this gets no more replicas, until it has twice as much.
const MIN_FREE_BYTES: u64 = 256 << 20;

/// The task that judges each node's health, by how long it has been silent and by its reports.
pub(super) struct HealthTask {
    server: RaftServer,
    election_timeout: Duration,
    repair_after: Duration,
    /// For each node that this node has never heard, when the task first noticed that. Its silence
    /// is counted from then.
    missed_since: HashMap<NodeId, Instant>,
}

impl HealthTask {
    pub(super) fn new(node: &Node) -> Self {
        let Settings { election_timeout, repair_after, .. } = node.settings;
        Self {
            server: node.server.clone(),
            election_timeout,
            repair_after,
            missed_since: HashMap::new(),
        }
    }

    /// Returns a node's record with its health and its disk's state brought up to date. A node
    /// counts as up again only once it reports, because by then it has reopened its replicas.
    fn assess(&self, known: &NodeRecord, silence: Duration, report: Option<&Gauges>) -> NodeRecord {
        let health = match known.health {
            _ if silence >= self.repair_after.max(self.election_timeout) => Health::Lost,
            Health::Up if silence >= self.election_timeout => Health::Down,
            _ if silence < self.election_timeout && report.is_some() => Health::Up,
            unchanged => unchanged,
        };
        let needed = if known.is_full { 2 * MIN_FREE_BYTES } else { MIN_FREE_BYTES };
        let is_full =
            report.map_or(known.is_full, |disk| disk.is_disk_full || disk.free_bytes < needed);
        NodeRecord { health, is_full, ..known.clone() }
    }
}

impl Task for HealthTask {
    async fn run_once(&mut self, metadata: &Metadata, view: &View) -> Result<(), Failure> {
        let summary = metadata.summary(brief()).await?;
        let peers = self.server.status().peers.into_iter();
        let heard = peers.filter_map(|peer| Some((peer.node, peer.silent_for?)));
        let silences: HashMap<_, _> =
            heard.chain([(self.server.node_id(), Duration::ZERO)]).collect();
        self.missed_since.retain(|&id, _| view.member(id).is_some());

        let all_are_up = view.members().all(|member| member.health == Health::Up);
        let mut nodes = Vec::new();
        for known in view.members() {
            let silence = silences.get(&known.id).copied().unwrap_or_else(|| {
                self.missed_since.entry(known.id).or_insert_with(Instant::now).elapsed()
            });
            // Only a recent report counts. One from before a node fell silent says nothing about
            // the node that has come back.
            let report =
                summary.nodes.get(&known.number()).filter(|(_, age)| *age < REPORT_INTERVAL);
            let report =
                report.filter(|_| silences.contains_key(&known.id)).map(|(gauges, _)| gauges);
            let found = self.assess(known, silence, report);
            let found = NodeRecord { is_new: found.is_new && !all_are_up, ..found };
            nodes.extend(Some(found).filter(|found| found != known));
        }
        if !nodes.is_empty() {
            commit(
                metadata,
                &Change::SetNodes { nodes_revision: view.nodes_revision(), nodes: nodes.clone() },
            )
            .await?;
            let is_news = |found: &&NodeRecord| {
                view.member(found.id).is_some_and(|known| {
                    (known.health, known.is_full) != (found.health, found.is_full)
                })
            };
            nodes.iter().filter(is_news).for_each(announce);
        }
        Ok(())
    }
}

/// Logs a node's changed state.
fn announce(record: &NodeRecord) {
    let node = record.number().get();
    match record.health {
        Health::Up if record.is_full => {
            warn!(node, "a node's disk is full, so it gets no more replicas")
        }
        Health::Up => info!(node, "a node is up"),
        Health::Down => warn!(node, "a node is down"),
        Health::Lost => warn!(
            node,
            "a node has been silent for --repair-after, so its replicas are moved to others"
        ),
    }
}
