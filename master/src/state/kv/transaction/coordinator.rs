//! Takes a transaction through its steps. The coordinator stores nothing, so it may vanish at any moment.

use std::ops::Range;
use std::time::Duration;

use futures_util::future::join_all;
use raftstore::{Error, PartitionId};
use raftstore_api::limits::MAX_GOTTEN_BYTES;

use super::{Age, Chore, Proposal, Standing, Step, TransactionId, Work};
use crate::state::kv::{Answer, KeyedRequest, Operation, Outcome, Refusal};

/// The most steps that are under way at once.
const MAX_FAN_OUT: usize = 4096;
/// How far a transaction's patience grows, when it keeps being overdue.
const MAX_PATIENCE: Duration = Duration::from_secs(60);

/// How a coordinator reaches partitions, and how it waits.
pub(crate) trait Courier: Sync {
    /// Has a partition apply a step, at most once.
    fn send(
        &self,
        to: PartitionId,
        id: TransactionId,
        step: Step,
    ) -> impl Future<Output = Result<Standing, Error>> + Send;

    /// Waits before another try, for longer in later rounds. Returns `false` if the time is up.
    fn pause(&self, round: u32) -> impl Future<Output = bool> + Send;

    /// Has a chore run in the background.
    fn defer(&self, chore: Chore);
}

/// The work of one partition.
pub(crate) struct Part<'a> {
    pub(crate) partition: PartitionId,
    pub(crate) work: Work<'a>,
}

/// Work for several partitions, to be done at one instant.
pub(crate) struct Transaction<'a> {
    pub(crate) age: Age,
    /// The first is the decider's. In each repeat of a request it must have the same first point.
    pub(crate) parts: Vec<Part<'a>>,
    pub(crate) request: Option<KeyedRequest>,
    /// How long the first attempt may take before any node may abort it.
    pub(crate) patience: Duration,
}

/// How a transaction has ended.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    /// It has committed, with these outcomes for each part.
    Committed(TransactionId, Vec<Vec<Outcome>>),
    Refused(Refusal),
}

/// Why there is no [`Verdict`]. Unless it is in doubt, nothing has been written.
#[derive(Debug, PartialEq)]
pub(crate) enum Failure {
    /// Other transactions were in the way.
    Contended,
    /// Another node has aborted it.
    Overdue,
    /// The answer to a step was lost.
    Unanswered,
    InDoubt,
    /// This partition does not own its part, so the work must be divided again.
    Moved {
        partition: PartitionId,
        is_in_doubt: bool,
    },
    Partition(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        if error.is_outcome_unknown() { Self::Unanswered } else { Self::Partition(error) }
    }
}

impl Transaction<'_> {
    /// Makes attempts until one has a verdict, or until another would be unsafe or too late.
    pub(crate) async fn run(&self, courier: &impl Courier) -> Result<Verdict, Failure> {
        let mut operations = self.parts.iter().flat_map(|part| part.work.operations());
        let writes = !operations.all(Operation::is_read);
        let (mut id, mut patience) = (TransactionId { age: self.age, attempt: 0 }, self.patience);
        let mut is_in_doubt = false;
        loop {
            let mut attempt = Attempt { transaction: self, courier, id, patience, left: None };
            let failure = match attempt.run().await {
                Ok(verdict) => return Ok(verdict),
                Err(Failure::InDoubt) if !writes => Failure::Unanswered,
                Err(failure) => failure,
            };
            drop(attempt);
            is_in_doubt |= failure == Failure::InDoubt;
            let may_repeat = match failure {
                Failure::Contended | Failure::Unanswered => true,
                Failure::Overdue => {
                    patience = MAX_PATIENCE.min(2 * patience).max(patience);
                    true
                }
                Failure::InDoubt => self.request.is_some(),
                Failure::Partition(_) => false,
                Failure::Moved { partition, is_in_doubt: is_too } => {
                    return Err(Failure::Moved { partition, is_in_doubt: is_in_doubt || is_too });
                }
            };
            if !(may_repeat && courier.pause(id.attempt).await) {
                return Err(if is_in_doubt { Failure::InDoubt } else { failure });
            }
            id.attempt += 1;
        }
    }
}

/// One attempt. However it ends, and even if it is dropped half way, it leaves its chore to the courier.
struct Attempt<'a, C: Courier> {
    transaction: &'a Transaction<'a>,
    courier: &'a C,
    id: TransactionId,
    patience: Duration,
    left: Option<Chore>,
}

impl<C: Courier> Drop for Attempt<'_, C> {
    fn drop(&mut self) {
        self.left.take().into_iter().for_each(|chore| self.courier.defer(chore));
    }
}

/// Why a transaction is not to commit.
enum Objection {
    Failed(Refusal),
    /// The decider has this answer to the request already.
    Answered(Answer),
}

impl<C: Courier> Attempt<'_, C> {
    async fn run(&mut self) -> Result<Verdict, Failure> {
        let (id, decider, mut gotten) = (self.id, self.partition(0), 0);
        self.left = Some(Chore::Settle { id, decider, others: Vec::new(), is_whole: false });
        let mut objection = self.prepare(0..1, &mut gotten).await?;
        if objection.is_none() {
            self.left = Some(Chore::Settle { id, decider, others: self.others(), is_whole: true });
            objection = self.prepare(1..self.transaction.parts.len(), &mut gotten).await?;
        }
        match (objection, self.transaction.request) {
            (None, _) => self.commit().await,
            (Some(Objection::Answered(answer)), _) => self.recall(answer).await,
            (Some(Objection::Failed(refusal)), None) => Ok(Verdict::Refused(refusal)),
            // A repeat of the request may have committed meanwhile. The decider's log puts the two in order.
            (Some(Objection::Failed(refusal)), Some(request)) => {
                match self.send(0, Step::Refuse(request, self.work(0), refusal)).await? {
                    Standing::Answered(answer) => self.recall(answer).await,
                    Standing::Moved => Err(self.moved(0, false)),
                    _ => Err(Failure::Unanswered),
                }
            }
        }
    }

    /// Prepares these parts, and adds the bytes that their gets will return to `gotten`.
    async fn prepare(
        &self,
        parts: Range<usize>,
        gotten: &mut u32,
    ) -> Result<Option<Objection>, Failure> {
        let (mut waiting, mut round) = (Vec::from_iter(parts), 0);
        while !waiting.is_empty() {
            if round > 0 && !self.courier.pause(round - 1).await {
                return Err(Failure::Contended);
            }
            let step = |part| if round == 0 { self.proposal(part) } else { Step::Resume };
            let send = |at: usize| self.send(waiting[at], step(waiting[at]));
            let standings = on_each(0..waiting.len(), send).await;
            for (part, standing) in std::mem::take(&mut waiting).into_iter().zip(standings) {
                let work = &self.transaction.parts[part].work;
                let fail = |at, outcome| Ok(Some(Objection::Failed(work.refusal(at, outcome))));
                match standing? {
                    Standing::Prepared(bytes) if *gotten + bytes > MAX_GOTTEN_BYTES => {
                        let last_get = work.operations().iter().rposition(Operation::is_get);
                        return fail(last_get.unwrap_or_default(), Outcome::OverAllowance);
                    }
                    Standing::Prepared(bytes) => *gotten += bytes,
                    Standing::Waiting => waiting.push(part),
                    Standing::Failed(at, outcome) => return fail(at as usize, outcome),
                    Standing::Moved => return Err(self.moved(part, false)),
                    Standing::Answered(answer) if part == 0 => {
                        return Ok(Some(Objection::Answered(answer)));
                    }
                    // If a repeat of the request has got ahead, the next attempt hears so from the decider.
                    Standing::Yielded | Standing::Answered(_) => return Err(Failure::Contended),
                    Standing::Absent | Standing::Committed(_) => return Err(Failure::Overdue),
                }
            }
            round += 1;
        }
        Ok(None)
    }

    /// Has the decider commit, and then the others.
    async fn commit(&mut self) -> Result<Verdict, Failure> {
        let decided = match self.insist_on_commit(0).await {
            (Ok(standing @ Standing::Committed(_)), _) => standing,
            (Ok(Standing::Answered(answer)), _) => return self.recall(answer).await,
            // The decider may have committed, and have been told to forget since.
            (_, true) => return Err(Failure::InDoubt),
            (Ok(_), false) => return Err(Failure::Overdue),
            (Err(error), false) => return Err(error.into()),
        };
        let parts = &self.transaction.parts;
        let others = on_each(1..parts.len(), |part| self.insist_on_commit(part)).await;
        let standings = [Ok(decided)].into_iter().chain(others.into_iter().map(|it| it.0));
        let outcomes = standings.map(|standing| match standing {
            Ok(Standing::Committed(Some(outcomes))) => Ok(outcomes),
            _ => Err(Failure::InDoubt),
        });
        let outcomes = outcomes.collect::<Result<_, _>>()?;
        // The records of an export stay until its reader is done.
        let forget = Chore::Forget(self.id, vec![self.partition(0)]);
        self.left = (!parts[0].work.is_export()).then_some(forget);
        Ok(Verdict::Committed(self.id, outcomes))
    }

    /// Repeats a commit whose answer is lost. Returns the last result, and whether any was lost.
    async fn insist_on_commit(&self, part: usize) -> (Result<Standing, Error>, bool) {
        let mut lost = 0;
        loop {
            let result = self.send(part, Step::Commit).await;
            let is_lost = result.as_ref().is_err_and(Error::is_outcome_unknown);
            lost += u32::from(is_lost);
            if !(is_lost && self.courier.pause(lost).await) {
                return (result, lost > 0);
            }
        }
    }

    /// Gathers the answer that the request got before, given the decider's part of it.
    async fn recall(&self, decided: Answer) -> Result<Verdict, Failure> {
        let (first, request) = match (decided, self.transaction.request) {
            (Answer::Refused(refusal), _) => return Ok(Verdict::Refused(refusal)),
            (Answer::Done(outcomes), request) => (outcomes, request.ok_or(Failure::InDoubt)?),
        };
        let recall = |part| self.send(part, Step::Recall(request, self.work(part)));
        let others = on_each(1..self.transaction.parts.len(), recall).await;
        // A partition that has yet to commit has no answer. The next attempt asks it again.
        let others = others.into_iter().zip(1..).map(|(standing, part)| match standing {
            Ok(Standing::Answered(Answer::Done(outcomes))) => Ok(outcomes),
            Ok(Standing::Moved) => Err(self.moved(part, true)),
            _ => Err(Failure::InDoubt),
        });
        let outcomes = [Ok(first)].into_iter().chain(others).collect::<Result<_, _>>()?;
        Ok(Verdict::Committed(self.id, outcomes))
    }

    fn proposal(&self, part: usize) -> Step<'_> {
        Step::Prepare(Proposal {
            decider: self.partition(0),
            others: if part == 0 { self.others() } else { Vec::new() },
            patience: self.patience,
            request: self.transaction.request,
            work: self.work(part),
        })
    }

    fn work(&self, part: usize) -> Work<'_> {
        self.transaction.parts[part].work.clone()
    }

    fn moved(&self, part: usize, is_in_doubt: bool) -> Failure {
        Failure::Moved { partition: self.partition(part), is_in_doubt }
    }

    fn partition(&self, part: usize) -> PartitionId {
        self.transaction.parts[part].partition
    }

    fn others(&self) -> Vec<PartitionId> {
        self.transaction.parts[1..].iter().map(|part| part.partition).collect()
    }

    async fn send(&self, part: usize, step: Step<'_>) -> Result<Standing, Error> {
        self.courier.send(self.partition(part), self.id, step).await
    }
}

/// Makes a call for each position, many at once, and returns the results in order.
pub(in crate::state::kv) async fn on_each<F: Future>(
    positions: Range<usize>,
    call: impl Fn(usize) -> F,
) -> Vec<F::Output> {
    let mut results = Vec::with_capacity(positions.len());
    for first in positions.clone().step_by(MAX_FAN_OUT) {
        results.extend(join_all((first..positions.end.min(first + MAX_FAN_OUT)).map(&call)).await);
    }
    results
}
