//! A worker's metrics. Only a sample of its commits and applies is timed. The rest cost a count, and no
//! look at the clock.

use std::time::Duration;

use consensus::Instant;
use consensus::host::Totals;
use metrics::{Counter, Histogram, counter, histogram};

/// A prime, so that the sample does not fall in step with a round of partitions.
const ONE_IN: u32 = 251;
/// A quiet worker times everything.
const LONGEST_GAP: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Sampler {
    skipped: u32,
    due: Instant,
}

impl Sampler {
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

pub(super) struct WorkerMetrics {
    /// The time of this turn.
    pub(super) now: Instant,
    pub(super) commit_seconds: Histogram,
    proposals: Sampler,
    applies: Sampler,
    counters: [(Counter, Total); 6],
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

    /// The time, if the command that has just arrived is to be timed.
    #[inline]
    pub(super) fn proposed(&mut self) -> Option<std::time::Instant> {
        self.proposals.takes(self.now).then(std::time::Instant::now)
    }

    /// The time, if the entries that are now being queued for state machines are to be timed.
    pub(super) fn queued(&mut self) -> Option<std::time::Instant> {
        self.applies.takes(self.now).then(std::time::Instant::now)
    }

    /// Adds what the host has counted since the last call.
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
    fn a_flood_is_sampled_and_a_trickle_is_taken_whole() {
        let taken = |gap: Duration| {
            let mut sampler = Sampler::default();
            (0..10 * ONE_IN).filter(|&step| sampler.takes(Instant::START + gap * step)).count()
        };
        assert_eq!(taken(Duration::from_micros(3)), 10);
        assert_eq!(taken(LONGEST_GAP), 10 * ONE_IN as usize);
    }
}
