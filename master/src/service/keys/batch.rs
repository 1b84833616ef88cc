//! Splits a batch among the partitions that own its keys, and gathers the outcomes.
//!
//! Each partition gets its *share* of the operations, in their order, and all shares are sent at once.
//! The *allowance*, which is the most bytes that the batch's gets may return, is divided among them.
//!
//! A partition may stop early: within a long range, or at a get that is over its part of the allowance.
//! Such shares go on afterwards, one at a time and only while nothing has failed. A repeat of the
//! request is then made of the very same commands, as their request ids require.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use futures_util::{StreamExt, stream};
use raftstore_api::limits::{
    MAX_ATOMIC_PARTITIONS, MAX_CHECKED_RANGES, MAX_GOTTEN_BYTES, MAX_VALUE_BYTES,
};

use super::{Call, MAX_FAN_OUT, RouteError, Step};
use crate::state::kv::{Action, Batch, Mode, Operation, Outcome, Query, Reply, Target};
use crate::store::Direction;

/// The most partitions that a batch's ranges may reach. A partition counts once for each range.
const MAX_RANGE_REACH: usize = 100_000;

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

/// The operations of a batch that one partition has yet to carry out.
pub(super) struct Share {
    pub(super) slot: u32,
    /// The operations' indexes in the batch.
    pub(super) places: VecDeque<usize>,
    /// If the first operation is a range that is partly deleted, the key from which it goes on.
    resume: Option<String>,
}

/// The results of a batch so far, by each operation's index. A range can have both an outcome and a
/// failure, since it may reach several partitions.
struct Progress<'a> {
    operations: &'a [Operation<'a>],
    outcomes: Vec<Option<Outcome>>,
    failures: BTreeMap<usize, RouteError>,
    /// How many more bytes the batch's gets may return.
    allowance: u32,
}

impl Call<'_> {
    /// Carries out one operation on one key.
    pub(crate) async fn operate(&self, operation: Operation<'_>) -> Result<Outcome, RouteError> {
        let lacks_room = self.lacks_room([&operation]);
        let slot = self.slot_of(operation.key().unwrap_or_default());
        let is_read = operation.is_read();
        let batch = whole(vec![operation], Mode::Separate);
        let (reply, unexpected) = if is_read {
            (self.ask(slot, &Query::Batch(self.epoch(), batch)).await?, RouteError::Unreadable)
        } else {
            (self.write(slot, Action::Batch(batch), lacks_room).await?, RouteError::OutcomeUnknown)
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
    ) -> Result<Vec<Result<Outcome, RouteError>>, BatchError> {
        let shares = self.share_out(operations)?;
        let is_transaction = is_atomic && shares.len() > 1;
        let ranges = operations.iter().filter(|it| matches!(it, Operation::DeleteRange(_)));
        if is_transaction && shares.len() > MAX_ATOMIC_PARTITIONS {
            return Err(BatchError::Scattered(shares.len()));
        } else if is_transaction && ranges.count() > MAX_CHECKED_RANGES {
            return Err(BatchError::TooManyRanges);
        }
        let mode = if is_atomic { Mode::Atomic } else { Mode::StopAtAllowance };
        let gets = operations.iter().filter(|operation| operation.is_get()).count();
        let is_read = operations.iter().all(Operation::is_read);
        if is_read && !is_transaction {
            return self.fan_out(operations, shares, mode, gets).await;
        }
        let most_gotten = (gets * MAX_VALUE_BYTES).min(MAX_GOTTEN_BYTES as usize);
        let _room = self.router.answers.reserve(most_gotten as u32, self.options.deadline).await?;
        let request = || self.command(Action::Batch(whole(operations.to_vec(), mode)));
        let admitted =
            if is_read { Ok(()) } else { self.admit(request, self.lacks_room(operations)).await };
        let results = match admitted {
            Ok(()) if is_transaction => Box::pin(self.transact(operations, shares, request)).await,
            Ok(()) => self.fan_out(operations, shares, mode, gets).await,
            Err(error) => Err(error.into()),
        };
        match results {
            Err(BatchError::Route(RouteError::KeyReused)) => {
                Err(self.explain_reuse(request()).await.into())
            }
            results => results,
        }
    }

    /// Sends all shares at once, and then finishes those that stopped early, in slot order. `gets` is
    /// how many of the operations are gets.
    async fn fan_out(
        &self,
        operations: &[Operation<'_>],
        shares: Vec<Share>,
        mode: Mode,
        gets: usize,
    ) -> Result<Vec<Result<Outcome, RouteError>>, BatchError> {
        let (is_read, mut charge) =
            (operations.iter().all(Operation::is_read), self.router.answers.charge());
        let mut hold = |progress: &Progress| {
            if is_read { charge.set(progress.gotten_bytes()) } else { Ok(()) }
        };
        let start = |share: Share| async move {
            let own_gets = share.places.iter().filter(|&&place| operations[place].is_get()).count();
            let allowance = MAX_GOTTEN_BYTES as usize * own_gets / gets.max(1);
            let batch = share.batch(operations, mode, allowance as u32);
            (self.send(share.slot, batch, is_read, Step::Write(0)).await, share)
        };
        let mut replies = stream::iter(shares).map(start).buffer_unordered(MAX_FAN_OUT);
        let (mut progress, mut unfinished) = (Progress::new(operations), BTreeMap::new());
        while let Some((reply, mut share)) = replies.next().await {
            match reply {
                Ok(Reply::Aborted(at, why)) if let Some(&place) = share.places.get(at as usize) => {
                    return Err(BatchError::Aborted(place, why));
                }
                Err(error) if mode == Mode::Atomic => return Err(error.into()),
                reply => progress.record(&mut share, reply),
            }
            hold(&progress)?;
            if !share.places.is_empty() {
                unfinished.insert(share.slot, share);
            }
        }
        for share in unfinished.into_values() {
            self.finish(share, is_read, &mut progress).await;
            hold(&progress)?;
        }
        Ok(progress.into_results()?)
    }

    /// Sends the rest of one share, in as many steps as it takes. Once anything in the batch has
    /// failed, the rest is not tried.
    async fn finish(&self, mut share: Share, is_read: bool, progress: &mut Progress<'_>) {
        let mut step = 0;
        while !share.places.is_empty() {
            step += 1;
            let reply = if progress.failures.is_empty() {
                let batch = share.batch(progress.operations, Mode::Separate, progress.allowance);
                self.send(share.slot, batch, is_read, Step::Write(step)).await
            } else {
                Err(RouteError::NotTried)
            };
            progress.record(&mut share, reply);
        }
    }

    async fn send(
        &self,
        slot: u32,
        batch: Batch<'_>,
        is_read: bool,
        step: Step,
    ) -> Result<Reply, RouteError> {
        if is_read {
            self.ask(slot, &Query::Batch(self.epoch(), batch)).await
        } else {
            self.submit(slot, self.command(Action::Batch(batch)), step).await
        }
    }

    /// Whether the volume is full and one of the operations stores something.
    fn lacks_room<'o>(&self, operations: impl IntoIterator<Item = &'o Operation<'o>>) -> bool {
        self.volume.is_full() && operations.into_iter().any(Operation::stores)
    }

    fn slots_of(&self, operation: &Operation) -> Range<u32> {
        match operation.target() {
            Target::Span(span) => {
                self.volume.settings.shape.layout.slots_of(span, self.volume.partitions())
            }
            Target::Key(key) | Target::Lock(key) => {
                let slot = self.slot_of(key);
                slot..slot + 1
            }
        }
    }

    /// Groups the operations by partition. A range goes into the share of every partition that it
    /// reaches.
    fn share_out(&self, operations: &[Operation]) -> Result<Vec<Share>, BatchError> {
        let ranges = operations.iter().filter(|operation| operation.key().is_none());
        if ranges.map(|range| self.slots_of(range).len()).sum::<usize>() > MAX_RANGE_REACH {
            return Err(BatchError::TooWide);
        }
        let mut places = BTreeMap::<u32, VecDeque<usize>>::new();
        for (place, operation) in operations.iter().enumerate() {
            self.slots_of(operation)
                .for_each(|slot| places.entry(slot).or_default().push_back(place));
        }
        Ok(places.into_iter().map(|(slot, places)| Share { slot, places, resume: None }).collect())
    }
}

/// Makes a batch that has the whole allowance.
fn whole(operations: Vec<Operation>, mode: Mode) -> Batch {
    Batch { mode, allowance: MAX_GOTTEN_BYTES, operations }
}

impl Share {
    /// Builds the batch of this share's remaining operations, out of `all` those of the request.
    pub(super) fn batch<'a>(&self, all: &[Operation<'a>], mode: Mode, allowance: u32) -> Batch<'a> {
        let mut operations: Vec<_> = self.places.iter().map(|&place| all[place].clone()).collect();
        if let (Some(Operation::DeleteRange(span)), Some(key)) =
            (operations.first_mut(), &self.resume)
        {
            *span = span.onward(key, Direction::Forward);
        }
        Batch { mode, allowance, operations }
    }
}

impl<'a> Progress<'a> {
    fn new(operations: &'a [Operation<'a>]) -> Self {
        let (outcomes, failures) = (vec![None; operations.len()], BTreeMap::new());
        Self { operations, outcomes, failures, allowance: MAX_GOTTEN_BYTES }
    }

    fn gotten_bytes(&self) -> usize {
        (MAX_GOTTEN_BYTES - self.allowance) as usize
    }

    /// Records a partition's reply, and takes the operations that it finishes out of the share.
    fn record(&mut self, share: &mut Share, reply: Result<Reply, RouteError>) {
        match reply {
            Ok(Reply::Outcomes(outcomes)) if outcomes.len() <= share.places.len() => {
                outcomes.into_iter().for_each(|outcome| self.settle(share, outcome));
            }
            Ok(_) => self.fail(share, RouteError::OutcomeUnknown),
            Err(error) => self.fail(share, error),
        }
    }

    /// Records the outcome of the share's first operation. A range adds up its deleted keys over all
    /// its replies, and stays in the share while it has more to delete.
    fn settle(&mut self, share: &mut Share, mut outcome: Outcome) {
        let so_far = &mut self.outcomes[share.places[0]];
        share.resume = None;
        match &mut outcome {
            Outcome::Found(_, value) => {
                self.allowance = self.allowance.saturating_sub(value.len() as u32);
            }
            Outcome::RangeDeleted { keys, rest } => {
                share.resume = rest.take();
                if let Some(Outcome::RangeDeleted { keys: earlier, .. }) = so_far {
                    *keys += *earlier;
                }
            }
            Outcome::Checked if *so_far == Some(Outcome::NotEmpty) => outcome = Outcome::NotEmpty,
            _ => {}
        }
        *so_far = Some(outcome);
        if share.resume.is_none() {
            share.places.pop_front();
        }
    }

    /// Fails all operations that are left in the share.
    fn fail(&mut self, share: &mut Share, error: RouteError) {
        for place in share.places.drain(..) {
            let error = error.clone();
            let error = if self.operations[place].is_read() { error.of_read() } else { error };
            // A range can fail on several partitions. A failure that is in doubt must not be
            // overwritten, or the client would take it that nothing was deleted.
            if !self.failures.get(&place).is_some_and(RouteError::is_in_doubt) {
                self.failures.insert(place, error);
            }
        }
    }

    /// Returns each operation's result. If there are failures and no operation has an outcome, the
    /// batch fails as a whole, with an error that is in doubt if there is one.
    fn into_results(mut self) -> Result<Vec<Result<Outcome, RouteError>>, RouteError> {
        let worst = self.failures.values().max_by_key(|error| error.is_in_doubt());
        if let Some(error) = worst.filter(|_| self.outcomes.iter().all(Option::is_none)) {
            return Err(error.clone());
        }
        let result = |(place, outcome)| match (self.failures.remove(&place), outcome) {
            (None, Some(outcome)) => Ok(outcome),
            // An empty range reaches no partition.
            (None, None) => Ok(Outcome::RangeDeleted { keys: 0, rest: None }),
            // The range is partly deleted, so its error must not say that nothing was applied.
            (Some(_), Some(Outcome::RangeDeleted { keys: 1.., .. })) => {
                Err(RouteError::OutcomeUnknown)
            }
            (Some(error), _) => Err(error),
        };
        Ok(self.outcomes.into_iter().enumerate().map(result).collect())
    }
}
