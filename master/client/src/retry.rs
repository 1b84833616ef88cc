//! Decides whether a call that has failed is tried again, and what its caller is told in the end.

use std::time::Duration;

use raftstore_api::ErrorKind;
use tokio::time::{Instant, sleep};

use crate::Error;

/// The most that the first pause takes. It doubles for so many rounds, to about a second.
const FIRST_PAUSE: Duration = Duration::from_millis(8);
const LONGER_ROUNDS: u32 = 7;

/// The tries at one call, each of which must be safe to repeat.
#[derive(Clone)]
pub(crate) struct Retry {
    end: Instant,
    round: u32,
    /// An earlier try may have been applied.
    is_in_doubt: bool,
}

impl Retry {
    pub(crate) fn new(time: Duration) -> Self {
        Self { end: Instant::now() + time, round: 0, is_in_doubt: false }
    }

    /// Waits before the next try, or returns the error that the call ends with.
    pub(crate) async fn after(&mut self, error: Error) -> Result<(), Error> {
        self.is_in_doubt |= matches!(error, Error::OutcomeUnknown(_));
        if may_pass(&error) && Instant::now() < self.end {
            sleep((FIRST_PAUSE * (1 << self.round.min(LONGER_ROUNDS))).mul_f64(fastrand::f64()))
                .await;
            self.round += 1;
            // The process may have been suspended until after the nodes have forgotten the first try.
            if Instant::now() < self.end {
                return Ok(());
            }
        }
        Err(self.conclude(error))
    }

    pub(crate) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    /// The error for the call, given that of its last try.
    pub(crate) fn conclude(&self, error: Error) -> Error {
        use ErrorKind::{LockHeld, NoKey, PreconditionFailed};
        match error {
            Error::OutcomeUnknown(_) => error,
            // The partition itself gives these answers, and so has not applied an earlier try.
            _ if matches!(error.kind(), Some(NoKey | PreconditionFailed | LockHeld)) => error,
            _ if self.is_in_doubt => {
                Error::OutcomeUnknown(format!("a try got no answer, and then: {error}"))
            }
            _ => error,
        }
    }
}

/// Whether another try may succeed.
pub(crate) fn may_pass(error: &Error) -> bool {
    matches!(error, Error::Unavailable(_) | Error::OutcomeUnknown(_))
        || error.kind() == Some(ErrorKind::RateLimited)
}

/// The error that stands for those of a batch's operations which another try may mend. A doubt comes first.
pub(crate) fn setback(errors: impl Iterator<Item = Error>) -> Option<Error> {
    errors.filter(may_pass).min_by_key(|error| !matches!(error, Error::OutcomeUnknown(_)))
}
