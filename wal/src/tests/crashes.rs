//! Crashes at any moment: the log that reopens is a prefix of the batches submitted, and holds
//! every one that was acknowledged or seen.

use super::model::Model;
use super::*;

/// Runs one process on the disk, from its open until a fault or the end of its random work. `history`
/// holds the model after each batch that may survive. Each acknowledgement removes the version that it
/// rules out.
fn live(disk: &MemoryDisk, random: &mut fastrand::Rng, history: &mut Vec<Model>) {
    match random.u8(..8) {
        0 => disk.kill_after(random.u64(..40)),
        1..=4 => disk.kill_after(random.u64(..250)),
        5 => disk.fail_sync_after(random.u64(..60)),
        _ => {}
    }
    let file_system = disk.file_system();
    let options = options(disk)
        .journal_bytes([64 << 10, 256 << 10][random.usize(..2)])
        .max_mappings([2, 100][random.usize(..2)]);
    let wal = match open_with(options) {
        Ok(wal) => wal,
        Err(Error::Io { .. } | Error::NotDurable { .. }) => return,
        Err(error) => panic!("a crash was taken for damage: {error}"),
    };
    // A process that has been killed cannot open its segments, and that says nothing of the log.
    let is_dead = || file_system.list(Path::new(FOLDER)).is_err();
    let check = |history: &mut Vec<Model>, random: &mut fastrand::Rng| match Model::of(&wal, random)
    {
        Ok(found) => {
            assert!(history.contains(&found), "the log is not a prefix of what was submitted");
            *history = vec![found];
        }
        Err(error) => assert!(is_dead(), "{error}"),
    };
    check(history, random);

    for _ in 0..random.usize(..25) {
        if is_dead() {
            return;
        }
        let mut receipts = Vec::new();
        let is_in_checkpoint = random.u8(..3) == 0;
        let mut write = || {
            for _ in 0..random.usize(1..4) {
                let mut model = history.last().unwrap().clone();
                receipts.push(submit(&wal, model.random_batch(random)));
                history.push(model);
            }
        };
        if is_in_checkpoint {
            // The writes may need the room that this very checkpoint makes, so the wait is short.
            let _ = wal.checkpoint_around(|| {
                write();
                let _ = submit(&wal, Batch::default()).recv_timeout(Duration::from_millis(5));
            });
        } else {
            write();
        }
        if random.u8(..4) == 0 {
            let _ = wal.checkpoint();
        }
        for receipt in receipts {
            // A dead process may wait for ever for the journal to grow.
            while let Err(cause) = receipt.recv_timeout(Duration::from_millis(5)) {
                if cause == mpsc::RecvTimeoutError::Disconnected || is_dead() {
                    return;
                }
            }
            history.remove(0);
        }
        match random.u8(..20) {
            0..=3 => drop(wal.checkpoint()),
            4 => check(history, random),
            5 => {
                disk.set_capacity(Some(disk.used_bytes() + random.u64(..8000)));
                let _ = wal.checkpoint();
                disk.set_capacity(None);
            }
            _ => {}
        }
    }
    if random.bool() {
        let _ = wal.close();
    }
}

#[test]
fn random_crashes_leave_a_prefix_with_every_acknowledged_batch() {
    let number = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let first = number("WAL_SEED").unwrap_or(0);
    for seed in first..first + number("WAL_SEEDS").unwrap_or(60) {
        println!("WAL_SEED={seed}");
        let disk = MemoryDisk::new(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut history = vec![Model::default()];
        for _ in 0..12 {
            live(&disk, &mut random, &mut history);
            if random.u8(..3) == 0 { disk.kill() } else { disk.crash() }
        }
        assert!(history.contains(&Model::of(&open(&disk), &mut random).unwrap()));
    }
}

#[test]
fn a_last_write_torn_in_any_combination_of_sectors_is_whole_or_absent() {
    const SECTORS: u32 = 8;
    for landed in 0..1_u32 << SECTORS {
        let disk = MemoryDisk::new(0);
        let wal = open(&disk);
        commit(&wal, |batch| append(batch, ONE, 1..=2, 100));
        wait_for_spare_file(&disk);
        wal.close().unwrap();
        let wal = open(&disk);
        disk.hang_syncs(true);
        let receipt = submit(&wal, batch(|batch| append(batch, ONE, 3..=4, 1950)));
        disk.wait_for_hung_sync();
        let mut sectors = 0..SECTORS;
        disk.crash_keeping(|| {
            landed >> sectors.next().expect("only the frame is unsynced") & 1 == 1
        });
        disk.hang_syncs(false);
        drop(wal);
        assert!(receipt.recv().is_err());

        let wal = open(&disk);
        let last = if landed.count_ones() == SECTORS { 4 } else { 2 };
        assert_eq!(wal.group(ONE).unwrap().last, Index(last), "sectors {landed:b}");
        commit(&wal, |batch| append(batch, ONE, last + 1..=last + 1, 10));
        let wal = crash_and_reopen(&disk, wal);
        assert_entries(&wal, ONE, 1..=2, 100);
        assert_entries(&wal, ONE, last + 1..=last + 1, 10);
    }
}

#[test]
fn a_batch_replayed_from_the_page_cache_survives_a_later_power_cut() {
    let disk = MemoryDisk::new(0);
    let wal = open(&disk);
    commit(&wal, |batch| append(batch, ONE, 1..=1, 100));
    wait_for_spare_file(&disk);
    disk.hang_syncs(true);
    submit(&wal, batch(|batch| append(batch, ONE, 2..=2, 100)));
    disk.wait_for_hung_sync();
    disk.kill();
    disk.hang_syncs(false);
    drop(wal);

    let wal = open(&disk);
    assert_entries(&wal, ONE, 1..=2, 100);
    disk.crash_keeping(|| false);
    drop(wal);
    assert_entries(&open(&disk), ONE, 1..=2, 100);
}

#[test]
fn a_truncated_suffix_stays_gone_after_a_crash_at_each_call_of_the_checkpoint() {
    for calls in 0.. {
        let disk = MemoryDisk::new(calls);
        let wal = open(&disk);
        commit(&wal, |batch| append(batch, ONE, 1..=30, 1000));
        wal.checkpoint().unwrap();
        commit(&wal, |batch| {
            batch.truncate(ONE, Index(20));
            append(batch, ONE, 21..=25, 999);
        });
        disk.kill_after(calls);
        let finished = wal.checkpoint().is_ok();

        let wal = crash_and_reopen(&disk, wal);
        assert_eq!(wal.group(ONE).unwrap().last, Index(25));
        assert_entries(&wal, ONE, 1..=20, 1000);
        assert_entries(&wal, ONE, 21..=25, 999);
        if finished {
            assert!(calls > 5, "the checkpoint was never interrupted");
            break;
        }
    }
}

#[test]
fn a_crash_at_each_call_of_the_first_open_leaves_a_folder_that_opens() {
    for (calls, seed) in (0..20).flat_map(|calls| (0..16).map(move |seed| (calls, seed))) {
        let disk = MemoryDisk::new(seed);
        disk.kill_after(calls);
        let _ = open_with(options(&disk));
        disk.crash();
        assert_eq!(open(&disk).groups(), [], "killed after {calls} calls");
    }
}

#[test]
fn a_checkpoint_published_only_to_the_page_cache_survives_a_restart_and_then_a_power_cut() {
    for (calls, seed) in (0..12).flat_map(|calls| (0..16).map(move |seed| (calls, seed))) {
        let disk = MemoryDisk::new(seed);
        let wal = open(&disk);
        commit(&wal, |batch| append(batch, ONE, 1..=10, 1000));
        wal.checkpoint().unwrap();
        // The next checkpoint moves the last entry out of its segment, which the restart unlinks.
        commit(&wal, |batch| batch.compact(ONE, Index(9)));
        wait_for_spare_file(&disk);
        disk.kill_after(calls);
        let _ = wal.checkpoint();
        disk.kill();
        drop(wal);
        assert_entries(&crash_and_reopen(&disk, open(&disk)), ONE, 10..=10, 1000);
    }
}

#[test]
fn a_checkpoint_copies_nothing_that_is_compacted_while_it_waits() {
    let disk = MemoryDisk::new(0);
    let wal = open(&disk);
    commit(&wal, |batch| {
        append(batch, ONE, 1..=30, 3000);
        batch.set_snapshot(ONE, b"old");
    });
    let compact = |batch: &mut Batch| {
        append(batch, ONE, 31..=32, 1000);
        batch.set_snapshot(ONE, b"new");
        batch.compact(ONE, Index(31));
    };
    wal.checkpoint_around(|| commit(&wal, compact)).unwrap();
    assert_eq!(files_named(&disk, ".segment"), [] as [PathBuf; 0]);

    let wal = crash_and_reopen(&disk, wal);
    assert_eq!(wal.group(ONE).unwrap().snapshot.unwrap(), &b"new"[..]);
    assert_entries(&wal, ONE, 32..=32, 1000);
}

#[test]
fn entries_that_replace_others_while_a_checkpoint_waits_survive_a_crash() {
    let disk = MemoryDisk::new(0);
    let wal = open(&disk);
    commit(&wal, |batch| append(batch, ONE, 1..=10, 1000));
    let replace = |batch: &mut Batch| {
        batch.truncate(ONE, Index(5));
        append(batch, ONE, 6..=12, 999);
        batch.compact(ONE, Index(8));
    };
    wal.checkpoint_around(|| commit(&wal, replace)).unwrap();
    assert_entries(&crash_and_reopen(&disk, wal), ONE, 9..=12, 999);
}
