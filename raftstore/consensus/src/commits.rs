//! Schedules the storing of commit indexes, for the groups whose index has moved since it was stored.
//!
//! Raft does not need a stored commit index (section 3.8 of the Raft thesis). It is stored here only so
//! that a restarted replica can notice a leader that contradicts its committed entries. So it is stored
//! late and at a bounded rate, and nothing waits for the write.

use std::collections::VecDeque;
use std::time::Duration;

use crate::{Instant, PartitionId};

/// How long a group waits before it stores its commit index, so that one write covers many commits.
const DELAY: Duration = Duration::from_secs(2);
/// The most groups that store their commit index in one tick.
const SAVES_PER_TICK: usize = 32;

/// The groups that have a commit index to store: first `delayed`, and then `due`.
#[derive(Debug, Default)]
pub(crate) struct UnsavedCommits {
    delayed: VecDeque<(Instant, PartitionId)>,
    due: VecDeque<PartitionId>,
}

impl UnsavedCommits {
    /// Adds a group whose commit index has just moved, and may well move again.
    pub(crate) fn push(&mut self, id: PartitionId, now: Instant) {
        self.delayed.push_back((now + DELAY, id));
    }

    /// Adds a group that needs no delay, because it has already waited for its lane's review.
    pub(crate) fn push_due(&mut self, id: PartitionId) {
        self.due.push_back(id);
    }

    /// Takes the groups that are to store their commit index in this tick.
    pub(crate) fn take(&mut self, now: Instant) -> Vec<PartitionId> {
        while let Some((_, id)) = self.delayed.pop_front_if(|(due, _)| *due <= now) {
            self.due.push_back(id);
        }
        self.due.drain(..self.due.len().min(SAVES_PER_TICK)).collect()
    }

    pub(crate) fn shrink(&mut self) {
        self.delayed.shrink_to(self.delayed.len() * 4);
        self.due.shrink_to(self.due.len() * 4);
    }
}
