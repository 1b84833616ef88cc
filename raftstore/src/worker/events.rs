//! What a worker does about the shard's events, and about news from the state machines.

use consensus::{Elapsed, Entry, Event, View};

use super::hosting::Deletion;
use super::{Ending, Worker};
use crate::apply::Task;
use crate::{Index, PartitionId};

impl Worker {
    pub(super) fn on_event(&mut self, id: PartitionId, event: Event) {
        match event {
            Event::Apply { first, entries, committed } => {
                self.on_apply(id, first, entries, committed)
            }
            Event::Restore(index) => self.on_restore(id, index),
            Event::Fetch(fetch) => self.queue_fetch(id, fetch),
            Event::SendSnapshot(to, header) => self.on_snapshot_needed(id, to, header),
            Event::View(view) => self.on_view(id, view),
            Event::Deposed(committed) => {
                self.timing.committed(id, committed);
                self.timing.forget(id);
                if let Some(hosted) = self.hosted.get_mut(&id) {
                    hosted.waiters.retain(|(index, _)| *index <= committed);
                }
            }
            Event::Finished(ticket, result) => self.on_finished(ticket, result),
            Event::AwaitApply(index) => self
                .hosted
                .get(&id)
                .into_iter()
                .for_each(|it| it.replica.enqueue(Task::Report(index))),
            Event::Removed => self.close(id, Ending::Delete(Deletion::Removed), None),
            Event::Conflict(peer) => self.on_conflict(id, peer),
            Event::Contradicted { leader, index } => self.on_contradiction(id, leader, index),
            Event::Inquiry(peer, header, last) => self.on_inquiry(peer, header, last),
            Event::Superseded(peer) => {
                tracing::warn!(partition = %id, %peer, "this replica missed a change of members that the peer holds, so it stays out of the recovery")
            }
            Event::AwaitsSurvivor(peer) => {
                tracing::warn!(%peer, "partitions that have lost their quorum wait to hear from this node: start it, or recover again with it among the lost")
            }
        }
    }

    pub(crate) fn on_applied(&mut self, id: PartitionId, index: Index) {
        self.shard.applied(id, index);
    }

    pub(crate) fn set_wake(&mut self, id: PartitionId, wake: Option<Elapsed>) {
        self.shard.set_wake(id, wake);
    }

    fn on_apply(&mut self, id: PartitionId, first: Index, entries: Vec<Entry>, committed: Index) {
        let Some(hosted) = self.hosted.get_mut(&id) else {
            return;
        };
        hosted.replica.committed.set(committed);
        self.timing.committed(id, committed);
        self.warm.insert(hosted);
        if entries.is_empty() {
            return;
        }
        self.counters.entries_committed.increment(entries.len() as u64);
        let last = first + (entries.len() as u64 - 1);
        let bytes = entries.iter().map(Entry::weight).sum();
        let queued = self.timing.queued(self.now);
        let waiters =
            std::iter::from_fn(|| hosted.waiters.pop_front_if(|(index, _)| *index <= last));
        if hosted.replica.enqueue_entries(first, entries, bytes, queued, waiters) {
            self.shard.pause_apply(id, true);
        }
        if hosted.compactor.grow(last, bytes, &mut self.log_budget) {
            self.on_log_grown(id);
        }
    }

    /// The state machine has caught up with its backlog, has stalled, or has recovered.
    pub(crate) fn on_apply_news(&mut self, id: PartitionId) {
        if let Some(hosted) = self.hosted.get_mut(&id) {
            let queue = hosted.replica.queue.lock();
            let (paused, stalled) = (queue.paused, queue.stalled);
            drop(queue);
            if stalled {
                hosted.waiters.clear();
            }
            self.shard.pause_apply(id, paused);
            self.shard.set_stalled(id, stalled);
        }
    }

    fn on_view(&mut self, id: PartitionId, view: View) {
        let Some(hosted) = self.hosted.get_mut(&id) else {
            return;
        };
        let (leader, term) = (view.leader, view.term);
        *hosted.replica.view.lock() = view;
        let is_news = leader != hosted.leader || (leader.is_some() && term != hosted.term);
        self.census.change(self.node.id(), hosted.leader, leader);
        (hosted.leader, hosted.term) = (leader, term);
        if is_news {
            self.counters.leader_changes.increment(u64::from(leader.is_some()));
            self.counters.elections_won.increment(u64::from(leader == Some(self.node.id())));
            self.census.leader_changes += 1;
            hosted.replica.enqueue(Task::Leader(leader, term));
            self.node.publish(crate::Event::Leader { partition: id, leader, term });
            self.retry_parked(id);
        }
    }
}
