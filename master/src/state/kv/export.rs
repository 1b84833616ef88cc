//! Reads a partition out as it stood at one instant, a chunk at a time, while writes go on. The instant
//! is that of the first read.
//!
//! A cursor walks the live tables. Before a command changes a record that the cursor has yet to reach,
//! the old record is set aside for the next chunk, and the cursor later skips the new one. A key's
//! version shows whether it is newer than the instant. Locks and sequences have no such version, so the
//! names of those that change are noted.
//!
//! Clearing an expired lease sets nothing aside, so a lease that runs out meanwhile may be left out.
//!
//! None of this is replicated state. An export lives on one replica, and is dropped rather than ever
//! hold a write up; its reader then starts again.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::backup_chunk::RECORD_OVERHEAD_BYTES;
use super::records::{self, Lease, Summary};
use super::storage::Storage;
use super::version::Counter;
use super::{BackupChunk, ChunkNumber, Content, Record, Reply, Span, Version};
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::store::{Direction, Table};

/// A chunk ends with the record that takes it to this weight.
const CHUNK_BYTES: usize = 1 << 20;
/// An export that has set aside more than this is dropped.
const MAX_HELD_BYTES: usize = 64 << 20;
/// The most exports of one partition at a time. Another one displaces the least recently read.
const MAX_EXPORTS: usize = 4;
/// An export that is not read for this long has lost its reader, and is dropped at the next write.
const IDLE_TIME: Duration = Duration::from_secs(60);

/// Names an export and its next chunk. The replica chooses the export's id, not the reader. So however
/// a query is repeated, chunks of two instants never pass for those of one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Bookmark {
    pub(crate) export: Uuid,
    pub(crate) chunk: ChunkNumber,
}

/// The tables, in the order of the walk. Keys come last, so that the names of changed locks and
/// sequences need to be noted only briefly.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Section {
    Sequences,
    Locks,
    Keys,
}

impl Section {
    fn table(self) -> Table {
        match self {
            Self::Sequences => Table::Sequences,
            Self::Locks => Table::Locks,
            Self::Keys => Table::Keys,
        }
    }

    fn next(self) -> Option<Self> {
        match self {
            Self::Sequences => Some(Self::Locks),
            Self::Locks => Some(Self::Keys),
            Self::Keys => None,
        }
    }
}

/// The exports that are under way, the least recently read first.
#[derive(Default)]
pub(super) struct Exports(Vec<Export>);

/// The progress of one export.
struct Export {
    bookmark: Bookmark,
    read_at: Instant,
    /// The partition's last version at the export's instant. A key with a higher one was written later.
    last_version: Version,
    /// The lease clock at the export's instant, from which each lease's remaining time is counted.
    lease_time: Timestamp,
    /// The first place that the walk has not passed, or `None` at its end.
    cursor: Option<(Section, Vec<u8>)>,
    /// The old records that were saved before a change, and have yet to be sent.
    set_aside: VecDeque<Record>,
    /// The locks and sequences that have changed ahead of the cursor.
    changed: BTreeSet<(Section, Vec<u8>)>,
    held_bytes: usize,
}

impl Exports {
    /// Returns the chunk that `bookmark` names. With no bookmark it begins an export at this instant,
    /// which `last_version` and `lease_time` describe.
    pub(super) fn read(
        &mut self,
        storage: &dyn Storage,
        bookmark: Option<Bookmark>,
        last_version: Version,
        lease_time: Timestamp,
    ) -> io::Result<Reply> {
        let mut export = match self.0.iter().position(|open| Some(open.bookmark) == bookmark) {
            Some(at) => self.0.remove(at),
            None if bookmark.is_none() => Export::new(last_version, lease_time),
            None => return Ok(Reply::OutOfOrder),
        };
        let (chunk, bookmark) = (export.next_chunk(storage)?, export.bookmark);
        if !chunk.is_last {
            if self.0.len() == MAX_EXPORTS {
                self.0.remove(0);
            }
            self.0.push(export);
        }
        Ok(Reply::Exported(chunk, bookmark))
    }

    /// Lets each export save a record, and must be called before the record is written or removed. It
    /// drops any export that is idle, holds too much, or cannot read the record.
    pub(super) fn before_change(&mut self, storage: &dyn Storage, section: Section, name: &[u8]) {
        self.0.retain_mut(|export| {
            export.read_at.elapsed() < IDLE_TIME
                && export.preserve(storage, section, name).is_ok()
                && export.held_bytes <= MAX_HELD_BYTES
        });
    }
}

impl Export {
    fn new(last_version: Version, lease_time: Timestamp) -> Self {
        Self {
            bookmark: Bookmark { export: Uuid::new_v4(), chunk: ChunkNumber::FIRST },
            read_at: Instant::now(),
            last_version,
            lease_time,
            cursor: Some((Section::Sequences, Vec::new())),
            set_aside: VecDeque::new(),
            changed: BTreeSet::new(),
            held_bytes: 0,
        }
    }

    /// Sets aside the record that is about to change, unless the cursor has passed it.
    fn preserve(&mut self, storage: &dyn Storage, section: Section, name: &[u8]) -> io::Result<()> {
        if self.cursor.as_ref().is_none_or(|(at, start)| (section, name) < (*at, &start[..])) {
            return Ok(());
        }
        if let Some(head) = storage.head(section.table(), name)?
            && let Some(record) = self.original(storage, section, name, &head)?
        {
            self.held_bytes += record.weight();
            self.set_aside.push_back(record);
        }
        if section != Section::Keys && self.changed.insert((section, name.to_vec())) {
            self.held_bytes += RECORD_OVERHEAD_BYTES + name.len();
        }
        Ok(())
    }

    /// Converts the stored record with this head for the backup, unless it was written after the
    /// instant.
    fn original(
        &self,
        storage: &dyn Storage,
        section: Section,
        name: &[u8],
        head: &[u8],
    ) -> io::Result<Option<Record>> {
        let whole = || storage.get(section.table(), name).map(Option::unwrap_or_default);
        let content = match section {
            Section::Keys => match Summary::of(head)? {
                found if found.version.0 > self.last_version.0 => return Ok(None),
                found => Content::Key(found.version, found.value(storage, name)?),
            },
            _ if self.changed.contains(&(section, name.to_vec())) => return Ok(None),
            Section::Locks => {
                let Lease { owner, token, end } = format::decode(&whole()?)?;
                Content::Lock { owner, token, left: end.since(self.lease_time) }
            }
            Section::Sequences => {
                Content::Sequence { last: format::decode::<Counter>(&whole()?)?.0 }
            }
        };
        Ok(Some(Record { name: records::text(name)?, content }))
    }

    /// Builds the next chunk, first from the records that were set aside and then from the walk.
    fn next_chunk(&mut self, storage: &dyn Storage) -> io::Result<BackupChunk> {
        let (mut records, mut weight) = (Vec::new(), 0);
        while weight < CHUNK_BYTES
            && let Some(record) = self.set_aside.pop_front()
        {
            weight += record.weight();
            records.push(record);
        }
        self.held_bytes -= weight;
        let all = Span::new(None, None);
        while weight < CHUNK_BYTES
            && let Some((section, start)) = self.cursor.take()
        {
            let (rest, mut stop) = (&start[..]..all.range().end, None);
            storage.walk(section.table(), rest, Direction::Forward, &mut |name, head| {
                if weight >= CHUNK_BYTES {
                    stop = Some((section, name.to_vec()));
                    return Ok(ControlFlow::Break(()));
                }
                let record = self.original(storage, section, name, head)?;
                // A skipped record counts too, or one call could walk for an unbounded time.
                weight += record.as_ref().map_or(RECORD_OVERHEAD_BYTES, Record::weight);
                records.extend(record);
                Ok(ControlFlow::Continue(()))
            })?;
            self.cursor = stop.or_else(|| Some((section.next()?, Vec::new())));
        }
        let is_last = self.cursor.is_none() && self.set_aside.is_empty();
        let number = self.bookmark.chunk;
        (self.bookmark.chunk, self.read_at) = (number.next(), Instant::now());
        Ok(BackupChunk { number, is_last, last_version: self.last_version, records })
    }
}
