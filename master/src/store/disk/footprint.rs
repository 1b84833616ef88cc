//! Estimates the memory that changes hold in sled, which keeps the whole leaf of each.
//!
//! Sled tells how many leaves it has loaded or flushed, and not their size in memory. So a leaf is
//! taken to be full of entries like the one that was written or replaced in it.

use super::LEAF_KEYS;
use super::chunks::CHUNK_BYTES;

/// What an entry takes in memory beyond its key and value.
const ENTRY_OVERHEAD_BYTES: usize = 48;

/// The size of a leaf that is full of records of this size.
pub(in crate::store) fn leaf_bytes(record_bytes: usize) -> usize {
    LEAF_KEYS * (ENTRY_OVERHEAD_BYTES + record_bytes.min(CHUNK_BYTES))
}

#[derive(Clone, Copy, Default)]
pub(super) struct Footprint {
    /// The changes themselves, which is all that a run of neighbouring keys holds.
    own: usize,
    /// How much of that replaced nothing.
    growth: usize,
    /// How much of it is gone.
    shrinkage: usize,
    /// Their leaves, if no two changes share one.
    scattered: usize,
    largest_leaf: usize,
}

impl Footprint {
    /// The footprint of replacing a record of `old` bytes by one of `new`. Either may be 0, for none.
    pub(super) fn of_change(old: usize, new: usize) -> Self {
        let (own, leaf) = (ENTRY_OVERHEAD_BYTES + old.max(new), leaf_bytes(old.max(new)));
        let growth = if old == 0 { own } else { new.saturating_sub(old) };
        let shrinkage = old.saturating_sub(new);
        Self { own, growth, shrinkage, scattered: own + leaf, largest_leaf: leaf }
    }

    /// The footprint of removing whole leaves, which hold nothing but these `bytes`.
    pub(super) fn of_erasure(bytes: usize) -> Self {
        Self { own: bytes, shrinkage: bytes, ..Self::default() }
    }

    pub(super) fn add(&mut self, other: Self) {
        self.own += other.own;
        self.growth += other.growth;
        self.shrinkage += other.shrinkage;
        self.scattered += other.scattered;
        self.largest_leaf = self.largest_leaf.max(other.largest_leaf);
    }

    /// The bytes that a flush will write, given that the changes had to load this many leaves.
    pub(super) fn dirtied(self, leaves: u64) -> usize {
        self.own.max(self.in_leaves(leaves))
    }

    /// The disk that a flush needs, given what the changes have `dirtied`. Sled overwrites nothing,
    /// and rounds a leaf up by as much as a quarter.
    pub(super) fn written(self, dirtied: usize) -> u64 {
        dirtied.saturating_sub(self.shrinkage) as u64 * 5 / 4
    }

    /// The bytes that stay in memory, given that this many leaves were written for the first time.
    pub(super) fn pinned(self, leaves: u64) -> usize {
        self.growth.max(self.in_leaves(leaves))
    }

    fn in_leaves(self, leaves: u64) -> usize {
        self.scattered.min(self.largest_leaf.saturating_mul(leaves as usize))
    }
}
