//! Requests that cross a link: sending them, taking them in, and their answers.
//!
//! Once a command is on the wire only the leader's own answer shows that it was not applied. If the
//! link ends first its outcome is unknown, and it is never sent again.

use std::time::Duration;

use consensus::{Header, LinkId, Ticket};

use super::Worker;
use super::routing::{Leader, Queued};
use crate::format::call::{Call, CallBody, Outcome, Whereabouts, WireOperation};
use crate::request::{
    Answer, Caller, Operation, PeerCaller, Request, Responder, ReturnAddress, Source,
};
use crate::snapshot::Content;
use crate::{Error, MAX_BYTES, NodeId, PartitionId, Term};

impl Worker {
    /// Gives the request back if there is no link to the leader, or no room on it.
    pub(super) fn forward(&mut self, leader: Leader, queued: Queued) -> Option<Queued> {
        let operation = self
            .outbound
            .link(leader.node)
            .filter(|link| !link.is_congested())
            .and_then(|_| WireOperation::of(&queued.request.operation));
        let Some(operation) = operation else {
            return Some(queued);
        };
        let id = queued.request.partition;
        if matches!(operation, WireOperation::Submit { .. }) {
            self.router.routes.entry(id).or_default().in_flight.get_or_insert((leader, 0)).1 += 1;
        }
        let timeout_ms = (queued.deadline - self.now).as_millis() as u64;
        let ask =
            CallBody::Ask { ticket: queued.ticket.0, term: leader.term.0, timeout_ms, operation };
        self.outbound.call(leader.node, Call::new(id, ask));
        self.router.forwarded.insert(queued.ticket, (leader, queued));
        None
    }

    /// Asks `nodes` who leads, at most once a heartbeat.
    pub(super) fn locate(&mut self, id: PartitionId, nodes: &[NodeId]) {
        let route = self.router.routes.entry(id).or_default();
        if self.now >= route.next_locate {
            route.next_locate = self.now + self.node.config.heartbeat;
            if nodes.iter().all(|&node| node == self.node.id()) {
                route.exists = Some(false);
            }
            nodes
                .iter()
                .for_each(|&node| self.outbound.call(node, Call::new(id, CallBody::Locate)));
        }
    }

    /// Sends a peer's request back undone.
    pub(super) fn redirect(&self, request: Request) {
        if let Caller::Peer(caller) = request.responder.caller {
            caller.answer(Outcome::Redirected(self.whereabouts(request.partition)));
        }
    }

    pub(super) fn on_call(&mut self, peer: NodeId, link: LinkId, call: Call) {
        let id = PartitionId(call.partition);
        match call.body {
            CallBody::Ask { ticket, term, timeout_ms, operation } => {
                let is_query = matches!(operation, WireOperation::Query(_));
                let address =
                    ReturnAddress { peer, link, partition: id, ticket: Ticket(ticket), is_query };
                self.on_ask(
                    address,
                    Term(term),
                    Duration::from_millis(timeout_ms),
                    operation.into(),
                );
            }
            CallBody::Answer { ticket, outcome } => self.on_answer(peer, Ticket(ticket), outcome),
            CallBody::Locate => {
                self.outbound.call(peer, Call::new(id, CallBody::Located(self.whereabouts(id))))
            }
            CallBody::Located(whereabouts) => {
                self.learn(id, whereabouts);
                self.retry_parked(id);
            }
            CallBody::Snapshot(offer, data) => match offer.open() {
                Ok((header, meta)) => self.receive_snapshot(
                    peer,
                    link,
                    Header { group: id, ..header },
                    meta,
                    Content::Inline(data),
                ),
                Err(error) => tracing::warn!(%peer, "a snapshot is refused: {error}"),
            },
        }
    }

    /// A reply can be far larger than its query, so it is refused rather than end a link that is full.
    pub(super) fn send_answer(&mut self, Answer(address, mut outcome): Answer) {
        let Some(link) = self.outbound.link(address.peer).filter(|link| link.id() == address.link)
        else {
            return;
        };
        if address.is_query && link.is_congested() && matches!(outcome, Outcome::Done(_)) {
            outcome = Outcome::Failed(Error::Overloaded.into());
        }
        let answer = CallBody::Answer { ticket: address.ticket.0, outcome };
        self.outbound.call(address.peer, Call::new(address.partition, answer));
    }

    fn on_ask(
        &mut self,
        address: ReturnAddress,
        term: Term,
        timeout: Duration,
        operation: Operation,
    ) {
        let partition = address.partition;
        let caller = PeerCaller { worker: self.mailbox().sender.clone(), address: Some(address) };
        let Some(hosted) = self.hosted.get(&partition) else {
            return caller.answer(Outcome::Redirected(Whereabouts::NoReplica));
        };
        let bytes = operation.bytes();
        let charge = if bytes > MAX_BYTES {
            Err(Error::TooLarge(bytes))
        } else {
            hosted.replica.account.charge(bytes)
        };
        match charge {
            Err(error) => caller.answer(Outcome::Failed(error.into())),
            Ok(charge) => {
                let responder = Responder { caller: Caller::Peer(Box::new(caller)), charge };
                self.requests.push(Request {
                    partition,
                    operation,
                    source: Source::Peer(term),
                    timeout,
                    responder,
                });
            }
        }
    }

    fn on_answer(&mut self, peer: NodeId, ticket: Ticket, outcome: Outcome) {
        if self.router.forwarded.get(&ticket).is_none_or(|(leader, _)| leader.node != peer) {
            return;
        }
        let (leader, queued) = self.end_forward(ticket);
        let id = queued.request.partition;
        match outcome {
            Outcome::Done(reply) => queued.request.responder.respond(Ok(reply)),
            Outcome::Failed(error) => queued.request.responder.respond(Err(error.into())),
            Outcome::Redirected(whereabouts) => {
                let route = self.router.routes.entry(id).or_default();
                route.lapsed = route.lapsed.max(leader.term);
                self.learn(id, whereabouts);
                self.park(queued);
            }
        }
        if self.router.routes.get(&id).is_some_and(|route| route.in_flight.is_none()) {
            self.retry_parked(id);
        }
    }

    /// The link to `peer` has ended. A query can be asked again; nothing else can.
    pub(super) fn give_up_forwarded(&mut self, peer: NodeId) {
        let lost = self.router.forwarded.iter().filter(|(_, (leader, _))| leader.node == peer);
        let mut lost: Vec<_> = lost.map(|(ticket, _)| *ticket).collect();
        lost.sort_unstable();
        for ticket in lost {
            let (_, queued) = self.end_forward(ticket);
            match queued.request.operation {
                Operation::Query(_) => self.park(queued),
                _ => queued.request.responder.respond(Err(Error::OutcomeUnknown)),
            }
        }
    }

    fn end_forward(&mut self, ticket: Ticket) -> (Leader, Queued) {
        let (leader, queued) =
            self.router.forwarded.remove(&ticket).expect("the request was forwarded");
        if matches!(queued.request.operation, Operation::Submit(..))
            && let Some(route) = self.router.routes.get_mut(&queued.request.partition)
        {
            route.in_flight = route
                .in_flight
                .map(|(leader, count)| (leader, count - 1))
                .filter(|(_, count)| *count > 0);
        }
        (leader, queued)
    }

    fn whereabouts(&self, id: PartitionId) -> Whereabouts {
        match self.hosted.get(&id).map(|hosted| (hosted.leader, hosted.term)) {
            None => Whereabouts::NoReplica,
            Some((None, _)) => Whereabouts::NoLeader,
            Some((Some(leader), term)) => Whereabouts::Leader { node: leader.0, term: term.0 },
        }
    }

    fn learn(&mut self, id: PartitionId, whereabouts: Whereabouts) {
        let Some(route) = self.router.routes.get_mut(&id) else {
            return;
        };
        route.exists =
            Some(route.exists == Some(true) || !matches!(whereabouts, Whereabouts::NoReplica));
        if let Whereabouts::Leader { node, term } = whereabouts
            && route.hint.is_none_or(|hint| hint.term < Term(term))
        {
            route.hint = Some(Leader { node: NodeId(node), term: Term(term) });
        }
    }
}
