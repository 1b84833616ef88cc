//! A partition's side of a [transaction](crate::state::kv::transaction).

use std::io;

use raftstore::Command;

use super::KeyValueFsm;
use crate::base::format;
use crate::state::kv::export::{EXPORT_TIME, Export};
use crate::state::kv::transaction::{Record, State, Turn};
use crate::state::kv::{
    Answer, Batch, KeyedRequest, Operation, Outcome, Proposal, Reply, Standing, Step,
    TransactionId, Version, VersionEpoch, Work,
};

/// A commit must not run out of versions. So a transaction prepares only while more are left than other
/// writes can take before it commits.
const SPARE_VERSIONS: u32 = u32::MAX;

impl KeyValueFsm {
    pub(super) fn take_step(
        &mut self,
        id: TransactionId,
        step: Step,
        entry: &Command,
        epoch: VersionEpoch,
    ) -> io::Result<Reply> {
        let record = self.transactions.record(id).unwrap_or_default();
        let standing = match (step, self.transactions.state(id)) {
            (Step::Prepare(proposal), None | Some(State::Waiting)) => {
                return self.prepare(id, proposal, entry, epoch);
            }
            (Step::Resume, Some(State::Waiting)) => {
                return self.prepare(id, format::decode::<Record>(&record)?.proposal, entry, epoch);
            }
            (Step::Commit, Some(State::Prepared)) => {
                return self.commit(id, format::decode::<Record>(&record)?.proposal, entry, epoch);
            }
            (Step::Abort, Some(State::Waiting | State::Prepared))
            | (Step::Forget, Some(State::Committed)) => {
                self.transactions.remove(&mut *self.storage, id);
                Standing::Absent
            }
            (Step::Refuse(request, refusal), _) => {
                return Ok(match self.kept_answer(Some(request), entry)? {
                    Some(earlier) => earlier,
                    None => self.keep_answer(request, Answer::Refused(refusal), entry),
                });
            }
            (Step::Recall(request), _) => {
                let kept = self.kept_answer(Some(request), entry)?;
                return Ok(kept.unwrap_or(Reply::Transaction(Standing::Absent)));
            }
            (step, Some(State::Committed)) => {
                if step == Step::Renew {
                    self.transactions.renew(id);
                }
                // An export has no outcomes to lose, so a repeat of its commit is as good as the first.
                Standing::Committed(self.transactions.is_export(id).then(Vec::new))
            }
            (_, Some(State::Waiting | State::Prepared)) => Standing::Waiting,
            (_, None) => Standing::Absent,
        };
        Ok(Reply::Transaction(standing))
    }

    /// Prepares a transaction that is new or has been waiting, if it is its turn.
    fn prepare(
        &mut self,
        id: TransactionId,
        proposal: Proposal,
        entry: &Command,
        epoch: VersionEpoch,
    ) -> io::Result<Reply> {
        if let Some(answer) = self.kept_answer(proposal.request, entry)? {
            self.transactions.remove(&mut *self.storage, id);
            return Ok(answer);
        }
        let standing = match (self.transactions.turn_of(id, &proposal.work), &proposal.work) {
            (Turn::Yield, _) => Standing::Yielded,
            (Turn::Wait, _) => Standing::Waiting,
            (Turn::Go, Work::Export | Work::Place(_)) => Standing::Prepared(0),
            (Turn::Go, Work::Batch(batch)) if self.would_show_expiry(&batch.operations)? => {
                Standing::Yielded
            }
            (Turn::Go, Work::Batch(batch)) => self.try_out(batch.clone(), epoch)?,
        };
        let state = match standing {
            Standing::Waiting => Some(State::Waiting),
            Standing::Prepared(_) if matches!(proposal.work, Work::Place(_)) => {
                Some(State::Waiting)
            }
            Standing::Prepared(_) => Some(State::Prepared),
            _ => None,
        };
        match state {
            None => self.transactions.remove(&mut *self.storage, id),
            _ if state == self.transactions.state(id) => {}
            Some(state) => {
                let record = Record { state, since: entry.index(), proposal };
                self.transactions.store(&mut *self.storage, id, &record);
            }
        }
        Ok(Reply::Transaction(standing))
    }

    /// Runs a batch, and drops its changes.
    fn try_out(&self, batch: Batch, epoch: VersionEpoch) -> io::Result<Standing> {
        let mut versions = self.ledger.versions;
        if let Some(at) = batch.operations.iter().position(Operation::stores)
            && versions.take(epoch, SPARE_VERSIONS).is_none()
        {
            return Ok(Standing::Failed(at as u32, Outcome::Exhausted));
        }
        let gotten = |outcome: &Outcome| match outcome {
            Outcome::Found(_, value) => value.len() as u32,
            _ => 0,
        };
        Ok(match self.write_set(epoch).run(batch)? {
            Reply::Outcomes(outcomes) => Standing::Prepared(outcomes.iter().map(gotten).sum()),
            Reply::Aborted(at, outcome) => Standing::Failed(at, outcome),
            other => unreachable!("a batch does not end with {other:?}"),
        })
    }

    /// Does the work of a prepared transaction. All that it depends on has been held, so it cannot fail.
    fn commit(
        &mut self,
        id: TransactionId,
        mut proposal: Proposal,
        entry: &Command,
        epoch: VersionEpoch,
    ) -> io::Result<Reply> {
        let decides = proposal.decider == self.place.partition;
        // Another attempt at the request may have been refused, and its client has been told so.
        if let Some(answer) = self.kept_answer(proposal.request.filter(|_| decides), entry)? {
            self.transactions.remove(&mut *self.storage, id);
            return Ok(answer);
        }
        let (mut outcomes, is_export) = (Vec::new(), proposal.work == Work::Export);
        match &mut proposal.work {
            Work::Export => proposal.patience = EXPORT_TIME,
            Work::Place(_) => {}
            Work::Batch(batch) => {
                let operations = batch.operations.drain(..).map(Operation::unconditional).collect();
                let batch = Batch { operations, ..*batch };
                match self.change_keys(batch, entry.index(), epoch)? {
                    Reply::Outcomes(done) => outcomes = done,
                    _ => return Ok(Reply::Exhausted),
                }
            }
        }
        if let Some(request) = proposal.request {
            self.keep_answer(request, Answer::Done(outcomes.clone()), entry);
        }
        if decides || is_export {
            let record = Record { state: State::Committed, since: entry.index(), proposal };
            self.transactions.store(&mut *self.storage, id, &record);
        } else {
            self.transactions.remove(&mut *self.storage, id);
        }
        if is_export {
            let (last, now) = (Version(self.ledger.versions.0), self.locks.clock().estimate());
            self.transactions.attach(id, Export::begin(&*self.storage, last, now));
        }
        Ok(Reply::Transaction(Standing::Committed(Some(outcomes))))
    }

    /// The reply for a request that must not be carried out, mostly because it has been.
    fn kept_answer(
        &self,
        request: Option<KeyedRequest>,
        entry: &Command,
    ) -> io::Result<Option<Reply>> {
        let Some(KeyedRequest { id, hash }) = request else { return Ok(None) };
        let kept = self.kept.answer(&*self.storage, (id, &hash), entry)?;
        Ok(kept.as_deref().map(format::decode).transpose()?)
    }

    fn keep_answer(
        &mut self,
        KeyedRequest { id, hash }: KeyedRequest,
        answer: Answer,
        entry: &Command,
    ) -> Reply {
        let reply = Reply::Transaction(Standing::Answered(answer));
        self.kept.keep(&mut *self.storage, (id, &hash), entry, &format::encode(&reply));
        reply
    }
}
