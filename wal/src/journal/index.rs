//! Where entries lie in the frames that no checkpoint covers yet.
//!
//! Indexing a record adds one link to a list of its frame, and touches nothing else but its group.
//! Each link names the one before it of the same group. Most entries are compacted before anybody
//! reads them, so their links are never followed.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;

use crate::Index;
use crate::batch::{Change, Parts};
use crate::codec::Decoder;

/// Names a [`Link`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    pub(crate) frame: u32,
    pub(crate) link: u32,
}

impl Default for Location {
    /// Names no link.
    fn default() -> Self {
        Self { frame: u32::MAX, link: 0 }
    }
}

/// One record that appends entries.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    /// The index of its first entry.
    pub(crate) first: Index,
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
