//! One partition's share of the tree: what an on-disk state machine is built on.
//!
//! A change is readable at once. It enters the tree with the next stage, in one batch with that stage's
//! index and receipts. A space that has never been staged is not in the directory, so a crash in the
//! middle of a restore leaves the partition empty.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::mem;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};
use raftstore::{Bytes, Index, PartitionId, ReceiptChange, Snapshot};

use tokio::sync::OwnedSemaphorePermit;

use super::annexes::period_of;
use super::directory::Entry;
use super::records::{Key, SPACE_BYTES, Stored, long_value_key};
use super::throttle::Lag;
use super::tree::Batch;
use super::{Engine, Volumes};
use crate::base::format::{self, FormatError};
use crate::store::table::{FIRST_STATE_TABLE, receipt_record};
use crate::store::{Direction, Meter, Period, Table, snapshot};

/// A bulk load holds about this much in memory.
const LOAD_BATCH_BYTES: usize = 1 << 20;
/// The memory that a change takes in the memtable beyond its key and value.
const CHANGE_OVERHEAD_BYTES: usize = 96;
/// This much staged in one partition starts a flush, which runs while commands go on. Otherwise the
/// log would reach `--compact-after`, by default 16 MiB, and the partition would have to wait for one.
const HURRYING_BYTES: u64 = 12 << 20;

/// Memory that the store has lent to a state machine, until this is dropped.
pub(crate) struct Loan {
    _bytes: OwnedSemaphorePermit,
}

/// How many bytes of keys and values have been staged since a durable index was reached.
#[derive(Clone, Copy, Default)]
struct Unflushed {
    since: Index,
    bytes: u64,
}

/// One partition's tables in the store.
pub(crate) struct Space {
    volumes: Arc<Volumes>,
    partition: PartitionId,
    /// What the tree holds of this space.
    entry: Entry,
    /// The changes that are not in the tree yet, by full key. `None` is a removal.
    unstaged: BTreeMap<Key, Option<Bytes>>,
    /// How much [`load`](Self::load) has added to those.
    loaded_bytes: usize,
    unflushed: Unflushed,
    /// Whether this space has taken the partition off the directory, which may not be durable yet.
    has_unlisted: bool,
    meter: Option<Arc<Meter>>,
}

impl Space {
    pub(in crate::store) fn open(
        volumes: Arc<Volumes>,
        partition: PartitionId,
    ) -> io::Result<Self> {
        let Engine { directory, tree, .. } = &*volumes.engine;
        let listed = directory.lock().entry(partition);
        let entry = listed.unwrap_or_else(|| directory.lock().begin(tree.unused_space()));
        let (unstaged, loaded_bytes, unflushed, has_unlisted, meter) = Default::default();
        let mut space = Self {
            volumes,
            partition,
            entry,
            unstaged,
            loaded_bytes,
            unflushed,
            has_unlisted,
            meter,
        };
        // An earlier space may have staged more than is durable. The library would apply that again.
        space.flush()?;
        Ok(space)
    }

    /// Attaches a meter. It is called at once with what is stored, if anything, and then whenever a new
    /// extent is durable.
    pub(crate) fn metered(mut self, meter: Meter) -> Self {
        self.meter = Some(meter.into());
        self.engine().directory.lock().set_meter(self.entry.space, self.meter.clone());
        self
    }

    pub(crate) fn get(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.read(table, key, true)
    }

    /// The value, or only the start of a long one, which is much cheaper to read.
    pub(crate) fn head(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.read(table, key, false)
    }

    fn read(&self, table: Table, key: &[u8], is_whole: bool) -> io::Result<Option<Bytes>> {
        let key = self.entry.space.record(table, key);
        if let Some(change) = self.unstaged.get(&key) {
            return Ok(change.clone());
        }
        let Some(bytes) = self.stored(&key)? else { return Ok(None) };
        let stored = Stored::decode(&bytes)?;
        Ok(Some(match stored.is_long() && is_whole {
            true => Bytes::from_owner(
                self.engine().tree.get(&long_value_key(&key))?.ok_or_else(lost_value)?,
            ),
            false => Bytes::copy_from_slice(stored.head()),
        }))
    }

    fn stored(&self, key: &[u8]) -> io::Result<Option<lsm_tree::Slice>> {
        let (tree, Entry { tables, annexes, .. }) = (&self.engine().tree, &self.entry);
        match period_of(key) {
            Some(period) => annexes.space(period).map_or(Ok(None), |it| tree.get(&it.moved(key))),
            None if tables.has(key[SPACE_BYTES]) => tree.get(key),
            None => Ok(None),
        }
    }

    /// The library's receipts.
    pub(crate) fn receipts(&self) -> io::Result<Vec<Bytes>> {
        let (range, mut receipts) = (self.entry.space.table(Table::Receipts), Vec::new());
        self.walk_keys(range, Direction::Forward, |_, receipt| {
            receipts.push(Bytes::copy_from_slice(receipt));
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(receipts)
    }

    /// Calls `visit` with each key in `range` and its [`head`](Self::head), until `visit` breaks.
    pub(crate) fn walk(
        &self,
        table: Table,
        range: Range<&[u8]>,
        direction: Direction,
        visit: impl FnMut(&[u8], &[u8]) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<()> {
        assert!(!matches!(table, Table::KeptReplies), "annexes are read by key, or in a view");
        let [start, end] = [range.start, range.end].map(|key| self.entry.space.record(table, key));
        if start < end { self.walk_keys(start..end, direction, visit) } else { Ok(()) }
    }

    /// Walks a range of full keys within one table, with the unstaged changes laid over the tree.
    fn walk_keys(
        &self,
        range: Range<Key>,
        direction: Direction,
        mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<()> {
        let changes = direction.order(self.unstaged.range(range.clone()));
        let is_used = self.entry.tables.has(range.start[SPACE_BYTES]);
        let stored = is_used.then(|| direction.order(self.engine().tree.range(range)));
        let merged = stored.into_iter().flatten().merge_join_by(changes, |stored, (changed, _)| {
            stored.as_ref().map_or(Ordering::Less, |(key, _)| direction.compare(key, changed))
        });
        for record in merged {
            let flow = match record {
                EitherOrBoth::Left(stored) => {
                    let (key, bytes) = stored?;
                    visit(&key[SPACE_BYTES + 1..], Stored::decode(&bytes)?.head())?
                }
                EitherOrBoth::Right((key, change)) | EitherOrBoth::Both(_, (key, change)) => {
                    let Some(value) = change else { continue };
                    visit(&key[SPACE_BYTES + 1..], value)?
                }
            };
            if flow.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Stores a value, or with `None` removes the key.
    pub(crate) fn set(&mut self, table: Table, key: &[u8], value: Option<Bytes>) {
        self.unstaged.insert(self.entry.space.record(table, key), value);
    }

    /// Removes all records of a period. The cost does not depend on their number.
    pub(crate) fn remove_period(&mut self, period: Period) {
        self.unstaged.retain(|key, _| period_of(key) != Some(period));
        self.entry.annexes.remove(period);
    }

    /// Asks for memory for a cache. All loans together are at most a quarter of the store's own cache.
    pub(crate) fn borrow(&self, bytes: usize) -> Option<Loan> {
        let lendable = Arc::clone(&self.engine().lendable);
        lendable.try_acquire_many_owned(bytes.try_into().ok()?).ok().map(|_bytes| Loan { _bytes })
    }

    pub(crate) fn durable_index(&self) -> Index {
        self.engine().directory.lock().durable_index(self.entry.space)
    }

    /// Puts the changes so far into the memtable. It is slowed while the disk is behind.
    pub(crate) fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> io::Result<()> {
        for (id, receipt) in receipts.iter().map(receipt_record) {
            self.set(Table::Receipts, id, receipt);
        }
        let (batch, written_bytes) = self.take_batch()?;
        self.entry.index = index;
        let (Engine { tree, directory, .. }, changes) = (self.engine(), batch.len());
        let durable = tree.write(batch, || {
            let mut directory = directory.lock();
            directory.list(self.partition, &self.entry);
            directory.durable_index(self.entry.space)
        });
        let earlier_bytes = if durable == self.unflushed.since { self.unflushed.bytes } else { 0 };
        self.unflushed = Unflushed { since: durable, bytes: earlier_bytes + written_bytes };
        self.pace(
            written_bytes,
            changes,
            (earlier_bytes..self.unflushed.bytes).contains(&HURRYING_BYTES),
        )
    }

    /// Takes the unstaged changes, and returns them encoded, with the bytes of their keys and values.
    fn take_batch(&mut self) -> io::Result<(Batch, u64)> {
        let (mut batch, mut bytes) = (Batch::with_capacity(self.unstaged.len()), 0);
        let had_long_values = self.entry.tables.has(Table::LongValues as u8);
        for (key, value) in mem::take(&mut self.unstaged) {
            let new = value.as_deref().map(|value| Stored::new(&key, value));
            if new.as_ref().is_some_and(Stored::is_long) {
                self.entry.tables.add(Table::LongValues as u8);
                batch.push((long_value_key(&key), value.as_deref().map(Into::into)));
            } else if had_long_values && self.has_long_value(&key)? {
                batch.push((long_value_key(&key), None));
            }
            self.entry.tables.add(key[SPACE_BYTES]);
            let change_bytes = key.len() + value.as_ref().map_or(0, Bytes::len);
            bytes += change_bytes;
            batch.push((self.place(key, change_bytes), new.map(|new| format::encode(&new).into())));
        }
        self.loaded_bytes = 0;
        Ok((batch, bytes as u64))
    }

    /// The key under which a change of so many bytes enters the tree.
    fn place(&mut self, key: Key, bytes: usize) -> Key {
        let Some(period) = period_of(&key) else { return key };
        let Engine { directory, tree, .. } = &*self.volumes.engine;
        let begin = || directory.lock().begin_annex(tree.unused_space().mirrored());
        self.entry.annexes.admit(period, bytes, begin).moved(&key)
    }

    fn has_long_value(&self, key: &[u8]) -> io::Result<bool> {
        let record = if key[SPACE_BYTES] == Table::Keys as u8 { self.stored(key)? } else { None };
        record.map_or(Ok(false), |record| Ok(Stored::decode(&record)?.is_long()))
    }

    /// Tells the flusher of a write, and waits as long as the disk's lag requires.
    fn pace(&self, written_bytes: u64, changes: usize, is_urgent: bool) -> io::Result<()> {
        let Engine { flusher, throttle, watcher, health, .. } = self.engine();
        let bytes = written_bytes + (changes * CHANGE_OVERHEAD_BYTES) as u64;
        let is_memtable_full = flusher.note_write(bytes, is_urgent, health)?;
        throttle.pace(bytes, Lag { backlog: watcher.backlog(), is_memtable_full });
        Ok(())
    }

    /// Makes all that is staged durable, and all that other spaces have staged with it.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        if self.durable_index() == self.entry.index { Ok(()) } else { self.volumes.sync() }
    }

    /// Returns whether `index` is durable. If not, it starts a flush, and does not wait for it.
    pub(crate) fn hurry_to(&self, index: Index) -> io::Result<bool> {
        let (is_durable, Engine { flusher, health, .. }) =
            (self.durable_index() >= index, self.engine());
        if !is_durable {
            flusher.note_write(0, true, health)?;
        }
        Ok(is_durable)
    }

    pub(crate) fn destroy(&mut self) -> io::Result<()> {
        self.clear();
        if self.has_unlisted { self.volumes.sync() } else { Ok(()) }
    }

    /// Moves on to a new, empty space.
    fn clear(&mut self) {
        let Engine { directory, tree, .. } = &*self.volumes.engine;
        let mut directory = directory.lock();
        directory.set_meter(self.entry.space, None);
        let was_listed = directory.unlist(self.partition..PartitionId(self.partition.0 + 1));
        if !was_listed {
            directory.abandon(&self.entry);
        }
        self.entry = directory.begin(tree.unused_space());
        (self.unstaged, self.loaded_bytes) = Default::default();
        directory.set_meter(self.entry.space, self.meter.clone());
        self.has_unlisted |= was_listed;
    }

    /// A snapshot of what has been staged. It holds nothing back, but keeps the tables that it reads on
    /// the disk until it is dropped.
    pub(crate) fn snapshot(&self) -> Snapshot {
        let records = self.staged(self.entry.space.from(&[FIRST_STATE_TABLE]));
        Snapshot::stream(move |out| {
            let mut writer = snapshot::Writer::new(out)?;
            for record in records {
                let (key, value) = record?;
                writer.record(&key[SPACE_BYTES..], &value)?;
            }
            writer.finish()
        })
    }

    /// The records from `start` to the end of the table `last` as they are now, staged or not. `start` and each key
    /// begin with their table's number. Like a snapshot, it keeps the tables and the memtables that it reads.
    pub(crate) fn view(
        &self,
        start: &[u8],
        last: Table,
    ) -> impl Iterator<Item = io::Result<(Vec<u8>, Bytes)>> + Send + use<> {
        let range = self.entry.space.key(&[start])..self.entry.space.table(last).end;
        let changes = self.unstaged.range(range.clone());
        let changes = changes.map(|(key, change)| (key.clone(), change.clone())).collect_vec();
        let is_used = (start[0]..=last as u8).any(|table| self.entry.tables.has(table));
        let stored = is_used.then(|| self.staged(range)).into_iter().flatten();
        let merged = stored.merge_join_by(changes, |stored, (changed, _)| {
            stored
                .as_ref()
                .map_or(Ordering::Less, |(key, _)| key[SPACE_BYTES..].cmp(&changed[SPACE_BYTES..]))
        });
        merged.filter_map(|record| match record {
            EitherOrBoth::Left(stored) => {
                Some(stored.map(|(key, value)| (key[SPACE_BYTES..].to_vec(), value)))
            }
            EitherOrBoth::Right((key, change)) | EitherOrBoth::Both(_, (key, change)) => {
                change.map(|value| Ok((key[SPACE_BYTES..].to_vec(), value)))
            }
        })
    }

    /// The staged records in a range of full keys, with whole values.
    fn staged(
        &self,
        range: Range<Key>,
    ) -> impl Iterator<Item = io::Result<(lsm_tree::Slice, Bytes)>> + Send + use<> {
        let (tree, Entry { space, tables, annexes, .. }) = (&self.engine().tree, &self.entry);
        // Long values lie in the same order as their records.
        let mut long_values = space.table(Table::LongValues);
        if range.start[SPACE_BYTES] == Table::Keys as u8 {
            long_values.start = long_value_key(&range.start);
        }
        let long_values = tables.has(Table::LongValues as u8).then(|| tree.range(long_values));
        let mut long_values = long_values.into_iter().flatten();
        // Each reader is made now, so that it shows this instant.
        let readers = annexes.ranges(range).into_iter().map(|it| tree.range(it)).collect_vec();
        readers.into_iter().flatten().map(move |record| {
            let (key, bytes) = record?;
            let stored = Stored::decode(&bytes)?;
            if !stored.is_long() {
                return Ok((key, Bytes::copy_from_slice(stored.head())));
            }
            let found = long_values.next().transpose()?;
            let own = found.filter(|(found, _)| **found == *long_value_key(&key));
            Ok((key, Bytes::from_owner(own.ok_or_else(lost_value)?.1)))
        })
    }

    /// Replaces everything with a snapshot. What was there is durably gone first, and the result survives
    /// a crash only once the next stage is durable.
    pub(crate) fn restore(&mut self, input: &mut dyn Read) -> io::Result<()> {
        let mut reader = snapshot::Reader::new(input)?;
        self.destroy()?;
        while let Some((key, value)) = reader.next_record()? {
            self.load(&key, Some(value))?;
        }
        Ok(())
    }

    /// Makes one of any number of changes to a space that has not been staged yet. The key starts with
    /// its table's number. Such changes need not be atomic, so they enter the tree as they gather.
    pub(in crate::store) fn load(&mut self, key: &[u8], value: Option<Bytes>) -> io::Result<()> {
        self.loaded_bytes +=
            CHANGE_OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Bytes::len);
        self.unstaged.insert(self.entry.space.key(&[key]), value);
        if self.loaded_bytes < LOAD_BATCH_BYTES {
            return Ok(());
        }
        let (batch, written_bytes) = self.take_batch()?;
        let changes = batch.len();
        self.engine().tree.write(batch, || ());
        self.pace(written_bytes, changes, false)
    }

    fn engine(&self) -> &Engine {
        &self.volumes.engine
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        let mut directory = self.engine().directory.lock();
        directory.set_meter(self.entry.space, None);
        if self.entry.index == Index(0) && directory.entry(self.partition).is_none() {
            directory.abandon(&self.entry);
        }
    }
}

fn lost_value() -> io::Error {
    FormatError::malformed::<Stored>("a long value is missing").into()
}
