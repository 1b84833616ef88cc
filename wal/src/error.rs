//! The crate's errors, and the methods that tell a transient error from one that stops the log.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Batch, GroupId, Index};

/// Why the log could not do something.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file operation failed, and nothing was lost.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the operating system said.
        cause: Arc<io::Error>,
    },
    /// Bytes may not have reached the disk. The log acknowledges nothing more until it is reopened.
    #[error("cannot make {} durable: {cause}", path.display())]
    #[non_exhaustive]
    NotDurable {
        /// The file or folder.
        path: PathBuf,
        /// What the operating system said.
        cause: Arc<io::Error>,
    },
    /// A file does not hold what was written to it.
    #[error("{} is damaged at offset {offset}: {problem}", path.display())]
    #[non_exhaustive]
    Damaged {
        /// The file.
        path: PathBuf,
        /// Where the damaged part starts.
        offset: u64,
        /// What is wrong there.
        problem: &'static str,
    },
    /// A file was written in a format that this release does not know.
    #[error("{} has format version {version}, which this release cannot read", path.display())]
    #[non_exhaustive]
    UnknownVersion {
        /// The file.
        path: PathBuf,
        /// The version in its header.
        version: u32,
    },
    /// The caller wrote a batch larger than [`Batch::MAX_BYTES`].
    #[error("a batch of {0} bytes is over the limit of {limit}", limit = Batch::MAX_BYTES)]
    BatchTooLarge(usize),
    /// The caller appended out of order. The group is unreadable until it is reset or removed.
    #[error("entry {index} of group {group} was appended out of order")]
    #[non_exhaustive]
    OutOfOrder {
        /// The group.
        group: GroupId,
        /// The first index that did not follow the one before.
        index: Index,
    },
    /// An option is outside its range.
    #[error("invalid option: {0}")]
    InvalidOption(&'static str),
    /// The log was closed while writes were waiting for room in the journal. None of those was
    /// acknowledged.
    #[error("the log was closed with writes still waiting for disk space")]
    Abandoned,
    /// One of the threads of the log panicked, perhaps in a callback.
    #[error("the thread {0} panicked")]
    Panicked(&'static str),
    /// The log has been closed.
    #[error("the log is closed")]
    Closed,
}

/// Why entries could not be read.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The first entry was compacted, truncated or never written, or there is no such group.
    #[error("the log does not hold that entry")]
    Unavailable,
    /// The log should hold the entry and cannot produce it. Other groups are unaffected.
    #[error(transparent)]
    Damaged(Error),
}

impl Error {
    /// Whether the disk, or the user's quota on it, is full.
    pub(crate) fn is_out_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }

    /// Whether the system was out of descriptors or memory, which says nothing about the data.
    pub fn is_out_of_resources(&self) -> bool {
        use rustix::io::Errno;
        let Self::Io { cause, .. } = self else {
            return false;
        };
        matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
    }

    /// Whether the error must stop the log. The kernel may drop the pages of a failed sync, so a retry
    /// could succeed without having written them.
    pub(crate) fn is_fatal(&self) -> bool {
        matches!(self, Self::NotDurable { .. })
    }

    pub(crate) fn io(action: &'static str, path: &Path, cause: io::Error) -> Self {
        Self::Io { action, path: path.to_owned(), cause: Arc::new(cause) }
    }

    pub(crate) fn not_durable(path: &Path, cause: io::Error) -> Self {
        Self::NotDurable { path: path.to_owned(), cause: Arc::new(cause) }
    }

    pub(crate) fn damaged(path: &Path, offset: u64, problem: &'static str) -> Self {
        Self::Damaged { path: path.to_owned(), offset, problem }
    }
}
