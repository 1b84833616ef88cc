//! Where a partition's records stand, and how much its keys take.
//!
//! The count is made as changes reach the disk, where the records that they replace are read
//! anyway. So a write need not look at what it overwrites.

use std::io;

use raftstore::Index;
use serde::{Deserialize, Serialize};

use super::disk::Batch;
use super::keys::{PARTITION_BYTES, Table};
use super::overlay::Layer;
use crate::format::{self, Format};

/// It is stored with each batch of a partition's changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Applied {
    #[serde(with = "format::index")]
    pub(crate) index: Index,
    pub(crate) extent: Extent,
}

impl Format for Applied {
    const NAME: &'static str = "applied index";
    const VERSION: u8 = 1;
}

/// Is told when the extent has changed.
pub(crate) type Meter = Box<dyn Fn(Applied) + Send + Sync>;

/// The records of [`Table::Keys`], and the bytes of their own keys and their values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub(crate) records: u64,
    pub(crate) bytes: u64,
}

impl Extent {
    /// Counts a change from a value of `old` bytes to one of `new`. The key has its table's number.
    pub(crate) fn count(&mut self, key: &[u8], old: Option<usize>, new: Option<usize>) {
        if let Some(key) = key.strip_prefix(&[Table::Keys as u8]) {
            let bytes = |value: Option<usize>| value.map_or(0, |value| (key.len() + value) as u64);
            self.records = self.records + u64::from(new.is_some()) - u64::from(old.is_some());
            self.bytes = self.bytes + bytes(new) - bytes(old);
        }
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
