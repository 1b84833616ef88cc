//! The commands of one `submit_batch` call, which share one promise.
//!
//! A batch reaches each of its workers as one input, and is charged to that worker's budget in one
//! step. Each command writes its result into a shared list. The list goes to the caller when the last
//! reference to it is dropped.

use std::sync::Arc;

use bytes::Bytes;
use consensus::PartitionId;
use parking_lot::Mutex;

use super::Node;
use super::budget::{Budget, REQUEST_BYTES};
use super::input::Input;
use super::mailbox::Mailbox;
use crate::api::{Error, MAX_BATCH_COMMANDS, MAX_BYTES, Promise};

type Results = Vec<Result<Bytes, Error>>;

/// The results of a batch so far, which are sent to the caller on drop. Each starts as
/// `OutcomeUnknown`, and stays so if its command is never answered.
#[derive(Debug)]
struct BatchResults {
    results: Mutex<Results>,
    promise: Option<Promise<Results>>,
}

impl Drop for BatchResults {
    fn drop(&mut self) {
        let results = std::mem::take(self.results.get_mut());
        self.promise
            .take()
            .into_iter()
            .zip([results])
            .for_each(|(promise, it)| promise.settle(Ok(it)));
    }
}

/// What a batch's commands for one worker share: the budget that pays for them, and the list of
/// results.
#[derive(Debug)]
struct BatchCharge {
    budget: Arc<Budget>,
    batch_results: Arc<BatchResults>,
}

/// The commands of one batch that are for one worker, each with its position in the whole batch.
pub(crate) struct Batch {
    charge: Arc<BatchCharge>,
    commands: Vec<(PartitionId, Bytes, u32)>,
}

impl Batch {
    /// Splits the commands by worker and queues them. If the batch is over a limit, or any of its
    /// workers has no room, no command is queued.
    pub(crate) fn submit(
        node: &Node,
        commands: impl Iterator<Item = (PartitionId, Bytes)>,
        promise: Promise<Results>,
    ) -> Result<(), Error> {
        let mailboxes = &node.peers.mailboxes;
        let expected = commands.size_hint().0.min(MAX_BATCH_COMMANDS).div_ceil(node.config.workers);
        let mut parts: Vec<_> =
            mailboxes.iter().map(|_| (Vec::with_capacity(expected), 0)).collect();
        let (mut count, mut bytes) = (0, 0);
        for (id, command) in commands {
            if count == MAX_BATCH_COMMANDS {
                return Err(Error::TooManyCommands);
            }
            let (part, weight) = &mut parts[mailboxes.position_of(id)];
            *weight += command.len() + REQUEST_BYTES;
            bytes += command.len();
            part.push((id, command, count as u32));
            count += 1;
        }
        if bytes > MAX_BYTES {
            return Err(Error::TooLarge(bytes));
        }
        let parts = mailboxes.iter().zip(parts).filter(|(_, (part, _))| !part.is_empty());
        let parts: Vec<_> = parts.collect();
        let is_reserved = |id| node.replica(id).is_some_and(|replica| replica.reserved);
        let is_admitted = |mailbox: &Mailbox, part: &[(PartitionId, Bytes, u32)]| {
            mailbox.budget.has_room()
                || (mailbox.budget.has_reserve() && part.iter().all(|(id, ..)| is_reserved(*id)))
        };
        if !parts.iter().all(|(mailbox, (part, _))| is_admitted(mailbox, part)) {
            return Err(Error::Overloaded);
        }
        let results = Mutex::new((0..count).map(|_| Err(Error::OutcomeUnknown)).collect());
        let batch_results = Arc::new(BatchResults { results, promise: Some(promise) });
        for (mailbox, (commands, weight)) in parts {
            mailbox.budget.take(weight);
            let (budget, batch_results) = (Arc::clone(&mailbox.budget), Arc::clone(&batch_results));
            let charge = Arc::new(BatchCharge { budget, batch_results });
            mailbox.send(Input::Batch(Self { charge, commands }));
        }
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.commands.len()
    }

    pub(crate) fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.commands.iter().map(|(id, ..)| *id)
    }

    /// Yields each command in order, with the slot for its result.
    pub(crate) fn into_commands(self) -> impl Iterator<Item = (PartitionId, Bytes, ResultSlot)> {
        self.commands.into_iter().map(move |(id, command, position)| {
            let weight = (command.len() + REQUEST_BYTES) as u32;
            (id, command, ResultSlot { charge: Arc::clone(&self.charge), position, weight })
        })
    }
}

/// The place for one command's result. The slot holds the command's share of the worker's budget, and
/// gives it back on drop.
#[derive(Debug)]
pub(crate) struct ResultSlot {
    charge: Arc<BatchCharge>,
    position: u32,
    weight: u32,
}

impl ResultSlot {
    pub(crate) fn settle(self, result: Result<Bytes, Error>) {
        self.charge.batch_results.results.lock()[self.position as usize] = result;
    }

    /// Gives the command's share of the budget back early, so that its partition's account can be
    /// charged instead.
    pub(crate) fn release_charge(&mut self) {
        self.charge.budget.give_back(std::mem::take(&mut self.weight) as usize);
    }
}

impl Drop for ResultSlot {
    fn drop(&mut self) {
        self.release_charge();
    }
}
