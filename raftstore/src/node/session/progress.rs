//! How the sending of a session's commands is going.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use consensus::{Index, Sequence};

use crate::api::{Error, Promise};
use crate::node::budget::{Charge, REQUEST_BYTES};

/// The most that a session's answered commands may hold, of memory and of the budget, until it submits again.
const LINGERING_BYTES: u32 = 64 << 10;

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
    pub(super) in_flight: u32,
    /// One charge for all commands, so that most answers need not touch the budget.
    charge: Charge,
    /// How much of that is for commands that have been answered.
    spare_bytes: u32,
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
        Self {
            answered: Sequence(0),
            in_flight: 0,
            charge,
            spare_bytes: 0,
            setbacks: Box::default(),
        }
    }

    /// Charges a new command, or refuses it.
    pub(super) fn admit(&mut self, bytes: usize) -> Result<(), Error> {
        self.give_back_spare();
        self.charge.add(bytes)
    }

    /// Notes the answer to a command of `bytes`. Returns whether the answered commands should now be dropped.
    pub(super) fn note_answer(&mut self, sequence: Sequence, bytes: usize) -> bool {
        let overtakers = &mut self.setbacks.overtakers;
        if sequence.0 > self.answered.0 + 1 {
            overtakers.insert(sequence);
        } else {
            self.answered = sequence;
            while overtakers.remove(&Sequence(self.answered.0 + 1)) {
                self.answered.0 += 1;
            }
        }
        self.spare_bytes += (bytes + REQUEST_BYTES) as u32;
        let is_much = self.spare_bytes > LINGERING_BYTES;
        if is_much {
            self.give_back_spare();
        }
        is_much
    }

    /// Notes the end of an attempt. Returns whether the session's task now has something to send.
    pub(super) fn end_attempt(&mut self) -> bool {
        self.in_flight -= 1;
        if self.in_flight > 0 {
            return false;
        }
        self.give_back_spare();
        self.setbacks.failure.is_some() || self.setbacks.refusal.is_some()
    }

    /// Notes that the session has ended, and gives back its charge.
    pub(super) fn end(&mut self) {
        (self.setbacks.is_over, self.spare_bytes) = (true, 0);
        self.charge.shrink_to(0);
    }

    fn give_back_spare(&mut self) {
        // An answer may come after the session's end, when nothing is charged any more.
        let spare = std::mem::take(&mut self.spare_bytes) as usize;
        self.charge.shrink_to(self.charge.bytes().saturating_sub(spare));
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
            progress.note_answer(Sequence(sequence), 0);
            progress.answered.0
        });
        assert_eq!(answered, [1, 1, 1, 1, 4, 6]);
    }

    #[test]
    fn a_large_command_stops_counting_at_its_answer_while_a_later_one_still_waits() {
        let budget = Budget::new(32 << 20);
        let mut progress = Progress::new(Account::new(&budget, false).open_charge());
        [4 << 20, 100].into_iter().for_each(|bytes| progress.admit(bytes).unwrap());
        assert!(progress.note_answer(Sequence(1), 4 << 20));
        assert_eq!(budget.used(), 100 + REQUEST_BYTES);
    }
}
