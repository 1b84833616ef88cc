//! One partition's share of the store: what an on-disk state machine is built on.
//!
//! A change is readable at once, and reaches the disk in one atomic write with the index and the
//! receipts of its stage. A space with no stored index is empty, whatever a crash in the middle of
//! a restore or a destruction has left in it.

use std::io::{self, Read, Write};
use std::mem;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use raftstore::{Bytes, Index, PartitionId, ReceiptChange, Snapshot};

use super::applied::{Applied, Extent, Meter};
use super::disk::Disk;
use super::keys::{self, PARTITION_BYTES, Table};
use super::overlay::{Layer, Overlay, change_bytes, changes_in};
use super::view::{Direction, View};
use super::{Store, deferred, snapshot};
use crate::base::format;

/// A restore holds about this much of the snapshot in memory.
const RESTORE_BATCH_BYTES: usize = 1 << 20;

/// One partition's tables in the store. At most one space may be open for a partition at a time.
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
        let applied = match store.disk().get(&keys::record(partition, Table::Applied, &[]))? {
            Some(bytes) => {
                let mut applied = format::decode(&bytes)?;
                deferred::settle(store.disk(), partition, &mut applied)?;
                applied
            }
            None => {
                store.disk().erase(keys::partition(partition))?;
                Applied::default()
            }
        };
        Ok(Self {
            store: store.clone(),
            partition,
            unstaged: Layer::new(),
            overlay: Overlay::new(partition, applied),
            reserved: false,
        })
    }

    /// Exempts the space from waiting for other partitions' changes to drain. Use it only for a space
    /// that changes little.
    pub(crate) fn reserved(self) -> Self {
        Self { reserved: true, ..self }
    }

    /// Attaches a meter. It is called at once with what is stored, if anything, and then whenever a new
    /// extent is durable.
    pub(crate) fn metered(self, meter: Meter) -> Self {
        let meter = self.overlay.meter.get_or_init(|| meter);
        if self.durable_index() > Index(0) {
            meter(self.overlay.durable());
        }
        self
    }

    pub(crate) fn get(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.read(table, key, Disk::get)
    }

    /// The value, or only the start of a long one, which is much cheaper to read.
    pub(crate) fn head(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.read(table, key, Disk::head)
    }

    fn read(
        &self,
        table: Table,
        key: &[u8],
        from_disk: fn(&Disk, &[u8]) -> io::Result<Option<Bytes>>,
    ) -> io::Result<Option<Bytes>> {
        let key = keys::record(self.partition, table, key);
        match self.unstaged.get(&key).cloned().or_else(|| self.overlay.get(&key)) {
            Some(change) => Ok(change),
            None => from_disk(self.store.disk(), &key),
        }
    }

    /// Every value of a table, in order of key.
    pub(crate) fn values(&self, table: Table) -> io::Result<Vec<Bytes>> {
        let (disk, range) = (self.store.disk(), keys::table(self.partition, table));
        let view = self.view(&range);
        view.records(disk, range, Direction::Forward).map(|record| record?.value(disk)).collect()
    }

    /// Calls `visit` with each key in `range` and its [`head`](Self::head), until `visit` breaks.
    pub(crate) fn walk(
        &self,
        table: Table,
        range: Range<&[u8]>,
        direction: Direction,
        mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<()> {
        let range = keys::records(self.partition, table, range);
        for record in self.view(&range).records(self.store.disk(), range, direction) {
            let record = record?;
            if visit(&record.key()[PARTITION_BYTES + 1..], record.head()?)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    pub(crate) fn put(&mut self, table: Table, key: &[u8], value: impl Into<Bytes>) {
        self.unstaged.insert(keys::record(self.partition, table, key), Some(value.into()));
    }

    pub(crate) fn remove(&mut self, table: Table, key: &[u8]) {
        self.unstaged.insert(keys::record(self.partition, table, key), None);
    }

    pub(crate) fn durable_index(&self) -> Index {
        self.overlay.durable().index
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
        let flusher = self.store.flusher();
        let staged_keys = self.overlay.stage(mem::take(&mut self.unstaged), index, flusher);
        // Each change may bring a leaf into memory, so in a large space only so many may gather.
        match self.overlay.durable().extent.max_batch_keys(self.store.disk().budget()) {
            Some(most) if staged_keys >= most => flusher.wait_for_round()?,
            Some(most) if staged_keys >= most / 2 => _ = flusher.hurry(),
            _ => {}
        }
        if self.reserved { Ok(()) } else { flusher.wait_for_room() }
    }

    /// Makes all that is staged durable, and all that other spaces have staged with it.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        if self.overlay.is_durable() { Ok(()) } else { self.store.sync() }
    }

    pub(crate) fn destroy(&mut self) -> io::Result<()> {
        if self.clear()? { self.store.sync() } else { Ok(()) }
    }

    /// Discards the changes that are not durable, which the log still has. Otherwise the flusher could
    /// write them after the partition's next space has opened.
    pub(crate) fn abandon(&mut self) {
        self.unstaged.clear();
        self.overlay.discard();
    }

    fn clear(&mut self) -> io::Result<bool> {
        self.abandon();
        self.store.disk().erase(keys::partition(self.partition))
    }

    /// A snapshot of any size. Until it is dropped, this space's changes stay in memory.
    pub(crate) fn freeze(&mut self) -> Snapshot {
        self.overlay.hold();
        let hold = Hold { store: self.store.clone(), overlay: Arc::clone(&self.overlay) };
        let state = keys::state(self.partition);
        let view = self.view(&state);
        Snapshot::stream(move |out| {
            write_snapshot(&view, hold.disk(), state, &mut Paced(out, &hold.overlay))
        })
    }

    /// A snapshot that is copied into memory at once, and so holds nothing back.
    pub(crate) fn copy(&self) -> io::Result<Snapshot> {
        let (state, mut bytes) = (keys::state(self.partition), Vec::new());
        write_snapshot(&self.view(&state), self.store.disk(), state, &mut bytes)?;
        Ok(bytes.into())
    }

    /// Replaces everything with a snapshot. The result survives a crash only once the next stage is
    /// durable.
    pub(crate) fn restore(&mut self, input: &mut dyn Read) -> io::Result<()> {
        let mut reader = snapshot::Reader::new(input)?;
        self.clear()?;
        let (mut changes, mut bytes, mut extent) = (Layer::new(), 0, Extent::default());
        let mut write = |changes| self.store.disk().write(|batch| extent.write(&changes, batch));
        while let Some((key, value)) = reader.next_record()? {
            bytes += change_bytes(&key, Some(&value));
            changes.insert(keys::within(self.partition, &key).into(), Some(value));
            if bytes >= RESTORE_BATCH_BYTES {
                write(mem::take(&mut changes))?;
                bytes = 0;
            }
        }
        write(changes)?;
        self.overlay.restored(extent);
        Ok(())
    }

    fn view(&self, range: &Range<Vec<u8>>) -> View {
        let unstaged = changes_in(&self.unstaged, range);
        let unstaged = unstaged.map(|(key, value)| (key.clone(), value.clone())).collect();
        View { layers: [Arc::new(unstaged)].into_iter().chain(self.overlay.layers()).collect() }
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

/// Tells the overlay how the snapshot is getting on.
struct Paced<'a>(&'a mut dyn Write, &'a Overlay);

impl Write for Paced<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&written| self.1.note_progress(written))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn write_snapshot(
    view: &View,
    disk: &Disk,
    state: Range<Vec<u8>>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut writer = snapshot::Writer::new(out)?;
    for record in view.records(disk, state, Direction::Forward) {
        let record = record?;
        writer.record(&record.key()[PARTITION_BYTES..], &record.value(disk)?)?;
    }
    writer.finish()
}
