//! Finds a way to a partition from this node, wherever its replicas are.

use std::sync::Arc;

use dashmap::DashMap;
use raftstore::{MemberType, Partition, PartitionId};

use crate::metadata::{Deleted, Placed, Revision, View, Volume};
use crate::node::Node;

/// Handles to partitions that are served elsewhere, each for one revision of its placement.
#[derive(Default)]
pub(crate) struct Remotes(DashMap<PartitionId, (Revision, Arc<dyn Partition>)>);

impl Remotes {
    pub(crate) fn forget(&self, deleted: &Deleted) {
        self.0.retain(|&id, _| !deleted.contains(id));
    }
}

impl Node {
    /// A handle that reaches the partition's leader. Take a new one for each attempt: replicas move.
    pub(crate) fn handle(&self, volume: &Volume, slot: u32) -> Arc<dyn Partition> {
        let local = match self.server.partition(volume.partition(slot)) {
            Some(local) if local.has_quorum() => return local,
            local => local,
        };
        let view = self.metadata.view();
        let placed = view.placed(volume, slot);
        // A replica that is arriving or leaving might wait for a leader that never calls.
        local
            .filter(|local| self.is_resident(&**local, placed))
            .unwrap_or_else(|| self.remote(placed))
    }

    /// This node's replica, if it has one that is fit for stale reads.
    pub(crate) fn local_copy(&self, volume: &Volume, slot: u32) -> Option<Arc<dyn Partition>> {
        let local = self.server.partition(volume.partition(slot))?;
        self.is_resident(&*local, self.metadata.view().placed(volume, slot)).then_some(local)
    }

    /// Whether its replica here is being rebuilt: it runs where it is placed, and is no voter yet.
    pub(crate) fn is_unfilled(&self, view: &View, id: PartitionId) -> bool {
        view.partition(id).is_some_and(|placed| self.is_settled_here(placed))
            && self.server.partition(id).is_some_and(|local| !self.votes_in(&*local))
    }

    fn is_resident(&self, local: &dyn Partition, placed: Placed) -> bool {
        self.is_settled_here(placed) && self.votes_in(local)
    }

    pub(crate) fn is_settled_here(&self, placed: Placed) -> bool {
        placed.electorates().iter().all(|nodes| nodes.contains(&self.id()))
    }

    fn votes_in(&self, local: &dyn Partition) -> bool {
        let mut members = local.members().into_iter();
        members.any(|one| one.node == self.id() && one.member_type == MemberType::Active)
    }

    fn remote(&self, placed: Placed) -> Arc<dyn Partition> {
        let (id, revision) = (placed.id(), placed.revision());
        let known = self.remotes.0.get(&id).filter(|known| known.0 == revision);
        known.map(|known| Arc::clone(&known.1)).unwrap_or_else(|| {
            let remote = self.server.remote(id, placed.involved().iter().copied());
            self.remotes.0.insert(id, (revision, Arc::clone(&remote)));
            remote
        })
    }
}
