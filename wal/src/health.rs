//! Tracks two conditions of the log: a failure, which is permanent, and a full disk, which is
//! transient.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use parking_lot::Mutex;

use crate::Error;
use crate::options::FailureHook;

/// The work that found the disk full.
#[derive(Clone, Copy)]
pub(crate) enum Shortage {
    Checkpoint = 1,
    Journal = 2,
}

/// The log's first failure, if it has had one, and the work that is short of disk space.
pub(crate) struct Health {
    failure: OnceLock<Error>,
    /// Held while writes are acknowledged and while the failure is set, so that no acknowledgement can
    /// follow the failure.
    acknowledging: Mutex<()>,
    on_failure: FailureHook,
    /// One bit for each [`Shortage`] that is in force.
    shortages: AtomicU8,
}

impl Health {
    pub(crate) fn new(on_failure: FailureHook) -> Self {
        Self {
            failure: OnceLock::new(),
            acknowledging: Mutex::new(()),
            on_failure,
            shortages: AtomicU8::new(0),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Records `error` and calls the failure hook, unless the log has failed already.
    pub(crate) fn fail(&self, error: &Error) {
        let is_first = {
            let _acknowledging = self.acknowledging.lock();
            self.failure.set(error.clone()).is_ok()
        };
        if is_first {
            tracing::error!(%error, "the log has failed, and acknowledges nothing more");
            (self.on_failure)(error);
        }
    }

    /// Runs `acknowledge` unless the log has failed.
    pub(crate) fn acknowledge(&self, acknowledge: impl FnOnce()) -> Result<(), Error> {
        let _acknowledging = self.acknowledging.lock();
        self.check().map(|()| acknowledge())
    }

    pub(crate) fn is_full(&self) -> bool {
        self.shortages.load(Ordering::Relaxed) != 0
    }

    pub(crate) fn set_shortage(&self, shortage: Shortage, is_short: bool) {
        if is_short {
            self.shortages.fetch_or(shortage as u8, Ordering::Relaxed);
        } else {
            self.shortages.fetch_and(!(shortage as u8), Ordering::Relaxed);
        }
    }
}
