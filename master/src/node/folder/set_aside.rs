//! Preserves a node's data before a rebuild, since it may be the only copy of acknowledged writes.
//!
//! A node that is damaged, or runs on an older copy of its folder, is replaced by its next incarnation,
//! and its data is *moved* aside. A node with contradicted replicas keeps its incarnation, so its data is *copied*
//! aside, and then only those replicas are emptied and refilled.
//!
//! What is set aside becomes a data folder of its own under `set-aside/`, which `master wal dump` can
//! read and `master recover` can make into a cluster. A store that is kept elsewhere goes into a
//! `set-aside/` next to it, under the same name. A single replica that differs from the others is kept
//! there as one file. Only an operator ever deletes what has been set aside.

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

pub(super) const FOLDER: &str = "set-aside";
/// A copy is made here, and moved into [`FOLDER`] once it is whole.
const DRAFT_FOLDER: &str = "set-aside.new";
/// A diverged replica's state is written here, and moved into [`FOLDER`] once it is whole.
const DIVERGED_DRAFT_FILE: &str = "diverged.new";
/// Holds the [`Successor`] while the node is being replaced.
const SUCCESSOR_FILE: &str = "successor";
/// Holds the [`Damage`] that the node has found.
const DAMAGE_FILE: &str = "damaged";
/// An empty file that asks the next start to copy the data folder.
const COPY_REQUEST_FILE: &str = "copy-wanted";

/// The ticket of the incarnation that takes over when this folder turns out to be an older copy.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Successor(Uuid);

versioned!(Successor, "ticket of the node's successor", 1);

/// What is damaged in the data of the incarnation with this ticket.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Damage {
    ticket: Uuid,
    cause: String,
}

versioned!(Damage, "record of damage", 1);

/// The contradicted replicas whose data has been copied aside, and which may therefore be emptied and
/// refilled by their leaders.
#[derive(Clone, Default)]
pub(crate) struct Refills {
    copied: Arc<Mutex<BTreeSet<PartitionId>>>,
    /// Whether the copy could not be made, in which case another restart would be of no use.
    pub(crate) has_failed: bool,
}

impl Refills {
    pub(crate) fn failed() -> Self {
        Self { has_failed: true, ..Self::default() }
    }

    /// Adds permission for a refill to `config`, if the replica's data has been copied. The permission
    /// is given only once, since a second refill would drop data that is not in the copy.
    pub(crate) fn permit(&self, config: PartitionConfig) -> PartitionConfig {
        if self.copied.lock().remove(&config.id()) {
            config.refill_if_contradicted()
        } else {
            config
        }
    }
}

impl DataFolder {
    /// Returns the ticket with which the node asks to be replaced. The first call stores it, so it
    /// stays the same across retries and restarts.
    pub(crate) fn successor(&self) -> Result<Uuid> {
        if let Some(ticket) = self.pending_successor()? {
            return Ok(ticket);
        }
        let (file, ticket) = (self.path.join(SUCCESSOR_FILE), Uuid::new_v4());
        record_file::store(&file, &Successor(ticket))
            .with_context(|| format!("cannot write {}", file.display()))?;
        Ok(ticket)
    }

    /// Durably records that the node's data is damaged. The record is what lets a replacement go on after
    /// a crash, since the damage may not be met again soon.
    pub(crate) fn mark_damaged(&self, cause: &str) -> Result<()> {
        let file = self.path.join(DAMAGE_FILE);
        record_file::store(&file, &Damage { ticket: self.ticket(), cause: cause.to_owned() })
            .with_context(|| format!("cannot write {}", file.display()))
    }

    /// The damage that has been recorded for this incarnation, with advice for the operator.
    pub(crate) fn damage(&self) -> Result<Option<String>> {
        let file = self.path.join(DAMAGE_FILE);
        let name = file.display();
        let stored: Option<Damage> =
            record_file::load(&file).with_context(|| format!("cannot read {name}"))?;
        Ok(stored.filter(|damage| damage.ticket == self.ticket()).map(|Damage { cause, .. }| {
            format!("its data is damaged: {cause} (to try the data again, delete {name} and restart the node)")
        }))
    }

    /// Whether a crash interrupted [`begin_next_incarnation`](Self::begin_next_incarnation).
    pub(crate) fn is_half_replaced(&self) -> Result<bool> {
        Ok(self.pending_successor()?.is_some() && !Self::log_folder(&self.path).exists())
    }

    /// Moves the old incarnation's data aside, and records the successor's identity and ticket. Returns
    /// where the data is. After a crash, calling it again finishes the job.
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
            // The log must move first, since a missing log is what tells the next start to finish an
            // interrupted move.
            move_durably(&Self::log_folder(&self.path), &aside.join(LOG_FOLDER))?;
            move_durably(&self.store, &store_aside.join(STORE_FOLDER))
        };
        move_all().with_context(|| format!("cannot move the data to {}", aside.display()))?;
        let state = JoinState::Joined { identity, listener };
        self.node_file = NodeFile { number: self.node_file.number, ticket, state };
        self.save()?;
        // A record that stays names the old ticket, and is ignored.
        _ = fs::remove_file(self.path.join(DAMAGE_FILE));
        Ok(aside)
    }

    /// Asks the next start to copy the folder. A copy cannot be made while the node writes to it.
    pub(crate) fn request_copy(&self) -> Result<()> {
        let file = self.path.join(COPY_REQUEST_FILE);
        fs::write(&file, "").with_context(|| format!("cannot write {}", file.display()))
    }

    /// Makes the copy that was requested, if any replica is contradicted. Returns where the copy is,
    /// and the replicas that may be refilled.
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
        // An unfinished copy can go: the original is whole, and the copy would only keep the disk full.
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

    /// The successor's ticket, if a replacement is under way. The file stays after a replacement has
    /// ended, but it then holds the folder's own ticket and is ignored.
    fn pending_successor(&self) -> Result<Option<Uuid>> {
        let file = self.path.join(SUCCESSOR_FILE);
        let stored: Option<Successor> =
            record_file::load(&file).with_context(|| format!("cannot read {}", file.display()))?;
        Ok(stored.map(|successor| successor.0).filter(|ticket| *ticket != self.ticket()))
    }

    /// The two folders that are set aside under `name`: one in the data folder, and one next to the
    /// store. They are the same folder if the store is in the data folder.
    fn places(&self, name: &str) -> (PathBuf, PathBuf) {
        (self.path.join(FOLDER).join(name), self.store.with_file_name(FOLDER).join(name))
    }
}

/// Durably keeps the state of a replica that differs from the others, as `write` gives it, in a file of its
/// own. Returns that file.
pub(crate) fn keep_diverged(
    data_folder: &Path,
    id: PartitionId,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<PathBuf> {
    let (draft, folder) = (data_folder.join(DIVERGED_DRAFT_FILE), data_folder.join(FOLDER));
    let place = folder.join(format!("diverged-{id}-{}", Uuid::new_v4().simple()));
    let keep = || {
        let mut file = File::create(&draft)?;
        write(&mut file)?;
        file.sync_all()?;
        create(&folder)?;
        move_durably(&draft, &place)
    };
    keep().inspect_err(|_| _ = fs::remove_file(&draft)).map(|()| place)
}

/// Renames a folder and syncs both parents. The rename is skipped if an earlier try has done it.
fn move_durably(from: &Path, to: &Path) -> io::Result<()> {
    if from.exists() {
        fs::rename(from, to)?;
    }
    [to, from].into_iter().filter_map(Path::parent).try_for_each(|it| File::open(it)?.sync_all())
}

/// Copies a folder recursively, and syncs every file and folder of the copy.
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
        let damage = Damage { ticket: Uuid::from_bytes(*b"0123456789abcdef"), cause: "x".into() };
        assert_pinned(damage, b"\x01\x100123456789abcdef\x01x");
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
