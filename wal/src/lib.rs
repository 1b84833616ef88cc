//! A write-ahead log for many groups, made durable through one shared journal.
//!
//! Each *group* has its own log of entries, a state blob and a snapshot blob. Entries and blobs are
//! opaque bytes, so the crate knows nothing of Raft. A change passes through the crate in this order:
//!
//! 1. The caller records changes to any groups in a [`Batch`], and queues it with [`Wal::write`].
//! 2. The thread in `journal` joins the queued batches into one *frame*, which is durable after one
//!    write and one sync. It then runs each batch's callback.
//! 3. The `catalog` keeps the frame in memory and indexes it, so that [`Wal::read`] finds its entries.
//! 4. A background `checkpoint` later copies the entries that are still live into each group's own
//!    memory-mapped `segment` files, or into the checkpoint file if they are few. It publishes the
//!    result in the `control` file, and recycles the journal.
//!
//! After a crash, `recovery` loads the last checkpoint and replays the frames that follow it.
//!
//! An open log runs three threads of its own, and reaches the disk only through `fs`. It reads the
//! monotonic clock to pace its background work and for metrics. [`Wal`] says which calls may block.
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
