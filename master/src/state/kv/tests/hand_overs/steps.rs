//! Tests single steps of a hand-over, on both engines.

use raftstore::RequestId;

use super::*;
use crate::state::kv::hand_over::{Baton, Change, Standing, Step};
use crate::state::kv::transaction;

const ID: HandOverId = HandOverId(9);
const MINUTE: Duration = Duration::from_secs(60);

/// The keys from `m` up to `x`.
fn transfer() -> Transfer {
    Transfer { id: ID, from: PARTITION, to: PartitionId(3), region: Region::new("m", Some("x")) }
}

impl Replica {
    fn take(&mut self, step: Step) -> Standing {
        let Reply::HandOver(standing) = self.act(Action::HandOver(ID, step)) else {
            panic!("no standing")
        };
        standing
    }

    fn parcel(&self, of: &Transfer, is_first: bool) -> Vec<Change> {
        let Reply::Parcel(Some(reading)) = self.ask(&Query::Parcel { of: of.clone(), is_first })
        else {
            panic!("no parcel")
        };
        reading.changes
    }

    fn put_all(&mut self, keys: &[&str]) -> Reply {
        let puts = keys.iter().map(|key| Operation::Put(key, Condition::Always, b"v"));
        self.act(Action::Batch(batch(Mode::Separate, puts.collect())))
    }

    fn sweep(&mut self) {
        while self.take(Step::Sweep) == Standing::Littered {}
    }

    /// Gives `of` to a partition whose clock reads `elapsed`.
    fn hand_over(&mut self, of: &Transfer, taker: &mut Replica, elapsed: Duration) {
        let mut send = |step| {
            let write = Write { epoch: EPOCH, action: Action::HandOver(of.id, step) };
            taker.keyed(u128::from(of.id.0) << 64 | u128::from(taker.index().0), elapsed, &write)
        };
        send(Step::Open(of.clone(), Uuid::nil()));
        send(Step::Copy { group: 0, changes: self.parcel(of, true) });
        let Reply::HandOver(Standing::Frozen(baton)) =
            self.act(Action::HandOver(of.id, Step::Freeze(of.clone())))
        else {
            panic!("not frozen")
        };
        assert_eq!(send(Step::Activate(baton)), Reply::HandOver(Standing::Completed));
    }
}

fn keyed_share<'a>(region: Region, placed: &[(u32, Operation<'a>)]) -> Action<'a> {
    let (places, operations) = placed.iter().cloned().unzip();
    let request = KeyedRequest { id: RequestId::from(1), hash: [7; 16] };
    Action::Share(Share { region, places, batch: batch(Mode::Separate, operations) }, Some(request))
}

#[test]
fn each_key_of_a_copy_of_many_parcels_is_read_once_whichever_side_of_the_reader_it_is_written_on() {
    for engine in ENGINES {
        let mut giver = Replica::new(engine);
        let mut keys = (0..40_000).map(|number| format!("n{number:05}")).collect_vec();
        for chunk in keys.chunks(5000) {
            giver.put_all(&chunk.iter().map(String::as_str).collect_vec());
        }
        let mut changes = giver.parcel(&transfer(), true);
        assert!(changes.len() < keys.len() / 2);
        giver.put_all(&["m", "n39999", "w"]);
        keys.extend(["m", "w"].map(String::from));
        (0..10).for_each(|_| changes.extend(giver.parcel(&transfer(), false)));
        let name = |change| match change {
            Change::Stored(record) => record.name,
            other => panic!("{other:?}"),
        };
        assert!(changes.into_iter().map(name).sorted().eq(keys.into_iter().sorted()));
    }
}

#[test]
fn the_first_round_of_a_copy_ends_though_keys_are_added_ahead_faster_than_it_reads() {
    for engine in ENGINES {
        let (mut giver, value) = (Replica::new(engine), vec![7; 1 << 20]);
        let ends_round = |parcel: u32| {
            let keys = [0, 1].map(|nth| format!("n{parcel:02}{nth}"));
            let puts = keys.iter().map(|key| Operation::Put(key, Condition::Always, &value));
            giver.act(Action::Batch(batch(Mode::Separate, puts.collect())));
            let reply = giver.ask(&Query::Parcel { of: transfer(), is_first: parcel == 0 });
            let Reply::Parcel(Some(reading)) = reply else { panic!("no parcel") };
            reading.ends_round
        };
        assert_eq!((0..12).position(ends_round), Some(4));
    }
}

#[test]
fn a_region_that_is_given_away_is_swept_and_stops_counting() {
    for engine in ENGINES {
        let mut giver = Replica::new(engine);
        giver.put_all(&["a"]);
        let moved = (0..5000).map(|number| format!("m{number}")).collect_vec();
        giver.put_all(&moved.iter().map(String::as_str).collect_vec());
        giver.act(Action::Acquire { name: "n", owner: "me", lease: MINUTE });
        giver.act(Action::Advance { name: "n", count: 1 });
        let mut taker = Replica::with_region(engine, None);
        giver.hand_over(&transfer(), &mut taker, MINUTE);
        assert_eq!(giver.take(Step::Sweep), Standing::Stale, "a frozen region may yet be thawed");
        assert_eq!(
            [giver.take(Step::Finish), giver.take(Step::Sweep)],
            [Standing::Completed, Standing::Littered]
        );
        let mut giver = giver.restarted();
        giver.sweep();
        if engine == Engine::Disk {
            giver.machine.flush().unwrap();
        }
        assert_eq!(giver.meters.collect()[0].1.bytes, 2);
        assert_eq!((giver.put_all(&["m"]), taker.keys().len()), (Reply::WrongRoute, moved.len()));
    }
}

#[test]
fn a_repeat_that_is_divided_differently_deletes_no_range_twice_and_counts_each_key_once() {
    let (all, put) = (Operation::DeleteRange(Span::new(None, None)), |key| {
        Operation::Put(key, Condition::Always, b"")
    });
    let deleted = |keys| Outcome::RangeDeleted { keys, rest: None };
    for engine in ENGINES {
        let (lower, upper) = (Region::new("", Some("x")), Region::new("x", None));
        let (mut taker, mut giver) =
            (Replica::new(engine), Replica::with_region(engine, Some(upper.clone())));
        taker.put_all(&["a", "n"]);
        giver.put_all(&["y"]);
        // The first try reaches only the lower partition, which then takes the upper one in.
        let written = Outcome::Written(Version(FIRST + 2));
        let first = taker.act(keyed_share(lower, &[(0, all.clone()), (1, put("o"))]));
        assert_eq!(first, Reply::Outcomes(vec![deleted(2), written.clone()]));
        giver.hand_over(&Transfer { region: upper, ..transfer() }, &mut taker, Duration::ZERO);
        let repeat =
            taker.act(keyed_share(Region::new("", None), &[(0, all.clone()), (1, put("o"))]));
        assert_eq!(
            (repeat, taker.keys()),
            (Reply::Outcomes(vec![deleted(3), written.clone()]), vec!["o".into()])
        );

        let (mut born, rest) = (Replica::with_region(engine, None), Region::new("m", None));
        taker.hand_over(
            &Transfer { id: HandOverId(10), region: rest.clone(), ..transfer() },
            &mut born,
            Duration::ZERO,
        );
        let below = taker.act(keyed_share(Region::new("", Some("m")), &[(0, all.clone())]));
        let above = born.act(keyed_share(rest, &[(0, all.clone()), (1, put("o"))]));
        assert_eq!(
            [below, above],
            [Reply::Outcomes(vec![deleted(3)]), Reply::Outcomes(vec![deleted(0), written])]
        );
        assert_eq!(born.keys(), ["o"]);
    }
}

#[test]
fn a_reply_is_kept_for_ten_minutes_after_a_hand_over_and_is_not_passed_on_for_ever() {
    let advance = Write { epoch: EPOCH, action: Action::Advance { name: "w", count: 1 } };
    let mut holder = Replica::new(Engine::Memory);
    let first = holder.keyed(1, MINUTE, &advance);
    for (hop, (start, is_kept)) in [("m", true), ("n", false)].into_iter().enumerate() {
        let (mut taker, arrival) = (Replica::with_region(Engine::Memory, None), 99 * MINUTE);
        let transfer = Transfer {
            id: HandOverId(9 + hop as u64),
            region: Region::new(start, Some("x")),
            ..transfer()
        };
        holder.hand_over(&transfer, &mut taker, arrival);
        assert_eq!(taker.keyed(1, arrival + 10 * MINUTE + MINUTE / 2, &advance) == first, is_kept);
        holder = taker;
    }
}

#[test]
fn a_slowed_giver_takes_writes_to_the_region_only_part_of_the_time_and_keeps_no_refusal() {
    let mut giver = Replica::new(Engine::Memory);
    giver.take(Step::Slow(transfer()));
    let mut advance = |id, name, ms| {
        let write = Write { epoch: EPOCH, action: Action::Advance { name, count: 1 } };
        giver.keyed(id, Duration::from_millis(ms), &write)
    };
    assert_eq!(
        [advance(1, "n", 100), advance(2, "a", 200)],
        [Reply::Slowed, Reply::Advanced(FIRST)]
    );
    assert_eq!(advance(1, "n", 300), Reply::Advanced(FIRST));
}

#[test]
fn a_giver_freezes_only_once_no_transaction_needs_it_and_vanishes_only_once_no_backup_does() {
    let (mut giver, freeze) = (Replica::new(Engine::Memory), || Step::Freeze(transfer()));
    let put = |key| {
        Work::Batch(share(batch(Mode::Atomic, vec![Operation::Put(key, Condition::Always, b"")])))
    };
    giver.prepare(aged(1), export());
    giver.step(aged(1), transaction::Step::Commit);
    giver.prepare(aged(2), put("a"));
    assert_eq!(
        giver.take(Step::Freeze(Transfer { region: owned(), ..transfer() })),
        Standing::Exporting
    );
    assert_eq!(giver.take(freeze()), Standing::Draining);
    assert_eq!(giver.prepare(aged(3), put("b")), transaction::Standing::Yielded);
    giver.step(aged(2), transaction::Step::Commit);
    assert_eq!(
        giver.take(freeze()),
        Standing::Draining,
        "the others may not have heard of the commit"
    );
    giver.step(aged(2), transaction::Step::Forget);
    assert!(matches!(giver.take(freeze()), Standing::Frozen(_)));
    assert_eq!(
        [giver.prepare(aged(4), put("n")), giver.prepare(aged(5), export())],
        [transaction::Standing::Moved, transaction::Standing::Moved]
    );
}

#[test]
fn a_parcel_that_comes_late_undoes_no_later_one() {
    let mut taker = Replica::with_region(Engine::Memory, None);
    let stored =
        Change::Stored(Record { name: "n".into(), content: Content::Key(Version(1), vec![]) });
    let (early, later) =
        (Step::Copy { group: 0, changes: vec![stored] }, vec![Change::NoKey("n".into())]);
    taker.take(Step::Open(transfer(), Uuid::nil()));
    taker.take(early.clone());
    taker.take(Step::Copy { group: 1, changes: later });
    assert_eq!(taker.take(early.clone()), Standing::Stale);
    taker.take(Step::Activate(Baton { last_version: Version(1), recoveries: 2, floors: vec![] }));
    taker.take(early);
    assert_eq!(taker.keys(), [""; 0]);
    assert_eq!(
        taker.put_all(&["n"]),
        Reply::Outcomes(vec![Outcome::Written(Version(FIRST + (2 << 45)))])
    );
}

#[test]
fn the_bytes_are_pinned() {
    const TRANSFER: &[u8] = b"\x09\x02\x03\x01m\x01x";
    let changes = vec![
        Change::NoKey("k".into()),
        Change::NoLock("l".into()),
        Change::NoExpiry("e".into()),
        Change::Queue("q".into(), Default::default()),
        Change::History("h".into(), "v".into()),
    ];
    let floors = vec![(transfer().region, Version(7))];
    let steps: [(Step, &[&[u8]]); 12] = [
        (
            Step::Open(transfer(), Uuid::from_bytes(*b"0123456789abcdef")),
            &[TRANSFER, b"\x100123456789abcdef"],
        ),
        (
            Step::Copy { group: 4, changes },
            &[b"\x04\x05\x01\x01k\x02\x01l\x04\x01e\x05\x01q\x00\x00\x06\x01h\x01v"],
        ),
        (
            Step::Activate(Baton { last_version: Version(5), recoveries: 6, floors }),
            &[b"\x05\x06\x01\x01m\x01x\x07"],
        ),
        (Step::Bar, &[]),
        (Step::Slow(transfer()), &[TRANSFER]),
        (Step::Freeze(transfer()), &[TRANSFER]),
        (Step::CallOff, &[]),
        (Step::Thaw, &[]),
        (Step::Finish, &[]),
        (Step::Sweep, &[]),
        (Step::Report, &[]),
        (Step::Reset(transfer().region, 1), &[b"\x01m\x01x\x01"]),
    ];
    for ((step, fields), variant) in steps.into_iter().zip(0..) {
        let golden = [b"\x01\x01\x09\x09", &[variant][..], &fields.concat()].concat();
        assert_pinned(Write { epoch: EPOCH, action: Action::HandOver(ID, step) }, golden.leak());
    }
    let action = keyed_share(transfer().region, &[(5, Operation::Delete("k", Condition::Always))]);
    let share = b"\x01\x01\x07\x01m\x01x\x01\x05\x01\xff\xff\xff\xff\x0f\x01\x02\x01k\x00\x01";
    assert_pinned(
        Write { epoch: EPOCH, action },
        [&share[..], &RequestId::from(1).0, &[7; 16]].concat().leak(),
    );
    let action = Action::Claim { point: "p", hash: *b"0123456789abcdef" };
    assert_pinned(Write { epoch: EPOCH, action }, b"\x01\x01\x08\x01p0123456789abcdef");
}

#[test]
fn a_rebuild_thaws_a_partition_whose_hand_over_the_metadata_has_lost_and_names_what_another_gave_away()
 {
    for is_finished in [false, true] {
        let (post, mut world) = (Post::default(), World::new(Scheme::Range));
        let (giver, region) = (PartitionId(1), Region::new("f", None));
        let freeze = Step::Freeze(Transfer { from: giver, region: region.clone(), ..transfer() });
        for step in [freeze].into_iter().chain(is_finished.then_some(Step::Finish)) {
            world
                .deliver(post::Content::Command(
                    giver,
                    Write::encode(Action::HandOver(ID, step)),
                    None,
                ))
                .unwrap();
        }
        let candidate = |(start, id)| Candidate { id, start, is_routed: true, is_extinct: false };
        let (id, candidates) =
            (HandOverId(10), world.metadata.table.starts().into_iter().map(candidate).collect());
        let rebuild = Rebuild {
            id,
            scheme: Scheme::Range,
            candidates,
            recoveries: 1,
            has_handed_over: false,
        };
        let lost = std::cell::RefCell::new(Vec::new());
        let mut running =
            std::pin::pin!(rebuild.run(&post, |region| lost.borrow_mut().push(region)));
        while running.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            let Letter { content, reply } = post.letters.lock().pop().unwrap();
            reply.unwrap().send(world.deliver(content)).unwrap();
        }
        assert!(world.served(giver, "g").is_some());
        assert_eq!(lost.take(), Vec::from_iter(is_finished.then_some(region)));
    }
}
