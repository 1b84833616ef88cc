//! A call that needs a leader, on its way from a handle to its answer.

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

#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) partition: PartitionId,
    pub(crate) operation: Operation,
    pub(crate) source: Source,
    /// How long it may wait for a leader.
    pub(crate) timeout: Duration,
    pub(crate) responder: Responder,
}

/// Answers one request, and holds its share of the budget until then. If it is dropped, the answer
/// is that the outcome is unknown.
#[derive(Debug)]
pub(crate) struct Responder {
    pub(crate) caller: Caller,
    /// A command of a batch has none while its batch pays for it.
    pub(crate) charge: Option<Charge>,
}

#[derive(Debug)]
pub(crate) enum Caller {
    WantsBytes(Promise<Bytes>),
    WantsNothing(Promise<()>),
    InBatch(ResultSlot),
    Peer(Box<PeerCaller>),
}

impl Responder {
    pub(crate) fn new(caller: Caller, charge: Charge) -> Self {
        Self { caller, charge: Some(charge) }
    }
    pub(crate) fn respond(self, result: Result<Bytes, Error>) {
        // The room is free before the caller can react, so its next request finds it.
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
    /// The request changes nothing, so its reply can still be turned into a refusal.
    pub(crate) is_query: bool,
}

/// The answer to a forwarded request, to be sent back on the link that it came by.
pub(crate) struct Answer(pub(crate) ReturnAddress, pub(crate) Outcome);

/// The way back to the node that forwarded a request. Answers go through the worker, which puts
/// those of one turn in one frame.
#[derive(Debug)]
pub(crate) struct PeerCaller {
    pub(crate) worker: Sender<Input>,
    /// Taken by the answer.
    pub(crate) address: Option<ReturnAddress>,
}

impl PeerCaller {
    pub(crate) fn answer(mut self, outcome: Outcome) {
        self.send(outcome);
    }

    fn send(&mut self, outcome: Outcome) {
        if let Some(address) = self.address.take() {
            // A worker that has stopped has no links either, and the peer learns from that.
            let _ = self.worker.send(Input::Answer(Box::new(Answer(address, outcome))));
        }
    }
}

impl Drop for PeerCaller {
    fn drop(&mut self) {
        self.send(Outcome::Failed(Error::OutcomeUnknown.into()));
    }
}
