//! The settings of a log. All of them may change from one open to the next.

use std::fmt;
use std::sync::Arc;

use crate::fs::OsFileSystem;
use crate::{Error, FileSystem};

pub(crate) type FailureHook = Arc<dyn Fn(&Error) + Send + Sync>;

pub(crate) type CheckpointHook = Arc<dyn Fn(CheckpointGuard) + Send + Sync>;

/// Delays a checkpoint while the log's owner compacts. Drop it when the compactions are written. See
/// [`Options::before_checkpoint`].
#[derive(Clone, Debug)]
pub struct CheckpointGuard {
    /// Nothing is ever sent. The checkpointer waits for the channel to disconnect.
    pub(crate) _pending: crossbeam_channel::Sender<()>,
}

/// Settings for [`Wal::open`](crate::Wal::open).
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) journal_bytes: u64,
    pub(crate) max_mappings: usize,
    pub(crate) file_system: Arc<dyn FileSystem>,
    pub(crate) on_failure: FailureHook,
    pub(crate) before_checkpoint: CheckpointHook,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            journal_bytes: Self::DEFAULT_JOURNAL_BYTES,
            max_mappings: 10_240,
            file_system: Arc::new(OsFileSystem::leaving_free(|| 0)),
            on_failure: Arc::new(|_| {}),
            before_checkpoint: Arc::new(drop),
        }
    }
}

impl Options {
    /// The journal's size, unless [`journal_bytes`](Self::journal_bytes) sets another.
    pub const DEFAULT_JOURNAL_BYTES: u64 = 256 << 20;
    /// The largest size that [`journal_bytes`](Self::journal_bytes) accepts.
    pub const MAX_JOURNAL_BYTES: u64 = 8 << 30;

    /// Bounds the journal, and so the memory held for entries that await a checkpoint. Only a
    /// single batch that is larger may exceed it. From 64 KiB to 8 GiB; 256 MiB by default.
    pub fn journal_bytes(mut self, bytes: u64) -> Self {
        self.journal_bytes = bytes;
        self
    }

    /// Bounds how many segments stay mapped. Linux allows a process 65,530 mappings in all.
    /// At least 1; 10,240 by default.
    pub fn max_mappings(mut self, mappings: usize) -> Self {
        self.max_mappings = mappings;
        self
    }

    /// Makes the log treat the disk as full if a new file would leave less than `bytes()` free. The log
    /// calls `bytes` before it allocates each file, so another writer can claim room for a while.
    pub fn leave_free(self, bytes: fn() -> u64) -> Self {
        self.file_system(Arc::new(OsFileSystem::leaving_free(bytes)))
    }

    /// Replaces the operating system's file system, and with it `leave_free`.
    #[doc(hidden)]
    pub fn file_system(mut self, file_system: Arc<dyn FileSystem>) -> Self {
        self.file_system = file_system;
        self
    }

    /// Sets what to call, once, when a journal write or any sync fails. Nothing is acknowledged
    /// after that. The hook may run on any thread, and must not checkpoint or close the log.
    pub fn on_failure(mut self, hook: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.on_failure = Arc::new(hook);
        self
    }

    /// Sets what to call when a busy log is due for a checkpoint, so that its owner can first compact
    /// what would otherwise be copied. The checkpoint copies when every clone of the
    /// [`CheckpointGuard`] has been dropped. It does so regardless after half a second, or as soon as
    /// the journal runs short.
    pub fn before_checkpoint(
        mut self,
        hook: impl Fn(CheckpointGuard) + Send + Sync + 'static,
    ) -> Self {
        self.before_checkpoint = Arc::new(hook);
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if !(64 << 10..=Self::MAX_JOURNAL_BYTES).contains(&self.journal_bytes) {
            return Err(Error::InvalidOption("journal_bytes must be from 64 KiB to 8 GiB"));
        }
        if self.max_mappings == 0 {
            return Err(Error::InvalidOption("max_mappings must be at least 1"));
        }
        Ok(())
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Options")
            .field("journal_bytes", &self.journal_bytes)
            .field("max_mappings", &self.max_mappings)
            .finish_non_exhaustive()
    }
}
