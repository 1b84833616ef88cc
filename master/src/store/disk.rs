//! The only module that names sled: an ordered map on disk, with atomic batches.
//!
//! Writes reach the disk in the order made, and are durable after a flush. The pinned sled shapes
//! the rest:
//!
//! - It rewrites a whole leaf to change one key, so leaves are small and long values are cut into
//!   chunks. A key must not be read while it is being written.
//! - A batch locks leaves left to right and a merge right to left, so there is one writer at a time.
//! - A handle cannot be shared between threads, so each call borrows one from a pool.
//! - An iterator with an upper bound still walks to the end of the tree, so none is given one.
//! - It never evicts a leaf that it has written, whatever its cache size, so it is reopened after
//!   a certain amount of writing.

use std::fs::File;
use std::io;
use std::mem;
use std::ops::Range;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use parking_lot::{Mutex, RwLock};
use raftstore::Bytes;
use serde::{Deserialize, Serialize};

use super::footprint::Footprint;
use crate::format::{self, Format, FormatError};

/// Keys per leaf. Sled records it, so it is part of the format.
const LEAF_KEYS: usize = 64;
const CHUNK_BYTES: usize = 16 << 10;
const CACHE_BYTES: usize = 64 << 20;
/// How many keys a scan reads at a time.
const PAGE_KEYS: usize = 512;
/// A flush holds a second copy of all that it writes, so one is forced after this much.
const FLUSH_AFTER_BYTES: usize = 32 << 20;
const REOPEN_AFTER_BYTES: usize = 128 << 20;

/// The first byte of a sled key.
const RECORDS: u8 = 1;
const CHUNKS: u8 = 2;

/// A value in sled.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Stored<'a> {
    Whole(#[serde(with = "serde_bytes")] &'a [u8]),
    /// The value is in this many chunks, each of them `Whole`.
    Chunked(u32),
}

impl Format for Stored<'_> {
    const NAME: &'static str = "value in the store";
    const VERSION: u8 = 1;
}

fn record_key(key: &[u8]) -> Vec<u8> {
    [&[RECORDS], key].concat()
}

/// The suffix has a fixed length, so the chunks of two keys never collide.
fn chunk_key(key: &[u8], number: u32) -> Vec<u8> {
    [&[CHUNKS], key, &number.to_be_bytes()].concat()
}

type Tree = sled::Tree<LEAF_KEYS>;

pub(super) struct Disk {
    folder: PathBuf,
    writer: Mutex<Written>,
    /// Handles that nobody has borrowed. The last one stays, to be cloned, unless a reopening has
    /// failed. A borrower holds the outer lock shared.
    handles: RwLock<Mutex<Vec<Tree>>>,
}

/// Estimates of the memory that sled holds for writes.
#[derive(Default)]
struct Written {
    unflushed: Footprint,
    since_flush: usize,
    since_open: usize,
    /// Final, because a sync that is tried again may report success for bytes that it lost.
    flush_failed: bool,
}

/// A key that a scan has found. Its value is read only if it is wanted.
pub(super) struct Found {
    key: sled::InlineArray,
    stored: sled::InlineArray,
}

impl Found {
    pub(super) fn key(&self) -> &[u8] {
        &self.key[1..]
    }
}

fn open_tree(folder: &Path) -> io::Result<Tree> {
    let config = sled::Config::new()
        .path(folder)
        .cache_capacity_bytes(CACHE_BYTES)
        .zstd_compression_level(1);
    // With no interval at all, sled would flush whenever an iterator is dropped.
    let database: sled::Db<LEAF_KEYS> = config.flush_every_ms(Some(usize::MAX)).open()?;
    Ok(Tree::clone(&database))
}

impl Disk {
    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        let handles = RwLock::new(Mutex::new(vec![open_tree(folder)?]));
        // Sled syncs its own folder, and not the entry that names it.
        File::open(folder.join(".."))?.sync_all()?;
        Ok(Self { folder: folder.to_owned(), writer: Mutex::default(), handles })
    }

    /// Calls must not nest: a reopening that waits for the outer one would block the inner.
    fn with_tree<T>(&self, work: impl FnOnce(&Tree) -> io::Result<T>) -> io::Result<T> {
        let handles = self.handles.read();
        let tree = {
            let mut idle = handles.lock();
            if idle.len() > 1 { idle.pop() } else { idle.first().cloned() }
        };
        let tree = tree.ok_or_else(|| io::Error::other("sled could not be reopened"))?;
        let result = work(&tree);
        handles.lock().push(tree);
        result
    }

    pub(super) fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        let stored = self.with_tree(|tree| tree.get(record_key(key)))?;
        stored.map(|stored| self.assemble(key, &stored)).transpose()
    }

    /// The keys in `range`, in order. It is no snapshot: a key that changes meanwhile may be missed.
    pub(super) fn scan(&self, range: Range<Vec<u8>>) -> impl Iterator<Item = io::Result<Found>> {
        self.pages(RECORDS, range).flatten_ok()
    }

    /// No handle is kept between pages, so a slow reader does not hold up a reopening.
    fn pages(
        &self,
        area: u8,
        range: Range<Vec<u8>>,
    ) -> impl Iterator<Item = io::Result<Vec<Found>>> {
        let [start, end] = [range.start, range.end].map(|key| [&[area], &key[..]].concat());
        let mut next = Some(start);
        std::iter::from_fn(move || {
            let start = next.take()?;
            let page = self.with_tree(|tree| read_page(tree, &start, &end));
            if let Some(last) = page.as_ref().ok().and_then(|page| page.get(PAGE_KEYS - 1)) {
                next = Some([&last.key[..], &[0]].concat());
            }
            Some(page)
        })
    }

    pub(super) fn value(&self, found: &Found) -> io::Result<Bytes> {
        self.assemble(found.key(), &found.stored)
    }

    fn assemble(&self, key: &[u8], stored: &[u8]) -> io::Result<Bytes> {
        let chunks = match format::decode(stored)? {
            Stored::Whole(value) => return Ok(Bytes::copy_from_slice(value)),
            Stored::Chunked(chunks) => chunks,
        };
        let mut value = Vec::new();
        for number in 0..chunks {
            let chunk = self.with_tree(|tree| tree.get(chunk_key(key, number)))?;
            match chunk.as_deref().map(format::decode).transpose()? {
                Some(Stored::Whole(bytes)) => value.extend_from_slice(bytes),
                _ => return Err(FormatError::malformed::<Stored>("a chunk is missing").into()),
            }
        }
        Ok(value.into())
    }

    /// Makes all the changes or none. A key may appear once, and `None` removes it.
    pub(super) fn write<'a>(
        &self,
        changes: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> io::Result<()> {
        self.change(|tree| {
            let (mut batch, mut footprint) = (sled::Batch::default(), Footprint::default());
            for (key, value) in changes {
                footprint.add(add_change(tree, &mut batch, key, value)?);
            }
            tree.apply_batch(batch).map(|()| footprint)
        })
    }

    /// Removes the keys in `range` from first to last, and says whether there were any. Nothing else
    /// may be writing there. Chunks go last, and if a crash leaves some the next erasure finds them.
    pub(super) fn erase(&self, range: Range<Vec<u8>>) -> io::Result<bool> {
        let mut erased = false;
        let pages = self.pages(RECORDS, range.clone()).chain(self.pages(CHUNKS, range));
        for page in pages.filter_ok(|page| !page.is_empty()) {
            let page = page?;
            // A batch would leave the emptied leaves in the tree.
            self.change(|tree| {
                page.iter()
                    .map(|found| {
                        tree.remove(&found.key).map(|_| found.key.len() + found.stored.len())
                    })
                    .sum::<io::Result<usize>>()
                    .map(Footprint::of_erasure)
            })?;
            erased = true;
        }
        Ok(erased)
    }

    /// Makes every write so far durable. With nothing to do it touches no file.
    pub(super) fn flush(&self) -> io::Result<()> {
        self.flush_written(&mut self.writer.lock())
    }

    /// Runs `work` as the only writer.
    fn change(&self, work: impl FnOnce(&Tree) -> io::Result<Footprint>) -> io::Result<()> {
        let mut written = self.writer.lock();
        let (footprint, leaves_loaded) = self.with_tree(|tree| {
            let misses = || tree.storage_stats().cache.cache_misses;
            let before = misses();
            Ok((work(tree)?, misses() - before))
        })?;
        written.unflushed.add(footprint);
        written.since_flush += footprint.across(leaves_loaded);
        if written.since_flush >= FLUSH_AFTER_BYTES {
            self.flush_written(&mut written)
        } else {
            Ok(())
        }
    }

    fn flush_written(&self, written: &mut Written) -> io::Result<()> {
        if written.since_flush == 0 {
            return Ok(());
        }
        if written.flush_failed {
            return Err(io::Error::other("an earlier flush failed"));
        }
        written.flush_failed = true;
        let flushed = self.with_tree(Tree::flush)?;
        written.flush_failed = false;
        metrics::counter!("master_store_flushes_total").increment(1);
        // Only a flush tells of the leaves that readers had loaded. Their compressed size is a floor,
        // for small changes among large neighbours.
        written.since_open += mem::take(&mut written.since_flush)
            .max(mem::take(&mut written.unflushed).across(flushed.objects_flushed))
            .max(flushed.write_batch.heap_bytes_written as usize);
        if written.since_open >= REOPEN_AFTER_BYTES {
            let mut handles = self.handles.write();
            handles.get_mut().clear();
            handles.get_mut().push(open_tree(&self.folder)?);
            written.since_open = 0;
        }
        Ok(())
    }
}

fn read_page(tree: &Tree, start: &[u8], end: &[u8]) -> io::Result<Vec<Found>> {
    let entries = tree
        .range(start..)
        .take_while(|entry| entry.as_ref().map_or(true, |(key, _)| &key[..] < end));
    let page: Vec<_> =
        entries.take(PAGE_KEYS).map_ok(|(key, stored)| Found { key, stored }).try_collect()?;
    // A short-lived iterator never tells the cache of the leaves that it loads, so they would stay.
    for found in page.iter().step_by(LEAF_KEYS / 2) {
        tree.get(&found.key)?;
    }
    Ok(page)
}

fn add_change(
    tree: &Tree,
    batch: &mut sled::Batch,
    key: &[u8],
    value: Option<&[u8]>,
) -> io::Result<Footprint> {
    let record = record_key(key);
    let old = tree.get(&record)?;
    let (old_chunks, old_bytes) = match old.as_deref().map(format::decode).transpose()? {
        Some(Stored::Chunked(chunks)) => (chunks, chunks as usize * CHUNK_BYTES),
        Some(Stored::Whole(value)) => (0, value.len()),
        None => (0, 0),
    };
    // A later change to the same key in a batch replaces these.
    (0..old_chunks).for_each(|number| batch.remove(chunk_key(key, number)));
    match value {
        None => batch.remove(record),
        Some(value) if value.len() <= CHUNK_BYTES => {
            batch.insert(record, format::encode(&Stored::Whole(value)))
        }
        Some(value) => {
            for (chunk, number) in value.chunks(CHUNK_BYTES).zip(0..) {
                batch.insert(chunk_key(key, number), format::encode(&Stored::Whole(chunk)));
            }
            batch.insert(
                record,
                format::encode(&Stored::Chunked(value.len().div_ceil(CHUNK_BYTES) as u32)),
            );
        }
    }
    let bytes = value.map_or(0, <[u8]>::len).max(old_bytes);
    Ok(Footprint::of_change(key.len() + bytes, LEAF_KEYS * (key.len() + bytes.min(CHUNK_BYTES))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_in_sled_are_pinned() {
        format::assert_pinned(Stored::Whole(b"abc"), b"\x01\x00\x03abc");
        format::assert_pinned(Stored::Chunked(3), b"\x01\x01\x03");
        assert_eq!(record_key(b"key"), b"\x01key");
        assert_eq!(chunk_key(b"key", 2), b"\x02key\0\0\0\x02");
    }

    #[test]
    fn a_value_that_shrinks_or_is_erased_leaves_no_chunks() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path()).unwrap();
        let sled_keys = || disk.with_tree(|tree| Ok(tree.iter().count())).unwrap();
        for (length, keys) in
            [(3 * CHUNK_BYTES + 1, 5), (2 * CHUNK_BYTES, 3), (CHUNK_BYTES, 1), (CHUNK_BYTES + 1, 3)]
        {
            let value: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
            disk.write([(&b"key"[..], Some(&value[..]))]).unwrap();
            assert_eq!(disk.get(b"key").unwrap().unwrap(), value);
            assert_eq!(sled_keys(), keys);
        }
        assert!(disk.erase(b"k".to_vec()..b"l".to_vec()).unwrap());
        assert_eq!(sled_keys(), 0);
    }

    #[test]
    fn a_scan_goes_on_across_a_reopening() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path()).unwrap();
        let keys = (0..2 * PAGE_KEYS as u32).map(u32::to_be_bytes).collect_vec();
        disk.write(keys.iter().map(|key| (&key[..], Some(&key[..])))).unwrap();
        let mut values =
            disk.scan(vec![0]..vec![1]).map(|found| disk.value(&found.unwrap()).unwrap());
        let first = values.next();

        disk.writer.lock().since_open = REOPEN_AFTER_BYTES;
        disk.flush().unwrap();
        assert_eq!(disk.writer.lock().since_open, 0);
        assert!(first.into_iter().chain(values).eq(keys.iter().map(|key| &key[..])));
    }

    #[test]
    fn scattered_changes_count_their_whole_leaves_and_a_bulk_load_little_more_than_itself() {
        const KEYS: usize = 16 * LEAF_KEYS;
        const DATA_BYTES: usize = KEYS * CHUNK_BYTES;
        let keys = (0..KEYS as u32).map(u32::to_be_bytes).collect_vec();
        let large = vec![7; CHUNK_BYTES];
        let write = |disk: &Disk, step: usize, value: Option<&[u8]>| {
            disk.write(keys.iter().step_by(step).map(|key| (&key[..], value))).unwrap();
            let before_flush = disk.writer.lock().since_flush;
            disk.flush().unwrap();
            (before_flush, disk.writer.lock().since_open)
        };
        for (value, read_first) in [(Some(&large[..]), false), (None, false), (Some(b"x"), true)] {
            let folder = tempfile::tempdir().unwrap();
            let (_, loaded) = write(&Disk::open(folder.path()).unwrap(), 1, Some(&large));
            assert!((DATA_BYTES..3 * DATA_BYTES).contains(&loaded), "{loaded}");

            let disk = Disk::open(folder.path()).unwrap();
            if read_first {
                keys.iter().for_each(|key| assert!(disk.get(key).unwrap().is_some()));
            }
            // A bulk load leaves its leaves half full, so this changes every other one.
            let (before_flush, pinned) = write(&disk, LEAF_KEYS, value);
            assert!(pinned >= DATA_BYTES / 2, "{pinned}");
            assert!(read_first || before_flush >= DATA_BYTES / 2, "{before_flush}");
        }
    }
}
