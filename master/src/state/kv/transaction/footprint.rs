//! What a transaction holds in a partition, and which requests that is in the way of.

use std::collections::{BTreeMap, BTreeSet};

use super::Work;
use crate::state::kv::{Operation, Span, Target};

/// Whether something is only read. Two reads never conflict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Access {
    fn of(operation: &Operation) -> Self {
        if operation.is_read() { Self::Read } else { Self::Write }
    }
}

/// The keys, ranges and locks that one transaction reads or writes.
#[derive(Default)]
pub(crate) struct Footprint {
    /// Whether it reads the whole partition, with its locks and sequences.
    is_total: bool,
    writes: bool,
    keys: BTreeMap<Vec<u8>, Access>,
    spans: Vec<(Span, Access)>,
    /// The locks that it checks.
    locks: BTreeSet<String>,
}

impl Footprint {
    pub(super) fn of(work: &Work) -> Self {
        let mut footprint = Self { is_total: work.is_export(), ..Self::default() };
        for operation in work.operations() {
            let access = Access::of(operation);
            footprint.writes |= access == Access::Write;
            match operation.target() {
                Target::Key(key) => {
                    let held = footprint.keys.entry(key.into()).or_insert(access);
                    *held = access.max(*held);
                }
                Target::Span(span) => footprint.spans.push((span.clone(), access)),
                Target::Lock(name) => _ = footprint.locks.insert(name.to_owned()),
            }
        }
        footprint
    }

    /// Whether nothing in the partition may change.
    pub(crate) fn is_total(&self) -> bool {
        self.is_total
    }

    pub(crate) fn blocks(&self, target: Target, access: Access) -> bool {
        let conflicts = |held: Access| held.max(access) == Access::Write;
        let spans = || self.spans.iter().filter(|(_, held)| conflicts(*held)).map(|(span, _)| span);
        (self.is_total && access == Access::Write)
            || match target {
                Target::Key(key) => {
                    self.keys.get(key.as_bytes()).is_some_and(|&held| conflicts(held))
                        || spans().any(|span| span.contains(key))
                }
                Target::Span(wanted) => {
                    self.keys.range::<[u8], _>(wanted.bounds()).any(|(_, &held)| conflicts(held))
                        || spans().any(|span| !span.intersection(wanted).is_empty())
                }
                Target::Lock(name) => access == Access::Write && self.checks_lock(name),
            }
    }

    pub(crate) fn checks_lock(&self, name: &str) -> bool {
        self.locks.contains(name)
    }

    pub(crate) fn blocks_any(&self, operations: &[Operation]) -> bool {
        operations.iter().any(|operation| self.blocks(operation.target(), Access::of(operation)))
    }

    pub(super) fn blocks_work(&self, work: &Work) -> bool {
        (self.writes && work.is_export()) || self.blocks_any(work.operations())
    }
}
