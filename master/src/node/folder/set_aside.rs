//! Keeps data that may be the only copy of acknowledged writes, before the node is rebuilt.
//!
//! What is set aside becomes a data folder of its own under `set-aside/`, which `master wal dump` can
//! read and `master recover` can make into a cluster. A store that is kept elsewhere is set aside
//! beside itself, under the same name. Nothing here is ever deleted but by an operator.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use raftstore::{PartitionConfig, PartitionId, StoppedNode};
use raftstore_api::Address;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{DataFolder, JoinState, LOG_FOLDER, NODE_FILE, NodeFile, STORE_FOLDER, create};
use crate::base::format::versioned;
use crate::base::record_file;
use crate::node::peers::NodeIdentity;

const FOLDER: &str = "set-aside";
/// A copy is made here, and moved into [`FOLDER`] once it is whole.
const DRAFT_FOLDER: &str = "set-aside.new";
/// Holds the [`Successor`] while the node is being replaced.
const SUCCESSOR_FILE: &str = "successor";
/// An empty file that asks the next start to copy the data folder.
const COPY_REQUEST_FILE: &str = "copy-wanted";

/// The ticket of the life that takes over from a folder that is an older copy.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Successor(Uuid);

versioned!(Successor, "ticket of the node's successor", 1);

/// The contradicted replicas whose data has been copied, and may now be dropped.
#[derive(Clone, Default)]
pub(crate) struct Refills {
    copied: Arc<Mutex<BTreeSet<PartitionId>>>,
    /// The copy could not be made, so another restart would be of no use.
    pub(crate) has_failed: bool,
}

impl Refills {
    pub(crate) fn failed() -> Self {
        Self { has_failed: true, ..Self::default() }
    }

    /// Lets the replica be refilled once, if it is one of these. A second time needs a new copy.
    pub(crate) fn permit(&self, id: PartitionId, config: PartitionConfig) -> PartitionConfig {
        if self.copied.lock().remove(&id) { config.refill_if_contradicted() } else { config }
    }
}

impl DataFolder {
    /// The ticket with which the node asks to be replaced. It is the same however often this is asked.
    pub(crate) fn successor(&self) -> Result<Uuid> {
        if let Some(ticket) = self.pending_successor()? {
            return Ok(ticket);
        }
        let (file, ticket) = (self.path.join(SUCCESSOR_FILE), Uuid::new_v4());
        record_file::store(&file, &Successor(ticket))
            .with_context(|| format!("cannot write {}", file.display()))?;
        Ok(ticket)
    }

    /// Whether a crash came in the middle of [`begin_next_incarnation`](Self::begin_next_incarnation).
    pub(crate) fn is_half_replaced(&self) -> Result<bool> {
        Ok(self.pending_successor()?.is_some() && !Self::log_folder(&self.path).exists())
    }

    /// Moves the old life's data aside, and takes the successor's seat. Returns where the data is.
    pub(crate) fn begin_next_incarnation(
        &mut self,
        identity: NodeIdentity,
        listener: Address,
    ) -> Result<PathBuf> {
        let ticket = self.successor()?;
        let name = format!("replaced-{}", ticket.simple());
        let (aside, store_aside) = self.places(&name);
        let move_all = || {
            create(&aside)?;
            create(&store_aside)?;
            record_file::store(&aside.join(NODE_FILE), &self.node_file)?;
            // The log goes first: its absence is what tells the next start to finish this.
            move_durably(&Self::log_folder(&self.path), &aside.join(LOG_FOLDER))?;
            move_durably(&self.store, &store_aside.join(STORE_FOLDER))
        };
        move_all().with_context(|| format!("cannot move the data to {}", aside.display()))?;
        let state = JoinState::Joined { identity, listener };
        self.node_file = NodeFile { number: self.node_file.number, ticket, state };
        self.save()?;
        Ok(aside)
    }

    /// Has the next start copy the folder, which cannot be done while the node writes to it.
    pub(crate) fn request_copy(&self) -> Result<()> {
        let file = self.path.join(COPY_REQUEST_FILE);
        fs::write(&file, "").with_context(|| format!("cannot write {}", file.display()))
    }

    /// Makes the copy that was requested, if any. Returns where it is, and the replicas that it is for.
    pub(crate) fn copy_if_requested(&self) -> Result<Option<(PathBuf, Refills)>> {
        // A crash after this loses only the request: the replicas are still contradicted, and ask again.
        match fs::remove_file(self.path.join(COPY_REQUEST_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            removed => removed?,
        }
        let (log, mut contradicted) = (Self::log_folder(&self.path), BTreeSet::new());
        let stopped = StoppedNode::open(&log)?;
        for id in stopped.partitions() {
            contradicted.extend(stopped.replica(id)?.contradicted_by.map(|_| id));
        }
        if contradicted.is_empty() {
            return Ok(None);
        }
        let (aside, store_aside) =
            self.places(&format!("contradicted-{}", Uuid::new_v4().simple()));
        let drafts = [self.path.join(DRAFT_FOLDER), self.store.with_file_name(DRAFT_FOLDER)];
        // The original is whole, and half a copy would only keep the disk full.
        let discard_drafts = || drafts.iter().for_each(|draft| _ = fs::remove_dir_all(draft));
        let copy_all = || {
            copy_durably(&log, &drafts[0].join(LOG_FOLDER))?;
            copy_durably(&self.store, &drafts[1].join(STORE_FOLDER))?;
            record_file::store(&drafts[0].join(NODE_FILE), &self.node_file)?;
            [(&drafts[1], &store_aside), (&drafts[0], &aside)].into_iter().try_for_each(
                |(draft, place)| {
                    create(place.parent().expect("it is in the folder for what is set aside"))?;
                    move_durably(draft, place)
                },
            )
        };
        discard_drafts();
        copy_all()
            .inspect_err(|_| discard_drafts())
            .with_context(|| format!("cannot copy the data to {}", aside.display()))?;
        Ok(Some((aside, Refills { copied: Arc::new(contradicted.into()), has_failed: false })))
    }

    /// How many folders have been set aside, and not yet deleted by an operator.
    pub(crate) fn set_aside_count(&self) -> usize {
        fs::read_dir(self.path.join(FOLDER)).map_or(0, Iterator::count)
    }

    /// The file outlives a replacement that has ended, and then holds the folder's own ticket.
    fn pending_successor(&self) -> Result<Option<Uuid>> {
        let file = self.path.join(SUCCESSOR_FILE);
        let stored: Option<Successor> =
            record_file::load(&file).with_context(|| format!("cannot read {}", file.display()))?;
        Ok(stored.map(|successor| successor.0).filter(|ticket| *ticket != self.ticket()))
    }

    /// Where the data folder's part and the store's part of something go.
    fn places(&self, name: &str) -> (PathBuf, PathBuf) {
        (self.path.join(FOLDER).join(name), self.store.with_file_name(FOLDER).join(name))
    }
}

/// Does nothing if an earlier try has moved it already.
fn move_durably(from: &Path, to: &Path) -> io::Result<()> {
    if from.exists() {
        fs::rename(from, to)?;
    }
    [to, from].into_iter().filter_map(Path::parent).try_for_each(|it| File::open(it)?.sync_all())
}

fn copy_durably(from: &Path, to: &Path) -> io::Result<()> {
    let folder = create(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let copy = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            copy_durably(&entry.path(), &copy)?;
        } else {
            fs::copy(entry.path(), &copy)?;
            File::open(copy)?.sync_all()?;
        }
    }
    folder.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::format::assert_pinned;
    use crate::node::peers::protocol::tests::identity;

    #[test]
    fn the_bytes_are_pinned() {
        assert_pinned(
            Successor(Uuid::from_bytes(*b"0123456789abcdef")),
            b"\x01\x100123456789abcdef",
        );
    }

    #[test]
    fn a_replacement_that_was_cut_short_goes_on_with_the_same_ticket_and_keeps_all_data() {
        let (data, apart) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let open = || DataFolder::open(data.path(), apart.path(), 2.try_into().unwrap()).unwrap();
        let mut folder = open();
        folder.record_identity(identity(), "h:2".parse().unwrap()).unwrap();
        for part in [data.path().join(LOG_FOLDER), apart.path().join(STORE_FOLDER)] {
            fs::create_dir_all(part.join("inside")).unwrap();
        }
        let ticket = folder.successor().unwrap();
        let (aside, store_aside) = folder.places(&format!("replaced-{}", ticket.simple()));
        assert!(!folder.is_half_replaced().unwrap());
        create(&aside).unwrap();
        move_durably(&data.path().join(LOG_FOLDER), &aside.join(LOG_FOLDER)).unwrap();
        drop(folder);

        let mut folder = open();
        assert!(folder.is_half_replaced().unwrap());
        assert_eq!(
            folder.begin_next_incarnation(identity(), "h:2".parse().unwrap()).unwrap(),
            aside
        );
        assert_eq!(folder.ticket(), ticket);
        assert!(!folder.is_half_replaced().unwrap());
        assert!(aside.join("raft/inside").exists() && store_aside.join("store/inside").exists());
        assert_ne!(folder.successor().unwrap(), ticket);
    }
}
