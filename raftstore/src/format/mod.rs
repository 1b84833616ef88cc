//! The bytes that Raft's values become, on disk and on the wire.
//!
//! These types mirror the consensus crate's, so that those can change while the formats do not. A
//! released type is never edited: it gains a variant at its end, or a new version.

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
