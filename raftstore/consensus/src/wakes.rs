//! When the state machines of a shard's leaders next need to run.
//!
//! A state machine that waits for a time to come, such as the end of a lease, asks for a *wake*: a
//! reading of the partition clock. When that is reached the leader appends a tick entry, so that all
//! replicas see the time pass at the same point in the log. A group whose machine waits for nothing has
//! no entry here, and so still costs no timer.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::{Elapsed, Instant, PartitionId};

/// The wakes that have been asked for, at most one for each group.
#[derive(Debug, Default)]
pub(crate) struct Wakes {
    /// The partition clock reading that each group waits for, and when to look at the group next.
    wanted: FxHashMap<PartitionId, (Elapsed, Instant)>,
    by_moment: BTreeSet<(Instant, PartitionId)>,
}

impl Wakes {
    /// Replaces the group's wake. The shard will look at the group at `moment`, by its own clock.
    pub(crate) fn set(&mut self, group: PartitionId, wake: Elapsed, moment: Instant) {
        self.clear(group);
        self.wanted.insert(group, (wake, moment));
        self.by_moment.insert((moment, group));
    }

    pub(crate) fn clear(&mut self, group: PartitionId) {
        if let Some((_, moment)) = self.wanted.remove(&group) {
            self.by_moment.remove(&(moment, group));
        }
    }

    /// Takes out a group whose moment has come, and returns it with its wake.
    pub(crate) fn take_due(&mut self, now: Instant) -> Option<(PartitionId, Elapsed)> {
        let &(_, group) = self.by_moment.first().filter(|(moment, _)| *moment <= now)?;
        let (wake, _) = self.wanted[&group];
        self.clear(group);
        Some((group, wake))
    }
}
