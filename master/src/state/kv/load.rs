//! Counts the operations that a replica serves, and on request notes which names they are on.

use std::cell::RefCell;

use raftstore::PartitionId;

use super::Operation;
use crate::state::usage::Meters;

/// How many names are noted each time.
const NOTED_NAMES: usize = 256;

/// One replica's measure of its load. None of it is replicated.
pub(super) struct LoadMeter {
    partition: PartitionId,
    meters: Meters,
    /// The names that have been noted since they were last asked for. Nothing is noted before that.
    names: RefCell<Option<Vec<String>>>,
}

impl LoadMeter {
    pub(super) fn new(partition: PartitionId, meters: Meters) -> Self {
        Self { partition, meters, names: RefCell::default() }
    }

    /// Counts the operations of a request, and may note the name of one.
    pub(super) fn count_all(&self, operations: &[Operation]) {
        self.count(operations.len(), || fastrand::choice(operations)?.key());
    }

    pub(super) fn count<'a>(&self, operations: usize, name: impl FnOnce() -> Option<&'a str>) {
        self.meters.count(self.partition, operations as u64);
        if let Some(names) = self.names.borrow_mut().as_mut().filter(|it| it.len() < NOTED_NAMES) {
            names.extend(name().map(str::to_owned));
        }
    }

    /// Returns the names that have been noted, and starts again.
    pub(super) fn take_names(&self) -> Vec<String> {
        self.names.replace(Some(Vec::new())).unwrap_or_default()
    }
}
