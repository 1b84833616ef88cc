//! Divides a batch among the partitions that own its keys, and gathers the outcomes that they send back.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use raftstore::PartitionId;
use raftstore_api::limits::MAX_GOTTEN_BYTES;

use super::RouteError;
use crate::state::kv::{Batch, Mode, Operation, Outcome, Region, Reply, Share, Target};
use crate::state::metadata::Volume;
use crate::store::Direction;

/// The operations of a batch that one partition has yet to carry out.
pub(super) struct Assignment {
    pub(super) partition: PartitionId,
    region: Region,
    /// The operations' indexes in the batch.
    pub(super) places: VecDeque<usize>,
    /// If the first operation is a range that is partly deleted, how far that has come.
    resume: Option<Resume>,
    /// An earlier try may have been applied, so no failure shows that the operations were not.
    is_in_doubt: bool,
}

#[derive(Clone)]
struct Resume {
    key: String,
    /// The keys that have been counted for this assignment.
    deleted: u64,
}

/// The slots of the partitions that an operation reaches.
pub(super) fn slots_of(volume: &Volume, operation: &Operation) -> Range<u32> {
    match operation.target() {
        Target::Span(span) => volume.layout().slots_of(span, volume.partitions()),
        Target::Key(key) | Target::Lock(key) => {
            let slot = volume.layout().slot_of(key, volume.partitions());
            slot..slot + 1
        }
    }
}

impl Assignment {
    /// Groups all the operations by partition, in the order of the regions. A range goes to every partition that
    /// it reaches.
    pub(super) fn divide(volume: &Volume, all: &[Operation]) -> Vec<Self> {
        let (region, places) = (Region::new("", None), (0..all.len()).collect());
        Self { partition: volume.partition(0), region, places, resume: None, is_in_doubt: false }
            .redivide(volume, all)
    }

    /// Divides this assignment by other routes. The new ones have just its region between them, so no range is
    /// deleted twice where a merge has joined that region to another.
    pub(super) fn redivide(self, volume: &Volume, all: &[Operation]) -> Vec<Self> {
        let mut by_slot = BTreeMap::<u32, VecDeque<usize>>::new();
        for &place in &self.places {
            slots_of(volume, &all[place])
                .for_each(|slot| by_slot.entry(slot).or_default().push_back(place));
        }
        let assign = |(slot, places): (u32, VecDeque<usize>)| {
            let region =
                Some(volume.region(slot).intersection(&self.region)).filter(|it| !it.is_empty())?;
            let resume = self.resume.clone().filter(|_| places.front() == self.places.front());
            let (partition, is_in_doubt) = (volume.partition(slot), self.is_in_doubt);
            Some(Self { partition, region, places, resume, is_in_doubt })
        };
        by_slot.into_iter().filter_map(assign).collect()
    }

    /// Builds the share of the remaining operations, out of `all` those of the request.
    pub(super) fn share<'a>(&self, all: &[Operation<'a>], mode: Mode, allowance: u32) -> Share<'a> {
        let mut operations: Vec<_> = self.places.iter().map(|&place| all[place].clone()).collect();
        if let (Some(Operation::DeleteRange(span)), Some(resume)) =
            (operations.first_mut(), &self.resume)
        {
            *span = span.onward(&resume.key, Direction::Forward);
        }
        let places = self.places.iter().map(|&place| place as u32).collect();
        Share { region: self.region.clone(), places, batch: Batch { mode, allowance, operations } }
    }

    /// Takes the keys that have been counted off a reply that counts all of a range's steps.
    pub(super) fn discount(&self, reply: &mut Reply) {
        if let (Reply::Outcomes(outcomes), Some(resume)) = (reply, &self.resume)
            && let Some(Outcome::RangeDeleted { keys, .. }) = outcomes.first_mut()
        {
            *keys = keys.saturating_sub(resume.deleted);
        }
    }
}

/// The results of a batch so far, by each operation's index. A range can have both an outcome and a
/// failure, since it may reach several partitions.
pub(super) struct Progress<'a> {
    pub(super) operations: &'a [Operation<'a>],
    /// Whether partitions keep the outcomes, and so report a range's earlier steps again.
    is_keyed: bool,
    outcomes: Vec<Option<Outcome>>,
    failures: BTreeMap<usize, RouteError>,
    /// How many more bytes the batch's gets may return.
    pub(super) allowance: u32,
    /// The assignments that their partitions have refused, and that must be divided again.
    pub(super) misrouted: Vec<Assignment>,
}

impl<'a> Progress<'a> {
    pub(super) fn new(operations: &'a [Operation<'a>], is_keyed: bool) -> Self {
        let (outcomes, (failures, misrouted)) = (vec![None; operations.len()], Default::default());
        Self { operations, is_keyed, outcomes, failures, allowance: MAX_GOTTEN_BYTES, misrouted }
    }

    pub(super) fn gotten_bytes(&self) -> usize {
        (MAX_GOTTEN_BYTES - self.allowance) as usize
    }

    pub(super) fn has_failed(&self) -> bool {
        !self.failures.is_empty()
    }

    /// Records a partition's reply, and returns the assignment if that partition has more to do.
    pub(super) fn record(
        &mut self,
        mut work: Assignment,
        reply: Result<Reply, RouteError>,
    ) -> Option<Assignment> {
        match reply {
            Ok(Reply::Outcomes(outcomes)) if outcomes.len() <= work.places.len() => {
                outcomes.into_iter().for_each(|outcome| self.settle(&mut work, outcome));
                return Some(work).filter(|work| !work.places.is_empty());
            }
            Ok(_) => self.fail(work, RouteError::OutcomeUnknown),
            Err(RouteError::Moved { is_in_doubt, .. }) => self.set_aside(work, is_in_doubt),
            Err(error) => self.fail(work, error),
        }
        None
    }

    fn set_aside(&mut self, mut work: Assignment, is_in_doubt: bool) {
        work.is_in_doubt |= is_in_doubt;
        // The next partitions will count the range's earlier steps between them.
        if let Some(Resume { deleted, .. }) = work.resume.take_if(|_| self.is_keyed)
            && let Some(Outcome::RangeDeleted { keys, .. }) = &mut self.outcomes[work.places[0]]
        {
            (*keys, work.is_in_doubt) = (keys.saturating_sub(deleted), true);
        }
        self.misrouted.push(work);
    }

    /// Records the outcome of the assignment's first operation. A range adds up its deleted keys over all its
    /// replies, and stays in the assignment while it has more to delete.
    fn settle(&mut self, work: &mut Assignment, mut outcome: Outcome) {
        let (so_far, earlier) = (&mut self.outcomes[work.places[0]], work.resume.take());
        self.allowance = self.allowance.saturating_sub(outcome.gotten_bytes());
        if let Outcome::RangeDeleted { keys, rest } = &mut outcome {
            let deleted = *keys + earlier.map_or(0, |earlier| earlier.deleted);
            work.resume = rest.take().map(|key| Resume { key, deleted });
        }
        *so_far = Some(match so_far.take() {
            Some(sum) => sum.and(&outcome),
            None => outcome,
        });
        if work.resume.is_none() {
            work.places.pop_front();
        }
    }

    /// Fails all operations that are left in the assignment.
    pub(super) fn fail(&mut self, work: Assignment, error: RouteError) {
        let error = error.doubted(work.is_in_doubt);
        for place in work.places {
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
    pub(super) fn into_results(mut self) -> Result<Vec<Result<Outcome, RouteError>>, RouteError> {
        let worst = self.failures.values().max_by_key(|error| error.is_in_doubt());
        if let Some(error) = worst.filter(|_| self.outcomes.iter().all(Option::is_none)) {
            return Err(error.clone());
        }
        let result = |(place, outcome)| match (self.failures.remove(&place), outcome) {
            (None, Some(outcome)) => Ok(outcome),
            // An empty range reaches no partition.
            (None, None) => Ok(self.operations[place].outcome_on_nothing()),
            // The range is partly deleted, so its error must not say that nothing was applied.
            (Some(_), Some(Outcome::RangeDeleted { keys: 1.., .. })) => {
                Err(RouteError::OutcomeUnknown)
            }
            (Some(error), _) => Err(error),
        };
        Ok(self.outcomes.into_iter().enumerate().map(result).collect())
    }
}
