//! Handles *calls*, which are what peers send outside Raft: forwarded requests and their answers,
//! questions about who leads, inline snapshots and errands.

use std::time::Duration;

use consensus::host::{LeaderHint, Operation, Source};
use consensus::{Header, Index, PartitionId, Term, Ticket};

use super::Worker;
use crate::format::call::{Call, CallBody, Outcome};
use crate::node::errands::{Incoming, ReplyTo};
use crate::node::input::Arrival;
use crate::node::request::{Caller, PeerCaller, Request, Responder, ReturnAddress};
use crate::snapshot::Content;

impl Worker {
    pub(super) fn on_call(&mut self, arrival: &Arrival, call: Call) {
        let (&Arrival { peer, link, .. }, partition) = (arrival, PartitionId(call.partition));
        match call.body {
            CallBody::Ask { ticket, term, timeout_ms, operation } => {
                let operation = Operation::from(operation);
                let is_query = matches!(operation, Operation::Query(_));
                let address =
                    ReturnAddress { peer, link, partition, ticket: Ticket(ticket), is_query };
                self.on_ask(address, Term(term), Duration::from_millis(timeout_ms), operation);
            }
            CallBody::Answer { ticket, outcome } => {
                let (index, result) = match outcome {
                    Outcome::Redirected(place) => {
                        return self.host.on_redirect(peer, Ticket(ticket), place.into());
                    }
                    Outcome::Done(reply) => (0, Ok(reply)),
                    Outcome::Applied(index, reply) => (index, Ok(reply)),
                    Outcome::Failed(error) => (0, Err(error.into())),
                };
                if let Some(caller) = self.host.on_answer(peer, Ticket(ticket)) {
                    self.callers.take_request(caller).0.respond_at(Index(index), result);
                }
            }
            CallBody::Locate => {
                let located = CallBody::Located(self.host.leader_hint(partition).into());
                self.outbound.call(peer, Call::new(partition, located), false);
            }
            CallBody::Located(leader_hint) => self.host.on_located(partition, leader_hint.into()),
            CallBody::AwaitCommit(index) => self.host.await_commit(partition, Index(index)),
            CallBody::Errand { ticket, errand } => {
                let link =
                    self.outbound.link(peer).expect("the call came by the current link").clone();
                let reply_to = ReplyTo::Peer { link, ticket, _arrival: arrival.clone() };
                self.node.errands.deliver(Incoming::Errand(partition, *errand, reply_to));
            }
            CallBody::ErrandReply { ticket, reply } => self.node.errands.on_reply(ticket, *reply),
            CallBody::Snapshot(offer, data) => match offer.open() {
                Ok((header, meta)) => {
                    let header = Header { group: partition, ..header };
                    self.host.receive_snapshot(peer, header, meta, Content::Inline(data));
                }
                Err(error) => tracing::warn!(%peer, "a snapshot is refused: {error}"),
            },
        }
    }

    /// Takes a request that a peer has forwarded in the belief that this node leads in `term`. The
    /// request is charged to its partition's account here, as a local one would be.
    fn on_ask(
        &mut self,
        address: ReturnAddress,
        term: Term,
        timeout: Duration,
        operation: Operation,
    ) {
        let partition = address.partition;
        let caller = PeerCaller { worker: self.mailbox().sender.clone(), address: Some(address) };
        let Some(slot) = self.host.running(partition) else {
            return caller.answer(Outcome::Redirected(LeaderHint::NoReplica.into()));
        };
        match self.replicas[slot].account().charge(operation.bytes()) {
            Err(error) => caller.answer(Outcome::Failed(error.into())),
            Ok(charge) => {
                let responder = Responder::new(Caller::Peer(Box::new(caller)), charge);
                self.request(Request {
                    partition,
                    operation,
                    source: Source::Peer(term),
                    timeout,
                    responder,
                });
            }
        }
    }
}
