//! Opens and flushes a sled database, with the checks that the pinned version needs ([`files`]).

mod files;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::thread;
use std::time::Duration;

pub(super) use files::{MARK_FILE, has_data, has_mark, remove_all_but_mark};

/// Keys per leaf. Sled records it, so it is part of the format.
pub(super) const LEAF_KEYS: usize = 64;
/// Sled's cache of leaves that have only been read.
const CACHE_BYTES: usize = 16 << 20;
const LOCK_INTERVAL: Duration = Duration::from_millis(100);
const LOCK_TRIES: usize = 50;

/// A handle to a database. It cannot be shared between threads, but its clones can go to others.
pub(super) type Tree = sled::Tree<LEAF_KEYS>;

/// Opens the database in `folder`, or creates one.
///
/// Sled gives its locks up only by closing them, and a child of this process shares them between its
/// fork and its exec. So they can outlast the last handle by a moment, which this waits for.
pub(super) fn open(folder: &Path) -> io::Result<Tree> {
    for _ in 0..LOCK_TRIES {
        match try_to_open(folder) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(LOCK_INTERVAL),
            opened => return opened,
        }
    }
    try_to_open(folder)
}

fn try_to_open(folder: &Path) -> io::Result<Tree> {
    files::before_opening(folder)?;
    let database: sled::Db<LEAF_KEYS> = sled::Config::new()
        .path(folder)
        .cache_capacity_bytes(CACHE_BYTES)
        .zstd_compression_level(1)
        // With no interval at all, sled would flush whenever an iterator is dropped.
        .flush_every_ms(Some(usize::MAX))
        .open()?;
    files::after_opening(folder)?;
    Ok(Tree::clone(&database))
}

/// Makes all writes so far durable. Only one caller at a time may flush a database.
pub(super) fn flush(tree: &Tree, folder: &Path) -> io::Result<()> {
    tree.flush()?;
    files::after_flush(folder)
}
