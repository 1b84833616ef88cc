//! Converts a store of format version 1 to the present layout.
//!
//! The new parts are built beside the old database, whose records are only read. One atomic write of the
//! [layout's file](super::layout) then commits them, and after that the old files are deleted. So a crash
//! before the commit starts the work again, and a crash after it leaves only the deletion to do.

#[cfg(test)]
mod tests;
mod version_1;

use std::path::{Path, PathBuf};
use std::{fs, io, mem};

use raftstore::PartitionId;

use super::layout::{self, Layout};
use super::{Applied, Store, sled_folder};
use version_1::OldStore;

/// What a record takes in the tree beyond its key and value, at most.
const RECORD_OVERHEAD_BYTES: u64 = 32;
/// The most disk space that compaction takes on top of the data while it is loaded in order.
const WORKING_BYTES: u64 = 512 << 20;

/// An upgrade that is needed, and has not begun.
pub(crate) struct Upgrade {
    folder: PathBuf,
    old: OldStore,
    partitions: Vec<(PartitionId, Applied)>,
}

impl Upgrade {
    /// Returns the upgrade that the store in `folder` needs, if any. It also deletes what an earlier try
    /// has left behind.
    pub(crate) fn of(folder: &Path) -> io::Result<Option<Self>> {
        match Layout::of(folder)? {
            Layout::Unfinished => return Ok(None),
            Layout::Finished => return sled_folder::remove_all_but_mark(folder).map(|()| None),
            Layout::Version1 => {}
        }
        remove_drafts(folder)?;
        let old = OldStore::open(folder)?;
        Ok(Some(Self { folder: folder.to_owned(), partitions: old.partitions()?, old }))
    }

    /// The bytes of keys and values that have to be copied.
    pub(crate) fn data_bytes(&self) -> u64 {
        self.partitions.iter().map(|(_, applied)| applied.extent.bytes).sum()
    }

    /// How much free disk space the upgrade needs.
    pub(crate) fn room_bytes(&self) -> u64 {
        let records: u64 = self.partitions.iter().map(|(_, it)| it.extent.records).sum();
        let bytes = self.data_bytes() + records * RECORD_OVERHEAD_BYTES;
        bytes + bytes.min(WORKING_BYTES)
    }

    /// Copies the metadata group, whose id is `metadata`, and all other partitions. It tells `progress`
    /// of each record how many bytes it has. If the disk fills up, it waits for room or fails. After a
    /// failure the process must end, since the store stays locked.
    pub(crate) fn run(
        self,
        metadata: PartitionId,
        cache_bytes: usize,
        progress: impl FnMut(u64),
    ) -> io::Result<()> {
        let (folder, store) =
            (self.folder.clone(), Store::open_parts(&self.folder, cache_bytes, Layout::Version1));
        let copied = store.as_ref().map_or(Ok(()), |store| self.copy(store, metadata, progress));
        if store.is_err() || copied.is_err() {
            // Closing sled writes, and aborts the process if that fails. So both databases stay open.
            mem::forget(self);
            // The drafts would keep a full disk full, and the node from starting again.
            _ = remove_drafts(&folder);
            return store.map(mem::forget).and(copied);
        }
        drop((store, self));
        layout::finish(&folder)?;
        sled_folder::remove_all_but_mark(&folder)
    }

    fn copy(
        &self,
        store: &Store,
        metadata: PartitionId,
        mut progress: impl FnMut(u64),
    ) -> io::Result<()> {
        let Self { old, partitions, .. } = self;
        for &(partition, Applied { index, .. }) in partitions {
            if partition == metadata {
                let mut space = store.metadata_space()?;
                old.replay(partition, |key, value| {
                    space.set(key.to_vec(), value);
                    Ok(())
                })?;
                space.stage(index, &[])?;
            } else {
                let mut space = store.space(partition)?;
                old.replay(partition, |key, value| {
                    progress((key.len() + value.as_ref().map_or(0, |value| value.len())) as u64);
                    space.load(key, value)
                })?;
                space.stage(index, &[])?;
            }
        }
        store.sync_metadata()?;
        store.volumes.sync()
    }
}

/// Deletes the new parts of an upgrade that has not been committed.
fn remove_drafts(folder: &Path) -> io::Result<()> {
    let drafts = Layout::Version1.parts(folder)?;
    drafts.iter().filter(|draft| draft.exists()).try_for_each(fs::remove_dir_all)
}
