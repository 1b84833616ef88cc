//! Slows all writers a little while the disk is behind, so that none has to stop for long.
//!
//! The further compaction lags, the lower the rate that is allowed. The rate thereby settles where
//! compaction keeps up. A write never sleeps long enough for its replica to be taken for stuck.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::tree::FLUSHED_TABLES;

/// Writers are slowed once the [backlog](super::tree::Flushed::backlog) is this many tables.
pub(super) const LAGGING_TABLES: usize = 2 * FLUSHED_TABLES as usize;
/// The bytes a second that are allowed at that point. Every two tables more halve the rate.
const FIRST_RATE: f64 = 64.0 * 1024.0 * 1024.0;
/// The bytes a second that a full memtable may grow by, while the one before it is being flushed.
const OVERFLOW_RATE: f64 = 32.0 * 1024.0 * 1024.0;
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// A shorter debt is carried over to the next write.
const SHORTEST_SLEEP: Duration = Duration::from_millis(2);

/// How far the tree's threads are behind.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lag {
    pub(super) backlog: usize,
    pub(super) is_memtable_full: bool,
}

impl Lag {
    /// The bytes a second that all writers together may write, if that is limited.
    fn rate(self) -> Option<f64> {
        let excess = self.backlog.checked_sub(LAGGING_TABLES);
        let for_compaction = excess.map(|excess| FIRST_RATE / (excess as f64 / 2.0).exp2());
        let for_flush = self.is_memtable_full.then_some(OVERFLOW_RATE);
        for_compaction.into_iter().chain(for_flush).reduce(f64::min)
    }
}

pub(super) struct Throttle {
    /// The time by which the writes so far are paid for.
    paid_until: Mutex<Instant>,
}

impl Throttle {
    pub(super) fn new() -> Self {
        Self { paid_until: Instant::now().into() }
    }

    /// Sleeps for as long as a write of `bytes` must.
    pub(super) fn pace(&self, bytes: u64, lag: Lag) {
        if let Some(rate) = lag.rate() {
            let sleep = self.charge(bytes as f64 / rate, Instant::now());
            metrics::counter!("master_store_throttled_writes_total")
                .increment((!sleep.is_zero()).into());
            thread::sleep(sleep);
        }
    }

    fn charge(&self, seconds: f64, now: Instant) -> Duration {
        let cost = Duration::from_secs_f64(seconds.min(LONGEST_SLEEP.as_secs_f64()));
        let mut paid_until = self.paid_until.lock();
        let debt = (paid_until.saturating_duration_since(now) + cost).min(LONGEST_SLEEP);
        *paid_until = now + debt;
        if debt < SHORTEST_SLEEP { Duration::ZERO } else { debt }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_free_until_compaction_lags_and_then_halves_with_every_two_tables() {
        let rate = |backlog| Lag { backlog, is_memtable_full: false }.rate();
        assert_eq!([15, 16, 20].map(rate), [None, Some(FIRST_RATE), Some(FIRST_RATE / 4.0)]);
    }

    #[test]
    fn writers_share_one_rate_and_none_sleeps_for_long() {
        let (throttle, now) = (Throttle::new(), Instant::now());
        let sleeps = [0.001, 0.25, 0.25, 1e30].map(|cost| throttle.charge(cost, now).as_millis());
        assert_eq!(sleeps, [0, 251, 501, 1000]);
    }
}
