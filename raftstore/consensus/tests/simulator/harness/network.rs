//! The wires between nodes.
//!
//! Each channel of a link keeps its order, and urgent traffic has a channel of its own. A blocked
//! wire holds packets back, as a transport that retransmits does. [`Noise`] breaks those promises.

use std::collections::BTreeSet;
use std::time::Duration;

use consensus::{Heartbeat, Instant, LinkId, Message, NodeId, Stamp};

use super::Path;
use super::world::{Action, Config, World, slot};

#[derive(Clone, Debug)]
pub(super) enum Packet {
    Heartbeat(Heartbeat, Stamp),
    Message(Message, Stamp),
    /// The sender no longer has this link.
    Close,
}

/// What happens to messages though their link stays up, each in percent.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Noise {
    pub(crate) loss: u8,
    pub(crate) duplication: u8,
    /// Sets a message back by up to `longest_delay`, behind later ones.
    pub(crate) delay: u8,
    pub(crate) longest_delay: Duration,
}

/// One direction between two nodes.
#[derive(Debug)]
pub(super) struct Wire {
    pub(super) is_blocked: bool,
    pub(super) held: Vec<(LinkId, Packet)>,
    /// When the last packet arrives: on the urgent channel, and then on each shard's.
    last_arrival: Vec<Instant>,
}

/// Picks messages by their sender, their receiver and themselves.
pub(super) type Filter = Box<dyn Fn(NodeId, NodeId, &Message) -> bool>;

pub(crate) struct Network {
    pub(crate) noise: Noise,
    /// Whether noise has hit any message so far.
    pub(crate) was_noisy: bool,
    /// The most that each shard's log traffic takes, on top of the latency.
    pub(crate) congestion: Duration,
    /// The most that a snapshot takes to arrive, and at least half of that.
    pub(crate) snapshot_time: Duration,
    /// The percentage of snapshots whose stream breaks.
    pub(crate) snapshot_failures: u8,
    /// The nodes that would answer a handshake.
    pub(super) listening: BTreeSet<NodeId>,
    pub(super) filter: Option<Filter>,
    /// What the filter has taken off the wires, with its sender and receiver.
    pub(super) intercepted: Vec<(NodeId, NodeId, Message)>,
    wires: Vec<Vec<Wire>>,
}

impl Network {
    pub(super) fn new(config: &Config) -> Self {
        let wire = |_| Wire {
            is_blocked: false,
            held: Vec::new(),
            last_arrival: vec![Instant::START; 1 + config.shards],
        };
        let wires_from = |_| config.node_ids().map(wire).collect();
        Self {
            noise: Noise::default(),
            was_noisy: false,
            congestion: Duration::ZERO,
            snapshot_time: config.latency * 10,
            snapshot_failures: 0,
            listening: BTreeSet::new(),
            filter: None,
            intercepted: Vec::new(),
            wires: config.node_ids().map(wires_from).collect(),
        }
    }

    pub(super) fn wire(&mut self, from: NodeId, to: NodeId) -> &mut Wire {
        &mut self.wires[slot(from)][slot(to)]
    }

    pub(super) fn is_open_both_ways(&mut self, one: NodeId, other: NodeId) -> bool {
        !self.wire(one, other).is_blocked && !self.wire(other, one).is_blocked
    }
}

impl World {
    /// Starts a link. Each end learns of it at its own time, and before any packet on it.
    pub(super) fn connect(&mut self, one: NodeId, other: NodeId) {
        let mut is_refused = false;
        for (node, witness) in [(one, other), (other, one)] {
            let heard = self.disk(witness).heard.get(&node).copied();
            let disk = self.disk(node);
            if heard.is_some_and(|heard| !disk.lineage.has_reached(heard, disk.synced)) {
                (disk.is_barred, is_refused) = (true, true);
                self.coverage.note(Path::Rollback);
                self.schedule(self.now, node, None, Action::Stop);
            }
        }
        if is_refused {
            return;
        }
        let link = LinkId(self.serial());
        for (from, to) in [(one, other), (other, one)] {
            let at = self.now + self.up_to(self.config.latency * 2);
            self.network.wire(from, to).last_arrival.fill(at);
            self.schedule(at, to, None, Action::LinkUp(from, link));
        }
    }

    pub(super) fn send(&mut self, from: NodeId, to: NodeId, link: LinkId, packet: Packet) {
        let mut at = self.now + self.up_to(self.config.latency);
        let mut channel = 0;
        if let Packet::Message(message, _) = &packet {
            let filter = self.network.filter.as_ref();
            if filter.is_some_and(|picks| picks(from, to, message)) {
                self.network.intercepted.push((from, to, message.clone()));
                return;
            }
            if !message.body.is_urgent() {
                channel = 1 + self.config.shard_of(message.header.group);
                at = at + self.up_to(self.network.congestion);
            }
            let noise = self.network.noise;
            let is_delayed = self.chance(noise.delay);
            if is_delayed || self.chance(noise.duplication) {
                self.network.was_noisy = true;
                let late = at + self.up_to(noise.longest_delay);
                self.schedule(late, to, None, Action::Arrive(from, link, packet.clone()));
            }
            if is_delayed || self.chance(noise.loss) {
                self.network.was_noisy = true;
                return;
            }
        }
        let last_arrival = &mut self.network.wire(from, to).last_arrival[channel];
        at = at.max(*last_arrival);
        *last_arrival = at;
        self.schedule(at, to, None, Action::Arrive(from, link, packet));
    }
}
