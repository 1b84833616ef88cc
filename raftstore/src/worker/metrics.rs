//! A worker's metrics. Only a sample of commits and applies is timed, so the rest cost one increment
//! and no reading of the clock.

use std::time::Duration;

use consensus::Instant;
use consensus::host::Totals;
use metrics::{Counter, Histogram, counter, histogram};

/// A busy worker times one event in this many. The number is prime, so that the sample does not fall in
/// step with a load that cycles through the partitions.
const ONE_IN: u32 = 251;
/// An event is always timed if none has been for this long, so a quiet worker times everything.
const LONGEST_GAP: Duration = Duration::from_millis(10);

/// Picks the events to time.
#[derive(Default)]
struct Sampler {
    skipped: u32,
    due: Instant,
}

impl Sampler {
    /// Counts an event, and returns whether to time it.
    fn takes(&mut self, now: Instant) -> bool {
        self.skipped += 1;
        let takes = self.skipped == ONE_IN || now >= self.due;
        if takes {
            *self = Self { skipped: 0, due: now + LONGEST_GAP };
        }
        takes
    }
}

/// Reads one of the host's totals.
type Total = fn(&Totals) -> u64;

/// The metrics that one worker records.
pub(super) struct WorkerMetrics {
    /// The time of this turn.
    pub(super) now: Instant,
    pub(super) commit_seconds: Histogram,
    proposals: Sampler,
    applies: Sampler,
    /// Each counter, with the total of the host's that it follows.
    counters: [(Counter, Total); 6],
    /// The host's totals when the counters were last updated.
    counted: Totals,
}

impl WorkerMetrics {
    pub(super) fn new() -> Self {
        Self {
            now: Instant::START,
            commit_seconds: histogram!("raftstore_commit_seconds"),
            proposals: Sampler::default(),
            applies: Sampler::default(),
            counters: [
                (counter!("raftstore_proposals_total"), |it| it.proposals),
                (counter!("raftstore_entries_committed_total"), |it| it.entries_committed),
                (counter!("raftstore_leader_changes_total"), |it| it.leaders_found),
                (counter!("raftstore_elections_won_total"), |it| it.elections_won),
                (counter!("raftstore_snapshots_taken_total"), |it| it.snapshots_taken),
                (counter!("raftstore_snapshots_installed_total"), |it| it.snapshots_installed),
            ],
            counted: Totals::default(),
        }
    }

    /// Counts a command that has just arrived, and returns the current time if it is to be timed.
    #[inline]
    pub(super) fn proposed(&mut self) -> Option<std::time::Instant> {
        self.proposals.takes(self.now).then(std::time::Instant::now)
    }

    /// Counts a job of entries for the apply pool, and returns the current time if it is to be timed.
    pub(super) fn queued(&mut self) -> Option<std::time::Instant> {
        self.applies.takes(self.now).then(std::time::Instant::now)
    }

    /// Adds to the counters what the host has counted since the last call.
    pub(super) fn count(&mut self, totals: Totals) {
        for (counter, total) in &self.counters {
            if total(&totals) > total(&self.counted) {
                counter.increment(total(&totals) - total(&self.counted));
            }
        }
        self.counted = totals;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frequent_events_are_sampled_and_rare_ones_are_all_timed() {
        let taken = |gap: Duration| {
            let mut sampler = Sampler::default();
            (0..10 * ONE_IN).filter(|&step| sampler.takes(Instant::START + gap * step)).count()
        };
        assert_eq!(taken(Duration::from_micros(3)), 10);
        assert_eq!(taken(LONGEST_GAP), 10 * ONE_IN as usize);
    }
}
