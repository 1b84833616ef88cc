//! Turns a turn's records into batches for the log.

use consensus::host::Record;
use consensus::{Change, Index, PartitionId, Write, WriteId};
use crossbeam_channel::Sender;
use wal::{Batch, Wal};

use crate::format::{entry, group, state, stored};
use crate::node::input::Input;
use crate::snapshot::Content;

/// A batch this large is sent on its way at the next point where a crash may cut the records, which
/// keeps it within the limit.
const BATCH_BYTES: usize = 8 << 20;

pub(super) struct Journal {
    wal: Wal,
    worker: Sender<Input>,
    batch: Batch,
    /// The last of the host's batches that `batch` holds, and the last that it knows to be durable.
    included: Option<WriteId>,
    synced: WriteId,
}

impl Journal {
    pub(super) fn new(wal: Wal, worker: Sender<Input>) -> Self {
        Self { wal, worker, batch: Batch::default(), included: None, synced: WriteId(0) }
    }

    pub(super) fn write(&mut self, record: Record<Content>) {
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

    /// The batch now holds all of the host's records up to `id`.
    pub(super) fn include(&mut self, id: Option<WriteId>) {
        self.included = id.or(self.included);
    }

    /// The next of the host's batches to report, now that those up to `last` are durable.
    pub(super) fn next_synced(&mut self, last: WriteId) -> Option<WriteId> {
        (self.synced < last).then(|| {
            self.synced.0 += 1;
            self.synced
        })
    }

    /// Ends the batch. The worker is told when it is durable, if the host waits for it.
    pub(super) fn submit(&mut self) {
        let id = self.included.take();
        if id.is_some() || !self.batch.is_empty() {
            let worker = self.worker.clone();
            // The next batch will be much like this one, unless this one was for a large command.
            let next = self.batch.successor(BATCH_BYTES / 2);
            self.wal.write(std::mem::replace(&mut self.batch, next), move || {
                // A worker that has stopped acknowledges nothing.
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
