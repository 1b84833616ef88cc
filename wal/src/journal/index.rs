//! Finds entries in the frames that no checkpoint covers yet.
//!
//! Each group's append records form a linked list, from the newest to the oldest. Indexing a record
//! only pushes one [`Link`] onto its frame's list and updates its group. Most entries are compacted
//! before anybody reads them, so their links are never followed.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;

use crate::Index;
use crate::batch::{Change, Parts};
use crate::codec::Decoder;

/// Where a [`Link`] is: the position of its frame in the overlay, and its own among that frame's links.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    pub(crate) frame: u32,
    pub(crate) link: u32,
}

impl Default for Location {
    /// Returns a location that names no link, and so ends a list.
    fn default() -> Self {
        Self { frame: u32::MAX, link: 0 }
    }
}

/// Points to one record that appends entries.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    /// The index of its first entry.
    pub(crate) first: Index,
    /// The link of the same group's previous append record.
    pub(crate) previous: Location,
    /// Where the record starts in its frame.
    pub(crate) offset: u32,
}

/// The records of one frame, with a link for each that appends.
pub(crate) struct Frame {
    pub(crate) records: Bytes,
    pub(crate) links: Vec<Link>,
}

/// The entries in `wanted` of the group whose last link is `newest`, in order. A record that is later
/// in the journal replaces the entries of an earlier one from its own first index on.
pub(crate) fn entries(
    frames: &[Arc<Frame>],
    newest: Location,
    wanted: RangeInclusive<Index>,
) -> impl Iterator<Item = Parts<'_>> {
    let (from, mut through) = (wanted.start().0, wanted.end().0);
    let (mut location, mut records) = (newest, Vec::new());
    while from <= through
        && let Some(frame) = frames.get(location.frame as usize)
    {
        let Link { first, previous, offset } = frame.links[location.link as usize];
        if first.0 <= through {
            records.push((&frame.records[offset as usize..], through - first.0 + 1));
            through = first.0 - 1;
        }
        location = previous;
    }
    records.into_iter().rev().flat_map(move |(record, count)| {
        let Some((_, Change::Append(first, entries))) = Change::decode(&mut Decoder(record)) else {
            unreachable!("a link names a record that appends");
        };
        entries.iter().take(count as usize).skip(from.saturating_sub(first.0) as usize)
    })
}
