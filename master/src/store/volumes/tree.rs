//! The LSM tree as an ordered map with atomic batches, and the single steps of its upkeep.
//!
//! `lsm-tree` leaves two things to its user. Every write needs a *sequence number*, which orders it.
//! And the tree keeps each earlier *version*, which is a set of tables and memtables, until it is told
//! that no reader will ask for it. A reader here asks only for the present, and then holds its version
//! by itself. So a snapshot that is read for minutes keeps just the version that it began with.

use std::io;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use lsm_tree::compaction::{Leveled, PullDown};
use lsm_tree::config::{CompressionPolicy, PinningPolicy};
use lsm_tree::table::filter::standard_bloom::Builder as Bloom;
use lsm_tree::{
    AbstractTree, AnyTree, Cache, CompressionType, Config, DescriptorTable, Guard, InternalValue,
    KvPair, Memtable, SeqNo, SequenceNumberCounter, Slice, TableId, ValueType,
};
use parking_lot::RwLock;

use super::files;
use super::postponed::Postponed;
use super::records::{Key, SpaceId};
use super::watcher::{Interruption, Watcher, Watching};
use crate::store::Health;
use crate::store::health::damaged;

/// The size of the tables that compaction writes. A merge takes in about ten, and should end in seconds.
const TABLE_BYTES: u64 = 32 << 20;
/// How many flushed tables gather in level 0 before they are merged.
pub(super) const FLUSHED_TABLES: u8 = 8;
/// A flushed table of this size counts in full towards a merge. A merge rewrites all of level 1, so to merge
/// much less than that at a time would rewrite it too often.
const FULL_TABLE_BYTES: u64 = 24 << 20;
/// How many more tables may gather if they are smaller. Each is one more place for a read to look.
const SPARE_TABLES: usize = 16;
/// The most tables that are kept open. The others are opened when they are read.
const OPEN_TABLES: usize = 512;

/// The changes of one atomic batch, by full key. `None` is a removal, and no key comes twice.
pub(super) type Batch = Vec<(Key, Option<Slice>)>;

/// A way of merging tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Merge {
    /// One step of leveled compaction, if a level is over its size.
    Leveled,
    /// The same, for the levels after level 0.
    Deeper,
    /// Merges the flushed tables with each other.
    Flushed,
    /// One step that moves tables towards the last level, whatever the levels' sizes.
    Downward,
    /// Merges all tables, which leaves nothing but live records.
    Everything,
}

/// The size of level 0, where flushed tables arrive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flushed {
    pub(super) tables: usize,
    pub(super) bytes: u64,
}

impl Flushed {
    /// How many tables these count as, for deciding whether a merge is due or late.
    pub(super) fn backlog(self) -> usize {
        let full_tables = (self.bytes / FULL_TABLE_BYTES) as usize;
        full_tables.clamp(self.tables.saturating_sub(SPARE_TABLES), self.tables)
    }
}

/// A memtable that takes no more writes, and has yet to be flushed.
pub(super) struct Sealed {
    memtable: Arc<Memtable>,
    /// A sequence number between those of this memtable and those of the next.
    number: SeqNo,
}

impl Sealed {
    pub(super) fn bytes(&self) -> u64 {
        self.memtable.size()
    }

    /// The last change to each key outside the directory, in order of key. `None` is a removal.
    pub(super) fn changes(&self) -> impl Iterator<Item = (Slice, Option<Slice>)> {
        let latest =
            self.memtable.iter().dedup_by(|newer, older| newer.key.user_key == older.key.user_key);
        latest
            .skip_while(|it| SpaceId::of(&it.key.user_key) == SpaceId::DIRECTORY)
            .map(|it| (it.is_tombstone(), it.key.user_key, it.value))
            .map(|(is_removal, key, value)| (key, (!is_removal).then_some(value)))
    }
}

pub(super) struct Tree {
    tree: AnyTree,
    folder: Arc<Path>,
    sequence: SequenceNumberCounter,
    /// Held shared while a batch is inserted or a reader picks its version. Sealing the memtable holds
    /// it exclusively, so no batch is ever divided between two tables.
    gate: RwLock<()>,
    /// These count as part of the memtable, and are sealed with it.
    postponed: Postponed,
    health: Arc<Health>,
}

impl Tree {
    /// Opens the tree in `folder`, or creates one. `watcher` sees every record that is merged.
    pub(super) fn open(
        folder: &Path,
        cache_bytes: u64,
        watcher: &Arc<Watcher>,
        health: Arc<Health>,
    ) -> io::Result<Self> {
        files::check(folder)?;
        let sequence = SequenceNumberCounter::default();
        // Only level 0 keeps its indexes and filters in memory. Those of the other levels are cut into
        // blocks and go through the cache, so that memory does not grow with the data.
        let (pinned, cut) = (PinningPolicy::new([true, false]), PinningPolicy::new([false, true]));
        // The first levels are rewritten often and hold under 3 GiB, so compressing them would not pay.
        let (plain, compressed) = (CompressionType::None, CompressionType::Lz4);
        let watching = Watching(AssertUnwindSafe(Arc::clone(watcher)));
        let tree = Config::new(folder, sequence.clone(), SequenceNumberCounter::default())
            .use_cache(Cache::with_capacity_bytes(cache_bytes).into())
            .use_descriptor_table(Some(DescriptorTable::new(OPEN_TABLES).into()))
            .filter_block_pinning_policy(pinned.clone())
            .index_block_pinning_policy(pinned)
            .filter_block_partitioning_policy(cut.clone())
            .index_block_partitioning_policy(cut)
            .data_block_compression_policy(CompressionPolicy::new([
                plain, plain, plain, compressed,
            ]))
            .with_compaction_filter_factory(Some(Arc::new(watching)))
            .open()
            .map_err(|error| convert(folder, error))?;
        sequence.set(tree.get_highest_seqno().unwrap_or(0) + 1);
        let (gate, postponed) = Default::default();
        Ok(Self { tree, folder: folder.into(), sequence, gate, postponed, health })
    }

    /// An id that no record in the tree has. It is a sequence number, and the records of a space are
    /// written with later ones. So while any of them remains, even a reopened tree counts on from above.
    pub(super) fn unused_space(&self) -> SpaceId {
        SpaceId(self.sequence.next())
    }

    pub(super) fn get(&self, key: &[u8]) -> io::Result<Option<Slice>> {
        self.postponed.get(key).map_or_else(|| self.checked(self.tree.get(key, SeqNo::MAX)), Ok)
    }

    /// The records in a `range` of one space, as they are now. Later writes do not change what it yields.
    pub(super) fn range(
        &self,
        range: Range<Key>,
    ) -> impl DoubleEndedIterator<Item = io::Result<KvPair>> + Send + use<> {
        let (folder, health) = (Arc::clone(&self.folder), Arc::clone(&self.health));
        let _gate = self.gate.read();
        self.insert_postponed(SpaceId::of(&range.start));
        self.tree.range(range, self.sequence.get(), None).map(move |record| {
            health.watch(record.into_inner().map_err(|error| convert(&folder, error)))
        })
    }

    /// Inserts a batch into the memtable. `alongside` runs before the memtable can be sealed.
    pub(super) fn write<T>(&self, batch: Batch, alongside: impl FnOnce() -> T) -> T {
        let _gate = self.gate.read();
        self.postponed.add(batch);
        alongside()
    }

    /// Ends the memtable with the batch that `alongside` gives, and starts a new one. No write runs
    /// meanwhile. An empty memtable is not sealed.
    pub(super) fn seal<T>(&self, alongside: impl FnOnce() -> (T, Batch)) -> (T, Option<Sealed>) {
        // This is done twice, so that little is left to do while writes are stopped.
        let insert_all =
            || self.postponed.spaces().into_iter().for_each(|it| self.insert_postponed(it));
        let shared = self.gate.read();
        insert_all();
        drop(shared);
        let _gate = self.gate.write();
        let (result, last) = alongside();
        self.postponed.add(last);
        insert_all();
        let number = self.sequence.next();
        (result, self.tree.rotate_memtable().map(|memtable| Sealed { memtable, number }))
    }

    /// Moves a space's postponed changes into the memtable. The caller holds the gate.
    fn insert_postponed(&self, space: SpaceId) {
        self.postponed.drain(space, |changes| {
            let number = self.sequence.next();
            for (key, change) in changes {
                match change {
                    Some(value) => self.tree.insert(key, value, number),
                    None => self.tree.remove(key, number),
                };
            }
        });
    }

    /// Returns a function that reads a key from the tables alone, as if there were no memtable. The caller knows that
    /// the tables in `without` lack its keys.
    pub(super) fn flushed_records(
        &self,
        without: &[TableId],
    ) -> impl Fn(&[u8]) -> io::Result<Option<Slice>> + use<'_> {
        let version = self.tree.current_version();
        let runs = version.iter_levels().flat_map(|it| it.iter());
        let runs = runs.filter(|run| run.iter().any(|table| !without.contains(&table.id())));
        let runs = runs.cloned().collect_vec();
        move |key| {
            let hash = Bloom::get_hash(key);
            for table in runs.iter().filter_map(|run| run.get_for_key(key)) {
                if let Some(found) = self.checked(table.get(key, SeqNo::MAX, hash))? {
                    return Ok((!found.is_tombstone()).then_some(found.value));
                }
            }
            Ok(None)
        }
    }

    /// Adds `last` to the sealed memtable, and durably writes that out. Returns the new tables.
    pub(super) fn flush(
        &self,
        Sealed { memtable, number }: Sealed,
        last: Batch,
    ) -> io::Result<Vec<TableId>> {
        for (key, value) in last {
            memtable.insert(match value {
                Some(value) => {
                    InternalValue::from_components(&key[..], value, number, ValueType::Value)
                }
                None => InternalValue::new_tombstone(&key[..], number),
            });
        }
        // While this lock is held, nothing else adds a table to level 0.
        let lock = self.tree.get_flush_lock();
        let before = self.unmerged_tables();
        self.checked(self.tree.flush(&lock, self.present()))?;
        let added = self.unmerged_tables().into_iter().filter(|it| !before.contains(it)).collect();
        drop(lock);
        self.forget_versions().map(|()| added)
    }

    /// The tables in level 0.
    pub(super) fn unmerged_tables(&self) -> Vec<TableId> {
        self.tree.current_version().l0().list_ids().into_iter().collect()
    }

    /// Merges tables, and says whether the tree has changed meanwhile. Only one merge may run at a time.
    /// The inner error says that it was interrupted, which has changed nothing.
    pub(super) fn merge(&self, merge: Merge) -> io::Result<Result<bool, Interruption>> {
        let (version, first_table) = (self.tree.current_version().id(), self.tree.next_table_id());
        let leveled = |tables, table_bytes| {
            let strategy = Leveled::default().with_table_target_size(table_bytes);
            self.tree.compact(Arc::new(strategy.with_l0_threshold(tables)), self.present())
        };
        // The sizes of all levels are multiples of level 0's threshold times the size of a table.
        let merged = match merge {
            Merge::Leveled => leveled(FLUSHED_TABLES, TABLE_BYTES),
            Merge::Deeper => {
                let unreached = u8::try_from(self.flushed().tables + 1).unwrap_or(u8::MAX);
                leveled(unreached, TABLE_BYTES * u64::from(FLUSHED_TABLES) / u64::from(unreached))
            }
            // Now every level is too large.
            Merge::Downward => leveled(0, TABLE_BYTES),
            Merge::Everything => self.tree.major_compact(TABLE_BYTES, self.present()),
            Merge::Flushed => {
                // The result counts as level 0's newest table, so no flush may come in between.
                let _no_flush = self.tree.get_flush_lock();
                self.tree.compact(Arc::new(PullDown(0, 0)), self.present())
            }
        };
        if let Some(interruption) = merged.as_ref().err().and_then(Interruption::of)
            && self.remove_unfinished(first_table)?
        {
            return Ok(Err(interruption));
        }
        self.checked(merged)?;
        self.forget_versions()?;
        Ok(Ok(self.tree.current_version().id() != version))
    }

    /// Deletes the tables that an interrupted merge had written. The tree would do so only when it is
    /// next opened. Returns false, and deletes nothing, if the merge had already named them on the disk.
    fn remove_unfinished(&self, first_table: u64) -> io::Result<bool> {
        let _no_flush = self.tree.get_flush_lock();
        let version = self.tree.current_version();
        if files::stored_version(&self.folder)? != Some(version.id()) {
            return Ok(false);
        }
        let in_use = version.iter_tables().map(|it| it.id()).collect_vec();
        for table in (first_table..self.tree.next_table_id()).filter(|id| !in_use.contains(id)) {
            files::remove_table(&self.folder, table)?;
        }
        Ok(true)
    }

    /// Deletes the tables whose first and last spaces `are_dead` accepts, which needs no disk space.
    pub(super) fn drop_tables(
        &self,
        are_dead: impl Fn(SpaceId, SpaceId) -> bool,
    ) -> io::Result<()> {
        let spaces = |table: &lsm_tree::Table| {
            let keys = &table.metadata.key_range;
            (SpaceId::of(keys.min()), SpaceId::of(keys.max()))
        };
        let spans = self.tree.current_version().iter_tables().map(spaces).collect_vec();
        let spans = spans.into_iter().unique_by(|(first, last)| (first.0, last.0));
        for (first, last) in spans.filter(|&(first, last)| are_dead(first, last)) {
            // A new space may have its id between the two, and must not be flushed after this look.
            let _no_flush = self.tree.get_flush_lock();
            if are_dead(first, last) {
                self.checked(self.tree.drop_range(first.key(&[])..last.from(&[]).end))?;
            }
        }
        self.forget_versions()
    }

    pub(super) fn flushed(&self) -> Flushed {
        let version = self.tree.current_version();
        Flushed { tables: version.l0().table_count(), bytes: version.l0().size() }
    }

    /// About how many bytes the marks of removed keys take, above the last level.
    pub(super) fn tombstone_bytes(&self) -> u64 {
        let version = self.tree.current_version();
        let upper = version.iter_levels().take(version.level_count() - 1);
        let tables = upper.flat_map(|level| level.iter()).flat_map(|run| run.iter());
        let bytes = |table: &lsm_tree::Table| {
            let sample_key = table.metadata.key_range.max().len() as u64;
            table.metadata.file_size.min(table.tombstone_count() * (sample_key + 16))
        };
        tables.map(bytes).sum()
    }

    pub(super) fn disk_bytes(&self) -> u64 {
        self.tree.disk_space()
    }

    /// A sequence number below which no reader will pick a version any more.
    fn present(&self) -> SeqNo {
        let _gate = self.gate.write();
        self.sequence.get()
    }

    /// Lets go of earlier versions, which frees their memtables and deletes their tables.
    fn forget_versions(&self) -> io::Result<()> {
        let present = self.present();
        self.checked(self.tree.get_version_history_lock().maintenance(&self.folder, present))
    }

    /// Fails the store on any error of the tree, since all partitions share its files.
    fn checked<T>(&self, result: lsm_tree::Result<T>) -> io::Result<T> {
        self.health.watch(result.map_err(|error| convert(&self.folder, error)))
    }
}

fn convert(folder: &Path, error: lsm_tree::Error) -> io::Error {
    use io::ErrorKind::{NotFound, UnexpectedEof};
    match error {
        lsm_tree::Error::Io(error) if !matches!(error.kind(), NotFound | UnexpectedEof) => error,
        error => damaged(folder, format!("a table is damaged or missing: {error:?}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_tables_count_by_their_bytes_until_there_are_many() {
        let backlog = |(tables, mib): (usize, u64)| Flushed { tables, bytes: mib << 20 }.backlog();
        assert_eq!(
            [(8, 400), (8, 96), (16, 192), (24, 24), (40, 24)].map(backlog),
            [8, 4, 8, 8, 24]
        );
    }
}
