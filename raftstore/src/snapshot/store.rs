//! The folder of snapshot files, and when each may be deleted.
//!
//! A file is a replica's snapshot only while the log's record names it. Any other is deleted when
//! its last user lets go of it, or at the next start.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, io};

use consensus::PartitionId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use wal::Wal;

use super::room::SharedRoom;
use crate::api::BoxError;
use crate::format::group;
use crate::format::state::{StoredContent, decode_snapshot};

pub(crate) const FOLDER_NAME: &str = "snapshots";
/// How many snapshots a node writes at once.
const WRITERS: usize = 8;

/// The node's folder of snapshot files, with the limit on how many are written at once.
#[derive(Debug)]
pub(crate) struct Store {
    folder: PathBuf,
    runtime: tokio::runtime::Handle,
    writers: Arc<Semaphore>,
    pub(crate) room: SharedRoom,
}

impl Store {
    /// Opens the folder, and deletes what a crash has left in it.
    pub(crate) fn open(
        data_folder: &Path,
        wal: &Wal,
        runtime: tokio::runtime::Handle,
    ) -> Result<Arc<Self>, BoxError> {
        let folder = data_folder.join(FOLDER_NAME);
        let named = |error: io::Error| format!("cannot use {}: {error}", folder.display());
        fs::create_dir_all(&folder)
            .and_then(|()| fs::File::open(data_folder)?.sync_all())
            .map_err(named)?;
        for entry in fs::read_dir(&folder).map_err(named)? {
            let path = entry.map_err(named)?.path();
            let is_ours = path
                .extension()
                .is_some_and(|extension| extension == "snapshot" || extension == "partial");
            if is_ours && !is_recorded(wal, &path)? {
                fs::remove_file(path).map_err(named)?;
            }
        }
        Ok(Arc::new(Self {
            folder,
            runtime,
            writers: Arc::new(Semaphore::new(WRITERS)),
            room: SharedRoom::new(wal.clone()),
        }))
    }

    /// Picks a random name for a file that is about to be written. This does not make the file.
    pub(crate) fn new_file(self: &Arc<Self>, partition: PartitionId) -> SnapshotFile {
        SnapshotFile {
            store: Arc::clone(self),
            partition,
            serial: fastrand::u64(..),
            bytes: 0,
            recorded: AtomicBool::new(false),
        }
    }

    /// Returns a handle for an existing file that the log's record names.
    pub(crate) fn recorded_file(
        self: &Arc<Self>,
        partition: PartitionId,
        serial: u64,
        bytes: u64,
    ) -> SnapshotFile {
        SnapshotFile {
            store: Arc::clone(self),
            partition,
            serial,
            bytes,
            recorded: AtomicBool::new(true),
        }
    }

    /// Waits for a permit to write a snapshot. Returns `None` once the store has closed.
    pub(crate) async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.writers).acquire_owned().await.ok()
    }

    /// Lets no more snapshots be written.
    pub(crate) fn close(&self) {
        self.writers.close();
    }
}

/// Whether the log refers to the file at `path`. The file's name says which partition's record to look
/// at.
fn is_recorded(wal: &Wal, path: &Path) -> Result<bool, BoxError> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let partition = name.split_once('-').and_then(|(id, _)| id.parse().ok()).map(PartitionId);
    let Some((partition, record)) =
        partition.and_then(|id| Some((id, wal.group(group(id))?.snapshot?)))
    else {
        return Ok(false);
    };
    Ok(match decode_snapshot(&record)?.1 {
        StoredContent::File { serial, .. } | StoredContent::Transient { serial, .. } => {
            name == file_name(partition, serial)
        }
        _ => false,
    })
}

pub(super) fn file_name(partition: PartitionId, serial: u64) -> String {
    format!("{partition}-{serial:016x}.snapshot")
}

/// A handle for one snapshot file. Dropping the handle deletes the file, unless the log records it.
#[derive(Debug)]
pub(crate) struct SnapshotFile {
    store: Arc<Store>,
    partition: PartitionId,
    pub(super) serial: u64,
    pub(super) bytes: u64,
    /// Whether the log's record names the file, or might name it after a crash.
    recorded: AtomicBool,
}

impl SnapshotFile {
    pub(crate) fn path(&self) -> PathBuf {
        self.store.folder.join(file_name(self.partition, self.serial))
    }

    /// Reads the file's size from the disk, once the file is complete. This blocks.
    pub(crate) fn measure(&mut self) -> io::Result<()> {
        fs::metadata(self.path()).map(|metadata| self.bytes = metadata.len())
    }

    pub(super) fn set_recorded(&self, recorded: bool) {
        self.recorded.store(recorded, SeqCst);
    }
}

impl Drop for SnapshotFile {
    fn drop(&mut self) {
        if !self.recorded.load(SeqCst) {
            // Unlinking a large file is slow, and this may be a worker's thread, which must not block.
            // A failure does no harm: the file may never have been made, and the next start deletes any
            // that is left.
            let path = self.path();
            self.store.runtime.spawn_blocking(|| fs::remove_file(path));
        }
    }
}
