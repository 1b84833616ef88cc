//! A request on its way from a handle or a peer to a worker, and the responder that carries its answer
//! back.

use std::time::Duration;

use bytes::Bytes;
use consensus::host::{Operation, Source};
use consensus::{LinkId, NodeId, PartitionId, Ticket};
use crossbeam_channel::Sender;

use super::batch::ResultSlot;
use super::budget::Charge;
use super::input::Input;
use crate::api::{Error, Promise};
use crate::format::call::Outcome;

/// A call that needs the partition's leader.
#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) partition: PartitionId,
    pub(crate) operation: Operation,
    pub(crate) source: Source,
    /// How long the request may wait for a leader to take it.
    pub(crate) timeout: Duration,
    pub(crate) responder: Responder,
}

/// Answers one request, and holds the request's share of the budget until then. If the responder is
/// dropped instead, the caller gets `OutcomeUnknown`.
#[derive(Debug)]
pub(crate) struct Responder {
    pub(crate) caller: Caller,
    /// This is `None` for a command that is still charged to its batch.
    pub(crate) charge: Option<Charge>,
}

/// Who waits for a request's answer.
#[derive(Debug)]
pub(crate) enum Caller {
    /// A local call that resolves to the state machine's reply.
    WantsBytes(Promise<Bytes>),
    /// A local call that resolves to `()`.
    WantsNothing(Promise<()>),
    /// One command of a local batch.
    InBatch(ResultSlot),
    /// A peer that has forwarded the request.
    Peer(Box<PeerCaller>),
}

impl Responder {
    pub(crate) fn new(caller: Caller, charge: Charge) -> Self {
        Self { caller, charge: Some(charge) }
    }
    pub(crate) fn respond(self, result: Result<Bytes, Error>) {
        // Free the budget before answering, so that the caller's next request finds the room.
        drop(self.charge);
        match self.caller {
            Caller::WantsBytes(promise) => promise.settle(result),
            Caller::WantsNothing(promise) => promise.settle(result.map(drop)),
            Caller::InBatch(slot) => slot.settle(result),
            Caller::Peer(peer) => peer
                .answer(result.map_or_else(|error| Outcome::Failed(error.into()), Outcome::Done)),
        }
    }
}

/// Where a forwarded request came from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReturnAddress {
    pub(crate) peer: NodeId,
    pub(crate) link: LinkId,
    pub(crate) partition: PartitionId,
    pub(crate) ticket: Ticket,
    /// Whether the request is a query. A query changes nothing, so its reply can still be replaced by a
    /// refusal.
    pub(crate) is_query: bool,
}

/// The answer to a forwarded request, to be sent back on the link that it came by.
pub(crate) struct Answer(pub(crate) ReturnAddress, pub(crate) Outcome);

/// The way back to the node that forwarded a request. Answers go through the worker, which puts
/// those of one turn in one frame.
#[derive(Debug)]
pub(crate) struct PeerCaller {
    pub(crate) worker: Sender<Input>,
    /// The answer takes the address, so that the drop sends no second answer.
    pub(crate) address: Option<ReturnAddress>,
}

impl PeerCaller {
    pub(crate) fn answer(mut self, outcome: Outcome) {
        self.send(outcome);
    }

    fn send(&mut self, outcome: Outcome) {
        if let Some(address) = self.address.take() {
            // If the worker has stopped, the node's links have ended too, and that tells the peer.
            let _ = self.worker.send(Input::Answer(Box::new(Answer(address, outcome))));
        }
    }
}

impl Drop for PeerCaller {
    fn drop(&mut self) {
        self.send(Outcome::Failed(Error::OutcomeUnknown.into()));
    }
}
