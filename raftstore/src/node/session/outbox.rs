//! The commands that a session may have to send again.

use std::collections::VecDeque;

use bytes::Bytes;
use consensus::Sequence;

/// A session's latest commands, in order. Those who submit drop the answered ones, since memory is freed
/// much faster by the thread that allocated it.
#[derive(Default)]
pub(super) struct Outbox {
    commands: VecDeque<Bytes>,
    /// The command before the first in `commands`.
    dropped: Sequence,
}

impl Outbox {
    /// The number that the next command gets.
    pub(super) fn next(&self) -> Sequence {
        Sequence(self.dropped.0 + self.commands.len() as u64 + 1)
    }

    pub(super) fn push(&mut self, command: Bytes) {
        self.commands.push_back(command);
    }

    /// A command that has not been answered.
    pub(super) fn get(&self, sequence: Sequence) -> &Bytes {
        &self.commands[(sequence.0 - self.dropped.0 - 1) as usize]
    }

    /// Drops the commands up to `answered`.
    pub(super) fn trim(&mut self, answered: Sequence) {
        self.commands.drain(..(answered.0 - self.dropped.0) as usize);
        self.dropped = answered;
    }
}
