//! Reads a partition out as it stood at one instant, a chunk at a time, while writes go on.
//!
//! An export is a frozen [`View`] of the storage. Every replica begins one when it commits the
//! [transaction](super::transaction) of a backup, so the export outlives a change of leader. It is not
//! replicated state: a replica that restarts or is replaced has none, and each can be read only once.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::records::{self, Lease, Summary};
use super::storage::{Storage, View};
use super::version::Counter;
use super::{BackupChunk, ChunkNumber, Content, Record, TransactionId, Version};
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::store::Table;

/// An export that is not renewed for this long has lost its reader, and is dropped.
pub(crate) const EXPORT_TIME: Duration = Duration::from_secs(300);
/// A chunk ends with the record that takes it to this weight.
const CHUNK_BYTES: usize = 1 << 20;

/// Names an export and its next chunk.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Bookmark {
    pub(crate) export: TransactionId,
    pub(crate) chunk: ChunkNumber,
}

/// The progress of one export.
pub(crate) struct Export {
    /// The records that have yet to be read, or `None` once the export has ended or failed.
    view: Option<View>,
    next: ChunkNumber,
    /// The partition's last version at the export's instant.
    last_version: Version,
    /// The lease clock at the export's instant, from which each lease's remaining time is counted.
    lease_time: Timestamp,
}

impl Export {
    pub(super) fn begin(storage: &dyn Storage, last_version: Version, now: Timestamp) -> Self {
        let view = Some(storage.view(Table::Keys..=Table::Sequences));
        Self { view, next: ChunkNumber::FIRST, last_version, lease_time: now }
    }

    /// Returns the chunk of this number, if that is the next.
    pub(super) fn read(&mut self, number: ChunkNumber) -> io::Result<Option<BackupChunk>> {
        let Some(mut view) = self.view.take_if(|_| number == self.next) else { return Ok(None) };
        let (mut records, mut weight) = (Vec::new(), 0);
        while weight < CHUNK_BYTES
            && let Some((key, value)) = view.next().transpose()?
        {
            let record = self.convert(&key, &value)?;
            // A skipped record counts too, or one call could take an unbounded time.
            weight += record.as_ref().map_or(key.len(), Record::weight);
            records.extend(record);
        }
        let is_last = weight < CHUNK_BYTES;
        (self.view, self.next) = ((!is_last).then_some(view), number.next());
        Ok(Some(BackupChunk { number, is_last, last_version: self.last_version, records }))
    }

    /// Converts a stored record for the backup, unless it can be worked out from the others.
    fn convert(&self, key: &[u8], value: &[u8]) -> io::Result<Option<Record>> {
        const KEYS: u8 = Table::Keys as u8;
        const LOCKS: u8 = Table::Locks as u8;
        const SEQUENCES: u8 = Table::Sequences as u8;
        let content = match key[0] {
            KEYS => {
                let found = Summary::of(value)?;
                Content::Key(found.version, found.start.to_vec())
            }
            LOCKS => {
                let Lease { owner, token, end } = format::decode(value)?;
                Content::Lock { owner, token, left: end.since(self.lease_time) }
            }
            SEQUENCES => Content::Sequence { last: format::decode::<Counter>(value)?.0 },
            _ => return Ok(None),
        };
        Ok(Some(Record { name: records::text(&key[1..])?, content }))
    }
}
