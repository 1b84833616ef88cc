//! Damaged and missing files are reported by name. The log never serves damaged bytes, and never cuts
//! them off in silence.

use super::*;
use crate::ReadError;

fn flip(disk: &MemoryDisk, path: &Path, offset: usize) {
    overwrite(disk, path, offset, &[disk.content(path).unwrap()[offset] ^ 0x10]);
}

/// Asserts that the log refuses to open, and returns the file and offset that the error names.
#[track_caller]
fn refusal(disk: &MemoryDisk) -> (PathBuf, u64) {
    match open_with(options(disk)) {
        Err(Error::Damaged { path, offset, .. }) => (path, offset),
        Err(Error::UnknownVersion { path, .. }) => (path, 0),
        other => panic!("expected a refusal, got {other:?}"),
    }
}

/// Writes three frames of one block each. Returns the log, and the journal file that holds them.
fn three_frames(disk: &MemoryDisk) -> (Wal, PathBuf) {
    let wal = open(disk);
    for index in 1..=3 {
        commit(&wal, |batch| append(batch, ONE, index..=index, 40));
    }
    (wal, Path::new(FOLDER).join("journal-0"))
}

/// Leaves a closed log of two groups with one segment each. Returns the path of the first group's
/// segment.
fn two_segments(disk: &MemoryDisk) -> PathBuf {
    let wal = open(disk);
    commit(&wal, |batch| [ONE, TWO].into_iter().for_each(|id| append(batch, id, 1..=10, 1000)));
    wal.checkpoint().unwrap();
    wal.close().unwrap();
    files_named(disk, ".segment").remove(0)
}

#[test]
fn a_flipped_bit_in_the_middle_of_the_journal_is_refused_with_file_and_offset() {
    let disk = MemoryDisk::new(0);
    let (wal, journal) = three_frames(&disk);
    drop(wal);
    for frame in [0, 4096] {
        for offset in frame..frame + 80 {
            flip(&disk, &journal, offset);
            assert_eq!(refusal(&disk), (journal.clone(), frame as u64), "offset {offset}");
            flip(&disk, &journal, offset);
        }
    }
    assert_entries(&open(&disk), ONE, 1..=3, 40);
}

#[test]
fn a_flipped_bit_in_the_last_frame_is_refused_after_a_clean_close() {
    let disk = MemoryDisk::new(0);
    let (wal, journal) = three_frames(&disk);
    wal.close().unwrap();
    for offset in 8192..8192 + 80 {
        flip(&disk, &journal, offset);
        assert_eq!(refusal(&disk), (journal.clone(), 8192), "offset {offset}");
        flip(&disk, &journal, offset);
    }
}

#[test]
fn a_bad_last_frame_is_a_torn_write_only_while_the_abort_marker_is_there() {
    let disk = MemoryDisk::new(0);
    let (wal, journal) = three_frames(&disk);
    drop(wal);
    flip(&disk, &journal, 8192 + 50);
    let marker = Path::new(FOLDER).join("abort");
    disk.file_system().remove(&marker).unwrap();
    assert_eq!(refusal(&disk), (journal, 8192));
    disk.file_system().create(&marker).unwrap();
    assert_eq!(open(&disk).group(ONE).unwrap().last, Index(2));
}

#[test]
fn a_flipped_bit_anywhere_in_the_checkpoint_or_control_file_is_refused() {
    let disk = MemoryDisk::new(0);
    two_segments(&disk);
    for name in ["checkpoint-", "control"] {
        let path = files_named(&disk, name).remove(0);
        for offset in 0..disk.content(&path).unwrap().len() {
            flip(&disk, &path, offset);
            assert_eq!(refusal(&disk).0, path, "offset {offset}");
            flip(&disk, &path, offset);
        }
    }
}

#[test]
fn a_missing_journal_checkpoint_or_control_file_is_refused_by_name() {
    for name in ["journal-", "checkpoint-", "control"] {
        let disk = MemoryDisk::new(0);
        two_segments(&disk);
        let path = files_named(&disk, name).remove(0);
        disk.file_system().remove(&path).unwrap();
        let files = disk.files();
        assert_eq!(refusal(&disk).0, path);
        assert_eq!(disk.files(), files);
    }
}

#[test]
fn a_flipped_bit_in_a_segment_stops_only_that_group() {
    let disk = MemoryDisk::new(0);
    let segment = two_segments(&disk);
    let wal = open(&disk);
    let third = 28 + 2 * 1008;
    for offset in (third..third + 12).chain([third + 1007]) {
        flip(&disk, &segment, offset);
        let error = wal.read(ONE, Index(1), Index(10), usize::MAX).unwrap_err();
        assert!(
            matches!(&error, ReadError::Damaged(Error::Damaged { path, offset, .. })
                if *path == segment && *offset == third as u64),
            "{error}"
        );
        assert_entries(&wal, TWO, 1..=10, 1000);
        flip(&disk, &segment, offset);
    }
}

#[test]
fn a_missing_or_emptied_segment_stops_only_that_group_until_it_is_reset() {
    for is_missing in [true, false] {
        let disk = MemoryDisk::new(0);
        let segment = two_segments(&disk);
        disk.file_system().remove(&segment).unwrap();
        if !is_missing {
            disk.file_system().create(&segment).unwrap();
        }
        let wal = open(&disk);
        let error = wal.read(ONE, Index(1), Index(10), usize::MAX).unwrap_err();
        assert!(error.to_string().contains(segment.to_str().unwrap()), "{error}");

        commit(&wal, |batch| {
            [ONE, TWO].into_iter().for_each(|id| append(batch, id, 11..=20, 1000))
        });
        wal.checkpoint().unwrap();
        assert_entries(&wal, TWO, 1..=20, 1000);
        commit(&wal, |batch| {
            batch.reset(ONE, Index(50));
            append(batch, ONE, 51..=60, 1000);
        });
        wal.checkpoint().unwrap();
        assert_entries(&crash_and_reopen(&disk, wal), ONE, 51..=60, 1000);
    }
}

#[test]
fn an_entry_that_holds_another_logs_frames_is_not_taken_for_them() {
    let other = MemoryDisk::new(0);
    let (_wal, journal) = three_frames(&other);
    let frames = other.content(&journal).unwrap()[..3 * 4096].to_vec();

    let disk = MemoryDisk::new(0);
    let wal = open(&disk);
    commit(&wal, |batch| {
        batch.set_state(TWO, b"");
        batch.append(TWO, Index(1), &[&[0; 4096 - 32 - 3 - 5], &frames]);
    });
    assert!(
        disk.content(&journal).unwrap()[4096..4 * 4096] == frames,
        "they lie on block boundaries"
    );
    assert_eq!(crash_and_reopen(&disk, wal).groups(), [TWO]);
}
