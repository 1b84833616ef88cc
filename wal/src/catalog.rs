//! What the log holds now: the last checkpoint, under an overlay of the frames written since.
//!
//! The journal thread only queues a durable frame. Whoever next looks at the catalog indexes it.
//! A checkpoint works from a copy of the overlay, so it holds no lock that a reader needs, and
//! afterwards the overlay is built again from the frames that came later.

use std::mem;
use std::ops::RangeInclusive;

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};
use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard};
use rustc_hash::FxHashMap;

use crate::batch::Change;
use crate::codec::Decoder;
use crate::group::{Draft, Group, Location};
use crate::ids::Sequence;
use crate::segment::Segment;
use crate::{Error, GroupId, GroupInfo, Index, ReadError};

/// The content of a checkpoint.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Table {
    pub(crate) groups: FxHashMap<GroupId, Group>,
    pub(crate) tombstones: FxHashMap<GroupId, Bytes>,
}

/// How one checkpoint differs from the one before. `None` is a group that was removed.
#[derive(Default)]
pub(crate) struct Delta {
    pub(crate) groups: FxHashMap<GroupId, Option<Group>>,
    pub(crate) tombstones: FxHashMap<GroupId, Bytes>,
}

/// The frames after the last checkpoint, and their effect.
#[derive(Clone, Default)]
pub(crate) struct Overlay {
    first_frame: Sequence,
    /// The records of each frame.
    pub(crate) frames: Vec<Bytes>,
    indexed_frames: usize,
    /// `None` is a group that was removed.
    pub(crate) groups: FxHashMap<GroupId, Option<Draft>>,
    pub(crate) tombstones: FxHashMap<GroupId, Bytes>,
}

/// Where a range of entries lay at one instant: first in segments, then in memory.
pub(crate) struct Sources {
    pub(crate) segments: Vec<Segment>,
    /// Slices of larger buffers.
    pub(crate) in_memory: Vec<Bytes>,
}

pub(crate) struct Catalog {
    arrivals: (Sender<Bytes>, Receiver<Bytes>),
    /// Locked before `table`.
    overlay: Mutex<Overlay>,
    /// Written only by the checkpoint in progress.
    table: RwLock<Table>,
}

impl Catalog {
    pub(crate) fn new(table: Table, first_frame: Sequence, frames: Vec<Bytes>) -> Self {
        Self {
            arrivals: crossbeam_channel::unbounded(),
            overlay: Mutex::new(Overlay { first_frame, frames, ..Overlay::default() }),
            table: RwLock::new(table),
        }
    }

    /// Adds the records of the next durable frame.
    pub(crate) fn push(&self, records: Bytes) {
        self.arrivals.0.send(records).expect("the catalog holds the receiver");
    }

    /// The overlay, with every frame pushed so far indexed.
    pub(crate) fn overlay(&self) -> MutexGuard<'_, Overlay> {
        let mut overlay = self.overlay.lock();
        overlay.frames.extend(self.arrivals.1.try_iter());
        while overlay.indexed_frames < overlay.frames.len() {
            overlay.index_next_frame(&self.table.read());
        }
        overlay
    }

    pub(crate) fn table(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read()
    }

    /// Adopts a checkpoint that covers the first `covered` frames of the overlay.
    pub(crate) fn install(&self, delta: Delta, covered: usize) {
        let mut overlay = self.overlay.lock();
        let mut table = self.table.write();
        for (id, group) in delta.groups {
            match group {
                Some(group) => table.groups.insert(id, group),
                None => table.groups.remove(&id),
            };
        }
        table.tombstones.extend(delta.tombstones);
        let later = Overlay {
            first_frame: overlay.first_frame.plus(covered),
            frames: overlay.frames.split_off(covered),
            ..Overlay::default()
        };
        let old = mem::replace(&mut *overlay, later);
        // Freeing the frames takes a while, and needs no lock.
        drop((table, overlay));
        drop(old);
    }

    pub(crate) fn groups(&self) -> Vec<GroupId> {
        let (overlay, table) = (self.overlay(), self.table());
        let unchanged = table.groups.keys().filter(|id| !overlay.groups.contains_key(id));
        let changed = overlay.groups.iter().filter_map(|(id, draft)| draft.as_ref().and(Some(id)));
        let mut ids: Vec<_> = unchanged.chain(changed).copied().collect();
        ids.sort_unstable();
        ids
    }

    pub(crate) fn group(&self, id: GroupId) -> Option<GroupInfo> {
        let overlay = self.overlay();
        match overlay.groups.get(&id) {
            Some(draft) => draft.as_ref().map(Draft::info),
            None => self.table().groups.get(&id).map(Group::info),
        }
    }

    pub(crate) fn tombstone(&self, id: GroupId) -> Option<Bytes> {
        let overlay = self.overlay();
        overlay.tombstones.get(&id).cloned().or_else(|| self.table().tombstones.get(&id).cloned())
    }

    /// Finds the entries in `wanted`, leaving out those in memory that `max_bytes` rules out.
    pub(crate) fn locate(
        &self,
        id: GroupId,
        wanted: RangeInclusive<Index>,
        max_bytes: usize,
    ) -> Result<Sources, ReadError> {
        let (from, through) = (*wanted.start(), *wanted.end());
        let (overlay, table) = (self.overlay(), self.table());
        let (group, draft) = match overlay.groups.get(&id) {
            Some(draft) => (draft.as_ref().map(|draft| &draft.group), draft.as_ref()),
            None => (table.groups.get(&id), None),
        };
        let group = group.ok_or(ReadError::Unavailable)?;
        if let Some(index) = group.out_of_order {
            return Err(ReadError::Damaged(Error::OutOfOrder { group: id, index }));
        }
        if from <= group.compacted || from > group.last.min(through) {
            return Err(ReadError::Unavailable);
        }

        let skipped = |before: Index| (from.0 - 1).saturating_sub(before.0) as usize;
        let tail = group.tail_entries().skip(skipped(group.before_tail()));
        let recent = draft.into_iter().flat_map(|draft| {
            draft.recent.range(skipped(draft.before_recent())..).map(|entry| {
                overlay.frames[entry.frame as usize].slice_ref(entry.resolve(&overlay.frames))
            })
        });
        let count = through.0.saturating_sub(group.before_tail().0.max(from.0 - 1));
        let mut bytes = 0;
        let in_memory = tail
            .map(|entry| group.tail.slice_ref(entry))
            .chain(recent)
            .take(count.try_into().unwrap_or(usize::MAX))
            .take_while(|entry| {
                let had_room = bytes <= max_bytes;
                bytes += entry.len();
                had_room
            })
            .collect();
        let overlaps = |segment: &&Segment| from <= segment.last && segment.first <= through;
        let segments = group.segments.iter().filter(overlaps).copied().collect();
        Ok(Sources { segments, in_memory })
    }
}

impl Overlay {
    /// The sequence number after the last frame.
    pub(crate) fn end(&self) -> Sequence {
        self.first_frame.plus(self.frames.len())
    }

    fn index_next_frame(&mut self, table: &Table) {
        let frame = &self.frames[self.indexed_frames];
        let mut records = Decoder(frame);
        while let Some((id, change)) = Change::decode(&mut records) {
            let slot = self
                .groups
                .entry(id)
                .or_insert_with(|| table.groups.get(&id).cloned().map(Draft::from));
            match (change, slot) {
                (Change::Remove(tombstone), slot) => {
                    *slot = None;
                    self.tombstones.insert(id, Bytes::copy_from_slice(tombstone));
                }
                (Change::SetState(state), slot) => {
                    slot.get_or_insert_default().group.state = frame.slice_ref(state);
                }
                (_, None) => tracing::warn!(group = %id, "a change to an absent group is ignored"),
                (Change::SetSnapshot(snapshot), Some(draft)) => {
                    draft.group.snapshot = Some(frame.slice_ref(snapshot));
                }
                (Change::Append(index, entry), Some(draft)) => {
                    let location = Location {
                        frame: self.indexed_frames as u32,
                        offset: (frame.len() - records.0.len() - entry.len()) as u32,
                        length: entry.len() as u32,
                    };
                    draft.append(index, location);
                }
                (Change::Truncate(keep_through), Some(draft)) => draft.truncate(keep_through),
                (Change::Compact(through), Some(draft)) => draft.compact(through),
                (Change::Reset(index), Some(draft)) => draft.reset(index),
            }
        }
        self.indexed_frames += 1;
    }
}
