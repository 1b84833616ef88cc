//! The tree as a state machine uses it. Dropping the store stands for a crash: the memtable is lost.

mod annexes;

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use raftstore::{Bytes, Index, ReceiptChange, RequestId, Snapshot};
use tempfile::TempDir;

use super::tree::Merge;
use super::watcher::Interruption;
use super::*;
use crate::store::{Applied, Direction, Extent, Store, Table, is_damage};

const PARTITION: PartitionId = PartitionId(7);
const MIB: usize = 1 << 20;

fn open(folder: &TempDir) -> Space {
    Store::open(folder.path()).unwrap().space(PARTITION).unwrap()
}

/// Opens a store whose compactor has ended, so that the test can merge by itself.
fn without_compactor(folder: &TempDir) -> (Store, Arc<Engine>) {
    let mut store = Store::open(folder.path()).unwrap();
    let volumes = Arc::get_mut(&mut store.volumes).unwrap();
    volumes.engine.flusher.close();
    volumes.threads.drain(..).for_each(|thread| thread.join().unwrap());
    Arc::get_mut(&mut volumes.engine).unwrap().flusher = Flusher::new(1 << 30);
    volumes.spawn("flusher", flusher::run).unwrap();
    let engine = Arc::clone(&volumes.engine);
    (store, engine)
}

fn put(space: &mut Space, key: &[u8], value: impl Into<Bytes>) {
    space.set(Table::Keys, key, Some(value.into()));
}

/// Stages and flushes the changes so far, at the next index.
fn store_changes(space: &mut Space) {
    space.stage(space.durable_index() + 1, &[]).unwrap();
    space.flush().unwrap();
}

/// Stores so many values of 1 MiB that cannot be compressed.
fn fill(space: &mut Space, values: u8) {
    for key in 0..values {
        let mut noise = vec![0; MIB];
        fastrand::Rng::with_seed(key.into()).fill(&mut noise);
        put(space, &[key], noise);
    }
    store_changes(space);
}

fn keys(space: &Space, direction: Direction) -> Vec<Vec<u8>> {
    let mut keys = Vec::new();
    let visit = |key: &[u8], _: &[u8]| {
        keys.push(key.to_vec());
        Ok(ControlFlow::Continue(()))
    };
    space.walk(Table::Keys, &[][..]..&[0xff, 0xff], direction, visit).unwrap();
    keys
}

fn bytes_of(snapshot: Snapshot) -> Vec<u8> {
    let mut bytes = Vec::new();
    snapshot.write_to(&mut bytes).unwrap();
    bytes
}

fn table_bytes(folder: &TempDir) -> usize {
    let tables = fs::read_dir(folder.path().join("volumes/tables")).unwrap();
    tables.filter_map(|table| Some(table.ok()?.metadata().ok()?.len() as usize)).sum()
}

#[track_caller]
fn wait_until(is_done: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_secs(60));
        thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn the_snapshot_is_pinned() {
    let folder = TempDir::new().unwrap();
    let mut space = open(&folder);
    put(&mut space, b"k", "value");
    space.stage(Index(3), &[ReceiptChange::Put(RequestId::from(1), "receipt".into())]).unwrap();
    assert_eq!(bytes_of(space.snapshot()), b"\x01\x02\0\0\0\x11k\x05\0\0\0value\0\0\0\0");
}

#[test]
fn data_index_and_receipts_survive_together_and_later_changes_do_not() {
    let folder = TempDir::new().unwrap();
    let mut space = open(&folder);
    let [kept, dropped] = [1, 2].map(RequestId::from);
    put(&mut space, b"flushed", "1");
    let receipts = [
        ReceiptChange::Put(kept, "kept".into()),
        ReceiptChange::Put(dropped, "dropped".into()),
        ReceiptChange::Delete(dropped),
    ];
    space.stage(Index(5), &receipts).unwrap();
    put(&mut space, b"unstaged at the flush", "2");
    space.flush().unwrap();
    assert_eq!(space.durable_index(), Index(5));
    drop(space);

    let space = open(&folder);
    assert_eq!(space.durable_index(), Index(5));
    assert_eq!(keys(&space, Direction::Forward), [b"flushed"]);
    assert_eq!(space.receipts().unwrap(), ["kept"]);
}

#[test]
fn a_space_that_is_opened_again_has_no_data_beyond_its_durable_index() {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path()).unwrap();
    store.space(PARTITION).unwrap().stage(Index(4), &[]).unwrap();
    assert_eq!(store.space(PARTITION).unwrap().durable_index(), Index(4));
}

#[test]
fn a_thousand_spaces_share_their_flushes() {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let mut spaces: Vec<_> = (0..1000).map(|id| store.space(PartitionId(id)).unwrap()).collect();
    spaces.iter_mut().for_each(|space| space.stage(Index(1), &[]).unwrap());
    spaces.iter_mut().for_each(|space| space.flush().unwrap());
    assert!(store.volumes.engine.flusher.rounds() <= 2);
    assert!(spaces.iter().all(|space| space.durable_index() == Index(1)));
}

#[test]
fn no_flush_divides_a_stage() {
    let folder = TempDir::new().unwrap();
    for _ in 0..5 {
        let store = Store::open(folder.path()).unwrap();
        let mut space = store.space(PARTITION).unwrap();
        let durable = space.durable_index();
        let holds_index =
            |key| space.get(Table::Keys, &[key]).unwrap().unwrap() == durable.to_string();
        assert!(durable == Index(0) || (0..=255).all(holds_index));
        thread::scope(|scope| {
            let flushing = scope.spawn(|| (0..5).for_each(|_| store.volumes.sync().unwrap()));
            for index in (durable.0 + 1..).take_while(|_| !flushing.is_finished()) {
                (0..=255).for_each(|key| put(&mut space, &[key], index.to_string()));
                space.stage(Index(index), &[]).unwrap();
            }
        });
    }
}

#[test]
fn a_snapshot_ignores_later_stages_and_holds_none_of_them_back() {
    let folder = TempDir::new().unwrap();
    let (store, engine) = without_compactor(&folder);
    let mut space = store.space(PARTITION).unwrap();
    fill(&mut space, 2);
    put(&mut space, b"staged", "old");
    space.stage(Index(2), &[]).unwrap();
    let (expected, frozen) = (bytes_of(space.snapshot()), space.snapshot());

    space.set(Table::Keys, &[0], None);
    put(&mut space, b"staged", "new");
    space.stage(Index(3), &[]).unwrap();
    space.flush().unwrap();
    assert_eq!(engine.tree.merge(Merge::Everything).unwrap(), Ok(true));
    assert_eq!(space.durable_index(), Index(3));
    assert!(bytes_of(frozen) == expected);
    assert_eq!(table_bytes(&folder) / MIB, 1);
}

#[test]
fn a_restore_that_is_cut_short_reopens_as_an_empty_space() {
    for is_synced in [false, true] {
        let folder = TempDir::new().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let mut space = store.space(PARTITION).unwrap();
        fill(&mut space, 4);
        let snapshot = bytes_of(space.snapshot());
        assert!(space.restore(&mut &snapshot[..3 * MIB]).is_err());
        if is_synced {
            store.volumes.sync().unwrap();
        }
        drop((space, store));

        let mut space = open(&folder);
        assert_eq!(space.durable_index(), Index(0));
        put(&mut space, b"new", "");
        store_changes(&mut space);
        assert_eq!(keys(&space, Direction::Forward), [b"new"]);
    }
}

#[test]
fn a_snapshot_of_another_version_or_with_a_wild_field_is_refused() {
    let folder = TempDir::new().unwrap();
    let mut space = open(&folder);
    for (mut snapshot, cause) in [
        (&b"\x02"[..], "the snapshot has format version 2"),
        (b"\x01\xff\xff\xff\xff", "claims 4294967295 bytes"),
        (b"\x01\x01\0\0\0\0", "table 0 is not state"),
    ] {
        let error = space.restore(&mut snapshot).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn erased_partitions_come_back_empty_spare_their_neighbours_and_free_their_disk() {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path()).unwrap();
    (1..=4).for_each(|id| fill(&mut store.space(PartitionId(id)).unwrap(), 2));
    assert!(store.erase([PartitionId(2)..PartitionId(4)]).unwrap());
    assert!(!store.erase([PartitionId(2)..PartitionId(4)]).unwrap());
    // The store remembers its garbage across a restart.
    drop(store);
    let store = Store::open(folder.path()).unwrap();
    let count = |id| {
        let mut space = store.space(PartitionId(id)).unwrap();
        put(&mut space, b"new", "");
        store_changes(&mut space);
        keys(&space, Direction::Forward).len()
    };
    assert_eq!([1, 2, 3, 4].map(count), [3, 1, 1, 3]);
    wait_until(|| table_bytes(&folder) / MIB == 4);
}

#[test]
fn small_steps_carry_deletions_down_to_their_records() {
    let folder = TempDir::new().unwrap();
    let (store, engine) = without_compactor(&folder);
    let mut space = store.space(PARTITION).unwrap();
    fill(&mut space, 4);
    assert_eq!(engine.tree.merge(Merge::Everything).unwrap(), Ok(true));
    (0..3).for_each(|key| space.set(Table::Keys, &[key], None));
    store_changes(&mut space);
    assert!((0..20).any(|_| engine.tree.merge(Merge::Downward).unwrap() == Ok(false)));
    assert_eq!((table_bytes(&folder) / MIB, keys(&space, Direction::Forward)), (1, vec![vec![3]]));
}

#[test]
fn an_interrupted_merge_leaves_no_file_and_loses_nothing() {
    let folder = TempDir::new().unwrap();
    let (store, engine) = without_compactor(&folder);
    let mut space = store.space(PARTITION).unwrap();
    (0..500_u32).for_each(|key| put(&mut space, &key.to_be_bytes(), vec![7; 8 << 10]));
    store_changes(&mut space);
    let files = || fs::read_dir(folder.path().join("volumes/tables")).unwrap().count();
    let before = (files(), bytes_of(space.snapshot()));
    engine.watcher.close();
    assert_eq!(engine.tree.merge(Merge::Everything).unwrap(), Err(Interruption::Closing));
    assert!((files(), bytes_of(space.snapshot())) == before);
    store.health.check().unwrap();
}

#[test]
fn a_flipped_bit_or_a_lost_file_is_damage_and_is_never_served() {
    let folder = TempDir::new().unwrap();
    let (store, engine) = without_compactor(&folder);
    let mut space = store.space(PARTITION).unwrap();
    put(&mut space, b"key", "value");
    store_changes(&mut space);
    drop((space, store, engine));
    let read = || {
        let volumes =
            Volumes::open(&folder.path().join("volumes"), MIB, Health::new(folder.path()).into())?;
        Space::open(volumes.into(), PARTITION)?.get(Table::Keys, b"key")
    };
    for name in ["tables/0", "v1", ROOT_FILE] {
        let path = folder.path().join("volumes").join(name);
        let whole = fs::read(&path).unwrap();
        fs::remove_file(&path).unwrap();
        assert!(is_damage(&Store::open(folder.path()).err().unwrap()), "{name}");
        let value = whole.windows(5).position(|bytes| bytes == b"value");
        for at in value.map_or(0..whole.len().min(24), |value| 0..value + 5) {
            let mut flipped = whole.clone();
            flipped[at] ^= 1 << (at % 8);
            fs::write(&path, flipped).unwrap();
            assert!(is_damage(&read().unwrap_err()), "{name} at {at}");
        }
        fs::write(&path, whole).unwrap();
    }
    assert_eq!(read().unwrap().unwrap(), "value");
}

#[test]
fn a_stray_file_among_the_tables_is_named_and_is_no_damage() {
    let folder = TempDir::new().unwrap();
    drop(open(&folder));
    fs::write(folder.path().join("volumes/tables/.stray"), "").unwrap();
    let error = Store::open(folder.path()).err().unwrap();
    assert!(!is_damage(&error) && error.to_string().contains(".stray is no table"), "{error}");
}

#[test]
fn overwritten_keys_count_once_when_there_are_too_many_to_remember_their_sizes() {
    let (folder, (meter, readings)) = (TempDir::new().unwrap(), mpsc::channel());
    let space = Store::with_cache(folder.path(), 8 * MIB).unwrap().space(PARTITION).unwrap();
    let mut space = space.metered(Box::new(move |it| meter.send(it).unwrap()));
    for (value, part) in itertools::iproduct!(["long", "s"], 0..10_u32) {
        (0..5000).for_each(|key| put(&mut space, &(key * 10 + part).to_be_bytes(), value));
        store_changes(&mut space);
    }
    let extent = readings.try_iter().last().unwrap().extent;
    assert_eq!(extent, Extent { records: 50_000, bytes: 250_000 });
}

#[test]
fn a_space_agrees_with_a_plain_map_through_flushes_merges_restores_and_crashes() {
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (folder, (meter, readings)) = (TempDir::new().unwrap(), mpsc::channel());
        let open = || {
            let meter = meter.clone();
            open(&folder).metered(Box::new(move |it| meter.send(it).unwrap()))
        };
        let (mut space, mut model) = (open(), BTreeMap::<Vec<u8>, Bytes>::new());
        // The state at each staged index.
        let mut history = vec![model.clone()];
        for _ in 0..3000 {
            let (key, draw) = (vec![random.u8(..)], random.u32(..200));
            if (1..50).contains(&draw) {
                space.stage(Index(history.len() as u64), &[]).unwrap();
                history.push(model.clone());
            }
            for Applied { index, extent } in readings.try_iter() {
                let state = &history[index.0 as usize];
                let bytes = state.values().map(|value| 1 + value.len() as u64).sum();
                assert_eq!(extent, Extent { records: state.len() as u64, bytes }, "seed {seed}");
            }
            match draw {
                0 => {
                    let durable = space.durable_index();
                    drop(space);
                    readings.try_iter().for_each(drop);
                    space = open();
                    assert!(space.durable_index() >= durable, "seed {seed}");
                    history.truncate(space.durable_index().0 as usize + 1);
                    model = history.last().unwrap().clone();
                }
                1 => {
                    let snapshot = bytes_of(space.snapshot());
                    put(&mut space, &key, "replaced by the restore");
                    space.restore(&mut &snapshot[..]).unwrap();
                }
                2 if random.u8(..4) == 0 => {
                    space.destroy().unwrap();
                    readings.try_iter().for_each(drop);
                    model.clear();
                    history.truncate(1);
                }
                2..10 => space.flush().unwrap(),
                10..50 => {}
                50..80 => {
                    space.set(Table::Keys, &key, None);
                    model.remove(&key);
                }
                _ => {
                    let length = random.usize(..if draw < 90 { 50_000 } else { 50 });
                    let value = Bytes::from(vec![random.u8(..); length]);
                    put(&mut space, &key, value.clone());
                    model.insert(key.clone(), value);
                }
            }
            assert_eq!(
                space.get(Table::Keys, &key).unwrap().as_ref(),
                model.get(&key),
                "seed {seed}"
            );
            if draw % 16 == 0 {
                assert!(
                    keys(&space, Direction::Reverse).iter().eq(model.keys().rev()),
                    "seed {seed}"
                );
            }
        }
    }
}
