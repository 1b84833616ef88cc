//! The commands that a session may have to send again.

use std::collections::VecDeque;

use bytes::Bytes;
use consensus::Sequence;

use crate::node::budget::REQUEST_BYTES;

/// A session's latest commands, in order. Those who submit drop the answered ones, since memory is freed
/// much faster by the thread that allocated it.
#[derive(Default)]
pub(super) struct Outbox {
    /// Each command, with what `charged` was before it.
    commands: VecDeque<(Bytes, usize)>,
    /// The command before the first in `commands`.
    dropped: Sequence,
    /// What all commands so far have been charged.
    charged: usize,
}

impl Outbox {
    /// The number that the next command gets.
    pub(super) fn next(&self) -> Sequence {
        Sequence(self.dropped.0 + self.commands.len() as u64 + 1)
    }

    /// What the commands after `answered` have been charged.
    pub(super) fn charged_after(&self, answered: Sequence) -> usize {
        let first = self.commands.get((answered.0 - self.dropped.0) as usize);
        first.map_or(0, |(_, before)| self.charged - before)
    }

    pub(super) fn push(&mut self, command: Bytes) {
        let before = self.charged;
        self.charged += command.len() + REQUEST_BYTES;
        self.commands.push_back((command, before));
    }

    /// A command that has not been answered.
    pub(super) fn get(&self, sequence: Sequence) -> &Bytes {
        &self.commands[(sequence.0 - self.dropped.0 - 1) as usize].0
    }

    /// Drops the commands up to `answered`.
    pub(super) fn trim(&mut self, answered: Sequence) {
        self.commands.drain(..(answered.0 - self.dropped.0) as usize);
        self.dropped = answered;
    }
}
