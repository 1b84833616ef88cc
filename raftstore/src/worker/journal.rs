//! Encodes the host's records into batches for the write-ahead log, usually one batch for each turn,
//! and tracks which of the host's writes are durable.

use consensus::host::Record;
use consensus::{Change, Index, PartitionId, Write, WriteId};
use crossbeam_channel::Sender;
use wal::{Batch, Wal};

use crate::format::{entry, group, state, stored};
use crate::node::input::Input;
use crate::snapshot::Content;

/// A batch that has reached this size is written early, which keeps it under [`Batch::MAX_BYTES`].
const BATCH_BYTES: usize = 8 << 20;

/// A worker's way to the write-ahead log, with the batch that it is filling.
pub(super) struct Journal {
    wal: Wal,
    worker: Sender<Input>,
    batch: Batch,
    /// The last of the host's writes that `batch` completes.
    included: Option<WriteId>,
    /// The last of the host's writes that has been reported to it as durable.
    synced: WriteId,
}

impl Journal {
    pub(super) fn new(wal: Wal, worker: Sender<Input>) -> Self {
        Self { wal, worker, batch: Batch::default(), included: None, synced: WriteId(0) }
    }

    /// Adds a record to the batch.
    pub(super) fn write(&mut self, record: Record<Content>) {
        // A crash may keep one batch and lose the next. So a batch may end only before a record that
        // begins a step, where the earlier records make sense by themselves.
        if record.begins_step() && self.batch.len() >= BATCH_BYTES {
            self.wal.write(std::mem::take(&mut self.batch), || {});
        }
        match record {
            Record::Log(Change::Group(id, write)) => self.write_to(id, write),
            Record::Log(Change::Block(block)) => {
                for run in block.runs() {
                    let prefix = entry::run_prefix(run, block.time());
                    self.batch.append_run(
                        group(run.group),
                        index(run.first),
                        &prefix,
                        block.data(),
                        block.bounds(run),
                    );
                }
            }
            Record::Snapshot(stored) => {
                let record = stored.content.record(&stored.meta, stored.is_transient);
                self.batch.set_snapshot(group(stored.partition), &record);
            }
            Record::Tombstone(id, replica) => {
                self.batch.remove(group(id), &stored::encode_tombstone(replica))
            }
        }
    }

    /// Notes that all of the host's records up to `id` have been added.
    pub(super) fn include(&mut self, id: Option<WriteId>) {
        self.included = id.or(self.included);
    }

    /// Returns the next write to report to the host, given that those up to `last` are durable.
    pub(super) fn next_synced(&mut self, last: WriteId) -> Option<WriteId> {
        (self.synced < last).then(|| {
            self.synced.0 += 1;
            self.synced
        })
    }

    /// Sends the batch to the log. If the host waits for it, the worker gets an [`Input::Synced`] once
    /// it is durable.
    pub(super) fn submit(&mut self) {
        let id = self.included.take();
        if id.is_some() || !self.batch.is_empty() {
            let worker = self.worker.clone();
            // Allocate the next batch at this one's size, since it will probably be similar. The cap is
            // for when this one held a large command.
            let next = self.batch.successor(BATCH_BYTES / 2);
            self.wal.write(std::mem::replace(&mut self.batch, next), move || {
                // The send fails only if the worker has stopped, and then nothing is left to
                // acknowledge.
                id.into_iter().for_each(|id| _ = worker.send(Input::Synced(id)));
            });
        }
    }

    fn write_to(&mut self, id: PartitionId, write: Write) {
        let (batch, id) = (&mut self.batch, group(id));
        match write {
            Write::State(state) => batch.set_state(id, &state::encode_state(&state)),
            Write::Append(at, entry) => {
                entry::encode(&entry, |parts| batch.append(id, index(at), parts))
            }
            Write::Truncate(keep) => batch.truncate(id, index(keep)),
            Write::Compact(through) => batch.compact(id, index(through)),
            Write::Install(meta) => batch.reset(id, index(meta.position.index)),
        }
    }
}

fn index(index: Index) -> wal::Index {
    wal::Index(index.0)
}
