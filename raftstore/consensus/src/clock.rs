//! The partition clock: the only time by which replicated state may expire.
//!
//! Replicas must agree on when something expires, so the time has to come from the log. In
//! thesis §6.3, the leader stamps entries with its own current time. But wall clocks jump and
//! differ between nodes, so here every entry carries a reading of a clock that belongs to its
//! group. A leader continues that clock from the last entry in its log, adding the time that its
//! own monotonic clock has counted since it appended, received or reopened that entry.
//!
//! Readings therefore never fall along a log. They also never gain on real time: an entry is
//! received after it was made, and the time that a node spends stopped is not counted at all. A
//! lease that is measured by this clock lasts at least as long as it promised, and an outage
//! lengthens it.

use std::time::Duration;

use crate::Instant;

/// A reading of a partition clock, in whole milliseconds.
///
/// A reading is rounded down, so a span has surely passed only once a reading is *above* its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Elapsed(pub u64);

impl Elapsed {
    /// The reading in entries that no leader has timed: a group's founding entry, and the entries
    /// of format version 1.
    pub const UNTIMED: Self = Self(0);

    /// The first reading that is not before `time`.
    pub fn at_least(time: std::time::Duration) -> Self {
        Self(time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
    }
}

/// One replica's copy of the partition clock. Followers keep it too, so that any of them can
/// continue it as leader.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PartitionClock {
    /// The reading in the log's last entry.
    last: Elapsed,
    /// The moment on this node's monotonic clock that corresponds to `last`.
    since: Instant,
}

impl PartitionClock {
    /// The clock of a replica that has just received or reopened an entry with this reading.
    pub(crate) fn continuing(last: Elapsed, now: Instant) -> Self {
        Self { last, since: now }
    }

    pub(crate) fn last(&self) -> Elapsed {
        self.last
    }

    /// Advances the clock to `now`, and returns the reading for an entry that a leader appends. A
    /// fraction of a millisecond is carried over to the next entry, or the clock of a busy group
    /// would stand still.
    pub(crate) fn stamp(&mut self, now: Instant) -> Elapsed {
        let passed = (now - self.since).as_millis() as u64;
        self.since = self.since + Duration::from_millis(passed);
        self.last = Elapsed((self.last.0 + passed).max(Elapsed::UNTIMED.0 + 1));
        self.last
    }

    /// The first moment at which [`stamp`](Self::stamp) would give `reading` or more.
    pub(crate) fn moment_of(&self, reading: Elapsed) -> Instant {
        self.since + Duration::from_millis(reading.0.saturating_sub(self.last.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_entries_within_each_millisecond_lose_no_time() {
        let mut clock = PartitionClock::continuing(Elapsed(50), Instant::START);
        let stamps = (1..=1000).map(|step| Instant::START + Duration::from_micros(300 * step));
        assert_eq!(stamps.map(|now| clock.stamp(now)).last(), Some(Elapsed(350)));
        assert_eq!(clock.moment_of(Elapsed(400)), Instant::START + Duration::from_millis(350));
    }
}
