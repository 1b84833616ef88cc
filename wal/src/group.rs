//! One group's log, and what each change does to it. There is no I/O here.
//!
//! A group's entries lie in three consecutive ranges, any of which may be empty. The oldest are in
//! segment files. Next comes the *tail*, a few entries that the checkpoint file holds so that a short
//! log needs no file of its own. The *recent* entries are only in the journal. Every segment that a
//! group lists holds at least one live entry.

use std::iter;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;

use crate::Index;
use crate::batch::Parts;
use crate::codec::Decoder;
use crate::journal::index::{self, Frame, Location};
use crate::segment::{HEADER_BYTES, Segment};

/// What the log holds for a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupInfo {
    /// The last state set.
    pub state: Bytes,
    /// The last snapshot blob set.
    pub snapshot: Option<Bytes>,
    /// The index before the first entry.
    pub compacted: Index,
    /// The index of the last entry, or `compacted` if there is none.
    pub last: Index,
    /// About the size of the entries.
    pub bytes: u64,
}

/// A group as a checkpoint records it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Group {
    pub(crate) state: Bytes,
    pub(crate) snapshot: Option<Bytes>,
    pub(crate) compacted: Index,
    pub(crate) last: Index,
    pub(crate) segments: Vec<Segment>,
    /// The entries after the segments, each with its length in front.
    pub(crate) tail: Bytes,
    /// The index of the first append that did not follow `last`. While it is set, reads of the group
    /// fail.
    pub(crate) out_of_order: Option<Index>,
}

impl Group {
    pub(crate) fn info(&self) -> GroupInfo {
        GroupInfo {
            state: self.state.clone(),
            snapshot: self.snapshot.clone(),
            compacted: self.compacted,
            last: self.last,
            bytes: (self.segment_bytes() + self.tail.len()) as u64,
        }
    }

    /// The index before the first entry of the tail.
    pub(crate) fn before_tail(&self) -> Index {
        self.segments.last().map_or(self.compacted, |segment| segment.last)
    }

    pub(crate) fn tail_entries(&self) -> impl Iterator<Item = &[u8]> {
        let mut tail = Decoder(&self.tail);
        iter::from_fn(move || tail.blob())
    }

    /// About the size of the live records in segments.
    pub(crate) fn segment_bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.live_bytes(self.compacted)).sum()
    }

    /// Whether dropped entries have left the segments at most a quarter full, so that the live entries
    /// are worth repacking. Repacked segments hold no dropped entries, so they do not count as sparse
    /// again.
    pub(crate) fn is_sparse(&self) -> bool {
        let has_dropped = |segment: &Segment| {
            segment.first <= self.compacted || segment.start > HEADER_BYTES || segment.is_sealed
        };
        let capacity: usize = self.segments.iter().map(|segment| segment.capacity).sum();
        self.segments.iter().any(has_dropped) && self.segment_bytes() <= capacity / 4
    }

    /// The offset in the tail just after entry `index`. An index outside the tail gives the nearer end.
    fn tail_offset(&self, index: Index) -> usize {
        let mut tail = Decoder(&self.tail);
        for _ in self.before_tail().0..index.0 {
            if tail.blob().is_none() {
                break;
            }
        }
        self.tail.len() - tail.0.len()
    }
}

/// A group that has changed since the last checkpoint. Its blobs may be slices of frames.
#[derive(Clone, Default)]
pub(crate) struct DirtyGroup {
    /// The group with its changes applied. Its `last` counts the recent entries too.
    pub(crate) group: Group,
    /// How many entries are only in the journal.
    recent: u64,
    /// Where the group's newest append record is indexed. The recent entries are found from there.
    newest: Location,
    /// Counts truncations, so that [`drop_obsolete`](Self::drop_obsolete) can tell if one has happened.
    truncations: u32,
}

impl From<Group> for DirtyGroup {
    fn from(group: Group) -> Self {
        Self { group, ..Self::default() }
    }
}

impl DirtyGroup {
    /// Describes the group, recent entries included. The blobs are copied, so that a caller who keeps
    /// one does not keep a whole frame in memory.
    pub(crate) fn info(&self, frames: &[Arc<Frame>]) -> GroupInfo {
        let info = self.group.info();
        let recent = self.recent(frames, Index(0)..=info.last).flatten();
        GroupInfo {
            state: Bytes::copy_from_slice(&info.state),
            snapshot: info.snapshot.as_deref().map(Bytes::copy_from_slice),
            bytes: info.bytes + recent.map(|part| part.len() as u64).sum::<u64>(),
            ..info
        }
    }

    /// The entries in `wanted` that are only in the journal.
    pub(crate) fn recent<'a>(
        &self,
        frames: &'a [Arc<Frame>],
        wanted: RangeInclusive<Index>,
    ) -> impl Iterator<Item = Parts<'a>> + use<'a> {
        let from = Index(self.before_recent().saturating_add(1)).max(*wanted.start());
        let newest = if self.recent > 0 { self.newest } else { Location::default() };
        index::entries(frames, newest, from..=self.group.last.min(*wanted.end()))
    }

    /// The index before the first recent entry.
    fn before_recent(&self) -> u64 {
        self.group.last.0 - self.recent
    }

    /// Adds `count` entries, whose record the caller will index at `location`. Returns the location of
    /// the group's previous append record. If the entries do not follow the last index, this marks the
    /// group as out of order and returns `None`.
    #[inline]
    pub(crate) fn append(
        &mut self,
        first: Index,
        count: u64,
        location: Location,
    ) -> Option<Location> {
        let follows = self.group.last.0.checked_add(1) == Some(first.0);
        let Some(last) = self.group.last.0.checked_add(count).filter(|_| follows) else {
            self.group.out_of_order.get_or_insert(first);
            return None;
        };
        self.group.last = Index(last);
        self.recent += count;
        Some(std::mem::replace(&mut self.newest, location))
    }

    pub(crate) fn truncate(&mut self, keep_through: Index) {
        self.truncations = self.truncations.wrapping_add(1);
        let last = keep_through.clamp(self.group.compacted, self.group.last);
        self.recent = last.0.saturating_sub(self.before_recent());
        let group = &mut self.group;
        group.tail.truncate(group.tail_offset(last));
        group.segments.retain(|segment| segment.first <= last && group.compacted < last);
        if let Some(segment) = group.segments.last_mut().filter(|segment| last < segment.last) {
            segment.seal(last);
        }
        group.last = last;
    }

    pub(crate) fn compact(&mut self, through: Index) {
        let through = through.clamp(self.group.compacted, self.group.last);
        self.recent = self.recent.min(self.group.last.0 - through.0);
        let group = &mut self.group;
        group.tail = group.tail.slice(group.tail_offset(through)..);
        group.segments.retain(|segment| through < segment.last);
        group.compacted = through;
    }

    /// Drops from a checkpoint's copy of the group the entries that `later` has compacted, and a
    /// snapshot that `later` has replaced. `later` is the same group after more frames.
    ///
    /// Recovery replays those frames on what is left, and must reach the same result. A truncation
    /// might not, because it stops at the compacted index. So all entries stay if the group has been
    /// truncated in between.
    pub(crate) fn drop_obsolete(&mut self, later: &Self) {
        if later.truncations == self.truncations {
            self.compact(later.group.compacted);
        }
        let place = |dirty: &Self| dirty.group.snapshot.as_ref().map(|blob| blob.as_ptr_range());
        if place(later) != place(self) {
            self.group.snapshot = None;
        }
    }

    pub(crate) fn reset(&mut self, index: Index) {
        self.recent = 0;
        self.group = Group {
            state: self.group.state.clone(),
            snapshot: self.group.snapshot.take(),
            compacted: index,
            last: index,
            ..Group::default()
        };
    }
}
