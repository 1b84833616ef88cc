//! Tests exports, and the loading of their chunks.

use raftstore_api::limits::MAX_VALUE_BYTES;

use super::*;

fn export(replica: &Replica, bookmark: Option<Bookmark>) -> Option<(BackupChunk, Bookmark)> {
    match replica.ask(&Query::Export(EPOCH, bookmark)) {
        Reply::Exported(chunk, bookmark) => Some((chunk, bookmark)),
        Reply::OutOfOrder => None,
        other => panic!("{other:?}"),
    }
}

/// Reads a whole export, and calls `between` after each chunk.
fn chunks(replica: &mut Replica, mut between: impl FnMut(&mut Replica)) -> Vec<BackupChunk> {
    let (mut chunks, mut bookmark) = (Vec::<BackupChunk>::new(), None);
    while !chunks.last().is_some_and(|chunk| chunk.is_last) {
        let (chunk, next) = export(replica, bookmark).unwrap();
        chunks.push(chunk);
        bookmark = Some(next);
        between(replica);
    }
    chunks
}

fn records(chunks: &[BackupChunk]) -> Vec<&Record> {
    let kind = |record: &Record| match record.content {
        Content::Key(..) => 0,
        Content::Lock { .. } | Content::DatedLock { .. } => 1,
        Content::Sequence { .. } => 2,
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
fn an_export_ends_at_a_snapshot_or_when_too_much_is_set_aside() {
    let (mut replica, large) = (Replica::new(Engine::Memory), vec![0; MAX_VALUE_BYTES]);
    (0..18).for_each(|key| put(&mut replica, &key.to_string(), &large));
    let begin = |replica: &Replica| export(replica, None).map(|(_, bookmark)| bookmark);

    let bookmark = begin(&replica);
    assert!(export(&replica, bookmark).is_some() && export(&replica, bookmark).is_none());

    let bookmark = begin(&replica);
    let all = Operation::DeleteRange(Span::new(None, None));
    replica.act(Action::Batch(batch(Mode::Atomic, vec![all])));
    assert!(export(&replica, bookmark).is_none());

    ["a", "b"].into_iter().for_each(|key| put(&mut replica, key, &large));
    let (bookmark, snapshot) = (begin(&replica), replica.snapshot_bytes());
    replica.machine.restore(&mut &snapshot[..]).unwrap();
    assert!(export(&replica, bookmark).is_none());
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
            [Item { key: "k".into(), version: Version(FIRST), value: b"new".into() }]
        );
    }
}

#[test]
fn the_bytes_are_pinned() {
    let (number, last_version) = (ChunkNumber(2), Version(9));
    let chunk = || BackupChunk { number, is_last: false, last_version, records: vec![] };
    let bookmark = Bookmark { export: uuid::Uuid::from_bytes(*b"0123456789abcdef"), chunk: number };
    assert_pinned(number, b"\x01\x02");
    let write = Write { epoch: EPOCH, action: Action::Load(chunk()) };
    assert_pinned(write, b"\x01\x01\x05\x02\x00\x09\x00");
    assert_pinned(
        Query::Export(EPOCH, Some(bookmark)),
        b"\x01\x04\x01\x01\x100123456789abcdef\x02",
    );
    let exported = Reply::Exported(chunk(), bookmark);
    assert_pinned(exported, b"\x01\x0a\x02\x00\x09\x00\x100123456789abcdef\x02");
    assert_pinned(Reply::OutOfOrder, b"\x01\x0b");
}
