//! Whoever waits for the host, under the ids that the host knows them by.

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

/// So few places are not worth giving back.
const KEPT_PLACES: usize = 4096;

pub(super) enum Waiter {
    /// With the time of its arrival, if it is in the sample that is timed.
    Request(Responder, Option<Instant>),
    Truncation(Arc<Replica>, Promise<Index>),
    /// A shutdown and a checkpoint go on once these have been dropped.
    Handover {
        _pending: Sender<()>,
    },
    Checkpoint {
        _pending: wal::CheckpointGuard,
    },
}

#[derive(Default)]
pub(super) struct Callers {
    waiting: Slab<Waiter>,
    /// Successes wait for the turn's end, so that their callers see all that it has changed.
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

    /// The responder of a request, and when that arrived if it is timed.
    #[inline]
    pub(super) fn take_request(&mut self, caller: CallerId) -> (Responder, Option<Instant>) {
        match self.take(caller) {
            Waiter::Request(responder, arrived) => (responder, arrived),
            _ => unreachable!("the host was given this caller with a request"),
        }
    }

    /// Gives a caller the host's own answer.
    pub(super) fn answer(&mut self, node: &Node, caller: CallerId, result: Result<(), Refusal>) {
        // The host knows only that something has stopped, and not why.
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

    pub(super) fn shrink(&mut self) {
        if self.waiting.is_empty() && self.waiting.capacity() > KEPT_PLACES {
            self.waiting = Slab::new();
        }
    }
}
