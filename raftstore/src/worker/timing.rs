//! Times a sample of a worker's commits and applies. The rest cost a count, and no look at the clock.

use std::time::Duration;

use consensus::Instant;
use metrics::{Histogram, histogram};
use rustc_hash::FxHashMap;

use crate::{Index, PartitionId};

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

pub(super) struct Timing {
    proposals: Sampler,
    applies: Sampler,
    /// At most one proposal of a partition is timed at once.
    uncommitted: FxHashMap<PartitionId, (Index, std::time::Instant)>,
    commit_seconds: Histogram,
}

impl Timing {
    pub(super) fn new() -> Self {
        Self {
            proposals: Sampler::default(),
            applies: Sampler::default(),
            uncommitted: FxHashMap::default(),
            commit_seconds: histogram!("raftstore_commit_seconds"),
        }
    }

    pub(super) fn proposed(&mut self, id: PartitionId, index: Index, now: Instant) {
        if self.proposals.takes(now) {
            self.uncommitted.entry(id).or_insert_with(|| (index, std::time::Instant::now()));
        }
    }

    pub(super) fn committed(&mut self, id: PartitionId, through: Index) {
        if let Some(&(index, proposed)) = self.uncommitted.get(&id)
            && index <= through
        {
            self.commit_seconds.record(proposed.elapsed());
            self.forget(id);
        }
    }

    /// The replica no longer leads, so another's entry may commit at that index.
    pub(super) fn forget(&mut self, id: PartitionId) {
        self.uncommitted.remove(&id);
    }

    /// The time, if the entries that are now being queued for a state machine are to be timed.
    pub(super) fn queued(&mut self, now: Instant) -> Option<std::time::Instant> {
        self.applies.takes(now).then(std::time::Instant::now)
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
