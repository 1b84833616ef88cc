//! Makes a follower apply without delay while a caller waits for it to reach an index.
//!
//! A follower usually hears of a commit with the next append, and gathers a few small blocks before it
//! wakes an apply thread. For a replica that is awaited, the leader is asked to announce its commits at
//! once, and its blocks are not held.

use consensus::{Index, Slot};
use rustc_hash::FxHashMap;

use super::Worker;
use crate::apply::{Job, Task};
use crate::format::call::{Call, CallBody};
use crate::node::request::Responder;

/// The highest index that is awaited of each replica, by slot. Other replicas have no entry.
#[derive(Default)]
pub(super) struct Awaited {
    until: FxHashMap<u32, Index>,
    /// Whether a job that is awaited has not been submitted yet.
    pub(super) has_job: bool,
}

impl Awaited {
    pub(super) fn is_empty(&self) -> bool {
        self.until.is_empty()
    }

    /// Notes that a job has been queued which takes a replica up to `last`.
    pub(super) fn note_job(&mut self, slot: Slot, last: Index) {
        if let Some(&until) = self.until.get(&slot.0) {
            self.has_job = true;
            if last >= until {
                self.forget(slot);
            }
        }
    }

    pub(super) fn forget(&mut self, slot: Slot) {
        self.until.remove(&slot.0);
    }
}

impl Worker {
    /// Has a running replica answer once it has applied `index`.
    pub(super) fn await_index(&mut self, slot: Slot, index: Index, responder: Responder) {
        self.jobs.push(Job::Task(self.replicas.key(slot), Task::Await(index, responder)));
        let until = self.awaited.until.entry(slot.0).or_default();
        *until = index.max(*until);
        self.attend_to_waiters(slot);
    }

    /// If the replica is awaited and follows a leader, asks that leader to announce its commits at once.
    /// A reserve member would never get them, so its waiters are refused.
    pub(super) fn attend_to_waiters(&mut self, slot: Slot) {
        let Some(until) = self.awaited.until.get(&slot.0) else { return };
        let replica = &self.replicas[slot];
        if replica.is_reserve() {
            self.awaited.forget(slot);
            return self.jobs.push(Job::Task(self.replicas.key(slot), Task::DismissWaiters));
        }
        let leader = replica.view.lock().leader.filter(|leader| *leader != self.node.id());
        if let Some(leader) = leader {
            let hurry = Call::new(replica.id, CallBody::AwaitCommit(until.0));
            self.outbound.call(leader, hurry, false);
        }
    }
}
