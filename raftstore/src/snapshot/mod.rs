//! Snapshots: what they hold, their files, and how those travel between nodes.

mod content;
pub(crate) mod file;
mod frozen;
#[cfg(test)]
mod fuzzing;
mod layout;
mod store;
pub(crate) mod transfer;

pub(crate) use content::{Content, INLINE_BYTES, read_receipts, verify};
pub(crate) use frozen::Frozen;
pub(crate) use store::{SnapshotFile, Store};
