//! The bytes that Raft's values become, on disk and on the wire.
//!
//! The folders above pass values in and get bytes back, or the reverse. The types here mirror the
//! consensus crate's, so that those can change while the formats do not. A released type is never
//! edited: it gains a variant at its end, or a new version.
//!
//! This folder does no I/O, and imports only `api`.

pub(crate) mod archive;
pub(crate) mod call;
pub(crate) mod entry;
pub(crate) mod frame;
mod packed;
pub(crate) mod shard;
pub(crate) mod state;
pub(crate) mod stored;
#[cfg(test)]
mod tests;

use consensus::PartitionId;

/// A partition, as the log names it.
pub(crate) fn group(id: PartitionId) -> wal::GroupId {
    wal::GroupId(id.0)
}
