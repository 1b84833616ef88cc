//! A call that needs a leader, on its way from a handle to its answer.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use consensus::{LinkId, Ticket};
use crossbeam_channel::Sender;

use crate::budget::Charge;
use crate::format::call::Outcome;
use crate::partition::Promise;
use crate::worker::Input;
use crate::{Error, MemberChange, NodeId, PartitionId, RequestId, Term};

#[derive(Debug)]
pub(crate) enum Operation {
    Submit(Bytes, Option<RequestId>),
    Query(Bytes),
    /// Done by the local replica, which asks the leader only for an index.
    Barrier,
    ChangeMembers(Vec<MemberChange>),
    Transfer(NodeId),
}

impl Operation {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Submit(bytes, _) | Self::Query(bytes) => bytes.len(),
            Self::ChangeMembers(changes) => size_of_val(&changes[..]),
            Self::Barrier | Self::Transfer(_) => 0,
        }
    }
}

/// Where a request came from, which decides where it may go.
#[derive(Debug)]
pub(crate) enum Source {
    /// The handle of a replica on this node.
    Local,
    /// A remote handle, with the nodes to ask.
    Remote(Arc<[NodeId]>),
    /// A peer that takes this node for the leader of this term. It is never forwarded again.
    Peer(Term),
}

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
    pub(crate) charge: Charge,
}

#[derive(Debug)]
pub(crate) enum Caller {
    WantsBytes(Promise<Bytes>),
    WantsNothing(Promise<()>),
    Peer(Box<PeerCaller>),
}

impl Responder {
    pub(crate) fn respond(self, result: Result<Bytes, Error>) {
        // The room is free before the caller can react, so its next request finds it.
        drop(self.charge);
        match self.caller {
            Caller::WantsBytes(promise) => promise.settle(result),
            Caller::WantsNothing(promise) => promise.settle(result.map(drop)),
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
            let _ = self.worker.send(Input::Answer(Answer(address, outcome)));
        }
    }
}

impl Drop for PeerCaller {
    fn drop(&mut self) {
        self.send(Outcome::Failed(Error::OutcomeUnknown.into()));
    }
}
