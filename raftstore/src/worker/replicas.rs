//! The table of the replicas that a worker runs, and the worker's handling of the inputs that open,
//! control and close them.

use std::ops::Index as IndexBy;
use std::sync::Arc;

use consensus::host::{CloseMode, SelfClosing};
use consensus::{Index, PartitionId, ReplicaId, Slot};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::OwnedSemaphorePermit;

use super::Worker;
use super::callers::Waiter;
use crate::api::{Error, Promise};
use crate::apply::{CloseReason, Closing, Deletion, Job, Task};
use crate::format::archive::FormatError;
use crate::format::{group, state};
use crate::node::Node;
use crate::node::input::{OnOpened, OpenedReplica, ReplicaControl, Report, ShutdownMode};
use crate::node::replica::{PoolKey, Replica};
use crate::snapshot::Content;

/// A worker's replicas, indexed by the host's [`Slot`] for each.
#[derive(Default)]
pub(super) struct Replicas {
    /// Each replica, with a copy of its pool key. The copy lets a block go to the apply pool without
    /// loading any replica from memory.
    by_slot: Vec<Option<(PoolKey, Arc<Replica>)>>,
    /// For the slot of each replica that is closing, the reason and who waits for it.
    closings: FxHashMap<u32, Closing>,
    /// The replicas that have opened in this turn, each with the callback to run at the turn's end.
    opened: Vec<(Arc<Replica>, OnOpened)>,
    /// A permit to write a snapshot, held here until the host returns the task that it is for.
    turn: Option<(Slot, OwnedSemaphorePermit)>,
    /// The slots of replicas that have committed entries which their state machines could not be given
    /// yet. A slot stays here until its replica has caught up.
    behind: FxHashSet<u32>,
}

impl IndexBy<Slot> for Replicas {
    type Output = Arc<Replica>;

    fn index(&self, slot: Slot) -> &Arc<Replica> {
        &self.by_slot[slot.index()].as_ref().expect("the slot has a replica").1
    }
}

impl Replicas {
    #[inline]
    pub(super) fn key(&self, slot: Slot) -> PoolKey {
        self.by_slot[slot.index()].as_ref().expect("the slot has a replica").0
    }

    /// Publishes a replica's commit index. `handed` is the last index that has been handed to its state
    /// machine, and the replica counts as behind if that is lower.
    pub(super) fn note_commit(&mut self, slot: Slot, committed: Index, handed: Index) {
        self[slot].committed.raise(committed);
        if handed < committed {
            self.behind.insert(slot.0);
        }
    }

    pub(super) fn behind(&self) -> impl Iterator<Item = &Arc<Replica>> {
        self.behind.iter().map(|&slot| &self[Slot(slot)])
    }

    /// Takes the replicas that have applied all that is committed out of `behind`.
    pub(super) fn forget_caught_up(&mut self) {
        let is_behind = |(_, replica): &(PoolKey, Arc<Replica>)| {
            replica.applied.get() < replica.committed.get()
        };
        self.behind.retain(|&slot| self.by_slot[slot as usize].as_ref().is_some_and(is_behind));
        self.behind.shrink_to(self.behind.len() * 4);
    }

    /// Takes the permit to write a snapshot, if one is held for this slot.
    pub(super) fn take_turn(&mut self, slot: Slot) -> Option<OwnedSemaphorePermit> {
        self.turn.take_if(|(granted, _)| *granted == slot).map(|(_, turn)| turn)
    }

    /// Marks the replicas that opened in this turn as running, and answers whoever asked for them.
    pub(super) fn announce_opened(&mut self) {
        for (replica, done) in std::mem::take(&mut self.opened) {
            replica.mark_open();
            done(Ok(replica));
        }
    }

    /// Notes that the host has begun to close a replica of its own accord, because the replica was
    /// removed or contradicted.
    pub(super) fn note_self_closing(&mut self, slot: Slot, cause: SelfClosing) {
        let reason = match cause {
            SelfClosing::Removed => CloseReason::Delete(Deletion::Removed),
            SelfClosing::Contradicted(leader, index) => {
                let Replica { id, node, .. } = &*self[slot];
                tracing::error!(partition = %id, %leader, %index, "the leader's log differs from this replica's at a committed index");
                node.contradicted.lock().insert(*id);
                CloseReason::Fail(Error::Contradicted(leader))
            }
        };
        self.begin_closing(slot, reason, None);
    }

    /// Removes a replica that the host has closed, and returns the last job for its state machine.
    /// `is_interrupted` means that the node failed before the replica's last writes were synced.
    pub(super) fn remove(&mut self, slot: Slot, is_interrupted: bool) -> Job {
        let (key, replica) = self.by_slot[slot.index()].take().expect("the slot has a replica");
        let mut closing = self.closings.remove(&slot.0).expect("it has begun to close");
        self.behind.remove(&slot.0);
        replica.view.lock().leader = None;
        if is_interrupted {
            // The state machine must still end, but its data is left as it is. A deletion must not
            // destroy it, since the tombstone may not be durable.
            let error =
                Error::failed("the disk failed before the replica's last writes were synced");
            closing
                .promise
                .take()
                .into_iter()
                .for_each(|promise| promise.settle(Err(error.clone())));
            closing.reason = CloseReason::NodeFailed(error);
        } else if let CloseReason::Delete(_) = closing.reason {
            replica.node.contradicted.lock().remove(&replica.id);
        }
        Job::Task(key, Task::Close(Box::new(closing)))
    }

    fn insert(&mut self, slot: Slot, replica: Arc<Replica>) {
        if self.by_slot.len() <= slot.index() {
            self.by_slot.resize_with(slot.index() + 1, || None);
        }
        let replaced = self.by_slot[slot.index()].replace((replica.key, replica));
        assert!(replaced.is_none(), "a slot is used again only after its replica has closed");
    }

    /// Makes the replica's handles fail from here on, and keeps the reason and the promise until the
    /// host has closed the replica.
    fn begin_closing(&mut self, slot: Slot, reason: CloseReason, promise: Option<Promise<()>>) {
        self[slot].mark_ended(reason.error());
        self.closings.insert(slot.0, Closing { reason, promise });
    }
}

impl Worker {
    /// Gives the host a replica whose state machine is ready. If the node has stopped meanwhile, the
    /// machine is closed again.
    pub(super) fn open(&mut self, OpenedReplica { replica, opened, done }: OpenedReplica) {
        if let Err(error) = self.node.check_running() {
            let closing =
                Closing { reason: CloseReason::ShutDown(ShutdownMode::Abrupt), promise: None };
            self.jobs.push(Job::Task(replica.key, Task::Close(Box::new(closing))));
            return done(Err(error));
        }
        replica.committed.set(replica.applied.get());
        let slot = self.host.open(replica.id, opened, |peer| self.node.has_met(peer));
        self.replicas.insert(slot, Arc::clone(&replica));
        self.replicas.opened.push((replica, done));
    }

    /// Handles a report about a replica, unless that replica has begun to close.
    pub(super) fn on_report(&mut self, replica: &Arc<Replica>, report: Report) {
        let Some(slot) = self.slot_of(replica) else {
            return;
        };
        match report {
            Report::Update(update) => self.host.report(slot, update),
            Report::Failed(error) => self.close(slot, CloseReason::Fail(error), None),
            Report::Turn(turn) => {
                self.replicas.turn = Some((slot, turn));
                self.host.retake_snapshot(slot);
                self.flush();
                self.replicas.turn = None;
            }
        }
    }

    /// Handles a call from a replica's handle.
    pub(super) fn on_replica_control(&mut self, replica: Arc<Replica>, control: ReplicaControl) {
        let slot =
            replica.check_running().and_then(|()| self.slot_of(&replica).ok_or(Error::Stopped));
        match (control, slot) {
            (ReplicaControl::Truncate(index, promise), Ok(slot)) => self.host.truncate(
                slot,
                index,
                self.callers.insert(Waiter::Truncation(replica, promise)),
            ),
            (ReplicaControl::Truncate(_, promise), Err(error)) => promise.settle(Err(error)),
            (ReplicaControl::Await(index, responder), Ok(slot)) => {
                self.await_index(slot, index, *responder)
            }
            (ReplicaControl::Await(_, responder), Err(error)) => responder.respond(Err(error)),
            (ReplicaControl::Status(promise), slot) => {
                promise.settle(slot.map(|_| self.status(&replica)))
            }
            (ReplicaControl::Stop(promise), Ok(slot)) => {
                self.close(slot, CloseReason::Stop, Some(promise))
            }
            (ReplicaControl::Stop(promise), Err(error)) => promise.settle(Err(error)),
            (ReplicaControl::Delete(promise), Err(Error::Removed)) => promise.settle(Ok(())),
            // An old handle must not delete a replica that has been created since.
            (ReplicaControl::Delete(promise), Err(error))
                if self
                    .node
                    .replica(replica.id)
                    .is_some_and(|now| !Arc::ptr_eq(&now, &replica)) =>
            {
                promise.settle(Err(error))
            }
            (ReplicaControl::Delete(promise), _) => self.delete(replica.id, promise),
        }
    }

    /// Closes every replica, because the node stops.
    pub(super) fn stop(&mut self, reason: &CloseReason) {
        for slot in self.host.stop() {
            self.replicas.begin_closing(slot, reason.clone(), None);
        }
    }

    /// Deletes the partition's replica, running or not. One that is not running is claimed first, so
    /// that nobody can open it during the deletion.
    pub(super) fn delete(&mut self, id: PartitionId, promise: Promise<()>) {
        let reason = CloseReason::Delete(Deletion::Asked);
        if let Some(slot) = self.host.running(id) {
            return self.close(slot, reason, Some(promise));
        }
        let Ok(replica) = self.pool.claim(&self.node, id, false) else {
            return promise.settle(Err(Error::Busy));
        };
        match stored_replica(&self.node, id) {
            Ok((stored, snapshot)) => {
                let slot = self.host.delete_stored(id, stored, snapshot);
                self.replicas.insert(slot, replica);
                self.replicas.begin_closing(slot, reason, Some(promise));
            }
            Err(error) => {
                let closing = Closing { reason: CloseReason::Stop, promise: None };
                self.jobs.push(Job::Task(replica.key, Task::Close(Box::new(closing))));
                promise.settle(Err(Error::failed(error)));
            }
        }
    }

    /// The slot of this incarnation of the replica, if it is running. An earlier or later replica of
    /// the same partition does not count.
    fn slot_of(&self, replica: &Arc<Replica>) -> Option<Slot> {
        self.host.running(replica.id).filter(|slot| Arc::ptr_eq(&self.replicas[*slot], replica))
    }

    fn close(&mut self, slot: Slot, reason: CloseReason, promise: Option<Promise<()>>) {
        let mode =
            if let CloseReason::Delete(_) = reason { CloseMode::Delete } else { CloseMode::Keep };
        self.replicas.begin_closing(slot, reason, promise);
        self.host.close(slot, mode);
    }
}

/// For a replica that is not running, returns the highest replica id that the partition has had here,
/// and the stored snapshot. Nothing is read from disk.
fn stored_replica(
    node: &Node,
    id: PartitionId,
) -> Result<(ReplicaId, Option<Content>), FormatError> {
    let Some(info) = node.wal.group(group(id)) else {
        return Ok((node.tombstone(id)?, None));
    };
    let snapshot =
        info.snapshot.map(|record| Content::recorded(&node.snapshots, id, &record)).transpose()?;
    let replica = state::decode_state(&info.state)?.replica.max(node.tombstone(id)?);
    Ok((replica, snapshot.map(|(_, content)| content)))
}
