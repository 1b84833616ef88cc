//! The replicas that a worker runs, by the host's slots, and the inputs that open and close them.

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

#[derive(Default)]
pub(super) struct Replicas {
    /// The key is kept beside its replica, so that a block is passed on without touching any replica.
    by_slot: Vec<Option<(PoolKey, Arc<Replica>)>>,
    /// Why each closing replica closes, and who waits for that.
    closings: FxHashMap<u32, Closing>,
    /// Those that have opened in this turn, with whoever is to be told at its end.
    opened: Vec<(Arc<Replica>, OnOpened)>,
    /// The turn to write a snapshot, until the task that it is for comes from the host.
    turn: Option<(Slot, OwnedSemaphorePermit)>,
    /// Those that have had committed entries which their state machine could not be given yet.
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

    /// The replica knows `committed` to be committed, and its machine has been given up to `handed`.
    pub(super) fn note_commit(&mut self, slot: Slot, committed: Index, handed: Index) {
        self[slot].committed.raise(committed);
        if handed < committed {
            self.behind.insert(slot.0);
        }
    }

    pub(super) fn behind(&self) -> impl Iterator<Item = &Arc<Replica>> {
        self.behind.iter().map(|&slot| &self[Slot(slot)])
    }

    pub(super) fn forget_caught_up(&mut self) {
        let is_behind = |(_, replica): &(PoolKey, Arc<Replica>)| {
            replica.applied.get() < replica.committed.get()
        };
        self.behind.retain(|&slot| self.by_slot[slot as usize].as_ref().is_some_and(is_behind));
        self.behind.shrink_to(self.behind.len() * 4);
    }

    pub(super) fn take_turn(&mut self, slot: Slot) -> Option<OwnedSemaphorePermit> {
        self.turn.take_if(|(granted, _)| *granted == slot).map(|(_, turn)| turn)
    }

    pub(super) fn announce_opened(&mut self) {
        for (replica, done) in std::mem::take(&mut self.opened) {
            replica.mark_open();
            done(Ok(replica));
        }
    }

    pub(super) fn close_itself(&mut self, slot: Slot, cause: SelfClosing) {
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

    /// Lets go of a replica that has closed, and returns its state machine's last task.
    pub(super) fn remove(&mut self, slot: Slot, is_interrupted: bool) -> Job {
        let (key, replica) = self.by_slot[slot.index()].take().expect("the slot has a replica");
        let mut closing = self.closings.remove(&slot.0).expect("it has begun to close");
        self.behind.remove(&slot.0);
        replica.view.lock().leader = None;
        if is_interrupted {
            // The state machine must still end, though with its data left as it is.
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

    fn begin_closing(&mut self, slot: Slot, reason: CloseReason, promise: Option<Promise<()>>) {
        self[slot].mark_ended(reason.error());
        self.closings.insert(slot.0, Closing { reason, promise });
    }
}

impl Worker {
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

    /// The slot of this very replica, and not of an earlier or later one of its partition.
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

/// The highest id and the snapshot of a replica that is not running. Nothing is read from disk.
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
