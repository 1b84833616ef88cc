//! Making a state machine's state durable, and bringing it back from a snapshot.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use consensus::SnapshotMeta;
use tokio::sync::OwnedSemaphorePermit;

use super::Runner;
use super::ownership::owner_mark;
use super::runner::contain;
use crate::format::stored;
use crate::replica::Replica;
use crate::snapshot::{Content, Frozen, INLINE_BYTES, read_receipts};
use crate::worker::Ending;
use crate::{BoxError, Index, ReceiptChange};

/// What a worker asks for. It has one under way for a replica at most.
pub(crate) enum Save {
    /// A snapshot of the state as it is at this point in the queue.
    Snapshot(SnapshotMeta, Turn),
    /// On disk: just say how much is durable.
    Poll,
    /// On disk: make everything durable.
    Flush,
}

/// A snapshot's place among the few that a node writes at once. A frozen view holds memory, so one
/// that is likely to be large is not taken until it can be written.
pub(crate) enum Turn {
    /// It will probably be inline, and need none.
    Unlikely,
    Needed,
    Granted(OwnedSemaphorePermit),
}

/// What the worker is told.
pub(crate) enum Saved {
    Snapshot(SnapshotMeta, Content),
    Durable(Index),
    /// The snapshot could not be written. The replica is unharmed.
    Failed(io::Error),
}

impl Runner {
    pub(super) fn save(&mut self, replica: &Arc<Replica>, save: Save) -> Result<(), BoxError> {
        match save {
            Save::Snapshot(meta, Turn::Unlikely) => return self.snapshot(replica, meta, None),
            Save::Snapshot(meta, Turn::Granted(turn)) => {
                return self.snapshot(replica, meta, Some(turn));
            }
            // Waiting starts from here, so that a machine that is stuck is never given a turn.
            Save::Snapshot(_, Turn::Needed) => {
                let owner = Arc::clone(replica);
                replica.node.runtime.spawn(async move {
                    if let Some(turn) = owner.node.snapshots.turn().await {
                        owner.tell_worker(|worker, id| worker.on_turn(id, turn));
                    }
                });
                return Ok(());
            }
            Save::Poll => {}
            Save::Flush => self.flush(replica.applied.get())?,
        }
        let durable = self.machine.durable_index().unwrap_or_default().min(replica.applied.get());
        report(replica, Saved::Durable(durable));
        Ok(())
    }

    fn snapshot(
        &mut self,
        replica: &Arc<Replica>,
        meta: SnapshotMeta,
        turn: Option<OwnedSemaphorePermit>,
    ) -> Result<(), BoxError> {
        self.thaw();
        let snapshot = self.machine.snapshot()?;
        let receipts: Vec<_> =
            self.requests.iter().flat_map(|table| table.receipts().cloned()).collect();
        let is_tiny = receipts.is_empty()
            && snapshot.length.is_some_and(|length| length < INLINE_BYTES - size_of::<u32>());
        let frozen = Frozen::new(replica.id, meta.clone(), receipts, snapshot);
        let saved = |written: io::Result<Content>| {
            written.map_or_else(Saved::Failed, |content| Saved::Snapshot(meta, content))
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
            let write = move || match contain(|| Ok(frozen.write(&owner.node.snapshots))) {
                Ok(written) => report(&owner, saved(written)),
                Err(error) => {
                    owner.tell_worker(|worker, id| worker.close(id, Ending::Fail(error), None))
                }
            };
            // This fails only when the node is shutting down.
            let _ = tokio::task::spawn_blocking(write).await;
        });
        Ok(())
    }

    /// Returns once the state machine has no frozen view.
    pub(super) fn thaw(&mut self) {
        if let Some(frozen) = self.frozen.take() {
            frozen.cancel();
        }
    }

    pub(super) fn flush(&mut self, staged: Index) -> Result<(), BoxError> {
        self.thaw();
        self.machine.flush()?;
        match self.machine.durable_index().unwrap_or_default() {
            durable if durable == staged => Ok(()),
            durable => Err(format!(
                "after `flush` the durable index is {durable}, though {staged} was staged"
            )
            .into()),
        }
    }

    /// The log's record names the snapshot before this starts, so a crash makes it start again.
    pub(super) fn restore(
        &mut self,
        replica: &Arc<Replica>,
        meta: &SnapshotMeta,
        content: &Content,
    ) -> Result<(), BoxError> {
        let index = meta.position.index;
        replica.restoring.store(true, Relaxed);
        // The snapshot swallows any entries that callers still wait for, and their replies with it.
        replica.progress(index, &mut Vec::new());
        self.thaw();
        let mut reader = Watched { reader: content.reader(meta)?, replica, unreported: 0 };
        let receipts = read_receipts(&mut reader)?;
        self.machine.restore(&mut reader)?;
        if self.on_disk {
            let put = |receipt: &consensus::Receipt| {
                ReceiptChange::Put(receipt.id, stored::encode_receipt(receipt).into())
            };
            let changes: Vec<_> = receipts.iter().map(put).chain([owner_mark(replica)]).collect();
            self.machine.stage(index, &changes)?;
            self.is_marked = true;
            self.flush(index)?;
            content.clone().discard();
        }
        self.requests = (!receipts.is_empty()).then(|| Box::new(receipts.into_iter().collect()));
        replica.applied.set(index);
        replica.restoring.store(false, Relaxed);
        self.announce_members(replica, &meta.membership);
        Ok(())
    }
}

fn report(replica: &Arc<Replica>, saved: Saved) {
    replica.tell_worker(|worker, id| worker.on_saved(id, saved));
}

/// Counts reading as progress, so that a long restore is not taken for a stuck one.
struct Watched<'a> {
    reader: Box<dyn Read>,
    replica: &'a Arc<Replica>,
    unreported: usize,
}

impl Read for Watched<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.unreported += count;
        if self.unreported >= 4096 {
            self.unreported = 0;
            self.replica.progress(Index(0), &mut Vec::new());
        }
        Ok(count)
    }
}
