//! Sled's handles. One cannot be shared between threads, so each call borrows one from a pool.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::{Mutex, RwLock};

use super::{LEAF_KEYS, Tree};

/// Sled moves leaves to shorten a file that is emptier than this. Rewriting every leaf once halves
/// the fill, and at more than a half each would then be written a second time.
const FILE_FILL: f32 = 0.5;

pub(super) struct Handles {
    folder: PathBuf,
    cache_bytes: usize,
    /// Those that nobody has borrowed. The last one stays, to be cloned, unless a reopening has
    /// failed. A borrower holds the outer lock shared.
    idle: RwLock<Mutex<Vec<Tree>>>,
}

impl Handles {
    pub(super) fn open(folder: &Path, cache_bytes: usize) -> io::Result<Self> {
        let handles = Self { folder: folder.to_owned(), cache_bytes, idle: RwLock::default() };
        handles.reopen()?;
        // Sled syncs its own folder, and not the entry that names it.
        File::open(folder.join(".."))?.sync_all()?;
        Ok(handles)
    }

    /// Closes sled and opens it again, which drops all that it has in memory.
    pub(super) fn reopen(&self) -> io::Result<()> {
        let mut idle = self.idle.write();
        idle.get_mut().clear();
        let mut config = sled::Config::new()
            .path(&self.folder)
            .cache_capacity_bytes(self.cache_bytes)
            .zstd_compression_level(1)
            // With no interval at all, sled would flush whenever an iterator is dropped.
            .flush_every_ms(Some(usize::MAX));
        config.target_heap_file_fill_ratio = FILE_FILL;
        let database: sled::Db<LEAF_KEYS> = config.open()?;
        idle.get_mut().push(Tree::clone(&database));
        Ok(())
    }

    /// Calls must not nest: a reopening that waits for the outer one would block the inner.
    pub(super) fn with<T>(&self, work: impl FnOnce(&Tree) -> io::Result<T>) -> io::Result<T> {
        let pool = self.idle.read();
        let tree = {
            let mut idle = pool.lock();
            if idle.len() > 1 { idle.pop() } else { idle.first().cloned() }
        };
        let tree = tree.ok_or_else(|| io::Error::other("sled could not be reopened"))?;
        let result = work(&tree);
        pool.lock().push(tree);
        result
    }

    /// Drops the spare handles. Each keeps some of the disk that it has freed until it is dropped.
    pub(super) fn drop_spares(&self) {
        self.idle.read().lock().truncate(1);
    }
}
