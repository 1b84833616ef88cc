//! How many bytes this node's replicas hold, and how many operations they serve, as their state machines count them.

use std::sync::Arc;

use dashmap::DashMap;
use raftstore::{Index, PartitionId};
use serde::{Deserialize, Serialize};

/// The bytes of a partition's keys, values, locks and sequences, once its log is applied up to `index`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub(crate) index: Index,
    pub(crate) bytes: u64,
}

/// How large and how busy a partition is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Weight {
    pub(crate) bytes: u64,
    /// Operations a second, on the replica that serves the most.
    pub(crate) load: u64,
}

/// The latest size of each partition and its count of operations, until they are collected. An idle partition has
/// no entry, and so costs nothing here. Clones share the readings.
#[derive(Clone, Default)]
pub(crate) struct Meters {
    sizes: Arc<DashMap<PartitionId, Usage>>,
    operations: Arc<DashMap<PartitionId, u64>>,
}

impl Meters {
    /// Records a partition's size. A state machine calls this when it opens with data, is restored, or
    /// has changed in size. With the on-disk engine, a change counts once the store has flushed it.
    pub(crate) fn record(&self, partition: PartitionId, usage: Usage) {
        self.sizes.insert(partition, usage);
    }

    pub(crate) fn count(&self, partition: PartitionId, operations: u64) {
        *self.operations.entry(partition).or_default() += operations;
    }

    /// Removes and returns the sizes that were recorded since the last call.
    pub(crate) fn collect(&self) -> Vec<(PartitionId, Usage)> {
        drain(&self.sizes)
    }

    /// Removes and returns the counts of operations since the last call.
    pub(crate) fn collect_operations(&self) -> Vec<(PartitionId, u64)> {
        drain(&self.operations)
    }
}

fn drain<T: Copy>(map: &DashMap<PartitionId, T>) -> Vec<(PartitionId, T)> {
    let mut readings = Vec::new();
    map.retain(|&partition, &mut reading| {
        readings.push((partition, reading));
        false
    });
    readings
}
