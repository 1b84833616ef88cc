//! Opening and closing the replicas of a host.
//!
//! A replica closes in this order: it withdraws from Raft, its last writes become durable (with a
//! tombstone, if it is deleted), and its state machine ends. Only then may the partition be opened
//! again. An earlier opening would read a disk that lacks some of the replica's writes.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::compaction::Compaction;
use super::compactor::Compactor;
use super::core::{Core, Replica};
use super::snapshots::fail_save_waiters;
use super::{Effect, Opened, Record, Refusal, Snapshot};
use crate::{NodeId, Opening, Origin, PartitionId, ReplicaId, Slot, Term, View};

/// What becomes of a closing replica's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseMode {
    /// The data is kept, and the replica may be opened again.
    Keep,
    /// The data is dropped, and a tombstone takes its place.
    Delete,
    /// The data is kept, and the node stops. Nothing waits for the disk, which may never answer.
    Abandon,
}

/// A replica that the shard has closed, and whose last writes have yet to be flushed.
#[derive(Debug)]
pub(super) struct ClosedReplica {
    pub(super) id: PartitionId,
    slot: Slot,
    /// The highest id that the partition's replica has had here.
    replica: ReplicaId,
    mode: CloseMode,
}

/// The replicas that are on their way in or out.
#[derive(Debug, Default)]
pub(super) struct Lifecycle {
    /// Founders that must not vote or acknowledge yet. They wait until this node has met every other
    /// founder. Otherwise it could come back with an empty disk unnoticed, and vote twice.
    waiting_founders: FxHashMap<PartitionId, Opening>,
    pub(super) closed_replicas: Vec<ClosedReplica>,
}

impl Lifecycle {
    /// Gives a replica a slot and opens it in the shard, unless it is a founder that has to wait.
    pub(super) fn open<S: Snapshot>(
        &mut self,
        core: &mut Core<S>,
        compaction: &Compaction,
        id: PartitionId,
        mut opened: Opened<S>,
        has_met: impl Fn(NodeId) -> bool,
    ) -> Slot {
        let compactor = Compactor::new(&mut opened, &compaction.settings);
        core.totals.log_bytes += compactor.log_bytes;
        core.totals.partitions += 1;
        core.totals.leaderless += 1;
        let frees_space = (!opened.opening.reserved).then_some(opened.frees_space);
        let replica =
            Replica { compactor, id, leader: None, term: Term(0), frees_space, is_leaving: false };
        let slot = core.replicas.insert(replica);
        core.shard.set_slot(id, Some(slot));
        match &opened.opening.origin {
            Origin::Founder { membership, .. } if !may_start(core, &opened.opening, has_met) => {
                core.emit(Effect::View(
                    slot,
                    View { membership: Arc::clone(membership), ..View::default() },
                ));
                self.waiting_founders.insert(id, opened.opening);
            }
            _ => core.shard.open(id, opened.opening),
        }
        slot
    }

    /// Starts the waiting founders whose node has now met every other founder.
    pub(super) fn admit_founders<S>(
        &mut self,
        core: &mut Core<S>,
        has_met: impl Fn(NodeId) -> bool,
    ) {
        for (id, opening) in std::mem::take(&mut self.waiting_founders) {
            match may_start(core, &opening, &has_met) {
                true => core.shard.open(id, opening),
                false => drop(self.waiting_founders.insert(id, opening)),
            }
        }
    }

    /// Begins to close a replica that is running.
    pub(super) fn close<S>(&mut self, core: &mut Core<S>, slot: Slot, mode: CloseMode) {
        let replica = &mut core.replicas[slot];
        replica.is_leaving = true;
        let id = replica.id;
        let tombstone = self.waiting_founders.remove(&id).map(|opening| opening.tombstone);
        let replica = core.shard.close(id).or(tombstone).unwrap_or_default();
        self.closed_replicas.push(ClosedReplica { id, slot, replica, mode });
    }

    /// Begins to delete a replica that is not running.
    pub(super) fn delete_stored<S>(
        &mut self,
        core: &mut Core<S>,
        id: PartitionId,
        replica: ReplicaId,
        snapshot: Option<S>,
    ) -> Slot {
        let slot = core.replicas.reserve();
        finish_writes(
            core,
            &ClosedReplica { id, slot, replica, mode: CloseMode::Delete },
            snapshot,
        );
        slot
    }
}

impl ClosedReplica {
    /// Removes the replica from the host. Call it after the flush that put the replica's last writes
    /// among the records, so that a tombstone follows them.
    pub(super) fn finish<S: Snapshot>(&self, core: &mut Core<S>, compaction: &mut Compaction) {
        fail_save_waiters(core, self.slot, &Refusal::Stopped);
        let replica = core.replicas.remove(self.slot).expect("a replica stays until it departs");
        core.shard.set_slot(self.id, None);
        core.totals.change_leader(core.shard.node(), replica.leader, None);
        core.totals.leaderless -= 1;
        core.totals.partitions -= 1;
        core.totals.log_bytes -= replica.compactor.log_bytes;
        compaction.count_asked(core, replica.compactor.is_asked);
        finish_writes(core, self, replica.compactor.work.and_then(|work| work.recorded));
    }
}

/// Writes the tombstone of a deleted replica, and reports the replica as closed: once its writes are
/// durable, or at once if it is abandoned.
fn finish_writes<S>(core: &mut Core<S>, closed: &ClosedReplica, snapshot: Option<S>) {
    if closed.mode == CloseMode::Delete {
        // Even a blank replica's tombstone bars the founder's id, so that a partition is never founded
        // twice on one node.
        let tombstone = closed.replica.max(ReplicaId::FOUNDER);
        core.effects.records.push(Record::Tombstone(closed.id, tombstone));
        snapshot.into_iter().for_each(|snapshot| core.after_sync(Effect::Discard(snapshot)));
    }
    let effect = Effect::Closed { slot: closed.slot, is_interrupted: false };
    match closed.mode {
        CloseMode::Keep | CloseMode::Delete => core.after_sync(effect),
        CloseMode::Abandon => core.emit(effect),
    }
}

/// Whether a replica may take part in Raft. Only a founder may have to wait.
fn may_start<S>(core: &Core<S>, opening: &Opening, has_met: impl Fn(NodeId) -> bool) -> bool {
    let Origin::Founder { membership, .. } = &opening.origin else {
        return true;
    };
    membership
        .members()
        .iter()
        .all(|member| member.node == core.shard.node() || has_met(member.node))
}
