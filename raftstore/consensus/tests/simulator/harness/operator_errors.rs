//! The errors that an operator can make, such as wrong founders or an older copy of a disk, and the
//! remedies, such as giving nodes up.

use std::time::Duration;

use consensus::host::{Operation, Request, Source};
use consensus::{Fingerprint, HardState, Losses, NodeId, PartitionId, Proposal};

use super::Cluster;
use super::calls::Waiter;
use super::disk::{Disk, Stored};
use super::machine::Image;
use super::world::slot;

impl Cluster {
    /// Has `node`, which has not started yet, found the group with other founders than the rest.
    pub(crate) fn give_wrong_founders(
        &mut self,
        node: NodeId,
        group: PartitionId,
        founders: &[NodeId],
    ) {
        self.world.impostors.insert((node, group), founders.to_vec());
    }

    /// Has each replica of the wrong founding take a write, if it leads.
    pub(crate) fn write_to_impostors(&mut self) {
        for (node, group) in self.world.impostors.keys().copied().collect::<Vec<_>>() {
            if let Some((node, world)) = self.running(node) {
                let operation =
                    Operation::Submit(Proposal { label: None, data: "the wrong one".into() });
                let (source, timeout, caller) =
                    (Source::Local, Duration::ZERO, node.wait(world, Waiter::Nobody));
                node.host(world, group).request(Request {
                    partition: group,
                    operation,
                    source,
                    timeout,
                    caller,
                });
            }
        }
    }

    pub(crate) fn fingerprint(&self, node: NodeId, group: PartitionId) -> Fingerprint {
        self.stored_state(node, group).map(|state| state.fingerprint).unwrap_or_default()
    }

    /// The position and term tag of the stored log's last entry.
    pub(crate) fn tagged_position(
        &self,
        node: NodeId,
        group: PartitionId,
    ) -> consensus::TaggedPosition {
        let log = self.world.disks[slot(node)].written(group);
        let mut end =
            *log.state.as_ref().and_then(|it| it.terms.last()).expect("the log has an entry");
        end.position.index = log.last();
        end
    }

    pub(crate) fn stored_state(&self, node: NodeId, group: PartitionId) -> Option<&HardState> {
        self.world.disks[slot(node)].written(group).state.as_ref()
    }

    /// Makes the replica of a stopped node look as format version 1 stored it.
    pub(crate) fn unrecord_founding(&mut self, node: NodeId, group: PartitionId) {
        self.world.disk(node).edit(group, |stored| {
            stored.state.iter_mut().for_each(|state| state.fingerprint = Fingerprint::UNRECORDED)
        });
    }

    /// Copies a node's disk, whether or not the node runs. Unsynced writes are not in the copy.
    pub(crate) fn copy_disk(&mut self, node: NodeId) -> Disk {
        let mut copy = self.world.disk(node).clone();
        copy.crash(None, &mut self.world.coverage);
        copy
    }

    /// Stops a node, and puts a copy in place of its disk. Returns whether that loses anything.
    pub(crate) fn roll_back(&mut self, node: NodeId, copy: Disk) -> bool {
        let before = self.world.disk(node).stamp();
        self.crash(node);
        *self.world.disk(node) = copy;
        before != self.world.disk(node).stamp()
    }

    /// Stops a node and keeps it from starting, or lets it start again.
    pub(crate) fn keep_away(&mut self, node: NodeId, is_away: bool) {
        self.crash(node);
        self.world.disk(node).is_barred = is_away;
    }

    /// Whether the node has been caught on an older disk, or given up.
    pub(crate) fn is_barred(&self, node: NodeId) -> bool {
        self.world.disks[slot(node)].is_barred
    }

    /// From now on committed entries may be lost, so the oracles are no longer asked.
    pub(crate) fn accept_data_loss(&mut self) {
        self.world.has_lost_writes = true;
    }

    /// Stops all nodes, and records on every disk that the `lost` nodes have been given up. The test
    /// must start the survivors again.
    pub(crate) fn give_up(&mut self, lost: &[NodeId]) {
        self.accept_data_loss();
        for node in self.world.config.node_ids() {
            self.crash(node);
            let disk = self.world.disk(node);
            disk.is_barred |= lost.contains(&node);
            disk.losses = Losses { nodes: lost.to_vec(), recoveries: 1 };
        }
    }

    /// Empties a contradicted replica and opens it again, as a runtime does once it has set the
    /// replica's data aside.
    pub(crate) fn refill(&mut self, node: NodeId, group: PartitionId) {
        let disk = self.world.disk(node);
        assert!(!disk.has_unsynced(group), "the replica's last writes are not durable");
        *disk.store(group) = Image::default();
        disk.edit(group, |stored| {
            let state = stored.state.as_ref().map(HardState::emptied);
            *stored = Stored { state, tombstone: stored.tombstone, ..Stored::default() };
        });
        self.open(node, group);
    }
}
