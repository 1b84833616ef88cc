//! What a snapshot holds: the request table, and then the state machine's own bytes.
//!
//! The table is a count, and each receipt after its length (both `u32`, little-endian). A snapshot
//! of up to 1 KiB lives in the log's record and costs no file, no sync and no stream of its own.

use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Buf, Bytes};
use consensus::{Receipt, SnapshotMeta};
use parking_lot::Mutex;

use super::file::{SnapshotReader, SnapshotWriter};
use super::store::{FOLDER_NAME, file_name};
use super::{SnapshotFile, Store};
use crate::archive::{self, FormatError};
use crate::format::stored::{self, SnapshotRecord, StoredContent, StoredMeta};
use crate::{BoxError, PartitionId, Snapshot};

pub(crate) const INLINE_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) enum Content {
    Inline(Bytes),
    File(Arc<SnapshotFile>),
}

impl Content {
    /// The snapshot that a record in the log names.
    pub(crate) fn recorded(
        store: &Arc<Store>,
        partition: PartitionId,
        record: &[u8],
    ) -> Result<(SnapshotMeta, Self), FormatError> {
        let SnapshotRecord { meta, content } = archive::decode(record)?;
        let content = match content {
            StoredContent::Inline(bytes) => Self::Inline(bytes),
            StoredContent::File { serial, bytes } => {
                Self::File(Arc::new(store.recorded_file(partition, serial, bytes)))
            }
        };
        Ok((meta.try_into()?, content))
    }

    /// The record for the log. From now on the file is kept until it is [discarded](Self::discard).
    pub(crate) fn record(&self, meta: &SnapshotMeta) -> Vec<u8> {
        let content = match self {
            Self::Inline(bytes) => StoredContent::Inline(bytes.clone()),
            Self::File(file) => {
                file.set_recorded(true);
                StoredContent::File { serial: file.serial, bytes: file.bytes }
            }
        };
        archive::encode(&SnapshotRecord { meta: meta.into(), content })
    }

    /// No restart can need this snapshot any more.
    pub(crate) fn discard(self) {
        if let Self::File(file) = self {
            file.set_recorded(false);
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::File(file) => file.bytes,
        }
    }

    /// Opens the snapshot at its request table. No damaged byte is read from it.
    pub(crate) fn reader(&self, meta: &SnapshotMeta) -> Result<Box<dyn Read>, BoxError> {
        match self {
            Self::Inline(bytes) => Ok(Box::new(bytes.clone().reader())),
            Self::File(file) => file_reader(&file.path(), meta),
        }
    }
}

fn file_reader(path: &Path, meta: &SnapshotMeta) -> Result<Box<dyn Read>, BoxError> {
    let reader = SnapshotReader::open(path)?;
    if SnapshotMeta::try_from(archive::decode::<StoredMeta>(reader.meta())?)? != *meta {
        return Err(format!("{} is not the snapshot that the log names", path.display()).into());
    }
    Ok(Box::new(BufReader::new(reader)))
}

/// Reads all of the snapshot that `record` names, in the data folder of a stopped node.
pub(crate) fn verify(folder: &Path, partition: PartitionId, record: &[u8]) -> Result<(), BoxError> {
    let SnapshotRecord { meta, content } = archive::decode(record)?;
    let mut reader = match content {
        StoredContent::Inline(bytes) => Box::new(bytes.reader()),
        StoredContent::File { serial, .. } => file_reader(
            &folder.join(FOLDER_NAME).join(file_name(partition, serial)),
            &meta.try_into()?,
        )?,
    };
    read_receipts(&mut reader)?;
    io::copy(&mut reader, &mut io::sink())?;
    Ok(())
}

/// Reads the request table, and leaves `reader` at the state machine's bytes.
pub(crate) fn read_receipts(reader: &mut dyn Read) -> Result<Vec<Receipt>, BoxError> {
    fn number(reader: &mut dyn Read) -> io::Result<u32> {
        let mut bytes = [0; 4];
        reader.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes))
    }
    let (mut receipts, mut bytes) = (Vec::new(), Vec::new());
    for _ in 0..number(reader)? {
        bytes.clear();
        let length = number(reader)?;
        reader.take(length.into()).read_to_end(&mut bytes)?;
        receipts.push(stored::decode_receipt(&bytes)?);
    }
    Ok(receipts)
}

/// A replica's state, frozen and waiting to be written.
pub(crate) struct Frozen {
    partition: PartitionId,
    meta: SnapshotMeta,
    /// Locked for as long as it is being written.
    state: Mutex<Option<(Vec<Receipt>, Snapshot)>>,
    cancelled: AtomicBool,
}

impl Frozen {
    pub(crate) fn new(
        partition: PartitionId,
        meta: SnapshotMeta,
        receipts: Vec<Receipt>,
        snapshot: Snapshot,
    ) -> Self {
        Self {
            partition,
            meta,
            state: Mutex::new(Some((receipts, snapshot))),
            cancelled: AtomicBool::new(false),
        }
    }

    /// Returns once the state machine's view has been dropped, written or not.
    pub(crate) fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
        self.state.lock().take();
    }

    /// Writes the snapshot, and syncs it if it needs a file. It blocks.
    pub(crate) fn write(&self, store: &Arc<Store>) -> io::Result<Content> {
        let mut state = self.state.lock();
        let (receipts, snapshot) = state.take().ok_or_else(cancelled)?;
        let mut sink = Sink { frozen: self, store, start: Vec::new(), file: None };
        sink.write_all(&(receipts.len() as u32).to_le_bytes())?;
        for receipt in receipts {
            let bytes = stored::encode_receipt(&receipt);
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
