//! How the log behaves when a sync fails or hangs, and when the disk fills up.

use std::sync::Arc;

use parking_lot::Mutex;

use super::*;

/// Opens a log, and returns it with the list of errors that its failure hook receives.
fn open_watched(disk: &MemoryDisk) -> (Wal, Arc<Mutex<Vec<Error>>>) {
    let failures = Arc::new(Mutex::new(Vec::new()));
    let seen = failures.clone();
    let options = options(disk).on_failure(move |error| seen.lock().push(error.clone()));
    (open_with(options).unwrap(), failures)
}

#[test]
fn one_failed_journal_sync_is_final_though_the_next_would_succeed() {
    let disk = MemoryDisk::new(0);
    let (wal, failures) = open_watched(&disk);
    commit(&wal, |batch| append(batch, ONE, 1..=1, 100));
    wait_for_spare_file(&disk);
    disk.fail_sync_after(0);
    for index in 2..=3 {
        assert!(
            submit(&wal, batch(|batch| append(batch, ONE, index..=index, 100))).recv().is_err()
        );
    }
    assert!(matches!(wal.checkpoint(), Err(Error::NotDurable { .. })));
    assert!(matches!(wal.close(), Err(Error::NotDurable { .. })));
    assert_eq!(failures.lock().len(), 1);

    // The page cache still shows the batch whose sync failed. Once a reader has seen that batch, it
    // must survive a crash.
    let wal = open(&disk);
    assert_entries(&wal, ONE, 1..=2, 100);
    assert_entries(&crash_and_reopen(&disk, wal), ONE, 1..=2, 100);
}

#[test]
fn a_failure_of_any_sync_in_a_checkpoint_is_final_and_loses_nothing() {
    for groups in [1, 20] {
        for syncs in 0.. {
            let disk = MemoryDisk::new(syncs);
            let (wal, failures) = open_watched(&disk);
            commit(&wal, |batch| {
                (1..=groups).for_each(|id| append(batch, GroupId(id), 1..=5, 1000))
            });
            wait_for_spare_file(&disk);
            disk.fail_sync_after(syncs);
            if wal.checkpoint().is_ok() {
                assert!(syncs >= 4, "segments, table, folder and control file are all synced");
                break;
            }
            assert!(submit(&wal, batch(|batch| batch.set_state(ONE, b"later"))).recv().is_err());
            assert!(wal.checkpoint().is_err());
            assert_eq!(failures.lock().len(), 1);
            let wal = crash_and_reopen(&disk, wal);
            (1..=groups).for_each(|id| assert_entries(&wal, GroupId(id), 1..=5, 1000));
        }
    }
}

#[test]
fn a_panic_in_a_callback_fails_the_log() {
    let (wal, failures) = open_watched(&MemoryDisk::new(0));
    wal.write(Batch::default(), || panic!("in a callback"));
    assert!(matches!(wal.close(), Err(Error::Panicked(_))));
    assert_eq!(failures.lock().len(), 1);
}

#[test]
fn reads_go_on_while_a_checkpoint_hangs() {
    let disk = MemoryDisk::new(0);
    let wal = open(&disk);
    commit(&wal, |batch| append(batch, ONE, 1..=10, 1000));
    wal.checkpoint().unwrap();
    commit(&wal, |batch| append(batch, ONE, 11..=20, 1000));
    wait_for_spare_file(&disk);
    disk.hang_syncs(true);
    thread::scope(|scope| {
        scope.spawn(|| wal.checkpoint().unwrap());
        disk.wait_for_hung_sync();
        assert_entries(&wal, ONE, 1..=20, 1000);
        disk.hang_syncs(false);
    });
}

#[test]
fn a_disk_that_fills_at_any_write_of_a_checkpoint_loses_nothing_and_recovers() {
    // Five entries of this size are too many for a tail, so each group needs a segment.
    const BYTES: usize = 14_000;
    for room in (0..).step_by(4096) {
        let disk = MemoryDisk::new(room);
        let (wal, failures) = open_watched(&disk);
        commit(&wal, |batch| {
            append(batch, ONE, 1..=5, BYTES);
            append(batch, TWO, 1..=5, BYTES);
            batch.set_snapshot(TWO, &[7; 5000]);
        });
        wait_for_spare_file(&disk);
        let used = disk.used_bytes();
        disk.set_capacity(Some(used + room));
        let Err(error) = wal.checkpoint() else {
            assert!(room > 144 << 10, "both segments and the checkpoint file ran out of space");
            assert!(room < 160 << 10, "a full disk gets segments with no room to spare");
            break;
        };
        assert!(error.is_out_of_space() && wal.is_full(), "{error}");
        commit(&wal, |batch| batch.set_state(ONE, b"a vote"));
        assert!(failures.lock().is_empty());

        let wal = crash_and_reopen(&disk, wal);
        disk.set_capacity(None);
        wal.checkpoint().unwrap();
        assert_eq!(wal.group(ONE).unwrap().state, &b"a vote"[..]);
        [ONE, TWO].into_iter().for_each(|id| assert_entries(&wal, id, 1..=5, BYTES));
    }
}

#[test]
fn a_removal_frees_a_full_disk_by_itself() {
    let disk = MemoryDisk::new(0);
    let wal = open(&disk);
    commit(&wal, |batch| append(batch, ONE, 1..=100, 1000));
    wal.checkpoint().unwrap();
    wait_for_spare_file(&disk);
    disk.set_capacity(Some(disk.used_bytes()));
    commit(&wal, |batch| append(batch, TWO, 1..=10, 1000));
    assert!(wal.checkpoint().is_err() && wal.is_full());

    commit(&wal, |batch| batch.remove(ONE, b"gone"));
    wait_until(|| !wal.is_full());
    let wal = crash_and_reopen(&disk, wal);
    assert_eq!(wal.groups(), [TWO]);
    assert_entries(&wal, TWO, 1..=10, 1000);
}

#[test]
fn writes_wait_while_the_journal_cannot_grow_and_then_resume() {
    let disk = MemoryDisk::new(0);
    disk.set_capacity(Some(10_000));
    let wal = open(&disk);
    let receipt = submit(&wal, batch(|batch| append(batch, ONE, 1..=1, 100)));
    wait_until(|| wal.is_full());
    assert!(receipt.try_recv().is_err());
    disk.set_capacity(None);
    receipt.recv().unwrap();
    wait_until(|| !wal.is_full());
}

#[test]
fn close_does_not_wait_for_disk_space() {
    let disk = MemoryDisk::new(0);
    disk.set_capacity(Some(10_000));
    let wal = open(&disk);
    let receipt = submit(&wal, batch(|batch| append(batch, ONE, 1..=1, 100)));
    assert!(matches!(wal.close(), Err(Error::Abandoned)));
    assert!(receipt.recv().is_err());
}

#[test]
fn a_disk_too_full_for_a_new_log_gives_an_error_and_opens_later() {
    let disk = MemoryDisk::new(0);
    disk.set_capacity(Some(0));
    assert!(open_with(options(&disk)).unwrap_err().is_out_of_space());
    disk.set_capacity(None);
    commit(&open(&disk), |batch| append(batch, ONE, 1..=1, 100));
}
