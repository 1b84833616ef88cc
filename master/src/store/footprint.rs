//! Estimates the memory that changes hold in sled, which keeps the whole leaf of each.
//!
//! Sled tells how many leaves it has loaded or flushed, and not their size in memory. So a leaf is
//! taken to be full of entries like the one that was written or replaced in it.

/// What a changed key is counted as beyond its value, at the least.
const LEAF_SHARE_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, Default)]
pub(super) struct Footprint {
    /// The changes themselves, which is all that a run of neighbouring keys holds.
    own: usize,
    /// Their leaves, if no two changes share one.
    scattered: usize,
    largest_leaf: usize,
}

impl Footprint {
    /// Of one change of `bytes`, in a leaf of `leaf_bytes`.
    pub(super) fn of_change(bytes: usize, leaf_bytes: usize) -> Self {
        Self { own: LEAF_SHARE_BYTES + bytes, scattered: leaf_bytes, largest_leaf: leaf_bytes }
    }

    /// Of removing whole leaves, which hold nothing but these `bytes`.
    pub(super) fn of_erasure(bytes: usize) -> Self {
        Self { own: bytes, ..Self::default() }
    }

    pub(super) fn add(&mut self, other: Self) {
        self.own += other.own;
        self.scattered += other.scattered;
        self.largest_leaf = self.largest_leaf.max(other.largest_leaf);
    }

    /// The bytes held, given that the changes fell in this many leaves.
    pub(super) fn across(self, leaves: u64) -> usize {
        self.own.max(self.scattered.min(self.largest_leaf.saturating_mul(leaves as usize)))
    }
}
