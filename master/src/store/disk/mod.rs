//! The only module that names sled: an ordered map on disk, with atomic batches.
//!
//! Writes reach the disk in the order made, and are durable after a flush. The pinned sled shapes
//! the rest:
//!
//! - Long values are cut into [`chunks`], so a key must not be read while it is being written.
//! - A batch locks leaves left to right and a merge right to left, so there is one writer at a time.
//! - An iterator with a far bound may still walk to the end of the tree, so none is given one.
//! - It never evicts a leaf that it has written, whatever its cache size, so it is reopened after
//!   a certain amount of writing.
//! - It shortens its files only in later flushes, and not at all across a reopening, so it is
//!   [tidied](Disk::tidy).
//! - A failed write or read is its end, so a flush waits until the disk has room for it.

mod chunks;
mod files;
mod footprint;
mod handles;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::path::Path;
use std::{io, mem};

use itertools::{Either, Itertools};
use parking_lot::Mutex;
use raftstore::Bytes;

use super::Direction;
use super::budget::Budget;
use chunks::Area;
pub(super) use chunks::Batch;
#[cfg(test)]
pub(crate) use chunks::HEAD_BYTES;
use footprint::Footprint;
pub(super) use footprint::leaf_bytes;
use handles::Handles;

/// Keys per leaf. Sled records it, so it is part of the format.
const LEAF_KEYS: usize = 64;
/// How many keys a scan reads at a time: few at first, since many scans end early.
const PAGE_KEYS: Range<usize> = 8..512;
/// Less writing than this frees too little to tidy for.
const UNTIDY_BYTES: usize = 1 << 20;
/// One flush frees the disk, the next moves leaves into the gaps, and a third cuts the files.
const TIDYING_FLUSHES: usize = 3;

type Tree = sled::Tree<LEAF_KEYS>;

pub(super) struct Disk {
    budget: Budget,
    handles: Handles,
    writer: Mutex<Written>,
}

/// Estimates of what has been written.
#[derive(Default)]
struct Written {
    unflushed: Footprint,
    since_flush: usize,
    since_tidying: usize,
    /// What sled holds in memory until it is reopened.
    pinned_bytes: usize,
    pinned_leaves: u64,
    /// A failed flush is final, because a sync that is tried again may report success for lost bytes.
    flush_failed: bool,
    #[cfg(test)]
    most_leaves_loaded: u64,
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

    pub(super) fn head(&self) -> io::Result<&[u8]> {
        chunks::head(&self.stored)
    }
}

impl Disk {
    pub(super) fn open(folder: &Path, budget: Budget) -> io::Result<Self> {
        let handles = Handles::open(folder, budget.read_bytes)?;
        let disk = Self { budget, handles, writer: Mutex::default() };
        disk.sweep()?;
        Ok(disk)
    }

    pub(super) fn budget(&self) -> Budget {
        self.budget
    }

    pub(super) fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.handles.with(|tree| {
            let stored = tree.get(Area::Records.key(key))?;
            stored.map(|stored| chunks::assemble(tree, key, &stored)).transpose()
        })
    }

    /// The value, or at least [`chunks::HEAD_BYTES`] of its start.
    pub(super) fn head(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        let stored = self.handles.with(|tree| tree.get(Area::Records.key(key)))?;
        let shared = stored.map(Bytes::from_owner);
        shared.map(|stored| Ok(stored.slice_ref(chunks::head(&stored)?))).transpose()
    }

    pub(super) fn value(&self, found: &Found) -> io::Result<Bytes> {
        self.handles.with(|tree| chunks::assemble(tree, found.key(), &found.stored))
    }

    /// The keys in `range`. It is no snapshot: a key that changes meanwhile may be missed.
    pub(super) fn scan(
        &self,
        range: Range<Vec<u8>>,
        direction: Direction,
    ) -> impl Iterator<Item = io::Result<Found>> {
        self.pages(Area::Records, range, direction).flatten_ok()
    }

    /// No handle is kept between pages, so a slow reader does not hold up a reopening.
    fn pages(
        &self,
        area: Area,
        range: Range<Vec<u8>>,
        direction: Direction,
    ) -> impl Iterator<Item = io::Result<Vec<Found>>> {
        let mut next = Some((area.key(&range.start)..area.key(&range.end), PAGE_KEYS.start));
        std::iter::from_fn(move || {
            let (mut rest, keys) = next.take()?;
            let page = self.handles.with(|tree| read_page(tree, &rest, direction, keys));
            if let Some(last) = page.as_ref().ok().and_then(|page| page.get(keys - 1)) {
                match direction {
                    Direction::Forward => rest.start = [&last.key[..], &[0]].concat(),
                    Direction::Reverse => rest.end = last.key.to_vec(),
                }
                next = Some((rest, PAGE_KEYS.end.min(keys * 4)));
            }
            Some(page)
        })
    }

    /// Makes all the changes that `fill` sets, or none.
    pub(super) fn write(&self, fill: impl FnOnce(&mut Batch) -> io::Result<()>) -> io::Result<()> {
        let mut leaves_notes = false;
        self.change(|tree| {
            let mut batch = Batch::new(tree);
            fill(&mut batch)?;
            leaves_notes = batch.leaves_notes;
            batch.apply()
        })?;
        if leaves_notes { self.sweep() } else { Ok(()) }
    }

    fn sweep(&self) -> io::Result<()> {
        let everything = vec![]..vec![u8::MAX];
        for note in self.pages(Area::Notes, everything, Direction::Forward).flatten_ok() {
            let note = note?;
            self.change(|tree| chunks::sweep(tree, note.key()))?;
        }
        Ok(())
    }

    /// Removes the keys in `range` from first to last, and says whether there were any. Nothing else
    /// may be writing there. Chunks go last, and if a crash leaves some the next erasure finds them.
    pub(super) fn erase(&self, range: Range<Vec<u8>>) -> io::Result<bool> {
        let mut erased = false;
        let pages = |area| self.pages(area, range.clone(), Direction::Forward);
        for page in pages(Area::Records).chain(pages(Area::Chunks)).filter_ok(|it| !it.is_empty()) {
            let page = page?;
            self.change(|tree| {
                page.iter().try_for_each(|found| tree.remove(&found.key).map(drop))?;
                let bytes = page.iter().map(|found| found.key.len() + found.stored.len());
                Ok(Footprint::of_erasure(bytes.sum()))
            })?;
            erased = true;
        }
        Ok(erased)
    }

    /// Makes every write so far durable. With nothing to do it touches no file.
    pub(super) fn flush(&self) -> io::Result<()> {
        self.flush_written(&mut self.writer.lock())
    }

    /// Resolves, to the cause, if sled ever fails.
    pub(super) async fn failure(&self) -> io::Error {
        self.handles.failure().await
    }

    pub(super) fn is_waiting_for_room(&self) -> bool {
        self.handles.is_waiting_for_room()
    }

    /// The most leaves that one batch has brought into memory.
    #[cfg(test)]
    pub(super) fn most_leaves_loaded(&self) -> u64 {
        self.writer.lock().most_leaves_loaded
    }

    pub(super) fn is_untidy(&self) -> bool {
        self.writer.lock().since_tidying >= UNTIDY_BYTES
    }

    /// Gives back the disk that overwritten and removed records took.
    pub(super) fn tidy(&self) -> io::Result<()> {
        let mut written = self.writer.lock();
        self.flush_written(&mut written)?;
        self.shorten_files(&mut written)
    }

    /// Runs `work` as the only writer.
    fn change(&self, work: impl FnOnce(&Tree) -> io::Result<Footprint>) -> io::Result<()> {
        let mut written = self.writer.lock();
        let (footprint, leaves_loaded) = self.handles.with(|tree| {
            let misses = || tree.storage_stats().cache.cache_misses;
            let before = misses();
            Ok((work(tree)?, misses() - before))
        })?;
        #[cfg(test)]
        {
            written.most_leaves_loaded = written.most_leaves_loaded.max(leaves_loaded);
        }
        written.unflushed.add(footprint);
        written.since_flush += footprint.dirtied(leaves_loaded);
        if written.since_flush >= self.budget.flush_bytes {
            self.flush_written(&mut written)?;
        }
        Ok(())
    }

    fn flush_written(&self, written: &mut Written) -> io::Result<()> {
        if written.since_flush == 0 {
            return Ok(());
        }
        let flushed = self.flush_tree(written)?;
        written.since_tidying += mem::take(&mut written.since_flush);
        // A leaf that is written again takes no more memory. Sled does not say which those are, but
        // no more can be new than it has loaded or made.
        let stats = self.handles.with(|tree| Ok(tree.storage_stats().cache))?;
        let met = stats.cache_misses + stats.heap.allocator.objects_allocated;
        let fresh = flushed.objects_flushed.min(met - written.pinned_leaves);
        // Their compressed size is a floor, for small changes among large neighbours.
        let average = flushed.write_batch.heap_bytes_written / flushed.objects_flushed.max(1);
        written.pinned_leaves += fresh;
        written.pinned_bytes +=
            mem::take(&mut written.unflushed).pinned(fresh).max((average * fresh) as usize);
        if written.pinned_bytes >= self.budget.written_bytes {
            self.shorten_files(written)?;
            let _room = self.handles.claim_room(0)?;
            self.handles.reopen()?;
            metrics::counter!("master_store_reopenings_total").increment(1);
            (written.pinned_bytes, written.pinned_leaves) = (0, 0);
        }
        Ok(())
    }

    fn shorten_files(&self, written: &mut Written) -> io::Result<()> {
        for _ in 0..TIDYING_FLUSHES {
            let _room = self.handles.claim_room(0)?;
            self.handles
                .with(|tree| {
                    // This flush has nothing to write, and takes back what the dropped handles had
                    // freed.
                    tree.flush()?;
                    // Only one that writes cuts files. This marks the first leaf, and changes no key.
                    tree.compare_and_swap([], None::<&[u8]>, None::<&[u8]>).map(drop)
                })
                .inspect_err(|_| written.flush_failed = true)?;
            self.flush_tree(written)?;
        }
        written.since_tidying = 0;
        Ok(())
    }

    fn flush_tree(&self, written: &mut Written) -> io::Result<sled::FlushStats> {
        if mem::replace(&mut written.flush_failed, true) {
            return Err(io::Error::other("an earlier flush failed"));
        }
        let _room = self.handles.claim_room(written.unflushed.written(written.since_flush))?;
        let flushed = self.handles.flush()?;
        written.flush_failed = false;
        self.handles.drop_spares();
        metrics::counter!("master_store_flushes_total").increment(1);
        Ok(flushed)
    }
}

fn read_page(
    tree: &Tree,
    range: &Range<Vec<u8>>,
    direction: Direction,
    keys: usize,
) -> io::Result<Vec<Found>> {
    let (start, end) = (&range.start[..], &range.end[..]);
    let entries = match direction {
        Direction::Forward => Either::Left(tree.range(start..)),
        Direction::Reverse => Either::Right(tree.range(..end).rev()),
    };
    let is_inside = |found: &Found| (start..end).contains(&&found.key[..]);
    let mut page: Vec<_> = entries
        .map_ok(|(key, stored)| Found { key, stored })
        .take_while_inclusive(|found| found.as_ref().is_ok_and(is_inside))
        .take(keys)
        .try_collect()?;
    // A short-lived iterator never tells the cache of the leaves that it loads, so they would stay.
    for found in page.iter().step_by(LEAF_KEYS / 4).chain(page.last()) {
        tree.get(&found.key)?;
    }
    page.pop_if(|found| !is_inside(found));
    Ok(page)
}
