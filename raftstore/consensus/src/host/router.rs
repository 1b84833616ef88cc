//! Gets each request to its partition's leader, in order, or *parks* it until that is possible.
//!
//! Section 6.2 of the Raft thesis lets a follower either point a client to the leader or act as its
//! proxy. A host acts as a proxy for its own callers, but sends a peer's request back, so that no
//! request travels in a circle.
//!
//! Three rules keep a partition's commands in order:
//!
//! 1. A request never passes one that is parked.
//! 2. A leader takes a forwarded request only in the term that its sender named. So once it has sent
//!    one back for that reason, it sends back all that follow.
//! 3. No command goes to a new leader while the old one has any unanswered, since those may come back.
//!
//! A parked request is in no log and on no wire, so when its time runs out it can be refused as
//! certainly not applied. That is why a request also waits here, and not further on, when the way ahead
//! of it is full.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::core::Core;
use super::forwarding::Forwarded;
use super::serving::Serving;
use super::{Effect, LeaderHint, Operation, Refusal, Request, Source};
use crate::{CallerId, Instant, NodeId, PartitionId, Term, Ticket};

/// How often the hints that no request needs are dropped.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// One leadership: a node, and the term in which it is thought to lead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Leader {
    pub(super) node: NodeId,
    pub(super) term: Term,
}

/// A request with its place in line, which is its ticket.
#[derive(Debug)]
pub(super) struct Queued {
    pub(super) ticket: Ticket,
    pub(super) deadline: Instant,
    /// The request was last kept back by a lack of room, and not by the lack of a leader. If it times
    /// out, it fails as `Overloaded`.
    pub(super) lacks_room: bool,
    pub(super) request: Request,
}

/// What other nodes have said about one partition's leader.
#[derive(Debug, Default)]
struct Hint {
    /// The latest term whose leader has sent a request back. That node will never lead in the term
    /// again, so requests wait for the leader of a later one.
    lapsed: Term,
    /// The latest leader that a peer has named. It is used when no replica here knows a leader.
    leader: Option<Leader>,
    /// Whether any node that was asked has a replica; `None` until one has answered.
    exists: Option<bool>,
    /// The earliest time at which the nodes may be asked again.
    next_locate: Instant,
}

/// Holds every request from its arrival until a replica has taken it or its caller has an answer.
#[derive(Debug, Default)]
pub(super) struct Router {
    pub(super) serving: Serving,
    forwarded: Forwarded,
    /// The parked requests of each partition. Each queue is in order of ticket, and is never empty.
    parked: FxHashMap<PartitionId, VecDeque<Queued>>,
    hints: FxHashMap<PartitionId, Hint>,
    next_sweep: Instant,
}

impl Router {
    pub(super) fn is_idle(&self) -> bool {
        self.parked.is_empty()
    }

    /// Whether a command may skip the router: no disk is short of room, and the partition has no parked
    /// request or forwarded command that it would overtake.
    #[inline]
    pub(super) fn is_clear(&self, id: PartitionId) -> bool {
        self.serving.all_have_room()
            && !self.parked.contains_key(&id)
            && self.forwarded.holder(id).is_none()
    }

    /// Takes a request that has just arrived, and gives it its place in line.
    pub(super) fn route<S>(&mut self, core: &mut Core<S>, request: Request) {
        let (ticket, deadline) = (self.serving.next_ticket(), core.shard.now() + request.timeout);
        let is_blocked = self.parked.contains_key(&request.partition);
        let queued = Queued { ticket, deadline, lacks_room: false, request };
        if let Some(queued) = self.attempt(core, queued, is_blocked) {
            self.park(queued);
        }
    }

    /// Puts a request in its partition's queue. One that has come back regains its original place.
    pub(super) fn park(&mut self, queued: Queued) {
        let parked = self.parked.entry(queued.request.partition).or_default();
        parked.insert(parked.partition_point(|earlier| earlier.ticket < queued.ticket), queued);
    }

    /// Tries the partition's parked requests again, and drops those whose time has run out.
    pub(super) fn retry<S>(&mut self, core: &mut Core<S>, id: PartitionId) {
        let (mut is_blocked, mut lacks_room) = (false, false);
        for queued in self.parked.remove(&id).into_iter().flatten() {
            // Room is not to be spent on a request whose caller has given up.
            let is_late = queued.lacks_room && queued.deadline <= core.shard.now();
            let Some(mut queued) = self.attempt(core, queued, is_blocked || is_late) else {
                continue;
            };
            lacks_room |= queued.lacks_room;
            queued.lacks_room = lacks_room;
            if queued.deadline > core.shard.now() {
                is_blocked = true;
                self.park(queued);
                continue;
            }
            let is_absent = core.shard.slot(id).is_none()
                && self.hints.get(&id).is_some_and(|hint| hint.exists == Some(false));
            let refusal = match (lacks_room, is_absent) {
                (true, _) => Refusal::Overloaded,
                (_, true) => Refusal::UnknownPartition(id),
                _ => Refusal::NoLeader,
            };
            core.refuse(queued.request.caller, refusal);
        }
    }

    /// Retries the partitions whose first parked request waits for room, the oldest first. Call it when
    /// room has come free.
    pub(super) fn retry_for_room<S>(&mut self, core: &mut Core<S>) {
        let fronts = self.parked.iter().map(|(id, parked)| (&parked[0], *id));
        let waiting = fronts.filter(|(front, _)| front.lacks_room);
        let mut waiting: Vec<_> = waiting.map(|(front, id)| (front.ticket, id)).collect();
        waiting.sort_unstable();
        waiting.into_iter().for_each(|(_, id)| self.retry(core, id));
    }

    /// Retries every parked request, which also times out the late ones, and now and then drops old
    /// hints.
    pub(super) fn tick<S>(&mut self, core: &mut Core<S>) {
        let mut waiting: Vec<_> = self.parked.iter().map(|(id, it)| (it[0].ticket, *id)).collect();
        waiting.sort_unstable();
        waiting.into_iter().for_each(|(_, id)| self.retry(core, id));
        if core.shard.now() >= self.next_sweep {
            self.next_sweep = core.shard.now() + SWEEP_INTERVAL;
            self.hints.retain(|id, _| {
                self.parked.contains_key(id) || self.forwarded.holder(*id).is_some()
            });
            self.hints.shrink_to_fit();
            self.parked.shrink_to_fit();
        }
    }

    /// Notes that `peer` has answered a forwarded request. Returns who waits for that answer.
    pub(super) fn on_answer<S>(
        &mut self,
        core: &mut Core<S>,
        peer: NodeId,
        ticket: Ticket,
    ) -> Option<CallerId> {
        let (_, Queued { request, .. }) = self.forwarded.take(peer, ticket)?;
        if request.operation.bytes() >= core.shard.settings().large_bytes {
            self.retry_for_room(core);
        }
        self.retry_if_answered(core, request.partition);
        Some(request.caller)
    }

    /// Parks a request that `peer` has sent back without carrying it out, and notes whom the peer
    /// named.
    pub(super) fn on_redirect<S>(
        &mut self,
        core: &mut Core<S>,
        peer: NodeId,
        ticket: Ticket,
        leader_hint: LeaderHint,
    ) {
        if let Some((leader, queued)) = self.forwarded.take(peer, ticket) {
            let id = queued.request.partition;
            let hint = self.hints.entry(id).or_default();
            hint.lapsed = hint.lapsed.max(leader.term);
            self.learn(id, leader_hint);
            self.park(queued);
            self.retry_if_answered(core, id);
        }
    }

    /// Adds a peer's word to the partition's hint, if it has one.
    pub(super) fn learn(&mut self, id: PartitionId, leader_hint: LeaderHint) {
        let Some(hint) = self.hints.get_mut(&id) else {
            return;
        };
        hint.exists = Some(hint.exists == Some(true) || leader_hint != LeaderHint::NoReplica);
        if let LeaderHint::Leader(node, term) = leader_hint
            && hint.leader.is_none_or(|leader| leader.term < term)
        {
            hint.leader = Some(Leader { node, term });
        }
    }

    /// Ends the requests that were forwarded to `peer`, whose link has ended. A query or a wait changes
    /// nothing, so it is asked again. Any other request may have taken effect, so its outcome is unknown.
    pub(super) fn on_link_down<S>(&mut self, core: &mut Core<S>, peer: NodeId) {
        for ticket in self.forwarded.sent_to(peer) {
            let (_, queued) =
                self.forwarded.take(peer, ticket).expect("the request was sent there");
            match queued.request.operation {
                Operation::Query(_) | Operation::Await(_) => self.park(queued),
                _ => core.refuse(queued.request.caller, Refusal::OutcomeUnknown),
            }
        }
    }

    /// Retries the partition's parked requests, if none of its forwarded commands is still unanswered.
    fn retry_if_answered<S>(&mut self, core: &mut Core<S>, id: PartitionId) {
        if self.forwarded.holder(id).is_none() {
            self.retry(core, id);
        }
    }

    /// Serves, forwards or refuses a request. Gives it back if it has to wait, as it must if it
    /// `is_blocked` by an earlier one.
    fn attempt<S>(
        &mut self,
        core: &mut Core<S>,
        mut queued: Queued,
        is_blocked: bool,
    ) -> Option<Queued> {
        let Request { partition: id, caller, .. } = queued.request;
        let here = core.shard.node();
        let leader_hint = core.leader_hint(id);
        let local = match leader_hint {
            LeaderHint::Leader(node, term) => Some(Leader { node, term }),
            LeaderHint::NoReplica | LeaderHint::NoLeader => None,
        };
        let hint = self.hints.get(&id);
        let leader = match &queued.request.source {
            // Rule 2: a peer's request is taken only in the term that it names.
            Source::Peer(term) if leader_hint != LeaderHint::Leader(here, *term) => {
                core.emit(Effect::Redirect(caller, leader_hint));
                return None;
            }
            Source::Remote(_) | Source::Anywhere if local.is_none() && !core.has_stopped => {
                hint.and_then(|hint| hint.leader).filter(|leader| core.shard.is_linked(leader.node))
            }
            _ if leader_hint == LeaderHint::NoReplica => {
                core.refuse(caller, Refusal::Stopped);
                return None;
            }
            _ => local,
        };
        let Some(leader) =
            leader.filter(|leader| hint.is_none_or(|hint| leader.term > hint.lapsed))
        else {
            queued.lacks_room = false;
            match &queued.request.source {
                Source::Remote(nodes) => self.locate(core, id, Some(nodes)),
                Source::Anywhere => self.locate(core, id, None),
                Source::Local | Source::Peer(_) => {}
            }
            return Some(queued);
        };
        let operation = &queued.request.operation;
        // Rule 3: an earlier leader may yet send back commands that must go before this one.
        let is_owed = matches!(operation, Operation::Submit(_))
            && self.forwarded.holder(id).is_some_and(|earlier| earlier != leader);
        if is_blocked || is_owed {
            Some(queued)
        } else if leader.node == here || matches!(operation, Operation::Barrier) {
            self.serving.serve(core, queued)
        } else {
            self.forwarded.send(core, leader, queued)
        }
    }

    /// Asks `nodes` who leads, or with `None` every known node, at most once a heartbeat.
    fn locate<S>(&mut self, core: &mut Core<S>, id: PartitionId, nodes: Option<&[NodeId]>) {
        let hint = self.hints.entry(id).or_default();
        if core.shard.now() >= hint.next_locate {
            hint.next_locate = core.shard.now() + core.shard.settings().heartbeat;
            let nodes = nodes.unwrap_or(core.shard.nodes()).to_vec();
            if nodes.iter().all(|&node| node == core.shard.node()) {
                hint.exists = Some(false);
            }
            nodes.iter().for_each(|&node| core.emit(Effect::Locate(node, id)));
        }
    }
}
