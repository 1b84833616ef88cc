//! Reads a partition out as it stood at one instant, a chunk at a time, while writes go on.
//!
//! An export is a frozen [`View`] of the storage. Every replica begins one when it commits the
//! [transaction](super::transaction) of a backup, so the export outlives a change of leader. It is not
//! replicated state: a replica that restarts or is replaced has none, and each can be read only once.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::region::Scope;
use super::storage::{Storage, View};
use super::{BackupChunk, ChunkNumber, Record, Region, Scheme, TransactionId, Version};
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
    /// The names that the backup takes from this partition.
    scheme: Scheme,
    region: Region,
    next: ChunkNumber,
    /// The partition's last version at the export's instant.
    last_version: Version,
    /// The lease clock at the export's instant, from which each lease's remaining time is counted.
    lease_time: Timestamp,
}

impl Export {
    pub(super) fn begin(
        storage: &dyn Storage,
        Scope { scheme, region }: Scope,
        last_version: Version,
        now: Timestamp,
    ) -> Self {
        let view = Some(storage.view(&Table::Keys.key(&[]), Table::Expiries));
        Self {
            view,
            scheme,
            region: region.clone(),
            next: ChunkNumber::FIRST,
            last_version,
            lease_time: now,
        }
    }

    /// Returns the chunk of this number, if that is the next.
    pub(super) fn read(&mut self, number: ChunkNumber) -> io::Result<Option<BackupChunk>> {
        let Some(mut view) = self.view.take_if(|_| number == self.next) else { return Ok(None) };
        let (mut records, mut weight) = (Vec::new(), 0);
        while weight < CHUNK_BYTES
            && let Some((key, value)) = view.next().transpose()?
        {
            let is_wanted = Scope { scheme: self.scheme, region: &self.region }.has(&key[1..]);
            let record = if is_wanted { Record::of(&key, &value, self.lease_time)? } else { None };
            // A skipped record counts too, or one call could take an unbounded time.
            weight += record.as_ref().map_or(key.len() + value.len(), Record::weight);
            records.extend(record);
        }
        let is_last = weight < CHUNK_BYTES;
        (self.view, self.next) = ((!is_last).then_some(view), number.next());
        Ok(Some(BackupChunk { number, is_last, last_version: self.last_version, records }))
    }
}
