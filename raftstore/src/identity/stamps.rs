//! The file `stamps`, which holds this node's starts and the last stamp that it has heard from each
//! peer.
//!
//! A *stamp* says how far a data folder has come: which start of the node this is, and how many journal
//! writes it has synced. [`StartHistory`] explains how stamps catch a node that has started on an older
//! copy of its folder. A node that has been caught records that here, and does not start again.
//!
//! The peers' stamps are saved lazily. That is safe because an outdated stamp can only miss a rollback,
//! and never accuses a sound node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::{fs, io};

use consensus::{NodeId, Stamp, StartHistory};
use parking_lot::Mutex;
use ring::rand::SystemRandom;
use rkyv::{Archive, Deserialize, Serialize};

use super::{IdentityError, checked_file};
use crate::format::archive::{self, formats};
use crate::format::stored::DiskId;

const FILE_NAME: &str = "stamps";

formats! {
    Record = "stamps file", version 1;
}

/// The content of the file.
#[derive(Clone, Debug, Default, PartialEq, Archive, Serialize, Deserialize)]
struct Record {
    starts: Vec<StoredStamp>,
    heard: Vec<StoredHeard>,
    /// The peer that has shown this folder to be an older copy.
    caught_by: Option<u64>,
}

/// The last stamp that was heard from one peer, and the disk that the peer had then.
#[derive(Clone, Copy, Debug, PartialEq, Archive, Serialize, Deserialize)]
struct StoredHeard {
    node: u64,
    disk: DiskId,
    stamp: StoredStamp,
}

/// A [`Stamp`], as the file and the handshake encode it.
#[derive(Clone, Copy, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub(crate) struct StoredStamp {
    start: u64,
    token: u64,
    synced: u64,
}

impl From<Stamp> for StoredStamp {
    fn from(Stamp { start, token, synced }: Stamp) -> Self {
        Self { start, token, synced }
    }
}

impl From<StoredStamp> for Stamp {
    fn from(StoredStamp { start, token, synced }: StoredStamp) -> Self {
        Self { start, token, synced }
    }
}

impl Record {
    /// Reads the file, or returns an empty record if there is none. A folder of format version 1 has no
    /// such file, and no peer remembers a stamp from it.
    fn load(folder: &Path) -> Result<Self, IdentityError> {
        let file = folder.join(FILE_NAME);
        match fs::read(&file) {
            Ok(bytes) => checked_file::decode(file, &bytes, archive::decode),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Err(source) => Err(IdentityError::Io { folder: folder.to_owned(), source }),
        }
    }

    fn store(&self, folder: &Path) -> io::Result<()> {
        checked_file::store(folder, FILE_NAME, archive::encode(self))
    }
}

/// Returns the peer that has shown this folder to be an older copy, if any has. The caller must hold
/// the folder's lock.
pub(crate) fn rollback_witness(folder: &Path) -> Result<Option<NodeId>, IdentityError> {
    Ok(Record::load(folder)?.caught_by.map(NodeId))
}

/// Lets the node start again, after an operator has declared its witness lost. The caller must hold the
/// folder's lock.
pub(crate) fn clear_rollback(folder: &Path) -> Result<(), IdentityError> {
    let record = Record { caught_by: None, ..Record::load(folder)? };
    record.store(folder).map_err(|source| IdentityError::Io { folder: folder.to_owned(), source })
}

/// The highest count of synced writes that has been heard from one start of a peer. The link with that
/// peer raises it for each frame.
#[derive(Clone, Debug, Default)]
pub(crate) struct HeardCount(Arc<AtomicU64>);

impl HeardCount {
    pub(crate) fn raise(&self, synced: u64) {
        self.0.fetch_max(synced, Relaxed);
    }
}

/// What a running node remembers of one peer: its disk, its latest start, and its count in that start.
struct Heard {
    disk: DiskId,
    start: Stamp,
    count: HeardCount,
}

impl Heard {
    fn new(disk: DiskId, start: Stamp) -> Self {
        Self { disk, start, count: HeardCount(Arc::new(start.synced.into())) }
    }

    fn stamp(&self) -> Stamp {
        Stamp { synced: self.count.0.load(Relaxed), ..self.start }
    }
}

/// The stamps of a running node.
pub(crate) struct Stamps {
    folder: PathBuf,
    start_history: StartHistory,
    synced: Box<dyn Fn() -> u64 + Send + Sync>,
    heard: Mutex<BTreeMap<NodeId, Heard>>,
    caught_by: OnceLock<NodeId>,
    /// What the file holds. It is `None` after `close`, when another process may own the folder and
    /// nothing may be written.
    stored: Mutex<Option<Record>>,
}

impl Stamps {
    /// Durably records a new start. The caller must hold the folder's lock. `synced` returns the
    /// journal's count of durable writes.
    pub(crate) fn begin(
        folder: &Path,
        synced: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> Result<Self, IdentityError> {
        let failed = |source| IdentityError::Io { folder: folder.to_owned(), source };
        let record = Record::load(folder)?;
        let token = ring::rand::generate(&SystemRandom::new())
            .map_err(|_| failed(io::Error::other("the system gave no random bytes")))?;
        let mut start_history =
            StartHistory(record.starts.iter().map(|&start| start.into()).collect());
        start_history.begin(u64::from_le_bytes(token.expose()), synced());
        let heard = record.heard.iter();
        let heard = heard.map(|it| (NodeId(it.node), Heard::new(it.disk, it.stamp.into())));
        let stamps = Self {
            folder: std::path::absolute(folder).map_err(failed)?,
            start_history,
            synced: Box::new(synced),
            heard: Mutex::new(heard.collect()),
            caught_by: OnceLock::new(),
            stored: Mutex::new(Some(record)),
        };
        stamps.save().map_err(failed)?;
        Ok(stamps)
    }

    /// This node's current stamp. It covers everything that the node has acknowledged so far.
    pub(crate) fn current(&self) -> Stamp {
        self.start_history.stamp((self.synced)())
    }

    /// The last stamp heard from this disk of `peer`.
    pub(crate) fn recall(&self, peer: NodeId, disk: DiskId) -> Option<Stamp> {
        self.heard.lock().get(&peer).filter(|heard| heard.disk == disk).map(Heard::stamp)
    }

    /// Checks that the folder has reached the stamp that `peer` remembers of this node. Returns whether
    /// the folder has been found to be an older copy, by this check or an earlier one.
    pub(crate) fn check_rollback(&self, peer: NodeId, remembered: Option<Stamp>) -> bool {
        if remembered.is_some_and(|stamp| !self.start_history.has_reached(stamp, (self.synced)())) {
            self.caught_by.get_or_init(|| peer);
        }
        self.caught_by.get().is_some()
    }

    /// Remembers the `stamp` of a peer that has passed its own rollback check. Returns the counter that
    /// the link's frames are to raise.
    pub(crate) fn hear(&self, peer: NodeId, disk: DiskId, stamp: Stamp) -> HeardCount {
        let mut all = self.heard.lock();
        let heard = all.entry(peer).or_insert_with(|| Heard::new(disk, stamp));
        if heard.disk != disk || heard.start.start < stamp.start {
            *heard = Heard::new(disk, stamp);
        }
        // Two handshakes can overlap. One that comes from an earlier start of the peer gets a counter
        // that nobody reads, so that its counts are not credited to the latest start.
        let is_current = (heard.start.start, heard.start.token) == (stamp.start, stamp.token);
        let count = if is_current { heard.count.clone() } else { HeardCount::default() };
        count.raise(stamp.synced);
        count
    }

    /// Writes the file, if anything in it has changed. It blocks.
    pub(crate) fn save(&self) -> io::Result<()> {
        let mut stored = self.stored.lock();
        let stored_heard = |(node, heard): (&NodeId, &Heard)| StoredHeard {
            node: node.0,
            disk: heard.disk,
            stamp: heard.stamp().into(),
        };
        let record = Record {
            starts: self.start_history.0.iter().map(|&start| start.into()).collect(),
            heard: self.heard.lock().iter().map(stored_heard).collect(),
            caught_by: self.caught_by.get().map(|node| node.0),
        };
        if let Some(stored) = stored.as_mut().filter(|stored| **stored != record) {
            record.store(&self.folder)?;
            *stored = record;
        }
        Ok(())
    }

    /// Saves for the last time, before the folder is unlocked.
    pub(crate) fn close(&self) {
        if let Err(error) = self.save() {
            tracing::warn!("cannot record how far the peers had come: {error}");
        }
        self.stored.lock().take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let stamp = StoredStamp { start: 1, token: 2, synced: 3 };
        let heard = vec![StoredHeard { node: 4, disk: DiskId(*b"the disk of no.4"), stamp }];
        let record = Record { starts: vec![stamp], heard, caught_by: Some(4) };
        const STAMP: &[u8] = b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0";
        let tail = b"\xb8\xff\xff\xff\x01\0\0\0\xc8\xff\xff\xff\x01\0\0\0\
            \x01\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0\x68\0\0\0\x01";
        let golden = [STAMP, b"\x04\0\0\0\0\0\0\0the disk of no.4", STAMP, tail].concat();
        assert_eq!(archive::encode(&record), golden);
    }
}
