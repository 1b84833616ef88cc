//! The end of a turn: flushing each shard, showing the result to the oracle, and carrying it out.

use consensus::{
    AppendOutcome, Body, Event, Failure, Instant, MemberChange, MemberType, Membership, Message,
    NodeId, Outbox, PartitionId, ReplicaId, Ticket, Write,
};

use super::Path;
use super::disk::Record;
use super::history::Request;
use super::network::Packet;
use super::node::Node;
use super::replica::Work;
use super::world::{Action, World, slot};

impl Node {
    pub(super) fn end_turn(&mut self, world: &mut World) {
        self.read_clocks(world);
        let began = *self.unflushed_since.get_or_insert(world.now);
        for shard in 0..self.shards.len() {
            let outbox = std::mem::take(self.shards[shard].flush());
            self.carry_out(world, shard, outbox, began);
        }
        // Carrying out the work may have begun the next turn.
        self.unflushed_since = self.is_in_turn.then_some(world.now);
        self.start_sync(world);
    }

    fn carry_out(&mut self, world: &mut World, shard: usize, outbox: Outbox, began: Instant) {
        let mut active: Vec<_> = outbox.events.iter().map(|(group, _)| *group).collect();
        active.extend(outbox.messages.iter().map(|(_, message)| message.header.group));
        active.extend(self.touched.extract_if(.., |group| world.config.shard_of(*group) == shard));
        active.sort_unstable();
        active.dedup();
        let statuses: Vec<_> = active
            .into_iter()
            .filter(|&group| world.judges(self.id, group))
            .filter_map(|group| Some((group, self.shards[shard].status(group)?)))
            .collect();
        for (group, status) in &statuses {
            let oracle = &mut world.oracles[group.0 as usize];
            if status.committed > oracle.committed() {
                oracle.leader_committed(self.id, status, &world.disks, &mut world.coverage);
            }
        }
        assert!(outbox.writes.is_empty() || outbox.write_id.is_some(), "writes have no id");
        for (group, write) in outbox.writes {
            self.write(world, group, write, began);
        }
        if let Some(id) = outbox.write_id {
            world.disk(self.id).push(Record::End(shard, id));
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
        for (to, message) in outbox.messages {
            self.send(world, to, message);
        }
        let (mut removed, mut contradicted) = (Vec::new(), Vec::new());
        for (group, event) in outbox.events {
            trace!(world, "node {} group {group} {event:?}", self.id);
            match event {
                Event::Finished(ticket, result) => self.finish(world, group, ticket, result),
                Event::Removed => removed.push(group),
                Event::Contradicted { .. } => contradicted.push(group),
                Event::Inquiry(peer, header, last) => {
                    let stored = world.disk(self.id).durable(group);
                    let holding = stored.state.as_ref().and_then(|it| it.holding(stored.last()));
                    self.shard(world, group).answer_inquiry(peer, header, last, holding);
                }
                event if self.replicas.contains_key(&group) => self.on_event(world, group, event),
                _ => {}
            }
        }
        for group in removed {
            if let Some(status) = self.shards[shard].status(group) {
                assert!(
                    !world.impostors.contains_key(&(self.id, group)),
                    "another history removed it"
                );
                if world.judges(self.id, group) {
                    world.oracle(group).removed(self.id, status.replica);
                }
                world.coverage.note(Path::Removal);
                self.delete(world, group);
            }
        }
        for group in contradicted {
            world.coverage.note(Path::Contradiction);
            self.close(world, group);
        }
    }

    fn write(&mut self, world: &mut World, group: PartitionId, write: Write, began: Instant) {
        trace!(world, "node {} group {group} writes {write:?}", self.id);
        let is_judged = world.judges(self.id, group);
        let disk = &mut world.disks[slot(self.id)];
        let log = disk.written(group);
        match &write {
            Write::State(state) => {
                let is_named = state.replica != ReplicaId::NONE;
                assert!(!is_named || state.replica > log.buried, "a buried replica is back");
                if is_named && log.buried != ReplicaId::NONE {
                    world.coverage.note(Path::Return);
                }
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
                let snapshot = self.accepted.remove(&group).expect("a snapshot was accepted");
                disk.push(Record::Snapshot(group, snapshot));
            }
        }
        disk.push(Record::Write(group, write));
    }

    fn send(&mut self, world: &mut World, to: NodeId, message: Message) {
        let group = message.header.group;
        let disk = &world.disks[slot(self.id)];
        let stamp = disk.stamp();
        if world.judges(self.id, group) {
            world.oracles[group.0 as usize].sent(self.id, to, &message, disk);
        }
        let coverage = &mut world.coverage;
        coverage.note(Path::Message);
        match &message.body {
            Body::Append { entries, .. } => {
                coverage.note_many(Path::EntrySent, entries.len() as u64)
            }
            Body::AppendReply { outcome: AppendOutcome::Rejected { .. }, .. } => {
                coverage.note(Path::Rejection);
            }
            Body::Standby(_) => coverage.note(Path::Standby),
            Body::Canvass { .. } => coverage.note(Path::Campaign),
            Body::TakeOver => coverage.note(Path::TakeOver),
            _ => {}
        }
        let link = *self.links.get(&to).expect("messages go only to linked peers");
        world.send(self.id, to, link, Packet::Message(message, stamp));
    }

    fn on_event(&mut self, world: &mut World, group: PartitionId, event: Event) {
        let (id, durable) = (self.id, world.disks[slot(self.id)].durable(group));
        let replica = self.replica(group);
        match event {
            Event::Apply { first, entries, .. } => {
                for (entry, offset) in entries.into_iter().zip(0..) {
                    let durable = world.disks[slot(self.id)].durable(group);
                    if world.judges(self.id, group) {
                        let oracle = &world.oracles[group.0 as usize];
                        oracle.handed_to_apply(first + offset, &entry, durable);
                    }
                    self.enqueue(world, group, Work::Entry(first + offset, entry));
                }
            }
            Event::Restore(index) => {
                let snapshot = durable.snapshot.clone().expect("a snapshot is installed");
                assert_eq!(snapshot.meta.position.index, index, "the install is not durable");
                self.enqueue(world, group, Work::Wipe);
                self.enqueue(world, group, Work::Restore(snapshot));
            }
            Event::Fetch(fetch) => {
                let action = Action::Fetch(group, replica.life, fetch);
                self.soon(world, world.config.sync_time, action);
            }
            Event::SendSnapshot(to, header) => self.send_snapshot(world, to, header),
            Event::AwaitApply(index) => self.enqueue(world, group, Work::Report(index)),
            Event::View(view) => {
                let is_impostor = |node| world.impostors.contains_key(&(node, group));
                let is_astray = view.leader.is_some_and(|it| is_impostor(it) != is_impostor(id));
                assert!(!is_astray, "node {id} follows a leader of another history");
                replica.view = view;
            }
            Event::Conflict(_) => world.coverage.note(Path::Conflict),
            Event::Superseded(_) => world.coverage.note(Path::Superseded),
            Event::AwaitsSurvivor(_) => world.coverage.note(Path::MissingSurvivor),
            Event::Deposed(committed) => {
                world.coverage.note(Path::Deposal);
                replica.proposals.retain(|index, _| *index <= committed);
            }
            Event::Finished(..)
            | Event::Removed
            | Event::Contradicted { .. }
            | Event::Inquiry(..) => unreachable!("these outlive the replica"),
        }
    }

    fn finish(
        &mut self,
        world: &mut World,
        group: PartitionId,
        ticket: Ticket,
        result: Result<(), Failure>,
    ) {
        let request = world.history.finish(ticket, result);
        if result.is_err() {
            return world.coverage.note(Path::FailedTicket);
        }
        match request {
            Request::Read { floor } if self.replicas.contains_key(&group) => {
                let leads = self.replicas[&group].view.leader == Some(self.id);
                world.coverage.note(if leads { Path::LeaderRead } else { Path::FollowerRead });
                self.enqueue(world, group, Work::Read { floor });
            }
            Request::Read { .. } => {}
            Request::Change(changes, since) => {
                world.coverage.note(Path::Change);
                let is_in_force = |membership: &Membership, change: &MemberChange| {
                    let member = membership.member(change.node());
                    let kind = member.map_or(MemberType::Inactive, |member| member.kind);
                    match *change {
                        MemberChange::Add(_, wanted) => kind == wanted,
                        MemberChange::Promote(_) => kind == MemberType::Active,
                        MemberChange::Demote(_) => kind != MemberType::Active,
                        _ => kind == MemberType::Inactive,
                    }
                };
                let mut meanwhile = world.oracle(group).memberships[since..].iter();
                let was_true = meanwhile.any(|it| changes.iter().all(|one| is_in_force(it, one)));
                assert!(
                    was_true || !world.judges(self.id, group),
                    "{changes:?} was never in force while it was asked for"
                );
            }
            Request::Transfer(to) => {
                world.coverage.note(Path::Transfer);
                let status = self.shards[world.config.shard_of(group)].status(group);
                if let (Some(to), Some(status)) = (to, status)
                    && to != self.id
                {
                    assert_eq!(status.view.leader, Some(to), "a transfer reported another's win");
                }
            }
        }
    }
}
