//! Carries out a batch on the partitions that own its keys.
//!
//! Each partition gets its [share](super::shares) of the operations, in their order, and all shares are sent at
//! once. The *allowance*, which is the most bytes that the batch's gets may return, is divided among them.
//!
//! A partition may stop early: within a long range, or at a get that is over its part of the allowance.
//! Such shares go on afterwards, one at a time and only while nothing has failed. A share that meets a split
//! or a merge is divided again.

use futures_util::{StreamExt, stream};
use raftstore_api::limits::{
    MAX_ATOMIC_PARTITIONS, MAX_CHECKED_RANGES, MAX_GOTTEN_BYTES, MAX_VALUE_BYTES,
};

use super::routing::Destination;
use super::shares::{Assignment, Progress, slots_of};
use super::{Call, MAX_FAN_OUT, RouteError, Step};
use crate::base::timestamp::Timestamp;
use crate::state::kv::{
    Action, Batch, KeyedRequest, Mode, Operation, Outcome, Query, Reply, Write,
};

/// The most partitions that a batch's ranges may reach. A partition counts once for each range.
const MAX_RANGE_REACH: usize = 100_000;

/// Each operation's outcome or error.
pub(super) type Results = Vec<Result<Outcome, RouteError>>;

/// Why a batch as a whole was refused or is in doubt.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BatchError {
    #[error("the atomic batch reaches {0} partitions, and the limit is {MAX_ATOMIC_PARTITIONS}")]
    Scattered(usize),
    #[error("an atomic batch that spans partitions may delete {MAX_CHECKED_RANGES} ranges")]
    TooManyRanges,
    #[error("the batch's ranges reach over the limit of {MAX_RANGE_REACH} partitions in all")]
    TooWide,
    #[error("the operation at {0} failed, so the batch was not applied")]
    Aborted(usize, Outcome),
    #[error(transparent)]
    Route(#[from] RouteError),
}

/// A batch that has been admitted.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) operations: &'a [Operation<'a>],
    pub(super) is_read: bool,
    /// `None` unless the batch writes, and has an idempotency key.
    pub(super) keyed: Option<KeyedRequest>,
}

impl Call<'_> {
    /// Carries out one operation on one key.
    pub(crate) async fn operate(&self, operation: Operation<'_>) -> Result<Outcome, RouteError> {
        let (lacks_room, routed) = (self.lacks_room([&operation]), operation.clone());
        let name = routed.key().unwrap_or_default();
        let batch = whole(vec![operation], Mode::Separate);
        let (reply, unexpected) = if routed.is_read() {
            (self.ask(Destination::Name(name), &Query::Batch(batch)).await?, RouteError::Unreadable)
        } else {
            (self.write(name, Action::Batch(batch), lacks_room).await?, RouteError::OutcomeUnknown)
        };
        match reply {
            Reply::Outcomes(mut outcomes) => outcomes.pop().ok_or(unexpected),
            _ => Err(unexpected),
        }
    }

    /// Carries out a batch, and returns each operation's outcome or error.
    pub(crate) async fn batch(
        &self,
        operations: &[Operation<'_>],
        is_atomic: bool,
    ) -> Result<Results, BatchError> {
        let assignments = self.assign(operations, is_atomic)?;
        let mode = if is_atomic { Mode::Atomic } else { Mode::StopAtAllowance };
        let is_read = operations.iter().all(Operation::is_read);
        // A plain read is charged for its answers as they come.
        let is_plain_read = is_read && !(is_atomic && assignments.len() > 1);
        let gets = operations.iter().filter(|operation| operation.is_get()).count();
        let most_gotten = (gets * MAX_VALUE_BYTES).min(MAX_GOTTEN_BYTES as usize) as u32;
        let _room = match is_plain_read {
            true => None,
            false => Some(self.router.answers.reserve(most_gotten, self.options.deadline).await?),
        };
        let encoded = || Write::encode(Action::Batch(whole(operations.to_vec(), mode)));
        let admitted =
            if is_read { Ok(()) } else { self.admit(encoded, self.lacks_room(operations)).await };
        let keyed = self.options.idempotency.filter(|_| !is_read).map(|key| key.with(&encoded()));
        let request = Request { operations, is_read, keyed };
        let results = match admitted {
            Ok(()) if is_atomic => self.run_atomically(request, assignments).await,
            Ok(()) => self.fan_out(request, assignments).await,
            Err(error) => Err(error.into()),
        };
        match results {
            Err(BatchError::Route(RouteError::KeyReused)) => {
                Err(self.explain_reuse(encoded()).await.into())
            }
            results => results,
        }
    }

    /// Divides a batch among the partitions, unless it reaches too many.
    fn assign(
        &self,
        operations: &[Operation],
        is_atomic: bool,
    ) -> Result<Vec<Assignment>, BatchError> {
        let ranges = operations.iter().filter(|operation| operation.key().is_none());
        if ranges.map(|range| slots_of(&self.volume, range).len()).sum::<usize>() > MAX_RANGE_REACH
        {
            return Err(BatchError::TooWide);
        }
        let assignments = Assignment::divide(&self.volume, operations);
        let deletions = operations.iter().filter(|it| matches!(it, Operation::DeleteRange(_)));
        match assignments.len() {
            _ if !is_atomic => Ok(assignments),
            count if count > MAX_ATOMIC_PARTITIONS => Err(BatchError::Scattered(count)),
            2.. if deletions.count() > MAX_CHECKED_RANGES => Err(BatchError::TooManyRanges),
            _ => Ok(assignments),
        }
    }

    /// Runs an atomic batch, as one command or as a transaction. If a partition refuses its share, all of the
    /// batch is divided again.
    async fn run_atomically(
        &self,
        request: Request<'_>,
        mut assignments: Vec<Assignment>,
    ) -> Result<Results, BatchError> {
        let (mut call, began, mut was_in_doubt) = (self.clone(), Timestamp::now(), false);
        let mut round = 0;
        loop {
            let result = match assignments.len() {
                0 | 1 => call.run_on_one(request, assignments.pop()).await,
                _ => Box::pin(call.transact(request, assignments, began)).await,
            };
            let rerouted = match result {
                Err(BatchError::Route(RouteError::Moved { partition, is_in_doubt })) => {
                    was_in_doubt |= is_in_doubt;
                    Box::pin(call.reroute(&[partition], round)).await
                }
                Err(BatchError::Route(error)) => Err(error),
                result => return result,
            };
            (call, round) = (rerouted.map_err(|error| error.doubted(was_in_doubt))?, round + 1);
            assignments = match call.assign(request.operations, true) {
                Err(_) if was_in_doubt => return Err(RouteError::OutcomeUnknown.into()),
                assignments => assignments?,
            };
        }
    }

    /// Runs an atomic batch that reaches at most one partition.
    async fn run_on_one(
        &self,
        request: Request<'_>,
        work: Option<Assignment>,
    ) -> Result<Results, BatchError> {
        let mut progress = Progress::new(request.operations, false);
        if let Some(work) = work {
            match self.send(request, &work, (Mode::Atomic, MAX_GOTTEN_BYTES), 0).await? {
                Reply::Aborted(at, why) if let Some(&place) = work.places.get(at as usize) => {
                    return Err(BatchError::Aborted(place, why));
                }
                reply => _ = progress.record(work, Ok(reply)),
            }
        }
        Ok(progress.into_results()?)
    }

    /// Runs a batch that is not atomic, and divides the shares again that partitions refuse.
    async fn fan_out(
        &self,
        request: Request<'_>,
        mut assignments: Vec<Assignment>,
    ) -> Result<Results, BatchError> {
        let (mut call, mut progress) =
            (self.clone(), Progress::new(request.operations, request.keyed.is_some()));
        let mut charge = self.router.answers.charge();
        let mut hold = |progress: &Progress| {
            if request.is_read { charge.set(progress.gotten_bytes()) } else { Ok(()) }
        };
        for round in 0.. {
            call.send_all(request, assignments, &mut progress, &mut hold).await?;
            let misrouted = std::mem::take(&mut progress.misrouted);
            if misrouted.is_empty() {
                break;
            }
            let refusers: Vec<_> = misrouted.iter().map(|work| work.partition).collect();
            match Box::pin(call.reroute(&refusers, round)).await {
                Ok(rerouted) => call = rerouted,
                Err(error) => {
                    misrouted.into_iter().for_each(|work| progress.fail(work, error.clone()));
                    break;
                }
            }
            let redivide = |work: Assignment| work.redivide(&call.volume, request.operations);
            assignments = misrouted.into_iter().flat_map(redivide).collect();
        }
        Ok(progress.into_results()?)
    }

    /// Sends all shares at once, and then finishes those that stopped early, in order. Once anything in the batch
    /// has failed, their rest is not tried. `hold` is shown the progress after each reply.
    async fn send_all(
        &self,
        request: Request<'_>,
        assignments: Vec<Assignment>,
        progress: &mut Progress<'_>,
        hold: &mut (impl FnMut(&Progress) -> Result<(), RouteError> + Send),
    ) -> Result<(), RouteError> {
        let gets_of = |work: &Assignment| {
            work.places.iter().filter(|&&at| request.operations[at].is_get()).count()
        };
        let (gets, allowance) =
            (assignments.iter().map(gets_of).sum::<usize>(), progress.allowance as usize);
        let start = |(order, work): (usize, Assignment)| async move {
            let allowance = (allowance * gets_of(&work) / gets.max(1)) as u32;
            (order, self.send(request, &work, (Mode::StopAtAllowance, allowance), 0).await, work)
        };
        let mut replies =
            stream::iter(assignments).enumerate().map(start).buffer_unordered(MAX_FAN_OUT);
        let mut unfinished = std::collections::BTreeMap::new();
        while let Some((order, reply, work)) = replies.next().await {
            unfinished.extend(progress.record(work, reply).map(|work| (order, work)));
            hold(progress)?;
        }
        for work in unfinished.into_values() {
            let (mut left, mut step) = (Some(work), 0);
            while let Some(work) = left {
                step += 1;
                let reply = match progress.has_failed() {
                    true => Err(RouteError::NotTried),
                    false => {
                        self.send(request, &work, (Mode::Separate, progress.allowance), step).await
                    }
                };
                left = progress.record(work, reply);
            }
            hold(progress)?;
        }
        Ok(())
    }

    /// Sends what is left of one share. `step` counts the times that its partition has stopped early.
    async fn send(
        &self,
        Request { operations, is_read, keyed }: Request<'_>,
        work: &Assignment,
        (mode, allowance): (Mode, u32),
        step: u32,
    ) -> Result<Reply, RouteError> {
        let (to, share) =
            (Destination::Partition(work.partition), || work.share(operations, mode, allowance));
        if is_read {
            return self.ask(to, &Query::Share(share())).await;
        }
        match self.submit(to, Write::encode(Action::Share(share(), keyed)), Step::Write(0)).await {
            // The id may be that of a receipt from before the upgrade, which knows only the command of that time.
            Err(RouteError::KeyReused) => {
                Box::pin(self.submit(
                    to,
                    Write::encode(Action::Batch(share().batch)),
                    Step::Write(step),
                ))
                .await
            }
            Ok(mut reply) if keyed.is_some() => {
                work.discount(&mut reply);
                Ok(reply)
            }
            reply => reply,
        }
    }

    /// Whether the volume is full and one of the operations stores something.
    fn lacks_room<'o>(&self, operations: impl IntoIterator<Item = &'o Operation<'o>>) -> bool {
        self.volume.is_full() && operations.into_iter().any(Operation::stores)
    }
}

/// Makes a batch that has the whole allowance.
fn whole(operations: Vec<Operation>, mode: Mode) -> Batch {
    Batch { mode, allowance: MAX_GOTTEN_BYTES, operations }
}
