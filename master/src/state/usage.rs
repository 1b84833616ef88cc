//! How many bytes this node's replicas hold, as their state machines count them.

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

/// The latest size of each partition, until it is collected. An idle partition has no entry, and so
/// costs nothing here. Clones share the readings.
#[derive(Clone, Default)]
pub(crate) struct Meters(Arc<DashMap<PartitionId, Usage>>);

impl Meters {
    /// Records a partition's size. A state machine calls this when it opens with data, is restored, or
    /// has changed in size. With the on-disk engine, a change counts once the store has flushed it.
    pub(crate) fn record(&self, partition: PartitionId, usage: Usage) {
        self.0.insert(partition, usage);
    }

    /// Removes and returns the readings that were recorded since the last call.
    pub(crate) fn collect(&self) -> Vec<(PartitionId, Usage)> {
        let mut readings = Vec::new();
        self.0.retain(|&partition, &mut usage| {
            readings.push((partition, usage));
            false
        });
        readings
    }
}
