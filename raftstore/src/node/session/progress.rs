//! How the sending of a session's commands is going.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use consensus::{Index, Sequence};

use crate::api::{Error, Promise};
use crate::node::budget::Charge;

/// The most that a session's answered commands may hold while it waits for its next one.
const LINGERING_BYTES: usize = 64 << 10;

/// Whoever waits for a command's reply.
#[derive(Debug)]
pub(super) enum Waiter {
    Bytes(Promise<Bytes>),
    Indexed(Promise<(Index, Bytes)>),
}

impl Waiter {
    pub(super) fn settle(self, index: Index, result: Result<Bytes, Error>) {
        match self {
            Self::Bytes(promise) => promise.settle(result),
            Self::Indexed(promise) => promise.settle(result.map(|reply| (index, reply))),
        }
    }
}

/// What every command and every answer changes. It is small, because it moves between cores.
pub(super) struct Progress {
    /// This command and all before it have been answered.
    pub(super) answered: Sequence,
    /// How many attempts are under way. A command has at most one.
    pub(super) in_flight: usize,
    /// One charge for all unanswered commands. It shrinks when a command is submitted and when the last one
    /// is answered, so that other answers need not touch the budget.
    pub(super) charge: Charge,
    pub(super) setbacks: Box<Setbacks>,
}

/// What changes only when something fails, is late, or ends.
#[derive(Default)]
pub(super) struct Setbacks {
    /// The commands that have been answered before an earlier one.
    overtakers: BTreeSet<Sequence>,
    /// Why an attempt has failed. While this is set, nothing is sent.
    pub(super) failure: Option<Error>,
    /// The commands that wait to be sent.
    pub(super) held: BTreeMap<Sequence, Waiter>,
    /// The commands of which some attempt has had an unknown outcome.
    pub(super) doubted: BTreeSet<Sequence>,
    /// Why the session takes no more commands.
    pub(super) refusal: Option<Error>,
    /// Who waits for the session to close.
    pub(super) closer: Option<Promise<()>>,
    pub(super) is_over: bool,
}

impl Progress {
    pub(super) fn new(charge: Charge) -> Self {
        Self { answered: Sequence(0), in_flight: 0, charge, setbacks: Box::default() }
    }

    /// Notes that a command has been answered.
    pub(super) fn note_answer(&mut self, sequence: Sequence) {
        let overtakers = &mut self.setbacks.overtakers;
        if sequence.0 > self.answered.0 + 1 {
            overtakers.insert(sequence);
            return;
        }
        self.answered = sequence;
        while overtakers.remove(&Sequence(self.answered.0 + 1)) {
            self.answered.0 += 1;
        }
    }

    /// Notes the end of an attempt. Returns whether the session's task now has something to send, or memory
    /// to free.
    pub(super) fn end_attempt(&mut self) -> bool {
        self.in_flight -= 1;
        if self.in_flight > 0 {
            return false;
        }
        let (Setbacks { failure, refusal, .. }, bytes) = (&*self.setbacks, self.charge.bytes());
        if failure.is_none() {
            self.charge.shrink_to(0);
        }
        failure.is_some() || refusal.is_some() || bytes > LINGERING_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::budget::{Account, Budget};

    #[test]
    fn a_command_counts_as_answered_only_once_all_before_it_are() {
        let mut progress = Progress::new(Account::new(&Budget::new(0), false).open_charge());
        let answered = [1, 3, 4, 6, 2, 5].map(|sequence| {
            progress.note_answer(Sequence(sequence));
            progress.answered.0
        });
        assert_eq!(answered, [1, 1, 1, 1, 4, 6]);
    }
}
