//! The replicas whose queues have buffers. A busy one would pay to allocate them for each entry, and
//! an idle one should hold none, so they are given back once in a while. A replica stays in the set
//! until it has applied all that is committed, which is how lagging ones are found.

use std::time::Duration;

use consensus::Instant;
use rustc_hash::FxHashMap;

use super::Hosted;
use crate::PartitionId;

#[derive(Default)]
pub(super) struct Warm {
    ids: Vec<PartitionId>,
    next_sweep: Instant,
}

impl Warm {
    const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

    pub(super) fn insert(&mut self, hosted: &mut Hosted) {
        if !std::mem::replace(&mut hosted.is_warm, true) {
            self.ids.push(hosted.replica.id);
        }
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = PartitionId> {
        self.ids.iter().copied()
    }

    pub(super) fn sweep(&mut self, now: Instant, hosted: &mut FxHashMap<PartitionId, Box<Hosted>>) {
        if now >= self.next_sweep {
            self.next_sweep = now + Self::SWEEP_INTERVAL;
            for id in std::mem::take(&mut self.ids) {
                if let Some(hosted) = hosted.get_mut(&id) {
                    hosted.is_warm = false;
                    hosted.waiters.shrink_to_fit();
                    hosted.replica.shrink_queue();
                    if hosted.replica.applied.get() < hosted.replica.committed.get() {
                        self.insert(hosted);
                    }
                }
            }
        }
    }
}
