//! One partition's share of the store: what an on-disk state machine is built on.
//!
//! A change is readable at once, and reaches the disk in one atomic write with the index and the
//! receipts of its stage. A space with no stored index is empty, whatever a crash in the middle of
//! a restore or a destruction has left in it.

use std::io::{self, Read, Write};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};
use raftstore::{Bytes, Index, PartitionId, ReceiptChange, Snapshot};
use serde::{Deserialize, Serialize};

use super::disk::Disk;
use super::keys::{self, PARTITION_BYTES, Table};
use super::overlay::{Layer, Overlay, change_bytes};
use super::{Store, snapshot};
use crate::format::{self, Format};

/// A restore holds about this much of the snapshot in memory.
const RESTORE_BATCH_BYTES: usize = 1 << 20;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Applied(#[serde(with = "format::index")] pub(super) Index);

impl Format for Applied {
    const NAME: &'static str = "applied index";
    const VERSION: u8 = 1;
}

/// There may be one for a partition at a time.
pub(crate) struct Space {
    store: Store,
    partition: PartitionId,
    /// The changes since the last stage.
    unstaged: Layer,
    overlay: Arc<Overlay>,
    reserved: bool,
}

impl Space {
    pub(crate) fn open(store: &Store, partition: PartitionId) -> io::Result<Self> {
        let index = match store.disk().get(&keys::record(partition, Table::Applied, &[]))? {
            Some(bytes) => format::decode::<Applied>(&bytes)?.0,
            None => {
                store.disk().erase(keys::partition(partition))?;
                Index(0)
            }
        };
        Ok(Self {
            store: store.clone(),
            partition,
            unstaged: Layer::new(),
            overlay: Overlay::new(index),
            reserved: false,
        })
    }

    /// Never waits for other partitions' changes to drain. It is for a space that changes little.
    pub(crate) fn reserved(self) -> Self {
        Self { reserved: true, ..self }
    }

    pub(crate) fn get(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        let key = keys::record(self.partition, table, key);
        match self.unstaged.get(&key).cloned().or_else(|| self.overlay.get(&key)) {
            Some(change) => Ok(change),
            None => self.store.disk().get(&key),
        }
    }

    /// Every value of a table, in order of key.
    pub(crate) fn values(&self, table: Table) -> io::Result<Vec<Bytes>> {
        let view = self.view(keys::table(self.partition, table));
        view.records(self.store.disk()).map_ok(|(_, value)| value).collect()
    }

    pub(crate) fn put(&mut self, table: Table, key: &[u8], value: impl Into<Bytes>) {
        self.unstaged.insert(keys::record(self.partition, table, key), Some(value.into()));
    }

    pub(crate) fn remove(&mut self, table: Table, key: &[u8]) {
        self.unstaged.insert(keys::record(self.partition, table, key), None);
    }

    pub(crate) fn durable_index(&self) -> Index {
        self.overlay.durable_index()
    }

    /// Hands the changes so far to the flusher, and blocks while that is too far behind.
    pub(crate) fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> io::Result<()> {
        for change in receipts {
            match change {
                ReceiptChange::Put(id, receipt) => {
                    self.put(Table::Receipts, &id.0, receipt.clone())
                }
                ReceiptChange::Delete(id) => self.remove(Table::Receipts, &id.0),
            }
        }
        self.put(Table::Applied, &[], format::encode(&Applied(index)));
        self.overlay.stage(mem::take(&mut self.unstaged), index, self.store.flusher());
        if self.reserved { Ok(()) } else { self.store.flusher().wait_for_room() }
    }

    /// Makes all that is staged durable, and all that other spaces have staged with it.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        if self.overlay.is_durable() { Ok(()) } else { self.store.sync() }
    }

    pub(crate) fn destroy(&mut self) -> io::Result<()> {
        if self.clear()? { self.store.sync() } else { Ok(()) }
    }

    fn clear(&mut self) -> io::Result<bool> {
        self.unstaged.clear();
        self.overlay.discard();
        self.store.disk().erase(keys::partition(self.partition))
    }

    /// A snapshot of any size. Until it is dropped, this space's changes stay in memory.
    pub(crate) fn freeze(&mut self) -> Snapshot {
        self.overlay.hold();
        let hold = Hold { store: self.store.clone(), overlay: Arc::clone(&self.overlay) };
        let view = self.view(keys::state(self.partition));
        Snapshot::stream(move |out| view.write_to(hold.disk(), out))
    }

    /// A snapshot that is copied into memory at once, and so holds nothing back.
    pub(crate) fn copy(&self) -> io::Result<Snapshot> {
        let mut bytes = Vec::new();
        self.view(keys::state(self.partition)).write_to(self.store.disk(), &mut bytes)?;
        Ok(bytes.into())
    }

    /// Replaces everything with a snapshot. That counts only once the next stage is durable.
    pub(crate) fn restore(&mut self, input: &mut dyn Read) -> io::Result<()> {
        let mut reader = snapshot::Reader::new(input)?;
        self.clear()?;
        let (mut batch, mut bytes) = (Layer::new(), 0);
        let write = |batch: Layer| {
            self.store.disk().write(batch.iter().map(|(key, value)| (&key[..], value.as_deref())))
        };
        while let Some((key, value)) = reader.next_record()? {
            bytes += change_bytes(&key, Some(&value));
            batch.insert(keys::within(self.partition, &key), Some(value));
            if bytes >= RESTORE_BATCH_BYTES {
                write(mem::take(&mut batch))?;
                bytes = 0;
            }
        }
        write(batch)
    }

    fn view(&self, range: Range<Vec<u8>>) -> View {
        let mut changes = self.overlay.copy(&range);
        changes.extend(
            self.unstaged.range(range.clone()).map(|(key, value)| (key.clone(), value.clone())),
        );
        View { range, changes }
    }
}

/// Keeps a space's later stages off the disk.
struct Hold {
    store: Store,
    overlay: Arc<Overlay>,
}

impl Hold {
    fn disk(&self) -> &Disk {
        self.store.disk()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.overlay.release(self.store.flusher());
    }
}

/// A range of records as they were at one moment, for as long as no later stage reaches the disk.
/// Earlier ones may be reaching it, but only at keys where `changes` wins.
struct View {
    range: Range<Vec<u8>>,
    changes: Layer,
}

impl View {
    fn records(self, disk: &Disk) -> impl Iterator<Item = io::Result<(Vec<u8>, Bytes)>> {
        let merged = disk.scan(self.range).merge_join_by(self.changes, |found, (changed, _)| {
            found.as_ref().map_or(std::cmp::Ordering::Less, |found| found.key().cmp(changed))
        });
        merged.filter_map(|either| match either {
            EitherOrBoth::Left(found) => {
                Some(found.and_then(|found| Ok((found.key().to_vec(), disk.value(&found)?))))
            }
            EitherOrBoth::Right((key, value)) | EitherOrBoth::Both(_, (key, value)) => {
                Some(Ok((key, value?)))
            }
        })
    }

    fn write_to(self, disk: &Disk, out: &mut dyn Write) -> io::Result<()> {
        let mut writer = snapshot::Writer::new(out)?;
        for record in self.records(disk) {
            let (key, value) = record?;
            writer.record(&key[PARTITION_BYTES..], &value)?;
        }
        writer.finish()
    }
}
