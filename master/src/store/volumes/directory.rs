//! The list of the partitions that have data: the space that holds each, its annexes, and its applied index.
//!
//! The list lives in memory, and each flush stores its changes. A space that it does not name is *dead*.
//! So dropping a partition changes one record, and compaction removes the rest.
//!
//! A space counts as live until the flush that unlists it is durable. If compaction took its records
//! any earlier, a crash would bring back a partition that has its index and lacks its data.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::{io, mem};

use raftstore::{Index, PartitionId};
use serde::{Deserialize, Serialize};

use super::Tree;
use super::annexes::{Annex, Annexes};
use super::census::Census;
use super::records::{SPACE_BYTES, SpaceId};
use super::tree::Batch;
use crate::base::format::{self, versioned};
use crate::store::{Applied, Extent, Meter};

/// What a partition has staged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) space: SpaceId,
    pub(super) index: Index,
    pub(super) tables: UsedTables,
    pub(super) annexes: Annexes,
}

/// A partition's record in the directory, whose key is the partition's id.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Record(Entry, Extent);

versioned!(Record, "record in the store's directory", 1);

/// The tables that a space has ever written to, as one bit each. Reading any other costs nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct UsedTables(u64);

impl UsedTables {
    pub(super) fn add(&mut self, table: u8) {
        self.0 |= Self::bit(table);
    }

    pub(super) fn has(self, table: u8) -> bool {
        self.0 & Self::bit(table) != 0
    }

    fn bit(table: u8) -> u64 {
        1 << (table % 64)
    }
}

/// About how many bytes of the tables have been deleted, and not yet reclaimed. It is stored under the
/// directory's empty key.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Garbage(u64);

versioned!(Garbage, "count of the store's garbage", 1);

/// What has changed in the directory up to the sealing of a memtable.
pub(super) struct Changes {
    /// `None` stands for a partition that has been dropped.
    entries: Vec<(PartitionId, Option<Entry>)>,
    unlisted: Vec<SpaceId>,
    dropped_annexes: Vec<Annex>,
}

impl Changes {
    pub(super) fn has_unlisted(&self) -> bool {
        !self.unlisted.is_empty()
    }
}

/// A live space.
#[derive(Default)]
struct Live {
    /// The index, and the extent, of what has been flushed. The extent moves just before the flush.
    flushed: Applied,
    meter: Option<Arc<Meter>>,
    /// The extent that the meter was last told.
    told: Option<Extent>,
}

impl Live {
    fn tell_meter(&mut self) {
        if let Some(meter) = self.meter.as_ref().filter(|_| self.flushed.index > Index(0))
            && self.told.replace(self.flushed.extent) != self.told
        {
            meter(self.flushed);
        }
    }
}

#[derive(Default)]
pub(super) struct Directory {
    partitions: BTreeMap<PartitionId, Entry>,
    live: BTreeMap<SpaceId, Live>,
    /// The partitions whose entries have changed since the memtable was last sealed.
    changed: BTreeSet<PartitionId>,
    unlisted: Vec<SpaceId>,
    dropped_annexes: Vec<Annex>,
    pub(super) garbage_bytes: u64,
}

impl Directory {
    pub(super) fn load(tree: &Tree) -> io::Result<Self> {
        let mut directory = Self::default();
        for record in tree.range(SpaceId::DIRECTORY.from(&[])) {
            let (key, value) = record?;
            if let Some(id) = key[SPACE_BYTES..].first_chunk() {
                let Record(entry, extent) = format::decode(&value)?;
                let flushed = Applied { index: entry.index, extent };
                directory.live.insert(entry.space, Live { flushed, ..Live::default() });
                entry.annexes.all().for_each(|annex| _ = directory.begin_annex(annex.space));
                directory.partitions.insert(PartitionId(u64::from_be_bytes(*id)), entry);
            } else {
                Garbage(directory.garbage_bytes) = format::decode(&value)?;
            }
        }
        Ok(directory)
    }

    pub(super) fn entry(&self, partition: PartitionId) -> Option<Entry> {
        self.partitions.get(&partition).cloned()
    }

    pub(super) fn durable_index(&self, space: SpaceId) -> Index {
        self.live.get(&space).map_or(Index(0), |live| live.flushed.index)
    }

    pub(super) fn extent(&self, space: SpaceId) -> Extent {
        self.live.get(&space).map(|live| live.flushed.extent).unwrap_or_default()
    }

    /// Gives a space a meter, or takes its meter away.
    pub(super) fn set_meter(&mut self, space: SpaceId, meter: Option<Arc<Meter>>) {
        if let Some(live) = self.live.get_mut(&space) {
            (live.meter, live.told) = (meter, None);
            live.tell_meter();
        }
    }

    /// Returns the entry of an empty space, which is live until it is [abandoned](Self::abandon) or
    /// unlisted.
    pub(super) fn begin(&mut self, space: SpaceId) -> Entry {
        self.live.insert(space, Live::default());
        Entry { space, index: Index(0), tables: UsedTables::default(), annexes: Annexes::default() }
    }

    /// Makes a space live, for as long as its partition's entry has it as an annex.
    pub(super) fn begin_annex(&mut self, space: SpaceId) -> SpaceId {
        self.begin(space).space
    }

    /// Ends the spaces of an entry that was never listed.
    pub(super) fn abandon(&mut self, entry: &Entry) {
        self.end(entry.space);
        entry.annexes.all().for_each(|annex| self.end_annex(annex));
    }

    fn end(&mut self, space: SpaceId) {
        self.garbage_bytes += self.live.remove(&space).map_or(0, |live| live.flushed.extent.bytes);
    }

    fn end_annex(&mut self, annex: Annex) {
        self.garbage_bytes += self.live.remove(&annex.space).map_or(0, |_| annex.bytes);
    }

    /// Notes a stage.
    pub(super) fn list(&mut self, partition: PartitionId, entry: &Entry) {
        if let Some(earlier) = self.partitions.insert(partition, entry.clone()) {
            self.dropped_annexes.extend(earlier.annexes.dropped_by(&entry.annexes));
        }
        self.changed.insert(partition);
    }

    /// Drops partitions, and says whether any was listed.
    pub(super) fn unlist(&mut self, ids: Range<PartitionId>) -> bool {
        let before = self.unlisted.len();
        for (id, entry) in self.partitions.extract_if(ids, |_, _| true) {
            self.changed.insert(id);
            self.unlisted.push(entry.space);
            self.dropped_annexes.extend(entry.annexes.all());
        }
        self.unlisted.len() > before
    }

    /// Whether a partition has been dropped since the memtable was last sealed.
    pub(super) fn has_unlisted(&self) -> bool {
        !self.unlisted.is_empty()
    }

    /// Takes the changes so far. If there are any, the batch has a record, which the one from
    /// [`count`](Self::count) will replace. It keeps the memtable from being empty.
    pub(super) fn seal(&mut self) -> (Changes, Batch) {
        let entries = mem::take(&mut self.changed).into_iter().map(|id| (id, self.entry(id)));
        let changes = Changes {
            entries: entries.collect(),
            unlisted: mem::take(&mut self.unlisted),
            dropped_annexes: mem::take(&mut self.dropped_annexes),
        };
        let placeholder = changes.entries.first().map(|_| (SpaceId::DIRECTORY.key(&[]), None));
        (changes, placeholder.into_iter().collect())
    }

    /// Takes the new extents of a sealed memtable, and returns the records that must be flushed with it.
    pub(super) fn count(&mut self, changes: &Changes, census: &Census) -> Batch {
        for (space, extent) in &census.extents {
            self.live.get_mut(space).into_iter().for_each(|live| live.flushed.extent = *extent);
        }
        let unlisted_bytes = changes.unlisted.iter().map(|&it| self.extent(it).bytes);
        let dropped_bytes: u64 =
            unlisted_bytes.chain(changes.dropped_annexes.iter().map(|it| it.bytes)).sum();
        let garbage = Garbage(self.garbage_bytes + census.deleted_bytes + dropped_bytes);
        let records = changes.entries.iter().map(|(id, entry)| {
            let record =
                entry.as_ref().map(|it| format::encode(&Record(it.clone(), self.extent(it.space))));
            (SpaceId::DIRECTORY.key(&[&id.0.to_be_bytes()]), record.map(Into::into))
        });
        records
            .chain([(SpaceId::DIRECTORY.key(&[]), Some(format::encode(&garbage).into()))])
            .collect()
    }

    /// Notes that sealed changes are durable.
    pub(super) fn confirm(&mut self, changes: Changes, census: &Census) {
        changes.unlisted.into_iter().for_each(|space| self.end(space));
        changes.dropped_annexes.into_iter().for_each(|annex| self.end_annex(annex));
        for entry in changes.entries.into_iter().filter_map(|(_, entry)| entry) {
            if let Some(live) = self.live.get_mut(&entry.space) {
                live.flushed.index = entry.index;
                live.tell_meter();
            }
        }
        self.garbage_bytes += census.deleted_bytes;
    }

    /// Whether all spaces from `first` to `last` are dead.
    pub(super) fn are_dead(&self, first: SpaceId, last: SpaceId) -> bool {
        first != SpaceId::DIRECTORY && self.live.range(first..=last).next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Period;

    #[test]
    fn the_bytes_are_pinned() {
        let applied = Applied { index: Index(300), extent: Extent { records: 4, bytes: 5 } };
        format::assert_pinned(applied, b"\x01\xac\x02\x04\x05");
        let mut annexes = Annexes::default();
        annexes.admit(Period(6), 8, || SpaceId(7));
        let entry =
            Entry { space: SpaceId(9), index: applied.index, tables: UsedTables(2), annexes };
        format::assert_pinned(
            Record(entry, applied.extent),
            b"\x01\x09\xac\x02\x02\x01\x06\x07\x08\x04\x05",
        );
        format::assert_pinned(Garbage(7), b"\x01\x07");
    }

    #[test]
    fn a_space_is_dead_only_once_its_removal_is_durable() {
        let (mut directory, id, space) = (Directory::default(), PartitionId(2), SpaceId(9));
        let entry = directory.begin(space);
        directory.list(id, &entry);
        let (listing, _) = directory.seal();
        assert!(directory.unlist(id..PartitionId(3)));
        directory.confirm(listing, &Census::default());
        let (removal, _) = directory.seal();
        assert!(!directory.are_dead(space, space));
        directory.confirm(removal, &Census::default());
        assert!(directory.are_dead(space, space));
    }

    #[test]
    fn an_annex_is_dead_only_once_an_entry_without_it_is_durable() {
        let (mut directory, id, annex) = (Directory::default(), PartitionId(2), SpaceId(99));
        let mut entry = directory.begin(SpaceId(9));
        entry.annexes.admit(Period(0), 5, || directory.begin_annex(annex));
        directory.list(id, &entry);
        let (listing, _) = directory.seal();
        entry.annexes.remove(Period(0));
        directory.list(id, &entry);
        directory.confirm(listing, &Census::default());
        let (removal, _) = directory.seal();
        assert!(!directory.are_dead(annex, annex));
        directory.confirm(removal, &Census::default());
        assert_eq!((directory.are_dead(annex, annex), directory.garbage_bytes), (true, 5));
    }
}
