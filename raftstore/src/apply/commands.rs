//! The commands of the batch that a thread is gathering for a state machine.
//!
//! A command keeps its bytes alive by a reference to their buffer. The commands of a block all have
//! the same buffer, so the places here are used again, and keep that reference from one to the next.

use std::ops::Range;

use bytes::Bytes;

use crate::api::{Command, Logged};

#[derive(Default)]
pub(super) struct Commands {
    places: Vec<Command>,
    /// The places that hold commands which have not been applied.
    pending: Range<usize>,
}

impl Commands {
    /// Adds the command that is at `span` of `buffer`.
    #[inline]
    pub(super) fn push(&mut self, logged: Logged, buffer: &Bytes, span: Range<usize>) {
        match self.places.get_mut(self.pending.end) {
            Some(place) => place.refill(logged, buffer, span),
            None => self.places.push(Command::logged(logged, buffer.clone(), span)),
        }
        self.pending.end += 1;
    }

    pub(super) fn pending(&self) -> &[Command] {
        &self.places[self.pending.clone()]
    }

    /// The first `count` commands have been applied.
    #[inline]
    pub(super) fn advance(&mut self, count: usize) {
        self.pending.start += count;
        if self.pending.is_empty() {
            self.pending = 0..0;
        }
    }

    /// Lets go of every buffer.
    pub(super) fn release(&mut self) {
        self.places.clear();
    }
}
