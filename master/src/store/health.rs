//! What the store's parts report to the node: that one has failed, or that one waits for disk space.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, thread};

use tokio::sync::SetOnce;

use crate::base::disk_space::Claim;
use crate::base::format::FormatError;

const ROOM_INTERVAL: Duration = Duration::from_millis(100);

/// The state of the store as a whole.
pub(super) struct Health {
    folder: PathBuf,
    /// The first failure. It is final, because a sync that is tried again may report success for bytes
    /// that it has lost.
    failure: SetOnce<(ErrorKind, String)>,
    flushes_waiting: AtomicUsize,
}

impl Health {
    pub(super) fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), failure: SetOnce::new(), flushes_waiting: 0.into() }
    }

    /// Fails the store if `result` is an error, and passes it on.
    pub(super) fn watch<T>(&self, result: io::Result<T>) -> io::Result<T> {
        result.inspect_err(|error| _ = self.failure.set((error.kind(), error.to_string())))
    }

    /// Returns an error if the store has failed.
    pub(super) fn check(&self) -> io::Result<()> {
        let error = |(kind, cause): &(ErrorKind, String)| {
            Err(io::Error::new(*kind, format!("the store has failed: {cause}")))
        };
        self.failure.get().map_or(Ok(()), error)
    }

    pub(super) async fn failure(&self) -> io::Error {
        let (kind, cause) = self.failure.wait().await;
        io::Error::new(*kind, cause.clone())
    }

    /// Blocks until the disk can take so many bytes, and claims them.
    pub(super) fn claim_room(&self, bytes: u64) -> io::Result<Claim> {
        self.wait_for_room(|| Claim::stake(&self.folder, bytes))
    }

    /// Blocks until `look` finds what only more disk space can bring about.
    pub(super) fn wait_for_room<T>(
        &self,
        look: impl Fn() -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        let mut found = look().transpose();
        if found.is_none() {
            self.flushes_waiting.fetch_add(1, Relaxed);
            while found.is_none() {
                thread::sleep(ROOM_INTERVAL);
                found = self.check().and_then(|()| look()).transpose();
            }
            self.flushes_waiting.fetch_sub(1, Relaxed);
        }
        found.expect("the loop has waited for it")
    }

    pub(super) fn is_waiting_for_room(&self) -> bool {
        self.flushes_waiting.load(Relaxed) > 0
    }
}

/// The error for a file that does not hold what was written to it.
pub(super) fn damaged(path: &Path, problem: impl fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("{}: {problem}", path.display()))
}

/// Adds a file's name to an error in reading it. A file that should exist and does not is damage.
pub(super) fn unreadable(path: &Path, error: io::Error) -> io::Error {
    if error.kind() == ErrorKind::NotFound || is_damage(&error) {
        return damaged(path, error);
    }
    io::Error::other(format!("{}: {error}", path.display()))
}

/// Whether an error of the store means that its files are damaged. A format that a later release has
/// written is no damage.
pub(crate) fn is_damage(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    error.kind() == ErrorKind::InvalidData
        && !matches!(cause, Some(FormatError::UnknownVersion { .. }))
}
