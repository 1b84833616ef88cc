//! Turns a turn's writes into batches for the log, and runs what waits for them to be durable.

use consensus::{Write, WriteId};
use crossbeam_channel::Sender;
use wal::{Batch, Wal};

use super::{Input, Worker};
use crate::format::{entry, stored};
use crate::node::group;
use crate::{Index, PartitionId};

/// A batch this large is sent on its way before the next entry, which keeps it within the limit.
const BATCH_BYTES: usize = 8 << 20;

pub(super) struct Journal {
    wal: Wal,
    worker: Sender<Input>,
    pub(super) batch: Batch,
    /// The last of the shard's batches that `batch` holds, and the last that it knows to be durable.
    included: Option<WriteId>,
    synced: WriteId,
    after_sync: Vec<Box<dyn FnOnce() + Send>>,
}

impl Journal {
    pub(super) fn new(wal: Wal, worker: Sender<Input>) -> Self {
        Self {
            wal,
            worker,
            batch: Batch::default(),
            included: None,
            synced: WriteId(0),
            after_sync: Vec::new(),
        }
    }

    /// Runs `work` on the journal's thread once all that is written in this turn is durable, and
    /// never if the disk fails first. It must be quick.
    pub(super) fn after_sync(&mut self, work: impl FnOnce() + Send + 'static) {
        self.after_sync.push(Box::new(work));
    }

    /// The batch now holds all of the shard's writes up to `id`.
    pub(super) fn include(&mut self, id: Option<WriteId>) {
        self.included = id.or(self.included);
    }

    /// The next of the shard's batches to report, now that those up to `last` are durable.
    pub(super) fn next_synced(&mut self, last: WriteId) -> Option<WriteId> {
        (self.synced < last).then(|| {
            self.synced.0 += 1;
            self.synced
        })
    }

    /// Ends the batch. The worker is told when it is durable, if the shard waits for it.
    pub(super) fn submit(&mut self) {
        let id = self.included.take();
        if id.is_some() || !self.batch.is_empty() || !self.after_sync.is_empty() {
            let (worker, after_sync) = (self.worker.clone(), std::mem::take(&mut self.after_sync));
            // The next batch will be much like this one, unless this one was for a large command.
            let next = Batch::with_capacity(self.batch.len().min(1 << 20));
            self.wal.write(std::mem::replace(&mut self.batch, next), move || {
                if let Some(id) = id {
                    // A worker that has stopped acknowledges nothing.
                    let _ = worker.send(Input::Synced(id));
                }
                after_sync.into_iter().for_each(|work| work());
            });
        }
    }

    /// Starts a new batch if this one is large. Call it only where a crash may cut the writes.
    pub(super) fn make_room(&mut self) {
        if self.batch.len() >= BATCH_BYTES {
            self.wal.write(std::mem::take(&mut self.batch), || {});
        }
    }
}

impl Worker {
    pub(super) fn write(&mut self, id: PartitionId, write: Write) {
        let index = |index: Index| wal::Index(index.0);
        let journal = &mut self.journal;
        match write {
            // A state opens its replica's writes of this turn, so no step is split before it.
            Write::State(state) => {
                journal.make_room();
                journal.batch.set_state(group(id), &stored::encode_state(&state));
            }
            Write::Append(at, entry) => {
                journal.make_room();
                entry::encode(&entry, |parts| journal.batch.append(group(id), index(at), parts));
            }
            Write::Truncate(keep) => journal.batch.truncate(group(id), index(keep)),
            Write::Compact(through) => {
                journal.batch.compact(group(id), index(through));
                if let Some(hosted) = self.hosted.get_mut(&id) {
                    hosted.compactor.forget_through(through, &mut self.log_budget);
                }
            }
            Write::Install(meta) => {
                journal.batch.reset(group(id), index(meta.position.index));
                self.record_install(id, &meta);
            }
        }
    }
}
