//! The store as a state machine uses it. Dropping it stands for a crash: the overlay is lost.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::Duration;

use raftstore::{Bytes, Index, ReceiptChange, RequestId, Snapshot};

use super::*;
use crate::base::format;

const PARTITION: PartitionId = PartitionId(7);

fn open(folder: &Path) -> Space {
    Space::open(&Store::open(folder).unwrap(), PARTITION).unwrap()
}

fn bytes_of(snapshot: Snapshot) -> Vec<u8> {
    let mut bytes = Vec::new();
    snapshot.write_to(&mut bytes).unwrap();
    bytes
}

#[test]
fn the_snapshot_and_the_applied_index_are_pinned() {
    let folder = tempfile::tempdir().unwrap();
    let mut space = open(folder.path());
    space.put(Table::Keys, b"k", "value");
    space.stage(Index(3), &[ReceiptChange::Put(RequestId::from(1), "receipt".into())]).unwrap();
    assert_eq!(bytes_of(space.freeze()), b"\x01\x02\0\0\0\x11k\x05\0\0\0value\0\0\0\0");
    let applied = Applied { index: Index(300), extent: Extent { records: 4, bytes: 5 } };
    format::assert_pinned(applied, b"\x01\xac\x02\x04\x05");
}

#[test]
fn data_index_and_receipts_survive_together_and_unstaged_changes_do_not() {
    let folder = tempfile::tempdir().unwrap();
    let mut space = open(folder.path());
    let [kept, dropped] = [1, 2].map(RequestId::from);
    space.put(Table::Keys, b"staged", "1");
    let receipts = [
        ReceiptChange::Put(kept, "kept".into()),
        ReceiptChange::Put(dropped, "dropped".into()),
        ReceiptChange::Delete(dropped),
    ];
    space.stage(Index(5), &receipts).unwrap();
    space.put(Table::Keys, b"unstaged", "2");
    space.flush().unwrap();
    assert_eq!(space.durable_index(), Index(5));
    drop(space);

    let space = open(folder.path());
    assert_eq!(space.durable_index(), Index(5));
    assert_eq!(space.values(Table::Keys).unwrap(), ["1"]);
    assert_eq!(space.values(Table::Receipts).unwrap(), ["kept"]);
}

#[test]
fn a_thousand_spaces_share_their_flushes() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let mut spaces: Vec<_> =
        (0..1000).map(|id| Space::open(&store, PartitionId(id)).unwrap()).collect();
    spaces.iter_mut().for_each(|space| space.stage(Index(1), &[]).unwrap());
    let before = store.flusher().rounds();
    spaces.iter_mut().for_each(|space| space.flush().unwrap());
    assert!(store.flusher().rounds() - before <= 2);
    assert!(spaces.iter().all(|space| space.durable_index() == Index(1)));
}

#[test]
fn a_frozen_view_ignores_later_stages_which_reach_the_disk_after_it() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let mut space = Space::open(&store, PARTITION).unwrap();
    space.put(Table::Keys, b"a", "old");
    space.stage(Index(1), &[]).unwrap();
    space.flush().unwrap();
    let expected = bytes_of(space.copy().unwrap());

    let frozen = space.freeze();
    space.remove(Table::Keys, b"a");
    space.put(Table::Keys, b"b", "new");
    space.stage(Index(2), &[]).unwrap();
    store.sync().unwrap();
    assert_eq!(space.durable_index(), Index(1));
    assert_eq!(bytes_of(frozen), expected);
    store.sync().unwrap();
    assert_eq!(space.durable_index(), Index(2));
}

/// Takes a snapshot's bytes slowly, until it is told that it has kept a stage going.
struct Trickle(mpsc::Receiver<()>);

impl io::Write for Trickle {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        match self.0.recv_timeout(Duration::from_millis(10)) {
            Ok(()) => Err(io::Error::other("overtaken")),
            Err(_) => Ok(1),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn staging_goes_on_past_what_may_be_held_while_the_snapshot_moves() {
    let folder = tempfile::tempdir().unwrap();
    let mut space = open(folder.path());
    space.put(Table::Keys, b"old", vec![0; 2000]);
    let (frozen, (overtaken, told)) = (space.freeze(), mpsc::channel());
    let writer = thread::spawn(move || frozen.write_to(&mut Trickle(told)));
    let value = Bytes::from(vec![0; 16 << 20]);
    for key in 1..=4 {
        space.put(Table::Keys, &[key], value.clone());
        space.stage(Index(key.into()), &[]).unwrap();
    }
    space.abandon();
    overtaken.send(()).expect("the snapshot is still being written");
    assert_eq!(writer.join().unwrap().unwrap_err().to_string(), "overtaken");
}

/// Sets every `step`th of the spaces' 4,096 keys, and gives the most leaves that a batch loaded.
fn scatter(folder: &Path, spaces: u64, step: usize, value: &[u8]) -> u64 {
    let store = Store::with_cache(folder, 1 << 20).unwrap();
    let open = |id| Space::open(&store, PartitionId(id)).unwrap();
    let mut spaces: Vec<_> = (0..spaces).map(open).collect();
    let keys = 4096 / spaces.len();
    for space in &mut spaces {
        (0..keys)
            .step_by(step)
            .for_each(|key| space.put(Table::Keys, &key.to_be_bytes(), value.to_vec()));
        space.stage(space.durable_index() + 1, &[]).unwrap();
    }
    store.sync().unwrap();
    for space in &spaces {
        let values = space.values(Table::Keys).unwrap();
        assert!(values.len() == keys && values.iter().step_by(step).all(|it| it == value));
    }
    store.disk().most_leaves_loaded()
}

#[test]
fn scattered_changes_load_only_a_few_leaves_at_a_time_in_one_space_or_in_many() {
    for spaces in [1, 32] {
        let folder = tempfile::tempdir().unwrap();
        scatter(folder.path(), spaces, 1, &[1; 500]);
        let loaded = scatter(folder.path(), spaces, 32, b"small");
        assert!((1..20).contains(&loaded), "{spaces} spaces: {loaded} of 128 leaves");
    }
}

#[test]
fn deferred_changes_that_a_crash_left_are_made_and_counted_at_the_next_opening() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let mut space = Space::open(&store, PARTITION).unwrap();
    space.put(Table::Keys, b"a", "removed");
    space.stage(Index(1), &[]).unwrap();
    space.flush().unwrap();
    let key = |key| keys::record(PARTITION, Table::Keys, key);
    let long = Bytes::from(vec![7; 40_000]);
    let changes = [(key(b"a"), None), (key(b"b"), Some(long.clone()))].into();
    let applied = Applied { index: Index(2), extent: Extent { records: 1, bytes: 8 } };
    deferred::write(store.disk(), PARTITION, &changes, applied).unwrap();
    store.sync().unwrap();
    drop((space, store));

    let expected = Applied { extent: Extent { records: 1, bytes: 40_001 }, ..applied };
    let (meter, readings) = mpsc::channel();
    let space = open(folder.path()).metered(Box::new(move |it| meter.send(it).unwrap()));
    assert_eq!(readings.try_recv(), Ok(expected));
    assert_eq!(space.values(Table::Keys).unwrap(), [long]);
    assert!(space.values(Table::Deferred).unwrap().is_empty());
}

#[test]
fn a_restore_that_is_cut_short_reopens_as_an_empty_space() {
    let folder = tempfile::tempdir().unwrap();
    let mut space = open(folder.path());
    (0..4).for_each(|key| space.put(Table::Keys, &[key], vec![key; 1 << 20]));
    space.stage(Index(9), &[]).unwrap();
    space.flush().unwrap();
    let snapshot = bytes_of(space.freeze());
    assert!(space.restore(&mut &snapshot[..3 << 20]).is_err());
    assert_eq!(space.values(Table::Keys).unwrap().len(), 2);
    drop(space);

    let space = open(folder.path());
    assert_eq!(space.durable_index(), Index(0));
    assert!(space.values(Table::Keys).unwrap().is_empty());
}

#[test]
fn a_snapshot_of_another_version_or_with_a_wild_field_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut space = open(folder.path());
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
fn erasing_some_partitions_spares_their_neighbours() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    for id in 1..=4 {
        let mut space = Space::open(&store, PartitionId(id)).unwrap();
        (0..500_u32).for_each(|key| space.put(Table::Keys, &key.to_be_bytes(), "value"));
        space.stage(Index(1), &[]).unwrap();
    }
    store.sync().unwrap();
    store.erase([PartitionId(2)..PartitionId(4)]).unwrap();
    let records =
        |id| store.disk().scan(keys::partition(PartitionId(id)), Direction::Forward).count();
    assert_eq!([1, 2, 3, 4].map(records), [501, 0, 0, 501]);
}

#[test]
fn staging_waits_for_a_flusher_that_is_behind_and_hears_of_its_failure() {
    // No thread runs this flusher, so only its failure can end the wait.
    let flusher = Flusher::new(500);
    flusher.add(None, 749);
    flusher.wait_for_room().unwrap();
    flusher.add(None, 1);
    let (starting, started) = mpsc::channel();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| {
            starting.send(()).unwrap();
            flusher.wait_for_room()
        });
        started.recv().unwrap();
        flusher.fail("no space".into());
        assert_eq!(
            waiter.join().unwrap().unwrap_err().to_string(),
            "the store has failed: no space"
        );
    });
    assert!(flusher.sync().is_err());
}

#[test]
fn one_busy_partition_starts_a_round_before_its_log_would_force_one() {
    let flusher = Flusher::new(Budget::of(DEFAULT_CACHE_BYTES).round_bytes);
    let overlay = overlay::Overlay::new(PARTITION, Applied::default());
    let is_due = [1, 2].map(|key| {
        let change = (keys::record(PARTITION, Table::Keys, &[key]), Some(vec![0; 6 << 20].into()));
        overlay.stage([change].into(), Index(key.into()), &flusher);
        flusher.is_due()
    });
    assert_eq!(is_due, [false, true]);
}

#[test]
fn a_round_gives_out_room_as_it_progresses() {
    let flusher = Flusher::new(500);
    // With the flusher failed, a wait is an error.
    flusher.fail("it would wait".into());
    flusher.add(None, 600);
    let has_room = [1.0, 0.7, 0.5].map(|unwritten| {
        flusher.note_progress(unwritten);
        flusher.wait_for_room().is_ok()
    });
    assert_eq!(has_room, [false, false, true]);
}

#[test]
fn a_space_agrees_with_a_plain_map_through_flushes_restores_and_crashes() {
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let folder = tempfile::tempdir().unwrap();
        let mut space = open(folder.path());
        let mut model = BTreeMap::<[u8; 1], Bytes>::new();
        // The state at each staged index.
        let mut history = vec![model.clone()];
        for _ in 0..1500 {
            let key = [random.u8(..)];
            match random.u32(..200) {
                0 => {
                    let durable = space.durable_index();
                    drop(space);
                    space = open(folder.path());
                    assert!(space.durable_index() >= durable, "seed {seed}");
                    history.truncate(space.durable_index().0 as usize + 1);
                    model = history.last().unwrap().clone();
                }
                1 => {
                    let snapshot = bytes_of(space.freeze());
                    space.put(Table::Keys, &key, "replaced by the restore");
                    space.restore(&mut &snapshot[..]).unwrap();
                }
                2 if random.bool() => {
                    space.destroy().unwrap();
                    model.clear();
                    history.truncate(1);
                }
                2..8 => space.flush().unwrap(),
                8..50 => {
                    space.stage(Index(history.len() as u64), &[]).unwrap();
                    history.push(model.clone());
                }
                50..80 => {
                    space.remove(Table::Keys, &key);
                    model.remove(&key);
                }
                draw => {
                    let value = Bytes::from(vec![
                        random.u8(..);
                        random
                            .usize(..if draw < 85 { 50_000 } else { 50 })
                    ]);
                    space.put(Table::Keys, &key, value.clone());
                    model.insert(key, value);
                }
            }
            assert_eq!(
                space.get(Table::Keys, &key).unwrap().as_ref(),
                model.get(&key),
                "seed {seed}"
            );
        }
        assert!(space.values(Table::Keys).unwrap().iter().eq(model.values()), "seed {seed}");
    }
}
