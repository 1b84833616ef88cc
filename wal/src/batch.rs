//! Batches of changes, encoded as they will lie in the journal.
//!
//! A record is a tag, a group, and then an index, a blob or both. Records carry no checksum of
//! their own: the frame that holds them has one.

use std::fmt;

use crate::codec::{Decoder, Encode};
use crate::{GroupId, Index};

const SET_STATE: u8 = 1;
const SET_SNAPSHOT: u8 = 2;
const APPEND: u8 = 3;
const TRUNCATE: u8 = 4;
const COMPACT: u8 = 5;
const RESET: u8 = 6;
const REMOVE: u8 = 7;

/// Changes to any number of groups, which take effect in order and all together.
///
/// Only [`set_state`](Self::set_state) and [`remove`](Self::remove) have an effect on a group
/// that does not exist.
#[derive(Default)]
pub struct Batch {
    records: Vec<u8>,
}

impl Batch {
    /// The largest [`len`](Self::len) that may be written. A larger batch fails the log.
    pub const MAX_BYTES: usize = 64 << 20;

    /// An empty batch with room for `bytes`.
    pub fn with_capacity(bytes: usize) -> Self {
        Self { records: Vec::with_capacity(bytes) }
    }

    /// The encoded size in bytes.
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Whether the batch changes nothing.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Replaces the group's state. An absent group is created with an empty log; its tombstone,
    /// if it has one, stays readable.
    pub fn set_state(&mut self, id: GroupId, state: &[u8]) {
        self.start(SET_STATE, id).put_blob(state);
    }

    /// Replaces the group's snapshot blob.
    pub fn set_snapshot(&mut self, id: GroupId, snapshot: &[u8]) {
        self.start(SET_SNAPSHOT, id).put_blob(snapshot);
    }

    /// Appends one entry, made of `parts` joined. `index` must follow the group's last index:
    /// see [`Error::OutOfOrder`](crate::Error::OutOfOrder).
    pub fn append(&mut self, id: GroupId, index: Index, parts: &[&[u8]]) {
        let records = self.start(APPEND, id);
        records.put_number(index.0);
        records.put_number(parts.iter().map(|part| part.len() as u64).sum());
        for part in parts {
            records.extend_from_slice(part);
        }
    }

    /// Drops the entries after `keep_through`.
    pub fn truncate(&mut self, id: GroupId, keep_through: Index) {
        self.start(TRUNCATE, id).put_number(keep_through.0);
    }

    /// Drops the entries up to and including `through`, or the last one if that is lower.
    pub fn compact(&mut self, id: GroupId, through: Index) {
        self.start(COMPACT, id).put_number(through.0);
    }

    /// Drops all entries, so that the next one follows `index`. The blobs stay.
    pub fn reset(&mut self, id: GroupId, index: Index) {
        self.start(RESET, id).put_number(index.0);
    }

    /// Drops the group, if it exists, and leaves `tombstone` in place of any earlier one.
    pub fn remove(&mut self, id: GroupId, tombstone: &[u8]) {
        self.start(REMOVE, id).put_blob(tombstone);
    }

    pub(crate) fn records(&self) -> &[u8] {
        &self.records
    }

    fn start(&mut self, tag: u8, id: GroupId) -> &mut Vec<u8> {
        self.records.push(tag);
        self.records.put_number(id.0);
        &mut self.records
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Batch({} bytes)", self.len())
    }
}

/// One decoded record.
pub(crate) enum Change<'a> {
    SetState(&'a [u8]),
    SetSnapshot(&'a [u8]),
    Append(Index, &'a [u8]),
    Truncate(Index),
    Compact(Index),
    Reset(Index),
    Remove(&'a [u8]),
}

impl<'a> Change<'a> {
    pub(crate) fn decode(records: &mut Decoder<'a>) -> Option<(GroupId, Self)> {
        let tag = records.byte()?;
        let id = GroupId(records.number()?);
        let change = match tag {
            SET_STATE => Self::SetState(records.blob()?),
            SET_SNAPSHOT => Self::SetSnapshot(records.blob()?),
            APPEND => Self::Append(Index(records.number()?), records.blob()?),
            TRUNCATE => Self::Truncate(Index(records.number()?)),
            COMPACT => Self::Compact(Index(records.number()?)),
            RESET => Self::Reset(Index(records.number()?)),
            REMOVE => Self::Remove(records.blob()?),
            _ => return None,
        };
        Some((id, change))
    }

    /// Whether `records` is a whole number of records.
    pub(crate) fn all_decode(records: &'a [u8]) -> bool {
        let mut records = Decoder(records);
        while !records.0.is_empty() {
            if Self::decode(&mut records).is_none() {
                return false;
            }
        }
        true
    }
}
