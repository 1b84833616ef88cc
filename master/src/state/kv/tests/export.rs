//! Tests exports, and the loading of their chunks.

use raftstore_api::limits::MAX_VALUE_BYTES;

use super::*;

fn begin(replica: &mut Replica) -> TransactionId {
    let id = aged(replica.index().0);
    assert_eq!(replica.prepare(id, export()), Standing::Prepared(0));
    assert_eq!(replica.step(id, Step::Commit), Standing::Committed(Some(vec![])));
    id
}

fn read(replica: &Replica, export: TransactionId, chunk: usize) -> Option<BackupChunk> {
    let bookmark = Bookmark { export, chunk: ChunkNumber(chunk as u64) };
    match replica.ask(&Query::Export(bookmark)) {
        Reply::Exported(chunk) => Some(chunk),
        Reply::OutOfOrder => None,
        other => panic!("{other:?}"),
    }
}

/// Reads a whole export, and calls `between` before each chunk.
fn chunks(replica: &mut Replica, mut between: impl FnMut(&mut Replica)) -> Vec<BackupChunk> {
    let (mut chunks, export) = (Vec::<BackupChunk>::new(), begin(replica));
    while !chunks.last().is_some_and(|chunk| chunk.is_last) {
        between(replica);
        chunks.push(read(replica, export, chunks.len()).unwrap());
    }
    chunks
}

fn records(chunks: &[BackupChunk]) -> Vec<&Record> {
    let kind = |record: &Record| match record.content {
        Content::Key(..) => 0,
        Content::Lock { .. } | Content::DatedLock { .. } => 1,
        Content::Sequence { .. } => 2,
        Content::Expiry { .. } => 3,
    };
    let records = chunks.iter().flat_map(|chunk| &chunk.records);
    records.sorted_by_key(|&record| (kind(record), &record.name)).collect()
}

fn put(replica: &mut Replica, key: &str, value: &[u8]) {
    let put = Operation::Put(key, Condition::Always, value);
    replica.act(Action::Batch(batch(Mode::Atomic, vec![put])));
}

/// Applies random commands. The names are long, so that each table takes more than one chunk.
fn churn(replica: &mut Replica, random: &mut fastrand::Rng, actions: usize) {
    for _ in 0..actions {
        let number = random.u32(..600);
        let (name, owner) = (&format!("{number:03}{}", "n".repeat(4000)), "me");
        let change = |operation| Action::Batch(batch(Mode::Atomic, vec![operation]));
        let value = random.u64(..).to_le_bytes();
        let near = Span::new(Some(name), Some(&format!("{:03}", number + 5)));
        replica.now += Duration::from_millis(1);
        replica.act(match random.u8(..100) {
            0 => change(Operation::DeleteRange(near)),
            1..7 => change(Operation::Delete(name, Condition::Always)),
            7..45 => change(Operation::Put(name, Condition::Always, &value)),
            45..50 => Action::Release { name, owner },
            50..78 => Action::Acquire { name, owner, lease: Duration::from_secs(1000) },
            _ => Action::Advance { name, count: 1 },
        });
    }
}

#[test]
fn an_export_ignores_writes_made_after_it_began_and_loads_whole() {
    for (engine, seed) in ENGINES.into_iter().zip(0..) {
        let (mut replica, mut random) = (Replica::new(engine), fastrand::Rng::with_seed(seed));
        churn(&mut replica, &mut random, 2000);
        let mut replica = replica.restarted();
        let at_rest = chunks(&mut replica, |_| {});
        assert!(at_rest.len() > 3, "{}", at_rest.len());
        let keys = replica.scan(Span::new(None, None), Direction::Forward, u32::MAX).items;

        let under_load = chunks(&mut replica, |replica| churn(replica, &mut random, 200));
        assert!(records(&under_load) == records(&at_rest), "{engine:?}");
        assert!(records(&chunks(&mut replica, |_| {})) != records(&at_rest));

        let mut copy = Replica::new(engine);
        for chunk in under_load {
            assert_eq!(copy.act(Action::Load(chunk)), Reply::Done);
        }
        assert!(copy.scan(Span::new(None, None), Direction::Forward, u32::MAX).items == keys);
        assert!(records(&chunks(&mut copy, |_| {})) == records(&at_rest), "{engine:?}");
    }
}

#[test]
fn an_export_is_read_once_and_ends_when_it_is_forgotten_displaced_or_restored_over() {
    let (mut replica, large) = (Replica::new(Engine::Memory), vec![0; MAX_VALUE_BYTES]);
    ["a", "b"].into_iter().for_each(|key| put(&mut replica, key, &large));
    let exports = [(); 5].map(|()| begin(&mut replica));
    assert!(read(&replica, exports[0], 0).is_none());
    let reads = [1, 0, 0, 1].map(|chunk| read(&replica, exports[1], chunk).is_some());
    assert_eq!(reads, [false, true, false, true]);

    replica.step(exports[2], Step::Forget);
    assert!(read(&replica, exports[2], 0).is_none() && read(&replica, exports[3], 0).is_some());
    let snapshot = replica.snapshot_bytes();
    replica.machine.restore(&mut &snapshot[..]).unwrap();
    assert!(read(&replica, exports[4], 0).is_none());
}

#[test]
fn an_export_has_the_changes_that_were_applied_in_the_same_batch_of_commands() {
    let (mut leader, long) = (Replica::new(Engine::Memory), vec![7; 100_000]);
    ["a", "b", "c"].into_iter().for_each(|key| put(&mut leader, key, &long));
    put(&mut leader, "a", b"short");
    leader.act(Action::Batch(batch(Mode::Atomic, vec![Operation::Delete("b", Condition::Always)])));
    let export = begin(&mut leader);
    put(&mut leader, "c", b"too late");

    let mut follower = Replica::new(Engine::Disk);
    for commands in [&leader.log[..3], &leader.log[3..]] {
        follower.machine.apply_batch(commands, &mut Vec::new()).unwrap();
        follower.stage(commands.last().unwrap().index());
    }
    let chunk = read(&follower, export, 0).unwrap();
    assert!(chunk.records.len() == 2 && Some(chunk) == read(&leader, export, 0));
}

#[test]
fn chunks_load_only_in_order_so_a_late_repeat_undoes_no_write() {
    let load = |number| {
        let record = Record { name: "k".into(), content: Content::Key(Version(5), b"old".into()) };
        let (number, last_version) = (ChunkNumber(number), Version(5));
        Action::Load(BackupChunk { number, is_last: true, last_version, records: vec![record] })
    };
    for engine in ENGINES {
        let mut replica = Replica::new(engine);
        assert_eq!(replica.act(load(1)), Reply::OutOfOrder);
        assert_eq!(replica.act(load(0)), Reply::Done);
        put(&mut replica, "k", b"new");
        let mut replica = replica.restarted();
        assert_eq!(replica.act(load(0)), Reply::Done);
        let found = replica.scan(Span::new(None, None), Direction::Forward, 2).items;
        assert_eq!(
            found,
            [Item { key: "k".into(), version: Version(FIRST), value: b"new".into(), left: None }]
        );
    }
}

#[test]
fn the_bytes_are_pinned() {
    let (number, last_version) = (ChunkNumber(2), Version(9));
    let chunk = || BackupChunk { number, is_last: false, last_version, records: vec![] };
    let bookmark = Bookmark { export: aged(7), chunk: number };
    assert_pinned(number, b"\x01\x02");
    let write = Write { epoch: EPOCH, action: Action::Load(chunk()) };
    assert_pinned(write, b"\x01\x01\x05\x02\x00\x09\x00");
    assert_pinned(Query::Export(bookmark), b"\x01\x04\x07\x100123456789abcdef\x00\x02");
    assert_pinned(Reply::Exported(chunk()), b"\x01\x0a\x02\x00\x09\x00");
    assert_pinned(Reply::OutOfOrder, b"\x01\x0b");
}

#[test]
fn a_key_that_is_exported_and_loaded_has_the_time_left_that_it_had() {
    for engine in ENGINES {
        let (mut replica, mut copy) = (Replica::new(engine), Replica::new(engine));
        replica.operate_at(
            10,
            Operation::PutExpiring("k", Condition::Always, b"", Duration::from_secs(1000)),
        );
        replica.tick((400_010, 0));
        for chunk in chunks(&mut replica, |_| {}) {
            assert_eq!(copy.act_at((50, 0), Action::Load(chunk)), Reply::Done);
        }
        assert_eq!(copy.keys(), ["k"]);
        assert!((540_000..=50 + 600_000 + 1).contains(&copy.wake_ms().unwrap()));
    }
}
