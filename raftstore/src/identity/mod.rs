//! The identity of a data folder: which node owns it, and which disk each peer had when they first
//! linked.
//!
//! A node that has lost its disk has forgotten its votes and its log, and must not be taken for the
//! node that made those promises. So every folder gets a random disk id. Each peer *pins* that id: it
//! records the id durably, and refuses the node if it ever shows another. The folder also records the
//! nodes that an operator has declared lost.
//!
//! A node opens its [`Identity`] when it starts, which locks the folder, and then its [`Stamps`], which
//! catch a folder that was replaced by an older copy. The transport's handshake checks and extends
//! both, and `checked_file` stores them. A change to the identity is visible only once it is durable,
//! and is made only while the folder is locked.
//!
//! The code here blocks on the disk, writes only the files `identity`, `stamps` and `addresses`, which is
//! the [`Book`] of a node with seeds. It reads no clock, and imports only `format`.

mod book;
mod checked_file;
mod stamps;

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use consensus::{Losses, NodeId};
use parking_lot::{Mutex, RwLock};
use ring::rand::SystemRandom;
use rkyv::{Archive, Deserialize, Serialize};

use crate::format::archive::{self, FormatError, formats};
use crate::format::stored::DiskId;
pub(crate) use book::{Book, Listing, MAX_LISTINGS};
pub(crate) use stamps::{HeardCount, Stamps, StoredStamp, clear_rollback, rollback_witness};

const FILE_NAME: &str = "identity";
pub(crate) const LOG_FOLDER_NAME: &str = "wal";
const MAX_CLUSTER_NAME_BYTES: usize = 255;

/// Why a data folder cannot be opened.
#[derive(Debug, thiserror::Error)]
pub(crate) enum IdentityError {
    #[error("a cluster name has 1 to {MAX_CLUSTER_NAME_BYTES} bytes, and this one has {length}")]
    BadClusterName { length: usize },
    #[error(
        "the data folder {folder} is locked by another process: stop it, or use another folder"
    )]
    Locked { folder: PathBuf },
    #[error("the data folder {folder} belongs to node {owner}, not to node {node}")]
    OtherNode { folder: PathBuf, owner: NodeId, node: NodeId },
    #[error("the data folder {folder} belongs to cluster {owner:?}, not to cluster {cluster:?}")]
    OtherCluster { folder: PathBuf, owner: String, cluster: String },
    #[error("{file} is damaged: its checksum does not match")]
    Damaged { file: PathBuf },
    #[error("cannot read {file}: {source}")]
    Format { file: PathBuf, source: FormatError },
    #[error(
        "{file} is missing, though its folder holds a log: put the file back, or empty the folder \
         and replace this node"
    )]
    Missing { file: PathBuf },
    #[error("cannot use the data folder {folder}: {source}")]
    Io { folder: PathBuf, source: io::Error },
}

/// The content of the identity file, where a CRC-32 follows it.
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
struct Record {
    cluster: String,
    node: u64,
    disk: DiskId,
    pins: Vec<Pin>,
    /// The nodes that an operator has declared lost. With `recoveries`, these are the node's
    /// [`Losses`].
    lost: Vec<u64>,
    recoveries: u8,
}

formats! {
    Record = "identity file", version 1;
}

/// The disk that a peer had when this node first met it.
#[derive(Clone, Copy, Debug, PartialEq, Archive, Serialize, Deserialize)]
struct Pin {
    node: u64,
    disk: DiskId,
    /// Whether the peer has confirmed that it has pinned this node's disk too.
    introduced: bool,
}

impl Record {
    fn pin(&self, peer: NodeId) -> Option<Pin> {
        self.pins.iter().copied().find(|pin| pin.node == peer.0)
    }

    fn load(file: PathBuf, bytes: &[u8]) -> Result<Self, IdentityError> {
        checked_file::decode(file, bytes, archive::decode)
    }

    fn store(&self, folder: &Path) -> io::Result<()> {
        checked_file::store(folder, FILE_NAME, archive::encode(self))
    }
}

/// An exclusive lock on the folder itself. A lock file would not do, because someone could delete it.
#[derive(Debug)]
struct FolderLock(File);

impl FolderLock {
    fn take(folder: &Path) -> Result<Self, IdentityError> {
        let failed = |source| IdentityError::Io { folder: folder.to_owned(), source };
        let handle = File::open(folder).map_err(failed)?;
        match handle.try_lock() {
            Ok(()) => Ok(Self(handle)),
            Err(TryLockError::WouldBlock) => {
                Err(IdentityError::Locked { folder: folder.to_owned() })
            }
            Err(TryLockError::Error(error)) => Err(failed(error)),
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // Closing the descriptor might not release the lock, because a child process shares it between
        // fork and exec.
        let _ = self.0.unlock();
    }
}

/// An open, locked data folder. The methods that return `io::Result` block on the disk.
#[derive(Debug)]
pub(crate) struct Identity {
    folder: PathBuf,
    /// The folder's lock, or `None` once it is released. This mutex is held across a whole write, so
    /// that `record` is locked only briefly and its readers never wait for the disk.
    lock: Mutex<Option<FolderLock>>,
    record: RwLock<Record>,
    introductions: AtomicU64,
}

impl Identity {
    /// Locks `folder`, and claims it for this node if it is new.
    pub(crate) fn open(
        folder: impl AsRef<Path>,
        cluster: &str,
        node: NodeId,
    ) -> Result<Self, IdentityError> {
        let length = cluster.len();
        if !(1..=MAX_CLUSTER_NAME_BYTES).contains(&length) {
            return Err(IdentityError::BadClusterName { length });
        }
        let failed = |source| IdentityError::Io { folder: folder.as_ref().to_owned(), source };
        let folder = std::path::absolute(&folder).map_err(failed)?;
        let new_folders = folder.ancestors().take_while(|path| !path.exists()).count();
        fs::create_dir_all(&folder).map_err(failed)?;
        let lock = FolderLock::take(&folder)?;

        let file = folder.join(FILE_NAME);
        let record = match fs::read(&file) {
            Ok(bytes) => Record::load(file, &bytes)?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(failed(error)),
            Err(_) if fs::exists(folder.join(LOG_FOLDER_NAME)).map_err(failed)? => {
                return Err(IdentityError::Missing { file });
            }
            Err(_) => claim(&folder, cluster, node).map_err(failed)?,
        };
        if record.cluster != cluster {
            return Err(IdentityError::OtherCluster {
                folder,
                owner: record.cluster,
                cluster: cluster.to_owned(),
            });
        }
        if record.node != node.0 {
            return Err(IdentityError::OtherNode { folder, owner: NodeId(record.node), node });
        }
        // The folder is synced even if it existed before. Its last owner may have been killed just
        // after a rename, and what was read above would then not be durable.
        for path in folder.ancestors().take(1 + new_folders.max(1)) {
            File::open(path).and_then(|folder| folder.sync_all()).map_err(failed)?;
        }
        Ok(Self::new(folder, lock, record))
    }

    /// Locks a folder that already has an identity file, whichever node it belongs to.
    pub(crate) fn open_claimed(folder: &Path) -> Result<Self, IdentityError> {
        let (lock, file) = (FolderLock::take(folder)?, folder.join(FILE_NAME));
        let folder = folder.to_owned();
        let record = match fs::read(&file) {
            Ok(bytes) => Record::load(file, &bytes)?,
            Err(source) => return Err(IdentityError::Io { folder, source }),
        };
        Ok(Self::new(folder, lock, record))
    }

    fn new(folder: PathBuf, lock: FolderLock, record: Record) -> Self {
        Self { folder, lock: Some(lock).into(), record: record.into(), introductions: 0.into() }
    }

    /// Unlocks the folder, after any write in progress. Later changes fail.
    pub(crate) fn release(&self) {
        self.lock.lock().take();
    }

    pub(crate) fn cluster(&self) -> String {
        self.record.read().cluster.clone()
    }

    pub(crate) fn node(&self) -> NodeId {
        NodeId(self.record.read().node)
    }

    pub(crate) fn disk(&self) -> DiskId {
        self.record.read().disk
    }

    pub(crate) fn pinned_disk(&self, peer: NodeId) -> Option<DiskId> {
        self.record.read().pin(peer).map(|pin| pin.disk)
    }

    /// Whether this node and `peer` have each durably recorded the other's disk.
    pub(crate) fn is_introduced(&self, peer: NodeId) -> bool {
        let pin = self.record.read().pin(peer);
        pin.is_some_and(|pin| pin.introduced)
    }

    /// A count that grows each time a peer is [marked as introduced](Self::mark_introduced). Workers
    /// poll it to learn when a founder may have met the other founders.
    pub(crate) fn introductions(&self) -> u64 {
        self.introductions.load(SeqCst)
    }

    /// Records `disk` as the only one that `peer` may have. Fails if another is pinned.
    pub(crate) fn pin(&self, peer: NodeId, disk: DiskId) -> io::Result<()> {
        self.change_pin(peer, |pin| match pin {
            Some(pin) if pin.disk == disk => Ok(Some(pin)),
            Some(_) => Err(pin_changed(peer)),
            None => Ok(Some(Pin { node: peer.0, disk, introduced: false })),
        })
    }

    /// Records that `peer` has pinned our disk. Fails unless `disk` is still the one pinned for it.
    pub(crate) fn mark_introduced(&self, peer: NodeId, disk: DiskId) -> io::Result<()> {
        self.change_pin(peer, |pin| match pin {
            Some(pin) if pin.disk == disk => Ok(Some(Pin { introduced: true, ..pin })),
            _ => Err(pin_changed(peer)),
        })?;
        self.introductions.fetch_add(1, SeqCst);
        Ok(())
    }

    /// Drops the pin, so that `peer` may come back with another disk.
    pub(crate) fn forget(&self, peer: NodeId) -> io::Result<()> {
        self.change_pin(peer, |_| Ok(None))
    }

    pub(crate) fn losses(&self) -> Losses {
        let record = self.record.read();
        Losses {
            nodes: record.lost.iter().copied().map(NodeId).collect(),
            recoveries: record.recoveries,
        }
    }

    /// Whether an operator has declared `peer` lost.
    pub(crate) fn has_lost(&self, peer: NodeId) -> bool {
        self.record.read().lost.contains(&peer.0)
    }

    pub(crate) fn record_losses(&self, losses: &Losses) -> io::Result<()> {
        self.change(|record| {
            record.lost = losses.nodes.iter().map(|node| node.0).collect();
            record.recoveries = losses.recoveries;
            Ok(())
        })
    }

    fn change_pin(
        &self,
        peer: NodeId,
        change: impl FnOnce(Option<Pin>) -> io::Result<Option<Pin>>,
    ) -> io::Result<()> {
        self.change(|record| {
            let before = record.pin(peer);
            let after = change(before)?;
            if after != before {
                record.pins.retain(|pin| pin.node != peer.0);
                record.pins.extend(after);
            }
            Ok(())
        })
    }

    /// Applies `change` to a copy of the record. If the copy differs, it is made durable and then
    /// visible.
    fn change(&self, change: impl FnOnce(&mut Record) -> io::Result<()>) -> io::Result<()> {
        let lock = self.lock.lock();
        if lock.is_none() {
            return Err(io::Error::other("the data folder has been released"));
        }
        let mut record = self.record.read().clone();
        change(&mut record)?;
        if record != *self.record.read() {
            record.store(&self.folder)?;
            *self.record.write() = record;
        }
        Ok(())
    }
}

/// Gives a new folder its identity file, with a random disk id.
fn claim(folder: &Path, cluster: &str, node: NodeId) -> io::Result<Record> {
    let random = ring::rand::generate(&SystemRandom::new())
        .map_err(|_| io::Error::other("the system gave no random bytes for a disk id"))?;
    let record = Record {
        cluster: cluster.to_owned(),
        node: node.0,
        disk: DiskId(random.expose()),
        pins: Vec::new(),
        lost: Vec::new(),
        recoveries: 0,
    };
    record.store(folder)?;
    Ok(record)
}

fn pin_changed(peer: NodeId) -> io::Error {
    io::Error::other(format!("the disk pinned for node {peer} changed during the handshake"))
}

#[cfg(test)]
mod tests;
