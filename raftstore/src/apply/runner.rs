//! Runs a replica's tasks on its state machine, and turns the machine's errors and panics into a
//! failure of that one replica.
//!
//! Entries are applied in batches. Each command is checked against the table of request ids, and
//! gathered for `apply_batch`. After the batch an on-disk machine is staged, the applied index is
//! published, and the callers get their replies.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use consensus::host::Update;
use consensus::{
    Admission, Block, Elapsed, Entry, Index, Label, LabelKind, Membership, Payload, Position,
    Receipt, Timestamp,
};

use super::extras::Extras;
use super::machine::{Scratch, Step};
use super::ownership::owner_mark;
use super::task::Task;
use crate::api::{
    BATCH_REPLY_BYTES, BoxError, Command, Error, Event, Logged, MAX_BYTES, Member, ReceiptChange,
    StateMachine, apply_some,
};
use crate::format::directive::Directive;
use crate::format::stored;
use crate::node::input::Report;
use crate::node::replica::Replica;
use crate::snapshot::Frozen;

/// The longest that a batch should take. Callers get their replies, and the pool sees progress, between
/// batches.
const BATCH_TIME: Duration = Duration::from_millis(20);
/// The most entries in one batch.
const MAX_BATCH_SIZE: u16 = 1024;
/// A batch with fewer entries than both this and the batch size is not timed, because it is not worth two
/// readings of the clock.
const LEAST_TIMED: u16 = 16;
/// The most commands of a run that an in-memory machine gets in one call. It gains nothing from more,
/// and a thread's [`Commands`](super::commands::Commands) cost less when there are few.
const MEMORY_BATCH: usize = 32;
/// Stands for no wake. A wake that never comes has the same effect, and takes less room than an
/// `Option`.
const NO_WAKE: Elapsed = Elapsed(u64::MAX);
/// A state machine's error message is cut to this length.
const MAX_MESSAGE_BYTES: usize = 4096;

/// A user's state machine, with the library's part of the replicated state.
pub(super) struct Runner {
    pub(super) machine: Box<dyn StateMachine>,
    pub(super) on_disk: bool,
    /// Whether an on-disk machine has been given the mark that says which replica owns its store.
    pub(super) is_marked: bool,
    pub(super) extras: Option<Box<Extras>>,
    /// The last snapshot taken, which another thread may still be writing.
    pub(super) frozen: Option<Arc<Frozen>>,
    /// How many entries go in one batch. It shrinks when a batch takes longer than [`BATCH_TIME`], and
    /// doubles when a full batch takes under a quarter of that.
    batch_size: u16,
    /// Whether the replica leads. Only a leader logs ticks, so only a leader reports its wakes.
    leads: bool,
    /// The wake that the worker holds: when, by the partition clock, it was last asked to log a tick.
    wake: Elapsed,
}

/// Calls into a state machine, and turns its error or its panic into the replica's failure.
pub(super) fn catch_failure<T>(call: impl FnOnce() -> Result<T, BoxError>) -> Result<T, Error> {
    // Asserting unwind safety is sound, because a machine that has panicked gets no further call but
    // `on_fatal`. The exception is a panic in `digest`, which must not change the state.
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
            extras: None,
            frozen: None,
            batch_size: 4,
            leads: false,
            wake: NO_WAKE,
        }
    }

    #[inline]
    pub(super) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// Lets go of all that depends on the machine, which is about to end for this reason.
    pub(super) fn wind_up(&mut self, replica: &Replica, reason: &Error) {
        self.extras.iter_mut().for_each(|extras| extras.waiters.dismiss(reason));
        self.cancel_views(replica);
    }

    /// Tells the machine why it stops, through `on_fatal`, and drops it.
    pub(super) fn fail(mut self, replica: &Replica, error: &Error) {
        // The replica has failed already, so a panic in this last call changes nothing.
        let _ = catch_failure(move || {
            self.wind_up(replica, error);
            self.machine.on_fatal(error);
            Ok(())
        });
    }

    /// Runs any task but `Open` and `Close`. An error fails the replica.
    pub(super) fn run(&mut self, step: &mut Step<'_>, task: Task) -> Result<(), BoxError> {
        let replica = step.replica;
        let (mut applied, mut timed) = (Ok(()), None);
        match task {
            Task::Apply { first, entries, queued, .. } => {
                (applied, timed) = (self.apply_entries(step, first, entries.into_iter()), queued)
            }
            Task::Run { block, position, queued, .. } => {
                (applied, timed) = (self.apply_run(step, &block, position), queued)
            }
            Task::Read(None, responder) => responder.show(replica.applied.get(), &*self.machine),
            Task::Await(index, responder) if index <= replica.applied.get() => {
                responder.show(replica.applied.get(), &*self.machine)
            }
            Task::Await(index, responder) => self.extras().waiters.insert(index, responder),
            Task::DismissWaiters => self.extras().waiters.dismiss(&Error::NotLocal),
            Task::Read(Some(query), responder) => {
                responder.respond(match self.machine.query(&query) {
                    Ok(reply) if reply.len() > MAX_BYTES => Err(Error::TooLarge(reply.len())),
                    reply => reply.map_err(|error| Error::QueryFailed(message(&error))),
                })
            }
            Task::Restore(snapshot) => {
                self.restore(replica, step.thread, &snapshot.0, &snapshot.1)?
            }
            Task::Save(save, turn) => self.save(replica, *save, turn)?,
            Task::Leader(leader, term) => {
                self.leads = leader == Some(replica.node.id());
                self.machine.on_leader_change(leader, term);
            }
            Task::Report(index) => replica.report(Report::Update(Update::Applied(index))),
            Task::Nothing => {}
            Task::Open(_) | Task::Close(_) => unreachable!("these need no state machine"),
        }
        timed
            .into_iter()
            .for_each(|queued| step.thread.pool.apply_seconds.record(queued.elapsed()));
        applied
    }

    /// Applies the run at `position` of `block`. Unless the run has request ids, its commands go to the
    /// machine straight from the block's buffer, and no entries are built.
    #[inline]
    pub(super) fn apply_run(
        &mut self,
        step: &mut Step<'_>,
        block: &Block,
        position: usize,
    ) -> Result<(), BoxError> {
        let run = &block.runs()[position];
        if run.labels == Some(LabelKind::Request) {
            return self.apply_entries(step, run.first, block.entries(run));
        }
        self.expire_receipts(run.clock, block.time(), step.scratch);
        self.apply(step, run.first, run.commands.len(), |runner, step, index| {
            let logged = Logged {
                position: Position { term: run.term, index },
                clock: run.clock,
                time: block.time(),
            };
            match block.command(run, run.positions().start + (index - run.first) as usize) {
                (None, span) => step.scratch.commands.push(logged, block.data(), span),
                (Some(label), span) => {
                    let directive = Directive::decode(label.bytes)?;
                    runner.admit_directive(step, logged, directive, (block.data(), span))?
                }
            }
            if !runner.on_disk && step.scratch.commands.pending().len() == MEMORY_BATCH {
                runner.apply_commands(step)?;
            }
            Ok(())
        })
    }

    #[inline]
    fn apply_entries(
        &mut self,
        step: &mut Step<'_>,
        first: Index,
        mut entries: impl ExactSizeIterator<Item = Entry>,
    ) -> Result<(), BoxError> {
        self.apply(step, first, entries.len(), |runner, step, index| {
            runner.admit_entry(step, index, entries.next().expect("the entries have been counted"))
        })
    }

    /// Applies `count` entries from index `first` on, in batches, and adapts the batch size to how long
    /// they take. `admit` adds the entry at an index to the batch.
    #[inline]
    fn apply(
        &mut self,
        step: &mut Step<'_>,
        first: Index,
        mut count: usize,
        mut admit: impl FnMut(&mut Self, &mut Step<'_>, Index) -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        let mut index = first - 1;
        while count > 0 {
            let batch = count.min(self.batch_size.into());
            let started = (batch >= self.batch_size.min(LEAST_TIMED).into()).then(Instant::now);
            for _ in 0..batch {
                index = index + 1;
                admit(self, step, index)?;
            }
            count -= batch;
            self.apply_commands(step)?;
            self.conclude(step, index, count > 0)?;
            match started.map(|started| started.elapsed()) {
                Some(took) if took > BATCH_TIME => self.batch_size = (batch as u16 / 2).max(2),
                Some(took) if took < BATCH_TIME / 4 && batch == self.batch_size.into() => {
                    self.batch_size = (self.batch_size * 2).min(MAX_BATCH_SIZE)
                }
                _ => {}
            }
        }
        if self.leads {
            self.report_wake(step.replica);
        }
        Ok(())
    }

    /// Adds a command to the batch, or applies a tick or a membership. Those two first apply the
    /// commands gathered so far, which keeps the log's order.
    fn admit_entry(
        &mut self,
        step: &mut Step<'_>,
        index: Index,
        entry: Entry,
    ) -> Result<(), BoxError> {
        let (position, clock) = (Position { term: entry.term, index }, entry.clock);
        match entry.payload {
            Payload::Tick(_) if clock == Elapsed::UNTIMED => {}
            Payload::Tick(time) => {
                self.apply_commands(step)?;
                self.expire_receipts(clock, time, step.scratch);
                let tick = Command::logged(Logged { position, clock, time }, Bytes::new(), 0..0);
                for session in
                    self.extras.iter_mut().flat_map(|it| it.sessions.tick((entry.term, clock)))
                {
                    self.machine.on_session_end(session, &tick)?;
                }
                self.machine.on_tick(&tick)?;
                // The worker forgot its wake when it logged this tick, so any wake must be reported
                // again.
                self.wake = NO_WAKE;
            }
            Payload::Command(command) => {
                self.admit(step, Logged { position, clock, time: command.time }, &command)?
            }
            Payload::Membership(membership) => {
                self.apply_commands(step)?;
                self.announce_members(step.replica, &membership);
            }
        }
        Ok(())
    }

    /// Tells the worker when the machine or the library next needs a tick, if that has changed.
    fn report_wake(&mut self, replica: &Arc<Replica>) {
        let own = self.machine.next_wake().map(Elapsed::at_least);
        let wake = own.into_iter().chain(self.extras.as_ref().and_then(|it| it.next_wake())).min();
        if std::mem::replace(&mut self.wake, wake.unwrap_or(NO_WAKE)) != self.wake {
            replica.report(Report::Update(Update::Wake(wake)));
        }
    }

    /// Drops the receipts that have expired by `clock`. An on-disk machine is told with its next stage.
    fn expire_receipts(&mut self, clock: Elapsed, time: Timestamp, scratch: &mut Scratch) {
        if let Some(extras) = &mut self.extras {
            extras.requests.expire(clock, time, |receipt| {
                scratch.receipts.extend(self.on_disk.then_some(ReceiptChange::Delete(receipt.id)))
            });
        }
    }

    /// Finishes the entries up to `index`, which have been applied: stages them, publishes the applied
    /// index, and answers their callers. `goes_on` says that the task has more entries, so the pool
    /// must be told that it is making progress.
    #[inline]
    pub(super) fn conclude(
        &mut self,
        step: &mut Step<'_>,
        index: Index,
        goes_on: bool,
    ) -> Result<(), BoxError> {
        let Step { replica, scratch, .. } = step;
        if let Some(extras) = &mut self.extras {
            extras.take_session_changes(self.on_disk.then_some(&mut scratch.receipts));
            replica
                .has_receipts
                .store(extras.requests.receipts().len() > 0, std::sync::atomic::Ordering::Relaxed);
        }
        if self.on_disk {
            if !std::mem::replace(&mut self.is_marked, true) {
                scratch.receipts.push(owner_mark(replica));
            }
            self.machine.stage(index, &scratch.receipts)?;
            scratch.receipts.clear();
        }
        replica.applied.set(index);
        if step.is_awaited || goes_on {
            step.thread.progress(index, &mut scratch.waiters);
        }
        answer(replica, scratch);
        if let Some(extras) = &mut self.extras {
            extras.waiters.release(index, &*self.machine);
        }
        Ok(())
    }

    /// Adds a command to the batch, unless the request table already has its outcome. A repeat gets the
    /// first reply, and a reused id or a full table gets an error.
    fn admit(
        &mut self,
        step: &mut Step<'_>,
        logged: Logged,
        command: &consensus::Command,
    ) -> Result<(), BoxError> {
        let Logged { position, clock, time } = logged;
        self.expire_receipts(clock, time, step.scratch);
        if let Some(Label { kind: LabelKind::Directive, bytes }) = command.label {
            let data = (&command.data, 0..command.data.len());
            return self.admit_directive(step, logged, Directive::decode(bytes)?, data);
        }
        let admission = self.extras.as_ref().map(|extras| extras.requests.admit(clock, command));
        let outcome = match admission.unwrap_or(Admission::Fresh) {
            Admission::Fresh => {
                step.scratch.commands.push(logged, &command.data, 0..command.data.len());
                match command.label.and_then(Label::request) {
                    None => {}
                    Some(id) if clock != Elapsed::UNTIMED && self.machine.keeps_replies() => {
                        step.scratch.commands.last().set_request_id(id)
                    }
                    Some(_) => self.apply_request(step, logged, command)?,
                }
                return Ok(());
            }
            Admission::Repeat(reply) => Ok(reply),
            Admission::Reused => Err(Error::RequestIdReused),
            Admission::Full => Err(Error::TooManyRequestIds),
        };
        self.apply_commands(step)?;
        step.scratch.outcomes.push((position.index, outcome));
        Ok(())
    }

    /// Applies the batch that ends with this command, which has a request id, and records its receipt.
    /// The batch must end here, because what the table admits next depends on this reply. Otherwise
    /// replicas that batch differently could admit different commands.
    fn apply_request(
        &mut self,
        step: &mut Step<'_>,
        logged: Logged,
        command: &consensus::Command,
    ) -> Result<(), BoxError> {
        self.apply_commands(step)?;
        if let Some((_, Ok(reply))) = step.scratch.outcomes.last()
            && let Some(receipt) = Receipt::of(command, logged.position.index, logged.clock, reply)
        {
            if self.on_disk {
                step.scratch
                    .receipts
                    .push(ReceiptChange::Put(receipt.id, stored::encode_receipt(&receipt).into()));
            }
            self.extras().requests.record(receipt);
        }
        Ok(())
    }

    /// Has the machine apply all the commands that have been gathered, and collects their outcomes.
    ///
    /// Once the replies reach [`BATCH_REPLY_BYTES`], the commands so far are staged and answered, so
    /// that a batch never holds many large replies. That may stage the expiry of a receipt a little
    /// early, but only ahead of commands that have no request id.
    #[inline]
    pub(super) fn apply_commands(&mut self, step: &mut Step<'_>) -> Result<(), BoxError> {
        while let Some(next) = step.scratch.commands.pending().first().map(Command::index) {
            if step.scratch.reply_bytes >= BATCH_REPLY_BYTES {
                self.conclude(step, next - 1, true)?;
            }
            let Scratch { commands, replies, outcomes, reply_bytes, .. } = &mut *step.scratch;
            *reply_bytes += apply_some(&mut *self.machine, commands.pending(), replies)?;
            let count = replies.len();
            if let Some(extras) = &mut self.extras {
                for (command, reply) in commands.pending().iter().zip(&*replies) {
                    command.session().into_iter().for_each(|it| extras.sessions.record(it, reply));
                }
            }
            outcomes.extend(
                replies
                    .drain(..)
                    .zip(commands.pending().iter().map(Command::index))
                    .map(|(reply, index)| (index, Ok(reply))),
            );
            commands.advance(count);
        }
        Ok(())
    }

    /// Tells the machine and the event subscribers about a membership. A joint membership is only a
    /// step on the way, and is not announced.
    pub(super) fn announce_members(&mut self, replica: &Replica, membership: &Membership) {
        if !membership.is_joint() {
            let members = Member::all(membership);
            self.machine.on_member_change(&members);
            replica.node.publish(Event::Membership { partition: replica.id, members });
        }
    }
}

/// Gives the waiters in `scratch` their outcomes. If a reply is over [`MAX_BYTES`], its caller gets
/// `OutcomeUnknown`, because any other error would claim that the command was not applied.
fn answer(replica: &Replica, scratch: &mut Scratch) {
    scratch.reply_bytes = 0;
    let mut outcomes = scratch.outcomes.drain(..);
    for (index, responder) in scratch.waiters.drain(..) {
        responder.respond_at(index, match outcomes.find(|(at, _)| *at == index) {
            Some((_, Ok(reply))) if reply.len() > MAX_BYTES => {
                tracing::error!(partition = %replica.id, "a reply of {} bytes is over the limit, and is dropped", reply.len());
                Err(Error::OutcomeUnknown)
            }
            Some((_, outcome)) => outcome,
            None => Err(Error::OutcomeUnknown),
        });
    }
}
