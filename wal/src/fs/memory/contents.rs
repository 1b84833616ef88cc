//! What is in the simulated page cache, what is on the disk, and what is on its way there.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, mem};

use parking_lot::Mutex;

pub(super) const SECTOR_BYTES: usize = 512;

/// One file's bytes, as the page cache shows them and as the disk holds them.
#[derive(Default)]
pub(super) struct Content {
    pub(super) cached: Vec<u8>,
    durable: Vec<u8>,
    /// Every unsynced version of every sector, oldest first, with its offset.
    unsynced: Vec<(usize, Vec<u8>)>,
}

impl Content {
    pub(super) fn grow(&mut self, size: usize) {
        if let Some(missing) = size.checked_sub(self.cached.len()) {
            self.cached.append(&mut vec![0; missing]);
        }
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        let end = offset + bytes.len();
        self.cached[offset..end].copy_from_slice(bytes);
        for start in (offset - offset % SECTOR_BYTES..end).step_by(SECTOR_BYTES) {
            let sector = &self.cached[start..self.cached.len().min(start + SECTOR_BYTES)];
            self.unsynced.push((start, sector.to_vec()));
        }
    }

    /// Decides the fate of the unsynced length and of each unsynced sector. If `lands` returns true it
    /// reaches the disk, and otherwise it never will.
    pub(super) fn settle(&mut self, mut lands: impl FnMut() -> bool) {
        if self.durable.len() < self.cached.len() && lands() {
            self.durable.append(&mut vec![0; self.cached.len() - self.durable.len()]);
        }
        for (start, sector) in mem::take(&mut self.unsynced) {
            if lands() && start < self.durable.len() {
                let length = sector.len().min(self.durable.len() - start);
                self.durable[start..][..length].copy_from_slice(&sector[..length]);
            }
        }
    }
}

pub(super) type Inode = Arc<Mutex<Content>>;

/// What a path names.
#[derive(Clone)]
enum Node {
    Folder,
    File(Inode),
}

type Names = BTreeMap<PathBuf, Node>;

/// Names in one folder that change together.
type NameChange = Vec<(PathBuf, Option<Node>)>;

fn apply(names: &mut Names, name_change: &NameChange) {
    for (path, node) in name_change {
        match node {
            Some(node) => names.insert(path.clone(), node.clone()),
            None => names.remove(path),
        };
    }
}

fn inodes(names: &Names) -> impl Iterator<Item = (&PathBuf, &Inode)> {
    names.iter().filter_map(|(path, node)| match node {
        Node::File(inode) => Some((path, inode)),
        Node::Folder => None,
    })
}

/// All paths, as the page cache shows them and as the disk holds them.
#[derive(Default)]
pub(super) struct DiskContents {
    cached: Names,
    durable: Names,
    unsynced: Vec<NameChange>,
}

impl DiskContents {
    fn change_names(&mut self, name_change: NameChange) {
        apply(&mut self.cached, &name_change);
        self.unsynced.push(name_change);
    }

    /// Makes a folder. Its missing ancestors are durable at once, as if they had been there all along.
    pub(super) fn create_folder(&mut self, path: &Path) {
        for ancestor in path.ancestors().skip(1) {
            if !self.cached.contains_key(ancestor) {
                self.cached.insert(ancestor.to_owned(), Node::Folder);
                self.durable.insert(ancestor.to_owned(), Node::Folder);
            }
        }
        if !self.cached.contains_key(path) {
            self.change_names(vec![(path.to_owned(), Some(Node::Folder))]);
        }
    }

    pub(super) fn list(&self, folder: &Path) -> Vec<String> {
        let children = self.cached.keys().filter(|path| path.parent() == Some(folder));
        children.filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned())).collect()
    }

    pub(super) fn create(&mut self, path: &Path) -> Inode {
        let inode = Inode::default();
        self.change_names(vec![(path.to_owned(), Some(Node::File(inode.clone())))]);
        inode
    }

    pub(super) fn open(&self, path: &Path) -> io::Result<Inode> {
        match self.cached.get(path) {
            Some(Node::File(inode)) => Ok(inode.clone()),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let node = Node::File(self.open(from)?);
        self.change_names(vec![(from.to_owned(), None), (to.to_owned(), Some(node))]);
        Ok(())
    }

    pub(super) fn remove(&mut self, path: &Path) -> io::Result<()> {
        self.open(path)?;
        self.change_names(vec![(path.to_owned(), None)]);
        Ok(())
    }

    pub(super) fn files(&self) -> Vec<PathBuf> {
        inodes(&self.cached).map(|(path, _)| path.clone()).collect()
    }

    pub(super) fn used_bytes(&self) -> u64 {
        inodes(&self.cached).map(|(_, inode)| inode.lock().cached.len() as u64).sum()
    }

    pub(super) fn is_synced(&self) -> bool {
        self.unsynced.is_empty()
            && inodes(&self.cached).all(|(_, inode)| inode.lock().unsynced.is_empty())
    }

    pub(super) fn sync_folder(&mut self, folder: &Path) {
        for name_change in
            self.unsynced.extract_if(.., |name_change| name_change[0].0.parent() == Some(folder))
        {
            apply(&mut self.durable, &name_change);
        }
    }

    pub(super) fn sync_everything(&mut self, succeeds: bool) {
        inodes(&self.cached).for_each(|(_, inode)| inode.lock().settle(|| succeeds));
        if succeeds {
            self.unsynced.drain(..).for_each(|name_change| apply(&mut self.durable, &name_change));
        }
    }

    /// Keeps the unsynced changes for which `lands` returns true, and reloads the cache from the disk.
    pub(super) fn lose_power(&mut self, mut lands: impl FnMut() -> bool) {
        for name_change in self.unsynced.drain(..).filter(|_| lands()) {
            apply(&mut self.durable, &name_change);
        }
        self.cached.clear();
        // A folder sorts before its contents. If the folder was lost, they are lost with it.
        for (path, node) in mem::take(&mut self.durable) {
            if path.parent().is_some_and(|parent| !self.cached.contains_key(parent)) {
                continue;
            }
            if let Node::File(inode) = &node {
                let mut content = inode.lock();
                content.settle(&mut lands);
                content.cached = content.durable.clone();
            }
            self.cached.insert(path, node);
        }
        self.durable = self.cached.clone();
    }
}
