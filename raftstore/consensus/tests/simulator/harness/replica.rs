//! The host's side of a replica: opening and closing it, its apply queue, and its snapshots.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use consensus::{
    Entry, Fetch, Header, Index, Instant, Membership, NodeId, Opening, Origin, PartitionId,
    Payload, SnapshotMeta, View,
};

use super::disk::{Record, Snapshot};
use super::machine::{Image, Machine};
use super::node::Node;
use super::world::{Action, Life, World};
use super::{Operation, Path};

/// One step for a state machine.
#[derive(Debug)]
pub(super) enum Work {
    Entry(Index, Entry),
    /// The first half of a restore, which a crash can part from the second.
    Wipe,
    Restore(Rc<Snapshot>),
    Read {
        floor: u64,
    },
    /// Tell the shard that the log is applied up to here.
    Report(Index),
}

/// A snapshot on its way, on a stream that keeps no order with any message.
#[derive(Debug)]
pub(super) struct Parcel {
    from: NodeId,
    header: Header,
    snapshot: Rc<Snapshot>,
}

#[derive(Debug)]
pub(super) struct Replica {
    pub(super) life: Life,
    pub(super) machine: Machine,
    pub(super) view: View,
    /// The clients that wait for an entry to be applied.
    pub(super) proposals: BTreeMap<Index, Operation>,
    /// The state machine does not return.
    pub(super) is_blocked: bool,
    queue: VecDeque<Work>,
    /// When the state machine last finished something, or was given work while it had none.
    moved: Instant,
    is_paused: bool,
    is_stalled: bool,
}

impl Node {
    pub(super) fn replica(&mut self, group: PartitionId) -> &mut Replica {
        self.replicas.get_mut(&group).expect("the replica is open")
    }

    /// Opens the stored replica, or else a founder or a blank one. Does nothing if one is open, or
    /// if the writes from before it closed are not yet durable.
    pub(super) fn open(&mut self, world: &mut World, group: PartitionId) {
        if self.replicas.contains_key(&group) || world.disk(self.id).has_unsynced(group) {
            return;
        }
        let mut image = world.disk(self.id).store(group).clone();
        let wrong_founders = world.impostors.get(&(self.id, group)).cloned();
        let founders = wrong_founders.unwrap_or_else(|| world.config.founders_of(group));
        let stored = world.disk(self.id).durable(group).clone();
        if stored.state.as_ref().is_some_and(|state| state.contradicted_by().is_some()) {
            return;
        }
        if let Some(snapshot) = &stored.snapshot
            && snapshot.image.state.applied > image.state.applied
        {
            world.coverage.note(Path::RestoreAtOpen);
            image = snapshot.image.clone();
        }
        let (compacted, last, applied) =
            (stored.compacted.index, stored.last(), image.state.applied);
        assert!((compacted..=last).contains(&applied), "the state at {applied} is outside its log");
        let clock = stored.clock();
        let origin = match stored.state {
            Some(state) => {
                world.coverage.note(Path::Reopening);
                Origin::Stored { state, compacted, last, applied, clock }
            }
            None if founders.contains(&self.id) => {
                let membership =
                    Arc::new(Membership::founding(&founders).expect("the founders differ"));
                let meta = SnapshotMeta::founding(Arc::clone(&membership));
                self.accepted.insert(group, Rc::new(Snapshot { meta, image: Image::first() }));
                let has_first_state = world.config.has_first_state;
                Origin::Founder { membership, first_leader: founders[0], has_first_state }
            }
            None => Origin::Blank,
        };
        trace!(world, "node {} group {group} opens as {origin:?}", self.id);
        let (reserved, on_disk) = (group == PartitionId(1), world.config.on_disk);
        let opening = Opening { origin, buried: stored.buried, reserved, on_disk };
        self.shard(world, group).open(group, opening);
        let replica = Replica {
            life: world.new_life(),
            machine: Machine::from_image(&image),
            view: View::default(),
            proposals: BTreeMap::new(),
            is_blocked: false,
            queue: VecDeque::new(),
            moved: world.now,
            is_paused: false,
            is_stalled: false,
        };
        self.replicas.insert(group, replica);
    }

    pub(super) fn close(&mut self, world: &mut World, group: PartitionId) {
        trace!(world, "node {} group {group} closes", self.id);
        self.replicas.remove(&group);
        self.shard(world, group).close(group);
        self.end_turn(world);
    }

    pub(super) fn delete(&mut self, world: &mut World, group: PartitionId) {
        if let Some(status) = self.shard(world, group).status(group) {
            self.close(world, group);
            self.journal(world, Record::Bury(group, status.replica));
        }
    }

    pub(super) fn enqueue(&mut self, world: &mut World, group: PartitionId, work: Work) {
        let replica = self.replica(group);
        replica.queue.push_back(work);
        if replica.queue.len() == 1 {
            replica.moved = world.now;
            let action = Action::Apply(group, replica.life);
            self.soon(world, self.apply_time, action);
        }
        let replica = self.replica(group);
        if replica.queue.len() >= world.config.apply_queue && !replica.is_paused {
            replica.is_paused = true;
            world.coverage.note(Path::PausedApply);
            self.shard(world, group).pause_apply(group, true);
        }
    }

    /// Runs one batch of the replica's queue.
    pub(super) fn apply(&mut self, world: &mut World, group: PartitionId) {
        let node = self.id;
        let replica = self.replica(group);
        let again = Action::Apply(group, replica.life);
        if replica.is_blocked {
            return self.soon(world, world.config.settings.heartbeat, again);
        }
        replica.moved = world.now;
        let mut reports = Vec::new();
        for _ in 0..replica.queue.len().min(world.random.usize(1..32)) {
            match replica.queue.pop_front().expect("the batch is within the queue") {
                Work::Report(index) => reports.push(index),
                work => replica.perform(world, node, group, work),
            }
        }
        let wake = (replica.view.leader == Some(node)).then_some(replica.machine.state.wake);
        let is_drained = replica.queue.is_empty();
        let resumes = is_drained && std::mem::take(&mut replica.is_paused);
        if std::mem::take(&mut replica.is_stalled) {
            self.shard(world, group).set_stalled(group, false);
        }
        for index in reports {
            world.coverage.note(Path::ApplyReport);
            self.shard(world, group).applied(group, index);
        }
        if let Some(wake) = wake.filter(|_| world.config.lease.is_some()) {
            self.shard(world, group).set_wake(group, wake);
        }
        if resumes {
            self.shard(world, group).pause_apply(group, false);
        }
        if !is_drained {
            self.soon(world, self.apply_time, again);
        }
    }

    pub(super) fn watch_machines(&mut self, world: &mut World) {
        let patience = world.config.settings.stall_timeout();
        for (&group, replica) in &mut self.replicas {
            if !replica.queue.is_empty()
                && !replica.is_stalled
                && world.now - replica.moved > patience
            {
                replica.is_stalled = true;
                world.coverage.note(Path::StalledApply);
                self.shards[world.config.shard_of(group)].set_stalled(group, true);
            }
        }
    }

    /// Reads some of what `fetch` asks for. The log may change again before the shard gets it.
    pub(super) fn read_log(
        &mut self,
        world: &mut World,
        group: PartitionId,
        life: Life,
        fetch: Fetch,
    ) {
        world.coverage.note(fetch.follower.map_or(Path::ApplyFetch, |_| Path::FollowerFetch));
        let most = world.random.usize(1..32);
        let log = world.disk(self.id).durable(group);
        let entries = (fetch.from.0..=fetch.through.0).map_while(|index| log.entry(Index(index)));
        let action = Action::Fetched(group, life, fetch, entries.take(most).cloned().collect());
        self.soon(world, world.config.sync_time, action);
    }

    /// Makes the state machine durable, as its kind does. Returns how far, unless it is restoring.
    pub(super) fn save(&mut self, world: &mut World, group: PartitionId) -> Option<Index> {
        let snapshot = self.take_snapshot(world, group)?;
        let index = snapshot.meta.position.index;
        if world.config.on_disk {
            *world.disk(self.id).store(group) = snapshot.image;
        } else {
            // The replica's first write may be in this turn, and nothing may come before that.
            world.disk(self.id).written(group).state.as_ref()?;
            self.journal(world, Record::Snapshot(group, Rc::new(snapshot)));
        }
        Some(index)
    }

    pub(super) fn send_snapshot(&mut self, world: &mut World, to: NodeId, header: Header) {
        let group = header.group;
        let half = world.network.snapshot_time / 2;
        let arrival = world.now + half + world.up_to(half);
        let can_arrive = world.network.is_open_both_ways(self.id, to)
            && !world.chance(world.network.snapshot_failures);
        let snapshot = self.take_snapshot(world, group).filter(|_| can_arrive);
        let delivered = snapshot.is_some();
        world.coverage.note(if delivered { Path::SnapshotSent } else { Path::SnapshotFailed });
        if let Some(snapshot) = snapshot {
            let parcel = Parcel { from: self.id, header, snapshot: Rc::new(snapshot) };
            world.schedule(arrival, to, None, Action::SnapshotArrives(Box::new(parcel)));
        }
        let report = Action::SnapshotSent(group, self.replica(group).life, to, delivered);
        let reported = arrival + world.up_to(world.config.latency);
        world.schedule(reported, self.id, Some(self.life), report);
    }

    pub(super) fn receive_snapshot(&mut self, world: &mut World, parcel: Parcel) {
        let Parcel { from, header, snapshot } = parcel;
        let shard = self.shard(world, header.group);
        if shard.receive_snapshot(from, header, snapshot.meta.clone()) {
            self.accepted.insert(header.group, snapshot);
        } else {
            world.coverage.note(Path::SnapshotRefused);
        }
    }

    fn take_snapshot(&self, world: &World, group: PartitionId) -> Option<Snapshot> {
        let machine = &self.replicas.get(&group)?.machine;
        let shard = &self.shards[world.config.shard_of(group)];
        let meta = shard.snapshot_meta(group, machine.state.applied)?;
        Some(Snapshot { meta, image: machine.image() })
    }
}

impl Replica {
    fn perform(&mut self, world: &mut World, node: NodeId, group: PartitionId, work: Work) {
        match work {
            Work::Entry(index, entry) => {
                let had_wake = self.machine.state.wake.is_some();
                let reply = self.machine.apply(index, &entry, world.config.lease);
                let has_woken = had_wake && self.machine.state.wake.is_none();
                world.coverage.note_many(Path::Wake, has_woken.into());
                if !world.judges(node, group) {
                    return;
                }
                let applied = match &entry.payload {
                    Payload::Command(command) => Some(Operation::of(command)),
                    _ => None,
                };
                let awaited = self.proposals.remove(&index);
                assert!(awaited.is_none() || awaited == applied, "a client got another's reply");
                if let Some((operation, reply)) = applied.zip(reply) {
                    world.history.applied(operation, reply);
                    world.coverage.note_many(Path::Repeat, reply.is_repeat.into());
                    if awaited.is_some() {
                        world.coverage.note(Path::Acknowledgement);
                        world.history.acknowledge(operation, reply);
                    }
                }
            }
            Work::Wipe => {
                self.machine = Machine::default();
                *world.disk(node).store(group) = Image::default();
            }
            Work::Restore(snapshot) => {
                world.coverage.note(Path::Restore);
                self.machine = Machine::from_image(&snapshot.image);
                self.proposals.retain(|index, _| *index > snapshot.meta.position.index);
            }
            Work::Read { floor } => world.history.read(group, floor, self.machine.state.writes),
            Work::Report(_) => unreachable!("a report is the node's to make"),
        }
        if world.judges(node, group) {
            world.oracle(group).reached(self.machine.state);
        }
    }
}
