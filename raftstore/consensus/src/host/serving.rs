//! Gives requests to this node's own replicas, and answers those that Raft finishes.
//!
//! A command's caller travels with its entry, and is answered by the state machine. A read, a
//! membership change or a transfer waits here under its ticket until the shard reports its end.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::core::Core;
use super::router::Queued;
use super::{Effect, Operation, Refusal, Task};
use crate::{CallerId, Failure, MemberChange, MemberType, NodeId, PartitionId, Proposal, Ticket};

/// Who waits for one of the shard's tickets.
#[derive(Debug)]
enum Awaited {
    Request(Queued),
    Handover,
}

/// The requests that local replicas are working on, and what is known of full disks.
#[derive(Debug, Default)]
pub(super) struct Serving {
    awaited: FxHashMap<Ticket, Awaited>,
    last_ticket: Ticket,
    /// The caller that waits for this host's leaderships to be handed over, and how many transfers are
    /// left.
    handover: Option<(CallerId, usize)>,
    /// This node's disk is short of room.
    pub(super) is_full: bool,
    /// The linked peers whose disks are short of room.
    pub(super) full_peers: BTreeSet<NodeId>,
}

impl Serving {
    /// Issues a ticket. Tickets only grow, so they also give requests their order.
    pub(super) fn next_ticket(&mut self) -> Ticket {
        self.last_ticket.0 += 1;
        self.last_ticket
    }

    /// Whether no disk that this node knows of is short of room.
    pub(super) fn all_have_room(&self) -> bool {
        !self.is_full && self.full_peers.is_empty()
    }

    /// Starts a request on the local replica, or refuses it. Gives it back if the replica cannot take
    /// it just now.
    pub(super) fn serve<S>(&mut self, core: &mut Core<S>, mut queued: Queued) -> Option<Queued> {
        let (id, caller, ticket) = (queued.request.partition, queued.request.caller, queued.ticket);
        let started = match &mut queued.request.operation {
            Operation::Submit(proposal) => {
                if self.lacks_room(core, id, &proposal.data) {
                    core.refuse(caller, Refusal::DiskFull);
                    return None;
                }
                let is_large = proposal.data.len() >= core.shard.settings().large_bytes;
                queued.lacks_room = is_large && !core.shard.has_room_for_large(id);
                if queued.lacks_room {
                    return Some(queued);
                }
                let taken =
                    Proposal { label: proposal.label, data: std::mem::take(&mut proposal.data) };
                let Err(refused) = core.shard.propose(id, taken, caller) else {
                    core.totals.proposals += 1;
                    return None;
                };
                *proposal = refused;
                return Some(queued);
            }
            Operation::Query(_) | Operation::Barrier => core.shard.read(id, ticket),
            Operation::Await(index) => {
                let Some(slot) = core.shard.slot(id) else { return Some(queued) };
                core.task(slot, Task::Await(*index, caller));
                return None;
            }
            Operation::Transfer(to) => core.shard.transfer(id, Some(*to), ticket),
            Operation::ChangeMembers(changes) => {
                if let Some(stranger) = stranger(core, changes) {
                    core.refuse(caller, Refusal::UnknownNode(stranger));
                    return None;
                }
                core.shard.change_members(id, changes.clone(), ticket)
            }
        };
        match started {
            Ok(()) => drop(self.awaited.insert(ticket, Awaited::Request(queued))),
            Err(Failure::NotLeader) => return Some(queued),
            Err(failure) => core.refuse(caller, Refusal::Failed(failure)),
        }
        None
    }

    /// Handles the end of one of the shard's tickets. A confirmed read is queued for the state machine,
    /// behind the entries that it must see. Gives the request back if it is to be routed again.
    pub(super) fn finish<S>(
        &mut self,
        core: &mut Core<S>,
        ticket: Ticket,
        result: Result<(), Failure>,
    ) -> Option<Queued> {
        let queued = match self.awaited.remove(&ticket)? {
            Awaited::Request(queued) => queued,
            Awaited::Handover => {
                self.handover.iter_mut().for_each(|(_, left)| *left -= 1);
                self.end_handover(core);
                return None;
            }
        };
        let caller = queued.request.caller;
        match (result, core.shard.slot(queued.request.partition)) {
            (Ok(()), None) | (Err(Failure::NotLeader), _) => return Some(queued),
            (Err(failure), _) => core.refuse(caller, Refusal::Failed(failure)),
            (Ok(()), Some(slot)) => match queued.request.operation {
                Operation::Query(query) => core.task(slot, Task::Read(Some(query), caller)),
                Operation::Barrier => core.task(slot, Task::Read(None, caller)),
                _ => core.emit(Effect::Answer(caller, Ok(()))),
            },
        }
        None
    }

    /// Starts handing over all that the shard leads, and answers `caller` when that has ended.
    pub(super) fn hand_over<S>(&mut self, core: &mut Core<S>, caller: CallerId) {
        core.shard.retire();
        let here = Some(core.shard.node());
        let mut count = 0;
        for (_, replica) in core.replicas.iter().filter(|(_, replica)| replica.leader == here) {
            let ticket = self.next_ticket();
            if core.shard.transfer(replica.id, None, ticket).is_ok() {
                self.awaited.insert(ticket, Awaited::Handover);
                count += 1;
            }
        }
        if let Some((earlier, left)) = self.handover.take() {
            core.emit(Effect::Answer(earlier, Ok(())));
            count += left;
        }
        self.handover = Some((caller, count));
        self.end_handover(core);
    }

    fn end_handover<S>(&mut self, core: &mut Core<S>) {
        if let Some((caller, _)) = self.handover.take_if(|(_, left)| *left == 0) {
            core.emit(Effect::Answer(caller, Ok(())));
        }
    }

    /// Whether a command must be refused because this disk is full, or no quorum has room for it. In
    /// the log, a command that no quorum stores would hold up all that follow it, even deletions.
    fn lacks_room<S>(&self, core: &Core<S>, id: PartitionId, command: &[u8]) -> bool {
        if self.all_have_room() {
            return false;
        }
        let is_linked = |node| node == core.shard.node() || core.shard.is_linked(node);
        let has_room = |node| is_linked(node) && !self.full_peers.contains(&node);
        // If the linked nodes are no quorum even with the full ones, then room is not what is missing.
        let others_lack_it = core.shard.membership(id).is_some_and(|membership| {
            membership.is_quorum(is_linked) && !membership.is_quorum(has_room)
        });
        (self.is_full || others_lack_it)
            && core.replica(id).is_some_and(|replica| replica.needs_room(command))
    }
}

/// A node that is to be added, and that this one would not know how to reach.
fn stranger<S>(core: &Core<S>, changes: &[MemberChange]) -> Option<NodeId> {
    let added = changes.iter().filter(|change| match change {
        MemberChange::Add(_, kind) => *kind != MemberType::Inactive,
        other => matches!(other, MemberChange::Move { .. }),
    });
    added
        .map(|change| change.node())
        .find(|node| *node != core.shard.node() && !core.shard.nodes().contains(node))
}
