//! The commits that someone on a follower waits for.
//!
//! A leader usually lets its next append carry the commit index, and sends one for that purpose alone
//! only after a delay. A follower with a waiting caller asks it to skip the delay. That changes only
//! when a message is sent, so a request that is lost or stale does no harm.

use rustc_hash::FxHashMap;

use crate::{Block, Index, PartitionId};

#[derive(Debug, Default)]
struct Awaited {
    until: Index,
    announced: Index,
}

/// The groups of a shard whose commits are to be announced at once. Other groups have no entry.
#[derive(Debug, Default)]
pub(crate) struct AwaitedCommits(FxHashMap<PartitionId, Awaited>);

impl AwaitedCommits {
    pub(crate) fn insert(&mut self, group: PartitionId, index: Index) {
        let awaited = self.0.entry(group).or_default();
        awaited.until = awaited.until.max(index);
    }

    pub(crate) fn forget(&mut self, group: PartitionId) {
        self.0.remove(&group);
    }

    /// Whether this commit index is awaited and has not been announced. It then counts as announced.
    #[inline]
    pub(crate) fn is_news(&mut self, group: PartitionId, committed: Index) -> bool {
        let Some(awaited) = self.0.get_mut(&group).filter(|it| it.announced < committed) else {
            return false;
        };
        awaited.announced = committed;
        if committed >= awaited.until {
            self.forget(group);
        }
        true
    }

    /// Works like [`is_news`](Self::is_news), for all the runs of a block that has committed.
    pub(crate) fn has_news_in(&mut self, block: &Block) -> bool {
        !self.0.is_empty()
            && block.runs().iter().filter(|run| self.is_news(run.group, run.last())).count() > 0
    }
}
