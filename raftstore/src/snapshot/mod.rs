//! What a snapshot holds, and the folder of snapshot files.
//!
//! An apply thread captures a replica's state as a [`Frozen`], which is then written out as a
//! [`Content`]. A small snapshot is *inline*: its bytes go in the log's snapshot record. A larger one
//! is a file in the [`Store`], which `file` writes in the checksummed chunks that `layout` defines. A
//! restore reads the content back. Sending a file to a peer is the job of `transport`. The store also
//! keeps `room`, the node's view of how full its disk is.
//!
//! The code here writes only in the data folder's `snapshots`, and blocks while it does. It reads the
//! log's records to learn which files are in use. It imports `format` and `api`, and reads no clock.

mod content;
pub(crate) mod file;
mod frozen;
#[cfg(test)]
mod fuzzing;
mod layout;
mod room;
mod store;

pub(crate) use content::{Content, INLINE_BYTES, read_records, verify};
pub(crate) use frozen::Frozen;
pub(crate) use layout::Checker;
pub(crate) use store::{FOLDER_NAME, SnapshotFile, Store};
