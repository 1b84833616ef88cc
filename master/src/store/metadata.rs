//! The metadata group's records, in a sled database of their own.
//!
//! A stage is one sled batch, which holds its changes and its index. Sled keeps batches in memory until
//! it is flushed, and only a flush moves the durable index. The node flushes whenever the metadata has
//! changed, since it acts only on metadata that is durable.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::mem;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;
use raftstore::{Bytes, Index, ReceiptChange, Snapshot};

use super::sled_folder::{self, LEAF_KEYS, Tree};
use super::table::{FIRST_STATE_TABLE, receipt_record};
use super::{Applied, Health, Table, snapshot};
use crate::base::format;

/// The most disk space that a flush claims. A flush rewrites whole leaves, whose sizes sled does not
/// tell, so it assumes that they are full of records like those that have changed.
const MAX_CLAIM_BYTES: usize = 32 << 20;

/// The database, as the space and the node share it.
pub(super) struct MetadataDatabase {
    folder: PathBuf,
    health: Arc<Health>,
    /// The handle that flushes. Its lock lets one flush run at a time.
    flushing: Mutex<Tree>,
    progress: Mutex<Progress>,
}

/// How far the metadata is staged, and how far it is durable.
struct Progress {
    staged: Index,
    durable: Index,
    /// The size of the batches that no flush has taken up. It is zero if there are none.
    unflushed_bytes: usize,
}

impl MetadataDatabase {
    pub(super) fn open(folder: &Path, health: Arc<Health>) -> io::Result<Self> {
        let tree = sled_folder::open(folder)?;
        let stored = tree.get(Table::Applied.key(&[]))?;
        let Applied { index, .. } =
            stored.as_deref().map(format::decode).transpose()?.unwrap_or_default();
        let progress = Progress { staged: index, durable: index, unflushed_bytes: 0 }.into();
        Ok(Self { folder: folder.to_owned(), health, flushing: tree.into(), progress })
    }

    /// Makes all that is staged durable. With nothing to do it touches no file.
    pub(super) fn sync(&self) -> io::Result<()> {
        let tree = self.flushing.lock();
        self.health.check()?;
        let (staged, bytes) = {
            let mut progress = self.progress.lock();
            (progress.staged, mem::take(&mut progress.unflushed_bytes))
        };
        if bytes > 0 {
            let room = self.health.claim_room((bytes * LEAF_KEYS).min(MAX_CLAIM_BYTES) as u64);
            self.health.watch(room.and_then(|_room| sled_folder::flush(&tree, &self.folder)))?;
            self.progress.lock().durable = staged;
            metrics::counter!("master_metadata_flushes_total").increment(1);
        }
        Ok(())
    }
}

/// The metadata group's tables. Every key here starts with its table's number.
pub(crate) struct MetadataSpace {
    database: Arc<MetadataDatabase>,
    tree: Tree,
    /// The changes since the last stage. `None` is a removal.
    unstaged: BTreeMap<Vec<u8>, Option<Bytes>>,
}

impl MetadataSpace {
    pub(super) fn open(database: Arc<MetadataDatabase>) -> io::Result<Self> {
        // An earlier space may have staged more than is durable. The library would apply that again.
        database.sync()?;
        let tree = database.flushing.lock().clone();
        Ok(Self { database, tree, unstaged: BTreeMap::new() })
    }

    /// Every value of a table, in order of key.
    pub(crate) fn values(&self, table: Table) -> io::Result<Vec<Bytes>> {
        Ok(self.records(table as u8..=table as u8)?.into_values().collect())
    }

    pub(crate) fn put(&mut self, table: Table, key: &[u8], value: impl Into<Bytes>) {
        self.set(table.key(key), Some(value.into()));
    }

    pub(crate) fn remove(&mut self, table: Table, key: &[u8]) {
        self.set(table.key(key), None);
    }

    pub(super) fn set(&mut self, key: Vec<u8>, value: Option<Bytes>) {
        self.unstaged.insert(key, value);
    }

    pub(crate) fn durable_index(&self) -> Index {
        self.database.progress.lock().durable
    }

    /// Hands the changes so far to sled, in one batch with their index.
    pub(crate) fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> io::Result<()> {
        for (id, receipt) in receipts.iter().map(receipt_record) {
            self.set(Table::Receipts.key(id), receipt);
        }
        self.put(Table::Applied, &[], format::encode(&Applied { index, ..Applied::default() }));
        let (mut batch, mut bytes) = (sled::Batch::default(), 0);
        for (key, value) in mem::take(&mut self.unstaged) {
            bytes += key.len() + value.as_ref().map_or(0, Bytes::len);
            match value {
                Some(value) => batch.insert(key, &value[..]),
                None => batch.remove(key),
            }
        }
        self.database.health.watch(self.tree.apply_batch(batch))?;
        let mut progress = self.database.progress.lock();
        (progress.staged, progress.unflushed_bytes) = (index, progress.unflushed_bytes + bytes);
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.database.sync()
    }

    pub(crate) fn destroy(&mut self) -> io::Result<()> {
        self.clear()?;
        self.stage(Index(0), &[])?;
        self.flush()
    }

    /// Copies the state into memory, where the metadata's view has it anyway.
    pub(crate) fn snapshot(&self) -> io::Result<Snapshot> {
        let mut bytes = Vec::new();
        let mut writer = snapshot::Writer::new(&mut bytes)?;
        for (key, value) in self.records(FIRST_STATE_TABLE..=u8::MAX)? {
            writer.record(&key, &value)?;
        }
        writer.finish()?;
        Ok(bytes.into())
    }

    /// Replaces everything with a snapshot. The next stage stores all of that in one batch.
    pub(crate) fn restore(&mut self, input: &mut dyn Read) -> io::Result<()> {
        let mut reader = snapshot::Reader::new(input)?;
        self.clear()?;
        while let Some((key, value)) = reader.next_record()? {
            self.set(key, Some(value));
        }
        Ok(())
    }

    fn clear(&mut self) -> io::Result<()> {
        self.records(0..=u8::MAX)?.into_keys().for_each(|key| self.set(key, None));
        Ok(())
    }

    /// The records of the tables with these numbers, with the unstaged changes made.
    fn records(&self, tables: RangeInclusive<u8>) -> io::Result<BTreeMap<Vec<u8>, Bytes>> {
        let stored = (self.tree.range([*tables.start()]..))
            .take_while(|found| found.as_ref().map_or(true, |(key, _)| tables.contains(&key[0])))
            .map_ok(|(key, value)| (key.to_vec(), Bytes::copy_from_slice(&value)));
        let mut records: BTreeMap<_, _> = self.database.health.watch(stored.collect())?;
        for (key, change) in self.unstaged.iter().filter(|(key, _)| tables.contains(&key[0])) {
            match change {
                Some(value) => records.insert(key.clone(), value.clone()),
                None => records.remove(key),
            };
        }
        Ok(records)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Store;

    #[test]
    fn a_restore_replaces_every_record_and_a_destruction_leaves_none() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Store::open(folder.path()).unwrap().metadata_space().unwrap();
        let (mut space, mut snapshot) = (open(), Vec::new());
        space.put(Table::Users, b"kept", "kept");
        space.snapshot().unwrap().write_to(&mut snapshot).unwrap();
        space.put(Table::Nodes, b"later", "later");
        space.stage(Index(2), &[ReceiptChange::Put(1.into(), "receipt".into())]).unwrap();
        assert_eq!(space.durable_index(), Index(0));

        space.restore(&mut &snapshot[..]).unwrap();
        space.stage(Index(5), &[]).unwrap();
        space.flush().unwrap();
        drop(space);
        let mut space = open();
        let tables = [Table::Receipts, Table::Nodes, Table::Users];
        assert_eq!(tables.map(|table| space.values(table).unwrap().len()), [0, 0, 1]);
        assert_eq!(space.durable_index(), Index(5));

        space.destroy().unwrap();
        drop(space);
        let space = open();
        assert_eq!(
            (space.durable_index(), space.values(Table::Users).unwrap()),
            (Index(0), vec![])
        );
    }
}
