//! One running process: its hosts, its heartbeats and its journal.

use std::collections::BTreeMap;
use std::time::Duration;

use consensus::host::{Setup, Update};
use consensus::{
    CallerId, Instant, LinkId, NodeHeartbeats, NodeId, PartitionId, Timestamp, WorkerId,
};

use super::calls::Waiter;
use super::replica::Replica;
use super::snapshots::Content;
use super::world::{Action, Incarnation, World};

pub(crate) type Host = consensus::host::Host<Content>;

const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// A node's process. A crash drops all of this, and leaves only the node's disk.
pub(crate) struct Node {
    pub(super) id: NodeId,
    pub(super) incarnation: Incarnation,
    pub(super) shards: Vec<Host>,
    pub(super) heartbeats: NodeHeartbeats,
    pub(super) links: BTreeMap<NodeId, LinkId>,
    pub(super) replicas: BTreeMap<PartitionId, Replica>,
    /// The group in each slot of each shard, from its opening until it has closed.
    pub(super) slots: BTreeMap<(usize, u32), PartitionId>,
    /// The groups whose apply queue has filled, until their host has been told.
    pub(super) paused: Vec<PartitionId>,
    pub(super) callers: BTreeMap<CallerId, Waiter>,
    /// The groups whose commit index this turn may move, even if they say nothing of it.
    pub(super) touched: Vec<PartitionId>,
    /// The actions that have come while the process is frozen, or `None` while it runs.
    pub(super) backlog: Option<Vec<Action>>,
    /// If set, the process crashes once it has handled this many more actions that are not routine.
    pub(crate) fuse: Option<u32>,
    /// The longest that a sync, and a batch of applies, take.
    pub(crate) sync_time: Duration,
    pub(crate) apply_time: Duration,
    /// No sync ends while this is set.
    pub(crate) is_journal_hung: bool,
    /// Each process counts its monotonic clock from an origin of its own.
    pub(super) clock_offset: Duration,
    /// The arrival time of the oldest input that may not have been flushed yet.
    pub(super) unflushed_since: Option<Instant>,
    /// How many records the sync under way covers.
    syncing: Option<usize>,
    pub(super) is_in_turn: bool,
}

impl Node {
    pub(super) fn start(world: &mut World, id: NodeId) -> Self {
        let (settings, shard_count) = (world.config.settings, world.config.shards_on(id));
        let token = world.random.u64(..);
        let disk = world.disk(id);
        disk.start_history.begin(token, disk.synced);
        let losses = disk.losses.clone();
        let new_shard = |number: usize| {
            let (worker, log_settings, seed) =
                (WorkerId(number as u8), world.config.log_settings, world.random.u64(..));
            let mut host = Host::new(Setup {
                node: id,
                worker,
                settings,
                log_settings,
                losses: losses.clone(),
                seed,
            });
            host.set_nodes(world.config.node_ids().collect());
            host
        };
        let node = Self {
            shards: (0..shard_count).map(new_shard).collect(),
            clock_offset: world.up_to(YEAR),
            unflushed_since: None,
            id,
            incarnation: world.new_incarnation(),
            heartbeats: NodeHeartbeats::new(settings),
            links: BTreeMap::new(),
            replicas: BTreeMap::new(),
            slots: BTreeMap::new(),
            paused: Vec::new(),
            callers: BTreeMap::new(),
            touched: Vec::new(),
            backlog: None,
            fuse: None,
            sync_time: world.config.sync_time,
            apply_time: world.config.turn_time,
            is_journal_hung: false,
            syncing: None,
            is_in_turn: false,
        };
        node.soon(world, settings.heartbeat / 2, Action::Tick);
        node
    }

    pub(super) fn handle(&mut self, world: &mut World, action: Action) {
        if !action.is_routine() && !matches!(action, Action::EndTurn) {
            trace!(world, "node {} {action:?}", self.id);
        }
        match action {
            Action::Tick => self.tick(world),
            Action::EndTurn => {
                self.is_in_turn = false;
                self.end_turn(world);
            }
            Action::Synced => self.end_sync(world),
            Action::Stop => unreachable!("the cluster ends the process"),
            Action::LinkUp(peer, link) => self.link_up(world, peer, link),
            Action::Arrive(peer, link, packet) => self.receive(world, peer, link, packet),
            Action::Apply(group, incarnation) if self.is_open(group, incarnation) => {
                self.apply(world, group)
            }
            Action::Fetch(group, incarnation, fetch) if self.is_open(group, incarnation) => {
                self.read_log(world, group, incarnation, fetch);
            }
            Action::Fetched(group, incarnation, fetch, entries)
                if self.is_open(group, incarnation) =>
            {
                self.report(world, group, Update::Fetched(fetch, entries));
            }
            Action::SnapshotArrives(in_flight) => self.receive_snapshot(world, *in_flight),
            Action::SnapshotSent(group, incarnation, to, delivered)
                if self.is_open(group, incarnation) =>
            {
                self.report(world, group, Update::SnapshotSent(to, delivered));
            }
            Action::Apply(..)
            | Action::Fetch(..)
            | Action::Fetched(..)
            | Action::SnapshotSent(..) => {}
        }
    }

    /// The group's host, ready for an input.
    pub(super) fn host(&mut self, world: &mut World, group: PartitionId) -> &mut Host {
        self.begin_turn(world);
        self.touched.push(group);
        &mut self.shards[world.config.shard_of(self.id, group)]
    }

    /// Gives the host news of an open replica.
    pub(super) fn report(
        &mut self,
        world: &mut World,
        group: PartitionId,
        update: Update<Content>,
    ) {
        let slot = self.replica(group).slot;
        self.host(world, group).report(slot, update);
    }

    /// Starts a turn, unless one is under way. The turn ends a random moment later, so that it can hold
    /// any mix of inputs.
    pub(super) fn begin_turn(&mut self, world: &mut World) {
        self.read_clocks(world);
        self.unflushed_since.get_or_insert(world.now);
        if !std::mem::replace(&mut self.is_in_turn, true) {
            self.soon(world, world.config.turn_time, Action::EndTurn);
        }
    }

    pub(super) fn read_clocks(&mut self, world: &mut World) {
        let wall_clock = any_wall_clock(world);
        for shard in &mut self.shards {
            shard.advance(world.now + self.clock_offset, wall_clock);
        }
    }

    /// Schedules `action` for this process, at a random moment within `most` from now.
    pub(super) fn soon(&self, world: &mut World, most: Duration, action: Action) {
        let at = world.now + world.up_to(most);
        world.schedule(at, self.id, Some(self.incarnation), action);
    }

    /// Starts a sync of the journal, if it has unsynced records and no sync is under way.
    pub(super) fn start_sync(&mut self, world: &mut World) {
        let unsynced = world.disk(self.id).unsynced();
        if self.syncing.is_none() && unsynced > 0 {
            let is_short = world.chance(world.config.short_syncs);
            self.syncing =
                Some(if is_short { world.disk(self.id).oldest_batch() } else { unsynced });
            self.soon(world, self.sync_time, Action::Synced);
        }
    }

    fn end_sync(&mut self, world: &mut World) {
        if self.is_journal_hung {
            return self.soon(world, world.config.settings.heartbeat, Action::Synced);
        }
        let count = self.syncing.take().expect("a sync was started");
        self.begin_turn(world);
        let led = self.replicas.iter().filter(|(_, replica)| replica.view.leader == Some(self.id));
        self.touched.extend(led.map(|(group, _)| *group));
        for (shard, id) in world.disk(self.id).sync(count) {
            self.shards[shard].synced(id);
        }
    }

    fn tick(&mut self, world: &mut World) {
        let next = world.now + world.config.settings.heartbeat / 2;
        world.schedule(next, self.id, Some(self.incarnation), Action::Tick);
        self.beat(world);
        self.read_clocks(world);
        self.watch_machines(world);
        self.admit_founders(world);
        self.shards.iter_mut().for_each(Host::tick);
        if self.shards.iter().any(Host::has_work) {
            self.begin_turn(world);
        }
    }

    pub(super) fn admit_founders(&mut self, world: &mut World) {
        let disk = world.disk(self.id);
        self.shards.iter_mut().for_each(|host| host.admit_founders(|node| disk.has_met(node)));
    }

    fn is_open(&self, group: PartitionId, incarnation: Incarnation) -> bool {
        self.replicas.get(&group).is_some_and(|replica| replica.incarnation == incarnation)
    }
}

/// A wall clock reading that is as wrong as it can be: anywhere within a century. This shows up any
/// dependence on wall clocks.
pub(super) fn any_wall_clock(world: &mut World) -> Timestamp {
    Timestamp(world.up_to(YEAR * 100).as_millis() as u64)
}
