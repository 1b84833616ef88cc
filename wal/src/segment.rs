//! Segment files, each a run of one group's entries, and the bounded cache of their mappings.
//!
//! A file is allocated in full before it is mapped. Bytes below the `end` that a checkpoint has
//! published never change, and bytes above it are garbage. A record's checksum covers its group
//! and index, so an entry cannot be served from the wrong place.

use std::ops::{ControlFlow, RangeInclusive};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::batch::Parts;
use crate::codec::{Decoder, Encode, STAMP_BYTES};
use crate::fs::{Mapping, NamedFolder};
use crate::{Error, GroupId, Index};

const MAGIC: &[u8; 8] = b"RSWALSEG";
pub(crate) const EXTENSION: &str = ".segment";
/// The stamp, the group and the first index written.
pub(crate) const HEADER_BYTES: usize = STAMP_BYTES + 16;
/// A length and a checksum precede each entry.
pub(crate) const RECORD_OVERHEAD: usize = 8;

/// Describes one segment file and the entries in it. `first` may be below the group's compaction point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Segment {
    /// The number in the file's name. It is unique in the log, and rises along a group's segments.
    pub(crate) serial: u64,
    pub(crate) capacity: usize,
    /// The offset of the record of entry `first`.
    pub(crate) start: usize,
    /// The offset after the last record written.
    pub(crate) end: usize,
    pub(crate) first: Index,
    pub(crate) last: Index,
    /// Truncated records lie between `last` and `end`, so nothing more can be appended.
    pub(crate) is_sealed: bool,
}

impl Segment {
    pub(crate) fn file_name(&self, group: GroupId) -> String {
        format!("{group}-{}{EXTENSION}", self.serial)
    }

    /// How many more bytes can be appended.
    pub(crate) fn room(&self) -> usize {
        if self.is_sealed { 0 } else { self.capacity - self.end }
    }

    /// Estimates the size of the records after `compacted`, by taking all records to be of one size.
    pub(crate) fn live_bytes(&self, compacted: Index) -> usize {
        let entries = self.last.0 - self.first.0 + 1;
        let live = entries.min(self.last.0 - compacted.0);
        ((self.end - self.start) as u64 * live / entries) as usize
    }

    /// Truncates the segment after `last`, which must be one of its entries.
    pub(crate) fn seal(&mut self, last: Index) {
        self.last = last;
        self.is_sealed = true;
    }
}

/// Adds an entry to `records` as a segment stores it: its length, its checksum and its bytes.
pub(crate) fn encode_record(
    records: &mut Vec<u8>,
    group: GroupId,
    index: Index,
    entry: &Parts<'_>,
) {
    let start = records.len();
    records.extend_from_slice(&[0; RECORD_OVERHEAD]);
    entry.iter().for_each(|part| records.extend_from_slice(part));
    let (header, entry) = records[start..].split_at_mut(RECORD_OVERHEAD);
    header[..4].copy_from_slice(&(entry.len() as u32).to_le_bytes());
    header[4..].copy_from_slice(&checksum(group, index, entry).to_le_bytes());
}

fn checksum(group: GroupId, index: Index, entry: &[u8]) -> u32 {
    // The checksum of an empty entry is the seed itself. The seed is therefore made odd, or zeroed
    // bytes could pass for the record of an empty entry.
    let place = (group.0 as u32).rotate_left(16) ^ index.0 as u32;
    let mut hasher = crc32fast::Hasher::new_with_initial(place << 1 | 1);
    hasher.update(entry);
    hasher.finalize()
}

/// The folder of segment files, with a cache of their mappings.
pub(crate) struct Segments {
    pub(crate) folder: NamedFolder,
    /// The cached mappings, by serial number. The lock is held while a file is opened or unlinked, so
    /// that the cache never gains a mapping of a file that is gone.
    mappings: Mutex<FxHashMap<u64, Arc<dyn Mapping>>>,
    max_mappings: usize,
}

impl Segments {
    pub(crate) fn new(folder: NamedFolder, max_mappings: usize) -> Self {
        Self { folder, mappings: Mutex::default(), max_mappings }
    }

    /// Makes the file for `segment`, with its header. Nothing is synced.
    pub(crate) fn create(
        &self,
        group: GroupId,
        segment: &Segment,
    ) -> Result<Arc<dyn Mapping>, Error> {
        let file = self.folder.create(&segment.file_name(group))?;
        file.allocate(segment.capacity as u64)?;
        let mapping = Arc::<dyn Mapping>::from(file.map()?);
        let mut header = Vec::with_capacity(HEADER_BYTES);
        header.put_stamp(MAGIC);
        header.extend_from_slice(&group.0.to_le_bytes());
        header.extend_from_slice(&segment.first.0.to_le_bytes());
        mapping.write(0, &header);
        self.remember(&mut self.mappings.lock(), segment, &mapping);
        Ok(mapping)
    }

    /// Returns the segment's mapping. If none is cached, this opens the file and checks its header.
    pub(crate) fn map(&self, group: GroupId, segment: &Segment) -> Result<Arc<dyn Mapping>, Error> {
        let mut mappings = self.mappings.lock();
        if let Some(mapping) = mappings.get(&segment.serial) {
            return Ok(mapping.clone());
        }
        let file = self.folder.open(&segment.file_name(group), segment.capacity as u64)?;
        let header = file.read(0, HEADER_BYTES)?;
        let mut fields = Decoder(&header);
        fields.stamp(MAGIC, file.path())?;
        if fields.fixed_u64() != Some(group.0) {
            let problem = "the header names another group";
            return Err(Error::damaged(file.path(), STAMP_BYTES as u64, problem));
        }
        let mapping = Arc::from(file.map()?);
        self.remember(&mut mappings, segment, &mapping);
        Ok(mapping)
    }

    /// Caches a mapping, and evicts an arbitrary one if the cache is full. Checkpoints visit the groups
    /// in a cycle, so a cache that evicted the least recently used would never hit. Evicting the hash
    /// table's first key leaves most of the cache in place.
    fn remember(
        &self,
        mappings: &mut FxHashMap<u64, Arc<dyn Mapping>>,
        segment: &Segment,
        mapping: &Arc<dyn Mapping>,
    ) {
        if mappings.len() >= self.max_mappings
            && let Some(&victim) = mappings.keys().next()
        {
            mappings.remove(&victim);
        }
        mappings.insert(segment.serial, mapping.clone());
    }

    /// Drops the cached mapping, so that the next use opens the file again.
    pub(crate) fn forget(&self, segment: &Segment) {
        self.mappings.lock().remove(&segment.serial);
    }

    /// Unlinks the segment's file, and drops its cached mapping.
    pub(crate) fn discard(&self, group: GroupId, segment: &Segment) {
        let mut mappings = self.mappings.lock();
        let mapping = mappings.remove(&segment.serial);
        self.folder.discard(&segment.file_name(group));
        drop(mappings);
        // Dropping the last reference frees the file's pages and blocks. The lock is released first, so
        // that readers do not wait for that.
        drop(mapping);
    }

    /// Copies each entry of `segment` in `wanted`, verifies its checksum and passes it to `take`. Stops
    /// early if `take` breaks.
    pub(crate) fn read(
        &self,
        group: GroupId,
        segment: &Segment,
        wanted: RangeInclusive<Index>,
        mut take: impl FnMut(Bytes) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, Error> {
        let damaged = |offset: usize, problem| {
            Error::damaged(&self.folder.path_of(&segment.file_name(group)), offset as u64, problem)
        };
        let mapping = self.map(group, segment)?;
        mapping.prefetch(segment.start, segment.end - segment.start);
        let mut offset = segment.start;
        for index in (segment.first.0..=segment.last.min(*wanted.end()).0).map(Index) {
            let overrun = || damaged(offset, "a record runs past the end of the segment");
            let room = (segment.end - offset).checked_sub(RECORD_OVERHEAD).ok_or_else(overrun)?;
            let mut prefix = [[0; 4]; 2];
            mapping.read(offset, prefix.as_flattened_mut());
            let [length, expected] = prefix.map(u32::from_le_bytes);
            let length = length as usize;
            if length > room {
                return Err(overrun());
            }
            if wanted.contains(&index) {
                let mut entry = vec![0; length];
                mapping.read(offset + RECORD_OVERHEAD, &mut entry);
                if checksum(group, index, &entry) != expected {
                    return Err(damaged(offset, "an entry's checksum does not match"));
                }
                if take(entry.into()).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            offset += RECORD_OVERHEAD + length;
        }
        Ok(ControlFlow::Continue(()))
    }
}
