//! The moment by which a request must be answered, shared by all its attempts.

use std::time::Duration;

use tokio::time::{self, Instant};

/// How long a call may take when no client has said.
const STANDARD_TIME: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(20);
/// The library times requests by its tick, so its answer can come a little after their timeout.
const MARGIN: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    end: Instant,
    /// From here on no attempt starts or waits for a leader. An attempt that is still out at `end`
    /// has an unknown outcome, so the margin lets "no leader" arrive in time to be said.
    last_attempt: Instant,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        let end = Instant::now() + timeout;
        Self { end, last_attempt: end - MARGIN.min(timeout / 2) }
    }

    /// The deadline of an admin request, or of a call that a node makes for itself.
    pub(crate) fn standard() -> Self {
        Self::after(STANDARD_TIME)
    }

    /// How long an attempt that starts now may wait for a leader.
    pub(crate) fn leader_wait(self) -> Duration {
        self.last_attempt.saturating_duration_since(Instant::now())
    }

    /// The result of `work`, unless the deadline comes first.
    pub(crate) async fn limit<T>(self, work: impl Future<Output = T>) -> Option<T> {
        time::timeout_at(self.end, work).await.ok()
    }

    /// Repeats an attempt until one succeeds. On failure it returns the last error, or `None` if the
    /// last attempt was still under way at the deadline.
    pub(crate) async fn retry<T, E, F>(self, attempt: impl Fn() -> F) -> Result<T, Option<E>>
    where
        F: Future<Output = Result<T, E>>,
    {
        loop {
            match self.limit(attempt()).await.ok_or(None)? {
                Err(_) if self.pause().await => {}
                result => return result.map_err(Some),
            }
        }
    }

    /// Waits a moment before another attempt, or says that there is no time for one.
    pub(crate) async fn pause(self) -> bool {
        let has_time = self.leader_wait() > PAUSE;
        if has_time {
            time::sleep(PAUSE).await;
        }
        has_time
    }
}
