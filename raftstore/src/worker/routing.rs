//! Gets each request to the leader, in order, or keeps it until there is one.
//!
//! Order is kept by three rules. A request never passes one that is parked. A leader takes a
//! forwarded request only in the term that its sender named, so once it has sent one back it sends
//! back all that follow. And no command goes to a new leader while the old one has any unanswered.

use std::collections::VecDeque;
use std::time::Duration;

use consensus::{Instant, Ticket};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Worker;
use crate::request::{Operation, Request, Source};
use crate::{Error, NodeId, PartitionId, Term};

/// How often routes that hold nothing but a hint are dropped.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Leader {
    pub(super) node: NodeId,
    pub(super) term: Term,
}

/// A request with its place in line.
pub(super) struct Queued {
    pub(super) ticket: Ticket,
    pub(super) deadline: Instant,
    pub(super) request: Request,
}

/// The way to one partition's leader. A partition that is led from here usually has none.
#[derive(Default)]
pub(super) struct Route {
    /// In order of ticket.
    parked: VecDeque<Queued>,
    /// The leader that has unanswered commands, and how many.
    pub(super) in_flight: Option<(Leader, usize)>,
    /// The leader of this term has sent a request back, so it will never lead in it again.
    pub(super) lapsed: Term,
    /// Who leads according to other nodes, for a partition with no replica here.
    pub(super) hint: Option<Leader>,
    /// Whether any node that was asked has a replica; `None` until one has answered.
    pub(super) exists: Option<bool>,
    pub(super) next_locate: Instant,
}

#[derive(Default)]
pub(super) struct Router {
    pub(super) routes: FxHashMap<PartitionId, Route>,
    /// The partitions that have parked requests.
    waiting: FxHashSet<PartitionId>,
    pub(super) forwarded: FxHashMap<Ticket, (Leader, Queued)>,
    next_sweep: Instant,
}

impl Router {
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }
}

impl Worker {
    pub(super) fn route(&mut self, request: Request) {
        let queued =
            Queued { ticket: self.next_ticket(), deadline: self.now + request.timeout, request };
        let is_blocked = self.router.waiting.contains(&queued.request.partition);
        if let Some(queued) = self.attempt(queued, is_blocked) {
            self.park(queued);
        }
    }

    pub(super) fn park(&mut self, queued: Queued) {
        let id = queued.request.partition;
        let parked = &mut self.router.routes.entry(id).or_default().parked;
        parked.insert(parked.partition_point(|earlier| earlier.ticket < queued.ticket), queued);
        self.router.waiting.insert(id);
    }

    pub(super) fn retry_parked(&mut self, id: PartitionId) {
        if !self.router.waiting.remove(&id) {
            return;
        }
        let parked = self.router.routes.get_mut(&id).map(|route| std::mem::take(&mut route.parked));
        let mut is_blocked = false;
        for queued in parked.into_iter().flatten() {
            match self.attempt(queued, is_blocked) {
                None => {}
                Some(queued) if queued.deadline <= self.now => {
                    let exists = self.hosted.contains_key(&id)
                        || self.router.routes[&id].exists != Some(false);
                    queued.request.responder.respond(Err(if exists {
                        Error::NoLeader
                    } else {
                        Error::UnknownPartition(id)
                    }));
                }
                Some(queued) => {
                    is_blocked = true;
                    self.park(queued);
                }
            }
        }
    }

    pub(super) fn retry_all_parked(&mut self) {
        for id in self.router.waiting.iter().copied().collect::<Vec<_>>() {
            self.retry_parked(id);
        }
        if self.now >= self.router.next_sweep {
            self.router.next_sweep = self.now + SWEEP_INTERVAL;
            self.router
                .routes
                .retain(|_, route| !route.parked.is_empty() || route.in_flight.is_some());
            self.router.routes.shrink_to_fit();
        }
    }

    /// Sends a request on its way or refuses it. Gives it back if it has to wait, as it must if it
    /// `is_blocked` by an earlier one.
    fn attempt(&mut self, queued: Queued, is_blocked: bool) -> Option<Queued> {
        let id = queued.request.partition;
        let here = self.node.id();
        let hosted = self.hosted.get(&id);
        let local =
            hosted.and_then(|hosted| Some(Leader { node: hosted.leader?, term: hosted.term }));
        let route = self.router.routes.get(&id);
        let leader = match &queued.request.source {
            Source::Peer(term) if local != Some(Leader { node: here, term: *term }) => {
                self.redirect(queued.request);
                return None;
            }
            Source::Local if hosted.is_none() => {
                queued.request.responder.respond(Err(self
                    .node
                    .check_running()
                    .err()
                    .unwrap_or(Error::Stopped)));
                return None;
            }
            Source::Remote(_) if local.is_none() => {
                if let Err(error) = self.node.check_running() {
                    queued.request.responder.respond(Err(error));
                    return None;
                }
                route
                    .and_then(|route| route.hint)
                    .filter(|hint| self.outbound.link(hint.node).is_some())
            }
            _ => local,
        };
        let leader = leader.filter(|leader| route.is_none_or(|route| leader.term > route.lapsed));
        let Some(leader) = leader else {
            if let Source::Remote(nodes) = &queued.request.source {
                self.locate(id, nodes);
            }
            return Some(queued);
        };
        let is_command = matches!(queued.request.operation, Operation::Submit(..));
        let is_owed =
            route.and_then(|route| route.in_flight).is_some_and(|(earlier, _)| earlier != leader);
        if is_blocked || (is_command && is_owed) {
            Some(queued)
        } else if leader.node == here || matches!(queued.request.operation, Operation::Barrier) {
            self.serve(queued)
        } else {
            self.forward(leader, queued)
        }
    }
}
