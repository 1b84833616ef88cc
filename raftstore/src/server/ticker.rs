//! The node's one tick loop. Each tick sends the heartbeats that are due, checks each apply pool, and
//! sends each worker a tick. The loop never visits partitions, so its cost does not grow with them.

use std::sync::Arc;
use std::time::Duration;

use consensus::{Instant, Settings};
use crossbeam_channel::{Receiver, select};

use super::monitor::Monitor;
use crate::apply::Pool;
use crate::node::Node;

/// How many times a busy node ticks in each heartbeat. An idle node ticks only once.
const TICKS_PER_HEARTBEAT: u32 = 4;

/// The state of the tick loop.
pub(crate) struct Ticker<'a> {
    node: &'a Node,
    pools: &'a [Arc<Pool>],
    settings: Settings,
    /// The time of the last tick.
    ticked: Instant,
    /// For each worker, when it was last found to have taken its tick, or when the links were last
    /// ended because it had not.
    last_taken: Vec<Instant>,
    monitor: Monitor<'a>,
}

impl<'a> Ticker<'a> {
    pub(crate) fn new(node: &'a Node, pools: &'a [Arc<Pool>]) -> Self {
        Self {
            node,
            pools,
            settings: node.config.consensus(),
            ticked: node.peers.now(),
            last_taken: vec![node.peers.now(); node.config.workers],
            monitor: Monitor::new(node, pools),
        }
    }

    /// Ticks until `signal` has a value or is disconnected, or until `limit` has passed. Returns the
    /// value, if one came.
    pub(crate) fn run_until<T>(
        &mut self,
        signal: &Receiver<T>,
        limit: Option<Duration>,
    ) -> Option<T> {
        let deadline = limit.map(|limit| self.node.peers.now() + limit);
        while deadline.is_none_or(|deadline| self.node.peers.now() < deadline) {
            let mailboxes = &self.node.peers.mailboxes;
            let ticks = if mailboxes.are_idle() { 1 } else { TICKS_PER_HEARTBEAT };
            select! {
                recv(signal) -> value => return value.ok(),
                recv(mailboxes.ticker_wakes) -> _ => {}
                default((self.ticked + self.settings.heartbeat / ticks) - self.node.peers.now()) => self.tick(),
            }
        }
        None
    }

    fn tick(&mut self) {
        let peers = &self.node.peers;
        let now = peers.now();
        self.ticked = now;
        peers.tick(self.node.room());
        let workers = peers.mailboxes.iter().zip(self.pools);
        for ((mailbox, pool), last_taken) in workers.zip(&mut self.last_taken) {
            pool.watch(now, self.settings.stall_timeout());
            if mailbox.tick() {
                *mailbox.last_alive.lock() = Some(now);
                *last_taken = now;
            } else if now - *last_taken > self.settings.stall_timeout() {
                // A stuck worker cannot withdraw its bonds, so the node's heartbeats would vouch for
                // its groups for ever. Ending the links ends all bonds. The groups of the other workers
                // bond again on the new links before anyone campaigns.
                tracing::error!(
                    "a worker is stuck: ending all links, so that its partitions find other leaders"
                );
                peers.end_all_links("a worker is stuck");
                *last_taken = now;
            }
        }
        self.monitor.tick(now);
    }
}
