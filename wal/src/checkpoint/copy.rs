//! Copies the live entries of changed groups out of the journal, into tails or segments.
//!
//! The copier writes only to new files and past published ends, so a checkpoint can be abandoned at any
//! point until it is published. A group whose files are damaged does not hold the checkpoint up.

use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::Bytes;

use super::Scope;
use crate::batch::Parts;
use crate::codec::Encode;
use crate::fs::Mapping;
use crate::group::{DirtyGroup, Group};
use crate::journal::index::Frame;
use crate::segment::{self, HEADER_BYTES, RECORD_OVERHEAD, Segment, Segments};
use crate::{Error, GroupId, Index};

/// A tail this short always stays in the checkpoint file.
const SHORT_TAIL_BYTES: usize = 512;
/// A tail up to this long stays in the checkpoint file while all tails fit in [`TAIL_BUDGET_BYTES`].
const LONG_TAIL_BYTES: usize = 4 << 10;
/// Replaces [`LONG_TAIL_BYTES`] on a busy log. There a tail is soon compacted, and a file for it would
/// cost far more.
const BUSY_TAIL_BYTES: usize = 64 << 10;
const TAIL_BUDGET_BYTES: usize = 32 << 20;
const MIN_SEGMENT_BYTES: usize = 4 << 10;
/// The largest capacity of a segment, unless a single entry needs more.
const MAX_SEGMENT_BYTES: usize = 8 << 20;

fn record_bytes(entries: &[Parts<'_>]) -> usize {
    entries.iter().map(|entry| RECORD_OVERHEAD + length(entry)).sum()
}

fn length([prefix, suffix]: &Parts<'_>) -> usize {
    prefix.len() + suffix.len()
}

/// Copies entries for one checkpoint, and remembers which segments it has made or written to.
pub(super) struct Copier<'a> {
    segments: &'a Segments,
    next_serial: &'a mut u64,
    tail_bytes: usize,
    scope: Scope,
    records: Vec<u8>,
    pub(super) created: Vec<(GroupId, Segment)>,
    /// Every segment that needs a sync, new ones included.
    pub(super) written: Vec<(GroupId, Segment)>,
    pub(super) copied_bytes: u64,
}

impl<'a> Copier<'a> {
    /// Starts a copy. `tail_bytes` is the size of the tails of the unchanged groups, which count
    /// against the budget from the start.
    pub(super) fn new(
        segments: &'a Segments,
        next_serial: &'a mut u64,
        tail_bytes: usize,
        scope: Scope,
    ) -> Self {
        Self {
            segments,
            next_serial,
            tail_bytes,
            scope,
            records: Vec::new(),
            created: Vec::new(),
            written: Vec::new(),
            copied_bytes: 0,
        }
    }

    /// Copies a dirty group's entries out of the journal, and returns the group as the checkpoint will
    /// record it. `published` is the group's last segment in the previous checkpoint. With `repack`,
    /// the live entries also move out of their present segments.
    pub(super) fn store(
        &mut self,
        id: GroupId,
        dirty: &DirtyGroup,
        frames: &[Arc<Frame>],
        published: Option<&Segment>,
        repack: bool,
    ) -> Result<Group, Error> {
        let mut group = Group { tail: Bytes::new(), ..dirty.group.clone() };
        let unpacked = if repack { self.unpack(id, &mut group) } else { Vec::new() };
        let entries: Vec<Parts<'_>> = (unpacked.iter().map(|entry| &entry[..]))
            .chain(dirty.group.tail_entries())
            .map(|entry| [entry, &[]])
            .chain(dirty.recent(frames, Index(0)..=group.last))
            .collect();

        let bytes = record_bytes(&entries);
        let has_budget = self.tail_bytes + bytes <= TAIL_BUDGET_BYTES;
        let longest = if self.scope == Scope::Thorough { LONG_TAIL_BYTES } else { BUSY_TAIL_BYTES };
        if bytes <= SHORT_TAIL_BYTES || (bytes <= longest && has_budget) {
            self.records.clear();
            for entry in &entries {
                self.records.put_number(length(entry) as u64);
                entry.iter().for_each(|part| self.records.extend_from_slice(part));
            }
            group.tail = Bytes::copy_from_slice(&self.records);
            self.tail_bytes += group.tail.len();
        } else {
            let mut entries = &entries[..];
            self.extend(id, &mut group, published.filter(|_| !repack), &mut entries);
            while !entries.is_empty() {
                let leaves_room = !repack && self.scope != Scope::Frugal;
                self.start_segment(id, &mut group, &mut entries, leaves_room)?;
            }
            group.segments.shrink_to_fit();
        }
        Ok(group)
    }

    /// Reads the live entries of the group's segments, and takes the segments off its list. If one
    /// cannot be read, the group stays as it is. Damage is left for a reader to find, since only the
    /// group's owner can repair it.
    fn unpack(&self, id: GroupId, group: &mut Group) -> Vec<Bytes> {
        let mut entries = Vec::new();
        for segment in &group.segments {
            let live = Index(group.compacted.0 + 1)..=segment.last;
            let keep = |entry| {
                entries.push(entry);
                ControlFlow::Continue(())
            };
            if self.segments.read(id, segment, live, keep).is_err() {
                return Vec::new();
            }
        }
        group.segments.clear();
        entries
    }

    /// Writes as many of `entries` as fit into a segment file that the group already has.
    fn extend(
        &mut self,
        id: GroupId,
        group: &mut Group,
        published: Option<&Segment>,
        entries: &mut &[Parts<'_>],
    ) {
        let segment = match (group.segments.last(), published) {
            (Some(last), _) if last.room() >= record_bytes(&entries[..1]) => *last,
            // The group has dropped all its segments, but the last file still has room. Reusing it
            // spares a group that compacts everything between checkpoints a new file each time.
            (None, Some(old)) if old.room() >= record_bytes(entries) => Segment {
                start: old.end,
                first: Index(group.compacted.0 + 1),
                last: group.compacted,
                ..*old
            },
            _ => return,
        };
        if let Ok(mapping) = self.segments.map(id, &segment) {
            group.segments.pop();
            group.segments.push(self.fill(id, segment, &mapping, entries));
        }
    }

    /// Makes a segment, and fills it from `entries`. With `leaves_room`, it is sized for later appends
    /// too.
    fn start_segment(
        &mut self,
        id: GroupId,
        group: &mut Group,
        entries: &mut &[Parts<'_>],
        leaves_room: bool,
    ) -> Result<(), Error> {
        let bytes = HEADER_BYTES + record_bytes(entries);
        let wanted = if leaves_room {
            (2 * bytes.max(group.segment_bytes())).next_power_of_two()
        } else {
            bytes
        };
        let least = HEADER_BYTES + record_bytes(&entries[..1]);
        let segment = Segment {
            serial: *self.next_serial,
            capacity: wanted.min(MAX_SEGMENT_BYTES).max(least).next_multiple_of(MIN_SEGMENT_BYTES),
            start: HEADER_BYTES,
            end: HEADER_BYTES,
            first: Index(group.before_tail().0 + 1),
            last: group.before_tail(),
            is_sealed: false,
        };
        *self.next_serial += 1;
        self.created.push((id, segment));
        let mapping = self.segments.create(id, &segment)?;
        group.segments.push(self.fill(id, segment, &mapping, entries));
        Ok(())
    }

    /// Moves entries from the front of `entries` into `segment` until it is full.
    fn fill(
        &mut self,
        id: GroupId,
        mut segment: Segment,
        mapping: &Arc<dyn Mapping>,
        entries: &mut &[Parts<'_>],
    ) -> Segment {
        self.records.clear();
        while let Some((entry, rest)) = entries.split_first()
            && self.records.len() + RECORD_OVERHEAD + length(entry) <= segment.room()
        {
            segment.last.0 += 1;
            segment::encode_record(&mut self.records, id, segment.last, entry);
            *entries = rest;
        }
        mapping.write(segment.end, &self.records);
        segment.end += self.records.len();
        self.copied_bytes += self.records.len() as u64;
        self.written.push((id, segment));
        segment
    }
}
