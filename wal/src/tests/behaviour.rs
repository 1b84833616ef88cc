//! What callers rely on when nothing goes wrong with the disk.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;
use crate::ReadError;

fn journal_bytes(disk: &MemoryDisk) -> usize {
    files_named(disk, "journal-")
        .iter()
        .filter_map(|path| disk.content(path))
        .map(|content| content.len())
        .sum()
}

#[test]
fn reads_stop_at_the_byte_limit_but_return_at_least_one_entry() {
    let wal = open(&MemoryDisk::new(0));
    // Ten entries in a segment, two in the tail and eight in the journal.
    for indexes in [1..=10, 11..=12] {
        commit(&wal, |batch| append(batch, ONE, indexes, 1000));
        wal.checkpoint().unwrap();
    }
    commit(&wal, |batch| append(batch, ONE, 13..=20, 1000));
    for from in 1..=20 {
        for (max_bytes, count) in [(0, 1), (1999, 1), (2000, 2), (15_500, 15)] {
            let entries = wal.read(ONE, Index(from), Index(99), max_bytes).unwrap();
            let expected: Vec<_> =
                (from..=20).take(count).map(|index| entry(ONE, index, 1000)).collect();
            assert!(entries == expected, "from {from}, within {max_bytes} bytes");
        }
    }
    assert!((20_000..20_200).contains(&wal.group(ONE).unwrap().bytes));
}

#[test]
fn entries_outside_the_log_are_unavailable() {
    let wal = open(&MemoryDisk::new(0));
    commit(&wal, |batch| {
        append(batch, ONE, 1..=9, 10);
        batch.compact(ONE, Index(3));
        batch.truncate(ONE, Index(7));
    });
    for (id, from, through) in [(ONE, 0, 5), (ONE, 3, 5), (ONE, 8, 9), (ONE, 6, 5), (TWO, 1, 1)] {
        let outcome = wal.read(id, Index(from), Index(through), 100);
        assert!(matches!(outcome, Err(ReadError::Unavailable)), "{id} {from} {through}");
    }
}

#[test]
fn an_append_out_of_order_marks_the_group_until_it_is_reset() {
    let disk = MemoryDisk::new(0);
    let wal = open(&disk);
    commit(&wal, |batch| append(batch, ONE, 2..=2, 10));
    wal.checkpoint().unwrap();
    let wal = crash_and_reopen(&disk, wal);
    let error = wal.read(ONE, Index(1), Index(2), 100).unwrap_err();
    assert_eq!(error.to_string(), "entry 2 of group 1 was appended out of order");
    commit(&wal, |batch| {
        batch.reset(ONE, Index(1));
        append(batch, ONE, 2..=2, 10);
    });
    assert_entries(&wal, ONE, 2..=2, 10);
}

#[test]
fn options_and_batches_past_their_limits_are_refused() {
    let disk = MemoryDisk::new(0);
    for options in [options(&disk).journal_bytes(4096), options(&disk).max_mappings(0)] {
        assert!(matches!(open_with(options), Err(Error::InvalidOption(_))));
    }
    let wal = open(&disk);
    let receipt = submit(&wal, batch(|batch| batch.set_state(ONE, &vec![0; Batch::MAX_BYTES])));
    assert!(receipt.recv().is_err());
    assert!(matches!(wal.close(), Err(Error::BatchTooLarge(_))));
}

#[test]
fn close_finishes_queued_writes_in_order_and_drops_later_ones() {
    let disk = MemoryDisk::new(0);
    let wal = open(&disk);
    let (done, order) = mpsc::channel();
    for index in 1..=500 {
        let done = done.clone();
        wal.write(batch(|batch| append(batch, ONE, index..=index, 10)), move || {
            done.send(index).unwrap()
        });
    }
    wal.close().unwrap();
    assert!(order.try_iter().eq(1..=500));
    assert!(files_named(&disk, "abort").is_empty());
    assert!(submit(&wal, Batch::default()).recv().is_err());
    assert!(matches!(wal.checkpoint(), Err(Error::Closed)));
    wal.close().unwrap();

    assert_entries(&crash_and_reopen(&disk, wal), ONE, 1..=500, 10);
    assert_eq!(files_named(&disk, "abort").len(), 1);
}

#[test]
fn a_callback_may_drop_the_last_handle() {
    let wal = open(&MemoryDisk::new(0));
    let (hand_over, handed) = mpsc::channel::<Wal>();
    let (done, dropped) = mpsc::channel();
    wal.write(Batch::default(), move || {
        drop(handed.recv());
        done.send(()).unwrap();
    });
    hand_over.send(wal).unwrap();
    dropped.recv().unwrap();
}

#[test]
fn short_logs_and_entries_compacted_in_time_cost_no_file() {
    let disk = MemoryDisk::new(0);
    let wal = open(&disk);
    commit(&wal, |batch| {
        append(batch, ONE, 1..=3, 100);
        append(batch, TWO, 1..=100, 1000);
        batch.compact(TWO, Index(99));
    });
    wal.checkpoint().unwrap();
    assert!(files_named(&disk, ".segment").is_empty());
    assert_entries(&crash_and_reopen(&disk, wal), TWO, 100..=100, 1000);
}

#[test]
fn a_checkpoint_writes_only_the_groups_that_changed() {
    let disk = MemoryDisk::new(0);
    let wal = open(&disk);
    commit(&wal, |batch| (1..=1000).for_each(|id| append(batch, GroupId(id), 1..=1, 100)));
    wal.checkpoint().unwrap();
    let table = files_named(&disk, "checkpoint-").remove(0);
    let before = disk.content(&table).unwrap().len();
    commit(&wal, |batch| append(batch, ONE, 2..=2, 100));
    wal.checkpoint().unwrap();
    assert!((200..300).contains(&(disk.content(&table).unwrap().len() - before)));

    wait_for_spare_file(&disk);
    let calls = disk.calls();
    wal.checkpoint().unwrap();
    assert_eq!(disk.calls(), calls, "with nothing new there is no I/O");
}

#[test]
fn the_journal_keeps_to_its_bound_and_returns_to_it_after_a_larger_batch() {
    const BOUND: usize = 128 << 10;
    let disk = MemoryDisk::new(0);
    let wal = open_with(options(&disk).journal_bytes(BOUND as u64)).unwrap();
    for index in 1..=200 {
        commit(&wal, |batch| append(batch, ONE, index..=index, 5000));
        assert!(journal_bytes(&disk) <= BOUND);
    }
    commit(&wal, |batch| append(batch, TWO, 1..=1, 3 * BOUND));
    commit(&wal, |batch| append(batch, ONE, 201..=201, 5000));
    wait_until(|| journal_bytes(&disk) <= BOUND);
    let wal = crash_and_reopen(&disk, wal);
    assert_entries(&wal, ONE, 1..=201, 5000);
    assert_entries(&wal, TWO, 1..=1, 3 * BOUND);
}

#[test]
fn there_may_be_more_segments_than_mappings() {
    let disk = MemoryDisk::new(0);
    let wal = open_with(options(&disk).max_mappings(8)).unwrap();
    for indexes in [1..=5, 6..=10] {
        commit(&wal, |batch| {
            (1..=100).for_each(|id| append(batch, GroupId(id), indexes.clone(), 1000))
        });
        wal.checkpoint().unwrap();
    }
    (1..=100).for_each(|id| assert_entries(&wal, GroupId(id), 1..=10, 1000));
    assert_eq!((files_named(&disk, ".segment").len(), disk.mappings()), (100, 8));
}

#[test]
fn compaction_during_a_read_is_never_taken_for_damage() {
    let folder = tempfile::tempdir().unwrap();
    let wal = Wal::open(folder.path(), Options::default().max_mappings(1)).unwrap();
    commit(&wal, |batch| append(batch, ONE, 1..=20, 1000));
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                let from = wal.group(ONE).unwrap().compacted.0 + 1;
                match wal.read(ONE, Index(from), Index(u64::MAX), usize::MAX) {
                    Ok(entries) => {
                        assert!(
                            entries
                                .iter()
                                .zip(from..)
                                .all(|(found, index)| *found == entry(ONE, index, 1000))
                        );
                    }
                    Err(error) => assert!(matches!(error, ReadError::Unavailable), "{error}"),
                }
            }
        });
        for round in 1..=100 {
            commit(&wal, |batch| {
                append(batch, ONE, round * 20 + 1..=round * 20 + 20, 1000);
                batch.compact(ONE, Index(round * 20 - 5));
            });
            wal.checkpoint().unwrap();
        }
        is_done.store(true, Ordering::Relaxed);
    });
}
