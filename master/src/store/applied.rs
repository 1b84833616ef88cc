//! The log index that a partition's records reflect, and how much space they take.

use raftstore::Index;
use serde::{Deserialize, Serialize};

use super::Table;
use crate::base::format::versioned;

/// What a record of a lock or a sequence counts for beyond its bytes. It is more than the header of
/// a key's record, which is taken off every record to tell a volume's use.
const SURCHARGE_BYTES: usize = 16;

/// A partition's applied index and its size at that index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Applied {
    pub(crate) index: Index,
    pub(crate) extent: Extent,
}

versioned!(Applied, "applied index", 1);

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
        let Some(besides_value) = Self::weight_of_key(key) else { return };
        let bytes = |value: Option<usize>| value.map_or(0, |value| (besides_value + value) as u64);
        self.records =
            (self.records + u64::from(new.is_some())).saturating_sub(old.is_some().into());
        self.bytes = (self.bytes + bytes(new)).saturating_sub(bytes(old));
    }

    /// What a record counts for besides its value, or `None` if its table is not counted.
    pub(super) fn weight_of_key(key: &[u8]) -> Option<usize> {
        const KEYS: u8 = Table::Keys as u8;
        const LOCKS: u8 = Table::Locks as u8;
        const SEQUENCES: u8 = Table::Sequences as u8;
        match key {
            [KEYS, key @ ..] => Some(key.len()),
            [LOCKS..=SEQUENCES, name @ ..] => Some(name.len() + SURCHARGE_BYTES),
            _ => None,
        }
    }
}
