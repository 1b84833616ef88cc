use tempfile::TempDir;

use super::chunks::CHUNK_BYTES;
use super::*;
use crate::store::DEFAULT_CACHE_BYTES;

fn open(folder: &TempDir) -> Disk {
    Disk::open(folder.path(), Budget::of(DEFAULT_CACHE_BYTES)).unwrap()
}

fn set_all<'a>(disk: &Disk, changes: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>) {
    let mut changes = changes.into_iter();
    disk.write(|batch| changes.try_for_each(|(key, value)| batch.set(key, value).map(drop)))
        .unwrap();
}

fn sled_keys(disk: &Disk) -> usize {
    disk.handles.with(|tree| Ok(tree.iter().count())).unwrap()
}

fn numbered_keys(count: usize) -> Vec<[u8; 4]> {
    (0..count as u32).map(u32::to_be_bytes).collect()
}

#[test]
fn a_value_that_shrinks_or_is_erased_leaves_no_chunks() {
    let folder = TempDir::new().unwrap();
    let disk = open(&folder);
    for (length, keys) in
        [(3 * CHUNK_BYTES + 1, 5), (2 * CHUNK_BYTES, 3), (CHUNK_BYTES, 1), (CHUNK_BYTES + 1, 3)]
    {
        let value: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
        set_all(&disk, [(&b"key"[..], Some(&value[..]))]);
        assert_eq!(disk.get(b"key").unwrap().unwrap(), value);
        assert_eq!(disk.head(b"key").unwrap().unwrap()[..HEAD_BYTES], value[..HEAD_BYTES]);
        assert_eq!(sled_keys(&disk), keys);
    }
    assert!(disk.erase(b"k".to_vec()..b"l".to_vec()).unwrap());
    assert_eq!(sled_keys(&disk), 0);
}

#[test]
fn chunks_that_a_crash_left_behind_are_swept_at_the_next_opening() {
    let folder = TempDir::new().unwrap();
    let disk = open(&folder);
    set_all(&disk, [(&b"key"[..], Some(&[7; 3 * CHUNK_BYTES][..]))]);
    let remove_without_sweeping = |tree: &Tree| {
        let mut batch = Batch::new(tree);
        batch.set(b"key", None)?;
        batch.apply()
    };
    disk.change(remove_without_sweeping).unwrap();
    disk.flush().unwrap();
    assert_eq!(sled_keys(&disk), 4);
    drop(disk);
    assert_eq!(sled_keys(&open(&folder)), 0);
}

#[test]
fn a_scan_goes_on_across_a_reopening_in_either_direction() {
    let folder = TempDir::new().unwrap();
    let disk = open(&folder);
    let keys = numbered_keys(2 * PAGE_KEYS.end);
    set_all(&disk, keys.iter().map(|key| (&key[..], Some(&key[..]))));
    for direction in [Direction::Forward, Direction::Reverse] {
        let found = disk.scan(keys[3].to_vec()..keys[1000].to_vec(), direction);
        let mut values = found.map(|found| disk.value(&found.unwrap()).unwrap());
        let first = values.next();
        disk.flush().unwrap();
        disk.handles.reopen().unwrap();
        let expected = direction.order(keys[3..1000].iter()).map(|key| &key[..]);
        assert!(first.into_iter().chain(values).eq(expected));
    }
}

#[test]
fn scattered_changes_count_their_whole_leaves_once_and_a_bulk_load_little_more_than_itself() {
    const KEYS: usize = 16 * LEAF_KEYS;
    const DATA_BYTES: usize = KEYS * CHUNK_BYTES;
    let (keys, large) = (numbered_keys(KEYS), vec![7; CHUNK_BYTES]);
    let write = |disk: &Disk, step: usize, value: Option<&[u8]>| {
        set_all(disk, keys.iter().step_by(step).map(|key| (&key[..], value)));
        let before_flush = disk.writer.lock().since_flush;
        disk.flush().unwrap();
        (before_flush, disk.writer.lock().pinned_bytes)
    };
    for (value, read_first) in [(Some(&large[..]), false), (None, false), (Some(b"x"), true)] {
        let folder = TempDir::new().unwrap();
        let disk = open(&folder);
        let (_, loaded) = write(&disk, 1, Some(&large));
        assert!((DATA_BYTES..3 * DATA_BYTES).contains(&loaded), "{loaded}");
        let (_, rewritten) = write(&disk, 1, Some(&large));
        assert!(rewritten < loaded + DATA_BYTES / 4, "{rewritten}");
        drop(disk);

        let disk = open(&folder);
        if read_first {
            keys.iter().for_each(|key| assert!(disk.get(key).unwrap().is_some()));
        }
        // A bulk load leaves its leaves half full, so this changes every other one.
        let (before_flush, pinned) = write(&disk, LEAF_KEYS, value);
        assert!(pinned >= DATA_BYTES / 2, "{pinned}");
        assert!(read_first || before_flush >= DATA_BYTES / 2, "{before_flush}");
    }
}

#[test]
fn removing_keys_drops_their_leaves() {
    let folder = TempDir::new().unwrap();
    let (disk, keys) = (open(&folder), numbered_keys(100 * LEAF_KEYS));
    for value in [Some(&b"value"[..]), None] {
        set_all(&disk, keys.iter().map(|key| (&key[..], value)));
    }
    disk.flush().unwrap();
    let stats = disk.handles.with(|tree| Ok(tree.storage_stats().cache)).unwrap();
    assert!(stats.tree_leaves_merged >= 100, "{}", stats.tree_leaves_merged);
}
