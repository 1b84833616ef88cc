//! Looks over sled's files around an opening, for what the pinned version gets wrong by itself.
//!
//! Where each leaf lies is kept in `metadata/`: a `snapshot_N`, and logs from `log_N+1` on.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use itertools::Itertools;

const SETTINGS_FILE: &str = "durability_cookie";
/// A frame is six bytes of length and two of their checksum, a payload, and a checksum of it all.
const HEAD_BYTES: usize = 8;
const TAIL_BYTES: usize = 4;
const CHECKSUM_MASK: u32 = 0xAF;

pub(super) fn before_opening(folder: &Path) -> io::Result<()> {
    let (metadata, settings) = (folder.join("metadata"), folder.join(SETTINGS_FILE));
    // The power went during the very first opening, and sled would refuse the file for ever.
    if fs::metadata(&settings).is_ok_and(|file| file.len() == 0) {
        fs::remove_file(settings)?;
    }
    if !metadata.exists() {
        return Ok(());
    }
    let names: Vec<_> = fs::read_dir(&metadata)?.map_ok(|file| file.file_name()).try_collect()?;
    let numbered = |prefix| {
        let number = move |name: &str| u64::from_str_radix(name.strip_prefix(prefix)?, 16).ok();
        names.iter().filter_map(move |name| number(name.to_str()?))
    };
    let Some(snapshot) = numbered("snapshot_").max() else {
        return Ok(());
    };
    let log = |number: u64| metadata.join(format!("log_{number:016x}"));
    match numbered("log_").filter(|&number| number > snapshot).max() {
        Some(last) => (snapshot + 1..=last).try_for_each(|number| check_log(&log(number))),
        // A crash came before the next log was made. With none, sled would write the snapshot anew
        // under the same name, and then delete it as the old one.
        None => File::create(log(snapshot + 1)).map(drop),
    }
}

/// Sled leaves these to the program `sync`, which a node keeps it from finding.
pub(super) fn after_opening(folder: &Path) -> io::Result<()> {
    let unsynced = [SETTINGS_FILE, "metadata", ".", ".."];
    unsynced.into_iter().try_for_each(|name| File::open(folder.join(name))?.sync_all())
}

/// Sled takes any bad frame for the end of its log. It would go back to leaves whose places have
/// since been given to others, and serve what it found there.
fn check_log(path: &Path) -> io::Result<()> {
    let name = path.display();
    let log = fs::read(path).map_err(|error| io::Error::other(format!("{name}: {error}")))?;
    match first_damage(&log) {
        Some(offset) => Err(io::Error::other(format!("{name} is damaged at offset {offset}"))),
        None => Ok(()),
    }
}

/// A torn write is no damage: the log ends early there, or ends in zeros.
fn first_damage(log: &[u8]) -> Option<usize> {
    let mut rest = log;
    while let Some(head) = rest.first_chunk::<HEAD_BYTES>() {
        let length = u64::from_le_bytes(*head) & ((1 << 48) - 1);
        let is_intact = head[6..] == crc32fast::hash(&head[..6]).to_le_bytes()[..2] && {
            let (frame, after) = rest.split_at_checked(HEAD_BYTES + length as usize)?;
            *after.first_chunk()? == (crc32fast::hash(frame) ^ CHECKSUM_MASK).to_le_bytes()
        };
        if !is_intact {
            return (!log.ends_with(&[0; TAIL_BYTES])).then_some(log.len() - rest.len());
        }
        rest = &rest[HEAD_BYTES + length as usize + TAIL_BYTES..];
    }
    None
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use tempfile::TempDir;

    use super::super::handles::Handles;
    use super::*;

    fn open(folder: &TempDir) -> Handles {
        Handles::open(folder.path(), 1 << 20).unwrap()
    }

    /// Flushes three keys one by one, and returns the log of that.
    fn write_three(folder: &TempDir) -> PathBuf {
        let handles = open(folder);
        for key in ["a", "b", "c"] {
            handles.with(|tree| tree.insert(key, key).and_then(|_| tree.flush())).unwrap();
        }
        folder.path().join("metadata/log_0000000000000001")
    }

    #[test]
    fn any_flipped_bit_in_sleds_log_is_damage_and_any_torn_end_is_not() {
        let folder = TempDir::new().unwrap();
        let log = fs::read(write_three(&folder)).unwrap();
        assert!(log.len() > 3 * (HEAD_BYTES + TAIL_BYTES));
        for at in 0..log.len() {
            let mut flipped = log.clone();
            flipped[at] ^= 1 << (at % 8);
            assert!(first_damage(&flipped).is_some_and(|offset| offset <= at), "{at}");
            assert_eq!(first_damage(&log[..=at]), None);
            assert_eq!(first_damage(&[&log[..at], &[0; 512]].concat()), None);
        }
    }

    #[test]
    fn a_crash_between_sleds_snapshot_and_its_next_log_loses_nothing() {
        let folder = TempDir::new().unwrap();
        write_three(&folder);
        drop(open(&folder));
        fs::remove_file(folder.path().join("metadata/log_0000000000000002")).unwrap();
        for _ in 0..2 {
            assert_eq!(open(&folder).with(|tree| Ok(tree.iter().count())).unwrap(), 3);
        }
    }

    #[test]
    fn a_crash_in_the_first_opening_leaves_a_store_that_opens() {
        let folder = TempDir::new().unwrap();
        File::create(folder.path().join(SETTINGS_FILE)).unwrap();
        assert!(write_three(&folder).exists());
    }
}
