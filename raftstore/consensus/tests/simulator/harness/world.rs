//! What all simulated nodes share: the clock, the queue of scheduled actions, the random numbers, the
//! network, the disks and the checkers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use consensus::host::LogSettings;
use consensus::{Entry, Fetch, Instant, LinkId, NodeId, PartitionId, Settings};

use super::Coverage;
use super::disk::Disk;
use super::history::History;
use super::network::{Network, Packet};
use super::oracle::Oracle;
use super::snapshots::SnapshotInFlight;

pub(crate) const fn milliseconds(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The shape of a cluster. Nodes are numbered from 1, and groups from 0.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) seed: u64,
    pub(crate) nodes: u64,
    /// How many workers each node has. If `uneven` is set, nodes have different numbers, up to this
    /// one.
    pub(crate) shards: usize,
    pub(crate) uneven: bool,
    pub(crate) groups: u64,
    /// How many nodes found each group. Those of group `g` are consecutive, starting from its first
    /// leader, node `g + 1`, and wrapping around.
    pub(crate) founders: u64,
    pub(crate) settings: Settings,
    pub(crate) log_settings: LogSettings,
    /// Snapshots are small enough to travel among the log's messages.
    pub(crate) inline_snapshots: bool,
    /// All nodes have met before they first start, so no founder has to wait.
    pub(crate) have_met: bool,
    /// The state machines keep their own stores. Otherwise they rely on snapshots and the log.
    pub(crate) on_disk: bool,
    /// Founders come with a snapshot, in place of the log's first entry.
    pub(crate) has_first_state: bool,
    /// Some writes take a lease of this length, which a tick must end.
    pub(crate) lease: Option<Duration>,
    /// Apply is paused while this many entries wait for a state machine.
    pub(crate) apply_queue: usize,
    /// The percentage of syncs that cover only the oldest batch.
    pub(crate) short_syncs: u8,
    /// The longest that a message, a sync and a turn take when nothing is wrong.
    pub(crate) latency: Duration,
    pub(crate) sync_time: Duration,
    pub(crate) turn_time: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            seed: 0,
            nodes: 3,
            shards: 1,
            uneven: false,
            groups: 1,
            founders: 3,
            // A script can intercept the messages of single groups freely, but a lane needs all of its
            // own. So lanes are off unless a test turns them on.
            settings: Settings { block_bytes: 0, ..Settings::default() },
            log_settings: LogSettings {
                snapshot_after_bytes: 1 << 40,
                total_bytes: 1 << 40,
                retained_bytes: 0,
                catch_up_bytes: 0,
                inline_bytes: 0,
            },
            inline_snapshots: false,
            have_met: true,
            on_disk: false,
            has_first_state: false,
            lease: None,
            apply_queue: 1000,
            short_syncs: 0,
            latency: milliseconds(2),
            sync_time: milliseconds(3),
            turn_time: Duration::from_micros(200),
        }
    }
}

impl Config {
    pub(crate) fn node_ids(&self) -> impl Iterator<Item = NodeId> + use<> {
        (1..=self.nodes).map(NodeId)
    }

    pub(crate) fn group_ids(&self) -> impl Iterator<Item = PartitionId> + use<> {
        (0..self.groups).map(PartitionId)
    }

    /// The group's founders, with its first leader first.
    pub(crate) fn founders_of(&self, group: PartitionId) -> Vec<NodeId> {
        (0..self.founders).map(|step| NodeId((group.0 + step) % self.nodes + 1)).collect()
    }

    pub(super) fn shards_on(&self, node: NodeId) -> usize {
        if self.uneven { 1 + node.0 as usize % self.shards } else { self.shards }
    }

    pub(super) fn shard_of(&self, node: NodeId, group: PartitionId) -> usize {
        group.0 as usize % self.shards_on(node)
    }
}

/// A node's index in the tables that have a row for each node.
pub(super) fn slot(node: NodeId) -> usize {
    node.0 as usize - 1
}

/// Names one run of a process, or one opening of a replica. An action that was scheduled for one
/// incarnation is not given to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Incarnation(u64);

/// Something that happens to one node.
#[derive(Debug)]
pub(super) enum Action {
    Tick,
    EndTurn,
    Synced,
    /// The process ends, because a peer has shown that its disk is an older copy.
    Stop,
    LinkUp(NodeId, LinkId),
    Arrive(NodeId, LinkId, Packet),
    Apply(PartitionId, Incarnation),
    Fetch(PartitionId, Incarnation, Fetch),
    Fetched(PartitionId, Incarnation, Fetch, Vec<Entry>),
    SnapshotArrives(Box<SnapshotInFlight>),
    SnapshotSent(PartitionId, Incarnation, NodeId, bool),
}

impl Action {
    /// Whether the action happens in an idle cluster too.
    pub(super) fn is_routine(&self) -> bool {
        matches!(self, Self::Tick | Self::Arrive(_, _, Packet::Heartbeat(..)))
    }
}

/// An action in the queue, with the node that it will happen to.
#[derive(Debug)]
pub(super) struct ScheduledAction {
    pub(super) node: NodeId,
    /// The process that the action is for, or `None` for whichever one runs by then.
    pub(super) incarnation: Option<Incarnation>,
    pub(super) action: Action,
}

/// Everything in a simulation that outlives a process.
pub(crate) struct World {
    pub(crate) config: Config,
    pub(crate) random: fastrand::Rng,
    pub(crate) network: Network,
    pub(crate) coverage: Coverage,
    pub(crate) is_tracing: bool,
    pub(super) now: Instant,
    pub(super) disks: Vec<Disk>,
    pub(super) oracles: Vec<Oracle>,
    pub(super) history: History,
    /// The *impostors*: replicas that an operator has given the wrong founders, each with that wrong
    /// list.
    pub(super) impostors: BTreeMap<(NodeId, PartitionId), Vec<NodeId>>,
    /// Committed entries have been lost on purpose, so the oracles and the history no longer hold.
    pub(super) has_lost_writes: bool,
    /// For each scheduled action: its time, a serial number that breaks ties, and its index in
    /// `scheduled_actions`.
    event_queue: BinaryHeap<Reverse<(Instant, u64, usize)>>,
    scheduled_actions: Vec<Option<ScheduledAction>>,
    vacant: Vec<usize>,
    last_serial: u64,
}

impl World {
    pub(super) fn new(config: Config) -> Self {
        Self {
            random: fastrand::Rng::with_seed(config.seed),
            network: Network::new(&config),
            coverage: Coverage::new(),
            is_tracing: std::env::var_os("SIMULATOR_TRACE").is_some(),
            now: Instant::START,
            disks: config.node_ids().map(|_| Disk::new(&config)).collect(),
            oracles: config.group_ids().map(|group| Oracle::new(group, &config)).collect(),
            history: History::default(),
            impostors: BTreeMap::new(),
            has_lost_writes: false,
            event_queue: BinaryHeap::new(),
            scheduled_actions: Vec::new(),
            vacant: Vec::new(),
            last_serial: 0,
            config,
        }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.now - Instant::START
    }

    /// A random span from zero to `most`.
    pub(crate) fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(self.random.u64(..=most.as_nanos() as u64))
    }

    pub(crate) fn chance(&mut self, percent: u8) -> bool {
        percent > 0 && self.random.u8(..100) < percent
    }

    /// A number that is above all those given before.
    pub(super) fn serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub(super) fn new_incarnation(&mut self) -> Incarnation {
        Incarnation(self.serial())
    }

    pub(super) fn oracle(&mut self, group: PartitionId) -> &mut Oracle {
        &mut self.oracles[group.0 as usize]
    }

    /// Whether the group's oracle and its clients' history apply to the replica on `node`.
    pub(super) fn judges(&self, node: NodeId, group: PartitionId) -> bool {
        !self.has_lost_writes && !self.impostors.contains_key(&(node, group))
    }

    pub(super) fn disk(&mut self, node: NodeId) -> &mut Disk {
        &mut self.disks[slot(node)]
    }

    pub(super) fn schedule(
        &mut self,
        at: Instant,
        node: NodeId,
        incarnation: Option<Incarnation>,
        action: Action,
    ) {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.scheduled_actions.push(None);
            self.scheduled_actions.len() - 1
        });
        self.scheduled_actions[place] = Some(ScheduledAction { node, incarnation, action });
        let serial = self.serial();
        self.event_queue.push(Reverse((at, serial, place)));
    }

    /// Moves the clock to the next action and returns it, or to `end` if that comes first.
    pub(super) fn next_until(&mut self, end: Instant) -> Option<ScheduledAction> {
        let due = self.event_queue.peek().filter(|Reverse((at, ..))| *at <= end);
        let Some(&Reverse((at, _, place))) = due else {
            self.now = end;
            return None;
        };
        self.event_queue.pop();
        self.now = at;
        self.vacant.push(place);
        self.scheduled_actions[place].take()
    }

    /// Whether only ticks and heartbeats are scheduled.
    pub(super) fn is_idle(&self) -> bool {
        let mut scheduled_actions = self.scheduled_actions.iter().flatten();
        scheduled_actions.all(|scheduled| scheduled.action.is_routine())
    }
}
