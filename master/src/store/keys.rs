//! Where a record lies in the store: under its partition's id, then its table, then its own key.
//!
//! The id is big-endian, so a partition is one range of keys, and so is a volume.

use std::ops::Range;

use raftstore::PartitionId;
use smallvec::SmallVec;

/// A record's full key. A short one lies within the nodes of a map, where it is quick to compare.
pub(super) type Key = SmallVec<[u8; 32]>;

/// A kind of record. The numbers are stored: add to them, and never reuse one.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Table {
    /// The log index that the other tables reflect. It sorts first, so an erasure removes it first.
    Applied = 0,
    Receipts = 1,
    /// Changes that count as made, and have yet to reach their own tables.
    Deferred = 2,
    /// From here on, tables hold a machine's own state, and are in its snapshots.
    Ledger = 16,
    Keys = 17,
    Locks = 18,
    LocksByExpiry = 19,
    Sequences = 20,
    Cluster = 32,
    Nodes = 33,
    Volumes = 34,
    RetiredVolumes = 35,
    Placements = 36,
    Users = 37,
    RateLimits = 38,
    Restorations = 39,
    Numberings = 40,
    Grants = 41,
}

pub(super) const FIRST_STATE_TABLE: u8 = Table::Ledger as u8;
pub(super) const PARTITION_BYTES: usize = size_of::<u64>();

/// Builds a full key from `rest`, which is a table's number followed by a key.
pub(super) fn within(partition: PartitionId, rest: &[u8]) -> Vec<u8> {
    [&partition.0.to_be_bytes(), rest].concat()
}

pub(super) fn record(partition: PartitionId, table: Table, key: &[u8]) -> Key {
    let mut record = Key::from_slice(&partition.0.to_be_bytes());
    record.push(table as u8);
    record.extend_from_slice(key);
    record
}

pub(super) fn table(partition: PartitionId, table: Table) -> Range<Vec<u8>> {
    within(partition, &[table as u8])..within(partition, &[table as u8 + 1])
}

/// The records of a table whose own keys are in `range`.
pub(super) fn records(partition: PartitionId, table: Table, range: Range<&[u8]>) -> Range<Vec<u8>> {
    record(partition, table, range.start).into_vec()..record(partition, table, range.end).into_vec()
}

/// All that a snapshot of the partition holds.
pub(super) fn state(partition: PartitionId) -> Range<Vec<u8>> {
    within(partition, &[FIRST_STATE_TABLE])..self::partition(partition).end
}

pub(super) fn partition(partition: PartitionId) -> Range<Vec<u8>> {
    partitions(partition..PartitionId(partition.0 + 1))
}

pub(super) fn partitions(ids: Range<PartitionId>) -> Range<Vec<u8>> {
    within(ids.start, &[])..within(ids.end, &[])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_pinned() {
        use Table::{Applied, Cluster, Keys, Nodes, Receipts, RetiredVolumes, Volumes};
        assert_eq!(*record(PartitionId(258), Keys, b"key"), *b"\0\0\0\0\0\0\x01\x02\x11key");
        let tables = [Applied, Receipts, Keys, Cluster, Nodes, Volumes, RetiredVolumes];
        assert_eq!(tables.map(|table| table as u8), [0, 1, 17, 32, 33, 34, 35]);
    }
}
