//! The timers of a shard: when each unsettled group next needs attention.
//!
//! A settled group has no timer, so an idle shard has none. But after a restart or a failover, a shard
//! can have a million. Groups whose timers are due at about the same moment share a list, so a timer
//! costs one push and one pop, and the lists are few.
//!
//! A timer is never cancelled. The shard ignores one that its group no longer needs when it comes due.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::time::Duration;

use crate::{Instant, PartitionId};

/// How many time slots make up a heartbeat interval. Rounding makes a timer late by less than one slot,
/// which is little beside the quarter of an interval that passes between two ticks.
const SLOTS_PER_HEARTBEAT: u32 = 32;

/// One of the short spans into which time is divided, counting from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TimeSlot(NonZeroU64);

/// The groups that have a timer, by the time slot in which it is due.
#[derive(Debug)]
pub(crate) struct Timers {
    slot_nanoseconds: u64,
    /// The groups of each slot. No list is empty.
    lists: BTreeMap<TimeSlot, Vec<PartitionId>>,
    count: usize,
}

impl Timers {
    pub(crate) fn new(heartbeat: Duration) -> Self {
        let slot_nanoseconds = ((heartbeat / SLOTS_PER_HEARTBEAT).as_nanos() as u64).max(1);
        Self { slot_nanoseconds, lists: BTreeMap::new(), count: 0 }
    }

    /// The first slot that starts at `due` or later.
    pub(crate) fn slot_for(&self, due: Instant) -> TimeSlot {
        let nanoseconds = (due - Instant::START).as_nanos() as u64;
        TimeSlot(NonZeroU64::MIN.saturating_add(nanoseconds.div_ceil(self.slot_nanoseconds)))
    }

    pub(crate) fn push(&mut self, slot: TimeSlot, group: PartitionId) {
        self.lists.entry(slot).or_default().push(group);
        self.count += 1;
    }

    /// Takes the groups of the first slot, if that has started by `now`.
    pub(crate) fn take_due(&mut self, now: Instant) -> Option<(TimeSlot, Vec<PartitionId>)> {
        let ahead = self.slot_for(now + Duration::from_nanos(1));
        let first = self.lists.first_entry().filter(|first| *first.key() < ahead)?;
        self.count -= first.get().len();
        Some(first.remove_entry())
    }

    pub(crate) fn groups(&self) -> impl Iterator<Item = PartitionId> {
        self.lists.values().flatten().copied()
    }

    pub(crate) fn len(&self) -> usize {
        self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_is_never_early_and_is_late_by_less_than_a_slot() {
        let at = |milliseconds| Instant::START + Duration::from_millis(milliseconds);
        let mut timers = Timers::new(Duration::from_millis(320));
        for (group, due) in [(1, 15), (2, 20), (3, 21)] {
            timers.push(timers.slot_for(at(due)), PartitionId(group));
        }
        let mut take = |now| timers.take_due(at(now)).map(|(_, groups)| groups);
        assert_eq!(take(14), None);
        assert_eq!(take(20), Some(vec![PartitionId(1), PartitionId(2)]));
        assert_eq!(take(20), None);
        assert_eq!(take(30), Some(vec![PartitionId(3)]));
        assert_eq!(timers.len(), 0);
    }
}
