//! Looks over sled's files around an opening, for what the pinned version gets wrong by itself.
//!
//! Where each leaf lies is kept in `metadata/`: a `snapshot_N`, and logs from `log_N+1` on. Sled
//! takes a bad frame or a missing file for the end of that. It would go back to leaves whose places
//! have since been given to others, and serve what it found there. So each flush leaves a [`Mark`],
//! and files that fall short of it are refused.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::format::versioned;
use crate::base::record_file;
use crate::store::health::{damaged, unreadable};

const SETTINGS_FILE: &str = "durability_cookie";
const METADATA_FOLDER: &str = "metadata";
pub(in crate::store) const MARK_FILE: &str = "flushed";
/// Sled's other files and folders.
const DATA_FILES: [&str; 3] = ["slabs", SETTINGS_FILE, "DO_NOT_PUT_YOUR_FILES_HERE"];
/// A frame is six bytes of length and two of their checksum, a payload, and a checksum of it all.
const HEAD_BYTES: usize = 8;
const TAIL_BYTES: usize = 4;
const CHECKSUM_MASK: u32 = 0xAF;

/// How far the logs are known to be durable. What lies beyond may be a torn write.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Mark {
    #[serde(with = "postcard::fixint::le")]
    log: u64,
    #[serde(with = "postcard::fixint::le")]
    bytes: u64,
}

versioned!(Mark, "mark of the last flush", 1);

/// Whether `folder` has the mark of a sled database.
pub(in crate::store) fn has_mark(folder: &Path) -> bool {
    matches!(record_file::load::<Mark>(&folder.join(MARK_FILE)), Ok(Some(_)))
}

/// Whether sled has ever been opened in `folder`.
pub(in crate::store) fn has_data(folder: &Path) -> bool {
    folder.join(METADATA_FOLDER).exists()
}

/// Deletes what there is of a closed database in `folder`, and nothing else that the folder holds.
pub(in crate::store) fn remove_all_but_mark(folder: &Path) -> io::Result<()> {
    let paths = DATA_FILES.into_iter().chain([METADATA_FOLDER]).map(|name| folder.join(name));
    paths.filter(|path| path.exists()).try_for_each(|path| {
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    })
}

pub(super) fn before_opening(folder: &Path) -> io::Result<()> {
    let settings = folder.join(SETTINGS_FILE);
    // The power went during the very first opening, and sled would refuse the file for ever.
    if fs::metadata(&settings).is_ok_and(|file| file.len() == 0) {
        fs::remove_file(settings)?;
    }
    let (file, metadata) = (folder.join(MARK_FILE), folder.join(METADATA_FOLDER));
    let (snapshot, last_log) = (latest(folder, "snapshot_")?, latest(folder, "log_")?);
    let mark = match record_file::load::<Mark>(&file).map_err(|error| unreadable(&file, error))? {
        Some(mark) => mark,
        None if metadata.exists() => return Err(damaged(&file, "it is missing")),
        None => {
            fs::create_dir_all(folder)?;
            return record_file::store(&file, &Mark::default());
        }
    };
    let Some(snapshot) = snapshot else {
        let is_new = last_log.is_none() && mark == Mark::default();
        return if is_new { Ok(()) } else { Err(damaged(&metadata, "its snapshot is missing")) };
    };
    let last_log = last_log.unwrap_or_default().max(mark.log);
    if last_log <= snapshot {
        // A crash came before the next log was made. With none, sled would write the snapshot anew
        // under the same name, and then delete it as the old one.
        return File::create(log_path(folder, snapshot + 1)).map(drop);
    }
    for number in snapshot + 1..=last_log {
        let path = log_path(folder, number);
        let log = fs::read(&path).map_err(|error| unreadable(&path, error))?;
        // A log is followed by another only once it holds something, and that is synced.
        let whole = if number < last_log { log.len().max(1) as u64 } else { 0 };
        let marked = if number == mark.log { mark.bytes } else { 0 };
        let intact = intact_bytes(&log) as u64;
        if intact < whole.max(marked) {
            let name = path.display();
            let problem = format!("{name} is damaged at offset {intact}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
    }
    Ok(())
}

/// Syncs the files that sled has created. Sled leaves that to the program `sync`, which a node keeps it
/// from finding.
pub(super) fn after_opening(folder: &Path) -> io::Result<()> {
    let unsynced = [SETTINGS_FILE, METADATA_FOLDER, ".", ".."];
    unsynced.into_iter().try_for_each(|name| File::open(folder.join(name))?.sync_all())
}

/// Records in the [`Mark`] how far the logs are durable. No other flush may run meanwhile.
pub(super) fn after_flush(folder: &Path) -> io::Result<()> {
    let mark_at_end = |log| match fs::metadata(log_path(folder, log)) {
        // It has been folded into a snapshot.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Mark { log, bytes: 0 }),
        found => found.map(|file| Mark { log, bytes: file.len() }),
    };
    let mark = match mark_at_end(latest(folder, "log_")?.unwrap_or_default())? {
        // The name of an empty log has not been synced.
        Mark { log, bytes: 0 } => mark_at_end(log.saturating_sub(1))?,
        mark => mark,
    };
    record_file::overwrite(&folder.join(MARK_FILE), &mark)
}

/// The highest number among the metadata's files of one kind.
fn latest(folder: &Path, prefix: &str) -> io::Result<Option<u64>> {
    let names: Vec<_> = match fs::read_dir(folder.join(METADATA_FOLDER)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        files => files?.map_ok(|file| file.file_name()).try_collect()?,
    };
    let number = |name: &str| u64::from_str_radix(name.strip_prefix(prefix)?, 16).ok();
    Ok(names.iter().filter_map(|name| number(name.to_str()?)).max())
}

fn log_path(folder: &Path, number: u64) -> PathBuf {
    folder.join(METADATA_FOLDER).join(format!("log_{number:016x}"))
}

/// Where sled will stop reading.
fn intact_bytes(log: &[u8]) -> usize {
    let mut rest = log;
    while let Some(after) = skip_frame(rest) {
        rest = after;
    }
    log.len() - rest.len()
}

fn skip_frame(bytes: &[u8]) -> Option<&[u8]> {
    let head = bytes.first_chunk::<HEAD_BYTES>()?;
    let length = u64::from_le_bytes(*head) & ((1 << 48) - 1);
    let (frame, rest) = bytes.split_at_checked(HEAD_BYTES + length as usize)?;
    let (tail, rest) = rest.split_first_chunk::<TAIL_BYTES>()?;
    let is_intact = head[6..] == crc32fast::hash(&head[..6]).to_le_bytes()[..2]
        && *tail == (crc32fast::hash(frame) ^ CHECKSUM_MASK).to_le_bytes();
    is_intact.then_some(rest)
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::super::{Tree, flush};
    use super::*;

    fn open(folder: &TempDir) -> Tree {
        super::super::open(folder.path()).unwrap()
    }

    /// Flushes three keys one by one, and returns the log of that.
    fn write_three(folder: &TempDir) -> PathBuf {
        let tree = open(folder);
        for key in [b"a", b"b", b"c"] {
            tree.insert(key, "value").unwrap();
            flush(&tree, folder.path()).unwrap();
        }
        log_path(folder.path(), 1)
    }

    #[track_caller]
    fn assert_refused(folder: &TempDir, cause: &str) {
        let error = before_opening(folder.path()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }

    #[test]
    fn any_flipped_bit_or_lost_end_of_what_was_flushed_is_damage() {
        let folder = TempDir::new().unwrap();
        let path = write_three(&folder);
        let log = fs::read(&path).unwrap();
        assert!(log.len() > 3 * (HEAD_BYTES + TAIL_BYTES));
        for at in 0..log.len() {
            let mut flipped = [&log[..], &[0; 512]].concat();
            flipped[at] ^= 1 << (at % 8);
            for damaged in [&flipped, &log[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_refused(&folder, "log_0000000000000001 is damaged at offset");
            }
        }
    }

    #[test]
    fn a_flush_that_was_torn_anywhere_is_no_damage() {
        let folder = TempDir::new().unwrap();
        let path = write_three(&folder);
        let log = fs::read(&path).unwrap();
        let frame = &log[..log.len() - skip_frame(&log).unwrap().len()];
        for at in 0..frame.len() {
            let (start, end, zeros) = (&frame[..at], &frame[at..], &vec![0; at][..]);
            for torn in [[start, &[]], [start, zeros], [zeros, end]] {
                fs::write(&path, [&log[..], torn[0], torn[1]].concat()).unwrap();
                before_opening(folder.path()).unwrap();
            }
        }
        assert_eq!(open(&folder).iter().count(), 3);
    }

    #[test]
    fn each_missing_file_is_named() {
        let folder = TempDir::new().unwrap();
        write_three(&folder);
        for (name, cause) in [
            ("metadata/log_0000000000000001", "log_0000000000000001: No such file"),
            ("metadata/snapshot_0000000000000000", "metadata: its snapshot is missing"),
            ("metadata", "metadata: its snapshot is missing"),
            ("flushed", "flushed: it is missing"),
        ] {
            let (path, aside) = (folder.path().join(name), folder.path().join("aside"));
            fs::rename(&path, &aside).unwrap();
            assert_refused(&folder, cause);
            fs::rename(aside, path).unwrap();
        }
        before_opening(folder.path()).unwrap();
    }

    #[test]
    fn a_power_cut_that_takes_a_log_which_was_just_begun_loses_nothing() {
        let folder = TempDir::new().unwrap();
        let (tree, next, mut keys) = (open(&folder), log_path(folder.path(), 2), 0);
        while !next.exists() {
            // A log holds the first key of each leaf, so long ones soon fill it.
            let mut key = [0; 8 << 10];
            for _ in 0..64 {
                fastrand::fill(&mut key);
                tree.insert(key, "").unwrap();
                keys += 1;
            }
            flush(&tree, folder.path()).unwrap();
        }
        drop(tree);
        fs::remove_file(next).unwrap();
        assert_eq!(open(&folder).iter().count(), keys);
    }

    #[test]
    fn the_bytes_are_pinned() {
        let mark = Mark { log: 2, bytes: 3 };
        crate::base::format::assert_pinned(mark, b"\x01\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0");
    }

    #[test]
    fn fuzz_sleds_log() {
        let folder = TempDir::new().unwrap();
        let log = fs::read(write_three(&folder)).unwrap();
        fuzz::Fuzzer::new("sled's log", [log])
            .run(|log| if intact_bytes(log) > 0 { Ok(()) } else { Err("it has no frame") });
    }

    #[test]
    fn a_crash_between_sleds_snapshot_and_its_next_log_loses_nothing() {
        let folder = TempDir::new().unwrap();
        write_three(&folder);
        drop(open(&folder));
        fs::remove_file(folder.path().join("metadata/log_0000000000000002")).unwrap();
        for _ in 0..2 {
            assert_eq!(open(&folder).iter().count(), 3);
        }
    }

    #[test]
    fn a_lock_that_lingers_is_waited_for() {
        let folder = TempDir::new().unwrap();
        write_three(&folder);
        let lingering = File::open(folder.path()).unwrap();
        lingering.lock().unwrap();
        std::thread::scope(|scope| {
            let opening = scope.spawn(|| open(&folder).iter().count());
            std::thread::sleep(std::time::Duration::from_millis(200));
            lingering.unlock().unwrap();
            assert_eq!(opening.join().unwrap(), 3);
        });
    }

    #[test]
    fn a_crash_in_the_first_opening_leaves_a_store_that_opens() {
        let folder = TempDir::new().unwrap();
        File::create(folder.path().join(SETTINGS_FILE)).unwrap();
        assert!(write_three(&folder).exists());
    }
}
