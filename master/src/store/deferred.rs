//! Changes that must be atomic, and whose leaves are too many for one of sled's batches.
//!
//! They are first written side by side in a table of their own, along with their index, and then
//! moved to their places a few at a time. If a crash comes between, opening the space ends the move.

use std::io;

use itertools::Itertools;
use raftstore::PartitionId;
use serde::{Deserialize, Serialize};

use super::Direction;
use super::applied::Applied;
use super::disk::Disk;
use super::keys::{self, PARTITION_BYTES, Table};
use super::overlay::Layer;
use crate::base::format::{self, versioned};

/// One deferred change, where `None` is a removal. Its key in the deferred table is the number of the
/// table that it belongs in, followed by its own key.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Change<'a>(#[serde(borrow, with = "serde_bytes")] Option<&'a [u8]>);

versioned!(Change<'_>, "deferred change", 1);

/// Commits the changes. `applied` has their index, and the extent from before them.
pub(super) fn write(
    disk: &Disk,
    partition: PartitionId,
    changes: &Layer,
    applied: Applied,
) -> io::Result<()> {
    disk.write(|batch| {
        for (key, value) in changes {
            let key = keys::record(partition, Table::Deferred, &key[PARTITION_BYTES..]);
            batch.set(&key, Some(&format::encode(&Change(value.as_deref()))))?;
        }
        applied.write(partition, batch)
    })
}

/// Moves the partition's deferred changes, if it has any, and counts them.
pub(super) fn settle(disk: &Disk, partition: PartitionId, applied: &mut Applied) -> io::Result<()> {
    let step = applied.extent.max_batch_keys(disk.budget()).unwrap_or(usize::MAX);
    let deferred = disk.scan(keys::table(partition, Table::Deferred), Direction::Forward);
    for some in &deferred.chunks(step.div_ceil(2)) {
        let mut changes = Layer::new();
        for found in some {
            let found = found?;
            let stored = disk.value(&found)?;
            let Change(value) = format::decode(&stored)?;
            let key = keys::within(partition, &found.key()[PARTITION_BYTES + 1..]);
            changes.insert(key.into(), value.map(|value| stored.slice_ref(value)));
            changes.insert(found.key().into(), None);
        }
        disk.write(|batch| {
            applied.extent.write(&changes, batch)?;
            applied.write(partition, batch)
        })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        format::assert_pinned(Change(Some(b"ab")), b"\x01\x01\x02ab");
        format::assert_pinned(Change(None), b"\x01\x00");
        assert_eq!(Table::Deferred as u8, 2);
    }
}
