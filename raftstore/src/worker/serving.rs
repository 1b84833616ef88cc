//! Requests that this node's own replica carries out.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use consensus::{Command, Failure, Ticket};
use crossbeam_channel::Sender;

use super::Worker;
use super::routing::Queued;
use crate::apply::Task;
use crate::request::Operation;
use crate::{
    Availability, Error, MemberChange, MemberStatus, MemberType, NodeId, PartitionId,
    PartitionStatus, Progress, Room,
};

/// Who waits for one of the shard's tickets.
pub(super) enum Awaited {
    Request(Queued),
    /// A shutdown, which goes on when all of these have been dropped.
    Handover {
        _pending: Sender<()>,
    },
}

impl Worker {
    /// Gives the request back if the replica cannot take it just now.
    pub(super) fn serve(&mut self, mut queued: Queued) -> Option<Queued> {
        let id = queued.request.partition;
        let ticket = queued.ticket;
        let started = match &mut queued.request.operation {
            Operation::Submit(data, request) => {
                let command = Command {
                    time: self.wall_clock,
                    request: *request,
                    data: std::mem::take(data),
                };
                return self.propose(queued, command);
            }
            Operation::Query(_) | Operation::Barrier => self.shard.read(id, ticket),
            Operation::Transfer(to) => self.shard.transfer(id, Some(*to), ticket),
            Operation::ChangeMembers(changes) => {
                if let Some(stranger) = self.stranger(changes) {
                    queued.request.responder.respond(Err(Error::UnknownNode(stranger)));
                    return None;
                }
                self.shard.change_members(id, changes.clone(), ticket)
            }
        };
        match started {
            Ok(()) => drop(self.awaited.insert(ticket, Awaited::Request(queued))),
            Err(Failure::NotLeader) => return Some(queued),
            Err(failure) => queued.request.responder.respond(Err(Error::from_failure(failure))),
        }
        None
    }

    fn propose(&mut self, mut queued: Queued, command: Command) -> Option<Queued> {
        let id = queued.request.partition;
        if self.lacks_room(id, &command.data) {
            queued.request.responder.respond(Err(Error::DiskFull));
            return None;
        }
        let hosted = self.hosted.get_mut(&id).expect("only a hosted replica leads");
        match self.shard.propose(id, command) {
            Ok(index) => {
                self.counters.proposals.increment(1);
                self.timing.proposed(id, index, self.now);
                hosted.waiters.push_back((index, queued.request.responder));
                None
            }
            Err(command) => {
                queued.request.operation = Operation::Submit(command.data, command.request);
                Some(queued)
            }
        }
    }

    /// A command that no quorum stores would hold up all that follow it, even deletions.
    fn lacks_room(&self, id: PartitionId, command: &[u8]) -> bool {
        let is_full = self.node.room() != Room::Plenty;
        if !is_full && self.full_peers.is_empty() {
            return false;
        }
        let replica = &self.hosted[&id].replica;
        let membership = Arc::clone(&replica.view.lock().membership);
        let is_linked = |node| node == self.node.id() || self.outbound.link(node).is_some();
        let has_room = |node| is_linked(node) && !self.full_peers.contains(&node);
        // With no quorum even of full nodes, room is not what is missing.
        let others_lack_it = || membership.is_quorum(is_linked) && !membership.is_quorum(has_room);
        replica.needs_room(command) && (is_full || others_lack_it())
    }

    /// A node that is to be added, and that this one would not know how to reach.
    fn stranger(&self, changes: &[MemberChange]) -> Option<NodeId> {
        let known = self.node.transport.nodes();
        let added = changes.iter().filter(
            |change| matches!(change, MemberChange::Add(_, kind) if *kind != MemberType::Inactive),
        );
        added
            .map(|change| change.node())
            .find(|&node| node != self.node.id() && known.iter().all(|(id, _)| *id != node))
    }

    pub(super) fn on_finished(&mut self, ticket: Ticket, result: Result<(), Failure>) {
        let Some(Awaited::Request(queued)) = self.awaited.remove(&ticket) else {
            return;
        };
        let (Ok(()), Some(hosted)) = (result, self.hosted.get(&queued.request.partition)) else {
            return match result {
                Ok(()) | Err(Failure::NotLeader) => self.park(queued),
                Err(failure) => queued.request.responder.respond(Err(Error::from_failure(failure))),
            };
        };
        let responder = queued.request.responder;
        match queued.request.operation {
            Operation::Query(query) => hosted.replica.enqueue(Task::Read(Some(query), responder)),
            Operation::Barrier => hosted.replica.enqueue(Task::Read(None, responder)),
            // The answer waits for the turn's end, so that its caller sees the new view.
            _ => self.lifecycle.at_end_of_turn(move || responder.respond(Ok(Bytes::new()))),
        }
    }

    /// Starts handing over all that this worker leads. `pending` is dropped when that has ended.
    pub(crate) fn hand_over(&mut self, pending: Sender<()>) {
        self.shard.retire();
        let led = self.hosted.iter().filter(|(_, hosted)| hosted.leader == Some(self.node.id()));
        for id in led.map(|(id, _)| *id).collect::<Vec<_>>() {
            let ticket = self.next_ticket();
            if self.shard.transfer(id, None, ticket).is_ok() {
                self.awaited.insert(ticket, Awaited::Handover { _pending: pending.clone() });
            }
        }
    }

    pub(crate) fn status(&self, id: PartitionId) -> Result<PartitionStatus, Error> {
        let replica = &self.hosted.get(&id).ok_or(Error::Stopped)?.replica;
        // A founder that has not met the others yet has no Raft state.
        let raft = self.shard.status(id);
        let view =
            raft.as_ref().map_or_else(|| replica.view.lock().clone(), |raft| raft.view.clone());
        let followers = raft.as_ref().map_or(&[][..], |raft| &raft.followers);
        let member = |member: &consensus::Member| MemberStatus {
            node: member.node,
            member_type: member.kind,
            availability: Availability::of(
                member.node == self.node.id() || self.node.peers.is_available(member.node),
            ),
            progress: followers.iter().find(|follower| follower.node == member.node).map(
                |follower| Progress {
                    matched_index: follower.matched,
                    committed_index: follower.committed,
                    next_index: follower.next,
                    mode: follower.mode,
                    in_flight: follower.in_flight,
                    following: follower.bonded,
                },
            ),
        };
        let raft = raft.as_ref();
        Ok(PartitionStatus {
            id,
            node: self.node.id(),
            term: view.term,
            leader: view.leader,
            vote: raft.and_then(|raft| raft.vote),
            compacted_index: raft.map(|raft| raft.compacted).unwrap_or_default(),
            applied_index: replica.applied.get(),
            committed_index: raft.map(|raft| raft.committed).unwrap_or_default(),
            last_index: raft.map(|raft| raft.last).unwrap_or_default(),
            restoring: replica.restoring.load(Relaxed),
            joint: view.membership.is_joint(),
            settled: raft.is_some_and(|raft| raft.settled),
            members: view.membership.members().iter().map(member).collect(),
        })
    }
}
