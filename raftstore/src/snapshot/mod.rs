//! What a snapshot holds, and the folder of snapshot files.
//!
//! An apply thread freezes a state machine and writes it out as a [`Content`]: bytes for the log's
//! record if it is small, and otherwise a checksummed file in the [`Store`]. A restore reads the content
//! back. Sending a file to a peer is the job of `transport`.
//!
//! The code here writes only in the data folder's `snapshots`, and reads the log's records to learn which
//! files are in use. It imports `format` and `api`.

mod content;
pub(crate) mod file;
mod frozen;
#[cfg(test)]
mod fuzzing;
mod layout;
mod room;
mod store;

pub(crate) use content::{Content, INLINE_BYTES, read_receipts, verify};
pub(crate) use frozen::Frozen;
pub(crate) use layout::Checker;
pub(crate) use store::{FOLDER_NAME, SnapshotFile, Store};
