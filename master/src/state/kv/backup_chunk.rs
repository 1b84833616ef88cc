//! A partition's contents in the form that a backup holds, which is independent of the engines, and the
//! loading of them in a restore.

use std::io;
use std::time::Duration;

use raftstore_api::limits::{MAX_KEY_BYTES, MAX_OWNER_BYTES, MAX_VALUE_BYTES};
use serde::{Deserialize, Serialize};

use super::lease_clock::Moment;
use super::records::{self, Lease, Ledger, Summary};
use super::storage::Storage;
use super::timers::Timers;
use super::version::Counter;
use super::{NumberBound, Reply, Version, expiries};
use crate::base::format::{self, versioned};
use crate::base::timestamp::Timestamp;
use crate::store::Table;

/// About the memory that a record takes beyond its name and its value.
const RECORD_OVERHEAD_BYTES: usize = 64;
/// The key, in the ledger's table, of the number of the chunk to load next. The text is stored, so it
/// must not change.
const NEXT_CHUNK: &str = "next parcel";

/// A chunk's position among those of its partition, counted from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(crate) struct ChunkNumber(pub(crate) u64);

versioned!(ChunkNumber, "number of a backup chunk", 1);

impl ChunkNumber {
    pub(crate) const FIRST: Self = Self(0);

    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// Some of a partition's records, in no order. The partition's chunks together hold each record once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BackupChunk {
    pub(crate) number: ChunkNumber,
    pub(crate) is_last: bool,
    /// The highest version or token that the partition had given out, even if it has since been
    /// deleted.
    pub(crate) last_version: Version,
    pub(crate) records: Vec<Record>,
}

/// One key, expiry, lock or sequence in a backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: String,
    pub(crate) content: Content,
}

/// The kind of a [`Record`], and its data.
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
    /// A lock whose lease had this much time left when the backup was taken.
    Lock {
        owner: String,
        token: Version,
        left: Duration,
    },
    /// The key of this name, which is in this chunk or an earlier one, had this much time left.
    Expiry {
        left: Duration,
    },
}

impl Record {
    /// Converts a stored record, whose key starts with its table's number, unless it can be worked out from
    /// the others. Remaining times are counted from `lease_time`.
    pub(super) fn of(key: &[u8], value: &[u8], lease_time: Timestamp) -> io::Result<Option<Self>> {
        const KEYS: u8 = Table::Keys as u8;
        const LOCKS: u8 = Table::Locks as u8;
        const SEQUENCES: u8 = Table::Sequences as u8;
        const EXPIRIES: u8 = Table::Expiries as u8;
        let content = match key[0] {
            KEYS => {
                let found = Summary::of(value)?;
                Content::Key(found.version, found.start.to_vec())
            }
            LOCKS => {
                let Lease { owner, token, end } = format::decode(value)?;
                Content::Lock { owner, token, left: end.since(lease_time) }
            }
            SEQUENCES => Content::Sequence { last: format::decode::<Counter>(value)?.0 },
            EXPIRIES => Content::Expiry { left: expiries::decode(value)?.since(lease_time) },
            _ => return Ok(None),
        };
        Ok(Some(Self { name: records::text(&key[1..])?, content }))
    }

    /// Stores the record, in place of any of its kind and name.
    pub(super) fn store(
        self,
        (storage, timers): (&mut dyn Storage, &mut Timers),
        now: Moment,
        wall_clock: Timestamp,
    ) -> io::Result<()> {
        let Self { name, content } = self;
        let lease = match content {
            Content::Key(version, value) => {
                storage.set(Table::Keys, name.as_bytes(), Some(records::record(version, &value)));
                return Ok(());
            }
            Content::Sequence { last } => {
                records::save(storage, Table::Sequences, &name, &Counter(last));
                return Ok(());
            }
            Content::Expiry { left } => {
                return timers.expiries.set(storage, &name, Some(now.at.after(left)));
            }
            Content::Lock { owner, token, left } => Lease { owner, token, end: now.at.after(left) },
            Content::DatedLock { owner, token, end } => {
                let end = if now.is_timed { now.at.after(end.since(wall_clock)) } else { end };
                Lease { owner, token, end }
            }
        };
        timers.locks.set(storage, &name, Some(&lease))
    }

    /// About how many bytes the record takes in memory.
    pub(super) fn weight(&self) -> usize {
        let content = match &self.content {
            Content::Key(_, value) => value.len(),
            Content::Lock { owner, .. } | Content::DatedLock { owner, .. } => owner.len(),
            Content::Sequence { .. } | Content::Expiry { .. } => 0,
        };
        RECORD_OVERHEAD_BYTES + self.name.len() + content
    }

    /// Whether the record is within the size limits of the data routes, so that a client could have
    /// stored it.
    pub(crate) fn is_within_limits(&self) -> bool {
        (1..=MAX_KEY_BYTES).contains(&self.name.len())
            && match &self.content {
                Content::Key(_, value) => value.len() <= MAX_VALUE_BYTES,
                Content::Lock { owner, .. } | Content::DatedLock { owner, .. } => {
                    (1..=MAX_OWNER_BYTES).contains(&owner.len())
                }
                Content::Sequence { .. } | Content::Expiry { .. } => true,
            }
    }

    fn number(&self) -> u64 {
        match self.content {
            Content::Key(version, _)
            | Content::Lock { token: version, .. }
            | Content::DatedLock { token: version, .. } => version.0,
            Content::Sequence { last } => last,
            Content::Expiry { .. } => 0,
        }
    }
}

impl BackupChunk {
    pub(crate) fn weight(&self) -> usize {
        RECORD_OVERHEAD_BYTES + self.records.iter().map(Record::weight).sum::<usize>()
    }

    /// An upper bound on the chunk's versions, tokens and ids.
    pub(crate) fn highest_number(&self) -> NumberBound {
        NumberBound(self.records.iter().map(Record::number).fold(self.last_version.0, u64::max))
    }

    /// Stores the records, if this is the partition's next chunk. A repeat of an earlier chunk changes
    /// nothing, however late it comes: by then the volume may be serving, and it would undo newer
    /// writes.
    pub(super) fn load(
        self,
        (storage, timers): (&mut dyn Storage, &mut Timers),
        ledger: &mut Ledger,
        now: Moment,
        wall_clock: Timestamp,
    ) -> io::Result<Reply> {
        let turn: ChunkNumber =
            records::load(storage, Table::Ledger, NEXT_CHUNK)?.unwrap_or_default();
        if self.number != turn {
            return Ok(if self.number < turn { Reply::Done } else { Reply::OutOfOrder });
        }
        records::save(storage, Table::Ledger, NEXT_CHUNK, &turn.next());
        for record in self.records {
            if let Content::Key(version, _) = record.content {
                // The next backup takes its last version from the ledger.
                ledger.versions.0 = ledger.versions.0.max(version.0);
            }
            record.store((storage, timers), now, wall_clock)?;
        }
        Ok(Reply::Done)
    }
}
