//! The registry of a node's replicas, which lets each partition have only one at a time.

use std::sync::Arc;

use consensus::PartitionId;
use crossbeam_channel::Sender;
use dashmap::{DashMap, Entry};
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

use super::replica::Replica;
use crate::api::Error;

/// The replicas that are opening, running or closing. An entry is a claim on the partition's stored
/// data, so two incarnations of one replica never overlap.
#[derive(Default)]
pub(crate) struct Registry {
    replicas: DashMap<PartitionId, Arc<Replica>, FxBuildHasher>,
    /// A sender that is dropped when the last replica is released. A shutdown waits for that.
    watcher: Mutex<Option<Sender<()>>>,
}

impl Registry {
    /// Claims the partition for the replica that `make` returns. Fails with `AlreadyOpen` if the
    /// partition has a replica that is opening or running, and with `Busy` if it has one that is
    /// closing.
    pub(crate) fn claim(
        &self,
        id: PartitionId,
        make: impl FnOnce() -> Arc<Replica>,
    ) -> Result<Arc<Replica>, Error> {
        match self.replicas.entry(id) {
            Entry::Vacant(entry) => Ok(Arc::clone(&entry.insert(make()))),
            Entry::Occupied(entry) if entry.get().check_running().is_ok() => {
                Err(Error::AlreadyOpen(id))
            }
            Entry::Occupied(_) => Err(Error::Busy),
        }
    }

    /// Ends the claim on a partition, so that it can be opened again.
    pub(crate) fn release(&self, id: PartitionId) {
        self.replicas.remove(&id);
        self.watcher.lock().take_if(|_| self.replicas.is_empty());
    }

    /// Drops `watcher` once every replica has been released.
    pub(crate) fn when_empty(&self, watcher: Sender<()>) {
        let mut slot = self.watcher.lock();
        *slot = (!self.replicas.is_empty()).then_some(watcher);
    }

    /// Empties the registry, and returns the replicas that were still in it.
    pub(crate) fn take_all(&self) -> Vec<Arc<Replica>> {
        let left = self.all();
        self.replicas.clear();
        left
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.replicas.is_empty()
    }

    pub(crate) fn get(&self, id: PartitionId) -> Option<Arc<Replica>> {
        self.replicas.get(&id).map(|entry| Arc::clone(&entry))
    }

    pub(crate) fn all(&self) -> Vec<Arc<Replica>> {
        self.replicas.iter().map(|entry| Arc::clone(&entry)).collect()
    }
}
