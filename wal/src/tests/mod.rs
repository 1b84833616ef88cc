//! Tests of the log as a whole, and the helpers that they share.
//!
//! Most tests open a real [`Wal`], with its threads, on a [`MemoryDisk`] that they can crash, fill or
//! damage. `real_disk` has the tests that need the operating system's file system.

mod behaviour;
mod crashes;
mod damage;
mod failures;
mod formats;
mod fuzzing;
mod model;
mod real_disk;

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::control::Control;
use crate::fs::{MemoryDisk, NamedFolder};
use crate::{Batch, Error, GroupId, Index, Options, Wal};

const FOLDER: &str = "/data/wal";
const ONE: GroupId = GroupId(1);
const TWO: GroupId = GroupId(2);

fn options(disk: &MemoryDisk) -> Options {
    Options::default().journal_bytes(2 << 20).file_system(disk.file_system())
}

fn open_with(options: Options) -> Result<Wal, Error> {
    Wal::open(Path::new(FOLDER), options)
}

fn open(disk: &MemoryDisk) -> Wal {
    open_with(options(disk)).unwrap()
}

fn crash_and_reopen(disk: &MemoryDisk, wal: Wal) -> Wal {
    disk.crash();
    drop(wal);
    open(disk)
}

/// Writes a batch. The result receives once if the batch is acknowledged, and disconnects if it never
/// will be.
fn submit(wal: &Wal, batch: Batch) -> mpsc::Receiver<()> {
    let (done, durable) = mpsc::channel();
    wal.write(batch, move || done.send(()).unwrap_or_default());
    durable
}

fn batch(fill: impl FnOnce(&mut Batch)) -> Batch {
    let mut batch = Batch::default();
    fill(&mut batch);
    batch
}

/// Writes the batch that `fill` builds, and waits until it is durable.
fn commit(wal: &Wal, fill: impl FnOnce(&mut Batch)) {
    submit(wal, batch(fill)).recv().expect("the batch is acknowledged");
}

/// Makes an entry whose content depends on its group, index and size, so that a misplaced one shows.
fn entry(id: GroupId, index: u64, size: usize) -> Vec<u8> {
    let word = format!("<{id}/{index}/{size}>");
    let mut entry = word.repeat(size.div_ceil(word.len())).into_bytes();
    entry.truncate(size);
    entry
}

/// Appends entries, creating the group if need be.
fn append(batch: &mut Batch, id: GroupId, indexes: RangeInclusive<u64>, size: usize) {
    batch.set_state(id, b"state");
    for index in indexes {
        batch.append(id, Index(index), &[&entry(id, index, size)]);
    }
}

#[track_caller]
fn assert_entries(wal: &Wal, id: GroupId, indexes: RangeInclusive<u64>, size: usize) {
    let found = wal.read(id, Index(*indexes.start()), Index(*indexes.end()), usize::MAX).unwrap();
    let expected: Vec<_> = indexes.map(|index| entry(id, index, size)).collect();
    assert!(found == expected, "group {id} holds other entries");
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120), "the condition never held");
        thread::park_timeout(Duration::from_millis(5));
    }
}

fn files_named(disk: &MemoryDisk, part: &str) -> Vec<PathBuf> {
    let is_named = |path: &PathBuf| path.file_name().unwrap().to_string_lossy().contains(part);
    disk.files().into_iter().filter(is_named).collect()
}

fn overwrite(disk: &MemoryDisk, path: &Path, offset: usize, bytes: &[u8]) {
    let file = disk.file_system().open(path).unwrap();
    file.write_at(offset as u64, bytes).unwrap();
    file.sync().unwrap();
}

/// Waits until the grower has made and published the second journal file, and so has gone quiet.
fn wait_for_spare_file(disk: &MemoryDisk) {
    let folder = NamedFolder::new(&disk.file_system(), Path::new(FOLDER)).unwrap();
    wait_until(|| {
        Control::open(&folder).unwrap().manifest().journal.len() == 2 && disk.is_synced()
    });
}
