//! A replica's arrival on its worker, and its departure.
//!
//! A replica leaves in this order: Raft withdraws, its last writes become durable (with a tombstone,
//! if it is deleted), its state machine ends, and only then may the partition be opened again.

use std::collections::VecDeque;
use std::sync::Arc;

use consensus::{Opening, Origin, ReplicaId};
use rustc_hash::FxHashMap;

use super::compaction::Compactor;
use super::{Hosted, Worker};
use crate::apply::{Closing, Opened, Task};
use crate::archive::FormatError;
use crate::format::stored;
use crate::lifetime::Manner;
use crate::node::group;
use crate::partition::Promise;
use crate::replica::Replica;
use crate::snapshot::Content;
use crate::{Error, PartitionConfig, PartitionId, Term};

/// Why a replica closes.
#[derive(Clone, Debug)]
pub(crate) enum Ending {
    Stop,
    Delete(Deletion),
    Fail(Error),
    ShutDown(Manner),
    NodeFailed(Error),
}

/// Why a replica's data is dropped.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Deletion {
    #[error("its removal from the partition has committed")]
    Removed,
    #[error("the program that embeds the library asked for that")]
    Asked,
}

impl Ending {
    /// What the replica's handles say from then on.
    fn error(&self) -> Error {
        match self {
            Self::Stop => Error::Stopped,
            Self::Delete(_) => Error::Removed,
            Self::ShutDown(_) => Error::ShutDown,
            Self::Fail(error) | Self::NodeFailed(error) => error.clone(),
        }
    }
}

/// A replica that Raft has let go of in this turn.
pub(super) struct Departure {
    replica: Arc<Replica>,
    /// Its id, for the tombstone.
    id: ReplicaId,
    closing: Closing,
}

#[derive(Default)]
pub(super) struct Lifecycle {
    /// Founders that may promise nothing yet, because some fellow founder would not notice if this
    /// node came back with an empty disk.
    unborn: FxHashMap<PartitionId, Opening>,
    /// How many introductions there had been when those were last looked at.
    introductions: u64,
    pub(super) closing: Vec<Departure>,
    at_end_of_turn: Vec<Box<dyn FnOnce() + Send>>,
}

impl Lifecycle {
    pub(super) fn at_end_of_turn(&mut self, work: impl FnOnce() + Send + 'static) {
        self.at_end_of_turn.push(Box::new(work));
    }

    pub(super) fn end_turn(&mut self) {
        std::mem::take(&mut self.at_end_of_turn).into_iter().for_each(|work| work());
    }
}

impl Worker {
    /// Whether this very replica is here, and not an earlier or later one of its partition.
    pub(crate) fn hosts(&self, replica: &Arc<Replica>) -> bool {
        self.hosted
            .get(&replica.id)
            .is_some_and(|hosted| Arc::ptr_eq(&hosted.replica, replica) && !hosted.is_leaving)
    }

    pub(crate) fn open(
        &mut self,
        replica: Arc<Replica>,
        opened: Opened,
        done: impl FnOnce(Result<Arc<Replica>, Error>) + Send + 'static,
    ) {
        if let Err(error) = self.node.check_running() {
            replica.run(Task::Close(Box::new(Closing {
                ending: Ending::ShutDown(Manner::Abrupt),
                promise: None,
            })));
            return done(Err(error));
        }
        let id = replica.id;
        replica.committed.set(replica.applied.get());
        let compactor = Compactor::new(&opened, &self.node.config, &mut self.log_budget);
        let hosted = Hosted {
            replica: Arc::clone(&replica),
            leader: None,
            term: Term(0),
            waiters: VecDeque::new(),
            compactor,
            is_leaving: false,
            is_warm: false,
        };
        self.hosted.insert(id, Box::new(hosted));
        self.census.partitions += 1;
        self.census.leaderless += 1;
        match &opened.opening.origin {
            Origin::Founder { membership, .. } if !self.has_met_founders(&opened.opening) => {
                replica.view.lock().membership = Arc::clone(membership);
                self.lifecycle.unborn.insert(id, opened.opening);
            }
            _ => self.shard.open(id, opened.opening),
        }
        self.lifecycle.at_end_of_turn(move || {
            replica.mark_open();
            done(Ok(replica));
        });
    }

    /// Starts the founders whose last introduction has been made. A link need not have come of it.
    pub(super) fn bear_founders(&mut self) {
        let introductions = self.node.identity.introductions();
        if std::mem::replace(&mut self.lifecycle.introductions, introductions) == introductions {
            return;
        }
        for (id, opening) in std::mem::take(&mut self.lifecycle.unborn) {
            if self.has_met_founders(&opening) {
                self.shard.open(id, opening);
            } else {
                self.lifecycle.unborn.insert(id, opening);
            }
        }
    }

    fn has_met_founders(&self, opening: &Opening) -> bool {
        let Origin::Founder { membership, .. } = &opening.origin else {
            return true;
        };
        let mut others = membership.members().iter().filter(|member| member.node != self.node.id());
        let identity = &self.node.identity;
        others.all(|other| identity.is_introduced(other.node) || identity.has_lost(other.node))
    }

    pub(crate) fn close(&mut self, id: PartitionId, ending: Ending, promise: Option<Promise<()>>) {
        let Some(hosted) = self.hosted.get_mut(&id).filter(|hosted| !hosted.is_leaving) else {
            return promise.into_iter().for_each(|promise| promise.settle(Err(Error::Busy)));
        };
        hosted.is_leaving = true;
        hosted.replica.mark_ended(ending.error());
        let replica = Arc::clone(&hosted.replica);
        let replica_id = self.shard.status(id).map_or(ReplicaId::NONE, |status| status.replica);
        self.lifecycle.unborn.remove(&id);
        self.shard.close(id);
        self.lifecycle.closing.push(Departure {
            replica,
            id: replica_id,
            closing: Closing { ending, promise },
        });
    }

    pub(crate) fn close_all(&mut self, ending: &Ending) {
        for id in self.hosted.keys().copied().collect::<Vec<_>>() {
            self.close(id, ending.clone(), None);
        }
    }

    pub(crate) fn on_node_failure(&mut self, error: Error) {
        self.node.fail(error.clone());
        self.close_all(&Ending::NodeFailed(error));
    }

    pub(crate) fn delete(&mut self, id: PartitionId, promise: Promise<()>) {
        if self.hosted.contains_key(&id) {
            return self.close(id, Ending::Delete(Deletion::Asked), Some(promise));
        }
        let replica = Replica::new(&self.node, &PartitionConfig::join(id));
        let Ok(replica) = self.node.registry.claim(replica) else {
            return promise.settle(Err(Error::Busy));
        };
        replica.mark_ended(Error::Removed);
        match self.stored_replica(id) {
            Ok((id, snapshot)) => {
                self.journal.after_sync(move || snapshot.into_iter().for_each(Content::discard));
                let ending = Ending::Delete(Deletion::Asked);
                let closing = Closing { ending, promise: Some(promise) };
                self.lifecycle.closing.push(Departure { replica, id, closing });
            }
            Err(error) => {
                self.node.registry.release(id);
                promise.settle(Err(Error::failed(error)));
            }
        }
    }

    /// The id and the snapshot of a replica that is not running. Nothing is read from disk.
    fn stored_replica(&self, id: PartitionId) -> Result<(ReplicaId, Option<Content>), FormatError> {
        let Some(info) = self.node.wal.group(group(id)) else {
            return Ok((self.node.buried(id)?, None));
        };
        let snapshot = info
            .snapshot
            .map(|record| Content::recorded(&self.node.snapshots, id, &record))
            .transpose()?;
        Ok((
            stored::decode_state(&info.state)?.replica.max(self.node.buried(id)?),
            snapshot.map(|(_, content)| content),
        ))
    }

    /// The shard's last writes for the replica are in the batch.
    pub(super) fn finish_closing(&mut self, Departure { replica, id, closing }: Departure) {
        let partition = replica.id;
        let is_deleted = matches!(closing.ending, Ending::Delete(_));
        if let Some(hosted) = self.hosted.remove(&partition) {
            self.census.change(self.node.id(), hosted.leader, None);
            self.census.leaderless -= 1;
            self.census.partitions -= 1;
            self.timing.forget(partition);
            replica.view.lock().leader = None;
            let snapshot = hosted.compactor.end(&closing.ending.error(), &mut self.log_budget);
            if let Some(snapshot) = snapshot.filter(|_| is_deleted) {
                self.journal.after_sync(move || snapshot.discard());
            }
            self.retry_parked(partition);
        }
        if is_deleted {
            self.node.contradicted.lock().remove(&partition);
            // Opening or deleting the replica has already decoded its tombstone.
            let buried =
                id.max(self.node.buried(partition).unwrap_or_default()).max(ReplicaId::FOUNDER);
            self.journal.batch.remove(group(partition), &stored::encode_tombstone(buried));
        }
        // Nothing is opened again on a node that is stopping, and its disk may never answer.
        let must_wait = !matches!(closing.ending, Ending::ShutDown(_) | Ending::NodeFailed(_));
        let pending = PendingClosing { replica, closing: Some(closing) };
        if must_wait {
            self.journal.after_sync(move || pending.proceed())
        } else {
            pending.proceed()
        }
    }
}

/// A closing that waits for the replica's last writes. If the disk fails first it is dropped, and
/// the state machine must still end, though with its data left as it is.
struct PendingClosing {
    replica: Arc<Replica>,
    closing: Option<Closing>,
}

impl PendingClosing {
    fn proceed(mut self) {
        self.closing
            .take()
            .into_iter()
            .for_each(|closing| self.replica.run(Task::Close(closing.into())));
    }
}

impl Drop for PendingClosing {
    fn drop(&mut self) {
        if let Some(Closing { promise, .. }) = self.closing.take() {
            let error =
                Error::failed("the disk failed before the replica's last writes were synced");
            promise.into_iter().for_each(|promise| promise.settle(Err(error.clone())));
            let closing = Closing { ending: Ending::NodeFailed(error), promise: None };
            self.replica.run(Task::Close(closing.into()));
        }
    }
}
