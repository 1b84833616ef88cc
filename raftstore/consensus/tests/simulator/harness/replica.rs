//! The runtime's side of a replica: opening and closing it, and its state machine's queue.

use std::collections::VecDeque;
use std::sync::Arc;

use consensus::host::{CloseMode, Opened, Refusal, Resumption, Save, Saved, StoredReplica, Update};
use consensus::{
    CallerId, Entry, Fetch, Index, Instant, Membership, Opening, Origin, PartitionId, Payload,
    ReplicaId, Slot, SnapshotMeta, View,
};

use super::calls::Outcome;
use super::machine::{Image, Machine};
use super::node::Node;
use super::snapshots::Content;
use super::world::{Action, Incarnation, World};
use super::{Operation, Path};

/// One step for a state machine.
#[derive(Debug)]
pub(super) enum Work {
    Entry(Index, Entry, Option<CallerId>),
    /// The first half of a restore, which empties the state. It is a step of its own so that a crash
    /// can come between the halves.
    Wipe,
    Restore(Content),
    Read(CallerId),
    Save(Save),
    /// Tell the host that the log is applied up to here.
    Report(Index),
}

/// An open replica's state machine, and the work that is queued for it.
#[derive(Debug)]
pub(super) struct Replica {
    pub(super) incarnation: Incarnation,
    pub(super) slot: Slot,
    pub(super) machine: Machine,
    pub(super) view: View,
    /// The state machine hangs, and finishes no work.
    pub(super) is_blocked: bool,
    queue: VecDeque<Work>,
    /// When the state machine last finished something, or was given work while it had none.
    moved: Instant,
    is_paused: bool,
    is_stalled: bool,
}

impl Replica {
    fn backlog(&self) -> Update<Content> {
        Update::Backlog { paused: self.is_paused, stalled: self.is_stalled }
    }
}

impl Node {
    pub(super) fn replica(&mut self, group: PartitionId) -> &mut Replica {
        self.replicas.get_mut(&group).expect("the replica is open")
    }

    /// Whether the group has a replica that is open, or has not finished closing.
    fn is_claimed(&self, group: PartitionId) -> bool {
        self.replicas.contains_key(&group) || self.slots.values().any(|claimed| *claimed == group)
    }

    /// Opens the stored replica, or else a founder or a blank one. Does nothing if the group is already
    /// claimed, or its stored replica has been contradicted.
    pub(super) fn open(&mut self, world: &mut World, group: PartitionId) {
        let disk = world.disk(self.id);
        let stored = disk.durable(group).clone();
        if self.is_claimed(group)
            || stored.state.as_ref().is_some_and(|it| it.contradicted_by().is_some())
        {
            return;
        }
        assert!(
            !disk.has_unsynced(group),
            "a replica has closed before its last writes were durable"
        );
        let mut image = disk.store(group).clone();
        let wrong_founders = world.impostors.get(&(self.id, group)).cloned();
        let founders = wrong_founders.unwrap_or_else(|| world.config.founders_of(group));
        let (mut snapshot, mut first_state) = (None, None);
        let origin = match stored.state.clone() {
            Some(state) => {
                world.coverage.note(Path::Reopening);
                let replica = StoredReplica {
                    state,
                    compacted: stored.compacted.index,
                    last: stored.last(),
                    newest: stored.entries.iter().rev().take(3).rev().cloned().collect(),
                    snapshot: stored.snapshot.as_ref().map(|snapshot| &snapshot.meta),
                };
                let Resumption { restores, origin } = replica.resume(image.state.applied).unwrap();
                if let Some(restored) = stored.snapshot.clone().filter(|_| restores) {
                    world.coverage.note(Path::RestoreAtOpen);
                    image = restored.image.clone();
                    match world.config.on_disk {
                        true => *world.disk(self.id).store(group) = image.clone(),
                        false => snapshot = Some(restored),
                    }
                }
                origin
            }
            None if founders.contains(&self.id) && stored.tombstone == ReplicaId::NONE => {
                let membership =
                    Arc::new(Membership::founding(&founders).expect("the founders differ"));
                let (meta, has_first_state) =
                    (SnapshotMeta::founding(membership.clone()), world.config.has_first_state);
                first_state = has_first_state.then(|| Content::new(world, meta, Image::first()));
                Origin::Founder {
                    membership,
                    first_leader: founders[0],
                    has_first_state,
                    fingerprint: None,
                }
            }
            None => Origin::Blank,
        };
        trace!(world, "node {} group {group} opens as {origin:?}", self.id);
        let (reserved, on_disk) = (group == PartitionId(1), world.config.on_disk);
        let opening = Opening { origin, tombstone: stored.tombstone, reserved, on_disk };
        let log_bytes = stored.entries.iter().map(|entry| entry.weight() as u64).sum();
        let opened = Opened { opening, frees_space: |_| false, snapshot, first_state, log_bytes };
        let met: Vec<_> =
            world.config.node_ids().filter(|node| world.disk(self.id).has_met(*node)).collect();
        let host = self.host(world, group);
        let slot = host.open(group, opened, |node| met.contains(&node));
        world.coverage.note_many(Path::WaitingFounder, host.status(group).is_none().into());
        self.claim(world, group, slot);
        let replica = Replica {
            incarnation: world.new_incarnation(),
            slot,
            machine: Machine::from_image(&image),
            view: View::default(),
            is_blocked: false,
            queue: VecDeque::new(),
            moved: world.now,
            is_paused: false,
            is_stalled: false,
        };
        self.replicas.insert(group, replica);
    }

    /// Closes the replica if it is open. With [`CloseMode::Delete`], also deletes one that is only
    /// stored.
    pub(super) fn close(&mut self, world: &mut World, group: PartitionId, mode: CloseMode) {
        trace!(world, "node {} group {group} closes: {mode:?}", self.id);
        let stored = world.disk(self.id).durable(group).clone();
        if let Some(slot) = self.replicas.get(&group).map(|replica| replica.slot) {
            self.host(world, group).close(slot, mode);
            self.end_machine(world, group);
        } else if let Some(state) =
            stored.state.filter(|_| mode == CloseMode::Delete && !self.is_claimed(group))
        {
            world.coverage.note(Path::StoredDeletion);
            let slot = self.host(world, group).delete_stored(
                group,
                state.replica.max(stored.tombstone),
                stored.snapshot,
            );
            self.claim(world, group, slot);
        }
        self.end_turn(world);
    }

    /// Drops the state machine of a replica that has begun to close, with all that is queued for it.
    pub(super) fn end_machine(&mut self, world: &mut World, group: PartitionId) {
        let replica = self.replicas.remove(&group).expect("the replica is open");
        replica.queue.into_iter().for_each(|work| self.enqueue(world, group, work));
    }

    /// Queues work for a state machine. If the replica has closed, the work's caller is told that the
    /// outcome is unknown.
    pub(super) fn enqueue(&mut self, world: &mut World, group: PartitionId, work: Work) {
        let Some(replica) = self.replicas.get_mut(&group) else {
            if let Work::Entry(_, _, Some(caller)) | Work::Read(caller) = work {
                self.answer(world, caller, Outcome::Refused(Refusal::OutcomeUnknown));
            }
            return;
        };
        replica.queue.push_back(work);
        let pauses = replica.queue.len() >= world.config.apply_queue
            && !std::mem::replace(&mut replica.is_paused, true);
        let action = Action::Apply(group, replica.incarnation);
        if replica.queue.len() == 1 {
            replica.moved = world.now;
            self.soon(world, self.apply_time, action);
        }
        if pauses {
            world.coverage.note(Path::PausedApply);
            self.paused.push(group);
        }
    }

    /// Tells the hosts which apply queues their last effects have filled.
    pub(super) fn report_pauses(&mut self, world: &mut World) {
        for group in std::mem::take(&mut self.paused) {
            if let Some(backlog) = self.replicas.get(&group).map(Replica::backlog) {
                self.report(world, group, backlog);
            }
        }
    }

    /// Runs one batch of the replica's queue.
    pub(super) fn apply(&mut self, world: &mut World, group: PartitionId) {
        let replica = self.replica(group);
        let (again, is_blocked) = (Action::Apply(group, replica.incarnation), replica.is_blocked);
        if is_blocked {
            return self.soon(world, world.config.settings.heartbeat, again);
        }
        let count = world.random.usize(1..32);
        if !self.perform_some(world, group, count) {
            self.soon(world, self.apply_time, again);
        }
    }

    /// Runs up to `count` steps of the replica's queue. Returns whether the queue is then empty.
    pub(super) fn perform_some(
        &mut self,
        world: &mut World,
        group: PartitionId,
        count: usize,
    ) -> bool {
        self.replica(group).moved = world.now;
        for _ in 0..count {
            let Some(work) = self.replica(group).queue.pop_front() else {
                break;
            };
            self.perform(world, group, work);
        }
        let node = self.id;
        let replica = self.replica(group);
        let wake = (replica.view.leader == Some(node)).then_some(replica.machine.state.wake);
        let is_drained = replica.queue.is_empty();
        let resumes = is_drained && std::mem::take(&mut replica.is_paused);
        if std::mem::take(&mut replica.is_stalled) || resumes {
            let backlog = replica.backlog();
            self.report(world, group, backlog);
        }
        if let Some(wake) = wake.filter(|_| world.config.lease.is_some()) {
            self.report(world, group, Update::Wake(wake));
        }
        is_drained
    }

    /// Reports each state machine that has had work and finished none for the stall timeout.
    pub(super) fn watch_machines(&mut self, world: &mut World) {
        let patience = world.config.settings.stall_timeout();
        for (&group, replica) in &mut self.replicas {
            if !replica.queue.is_empty()
                && !replica.is_stalled
                && world.now - replica.moved > patience
            {
                replica.is_stalled = true;
                world.coverage.note(Path::StalledApply);
                self.shards[world.config.shard_of(self.id, group)]
                    .report(replica.slot, replica.backlog());
            }
        }
    }

    /// Reads some of what `fetch` asks for. The log may change again before the host gets it.
    pub(super) fn read_log(
        &mut self,
        world: &mut World,
        group: PartitionId,
        incarnation: Incarnation,
        fetch: Fetch,
    ) {
        world.coverage.note(fetch.follower.map_or(Path::ApplyFetch, |_| Path::FollowerFetch));
        let most = world.random.usize(1..32);
        let log = world.disk(self.id).durable(group);
        let entries = (fetch.from.0..=fetch.through.0).map_while(|index| log.entry(Index(index)));
        let action =
            Action::Fetched(group, incarnation, fetch, entries.take(most).cloned().collect());
        self.soon(world, world.config.sync_time, action);
    }

    /// Makes an on-disk state machine's state durable, whether or not its host has asked.
    pub(super) fn flush_store(&mut self, world: &mut World, group: PartitionId) {
        if let Some(replica) = self.replicas.get(&group).filter(|_| world.config.on_disk) {
            *world.disk(self.id).store(group) = replica.machine.image();
        }
    }

    fn claim(&mut self, world: &World, group: PartitionId, slot: Slot) {
        let earlier = self.slots.insert((world.config.shard_of(self.id, group), slot.0), group);
        assert_eq!(earlier, None, "a slot is used again before its replica has closed");
    }

    fn perform(&mut self, world: &mut World, group: PartitionId, work: Work) {
        let (node, is_judged) = (self.id, world.judges(self.id, group));
        let Replica { machine, view, .. } = self.replica(group);
        match work {
            Work::Entry(index, entry, caller) => {
                let had_wake = machine.state.wake.is_some();
                let reply = machine.apply(index, &entry, world.config.lease);
                world
                    .coverage
                    .note_many(Path::Wake, (had_wake && machine.state.wake.is_none()).into());
                let mut outcome = None;
                if let (Payload::Command(command), Some(reply)) = (&entry.payload, reply) {
                    outcome = Some(Outcome::Applied(Operation::of(command), reply.number));
                    if is_judged {
                        world.history.applied(Operation::of(command), index, reply);
                        world.coverage.note_many(Path::Repeat, reply.is_repeat.into());
                    }
                }
                if let Some(caller) = caller {
                    self.answer(world, caller, outcome.expect("a caller waits only for a command"));
                }
            }
            Work::Wipe => {
                *machine = Machine::default();
                *world.disk(node).store(group) = Image::default();
            }
            Work::Restore(snapshot) => {
                world.coverage.note(Path::Restore);
                *machine = Machine::from_image(&snapshot.image);
                self.flush_store(world, group);
            }
            Work::Read(caller) => {
                world.coverage.note(if view.leader == Some(node) {
                    Path::LeaderRead
                } else {
                    Path::FollowerRead
                });
                let outcome = Outcome::Read(machine.state.writes);
                self.answer(world, caller, outcome);
            }
            Work::Save(Save::Snapshot { meta, .. }) => {
                assert_eq!(
                    meta.position.index, machine.state.applied,
                    "a snapshot stands for another state"
                );
                let content = Content::new(world, meta.clone(), machine.image());
                self.report(world, group, Update::Saved(Saved::Snapshot(meta, content)));
            }
            Work::Save(save) => {
                if let Save::Flush = save {
                    self.flush_store(world, group);
                }
                let durable = world.disk(node).store(group).state.applied;
                self.report(world, group, Update::Saved(Saved::Durable(durable)));
            }
            Work::Report(index) => {
                world.coverage.note(Path::ApplyReport);
                self.report(world, group, Update::Applied(index));
            }
        }
        if is_judged {
            world.oracle(group).reached(self.replica(group).machine.state);
        }
    }
}
