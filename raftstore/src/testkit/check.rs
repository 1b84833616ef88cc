//! Tests a state machine against itself.
//!
//! A first machine applies the commands one by one, and its replies and query answers are the
//! reference. Every other way in which the library may take a machine through the same log must give
//! the same ones. Snapshots are never compared, since equal states may be written as different bytes.

use std::path::Path;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use consensus::{Index, RequestId};
use tempfile::TempDir;

use crate::api::{BoxError, Command, ReceiptChange, Snapshot, StateMachine, apply_some};

/// Snapshots and restarts are tried at about this many places in the log, which are called cuts.
const CUTS: usize = 16;
/// The most bytes of a reply that a message shows.
const SHOWN_BYTES: usize = 64;

/// What [`check_machine`] has found wrong with a state machine. The error inside each case says where
/// the flaw showed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Flaw {
    /// The machine returned an error while it was only being opened and given commands one by one.
    #[error("the state machine failed: {0}")]
    Failed(BoxError),
    /// Two machines that were given the same commands disagree.
    #[error("the state machine is not deterministic: {0}")]
    NotDeterministic(BoxError),
    /// `apply_batch` gives a different result from calling `apply` for each command.
    #[error("the state machine depends on how commands are batched: {0}")]
    DependsOnBatches(BoxError),
    /// A restored machine behaves differently from the one that took the snapshot.
    #[error("the state machine does not survive a snapshot and a restore: {0}")]
    BadRoundTrip(BoxError),
    /// Commands that were applied after `snapshot` returned have changed what the view wrote.
    #[error("the snapshot is not a frozen view: {0}")]
    NotFrozen(BoxError),
    /// An on-disk machine does not store or drop its data, its index and its receipts together.
    #[error("the state machine does not hold what it staged: {0}")]
    BadStorage(BoxError),
    /// The machine keeps its data across a restart, but has no `durable_index` to say how much of the
    /// log that data includes.
    #[error("the state machine stores its data, and so must implement `durable_index`: {0}")]
    NoDurableIndex(BoxError),
}

/// Tests a state machine by itself, and returns the first [`Flaw`] that it finds.
///
/// The machine must be deterministic, reply the same however commands are batched, give frozen
/// snapshots, and survive a round trip through one. An on-disk machine is also reopened, with and
/// without a flush, and destroyed. A machine that says it is in memory must be as new when it is
/// reopened.
///
/// `open` makes a machine whose data, if it stores any, is in the given folder. The check sees the
/// state only through the replies to `commands` and the answers to `queries`, which it asks after every
/// batch. So choose them to show all of the state. A panic in the machine is passed on.
pub fn check_machine<M: StateMachine>(
    open: impl Fn(&Path) -> Result<M, BoxError>,
    commands: &[&[u8]],
    queries: &[&[u8]],
) -> Result<(), Flaw> {
    let command = |(at, data): (usize, &&[u8])| {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000 + at as u64);
        let command = Command::new(index(at + 1), time, Bytes::copy_from_slice(data));
        command.with_elapsed(Duration::from_secs(1 + at as u64))
    };
    let mut check = Check {
        open: &open,
        commands: commands.iter().enumerate().map(command).collect(),
        queries,
        replies: Vec::new(),
        answers: Vec::new(),
    };
    let on_disk = check.learn().map_err(Flaw::Failed)?;
    check.one_by_one().map_err(Flaw::NotDeterministic)?;
    if !on_disk {
        check.forgets().map_err(Flaw::NoDurableIndex)?;
    }
    let end = commands.len();
    for size in [1, 2, 3, 7, end.max(1)] {
        check.in_batches(size).map_err(Flaw::DependsOnBatches)?;
    }
    let cuts: Vec<_> = (0..end).step_by(end / CUTS + 1).chain([end]).collect();
    for &cut in &cuts {
        (check.round_trip(cut, cut)).map_err(Flaw::BadRoundTrip)?;
    }
    for &cut in &cuts {
        check.round_trip(cut, end).map_err(Flaw::NotFrozen)?;
        if on_disk {
            check.restarts(cut).map_err(Flaw::BadStorage)?;
        }
    }
    Ok(())
}

/// The log index of a machine that has applied this many commands. The indexes have gaps, as in a real
/// log.
fn index(applied: usize) -> Index {
    Index(2 * applied as u64)
}

/// The one receipt that an on-disk machine should hold after this many commands.
fn receipt(applied: usize) -> (RequestId, Bytes) {
    ((applied as u128).into(), format!("receipt {applied}").into())
}

/// A query's answer. `None` stands for any error, since the wording of errors may differ.
type Answer = Option<Bytes>;

/// The inputs of one check, and the reference results that every machine is compared with.
struct Check<'a, M> {
    open: &'a dyn Fn(&Path) -> Result<M, BoxError>,
    commands: Vec<Command>,
    queries: &'a [&'a [u8]],
    /// The reference reply to each command.
    replies: Vec<Bytes>,
    /// The reference answers to the queries, before the first command and after each.
    answers: Vec<Vec<Answer>>,
}

/// A machine under test, with the number of commands that it has applied and its folder.
struct Subject<M> {
    machine: M,
    applied: usize,
    folder: TempDir,
}

impl<M: StateMachine> Subject<M> {
    /// Notes that `applied` commands have been applied. An on-disk machine is staged, with a new
    /// receipt in place of its last.
    fn stage(&mut self, applied: usize) -> Result<(), BoxError> {
        let before = std::mem::replace(&mut self.applied, applied);
        if self.machine.durable_index().is_none() {
            return Ok(());
        }
        let (id, bytes) = receipt(applied);
        let changes = [
            (before > 0).then_some(ReceiptChange::Delete(receipt(before).0)),
            (applied > 0).then_some(ReceiptChange::Put(id, bytes)),
        ];
        let changes: Vec<_> = changes.into_iter().flatten().collect();
        self.machine.stage(index(applied), &changes)
    }

    /// Flushes an on-disk machine, and checks its durable index.
    fn flush(&mut self) -> Result<(), BoxError> {
        if self.machine.durable_index().is_none() {
            return Ok(());
        }
        self.machine.flush()?;
        match (self.machine.durable_index(), index(self.applied)) {
            (Some(durable), staged) if durable == staged => Ok(()),
            (durable, staged) => {
                Err(format!("{staged} is flushed, and the durable index is {durable:?}").into())
            }
        }
    }
}

impl<M: StateMachine> Check<'_, M> {
    /// Records the reference results, and returns whether the machine is on disk.
    fn learn(&mut self) -> Result<bool, BoxError> {
        let mut subject = self.fresh()?;
        self.answers.push(self.ask(&subject));
        for command in &self.commands {
            self.replies.push(subject.machine.apply(command)?);
            subject.stage(self.replies.len())?;
            self.answers.push(self.ask(&subject));
        }
        Ok(subject.machine.durable_index().is_some())
    }

    /// Checks that a second machine gives the same results as the first.
    fn one_by_one(&self) -> Result<(), BoxError> {
        self.advance(&mut self.fresh()?, self.commands.len())
    }

    /// Checks that an in-memory machine keeps nothing across a restart. It gets its log again after
    /// one, and would otherwise apply commands twice.
    fn forgets(&self) -> Result<(), BoxError> {
        let mut subject = self.fresh()?;
        self.advance(&mut subject, self.commands.len())?;
        drop(subject.machine);
        let machine = (self.open)(subject.folder.path())?;
        self.advance(
            &mut Subject { machine, applied: 0, folder: subject.folder },
            self.commands.len(),
        )
    }

    fn in_batches(&self, size: usize) -> Result<(), BoxError> {
        let mut subject = self.fresh()?;
        let mut rest = &self.commands[..];
        while !rest.is_empty() {
            let mut replies = Vec::new();
            apply_some(&mut subject.machine, &rest[..size.min(rest.len())], &mut replies)?;
            self.end_batch(&mut subject, &replies)?;
            rest = &rest[replies.len()..];
        }
        Ok(())
    }

    /// Takes a view after `cut` commands, and writes it out after `written` commands. The snapshot is
    /// then restored by a new machine, and by machines that have an older state to replace.
    fn round_trip(&self, cut: usize, written: usize) -> Result<(), BoxError> {
        let mut source = self.fresh()?;
        self.advance(&mut source, cut)?;
        let view: Snapshot = source.machine.snapshot()?;
        self.advance(&mut source, written)?;
        let mut bytes = Vec::new();
        view.write_to(&mut bytes)?;
        self.advance(&mut source, self.commands.len())?;
        for behind in [0, cut / 2, cut.saturating_sub(1)] {
            let mut target = self.fresh()?;
            self.advance(&mut target, behind)?;
            target.flush()?;
            target.machine.restore(&mut &bytes[..])?;
            // `restore` must have dropped the old receipt, so the next stage does not delete it.
            target.applied = 0;
            target.stage(cut)?;
            target.flush()?;
            if target.machine.durable_index().is_some() {
                target = self.reopen(target, cut)?;
            }
            self.advance(&mut target, self.commands.len())?;
        }
        Ok(())
    }

    /// Reopens an on-disk machine three times: after a flush at `cut`, after more commands with no
    /// flush, and after `destroy`.
    fn restarts(&self, cut: usize) -> Result<(), BoxError> {
        let end = self.commands.len();
        let mut subject = self.fresh()?;
        self.advance(&mut subject, cut)?;
        subject.flush()?;
        subject = self.reopen(subject, cut)?;
        self.advance(&mut subject, end)?;
        let promised = subject.machine.durable_index().unwrap_or_default();
        subject = self.reopen(subject, promised.0 as usize / 2)?;
        self.advance(&mut subject, end)?;
        subject.machine.destroy()?;
        subject.applied = 0;
        self.advance(&mut self.reopen(subject, 0)?, end)
    }

    /// Drops a machine and opens its folder again. The machine must come back at some stage that
    /// includes at least `promised` commands, with that stage's receipt.
    fn reopen(&self, subject: Subject<M>, promised: usize) -> Result<Subject<M>, BoxError> {
        drop(subject.machine);
        let mut machine = (self.open)(subject.folder.path())?;
        let durable = machine.durable_index().unwrap_or_default();
        let applied = (promised..=subject.applied).find(|&applied| index(applied) == durable);
        let applied = applied.ok_or_else(|| {
            let (least, most) = (index(promised), index(subject.applied));
            format!("it reopened at index {durable}, and not at a stage from {least} to {most}")
        })?;
        let receipts = machine.receipts()?;
        if receipts != Vec::from_iter((applied > 0).then(|| receipt(applied).1)) {
            return Err(format!("after {applied} commands its receipts are {receipts:?}").into());
        }
        Ok(Subject { machine, applied, folder: subject.folder })
    }

    fn fresh(&self) -> Result<Subject<M>, BoxError> {
        let folder = tempfile::tempdir()?;
        Ok(Subject { machine: (self.open)(folder.path())?, applied: 0, folder })
    }

    /// Applies commands one by one until the machine has had `end` of them, and compares every result
    /// with the reference.
    fn advance(&self, subject: &mut Subject<M>, end: usize) -> Result<(), BoxError> {
        self.compare_answers(subject)?;
        for command in &self.commands[subject.applied..end] {
            let reply = subject.machine.apply(command)?;
            self.end_batch(subject, &[reply])?;
        }
        Ok(())
    }

    /// Compares a batch's replies with the reference, stages the batch, and compares the queries'
    /// answers.
    fn end_batch(&self, subject: &mut Subject<M>, replies: &[Bytes]) -> Result<(), BoxError> {
        for (at, reply) in (subject.applied..).zip(replies) {
            compare(Some(reply), Some(&self.replies[at]))
                .map_err(|difference| format!("commands[{at}] gave {difference}"))?;
        }
        subject.stage(subject.applied + replies.len())?;
        self.compare_answers(subject)
    }

    fn compare_answers(&self, subject: &Subject<M>) -> Result<(), BoxError> {
        let applied = subject.applied;
        for (at, answer) in self.ask(subject).iter().enumerate() {
            compare(answer.as_ref(), self.answers[applied][at].as_ref()).map_err(|difference| {
                format!("after {applied} commands, queries[{at}] gave {difference}")
            })?;
        }
        Ok(())
    }

    fn ask(&self, subject: &Subject<M>) -> Vec<Answer> {
        let queries = self.queries.iter();
        (queries.map(|query| subject.machine.query(query).ok())).collect()
    }
}

pub(super) fn compare(found: Option<&Bytes>, expected: Option<&Bytes>) -> Result<(), String> {
    let show = |answer: Option<&Bytes>| match answer {
        None => "an error".to_owned(),
        Some(bytes) if bytes.len() <= SHOWN_BYTES => format!("{bytes:?}"),
        Some(bytes) => format!("{:?}… ({} bytes)", bytes.slice(..SHOWN_BYTES), bytes.len()),
    };
    if found == expected { Ok(()) } else { Err(format!("{}, not {}", show(found), show(expected))) }
}
