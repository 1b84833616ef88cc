//! How the store shares out the memory that it is given.

pub(crate) const DEFAULT_CACHE_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    /// Sled's own cache, of leaves that have only been read.
    pub(super) read_bytes: usize,
    /// Leaves that have been written, which only a reopening drops.
    pub(super) written_bytes: usize,
    /// A flush holds a second copy of all that it writes, so one is forced after this much.
    pub(super) flush_bytes: usize,
    /// The leaves of one atomic batch, which no flush can come between.
    pub(super) batch_bytes: usize,
    /// This much in the overlays starts a round of the flusher. With half as much again, staging waits.
    /// A round costs by the leaves that it rewrites, so memory saves more work here than in leaves.
    pub(super) round_bytes: usize,
}

impl Budget {
    pub(super) fn of(cache_bytes: usize) -> Self {
        Self {
            read_bytes: cache_bytes / 4,
            written_bytes: cache_bytes / 4,
            flush_bytes: cache_bytes / 8,
            batch_bytes: cache_bytes / 4,
            round_bytes: cache_bytes / 4,
        }
    }
}
