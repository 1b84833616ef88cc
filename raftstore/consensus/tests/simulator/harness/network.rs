//! The wires between nodes.
//!
//! Each channel of a link keeps its order, and there is none between channels. A blocked wire holds
//! packets back, as a transport that retransmits does. [`Noise`] breaks those promises for the
//! messages of single groups, whose safety must not depend on them.

use std::collections::BTreeSet;
use std::time::Duration;

use consensus::{Heartbeat, Instant, LinkId, NodeId, Stamp};

use super::Path;
use super::calls::Call;
use super::snapshots::SnapshotInFlight;
use super::world::{Action, Config, World, slot};

/// Anything that crosses a link.
#[derive(Clone, Debug)]
pub(super) enum Packet {
    Heartbeat(Heartbeat, Stamp),
    Raft(consensus::Packet, Stamp),
    Call(Call),
    InlineSnapshot(Box<SnapshotInFlight>),
    /// The sender no longer has this link.
    Close,
}

/// Where a packet travels. The number is the sending shard.
#[derive(Clone, Copy, Debug)]
pub(super) enum Channel {
    Urgent,
    Log(usize),
    BulkLog(usize),
    Requests(usize),
    BulkRequests(usize),
}

impl Channel {
    fn number(self) -> usize {
        match self {
            Self::Urgent => 0,
            Self::Log(shard) => 1 + 4 * shard,
            Self::BulkLog(shard) => 2 + 4 * shard,
            Self::Requests(shard) => 3 + 4 * shard,
            Self::BulkRequests(shard) => 4 + 4 * shard,
        }
    }
}

/// The faults that hit messages though their link stays up. Each is a percentage of messages.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Noise {
    pub(crate) loss: u8,
    pub(crate) duplication: u8,
    /// A delayed message arrives up to `longest_delay` late, behind later ones.
    pub(crate) delay: u8,
    pub(crate) longest_delay: Duration,
}

/// One direction between two nodes.
#[derive(Debug)]
pub(super) struct Wire {
    pub(super) is_blocked: bool,
    pub(super) held: Vec<(LinkId, Packet)>,
    /// When the last packet arrives on each channel.
    last_arrival: Vec<Instant>,
}

/// Picks the packets to intercept, given the sender, the receiver and the packet.
pub(super) type Filter = Box<dyn Fn(NodeId, NodeId, &consensus::Packet) -> bool>;

/// All wires, and the faults that are set on them.
pub(crate) struct Network {
    pub(crate) noise: Noise,
    /// Whether noise has hit any message so far.
    pub(crate) was_noisy: bool,
    /// The longest extra delay on every channel but the urgent one.
    pub(crate) congestion: Duration,
    /// The longest further delay on the bulk channels.
    pub(crate) bulk_time: Duration,
    /// The longest that a snapshot file takes to arrive. It takes at least half of this.
    pub(crate) snapshot_time: Duration,
    /// The percentage of snapshots whose stream breaks.
    pub(crate) snapshot_failures: u8,
    /// The nodes that would answer a handshake.
    pub(super) listening: BTreeSet<NodeId>,
    pub(super) filter: Option<Filter>,
    /// What the filter has taken off the wires, with its sender and receiver.
    pub(super) intercepted: Vec<(NodeId, NodeId, consensus::Packet)>,
    wires: Vec<Vec<Wire>>,
}

impl Network {
    pub(super) fn new(config: &Config) -> Self {
        let wire = |_| Wire {
            is_blocked: false,
            held: Vec::new(),
            last_arrival: vec![Instant::START; 1 + 4 * config.shards],
        };
        let wires_from = |_| config.node_ids().map(wire).collect();
        Self {
            noise: Noise::default(),
            was_noisy: false,
            congestion: Duration::ZERO,
            bulk_time: Duration::ZERO,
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
    /// Starts a link, unless either node finds that the other runs on an older copy of its disk. Each
    /// end learns of the link at its own time, and before any packet on it.
    pub(super) fn connect(&mut self, one: NodeId, other: NodeId) {
        let mut is_refused = false;
        for (node, witness) in [(one, other), (other, one)] {
            let heard = self.disk(witness).heard.get(&node).copied();
            let disk = self.disk(node);
            if heard.is_some_and(|heard| !disk.start_history.has_reached(heard, disk.synced)) {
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
            self.disk(to).met.insert(from);
            let at = self.now + self.up_to(self.config.latency * 2);
            self.network.wire(from, to).last_arrival.fill(at);
            self.schedule(at, to, None, Action::LinkUp(from, link));
        }
    }

    /// Schedules a packet's arrival, unless the filter or the noise takes it.
    pub(super) fn send(
        &mut self,
        from: NodeId,
        to: NodeId,
        link: LinkId,
        channel: Channel,
        packet: Packet,
    ) {
        let mut at = self.now + self.up_to(self.config.latency);
        if !matches!(channel, Channel::Urgent) {
            at = at + self.up_to(self.network.congestion);
        }
        if matches!(channel, Channel::BulkLog(_) | Channel::BulkRequests(_)) {
            at = at + self.up_to(self.network.bulk_time);
        }
        if let Packet::Raft(raft, _) = &packet
            && self.network.filter.as_ref().is_some_and(|picks| picks(from, to, raft))
        {
            return self.network.intercepted.push((from, to, raft.clone()));
        }
        if let Packet::Raft(consensus::Packet::Group(_), _) = &packet {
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
        let last_arrival = &mut self.network.wire(from, to).last_arrival[channel.number()];
        at = at.max(*last_arrival);
        *last_arrival = at;
        self.schedule(at, to, None, Action::Arrive(from, link, packet));
    }
}
