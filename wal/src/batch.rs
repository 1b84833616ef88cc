//! Batches of changes, encoded as they will lie in the journal, and the decoder for their records.
//!
//! A record is a tag, a group, and then an index, a blob or both. Records carry no checksum of their
//! own, because the frame that holds them has one.
//!
//! A *run* is one record for several consecutive entries that start with the same bytes. It holds the
//! first index, a count, and three blobs: the common prefix, the length of each entry's suffix, and all
//! the suffixes joined.

use std::fmt;

use bytes::Bytes;

use crate::codec::{Decoder, Encode, number_bytes};
use crate::{GroupId, Index};

const SET_STATE: u8 = 1;
const SET_SNAPSHOT: u8 = 2;
const APPEND: u8 = 3;
const TRUNCATE: u8 = 4;
const COMPACT: u8 = 5;
const RESET: u8 = 6;
const REMOVE: u8 = 7;
const APPEND_RUN: u8 = 8;

/// From this length on, a reference to a run costs less than a copy of it.
const SHARED_BYTES: usize = 512;

/// Changes to any number of groups, which take effect in order and all together.
///
/// Only [`set_state`](Self::set_state) and [`remove`](Self::remove) have an effect on a group
/// that does not exist.
#[derive(Default)]
pub struct Batch {
    records: Vec<u8>,
    /// The long runs that the batch refers to and has not copied, each with the offset in `records` at
    /// which it belongs.
    shared: Vec<(usize, Bytes)>,
    shared_bytes: usize,
}

impl Batch {
    /// The largest [`len`](Self::len) that may be written. A larger batch fails the log.
    pub const MAX_BYTES: usize = 64 << 20;

    /// Returns an empty batch to use after this one. Its capacity is the number of bytes that this one
    /// has copied, up to `most`.
    pub fn successor(&self, most: usize) -> Self {
        let bytes = self.records.len().min(most);
        Self { records: Vec::with_capacity(bytes), ..Self::default() }
    }

    /// The encoded size in bytes.
    pub fn len(&self) -> usize {
        self.records.len() + self.shared_bytes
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

    /// Appends consecutive entries from `first` on. Each is `prefix` followed by the part of `buffer`
    /// between two neighbouring `bounds`. The batch may keep `buffer` until it is written.
    #[inline]
    pub fn append_run(
        &mut self,
        id: GroupId,
        first: Index,
        prefix: &[u8],
        buffer: &Bytes,
        bounds: &[u32],
    ) {
        let lengths = bounds.windows(2).map(|pair| u64::from(pair[1] - pair[0]));
        let span = bounds[0] as usize..bounds[bounds.len() - 1] as usize;
        let records = self.start(APPEND_RUN, id);
        records.put_number(first.0);
        records.put_number(lengths.len() as u64);
        records.put_blob(prefix);
        records.put_number(lengths.clone().map(number_bytes).sum::<usize>() as u64);
        lengths.for_each(|length| records.put_number(length));
        records.put_number(span.len() as u64);
        if span.len() < SHARED_BYTES {
            records.extend_from_slice(&buffer[span]);
        } else {
            self.shared_bytes += span.len();
            self.shared.push((self.records.len(), buffer.slice(span)));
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

    /// The encoded records, as slices that the caller joins in order.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        let pairs = self.shared.iter().flat_map(move |(end, shared)| {
            [&self.records[std::mem::replace(&mut start, *end)..*end], &shared[..]]
        });
        pairs.chain([&self.records[self.shared.last().map_or(0, |(end, _)| *end)..]])
    }

    #[inline]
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

/// The entries of one record.
#[derive(Clone, Copy)]
pub(crate) enum Entries<'a> {
    One(&'a [u8]),
    Run { count: u64, prefix: &'a [u8], lengths: &'a [u8], suffixes: &'a [u8] },
}

/// An entry as a prefix and a suffix, which the reader joins. Either may be empty.
pub(crate) type Parts<'a> = [&'a [u8]; 2];

impl<'a> Entries<'a> {
    pub(crate) fn count(self) -> u64 {
        match self {
            Self::One(_) => 1,
            Self::Run { count, .. } => count,
        }
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Parts<'a>> {
        let (one, prefix, mut lengths, mut suffixes) = match self {
            Self::One(entry) => (Some([entry, &[]]), &[][..], Decoder(&[]), Decoder(&[])),
            Self::Run { prefix, lengths, suffixes, .. } => {
                (None, prefix, Decoder(lengths), Decoder(suffixes))
            }
        };
        let next = move || Some([prefix, suffixes.bytes(lengths.size()?)?]);
        one.into_iter().chain(std::iter::from_fn(next))
    }
}

/// One decoded record.
pub(crate) enum Change<'a> {
    SetState(&'a [u8]),
    SetSnapshot(&'a [u8]),
    Append(Index, Entries<'a>),
    Truncate(Index),
    Compact(Index),
    Reset(Index),
    Remove(&'a [u8]),
}

impl<'a> Change<'a> {
    #[inline]
    pub(crate) fn decode(records: &mut Decoder<'a>) -> Option<(GroupId, Self)> {
        let tag = records.byte()?;
        let id = GroupId(records.number()?);
        let change = match tag {
            SET_STATE => Self::SetState(records.blob()?),
            SET_SNAPSHOT => Self::SetSnapshot(records.blob()?),
            APPEND => Self::Append(Index(records.number()?), Entries::One(records.blob()?)),
            APPEND_RUN => {
                let (first, count) = (Index(records.number()?), records.number()?);
                let (prefix, lengths, suffixes) =
                    (records.blob()?, records.blob()?, records.blob()?);
                Self::Append(first, Entries::Run { count, prefix, lengths, suffixes })
            }
            TRUNCATE => Self::Truncate(Index(records.number()?)),
            COMPACT => Self::Compact(Index(records.number()?)),
            RESET => Self::Reset(Index(records.number()?)),
            REMOVE => Self::Remove(records.blob()?),
            _ => return None,
        };
        Some((id, change))
    }

    /// Whether `records` decodes to its end, and each run in it holds as many entries as it claims.
    pub(crate) fn all_decode(records: &'a [u8]) -> bool {
        let mut records = Decoder(records);
        while !records.0.is_empty() {
            match Self::decode(&mut records) {
                Some((_, Self::Append(_, run))) if run.iter().count() as u64 != run.count() => {
                    return false;
                }
                Some(_) => {}
                None => return false,
            }
        }
        true
    }
}
