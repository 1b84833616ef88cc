//! The batch of commands that a thread is gathering for a state machine.
//!
//! A command keeps its bytes alive through a counted reference to their buffer, and all commands of a
//! block share one buffer. So the [`Command`] values here are overwritten in place and keep that
//! reference, which saves two changes of the count for each command.

use std::ops::Range;

use bytes::Bytes;

use crate::api::{Command, Logged};

/// A list of commands whose elements are reused from one batch to the next.
#[derive(Default)]
pub(super) struct Commands {
    places: Vec<Command>,
    /// The range of `places` that holds commands which have not been applied.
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

    /// The command that was added last.
    #[inline]
    pub(super) fn last(&mut self) -> &mut Command {
        &mut self.places[self.pending.end - 1]
    }

    pub(super) fn pending(&self) -> &[Command] {
        &self.places[self.pending.clone()]
    }

    /// Marks the first `count` pending commands as applied.
    #[inline]
    pub(super) fn advance(&mut self, count: usize) {
        self.pending.start += count;
        if self.pending.is_empty() {
            self.pending = 0..0;
        }
    }

    /// Drops the commands, so that they keep no buffer in memory.
    pub(super) fn release(&mut self) {
        self.places.clear();
    }
}
