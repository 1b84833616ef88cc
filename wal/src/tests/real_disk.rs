//! Tests on the operating system's file system, for what the simulated disk cannot show.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

fn disk_usage(path: &Path) -> u64 {
    let children = fs::read_dir(path)
        .unwrap()
        .flatten()
        .filter_map(|child| Some((child.path(), child.metadata().ok()?)));
    children
        .map(|(path, file)| if file.is_dir() { disk_usage(&path) } else { file.blocks() * 512 })
        .sum()
}

#[test]
fn compacting_a_thousand_small_groups_frees_the_disk_with_no_explicit_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let wal = Wal::open(folder.path(), Options::default().journal_bytes(32 << 20)).unwrap();
    let groups = || (1..=1000).map(GroupId);
    for id in groups() {
        submit(&wal, batch(|batch| append(batch, id, 1..=40, 200)));
    }
    commit(&wal, |_| {});
    wal.checkpoint().unwrap();
    let segments = folder.path().join("segments");
    assert_eq!(fs::read_dir(&segments).unwrap().count(), 1000);
    assert!(disk_usage(folder.path()) > 16 << 20);
    let descriptors = fs::read_dir("/proc/self/fd")
        .unwrap()
        .flatten()
        .filter_map(|fd| fs::read_link(fd.path()).ok());
    assert!(descriptors.filter(|target| target.starts_with(folder.path())).count() < 30);

    commit(&wal, |batch| groups().for_each(|id| batch.compact(id, Index(38))));
    wait_until(|| disk_usage(&segments) == 0 && disk_usage(folder.path()) < 6 << 20);
    wal.close().unwrap();
    let wal = Wal::open(folder.path(), Options::default()).unwrap();
    groups().for_each(|id| assert_entries(&wal, id, 39..=40, 200));
}

#[test]
fn an_entry_of_the_largest_size_survives_replay_and_a_checkpoint() {
    const SIZE: usize = (32 << 20) + 100;
    let folder = tempfile::tempdir().unwrap();
    let reopen = || Wal::open(folder.path(), Options::default()).unwrap();
    commit(&reopen(), |batch| append(batch, ONE, 1..=1, SIZE));
    commit(&reopen(), |batch| append(batch, TWO, 1..=1, 100));
    reopen().checkpoint().unwrap();
    let wal = reopen();
    assert_entries(&wal, ONE, 1..=1, SIZE);
    assert_entries(&wal, TWO, 1..=1, 100);
}
