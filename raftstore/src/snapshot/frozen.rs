//! Writes a replica's captured state out as a snapshot, while the replica goes on applying commands.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use consensus::{PartitionId, SnapshotMeta};
use parking_lot::Mutex;

use super::file::SnapshotWriter;
use super::{Content, INLINE_BYTES, SnapshotFile, Store};
use crate::api::Snapshot;
use crate::format::archive;
use crate::format::stored::{Records, StoredMeta};

/// A replica's state, frozen and waiting to be written.
pub(crate) struct Frozen {
    partition: PartitionId,
    meta: SnapshotMeta,
    /// The library's records and the state machine's view. The lock is held while they are written, so that
    /// `cancel` can wait for the write to let go of them.
    state: Mutex<Option<(Records, Snapshot)>>,
    cancelled: AtomicBool,
}

impl Frozen {
    pub(crate) fn new(
        partition: PartitionId,
        meta: SnapshotMeta,
        records: Records,
        snapshot: Snapshot,
    ) -> Self {
        Self {
            partition,
            meta,
            state: Mutex::new(Some((records, snapshot))),
            cancelled: AtomicBool::new(false),
        }
    }

    /// Abandons the snapshot, and makes a write in progress fail. This blocks until the state machine's
    /// view has been dropped, written or not.
    pub(crate) fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
        self.state.lock().take();
    }

    /// Writes the snapshot, and syncs it if it needs a file. It blocks.
    pub(crate) fn write(&self, store: &Arc<Store>) -> io::Result<Content> {
        let mut state = self.state.lock();
        let (records, snapshot) = state.take().ok_or_else(cancelled)?;
        let mut sink = Sink { frozen: self, store, start: Vec::new(), file: None };
        sink.write_all(&(records.count() as u32).to_le_bytes())?;
        for (_, bytes) in records.encode() {
            sink.write_all(&(bytes.len() as u32).to_le_bytes())?;
            sink.write_all(&bytes)?;
        }
        snapshot.write_to(&mut sink)?;
        drop(state);
        let Some((mut file, writer)) = sink.file else {
            return Ok(Content::Inline(sink.start.into()));
        };
        writer.finish()?;
        file.measure()?;
        Ok(Content::File(Arc::new(file)))
    }
}

fn cancelled() -> io::Error {
    io::Error::other("the snapshot is no longer wanted")
}

/// Gathers bytes in memory, and moves to a file when they are too many to be inline.
struct Sink<'a> {
    frozen: &'a Frozen,
    store: &'a Arc<Store>,
    /// The bytes that were written while there was no file.
    start: Vec<u8>,
    file: Option<(SnapshotFile, SnapshotWriter)>,
}

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.frozen.cancelled.load(Relaxed) {
            return Err(cancelled());
        }
        if self.file.is_none() && self.start.len() + bytes.len() > INLINE_BYTES {
            let file = self.store.new_file(self.frozen.partition);
            let mut writer = SnapshotWriter::create(
                file.path(),
                &archive::encode(&StoredMeta::from(&self.frozen.meta)),
            )?;
            writer.write_all(&self.start)?;
            self.file = Some((file, writer));
        }
        match &mut self.file {
            Some((_, writer)) => writer.write(bytes),
            None => self.start.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
