//! A partition's contents as a backup holds them, apart from how either engine stores them.

use std::io;
use std::time::Duration;

use raftstore_api::limits::{MAX_KEY_BYTES, MAX_OWNER_BYTES, MAX_VALUE_BYTES};
use serde::{Deserialize, Serialize};

use super::lease_clock::Moment;
use super::records::{self, Lease, Ledger};
use super::storage::Storage;
use super::version::Counter;
use super::{Reply, Version, Watermark, locks};
use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;
use crate::store::Table;

/// About the memory that a record takes beyond its name and its value.
pub(super) const RECORD_OVERHEAD_BYTES: usize = 64;
/// Where the ledger's table has the number of the parcel that is to be loaded next.
const NEXT_CHUNK: &str = "next parcel";

/// Counts a partition's parcels from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(crate) struct ChunkNumber(pub(crate) u64);

versioned!(ChunkNumber, "number of a parcel", 1);

impl ChunkNumber {
    pub(crate) const FIRST: Self = Self(0);

    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// Some of a partition's records, in no order. Its parcels together hold each record once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BackupChunk {
    pub(crate) number: ChunkNumber,
    pub(crate) is_last: bool,
    /// No version or token that the partition had given out is above this, nor one that was deleted.
    pub(crate) last_version: Version,
    pub(crate) records: Vec<Record>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: String,
    pub(crate) content: Content,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Content {
    Key(Version, #[serde(with = "serde_bytes")] Vec<u8>),
    /// A lock in a backup of format version 1, whose lease ends at a wall-clock time.
    DatedLock {
        owner: String,
        token: Version,
        end: Timestamp,
    },
    Sequence {
        last: u64,
    },
    Lock {
        owner: String,
        token: Version,
        left: Duration,
    },
}

impl Record {
    pub(super) fn weight(&self) -> usize {
        let content = match &self.content {
            Content::Key(_, value) => value.len(),
            Content::Lock { owner, .. } | Content::DatedLock { owner, .. } => owner.len(),
            Content::Sequence { .. } => 0,
        };
        RECORD_OVERHEAD_BYTES + self.name.len() + content
    }

    /// Whether the data routes could have stored it.
    pub(crate) fn is_within_limits(&self) -> bool {
        (1..=MAX_KEY_BYTES).contains(&self.name.len())
            && match &self.content {
                Content::Key(_, value) => value.len() <= MAX_VALUE_BYTES,
                Content::Lock { owner, .. } | Content::DatedLock { owner, .. } => {
                    (1..=MAX_OWNER_BYTES).contains(&owner.len())
                }
                Content::Sequence { .. } => true,
            }
    }

    fn number(&self) -> u64 {
        match self.content {
            Content::Key(version, _)
            | Content::Lock { token: version, .. }
            | Content::DatedLock { token: version, .. } => version.0,
            Content::Sequence { last } => last,
        }
    }
}

impl BackupChunk {
    pub(crate) fn weight(&self) -> usize {
        RECORD_OVERHEAD_BYTES + self.records.iter().map(Record::weight).sum::<usize>()
    }

    pub(crate) fn highest_number(&self) -> Watermark {
        Watermark(self.records.iter().map(Record::number).fold(self.last_version.0, u64::max))
    }

    /// Stores the records, if it is this parcel's turn. A repeat changes nothing, however late it
    /// comes: by then the volume may be serving.
    pub(super) fn load(
        self,
        storage: &mut dyn Storage,
        ledger: &mut Ledger,
        now: Moment,
        wall_clock: Timestamp,
    ) -> io::Result<Reply> {
        let turn: ChunkNumber =
            records::load(storage, Table::Ledger, NEXT_CHUNK)?.unwrap_or_default();
        if self.number != turn {
            return Ok(if self.number < turn { Reply::Done } else { Reply::OutOfTurn });
        }
        records::save(storage, Table::Ledger, NEXT_CHUNK, &turn.next());
        for Record { name, content } in self.records {
            match content {
                Content::Key(version, value) => {
                    // An export counts on no key being above the ledger.
                    ledger.versions.0 = ledger.versions.0.max(version.0);
                    let record = records::record(version, &value);
                    storage.set(Table::Keys, name.as_bytes(), Some(record));
                }
                Content::Lock { owner, token, left } => {
                    locks::store(storage, &name, &Lease { owner, token, end: now.at.after(left) });
                }
                Content::DatedLock { owner, token, end } => {
                    let end = if now.is_timed { now.at.after(end.since(wall_clock)) } else { end };
                    locks::store(storage, &name, &Lease { owner, token, end });
                }
                Content::Sequence { last } => {
                    records::save(storage, Table::Sequences, &name, &Counter(last));
                }
            }
        }
        Ok(Reply::Done)
    }
}
