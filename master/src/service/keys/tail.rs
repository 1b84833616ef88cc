//! Waits for a partition's next entry, from any node.

use std::time::Duration;

use raftstore::{Index, PartitionId, Pending};
use raftstore_api::data::Consistency;
use tokio::time::{sleep, timeout};

use super::KeyRouter;

/// How long a wait that has failed takes at least.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Follows the log of one partition at a time.
#[derive(Default)]
pub(crate) struct Tail {
    partition: Option<PartitionId>,
    seen: Index,
    /// The wait that is under way, and the kind of read that sees what it waits for. It is kept when its
    /// caller's patience ends, since the leader would hold a dropped one until the next entry.
    wait: Option<(Pending<Index>, Consistency)>,
}

impl Tail {
    /// Resolves once the partition has applied an entry since this last resolved, or `patience` is over. Returns
    /// the consistency with which to read next. That is the local replica's only if it has the entry. After
    /// a silence it is not, so the read shows whether this node is still in touch.
    pub(crate) async fn next(
        &mut self,
        router: &KeyRouter,
        partition: PartitionId,
        patience: Duration,
    ) -> Consistency {
        if self.partition != Some(partition) {
            *self = Self { partition: Some(partition), ..Self::default() };
        }
        let (wait, consistency) = self.wait.get_or_insert_with(|| {
            match router.locator.local_copy(partition).filter(|local| local.has_quorum()) {
                Some(local) => (local.wait_applied(self.seen + 1), Consistency::Stale),
                None => {
                    let leader = router.locator.remote(partition);
                    (leader.wait_applied(self.seen + 1), Consistency::Linearizable)
                }
            }
        });
        let (Ok(result), consistency) = (timeout(patience, wait).await, *consistency) else {
            return Consistency::Linearizable;
        };
        self.wait = None;
        if let Ok(reached) = result {
            self.seen = reached;
            return consistency;
        }
        sleep(RETRY_PAUSE).await;
        Consistency::Linearizable
    }
}
