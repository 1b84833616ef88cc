//! The table of a pool's replicas, indexed by [`PoolKey`]. An [`Entry`] here is a replica's place in
//! that table, and not an entry of the log.

use std::collections::VecDeque;
use std::sync::Arc;

use consensus::host::Update;
use consensus::prefetch;

use super::machine::Machine;
use super::task::Task;
use crate::node::input::Report;
use crate::node::replica::{PoolKey, Replica};

/// The tasks that have had to wait for one replica's machine.
#[derive(Default)]
pub(super) struct Backlog {
    pub(super) tasks: VecDeque<Task>,
    /// The total weight of the tasks.
    pub(super) bytes: usize,
    /// Whether some of the tasks may be runs, which keep a whole block in memory.
    pub(super) pins_blocks: bool,
    /// Whether the worker has been told to hold this replica's entries back.
    pub(super) paused: bool,
    /// Whether the worker has been told that the machine is stuck.
    pub(super) stalled: bool,
}

impl Backlog {
    /// Tells the worker whether the replica is paused or stalled.
    pub(super) fn report(&self, replica: &Arc<Replica>) {
        replica
            .report(Report::Update(Update::Backlog { paused: self.paused, stalled: self.stalled }));
    }
}

/// All that the schedule needs to run one of a replica's tasks, in one cache line.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Entry {
    /// This is `None` while the machine is on a thread.
    pub(super) machine: Option<Machine>,
    pub(super) backlog: Option<Box<Backlog>>,
}

const _: () = assert!(size_of::<Entry>() == 64);

/// A pool's replicas. The key of a replica that is removed is used again.
#[derive(Default)]
pub(super) struct Entries {
    entries: Vec<Entry>,
    /// The replica of each key, or `None` if the key is vacant.
    replicas: Vec<Option<Arc<Replica>>>,
    vacant: Vec<PoolKey>,
}

impl Entries {
    pub(super) fn insert(&mut self, make: impl FnOnce(PoolKey) -> Replica) -> Arc<Replica> {
        let key = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.replicas.push(None);
            PoolKey(self.entries.len() as u32 - 1)
        });
        let replica = Arc::new(make(key));
        self.entry(key).machine = Some(Machine::new(Arc::clone(&replica)));
        Arc::clone(self.replicas[key.0 as usize].insert(replica))
    }

    pub(super) fn remove(&mut self, key: PoolKey) -> Option<(Entry, Arc<Replica>)> {
        let replica = self.replicas[key.0 as usize].take()?;
        self.vacant.push(key);
        Some((std::mem::take(self.entry(key)), replica))
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = PoolKey> + use<> {
        (0..self.entries.len() as u32).map(PoolKey)
    }

    /// The entry for `key`, which is empty if the key is vacant.
    #[inline]
    pub(super) fn entry(&mut self, key: PoolKey) -> &mut Entry {
        &mut self.entries[key.0 as usize]
    }

    pub(super) fn replica(&self, key: PoolKey) -> Option<&Arc<Replica>> {
        self.replicas[key.0 as usize].as_ref()
    }

    pub(super) fn get(&mut self, key: PoolKey) -> Option<(&mut Entry, &Arc<Replica>)> {
        Some((&mut self.entries[key.0 as usize], self.replicas[key.0 as usize].as_ref()?))
    }

    /// Prefetches for the runs that come next, in two stages: the entry of the `far` run, and what the
    /// entry of the `near` run points to.
    #[inline]
    pub(super) fn look_ahead(&self, far: Option<PoolKey>, near: Option<PoolKey>) {
        far.into_iter().for_each(|key| prefetch(&self.entries[key.0 as usize]));
        near.and_then(|key| self.entries[key.0 as usize].machine.as_ref())
            .into_iter()
            .for_each(Machine::prefetch);
    }
}
