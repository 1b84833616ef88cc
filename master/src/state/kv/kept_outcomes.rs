//! What a partition keeps of a batch that has an idempotency key: the outcome of each operation.
//!
//! A whole reply would not do, because a split or a merge divides a repeat differently. An outcome never
//! changes once it is kept, so the records of two partitions are joined by taking all of both.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::region::Scope;
use super::{Answer, Batch, Operation, Outcome, Refusal, Region, Scheme, Share, Span, Target};
use crate::base::format::versioned;

/// The outcomes of one request that a partition knows of.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct KeptOutcomes {
    pub(super) refusal: Option<Refusal>,
    /// The outcomes of operations on one name, by their places.
    names: BTreeMap<u32, Outcome>,
    passes: Vec<Pass>,
}

versioned!(KeptOutcomes, "kept outcomes of a batch", 1);

/// One command's work on an operation on a range.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Pass {
    place: u32,
    region: Region,
    /// A point that the operation reaches. Only the share that has it reports the outcome, which therefore
    /// counts once.
    anchor: String,
    outcome: Outcome,
}

impl Pass {
    /// The key from which the region has yet to be deleted.
    fn rest(&self) -> Option<&str> {
        if let Outcome::RangeDeleted { rest, .. } = &self.outcome { rest.as_deref() } else { None }
    }

    /// Whether this pass, or one before it, has dealt with a key.
    pub(super) fn has_passed(&self, scheme: Scheme, key: &[u8]) -> bool {
        Scope { scheme, region: &self.region }.has(key)
            && self.rest().is_none_or(|rest| key < rest.as_bytes())
    }
}

impl KeptOutcomes {
    pub(super) fn join(&mut self, other: Self) {
        self.refusal = self.refusal.take().or(other.refusal);
        self.names.extend(other.names);
        for pass in other.passes {
            if !self.passes.contains(&pass) {
                self.passes.push(pass);
            }
        }
    }

    /// Keeps the outcomes of a share's first operations.
    pub(super) fn record(&mut self, scheme: Scheme, share: &Share, outcomes: &[Outcome]) {
        let scope = Scope { scheme, region: &share.region };
        for ((place, operation), outcome) in placed(share).zip(outcomes.iter().cloned()) {
            match operation.target() {
                Target::Span(span) => {
                    let (region, anchor) =
                        (share.region.clone(), scope.points(span).start().into());
                    self.passes.push(Pass { place, region, anchor, outcome });
                }
                Target::Key(_) | Target::Lock(_) => _ = self.names.insert(place, outcome),
            }
        }
    }

    /// The operations of a share that have yet to be carried out, each with its earlier passes.
    pub(super) fn remainder<'a>(
        &self,
        scheme: Scheme,
        share: &Share<'a>,
    ) -> (Share<'a>, Vec<Vec<Pass>>) {
        let scope = Scope { scheme, region: &share.region };
        let is_done = |place, operation: &Operation| match operation.target() {
            Target::Span(span) => self.is_finished(place, scope, span),
            Target::Key(_) | Target::Lock(_) => self.names.contains_key(&place),
        };
        let left = placed(share).filter(|&(place, operation)| !is_done(place, operation));
        let (places, operations): (Vec<_>, _) = left.map(|(at, it)| (at, it.clone())).unzip();
        let passes = places.iter().map(|&place| self.passes_of(place).cloned().collect()).collect();
        let batch = Batch { operations, ..share.batch };
        (Share { region: share.region.clone(), places, batch }, passes)
    }

    /// The outcomes of a share's operations, up to the first that is not finished. A range counts all the
    /// keys that its passes have deleted.
    pub(super) fn outcomes(&self, scheme: Scheme, share: &Share) -> Vec<Outcome> {
        let (scope, mut outcomes) = (Scope { scheme, region: &share.region }, Vec::new());
        for (place, operation) in placed(share) {
            let Target::Span(span) = operation.target() else {
                let Some(outcome) = self.names.get(&place) else { break };
                outcomes.push(outcome.clone());
                continue;
            };
            let own =
                self.passes_of(place).filter(|it| share.region.contains(it.anchor.as_bytes()));
            let sum = own.fold(operation.outcome_on_nothing(), |sum, it| sum.and(&it.outcome));
            if self.is_finished(place, scope, span) {
                outcomes.push(sum);
                continue;
            }
            let whole = self.passes_of(place).filter(|pass| pass.region.covers(&share.region));
            if let (Outcome::RangeDeleted { keys, .. }, Some(rest)) =
                (sum, whole.filter_map(Pass::rest).max())
            {
                outcomes.push(Outcome::RangeDeleted { keys, rest: Some(rest.to_owned()) });
            }
            break;
        }
        outcomes
    }

    /// The answer to the repeat of an atomic batch, or `None` while some of this share has yet to commit.
    pub(super) fn answer(&self, scheme: Scheme, share: &Share) -> Option<Answer> {
        let outcomes =
            Some(self.outcomes(scheme, share)).filter(|it| it.len() == share.places.len());
        self.refusal.clone().map(Answer::Refused).or(outcomes.map(Answer::Done))
    }

    fn passes_of(&self, place: u32) -> impl Iterator<Item = &Pass> {
        self.passes.iter().filter(move |pass| pass.place == place)
    }

    fn is_finished(&self, place: u32, scope: Scope, span: &Span) -> bool {
        let finished = self.passes_of(place).filter(|pass| pass.rest().is_none());
        scope.points(span).is_covered_by(finished.map(|pass| &pass.region))
    }
}

fn placed<'s, 'a>(share: &'s Share<'a>) -> impl Iterator<Item = (u32, &'s Operation<'a>)> {
    share.places.iter().copied().zip(&share.batch.operations)
}
