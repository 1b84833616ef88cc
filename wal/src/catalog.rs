//! The in-memory view of what the log holds: the last checkpoint's [`Table`], under an [`Overlay`] of
//! the frames that have been written since.
//!
//! The journal thread only queues each durable frame here, and the next thread that looks at the
//! catalog indexes it. A checkpoint works from a copy of the overlay, so it holds no lock that a reader
//! needs. Afterwards the overlay is rebuilt from the frames that the checkpoint did not cover.

use std::mem;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};
use indexmap::IndexMap;
use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::batch::Change;
use crate::codec::Decoder;
use crate::group::DirtyGroup;
use crate::ids::Sequence;
use crate::journal::index::{Frame, Link, Location};
use crate::segment::Segment;
use crate::table::{Delta, Table};
use crate::{Error, GroupId, GroupInfo, Index, ReadError};

/// The frames after the last checkpoint, and their effect.
#[derive(Clone, Default)]
pub(crate) struct Overlay {
    first_frame: Sequence,
    pub(crate) frames: Vec<Arc<Frame>>,
    /// The records of the frames that follow `frames`, and that have not been indexed yet.
    unindexed: Vec<Bytes>,
    /// The groups that the frames have changed, with `None` for one that was removed. They are in the
    /// order of their first change, so copying and freeing them walks through memory in order.
    pub(crate) groups: IndexMap<GroupId, Option<DirtyGroup>, FxBuildHasher>,
    pub(crate) tombstones: FxHashMap<GroupId, Bytes>,
    /// How many times the frames set a group's state.
    pub(crate) states: usize,
    /// Set only in a checkpoint's copy. That copy omits what later frames have made obsolete, so its
    /// groups are correct only once all frames before this one have been replayed.
    pub(crate) relies_on: Sequence,
}

/// Where a range of entries lay at one instant: first in segments, then in memory.
pub(crate) struct Sources {
    pub(crate) segments: Vec<Segment>,
    pub(crate) in_memory: Vec<Bytes>,
}

/// Answers which groups exist and where their entries lie, without touching the disk.
pub(crate) struct Catalog {
    /// The queue of durable frames that have not reached the overlay yet.
    arrivals: (Sender<Bytes>, Receiver<Bytes>),
    /// A thread that needs both locks takes this one before `table`.
    overlay: Mutex<Overlay>,
    /// The last checkpoint. Only the checkpoint in progress writes to it.
    table: RwLock<Table>,
}

impl Catalog {
    pub(crate) fn new(table: Table, first_frame: Sequence, frames: Vec<Bytes>) -> Self {
        Self {
            arrivals: crossbeam_channel::unbounded(),
            overlay: Mutex::new(Overlay { first_frame, unindexed: frames, ..Overlay::default() }),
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
        for records in
            mem::take(&mut overlay.unindexed).into_iter().chain(self.arrivals.1.try_iter())
        {
            overlay.index(records, &self.table.read());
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
        delta.groups.into_iter().for_each(|(id, group)| table.set(id, group));
        table.tombstones.extend(delta.tombstones);
        let later = Overlay {
            first_frame: overlay.first_frame.plus(covered),
            unindexed: overlay.frames[covered..].iter().map(|it| it.records.clone()).collect(),
            ..Overlay::default()
        };
        let old = mem::replace(&mut *overlay, later);
        // Freeing the frames takes a while, and needs no lock.
        drop((table, overlay));
        drop(old);
    }

    pub(crate) fn groups(&self) -> Vec<GroupId> {
        let (overlay, table) = (self.overlay(), self.table());
        let unchanged =
            table.iter().map(|(id, _)| id).filter(|id| !overlay.groups.contains_key(id));
        let changed = overlay.groups.iter().filter_map(|(id, dirty)| dirty.as_ref().and(Some(*id)));
        let mut ids: Vec<_> = unchanged.chain(changed).collect();
        ids.sort_unstable();
        ids
    }

    pub(crate) fn group(&self, id: GroupId) -> Option<GroupInfo> {
        let overlay = self.overlay();
        match overlay.groups.get(&id) {
            Some(dirty) => dirty.as_ref().map(|dirty| dirty.info(&overlay.frames)),
            None => self.table().get(id).map(|group| group.info()),
        }
    }

    pub(crate) fn tombstone(&self, id: GroupId) -> Option<Bytes> {
        let overlay = self.overlay();
        overlay.tombstones.get(&id).cloned().or_else(|| self.table().tombstones.get(&id).cloned())
    }

    /// Finds the entries in `wanted`. Those in memory are copied, until their total has passed
    /// `max_bytes`.
    pub(crate) fn locate(
        &self,
        id: GroupId,
        wanted: RangeInclusive<Index>,
        max_bytes: usize,
    ) -> Result<Sources, ReadError> {
        let (from, through) = (*wanted.start(), *wanted.end());
        let (overlay, table) = (self.overlay(), self.table());
        let stored;
        let (group, dirty) = match overlay.groups.get(&id) {
            Some(dirty) => (dirty.as_ref().map(|dirty| &dirty.group), dirty.as_ref()),
            None => {
                stored = table.get(id);
                (stored.as_ref(), None)
            }
        };
        let group = group.ok_or(ReadError::Unavailable)?;
        if let Some(index) = group.out_of_order {
            return Err(ReadError::Damaged(Error::OutOfOrder { group: id, index }));
        }
        if from <= group.compacted || from > group.last.min(through) {
            return Err(ReadError::Unavailable);
        }

        let skipped = (from.0 - 1).saturating_sub(group.before_tail().0) as usize;
        let tail = group.tail_entries().skip(skipped).map(|entry| [entry, &[]]);
        let recent =
            dirty.into_iter().flat_map(|dirty| dirty.recent(&overlay.frames, wanted.clone()));
        let count = through.0.saturating_sub(group.before_tail().0.max(from.0 - 1));
        let mut bytes = 0;
        let in_memory = tail
            .chain(recent)
            .take(count.try_into().unwrap_or(usize::MAX))
            .take_while(|entry| {
                let had_room = bytes <= max_bytes;
                bytes += entry[0].len() + entry[1].len();
                had_room
            })
            .map(|entry| entry.concat().into())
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

    /// Drops from a checkpoint's copy of the overlay whatever has become obsolete since the copy was
    /// made. `later` is the live overlay.
    pub(crate) fn drop_obsolete(&mut self, later: &Self) {
        self.relies_on = later.end();
        for ((id, dirty), (later_id, later)) in self.groups.iter_mut().zip(&later.groups) {
            assert_eq!(id, later_id, "between two checkpoints an overlay only gains groups");
            if let (Some(dirty), Some(later)) = (dirty, later) {
                dirty.drop_obsolete(later);
            }
        }
    }

    /// Applies a frame's records to the groups, and notes where each appended entry lies.
    fn index(&mut self, frame: Bytes, table: &Table) {
        let mut links = Vec::new();
        let mut records = Decoder(&frame);
        loop {
            let offset = (frame.len() - records.0.len()) as u32;
            let Some((id, change)) = Change::decode(&mut records) else {
                break;
            };
            let slot = self.groups.entry(id).or_insert_with(|| table.get(id).map(DirtyGroup::from));
            match (change, slot) {
                (Change::Remove(tombstone), slot) => {
                    *slot = None;
                    self.tombstones.insert(id, Bytes::copy_from_slice(tombstone));
                }
                (Change::SetState(state), slot) => {
                    self.states += 1;
                    slot.get_or_insert_default().group.state = frame.slice_ref(state);
                }
                (_, None) => tracing::warn!(group = %id, "a change to an absent group is ignored"),
                (Change::SetSnapshot(snapshot), Some(dirty)) => {
                    dirty.group.snapshot = Some(frame.slice_ref(snapshot));
                }
                (Change::Append(first, entries), Some(dirty)) => {
                    let location =
                        Location { frame: self.frames.len() as u32, link: links.len() as u32 };
                    let previous = dirty.append(first, entries.count(), location);
                    links.extend(previous.map(|previous| Link { first, previous, offset }));
                }
                (Change::Truncate(keep_through), Some(dirty)) => dirty.truncate(keep_through),
                (Change::Compact(through), Some(dirty)) => dirty.compact(through),
                (Change::Reset(index), Some(dirty)) => dirty.reset(index),
            }
        }
        self.frames.push(Arc::new(Frame { records: frame, links }));
    }
}
