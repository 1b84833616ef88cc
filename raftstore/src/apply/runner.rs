//! Runs a replica's tasks on its state machine, and contains whatever that does wrong.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use consensus::{
    Admission, Elapsed, Entry, Membership, Payload, Position, Receipt, RequestTable, Timestamp,
};

use super::Task;
use super::ownership::owner_mark;
use crate::format::stored;
use crate::machine::{BATCH_REPLY_BYTES, apply_some};
use crate::replica::Replica;
use crate::request::Responder;
use crate::snapshot::Frozen;
use crate::worker::Ending;
use crate::{
    BoxError, Command, Error, Event, Index, MAX_BYTES, Member, ReceiptChange, StateMachine,
};

/// How many tasks a replica runs before others have their turn.
const TASKS_PER_TURN: usize = 32;
/// A batch should take about this long at most, so that replies flow and progress shows.
const BATCH_TIME: Duration = Duration::from_millis(20);
const MAX_STRIDE: u16 = 1024;
/// The most of a state machine's error message that is passed on.
const MAX_MESSAGE_BYTES: usize = 4096;

/// A state machine, with the library's part of the replicated state.
pub(crate) struct Runner {
    pub(super) machine: Box<dyn StateMachine>,
    pub(super) on_disk: bool,
    /// On disk: the store has been given the mark that says whose it is.
    pub(super) is_marked: bool,
    /// Made when the first request id comes.
    pub(super) requests: Option<Box<RequestTable>>,
    /// The last snapshot taken, which may still be being written.
    pub(super) frozen: Option<Arc<Frozen>>,
    /// How many entries go in one batch.
    stride: u16,
    /// Only a leader logs ticks, so only its worker is told of wakes.
    leads: bool,
    /// The wake that the worker holds.
    wake: Option<Elapsed>,
}

/// Buffers that a thread uses for every replica.
#[derive(Default)]
pub(super) struct Scratch {
    commands: Vec<Command>,
    replies: Vec<Bytes>,
    outcomes: Vec<(Index, Result<Bytes, Error>)>,
    /// The bytes of the replies among the outcomes.
    reply_bytes: usize,
    receipts: Vec<ReceiptChange>,
    waiters: Vec<(Index, Responder)>,
}

/// Runs some of a replica's tasks.
pub(super) fn serve(replica: &Arc<Replica>, scratch: &mut Scratch) {
    let mut runner = replica.runner.lock();
    let mut backlog = 0;
    for served in 0.. {
        let Some(task) = replica.next_task(std::mem::take(&mut backlog)) else {
            return;
        };
        if served == TASKS_PER_TURN {
            return replica.requeue(task);
        }
        if let Task::Apply { bytes, .. } = task {
            backlog = bytes;
        }
        match (task, &mut *runner) {
            (Task::Open(opener), _) => *runner = opener.open(replica),
            (Task::Close(closing), _) => closing.close(replica, runner.take()),
            (Task::Read(_, responder), None) => {
                responder.respond(Err(replica.check_running().err().unwrap_or(Error::Stopped)))
            }
            (_, None) => {}
            (task, Some(running)) => {
                if let Err(error) = contain(|| running.run(replica, task, scratch)) {
                    *scratch = Scratch::default();
                    replica.mark_ended(error.clone());
                    runner.take().expect("it has just run").fail(&error);
                    replica.tell_worker(|worker, id| worker.close(id, Ending::Fail(error), None));
                }
            }
        }
        replica.mailbox().pool.remove_backlog(backlog);
    }
}

/// Calls into a state machine, and turns its error or its panic into the replica's failure.
pub(super) fn contain<T>(call: impl FnOnce() -> Result<T, BoxError>) -> Result<T, Error> {
    // A machine that has panicked is never used again, except to be told so.
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| Error::Failed(message(&error))),
        Err(panic) => {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            Err(Error::Failed(message(&format_args!(
                "the state machine panicked: {}",
                text.unwrap_or("no message")
            ))))
        }
    }
}

fn message(error: &dyn std::fmt::Display) -> String {
    let mut text = error.to_string();
    text.truncate(text.floor_char_boundary(MAX_MESSAGE_BYTES));
    text
}

impl Runner {
    pub(super) fn new(machine: Box<dyn StateMachine>) -> Self {
        Self {
            machine,
            on_disk: false,
            is_marked: false,
            requests: None,
            frozen: None,
            stride: 4,
            leads: false,
            wake: None,
        }
    }

    /// Tells the machine why it stops, and drops it.
    pub(super) fn fail(mut self, error: &Error) {
        // It has failed already, so a panic in its last words changes nothing.
        let _ = contain(move || {
            self.thaw();
            self.machine.on_fatal(error);
            Ok(())
        });
    }

    fn run(
        &mut self,
        replica: &Arc<Replica>,
        task: Task,
        scratch: &mut Scratch,
    ) -> Result<(), BoxError> {
        match task {
            Task::Apply { first, entries, queued, .. } => {
                self.apply(replica, first, entries, scratch)?;
                if self.leads {
                    self.report_wake(replica);
                }
                if let Some(queued) = queued {
                    replica.mailbox().pool.apply_seconds.record(queued.elapsed());
                }
            }
            Task::Read(None, responder) => responder.respond(Ok(Bytes::new())),
            Task::Read(Some(query), responder) => {
                responder.respond(match self.machine.query(&query) {
                    Ok(reply) if reply.len() > MAX_BYTES => Err(Error::TooLarge(reply.len())),
                    reply => reply.map_err(|error| Error::QueryFailed(message(&error))),
                })
            }
            Task::Restore(snapshot) => self.restore(replica, &snapshot.0, &snapshot.1)?,
            Task::Save(save) => self.save(replica, save)?,
            Task::Leader(leader, term) => {
                self.leads = leader == Some(replica.node.id());
                self.machine.on_leader_change(leader, term);
            }
            Task::Report(index) => {
                replica.tell_worker(move |worker, id| worker.on_applied(id, index))
            }
            Task::Open(_) | Task::Close(_) => unreachable!("these need no state machine"),
        }
        Ok(())
    }

    fn apply(
        &mut self,
        replica: &Arc<Replica>,
        first: Index,
        entries: Vec<Entry>,
        scratch: &mut Scratch,
    ) -> Result<(), BoxError> {
        let mut index = first - 1;
        let mut entries = entries.into_iter();
        while entries.len() > 0 {
            let count = entries.len().min(self.stride.into());
            let started = (count > 1).then(Instant::now);
            for entry in entries.by_ref().take(count) {
                index = index + 1;
                let (position, clock) = (Position { term: entry.term, index }, entry.clock);
                match entry.payload {
                    Payload::Tick(_) if clock == Elapsed::UNTIMED => {}
                    Payload::Tick(time) => {
                        self.apply_commands(replica, scratch)?;
                        self.expire_receipts(clock, time, scratch);
                        self.machine.on_tick(&Command::logged(
                            position,
                            clock,
                            time,
                            Bytes::new(),
                        ))?;
                        // The worker has forgotten the wake that this tick was for.
                        self.wake = None;
                    }
                    Payload::Command(command) => {
                        self.admit(replica, position, clock, command, scratch)?
                    }
                    Payload::Membership(membership) => {
                        self.apply_commands(replica, scratch)?;
                        self.announce_members(replica, &membership);
                    }
                }
            }
            self.apply_commands(replica, scratch)?;
            self.conclude(replica, index, scratch)?;
            self.stride = match started.map(|started| started.elapsed()) {
                Some(took) if took > BATCH_TIME => (count as u16 / 2).max(2),
                Some(took) if took < BATCH_TIME / 4 && count == self.stride.into() => {
                    (self.stride * 2).min(MAX_STRIDE)
                }
                _ => self.stride,
            };
        }
        Ok(())
    }

    /// Tells the worker when the machine or the request table next needs a tick, if that has changed.
    fn report_wake(&mut self, replica: &Arc<Replica>) {
        let whole = |wake: Duration| wake.as_nanos().div_ceil(1_000_000);
        let own =
            self.machine.next_wake().map(|it| Elapsed(whole(it).try_into().unwrap_or(u64::MAX)));
        let wake =
            own.into_iter().chain(self.requests.as_ref().and_then(|it| it.next_wake())).min();
        if std::mem::replace(&mut self.wake, wake) != wake {
            replica.tell_worker(move |worker, id| worker.set_wake(id, wake));
        }
    }

    fn expire_receipts(&mut self, clock: Elapsed, time: Timestamp, scratch: &mut Scratch) {
        if let Some(table) = &mut self.requests {
            table.expire(clock, time, |receipt| {
                scratch.receipts.extend(self.on_disk.then_some(ReceiptChange::Delete(receipt.id)))
            });
        }
    }

    /// Stages and answers the entries up to `index`, which have been applied.
    fn conclude(
        &mut self,
        replica: &Arc<Replica>,
        index: Index,
        scratch: &mut Scratch,
    ) -> Result<(), BoxError> {
        if self.on_disk {
            if !std::mem::replace(&mut self.is_marked, true) {
                scratch.receipts.push(owner_mark(replica));
            }
            self.machine.stage(index, &scratch.receipts)?;
            scratch.receipts.clear();
        }
        replica.applied.set(index);
        answer(replica, index, scratch);
        Ok(())
    }

    /// Adds a command to the batch, unless its request id says otherwise.
    fn admit(
        &mut self,
        replica: &Arc<Replica>,
        position: Position,
        clock: Elapsed,
        command: consensus::Command,
        scratch: &mut Scratch,
    ) -> Result<(), BoxError> {
        self.expire_receipts(clock, command.time, scratch);
        let admission = self.requests.as_ref().map(|table| table.admit(clock, &command));
        let outcome = match admission.unwrap_or(Admission::Fresh) {
            Admission::Fresh if command.request.is_none() => {
                scratch.commands.push(Command::logged(position, clock, command.time, command.data));
                return Ok(());
            }
            Admission::Fresh => {
                return self.apply_request(replica, position, clock, &command, scratch);
            }
            Admission::Repeat(reply) => Ok(reply),
            Admission::Reused => Err(Error::RequestIdReused),
            Admission::Full => Err(Error::TooManyRequestIds),
        };
        self.apply_commands(replica, scratch)?;
        scratch.outcomes.push((position.index, outcome));
        Ok(())
    }

    /// A command with a request id ends its batch. What the table admits next depends on this reply,
    /// and must not depend on how each replica happens to batch.
    fn apply_request(
        &mut self,
        replica: &Arc<Replica>,
        position: Position,
        clock: Elapsed,
        command: &consensus::Command,
        scratch: &mut Scratch,
    ) -> Result<(), BoxError> {
        scratch.commands.push(Command::logged(position, clock, command.time, command.data.clone()));
        self.apply_commands(replica, scratch)?;
        if let Some((_, Ok(reply))) = scratch.outcomes.last()
            && let Some(receipt) = Receipt::of(command, position.index, clock, reply)
        {
            if self.on_disk {
                scratch
                    .receipts
                    .push(ReceiptChange::Put(receipt.id, stored::encode_receipt(&receipt).into()));
            }
            self.requests.get_or_insert_default().record(receipt);
        }
        Ok(())
    }

    /// Large replies are handed over on the way, so that a batch never holds many. That may stage the
    /// expiry of a receipt a little early, but only ahead of commands that have no request id.
    fn apply_commands(
        &mut self,
        replica: &Arc<Replica>,
        scratch: &mut Scratch,
    ) -> Result<(), BoxError> {
        while let Some(next) = scratch.commands.first().map(Command::index) {
            if scratch.reply_bytes >= BATCH_REPLY_BYTES {
                self.conclude(replica, next - 1, scratch)?;
            }
            let Scratch { commands, replies, outcomes, reply_bytes, .. } = scratch;
            *reply_bytes += apply_some(&mut *self.machine, commands, replies)?;
            let applied = commands.drain(..replies.len()).zip(replies.drain(..));
            outcomes.extend(applied.map(|(command, reply)| (command.index(), Ok(reply))));
        }
        Ok(())
    }

    pub(super) fn announce_members(&mut self, replica: &Replica, membership: &Membership) {
        if !membership.is_joint() {
            let members = Member::all(membership);
            self.machine.on_member_change(&members);
            replica.node.publish(Event::Membership { partition: replica.id, members });
        }
    }
}

/// Answers those who wait for the entries up to `applied`.
fn answer(replica: &Arc<Replica>, applied: Index, scratch: &mut Scratch) {
    replica.progress(applied, &mut scratch.waiters);
    scratch.reply_bytes = 0;
    let mut outcomes = scratch.outcomes.drain(..);
    for (index, responder) in scratch.waiters.drain(..) {
        responder.respond(match outcomes.find(|(at, _)| *at == index) {
            Some((_, Ok(reply))) if reply.len() > MAX_BYTES => {
                tracing::error!(partition = %replica.id, "a reply of {} bytes is over the limit, and is dropped", reply.len());
                Err(Error::OutcomeUnknown)
            }
            Some((_, outcome)) => outcome,
            None => Err(Error::OutcomeUnknown),
        });
    }
}
