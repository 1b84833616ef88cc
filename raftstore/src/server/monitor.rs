//! Publishes the node's state as gauges, and logs a summary of its leader changes.
//!
//! The monitor reads totals that the workers keep, so its cost does not grow with the partitions.

use std::sync::Arc;
use std::time::Duration;

use consensus::host::Totals;
use consensus::{Instant, NodeId};
use metrics::{Gauge, counter, gauge};
use rustc_hash::FxHashMap;

use crate::api::Room;
use crate::apply::{POOL_BACKLOG_BYTES, Pool};
use crate::node::Node;
use crate::node::series::{
    self, CONFLICTS, REPLICA_FAILURES, ROLLBACKS, SNAPSHOT_FAILURES, STALLS,
};
use crate::transport::MAX_QUEUED_BYTES;

/// How often the gauges of the budgets and the links are updated.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two log lines about leader changes.
const SUMMARY_INTERVAL: Duration = Duration::from_secs(5);

/// The node's gauges, which the tick loop updates.
pub(crate) struct Monitor<'a> {
    node: &'a Node,
    pools: &'a [Arc<Pool>],
    partitions: Gauge,
    leading: Gauge,
    leaderless: Gauge,
    disk_full: Gauge,
    round_trips: FxHashMap<NodeId, Gauge>,
    next_survey: Instant,
    next_summary: Instant,
    /// How many leader changes the log lines so far have covered.
    summarised: u64,
}

impl<'a> Monitor<'a> {
    pub(crate) fn new(node: &'a Node, pools: &'a [Arc<Pool>]) -> Self {
        series::describe();
        for rare in [CONFLICTS, ROLLBACKS, STALLS, REPLICA_FAILURES, SNAPSHOT_FAILURES] {
            counter!(rare).increment(0);
        }
        Self {
            node,
            pools,
            partitions: gauge!("raftstore_partitions"),
            leading: gauge!("raftstore_partitions_leading"),
            leaderless: gauge!("raftstore_partitions_leaderless"),
            disk_full: gauge!("raftstore_disk_full"),
            round_trips: FxHashMap::default(),
            next_survey: Instant::START,
            next_summary: Instant::START,
            summarised: 0,
        }
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        let totals = self.node.peers.mailboxes.totals();
        self.partitions.set(totals.partitions as f64);
        self.leading.set(totals.leading as f64);
        self.leaderless.set(totals.leaderless as f64);
        self.disk_full.set(u8::from(self.node.room() != Room::Plenty));
        if now >= self.next_survey {
            self.next_survey = now + SURVEY_INTERVAL;
            self.survey(totals);
        }
        if now >= self.next_summary && totals.leader_changes != self.summarised {
            self.next_summary = now + SUMMARY_INTERVAL;
            let Totals { partitions, leading, leaderless, leader_changes, .. } = totals;
            let changes = leader_changes - std::mem::replace(&mut self.summarised, leader_changes);
            tracing::info!(changes, partitions, leading, leaderless, "leaders have changed");
        }
    }

    /// Updates the gauges of the budgets, and of each peer's round-trip time.
    fn survey(&mut self, totals: Totals) {
        let (config, peers) = (&self.node.config, &self.node.peers);
        let links = peers.links();
        let requests: usize = peers.mailboxes.iter().map(|mailbox| mailbox.budget.used()).sum();
        let backlog: usize = self.pools.iter().map(|pool| pool.backlog_bytes()).sum();
        let fullest_link = links.values().map(|link| link.queued_bytes()).max().unwrap_or(0);
        let apply_limit = (POOL_BACKLOG_BYTES * config.workers) as u64;
        for (budget, used, limit) in [
            ("requests", requests as u64, config.request_bytes),
            ("apply", backlog as u64, apply_limit),
            ("send", fullest_link as u64, MAX_QUEUED_BYTES as u64),
            ("log", totals.log_bytes, config.log_bytes),
        ] {
            gauge!("raftstore_budget_used_bytes", "budget" => budget).set(used as f64);
            gauge!("raftstore_budget_limit_bytes", "budget" => budget).set(limit as f64);
        }

        for &peer in links.keys() {
            let register =
                || gauge!("raftstore_peer_round_trip_seconds", "peer" => peer.to_string());
            self.round_trips.entry(peer).or_insert_with(register);
        }
        // A gauge cannot be withdrawn, so a peer with no link gets NaN. Otherwise its last value would
        // pass for a live one.
        for (peer, round_trip) in &self.round_trips {
            round_trip.set(links.get(peer).map_or(f64::NAN, |link| link.rtt().as_secs_f64()));
        }
    }
}
