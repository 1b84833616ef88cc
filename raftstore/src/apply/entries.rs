//! A pool's replicas, in an array that their keys index.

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
    pub(super) bytes: usize,
    /// Some of the tasks may keep a whole block in memory.
    pub(super) pins_blocks: bool,
    /// The worker has been told to hold entries back.
    pub(super) paused: bool,
    pub(super) stalled: bool,
}

impl Backlog {
    pub(super) fn report(&self, replica: &Arc<Replica>) {
        replica
            .report(Report::Update(Update::Backlog { paused: self.paused, stalled: self.stalled }));
    }
}

/// All that running a task touches of its replica here, in one cache line.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Entry {
    /// `None` while it is on a thread.
    pub(super) machine: Option<Machine>,
    pub(super) backlog: Option<Box<Backlog>>,
}

const _: () = assert!(size_of::<Entry>() == 64);

#[derive(Default)]
pub(super) struct Entries {
    entries: Vec<Entry>,
    /// `None` for a key that is vacant.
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

    /// The entry of a vacant key is empty.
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

    /// Asks the processor for the entry of a run that is far ahead, and for what the entry of a nearer
    /// one points to.
    #[inline]
    pub(super) fn look_ahead(&self, far: Option<PoolKey>, near: Option<PoolKey>) {
        far.into_iter().for_each(|key| prefetch(&self.entries[key.0 as usize]));
        near.and_then(|key| self.entries[key.0 as usize].machine.as_ref())
            .into_iter()
            .for_each(Machine::prefetch);
    }
}
