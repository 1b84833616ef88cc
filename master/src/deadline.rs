//! The moment by which a request must be answered, shared by all its attempts.

use std::time::Duration;

use tokio::time::{self, Instant};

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

    /// How long an attempt that starts now may wait for a leader.
    pub(crate) fn leader_wait(self) -> Duration {
        self.last_attempt.saturating_duration_since(Instant::now())
    }

    /// The result of `work`, unless the deadline comes first.
    pub(crate) async fn limit<T>(self, work: impl Future<Output = T>) -> Option<T> {
        time::timeout_at(self.end, work).await.ok()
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
