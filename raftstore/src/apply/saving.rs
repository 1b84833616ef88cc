//! Makes a state machine's state durable, by a snapshot or a flush, and restores it from a snapshot.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use consensus::host::{Save, Saved, Update};
use consensus::{Index, SnapshotMeta};
use tokio::sync::OwnedSemaphorePermit;

use super::Runner;
use super::ownership::owner_mark;
use super::pool::PoolThread;
use super::runner::catch_failure;
use crate::api::{BoxError, ReceiptChange};
use crate::format::stored::Records;
use crate::node::input::Report;
use crate::node::replica::Replica;
use crate::node::series::SNAPSHOT_FAILURES;
use crate::snapshot::{Content, Frozen, INLINE_BYTES, read_records};

impl Runner {
    /// Carries out a save that the host has asked for. The result goes to the worker as a report.
    ///
    /// A node writes only a few snapshots at once, and `turn` is the permit to write one. A frozen view
    /// holds memory, so a snapshot that is likely to be large is not taken without a permit. Instead
    /// the permit is awaited in the background and sent to the worker, which then asks for the save
    /// again.
    pub(super) fn save(
        &mut self,
        replica: &Arc<Replica>,
        save: Save,
        turn: Option<OwnedSemaphorePermit>,
    ) -> Result<(), BoxError> {
        match save {
            // The wait starts here and not on the worker, so that a stuck machine never gets a permit.
            Save::Snapshot { is_large: true, .. } if turn.is_none() => {
                let owner = Arc::clone(replica);
                replica.node.runtime.spawn(async move {
                    if let Some(turn) = owner.node.snapshots.turn().await {
                        owner.report(Report::Turn(turn));
                    }
                });
                return Ok(());
            }
            Save::Snapshot { meta, .. } => return self.snapshot(replica, meta, turn),
            Save::Poll => {}
            Save::Flush => self.flush(replica.applied.get())?,
        }
        let durable = self.machine.durable_index().unwrap_or_default().min(replica.applied.get());
        report(replica, Saved::Durable(durable));
        Ok(())
    }

    /// Takes a snapshot, with the library's records. One that is known to fit inline is written at
    /// once. Any other is written on a blocking thread, once it has a permit.
    fn snapshot(
        &mut self,
        replica: &Arc<Replica>,
        meta: SnapshotMeta,
        turn: Option<OwnedSemaphorePermit>,
    ) -> Result<(), BoxError> {
        self.cancel_snapshot();
        let snapshot = self.machine.snapshot()?;
        let records = self.extras.as_ref().map(|extras| extras.records()).unwrap_or_default();
        let is_tiny = snapshot.length.is_some_and(|length| fits_inline(&records, length));
        let frozen = Frozen::new(replica.id, meta.clone(), records, snapshot);
        let partition = replica.id;
        let saved = move |written: io::Result<Content>| match written {
            Ok(content) => Saved::Snapshot(meta, content),
            Err(error) => {
                metrics::counter!(SNAPSHOT_FAILURES).increment(1);
                tracing::warn!(%partition, "cannot write a snapshot, so the log is kept: {error}");
                Saved::Failed(error.to_string())
            }
        };
        if is_tiny {
            report(replica, saved(frozen.write(&replica.node.snapshots)));
            return Ok(());
        }
        let (frozen, owner) =
            (Arc::clone(self.frozen.insert(Arc::new(frozen))), Arc::clone(replica));
        replica.node.runtime.spawn(async move {
            let turn = if turn.is_some() { turn } else { owner.node.snapshots.turn().await };
            let Some(_turn) = turn else {
                return;
            };
            let write = move || match catch_failure(|| Ok(frozen.write(&owner.node.snapshots))) {
                Ok(written) => report(&owner, saved(written)),
                Err(error) => owner.report(Report::Failed(error)),
            };
            // This fails only when the node is shutting down.
            let _ = tokio::task::spawn_blocking(write).await;
        });
        Ok(())
    }

    /// Cancels the last snapshot if it is still being written, and returns once its frozen view has
    /// been dropped.
    pub(super) fn cancel_snapshot(&mut self) {
        if let Some(frozen) = self.frozen.take() {
            frozen.cancel();
        }
    }

    /// Cancels the snapshot and the digests, because the state that they show is about to be dropped.
    pub(super) fn cancel_views(&mut self, replica: &Replica) {
        self.cancel_snapshot();
        replica.node.digests.cancel(replica.id);
    }

    /// Replaces the library's part of the replicated state.
    pub(super) fn load_records(&mut self, records: Records) {
        if self.extras.is_some() || records.count() > 0 {
            self.extras().load(records);
        }
    }

    /// Flushes an on-disk machine, and checks that its durable index has reached `staged`.
    pub(super) fn flush(&mut self, staged: Index) -> Result<(), BoxError> {
        self.cancel_snapshot();
        self.machine.flush()?;
        match self.machine.durable_index().unwrap_or_default() {
            durable if durable == staged => Ok(()),
            durable => Err(format!(
                "after `flush` the durable index is {durable}, though {staged} was staged"
            )
            .into()),
        }
    }

    /// Replaces the machine's state and the library's records with a snapshot's. This need not be atomic:
    /// the log has recorded the snapshot before it starts, so after a crash the next open restores
    /// again.
    pub(super) fn restore(
        &mut self,
        replica: &Arc<Replica>,
        thread: PoolThread<'_>,
        meta: &SnapshotMeta,
        content: &Content,
    ) -> Result<(), BoxError> {
        let index = meta.position.index;
        replica.restoring.store(true, Relaxed);

        self.cancel_views(replica);
        let mut reader = ProgressReader { reader: content.reader(meta)?, thread, unreported: 0 };
        let records = read_records(&mut reader)?;
        self.machine.restore(&mut reader)?;
        if self.on_disk {
            let puts = records.encode().map(|(id, bytes)| ReceiptChange::Put(id, bytes.into()));
            let changes: Vec<_> = puts.chain([owner_mark(replica)]).collect();
            self.machine.stage(index, &changes)?;
            self.is_marked = true;
            self.flush(index)?;
            content.clone().discard();
        }
        self.load_records(records);
        replica.applied.set(index);
        replica.restoring.store(false, Relaxed);
        self.announce_members(replica, &meta.membership);
        self.extras.iter_mut().for_each(|extras| extras.waiters.release(index, &*self.machine));
        Ok(())
    }
}

/// Whether these records and `length` bytes of a machine's state make an inline snapshot.
fn fits_inline(records: &Records, length: usize) -> bool {
    // The estimate comes first, so that no large reply is encoded only to be measured.
    let replies = records.sessions.iter().flat_map(|session| &session.replies);
    let least =
        length + replies.map(|reply| reply.len() + 1).sum::<usize>() + records.sessions.len();
    let field = size_of::<u32>();
    let encoded = || records.encode().map(|(_, bytes)| field + bytes.len()).sum::<usize>();
    records.receipts.is_empty() && least < INLINE_BYTES && field + encoded() + length < INLINE_BYTES
}

fn report(replica: &Arc<Replica>, saved: Saved<Content>) {
    replica.report(Report::Update(Update::Saved(saved)));
}

/// A reader that reports to the pool as it is read, so that a long restore is not taken for a stuck
/// one.
struct ProgressReader<'a> {
    reader: Box<dyn Read>,
    thread: PoolThread<'a>,
    unreported: usize,
}

impl Read for ProgressReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.unreported += count;
        if self.unreported >= 4096 {
            self.unreported = 0;
            self.thread.progress(Index(0), &mut Vec::new());
        }
        Ok(count)
    }
}
