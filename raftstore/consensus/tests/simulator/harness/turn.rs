//! The end of a turn: flushing each host, showing the result to the oracle, and carrying it out.

use consensus::host::{self, Effect, Effects, Notice, SelfClosing, Task};
use consensus::{
    AppendOutcome, Body, Change, Entry, Index, Instant, NodeId, PartitionId, Release, ReplicaId,
    ShardBody, Slot, Write,
};

use super::Path;
use super::calls::{Call, Outcome};
use super::disk::Record;
use super::network::{Channel, Packet};
use super::node::{Host, Node};
use super::replica::Work;
use super::snapshots::Content;
use super::world::{Action, World, slot};

impl Node {
    pub(super) fn end_turn(&mut self, world: &mut World) {
        self.read_clocks(world);
        self.flush_with(world, Host::end_turn);
        while self.shards.iter().any(Host::has_work) {
            self.flush_with(world, Host::end_turn);
        }
        // Carrying out the work may have begun the next turn.
        self.unflushed_since = self.is_in_turn.then_some(world.now);
        self.start_sync(world);
    }

    /// Flushes the hosts in the middle of a turn.
    pub(super) fn flush(&mut self, world: &mut World) {
        self.flush_with(world, Host::flush);
    }

    fn flush_with(&mut self, world: &mut World, flush: fn(&mut Host) -> &mut Effects<Content>) {
        let began = *self.unflushed_since.get_or_insert(world.now);
        for shard in 0..self.shards.len() {
            let effects = std::mem::take(flush(&mut self.shards[shard]));
            self.carry_out(world, shard, effects, began);
        }
        self.report_pauses(world);
    }

    /// The groups whose state the flush that gave `effects` may have changed.
    fn active(
        &mut self,
        world: &World,
        shard: usize,
        effects: &Effects<Content>,
    ) -> Vec<PartitionId> {
        let id = self.id;
        let mut active: Vec<_> =
            self.touched.extract_if(.., |it| world.config.shard_of(id, *it) == shard).collect();
        for effect in &effects.others {
            match effect {
                Effect::Task(slot, _) | Effect::View(slot, _) => {
                    active.push(self.slots[&(shard, slot.0)])
                }
                Effect::Release(release) => {
                    active.extend(release.block.runs().iter().map(|run| run.group))
                }
                _ => {}
            }
        }
        for (_, packet) in &effects.packets {
            if let consensus::Packet::Group(message) = packet {
                active.push(message.header.group);
            }
        }
        active.sort_unstable();
        active.dedup();
        active
    }

    /// Carries out one flush's effects, and shows them to the oracles. `began` is the earliest time at
    /// which an entry in them can have been made.
    fn carry_out(
        &mut self,
        world: &mut World,
        shard: usize,
        effects: Effects<Content>,
        began: Instant,
    ) {
        let statuses: Vec<_> = (self.active(world, shard, &effects).into_iter())
            .filter(|&group| world.judges(self.id, group))
            .filter_map(|group| Some((group, self.shards[shard].status(group)?)))
            .collect();
        let mut commits: Vec<_> =
            statuses.iter().map(|(group, it)| (*group, it.view.term, it.committed)).collect();
        // A leader that has committed its own removal has no status any more, so its commit index is
        // taken from its apply task.
        for effect in &effects.others {
            if let Effect::Task(slot, Task::Apply { committed, .. }) = effect
                && let group = self.slots[&(shard, slot.0)]
                && let Some(replica) =
                    self.replicas.get(&group).filter(|_| world.judges(self.id, group))
            {
                commits.push((group, replica.view.term, *committed));
            }
        }
        for (group, term, committed) in commits {
            let oracle = &mut world.oracles[group.0 as usize];
            if committed > oracle.committed() {
                oracle.leader_committed(
                    self.id,
                    (term, committed),
                    &world.disks,
                    &mut world.coverage,
                );
            }
        }

        effects.records.into_iter().for_each(|record| self.record(world, record, began));
        if let Some(id) = effects.write_id {
            world.disk(self.id).push(Record::End(shard, id), true);
        }

        for (group, status) in &statuses {
            let log = world.disks[slot(self.id)].written(*group);
            let oracle = &mut world.oracles[group.0 as usize];
            oracle.knows_committed(self.id, status.committed, log);
            if let Some(leader) = status.view.leader
                && oracle.led(status.view.term, leader)
            {
                assert_eq!(leader, self.id, "a follower knew of a leader before it led");
                oracle.elected(status.view.term, log);
                world.coverage.note(Path::Election);
            }
        }
        for effect in effects.others {
            trace!(world, "node {} {effect:?}", self.id);
            self.on_effect(world, shard, effect);
        }
        effects.packets.into_iter().for_each(|(to, packet)| self.send(world, shard, to, packet));
    }

    /// Writes a record to the disk. A block is written as one append for each of its entries.
    fn record(&mut self, world: &mut World, record: host::Record<Content>, began: Instant) {
        trace!(world, "node {} writes {record:?}", self.id);
        let begins_step = record.begins_step();
        match record {
            host::Record::Log(Change::Group(group, write)) => {
                self.write(world, group, write, begins_step, began)
            }
            host::Record::Log(Change::Block(block)) => {
                for run in block.runs() {
                    for (entry, index) in block.entries(run).zip(run.first.0..) {
                        self.write(
                            world,
                            run.group,
                            Write::Append(Index(index), entry),
                            true,
                            began,
                        );
                    }
                }
            }
            host::Record::Snapshot(stored) => world
                .disk(self.id)
                .push(Record::Snapshot(stored.partition, stored.content), begins_step),
            host::Record::Tombstone(group, tombstone) => {
                let disk = world.disk(self.id);
                let replica = disk.written(group).state.as_ref().map(|state| state.replica);
                assert!(
                    Some(tombstone) >= replica && tombstone >= disk.written(group).tombstone,
                    "a tombstone bars too little"
                );
                disk.push(Record::Tombstone(group, tombstone), begins_step)
            }
        }
    }

    /// Checks one write to a replica's storage, and adds it to the journal.
    fn write(
        &mut self,
        world: &mut World,
        group: PartitionId,
        write: Write,
        begins_step: bool,
        began: Instant,
    ) {
        let is_judged = world.judges(self.id, group);
        let disk = &mut world.disks[slot(self.id)];
        let log = disk.written(group);
        match &write {
            Write::State(state) => {
                let is_named = state.replica != ReplicaId::NONE;
                assert!(!is_named || state.replica > log.tombstone, "a tombstoned replica is back");
                if is_named && log.tombstone != ReplicaId::NONE {
                    world.coverage.note(Path::Return);
                }
                let fellows =
                    state.memberships.iter().flat_map(|(_, membership)| membership.members());
                let is_early = |node| node != self.id && !disk.has_met(node);
                let is_first = log.state.is_none() && state.term.0 == 1;
                assert!(
                    !(is_first && fellows.map(|it| it.node).any(is_early)),
                    "a founder began before it had met the others"
                );
            }
            Write::Append(index, entry) if is_judged => {
                world.oracles[group.0 as usize].appended(log, *index, entry, began..=world.now)
            }
            Write::Append(..) => {}
            Write::Truncate(_) => world.coverage.note(Path::Truncation),
            Write::Compact(_) => world.coverage.note(Path::Compaction),
            Write::Install(meta) => {
                assert!(!log.holds(meta.position), "a snapshot replaced a log that had its entry");
                world.coverage.note(Path::Install);
            }
        }
        disk.push(Record::Write(group, write), begins_step);
    }

    /// Shows a packet to the oracle, and sends it on the channel that a real node would use.
    fn send(&mut self, world: &mut World, shard: usize, to: NodeId, packet: consensus::Packet) {
        let disk = &world.disks[slot(self.id)];
        let (stamp, coverage) = (disk.stamp(), &mut world.coverage);
        let mut channel = Channel::Log(shard);
        match &packet {
            consensus::Packet::Group(message) => {
                coverage.note(Path::Message);
                match &message.body {
                    Body::Append { entries, is_bulk, .. } => {
                        coverage.note_many(Path::EntrySent, entries.len() as u64);
                        coverage.note_many(Path::BulkAppend, (*is_bulk).into());
                    }
                    Body::AppendReply { outcome: AppendOutcome::Rejected { .. }, .. } => {
                        coverage.note(Path::Rejection)
                    }
                    Body::Standby(_) => coverage.note(Path::Standby),
                    Body::RequestVote { .. } => coverage.note(Path::Campaign),
                    Body::TimeoutNow => coverage.note(Path::TimeoutNow),
                    _ => {}
                }
                if world.judges(self.id, message.header.group) {
                    world.oracles[message.header.group.0 as usize].sent(self.id, to, message, disk);
                }
                if message.body.is_urgent() {
                    channel = Channel::Urgent;
                } else if message.body.is_bulk() {
                    channel = Channel::BulkLog(shard);
                }
            }
            consensus::Packet::Shard(message) => match &message.body {
                ShardBody::Replicate { left_out, block, .. } => {
                    coverage.note_many(Path::Block, block.is_some().into());
                    coverage.note_many(Path::LeftOut, left_out.len() as u64);
                }
                ShardBody::Acknowledge { exceptions, .. } => {
                    coverage.note_many(Path::Exception, exceptions.len() as u64)
                }
                ShardBody::Close(_) => coverage.note(Path::LaneClosed),
                ShardBody::Confirm(..) => coverage.note(Path::BatchedConfirmation),
                ShardBody::Confirmed(..) => {}
            },
        }
        assert!(self.links.contains_key(&to), "packets go only to linked peers");
        self.transmit(world, to, channel, Packet::Raft(packet, stamp));
    }

    fn on_effect(&mut self, world: &mut World, shard: usize, effect: Effect<Content>) {
        let id = self.id;
        let group_in = |slot: Slot| self.slots[&(shard, slot.0)];
        match effect {
            Effect::Answer(caller, result) => {
                self.answer(world, caller, result.map_or_else(Outcome::Refused, |()| Outcome::Done))
            }
            Effect::Redirect(caller, leader_hint) => {
                world.coverage.note(Path::Redirect);
                self.answer(world, caller, Outcome::Redirected(leader_hint));
            }
            Effect::Truncated(caller, _) => self.answer(world, caller, Outcome::Done),
            Effect::Forward(forward) => {
                world.coverage.note(Path::Forward);
                self.call(
                    world,
                    forward.leader,
                    forward.partition,
                    forward.is_bulk,
                    Call::Ask(*forward),
                );
            }
            Effect::Locate(node, group) => {
                world.coverage.note(Path::Locate);
                self.call(world, node, group, false, Call::Locate(group));
            }
            Effect::Task(slot, task) => self.on_task(world, group_in(slot), task),
            Effect::Release(release) => self.on_release(world, shard, release),
            Effect::Fetch(slot, fetch) => {
                if let Some(replica) = self.replicas.get(&group_in(slot)) {
                    self.soon(
                        world,
                        world.config.sync_time,
                        Action::Fetch(group_in(slot), replica.incarnation, fetch),
                    );
                }
            }
            Effect::SendSnapshot(_, outgoing) => self.send_snapshot(world, *outgoing),
            Effect::Discard(content) => {
                world.coverage.note(Path::Discard);
                let disk = &world.disks[slot(id)];
                let mut recorded =
                    world.config.group_ids().filter_map(|it| disk.durable(it).snapshot.as_ref());
                assert!(
                    !recorded.any(|it| it.is(&content)),
                    "a snapshot that a restart needs is discarded"
                );
            }
            Effect::View(slot, view) => {
                let group = group_in(slot);
                let is_impostor = |node| world.impostors.contains_key(&(node, group));
                let is_astray = view.leader.is_some_and(|it| is_impostor(it) != is_impostor(id));
                assert!(!is_astray, "node {id} follows a leader of another history");
                self.replicas.entry(group).and_modify(|replica| replica.view = view);
            }
            Effect::Closing(slot, reason) => self.on_closing(world, group_in(slot), reason),
            Effect::Closed { slot, .. } => drop(self.slots.remove(&(shard, slot.0))),
            Effect::Notice(group, Notice::Inquiry(peer, header, last)) => {
                let stored = world.disk(id).durable(group);
                let summary =
                    stored.state.as_ref().and_then(|it| it.replica_summary(stored.last()));
                self.host(world, group).answer_inquiry(peer, header, last, summary);
            }
            Effect::Notice(_, Notice::Wanted(..)) => {}
            Effect::Notice(_, Notice::Conflict(_)) => world.coverage.note(Path::Conflict),
            Effect::Notice(_, Notice::Superseded(_)) => world.coverage.note(Path::Superseded),
            Effect::Notice(_, Notice::AwaitsSurvivor(_)) => {
                world.coverage.note(Path::MissingSurvivor)
            }
        }
    }

    fn on_task(&mut self, world: &mut World, group: PartitionId, task: Task<Content>) {
        match task {
            Task::Apply { first, entries, callers, .. } => {
                let mut callers = callers.into_iter().peekable();
                for (entry, index) in entries.into_iter().zip((first.0..).map(Index)) {
                    let caller = callers.next_if(|(at, _)| *at == index).map(|(_, caller)| caller);
                    self.hand_over(world, group, index, entry, caller);
                }
                assert_eq!(callers.next(), None, "a caller waits for an entry that is not there");
            }
            Task::Restore(restore) => {
                let recorded = world.disk(self.id).durable(group).snapshot.clone();
                assert!(recorded.is_some_and(|it| it.is(&restore.1)), "the install is not durable");
                self.enqueue(world, group, Work::Wipe);
                self.enqueue(world, group, Work::Restore(restore.1));
            }
            Task::Read(_, caller) => self.enqueue(world, group, Work::Read(caller)),
            Task::Save(save) => self.enqueue(world, group, Work::Save(save)),
            Task::Report(index) => self.enqueue(world, group, Work::Report(index)),
            Task::Leader(..) => {}
            Task::Await(..) => unreachable!("no simulated client waits for an index"),
        }
    }

    fn on_release(
        &mut self,
        world: &mut World,
        shard: usize,
        Release { block, slots, callers }: Release,
    ) {
        for (run, slot) in block.runs().iter().zip(slots) {
            let Some(slot) = slot else {
                continue;
            };
            assert_eq!(
                self.slots[&(shard, slot.0)],
                run.group,
                "a run is released to another replica"
            );
            world.coverage.note(Path::Release);
            for ((entry, index), position) in
                block.entries(run).zip(run.first.0..).zip(run.positions())
            {
                self.hand_over(
                    world,
                    run.group,
                    Index(index),
                    entry,
                    callers.get(position).copied(),
                );
            }
        }
    }

    /// Checks a committed entry, and queues it for the state machine.
    fn hand_over(
        &mut self,
        world: &mut World,
        group: PartitionId,
        index: Index,
        entry: Entry,
        caller: Option<consensus::CallerId>,
    ) {
        if world.judges(self.id, group) {
            world.oracles[group.0 as usize].handed_to_apply(
                index,
                &entry,
                world.disks[slot(self.id)].durable(group),
            );
        }
        self.enqueue(world, group, Work::Entry(index, entry, caller));
    }

    fn on_closing(&mut self, world: &mut World, group: PartitionId, reason: SelfClosing) {
        if let SelfClosing::Removed = reason {
            assert!(!world.impostors.contains_key(&(self.id, group)), "another history removed it");
            let state = world.disk(self.id).written(group).state.as_ref();
            let replica = state.expect("a replica has stored its id").replica;
            if world.judges(self.id, group) {
                world.oracle(group).removed(self.id, replica);
            }
            world.coverage.note(Path::Removal);
        } else {
            world.coverage.note(Path::Contradiction);
        }
        self.end_machine(world, group);
    }
}
