//! The log index that a partition's stored records reflect, and how much space they take.
//!
//! The bytes are counted as changes reach the disk, where the records that they replace are read
//! anyway. So a write need not look at what it overwrites.

use std::io;

use raftstore::{Index, PartitionId};
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::disk::{Batch, leaf_bytes};
use super::keys::{self, PARTITION_BYTES, Table};
use super::overlay::Layer;
use crate::base::format::{self, versioned};

/// What a record of a lock or a sequence counts for beyond its bytes. It is more than the header of
/// a key's record, which is taken off every record to tell a volume's use.
const SURCHARGE_BYTES: usize = 16;

/// A partition's applied index and its size at that index. It is stored with each batch of changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Applied {
    pub(crate) index: Index,
    pub(crate) extent: Extent,
}

versioned!(Applied, "applied index", 1);

impl Applied {
    pub(super) fn write(&self, partition: PartitionId, batch: &mut Batch) -> io::Result<()> {
        let key = keys::record(partition, Table::Applied, &[]);
        batch.set(&key, Some(&format::encode(self))).map(drop)
    }
}

/// A callback that is called when a partition's extent has changed.
pub(crate) type Meter = Box<dyn Fn(Applied) + Send + Sync>;

/// A partition's size: how many records of keys, locks and sequences it has, and the bytes of their
/// keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub(crate) records: u64,
    pub(crate) bytes: u64,
}

impl Extent {
    /// Counts a change from a value of `old` bytes to one of `new`. The key has its table's number.
    pub(crate) fn count(&mut self, key: &[u8], old: Option<usize>, new: Option<usize>) {
        const KEYS: u8 = Table::Keys as u8;
        const LOCKS: u8 = Table::Locks as u8;
        const SEQUENCES: u8 = Table::Sequences as u8;
        let besides_value = match key {
            [KEYS, key @ ..] => key.len(),
            [LOCKS..=SEQUENCES, name @ ..] => name.len() + SURCHARGE_BYTES,
            _ => return,
        };
        let bytes = |value: Option<usize>| value.map_or(0, |value| (besides_value + value) as u64);
        self.records =
            (self.records + u64::from(new.is_some())).saturating_sub(old.is_some().into());
        self.bytes = (self.bytes + bytes(new)).saturating_sub(bytes(old));
    }

    /// About how much memory the leaves of so many changes take, if they are scattered.
    pub(super) fn reach(self, changes: usize) -> usize {
        changes.saturating_mul(self.leaf_bytes()).min(self.bytes as usize)
    }

    /// How many changes may share an atomic batch, unless all the leaves fit its budget together.
    pub(super) fn max_batch_keys(self, budget: Budget) -> Option<usize> {
        let is_large = self.bytes > budget.batch_bytes as u64;
        is_large.then(|| (budget.batch_bytes / self.leaf_bytes()).max(1))
    }

    fn leaf_bytes(self) -> usize {
        leaf_bytes((self.bytes / self.records.max(1)) as usize)
    }

    /// Adds one partition's changes to the batch, and counts them.
    pub(super) fn write(&mut self, changes: &Layer, batch: &mut Batch) -> io::Result<()> {
        for (key, value) in changes {
            let old = batch.set(key, value.as_deref())?;
            self.count(&key[PARTITION_BYTES..], old, value.as_deref().map(<[u8]>::len));
        }
        Ok(())
    }
}
