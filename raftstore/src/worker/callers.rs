//! The callers that wait for the host. The host knows each only by a [`CallerId`], and this table maps
//! that id back to the responder or promise.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use consensus::host::Refusal;
use consensus::{CallerId, Index};
use crossbeam_channel::Sender;
use slab::Slab;

use crate::api::{Error, Promise};
use crate::node::Node;
use crate::node::replica::Replica;
use crate::node::request::Responder;

/// An empty table keeps its memory unless it has room for more callers than this.
const KEPT_PLACES: usize = 4096;

/// Someone who waits for an answer from the host.
pub(super) enum Waiter {
    /// A request, with the time of its arrival if it is in the sample that is timed.
    Request(Responder, Option<Instant>),
    Truncation(Arc<Replica>, Promise<Index>),
    /// A shutdown, which goes on once every worker has dropped its sender.
    Handover {
        _pending: Sender<()>,
    },
    /// A checkpoint of the journal, which goes on once every worker has dropped its guard.
    Checkpoint {
        _pending: wal::CheckpointGuard,
    },
}

/// The table of waiting callers, indexed by [`CallerId`].
#[derive(Default)]
pub(super) struct Callers {
    waiting: Slab<Waiter>,
    /// Requests that have succeeded in this turn. They are answered at the turn's end, so that their
    /// callers see everything that the turn has changed.
    succeeded: Vec<Responder>,
}

impl Callers {
    #[inline]
    pub(super) fn insert(&mut self, waiter: Waiter) -> CallerId {
        CallerId(self.waiting.insert(waiter) as u64)
    }

    #[inline]
    pub(super) fn take(&mut self, caller: CallerId) -> Waiter {
        self.waiting.remove(caller.0 as usize)
    }

    /// Removes a request, and returns its responder, with the time of its arrival if it is timed.
    #[inline]
    pub(super) fn take_request(&mut self, caller: CallerId) -> (Responder, Option<Instant>) {
        match self.take(caller) {
            Waiter::Request(responder, arrived) => (responder, arrived),
            _ => unreachable!("the host was given this caller with a request"),
        }
    }

    /// Gives a caller an answer that comes from the host itself, and not from a state machine.
    pub(super) fn answer(&mut self, node: &Node, caller: CallerId, result: Result<(), Refusal>) {
        // The host knows only that something has stopped. The node or the replica knows why.
        let explain = |refusal, running: Result<(), Error>| match (refusal, running) {
            (Refusal::Stopped, Err(reason)) => reason,
            (refusal, _) => Error::from_refusal(refusal),
        };
        match (self.take(caller), result) {
            (Waiter::Request(responder, _), Ok(())) => self.succeeded.push(responder),
            (Waiter::Request(responder, _), Err(refusal)) => {
                responder.respond(Err(explain(refusal, node.check_running())))
            }
            (Waiter::Truncation(replica, promise), Err(refusal)) => {
                promise.settle(Err(explain(refusal, replica.check_running())))
            }
            _ => {}
        }
    }

    pub(super) fn send_answers(&mut self) {
        self.succeeded.drain(..).for_each(|responder| responder.respond(Ok(Bytes::new())));
    }

    /// Frees the table's memory once a burst has passed.
    pub(super) fn shrink(&mut self) {
        if self.waiting.is_empty() && self.waiting.capacity() > KEPT_PLACES {
            self.waiting = Slab::new();
        }
    }
}
