//! Logs for many groups, made durable through one shared journal.
//!
//! A [`Batch`] of changes to any groups is durable after one write and one sync of the journal.
//! A background checkpoint later copies the entries that are still live into each group's own
//! memory-mapped segments, and recycles the journal. Entries and blobs are opaque bytes.
//!
//! ```
//! use wal::{Batch, GroupId, Index, Options, Wal};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let folder = tempfile::tempdir()?;
//! let wal = Wal::open(folder.path(), Options::default())?;
//!
//! let mut batch = Batch::default();
//! batch.set_state(GroupId(7), b"term 1");
//! batch.append(GroupId(7), Index(1), &[b"hello"]);
//! let (done, durable) = std::sync::mpsc::channel();
//! wal.write(batch, move || done.send(()).unwrap());
//! durable.recv()?;
//!
//! assert_eq!(wal.read(GroupId(7), Index(1), Index(1), 1024)?, [&b"hello"[..]]);
//! wal.close()?;
//! # Ok(())
//! # }
//! ```

mod batch;
mod catalog;
mod checkpoint;
mod codec;
mod control;
mod error;
// Public only for the tests of `raftstore`, and no part of the API.
#[doc(hidden)]
pub mod fs;
mod group;
mod handle;
mod health;
mod ids;
mod inspection;
mod journal;
mod options;
mod reading;
mod recovery;
mod segment;
mod table;
#[cfg(test)]
mod tests;

pub use batch::Batch;
pub use bytes::Bytes;
pub use error::{Error, ReadError};
#[doc(hidden)]
pub use fs::FileSystem;
pub use group::GroupInfo;
pub use handle::Wal;
pub use ids::{GroupId, Index};
pub use inspection::Inspection;
pub use options::{CheckpointGuard, Options};
