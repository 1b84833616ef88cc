//! What a snapshot holds: the library's records, and then the state machine's own bytes.
//!
//! There is a *receipt* for each command with a request id that the partition remembers, and a record
//! for each session, so that a retry is not applied twice. They are stored as a count, and then each
//! after its length (both `u32`, little-endian).

use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use consensus::{PartitionId, SnapshotMeta};

use super::file::SnapshotReader;
use super::store::{FOLDER_NAME, file_name};
use super::{SnapshotFile, Store};
use crate::api::BoxError;
use crate::format::archive::{self, FormatError};
use crate::format::state::{self, StoredContent};
use crate::format::stored::{Records, StoredMeta};

/// A snapshot of up to this size lives in the log's record, and costs no file, sync or stream of its
/// own.
pub(crate) const INLINE_BYTES: usize = 16 << 10;

/// A finished snapshot: its bytes if it is small, and otherwise its file.
#[derive(Clone, Debug)]
pub(crate) enum Content {
    Inline(Bytes),
    File(Arc<SnapshotFile>),
}

impl Content {
    /// Decodes the log's snapshot record into the snapshot's metadata and content. This opens no file.
    pub(crate) fn recorded(
        store: &Arc<Store>,
        partition: PartitionId,
        record: &[u8],
    ) -> Result<(SnapshotMeta, Self), FormatError> {
        let (meta, content) = state::decode_snapshot(record)?;
        let content = match content {
            StoredContent::Inline(bytes) => Self::Inline(bytes),
            StoredContent::File { serial, bytes } | StoredContent::Transient { serial, bytes } => {
                Self::File(Arc::new(store.recorded_file(partition, serial, bytes)))
            }
        };
        Ok((meta, content))
    }

    /// Encodes the snapshot record for the log. From this call on, the file is kept until it is
    /// [discarded](Self::discard). `on_disk` records that the file is needed only until an on-disk
    /// state machine has restored it.
    pub(crate) fn record(&self, meta: &SnapshotMeta, on_disk: bool) -> Vec<u8> {
        let content = match self {
            Self::Inline(bytes) => StoredContent::Inline(bytes.clone()),
            Self::File(file) => {
                file.set_recorded(true);
                let (serial, bytes) = (file.serial, file.bytes);
                if on_disk {
                    StoredContent::Transient { serial, bytes }
                } else {
                    StoredContent::File { serial, bytes }
                }
            }
        };
        state::encode_snapshot(meta, content)
    }

    /// Lets the file be deleted once its last user drops it. Call this only when no restart can need
    /// the snapshot any more.
    pub(crate) fn discard(self) {
        if let Self::File(file) = self {
            file.set_recorded(false);
        }
    }

    /// Opens the snapshot at its records. The reader fails rather than return a damaged byte.
    pub(crate) fn reader(&self, meta: &SnapshotMeta) -> Result<Box<dyn Read>, BoxError> {
        match self {
            Self::Inline(bytes) => Ok(Box::new(bytes.clone().reader())),
            Self::File(file) => file_reader(&file.path(), meta),
        }
    }
}

impl consensus::host::Snapshot for Content {
    fn bytes(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::File(file) => file.bytes,
        }
    }

    fn is_inline(&self) -> bool {
        matches!(self, Self::Inline(_))
    }
}

/// Opens a snapshot file, and checks that its position and membership are those in `meta`.
fn file_reader(path: &Path, meta: &SnapshotMeta) -> Result<Box<dyn Read>, BoxError> {
    let reader = SnapshotReader::open(path)?;
    if archive::decode::<StoredMeta>(reader.meta())?.with(meta.into())? != *meta {
        return Err(format!("{} is not the snapshot that the log names", path.display()).into());
    }
    Ok(Box::new(BufReader::new(reader)))
}

/// Checks the snapshot that `record` names by reading all of it, in the data folder of a stopped node.
/// A transient file may be missing, because it is deleted once it has been restored.
pub(crate) fn verify(folder: &Path, partition: PartitionId, record: &[u8]) -> Result<(), BoxError> {
    let (meta, content) = state::decode_snapshot(record)?;
    let path = |serial| folder.join(FOLDER_NAME).join(file_name(partition, serial));
    let mut reader = match content {
        StoredContent::Inline(bytes) => Box::new(bytes.reader()),
        StoredContent::Transient { serial, .. } if !path(serial).try_exists()? => return Ok(()),
        StoredContent::File { serial, .. } | StoredContent::Transient { serial, .. } => {
            file_reader(&path(serial), &meta)?
        }
    };
    read_records(&mut reader)?;
    io::copy(&mut reader, &mut io::sink())?;
    Ok(())
}

/// Reads the library's records, and leaves `reader` at the state machine's bytes.
pub(crate) fn read_records(reader: &mut dyn Read) -> Result<Records, BoxError> {
    fn number(reader: &mut dyn Read) -> io::Result<u32> {
        let mut bytes = [0; 4];
        reader.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes))
    }
    let (mut records, mut bytes) = (Records::default(), Vec::new());
    for _ in 0..number(reader)? {
        bytes.clear();
        let length = number(reader)?;
        reader.take(length.into()).read_to_end(&mut bytes)?;
        if records.add(&bytes)?.is_some() {
            return Err("a snapshot holds the mark of a store's owner".into());
        }
    }
    Ok(records)
}
