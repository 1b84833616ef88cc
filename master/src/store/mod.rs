//! Keeps the state machines' data on disk: the metadata in sled, and all volumes in one LSM tree.
//!
//! A write is durable once it is in the Raft log, so no command waits for the store. A state machine
//! changes its *space*, where it can read the changes back at once. It then *stages* them with the log
//! index that they bring it to. The store makes stages durable later, many at a time, and always a
//! whole stage together with its index. Until then the log is their durable copy.
//!
//! | part | job |
//! |---|---|
//! | [`volumes`] | The tree, with a [`Space`] for each partition, and the threads that flush and compact it |
//! | [`metadata`] | The metadata group's [`MetadataSpace`], in a [`sled_folder`] |
//! | [`layout`], [`owner`] | The files that say which format the store has, and whose it is |
//! | [`upgrade`] | Converts a store of format version 1 |
//! | [`snapshot`] | The format in which a space's records are copied to another node |
//! | [`health`] | Whether the store has failed, or waits for room on the disk |
//!
//! The store imports only `base`, and of a record it knows only the [`Table`], the key and the bytes.
//! Its calls can block: a read may go to the disk, and staging is slowed while the disk is behind.

mod applied;
mod direction;
mod health;
mod layout;
mod metadata;
mod owner;
mod period;
mod sled_folder;
pub(crate) mod snapshot;
mod table;
mod upgrade;
mod volumes;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use raftstore::PartitionId;

pub(crate) use applied::{Applied, Extent, Meter};
pub(crate) use direction::Direction;
use health::Health;
pub(crate) use health::is_damage;
use layout::Layout;
use metadata::MetadataDatabase;
pub(crate) use metadata::MetadataSpace;
pub(crate) use owner::Owner;
pub(crate) use period::Period;
pub(crate) use table::Table;
pub(crate) use upgrade::Upgrade;
#[cfg(test)]
pub(crate) use volumes::HEAD_BYTES;
use volumes::Volumes;
pub(crate) use volumes::{Loan, Space};

pub(crate) const DEFAULT_CACHE_BYTES: usize = 256 << 20;

/// A handle to the node's store. Clones share the store, which closes when they and all spaces have
/// been dropped. The methods block on the disk.
#[derive(Clone)]
pub(crate) struct Store {
    metadata: Arc<MetadataDatabase>,
    volumes: Arc<Volumes>,
    health: Arc<Health>,
}

impl Store {
    #[cfg(test)]
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        Self::with_cache(folder, DEFAULT_CACHE_BYTES)
    }

    /// Opens the store, which keeps about `cache_bytes` in memory however much it holds. A store of
    /// format version 1 needs an [`Upgrade`] first.
    pub(crate) fn with_cache(folder: &Path, cache_bytes: usize) -> io::Result<Self> {
        let layout = Layout::of(folder)?;
        if layout == Layout::Version1 {
            return Err(io::Error::other("it has format version 1, and has not been upgraded"));
        }
        let store = Self::open_parts(folder, cache_bytes, layout)?;
        if layout == Layout::Unfinished {
            layout::finish(folder)?;
        }
        Ok(store)
    }

    fn open_parts(folder: &Path, cache_bytes: usize, layout: Layout) -> io::Result<Self> {
        let [metadata, volumes] = layout.parts(folder)?;
        let health = Arc::new(Health::new(folder));
        // Sled opens first, because its lock on its folder also keeps a second process from the tree.
        let metadata = MetadataDatabase::open(&metadata, Arc::clone(&health))?.into();
        let volumes = Volumes::open(&volumes, cache_bytes, Arc::clone(&health))?.into();
        Ok(Self { metadata, volumes, health })
    }

    /// Opens the space of a volume's partition. At most one may be open for a partition at a time.
    pub(crate) fn space(&self, partition: PartitionId) -> io::Result<Space> {
        Space::open(Arc::clone(&self.volumes), partition)
    }

    /// Opens the space of the metadata group. At most one may be open at a time.
    pub(crate) fn metadata_space(&self) -> io::Result<MetadataSpace> {
        MetadataSpace::open(Arc::clone(&self.metadata))
    }

    /// Makes all that the metadata group has staged durable.
    pub(crate) fn sync_metadata(&self) -> io::Result<()> {
        self.metadata.sync()
    }

    /// Durably drops partitions whose spaces are not open, and says if any of them had data. Their disk
    /// space comes back in the background.
    pub(crate) fn erase(
        &self,
        partitions: impl IntoIterator<Item = Range<PartitionId>>,
    ) -> io::Result<bool> {
        self.volumes.erase(partitions)
    }

    /// Waits until the store can no longer be relied on, and returns the cause.
    pub(crate) async fn failure(&self) -> io::Error {
        self.health.failure().await
    }

    /// Whether a flush is held up by a full disk.
    pub(crate) fn is_waiting_for_room(&self) -> bool {
        self.health.is_waiting_for_room()
    }
}
