//! The groups whose commit index has moved since it was stored.
//!
//! Raft does not need a stored commit index. It only lets a restarted replica notice a leader that
//! contradicts it. So the index is stored late and at a bounded rate, and nothing waits for that.

use std::collections::VecDeque;
use std::time::Duration;

use crate::{Instant, PartitionId};

const DELAY: Duration = Duration::from_secs(2);
const SAVES_PER_TICK: usize = 32;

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

    /// Adds a group that has waited already.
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
