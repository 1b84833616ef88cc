//! A request on its way from a handle or a peer to a worker, and the responder that carries its answer
//! back.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use consensus::host::{Operation, Source};
use consensus::{Index, LinkId, NodeId, PartitionId, Ticket};
use crossbeam_channel::Sender;

use super::batch::ResultSlot;
use super::budget::Charge;
use super::input::Input;
use super::session::SessionCaller;
use crate::api::{Error, Promise, StateMachine};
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
    /// This is `None` for a command that is charged to its batch or its session.
    pub(crate) charge: Option<Charge>,
}

/// Who waits for a request's answer.
#[derive(Debug)]
pub(crate) enum Caller {
    /// A local call that resolves to the state machine's reply.
    WantsBytes(Promise<Bytes>),
    /// A local call that resolves to `()`.
    WantsNothing(Promise<()>),
    /// A local call that resolves to an index and the state machine's reply.
    WantsIndexed(Promise<(Index, Bytes)>),
    /// A local call that resolves to the applied index.
    WantsIndex(Promise<Index>),
    /// A local call that looks at the state machine itself.
    Reads(Box<dyn Reader>),
    /// One command of a local session.
    InSession(SessionCaller),
    /// One command of a local batch.
    InBatch(ResultSlot),
    /// A peer that has forwarded the request.
    Peer(Box<PeerCaller>),
}

/// A user's function that reads a state machine, with the promise of its result.
pub(crate) trait Reader: Send {
    fn read(self: Box<Self>, machine: Result<&dyn StateMachine, Error>);

    fn is_abandoned(&self) -> bool;
}

impl fmt::Debug for dyn Reader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a reader")
    }
}

impl Responder {
    pub(crate) fn new(caller: Caller, charge: Charge) -> Self {
        Self { caller, charge: Some(charge) }
    }

    /// Answers with a result that is not that of a log entry.
    pub(crate) fn respond(self, result: Result<Bytes, Error>) {
        self.respond_at(Index(0), result);
    }

    /// Answers with the result of the entry at `index`.
    #[inline]
    pub(crate) fn respond_at(self, index: Index, result: Result<Bytes, Error>) {
        // Free the budget before answering, so that the caller's next request finds the room.
        drop(self.charge);
        match self.caller {
            Caller::WantsBytes(promise) => promise.settle(result),
            Caller::WantsNothing(promise) => promise.settle(result.map(drop)),
            Caller::WantsIndexed(promise) => promise.settle(result.map(|reply| (index, reply))),
            Caller::WantsIndex(promise) => promise.settle(result.map(|_| index)),
            Caller::Reads(reader) => reader.read(Err(result.err().unwrap_or(Error::NotLocal))),
            Caller::InSession(caller) => caller.answer(index, result),
            Caller::InBatch(slot) => slot.settle(result),
            Caller::Peer(peer) => peer.answer(match result {
                Ok(reply) if index == Index(0) => Outcome::Done(reply),
                Ok(reply) => Outcome::Applied(index.0, reply),
                Err(error) => Outcome::Failed(error.into()),
            }),
        }
    }

    /// Answers a caller who has waited for `machine` to get far enough. It has applied `index`.
    pub(crate) fn show(self, index: Index, machine: &dyn StateMachine) {
        match self.caller {
            Caller::Reads(reader) => reader.read(Ok(machine)),
            _ => self.respond_at(index, Ok(Bytes::new())),
        }
    }

    /// Whether a caller who waits for an index has given up.
    pub(crate) fn is_abandoned(&self) -> bool {
        match &self.caller {
            Caller::WantsIndex(promise) => promise.is_abandoned(),
            Caller::Reads(reader) => reader.is_abandoned(),
            _ => false,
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
