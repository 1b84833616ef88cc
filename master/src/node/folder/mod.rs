//! A node's data folder: its lock, its layout, and the file that says which node owns it.
//!
//! | entry | content |
//! |---|---|
//! | `node` | The node's number, the folder's ticket, and whether the node has joined a cluster |
//! | `raft/` | The library's files |
//! | `store/` | The state machines' data, unless the store is kept elsewhere |
//! | `forked` | Why the node must not serve, if it has found a second copy of its cluster |
//!
//! [`DataFolder::open`] locks the folder, reads or creates the node file, and has `privacy` close the
//! folder to other users. `set_aside` preserves the old data when the node is rebuilt. All of this
//! blocks on the disk, and none of it uses the network.

mod privacy;
mod set_aside;

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use atomicwrites::{AllowOverwrite, AtomicFile};
use raftstore_api::{Address, NodeNumber};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::peers::NodeIdentity;
use crate::base::format::versioned;
use crate::base::{record_file, text_file};
pub(crate) use set_aside::{Refills, keep_diverged};

const NODE_FILE: &str = "node";
/// While this text file exists the node serves nothing, and gives the file's text as the reason.
const FORK_FILE: &str = "forked";
const LOG_FOLDER: &str = "raft";
const STORE_FOLDER: &str = "store";

/// The content of the node file.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct NodeFile {
    number: NodeNumber,
    /// A random id of this folder, by which the cluster recognises a repeated join request.
    ticket: Uuid,
    state: JoinState,
}

versioned!(NodeFile, "node's identity file", 1);

/// Whether the folder's node belongs to a cluster.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum JoinState {
    Joining,
    Joined {
        identity: NodeIdentity,
        /// The value of `--listen` when the node joined.
        listener: Address,
    },
    /// The node has been removed or replaced.
    Retired,
}

/// An open data folder, which stays locked until this value is dropped. Its methods block on the disk.
pub(crate) struct DataFolder {
    path: PathBuf,
    store: PathBuf,
    node_file: NodeFile,
    _lock: File,
}

impl DataFolder {
    /// Opens and locks the folder. A folder that is unused is claimed for node `number`, and one that
    /// belongs to another node is refused. The store is in `store_parent`, which may be `path` itself.
    pub(crate) fn open(path: &Path, store_parent: &Path, number: NodeNumber) -> Result<Self> {
        let name = path.display();
        let lock = create(path).with_context(|| format!("cannot use the data folder {name}"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "the data folder {name} is locked by another process: stop it, or use another folder"
            ),
            locked => locked.with_context(|| format!("cannot lock the data folder {name}"))?,
        }
        let (file, store) = (path.join(NODE_FILE), store_parent.join(STORE_FOLDER));
        let stored: Option<NodeFile> =
            record_file::load(&file).with_context(|| format!("cannot read {}", file.display()))?;
        let is_new = stored.is_none();
        if is_new
            && let Some(part) =
                [path.join(LOG_FOLDER), store.clone()].iter().find(|part| part.exists())
        {
            bail!(
                "{} is missing, though there is {}: put the file back, or if the rest of the node is lost remove that too",
                file.display(),
                part.display()
            );
        }
        let node_file = stored.unwrap_or(NodeFile {
            number,
            ticket: Uuid::new_v4(),
            state: JoinState::Joining,
        });
        let owner = node_file.number;
        ensure!(
            owner == number,
            "the data folder {name} belongs to node {owner}, not to node {number}"
        );
        let folder = Self { path: path.to_owned(), store, node_file, _lock: lock };
        privacy::restrict(path, store_parent);
        if is_new {
            folder.save()?;
        }
        Ok(folder)
    }

    /// Where the library keeps its files.
    pub(crate) fn log_folder(path: &Path) -> PathBuf {
        path.join(LOG_FOLDER)
    }

    pub(crate) fn store_folder(&self) -> &Path {
        &self.store
    }

    pub(crate) fn ticket(&self) -> Uuid {
        self.node_file.ticket
    }

    pub(crate) fn identity(&self) -> Option<&NodeIdentity> {
        match &self.node_file.state {
            JoinState::Joined { identity, .. } => Some(identity),
            JoinState::Joining | JoinState::Retired => None,
        }
    }

    /// The address under which the node joined, provided that `--listen` has not changed since then.
    pub(crate) fn first_address(&self, listener_now: &Address) -> Option<&Address> {
        match &self.node_file.state {
            JoinState::Joined { identity, listener } if listener == listener_now => {
                identity.directory.address_of(identity.id)
            }
            _ => None,
        }
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.node_file.state == JoinState::Retired
    }

    /// Durably records that the node has joined or founded a cluster.
    pub(crate) fn record_identity(
        &mut self,
        identity: NodeIdentity,
        listener: Address,
    ) -> Result<()> {
        self.node_file.state = JoinState::Joined { identity, listener };
        self.save()
    }

    /// Durably records that the node has been removed or replaced.
    pub(crate) fn retire(&mut self) -> Result<()> {
        self.node_file.state = JoinState::Retired;
        self.save()
    }

    /// The reason that [`mark_forked`](Self::mark_forked) has stored, if there is one.
    pub(crate) fn fork(&self) -> Result<Option<String>> {
        let file = self.path.join(FORK_FILE);
        let read = |file| text_file::read(file).context("cannot read why the node stopped serving");
        file.exists().then(|| read(&file)).transpose()
    }

    /// Records that the node serves a second copy of its cluster, which keeps it from serving even
    /// after a restart. Returns the stored reason: `cause`, with advice for the operator.
    pub(crate) fn mark_forked(&self, cause: &str) -> Result<String> {
        let file = self.path.join(FORK_FILE);
        let name = file.display();
        let reason = format!(
            "the node has stopped serving, since {cause}. To read what it took meanwhile, keep those nodes \
             from reaching it, delete {name}, and restart it"
        );
        AtomicFile::new(&file, AllowOverwrite)
            .write(|file| file.write_all(reason.as_bytes()))
            .with_context(|| format!("cannot write {name}"))?;
        Ok(reason)
    }

    fn save(&self) -> Result<()> {
        let file = self.path.join(NODE_FILE);
        record_file::store(&file, &self.node_file)
            .with_context(|| format!("cannot write {}", file.display()))
    }
}

/// Creates the folder and any missing parents, and syncs them so that they survive a power cut. Returns
/// the open folder.
fn create(path: &Path) -> io::Result<File> {
    let path = std::path::absolute(path)?;
    let new_folders = path.ancestors().take_while(|folder| !folder.exists()).count();
    fs::create_dir_all(&path)?;
    for parent in path.ancestors().skip(1).take(new_folders) {
        File::open(parent)?.sync_all()?;
    }
    File::open(path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::format::assert_pinned;
    use crate::node::peers::protocol::tests::{IDENTITY, identity};

    #[test]
    fn a_node_file_with_a_flipped_bit_or_cut_short_is_reported_as_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let open = || DataFolder::open(folder.path(), folder.path(), 2.try_into().unwrap());
        open().unwrap().record_identity(identity(), "h:2".parse().unwrap()).unwrap();
        let file = folder.path().join(NODE_FILE);
        let whole = fs::read(&file).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1 << (at % 8);
            for damaged in [&flipped, &whole[..at]] {
                fs::write(&file, damaged).unwrap();
                let error = format!("{:#}", open().err().unwrap());
                assert!(error.contains("/node: the node's identity file is damaged"), "{error}");
            }
        }
        fs::write(&file, whole).unwrap();
        assert_eq!(open().unwrap().identity(), Some(&identity()));
    }

    #[test]
    fn the_bytes_are_pinned() {
        const HEAD: &[u8] = b"\x01\x02\x100123456789abcdef";
        let (number, ticket) = (2.try_into().unwrap(), Uuid::from_bytes(*b"0123456789abcdef"));
        let joined = JoinState::Joined { identity: identity(), listener: "h:2".parse().unwrap() };
        for (state, tail) in [
            (JoinState::Joining, b"\x00".to_vec()),
            (joined, [b"\x01", IDENTITY, b"\x03h:2"].concat()),
            (JoinState::Retired, b"\x02".to_vec()),
        ] {
            assert_pinned(NodeFile { number, ticket, state }, &[HEAD, &tail].concat());
        }
    }
}
