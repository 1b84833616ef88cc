//! Tests what a prepared transaction holds in one partition, and who waits for whom.

use raftstore::RequestId;

use super::super::transaction::{self, State};
use super::*;

const ALWAYS: Condition = Condition::Always;

fn work<'a>(operations: impl IntoIterator<Item = Operation<'a>>) -> Work<'a> {
    Work::Batch(share(batch(Mode::Atomic, operations.into_iter().collect())))
}

fn put(key: &str) -> Operation<'_> {
    Operation::Put(key, ALWAYS, b"v")
}

#[test]
fn a_prepared_transaction_blocks_just_what_conflicts_with_it_even_after_a_restart() {
    let (prefix, get) = (Span::of_prefix, |key| Operation::Get(key, ALWAYS));
    for engine in ENGINES {
        let mut replica = Replica::new(engine);
        let held = [
            get("read"),
            put("written"),
            Operation::CheckEmpty(prefix("empty")),
            Operation::DeleteRange(prefix("deleted")),
        ];
        assert_eq!(replica.prepare(aged(1), work(held)), Standing::Prepared(0));
        replica.snapshot = Some((replica.index(), replica.snapshot_bytes()));
        let mut replica = replica.restarted();
        for (operation, is_blocked) in [
            (get("read"), false),
            (put("read"), true),
            (get("written"), true),
            (get("empty/1"), false),
            (put("empty/1"), true),
            (get("deleted/1"), true),
            (Operation::CheckEmpty(prefix("w")), true),
            (Operation::CheckEmpty(prefix("r")), false),
            (Operation::DeleteRange(prefix("e")), true),
            (put("other"), false),
        ] {
            let batch = batch(Mode::Separate, vec![operation.clone()]);
            if operation.is_read() {
                let reply = replica.ask(&Query::Batch(batch.clone()));
                assert_eq!(reply == Reply::Blocked, is_blocked, "{operation:?}");
            }
            let reply = replica.act(Action::Batch(batch));
            assert_eq!(reply == Reply::Blocked, is_blocked, "{operation:?}");
        }
    }
}

#[test]
fn a_checked_lock_is_not_seen_to_change_before_the_commit_though_its_lease_runs_out() {
    let mut replica = Replica::new(Engine::Memory);
    let (name, lease) = ("lock", Duration::from_secs(1));
    replica.act(Action::Acquire { name, owner: "ann", lease });
    let fenced = [Operation::CheckLock(name, Version(FIRST)), put("k")];
    assert_eq!(replica.prepare(aged(1), work(fenced)), Standing::Prepared(0));
    let check = || batch(Mode::Atomic, vec![Operation::CheckLock(name, Version(FIRST))]);
    assert_eq!(replica.act(Action::Batch(check())), Reply::Outcomes(vec![Outcome::Checked]));
    assert!(matches!(replica.act(Action::Acquire { name, owner: "ann", lease }), Reply::Held(_)));
    replica.now += 2 * lease;
    assert_eq!(replica.act(Action::Acquire { name, owner: "ann", lease }), Reply::Blocked);
    // Taking another lock clears the lease that has run out.
    replica.act(Action::Acquire { name: "other", owner: "bob", lease });
    assert_eq!(replica.ask(&Query::Lock(name)), Reply::Blocked);
    assert_eq!(replica.ask(&Query::Batch(check())), Reply::Blocked);
    assert_eq!(replica.prepare(aged(0), Work::Batch(share(check()))), Standing::Yielded);
    assert_eq!(replica.act(Action::Acquire { name, owner: "bob", lease }), Reply::Blocked);
    let outcomes = vec![Outcome::Checked, Outcome::Written(Version(FIRST + 2))];
    assert_eq!(replica.step(aged(1), Step::Commit), Standing::Committed(Some(outcomes)));
    assert_eq!(replica.ask(&Query::Lock(name)), Reply::NotHeld);
}

#[test]
fn the_older_waits_and_keeps_its_place_and_an_export_then_stops_all_writes() {
    let mut replica = Replica::new(Engine::Memory);
    assert_eq!(replica.prepare(aged(5), work([put("a")])), Standing::Prepared(0));
    assert_eq!(replica.prepare(aged(6), work([put("a")])), Standing::Yielded);
    assert_eq!(replica.prepare(aged(1), export()), Standing::Waiting);
    assert_eq!(replica.prepare(aged(7), work([put("b")])), Standing::Yielded);
    assert_eq!(replica.step(aged(1), Step::Commit), Standing::Waiting);
    replica.step(aged(5), Step::Abort);
    assert_eq!(replica.step(aged(5), Step::Commit), Standing::Absent);
    assert_eq!(replica.step(aged(1), Step::Resume), Standing::Prepared(0));
    for action in [
        Action::Batch(batch(Mode::Separate, vec![put("c")])),
        Action::Advance { name: "c", count: 1 },
        Action::Acquire { name: "c", owner: "me", lease: Duration::ZERO },
    ] {
        assert_eq!(replica.act(action), Reply::Blocked);
    }
}

#[test]
fn a_place_keeps_new_readers_from_starving_a_write_and_holds_nothing_itself() {
    let mut replica = Replica::new(Engine::Memory);
    let read = || work([Operation::Get("a", ALWAYS)]);
    let write = || Action::Batch(batch(Mode::Separate, vec![put("a")]));
    replica.prepare(aged(1), read());
    assert_eq!(replica.act(write()), Reply::Blocked);
    assert_eq!(replica.prepare(aged(2), Work::Place(vec![put("a")])), Standing::Waiting);
    assert_eq!(replica.prepare(aged(3), read()), Standing::Yielded);
    replica.step(aged(1), Step::Commit);
    assert_eq!(replica.step(aged(2), Step::Resume), Standing::Prepared(0));
    assert_eq!(replica.prepare(aged(4), read()), Standing::Yielded);
    assert!(matches!(replica.act(write()), Reply::Outcomes(_)));
}

#[test]
fn another_request_under_the_same_id_does_not_get_a_transactions_answer() {
    let mut replica = Replica::new(Engine::Memory);
    let request = |hash| KeyedRequest { id: RequestId::from(1), hash: [hash; 16] };
    let refusal = Refusal { place: 0, outcome: Outcome::NotEmpty };
    let kept = replica.step(aged(1), Step::Refuse(request(1), work([]), refusal));
    assert_eq!(replica.step(aged(2), Step::Recall(request(1), work([]))), kept);
    assert_eq!(
        replica.act(Action::Transaction(aged(3), Step::Recall(request(2), work([])))),
        Reply::IdReused
    );
}

#[test]
fn a_scan_waits_only_for_keys_of_its_page_and_for_transactions_that_it_has_met_at_first() {
    let mut replica = Replica::new(Engine::Memory);
    replica.act(Action::Batch(batch(Mode::Separate, vec![put("a"), put("b")])));
    replica.prepare(aged(1), work([put("c")]));
    let (span, direction, first) = (Span::new(None, None), Direction::Forward, replica.index());
    assert_eq!(replica.scan(span.clone(), direction, 1).items.len(), 1);
    let all = Scan {
        span,
        direction,
        listing: Listing::KeysAndValues,
        max_items: 9,
        max_weight: 999,
        horizon: None,
    };
    assert_eq!(replica.ask(&Query::Scan(owned(), all.clone())), Reply::ScanBlocked(first));
    replica.step(aged(1), Step::Commit);
    replica.prepare(aged(2), work([put("d")]));
    let again = replica.ask(&Query::Scan(owned(), Scan { horizon: Some(first), ..all }));
    assert!(matches!(again, Reply::Page(page) if page.items.len() == 3));
}

#[test]
fn the_bytes_are_pinned() {
    const ID: &[u8] = b"\x07\x100123456789abcdef\x00";
    const REQUEST: &[u8; 16] = b"0123456789ABCDEF";
    let (request, patience) =
        (KeyedRequest { id: RequestId(*REQUEST), hash: *REQUEST }, Duration::new(4, 5));
    let proposal = |request, work| Proposal {
        decider: PartitionId(2),
        others: vec![PartitionId(3)],
        patience,
        request,
        work,
    };
    let refusal = Refusal { place: 2, outcome: Outcome::LockLost };
    const EMPTY: &[u8] = b"\x00\x00\x01x\x00\x00\x07\x00";
    let empty = Work::Batch(share(Batch { mode: Mode::Atomic, allowance: 7, operations: vec![] }));
    let steps: [(Step, &[&[u8]]); 8] = [
        (
            Step::Prepare(proposal(Some(request), empty.clone())),
            &[b"\x02\x01\x03\x04\x05\x01", REQUEST, REQUEST, EMPTY],
        ),
        (Step::Resume, &[]),
        (Step::Commit, &[]),
        (Step::Abort, &[]),
        (Step::Forget, &[]),
        (Step::Renew, &[]),
        (
            Step::Refuse(request, empty.clone(), refusal.clone()),
            &[REQUEST, REQUEST, EMPTY, b"\x02\x0b"],
        ),
        (Step::Recall(request, empty), &[REQUEST, REQUEST, EMPTY]),
    ];
    for ((step, fields), variant) in steps.into_iter().zip(0..) {
        let golden = [b"\x01\x01\x06", ID, &[variant], &fields.concat()].concat();
        let write = Write { epoch: EPOCH, action: Action::Transaction(aged(7), step) };
        assert_pinned(write, golden.leak());
    }
    assert_pinned(aged(7), &[b"\x01", ID].concat());
    let (state, proposal) = (State::Committed, proposal(None, export()));
    let record = transaction::Record { state, since: Index(9), proposal };
    assert_pinned(record, b"\x01\x02\x09\x02\x01\x03\x04\x05\x00\x01\x00\x01x");
    let kept = |answer| Reply::Transaction(Standing::Answered(answer));
    assert_pinned(kept(Answer::Done(vec![Outcome::Deleted])), b"\x01\x10\x06\x00\x01\x02");
    assert_pinned(kept(Answer::Refused(refusal)), b"\x01\x10\x06\x01\x02\x0b");
}
