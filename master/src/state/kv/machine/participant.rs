//! A partition's side of a [transaction](crate::state::kv::transaction).

use std::io;

use raftstore::Command;

use super::KeyValueFsm;
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::state::kv::export::{EXPORT_TIME, Export};
use crate::state::kv::kept_outcomes::KeptOutcomes;
use crate::state::kv::transaction::{Record, State, Turn};
use crate::state::kv::{
    Answer, Batch, KeyedRequest, Operation, Outcome, Proposal, Reply, Share, Standing, Step,
    TransactionId, VersionEpoch, Work,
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
            (Step::Refuse(_, work, _) | Step::Recall(_, work), _) if !self.owns_work(&work) => {
                Standing::Moved
            }
            (Step::Refuse(request, work, refusal), _) => {
                if let Some(earlier) = self.kept_answer(Some(request), &work, entry)? {
                    return Ok(earlier);
                }
                let mut kept = KeptOutcomes::default();
                kept.refusal = Some(refusal.clone());
                self.kept.keep_outcomes(&mut *self.storage, request, entry, &kept)?;
                Standing::Answered(Answer::Refused(refusal))
            }
            (Step::Recall(request, work), _) => {
                let kept = self.kept_answer(Some(request), &work, entry)?;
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
        let refusal = match self.owns_work(&proposal.work) {
            true => self.kept_answer(proposal.request, &proposal.work, entry)?,
            false => Some(Reply::Transaction(Standing::Moved)),
        };
        if let Some(reply) = refusal {
            self.transactions.remove(&mut *self.storage, id);
            return Ok(reply);
        }
        let standing = match (self.transactions.turn_of(id, &proposal.work), &proposal.work) {
            (Turn::Yield, _) => Standing::Yielded,
            (_, Work::Batch(_) | Work::Export(_)) if self.ownership.is_draining() => {
                Standing::Yielded
            }
            (Turn::Wait, _) => Standing::Waiting,
            (Turn::Go, Work::Export(_) | Work::Place(_)) => Standing::Prepared(0),
            (Turn::Go, Work::Batch(share))
                if self.would_show_expiry(&share.batch.operations)? =>
            {
                Standing::Yielded
            }
            (Turn::Go, Work::Batch(share)) => self.try_out(share, epoch)?,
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

    fn owns_work(&self, work: &Work) -> bool {
        match work {
            Work::Batch(share) => self.owns_share(share),
            Work::Export(region) => self.ownership.region.covers(region),
            Work::Place(operations) => self.owns_all(operations, None),
        }
    }

    /// Runs a batch, and drops its changes.
    fn try_out(
        &self,
        Share { region, batch, .. }: &Share,
        epoch: VersionEpoch,
    ) -> io::Result<Standing> {
        let mut versions = self.ledger.versions;
        if let Some(at) = batch.operations.iter().position(Operation::stores)
            && versions.take(epoch, SPARE_VERSIONS).is_none()
        {
            return Ok(Standing::Failed(at as u32, Outcome::Exhausted));
        }
        // The outcomes are not used, so the time does not matter.
        let mut write_set = self.write_set(Some(region), epoch, Timestamp::default());
        Ok(match write_set.run(batch.clone())? {
            Reply::Outcomes(outcomes) => {
                Standing::Prepared(outcomes.iter().map(Outcome::gotten_bytes).sum())
            }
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
        let request = proposal.request.filter(|_| decides);
        if let Some(answer) = self.kept_answer(request, &proposal.work, entry)? {
            self.transactions.remove(&mut *self.storage, id);
            return Ok(answer);
        }
        let (mut outcomes, mut export) = (Vec::new(), None);
        match &mut proposal.work {
            Work::Export(region) => {
                let (last, now) = (self.ledger.versions.last(), self.timers.clock.estimate());
                export = Some(Export::begin(&*self.storage, self.scope(Some(region)), last, now));
                proposal.patience = EXPORT_TIME;
            }
            Work::Place(_) => {}
            Work::Batch(share) => {
                let operations =
                    share.batch.operations.iter().cloned().map(Operation::unconditional);
                let batch = Batch { operations: operations.collect(), ..share.batch };
                match self.change_keys(batch, (Some(&share.region), &[]), entry, epoch)? {
                    Reply::Outcomes(done) => outcomes = done,
                    _ => return Ok(Reply::Exhausted),
                }
                if let Some(request) = proposal.request {
                    // A merge may have brought the outcomes of another share.
                    let mut kept =
                        self.kept_outcomes(request, entry)?.ok().flatten().unwrap_or_default();
                    kept.record(self.place.scheme, share, &outcomes);
                    self.kept.keep_outcomes(&mut *self.storage, request, entry, &kept)?;
                }
                (share.places, share.batch.operations) = Default::default();
            }
        }
        if decides || export.is_some() {
            let record = Record { state: State::Committed, since: entry.index(), proposal };
            self.transactions.store(&mut *self.storage, id, &record);
        } else {
            self.transactions.remove(&mut *self.storage, id);
        }
        export.into_iter().for_each(|export| self.transactions.attach(id, export));
        Ok(Reply::Transaction(Standing::Committed(Some(outcomes))))
    }

    /// The reply for a request that must not be carried out, mostly because it has been.
    fn kept_answer(
        &self,
        request: Option<KeyedRequest>,
        work: &Work,
        entry: &Command,
    ) -> io::Result<Option<Reply>> {
        let (Some(request), Work::Batch(share)) = (request, work) else { return Ok(None) };
        let answer = |kept: KeptOutcomes| {
            let answer = kept.answer(self.place.scheme, share);
            Reply::Transaction(answer.map_or(Standing::Yielded, Standing::Answered))
        };
        Ok(self.kept_outcomes(request, entry)?.map_or_else(Some, |kept| kept.map(answer)))
    }
}
