//! Finds a way to a partition from this node, wherever its replicas are.

use std::sync::Arc;

use dashmap::DashMap;
use raftstore::{Partition, PartitionId};

use crate::metadata::{Deleted, Volume};
use crate::node::Node;

/// Handles to partitions that have no replica here.
#[derive(Default)]
pub(crate) struct Remotes(DashMap<PartitionId, Arc<dyn Partition>>);

impl Remotes {
    pub(crate) fn forget(&self, deleted: &Deleted) {
        self.0.retain(|&id, _| !deleted.contains(id));
    }
}

impl Node {
    /// A handle that reaches the partition's leader. Take a new one for each attempt: replicas move.
    pub(crate) fn handle(&self, volume: &Volume, slot: u32) -> Arc<dyn Partition> {
        let id = volume.partition(slot);
        self.server.partition(id).unwrap_or_else(|| {
            let connect = || self.server.remote(id, volume.birth.founders(slot));
            Arc::clone(&self.remotes.0.entry(id).or_insert_with(connect))
        })
    }

    /// This node's replica, if it has one that is fit for stale reads.
    pub(crate) fn local_copy(&self, volume: &Volume, slot: u32) -> Option<Arc<dyn Partition>> {
        self.server.partition(volume.partition(slot))
    }
}
