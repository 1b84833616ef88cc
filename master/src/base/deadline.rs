//! The time by which a request must be answered. All attempts at one request share one deadline.

use std::time::Duration;

use tokio::time::{self, Instant};

/// How long a call may take when no client has given a timeout.
const STANDARD_TIME: Duration = Duration::from_secs(5);
/// How long to wait between two attempts.
const PAUSE: Duration = Duration::from_millis(20);
/// The most that a first back-off takes. It grows by half for so many rounds, to about a quarter of a second.
const FIRST_BACK_OFF: Duration = Duration::from_millis(2);
const BACK_OFF_ROUNDS: u32 = 12;
/// How long before the deadline attempts stop. The library checks timeouts only at each tick, so its
/// answer can come a little after a request's timeout.
const MARGIN: Duration = Duration::from_millis(250);

/// The time by which a request must be answered, and the slightly earlier time when attempts stop.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    end: Instant,
    /// After this instant no attempt starts or waits for a leader. An attempt that is still in flight
    /// at `end` has an unknown outcome. Stopping early lets a definite "no leader" reach the client
    /// instead.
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

    /// The time until the deadline.
    pub(crate) fn left(self) -> Duration {
        self.end.saturating_duration_since(Instant::now())
    }

    /// How long an attempt that starts now may wait for a leader.
    pub(crate) fn leader_wait(self) -> Duration {
        self.last_attempt.saturating_duration_since(Instant::now())
    }

    /// Runs `work` and returns its result, or `None` if the deadline comes first.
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

    /// Waits for another request to get out of the way, for longer in later rounds. The wait is random, so
    /// that two which have met do not meet again. Returns `false` at once if there is no time for it.
    pub(crate) async fn back_off(self, round: u32) -> bool {
        let longest = FIRST_BACK_OFF.mul_f64(1.5_f64.powi(round.min(BACK_OFF_ROUNDS) as i32));
        let pause = longest.mul_f64(fastrand::f64());
        let has_time = self.leader_wait() > pause;
        if has_time {
            time::sleep(pause).await;
        }
        has_time
    }

    /// Waits briefly before another attempt. Returns `false` at once if there is no time for one.
    pub(crate) async fn pause(self) -> bool {
        let has_time = self.leader_wait() > PAUSE;
        if has_time {
            time::sleep(PAUSE).await;
        }
        has_time
    }
}
