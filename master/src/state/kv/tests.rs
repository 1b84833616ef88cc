//! Tests the state machine without Raft, on both engines. Each test sets the time of the log's entries.

mod expiry;
mod export;
mod hand_overs;
mod history;
mod holds;
mod leases;
mod queues;
mod repeats;
mod transactions;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use raftstore::{Command, Index, NodeId, PartitionId, StateMachine};
use tempfile::TempDir;

use super::machine::{KeyValueFsm, ReplicaSpec};
use super::*;
use crate::base::format::{self, assert_pinned};
use crate::base::timestamp::Timestamp;
use crate::state::usage::Meters;
use crate::store::{Direction, Store};

const ENGINES: [Engine; 2] = [Engine::Disk, Engine::Memory];
const PARTITION: PartitionId = PartitionId(2);
const EPOCH: RouteEpoch = RouteEpoch::FIRST;
/// The first number of the version epoch that the replicas are given.
const FIRST: u64 = (1 << 45) + 1;

/// A machine with what the library would keep for it: its log and its last snapshot.
struct Replica {
    machine: KeyValueFsm,
    engine: Engine,
    first_region: Option<Region>,
    meters: Meters,
    log: Vec<Command>,
    snapshot: Option<(Index, Vec<u8>)>,
    now: SystemTime,
    folder: TempDir,
}

/// The region that most tests' partition has.
fn owned() -> Region {
    Region::new("", Some("x"))
}

fn export() -> Work<'static> {
    Work::Export(owned())
}

/// A share that is all of its request.
fn share(batch: Batch) -> Share {
    Share { region: owned(), places: (0..batch.operations.len() as u32).collect(), batch }
}

fn open(
    engine: Engine,
    first_region: Option<Region>,
    folder: &TempDir,
    meters: &Meters,
) -> KeyValueFsm {
    let store = Store::open(folder.path()).unwrap();
    let storage = open::storage(engine, &store, PARTITION, meters.clone()).unwrap();
    let (node, scheme, version_epoch) = (NodeId(1), Scheme::Range, VersionEpoch(FIRST - 1));
    let place = ReplicaSpec { node, partition: PARTITION, scheme, first_region, version_epoch };
    KeyValueFsm::open(storage, place, Default::default()).unwrap()
}

impl Replica {
    fn new(engine: Engine) -> Self {
        Self::with_region(engine, Some(owned()))
    }

    fn with_region(engine: Engine, first_region: Option<Region>) -> Self {
        let (folder, meters) = (TempDir::new().unwrap(), Meters::default());
        let (machine, now) =
            (open(engine, first_region.clone(), &folder, &meters), SystemTime::UNIX_EPOCH);
        Self { machine, engine, first_region, meters, log: Vec::new(), snapshot: None, now, folder }
    }

    fn index(&self) -> Index {
        Index(self.log.len() as u64)
    }

    fn act(&mut self, action: Action) -> Reply {
        self.write(&Write { epoch: EPOCH, action })
    }

    fn write(&mut self, write: &Write) -> Reply {
        let command = Command::new(self.index() + 1, self.now, format::encode(write).into());
        self.log.push(command.clone());
        let reply = self.machine.apply(&command).unwrap();
        self.stage(command.index());
        format::decode(&reply).unwrap()
    }

    /// The next entry, at these readings of the partition clock and of the wall clock.
    fn entry(&self, (elapsed_ms, wall_ms): (u64, u64), data: Vec<u8>) -> Command {
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(wall_ms);
        Command::new(Index(100 + elapsed_ms), time, data.into())
            .with_elapsed(Duration::from_millis(elapsed_ms))
    }

    fn act_at(&mut self, clocks: (u64, u64), action: Action) -> Reply {
        let command = self.entry(clocks, format::encode(&Write { epoch: EPOCH, action }));
        let reply = self.machine.apply(&command).unwrap();
        self.stage(command.index());
        format::decode(&reply).unwrap()
    }

    /// Runs one operation at this reading of the partition clock.
    fn operate_at(&mut self, elapsed_ms: u64, operation: Operation) -> Outcome {
        match self.act_at((elapsed_ms, 0), Action::Batch(batch(Mode::Separate, vec![operation]))) {
            Reply::Outcomes(mut outcomes) => outcomes.remove(0),
            other => panic!("{other:?}"),
        }
    }

    fn tick(&mut self, clocks: (u64, u64)) {
        let tick = self.entry(clocks, Vec::new());
        self.machine.on_tick(&tick).unwrap();
        self.stage(tick.index());
    }

    fn wake_ms(&self) -> Option<u128> {
        self.machine.next_wake().map(|wake| wake.as_millis())
    }

    fn keys(&self) -> Vec<String> {
        let page = self.scan(Span::new(None, None), Direction::Forward, u32::MAX);
        page.items.into_iter().map(|it| it.key).collect()
    }

    /// Another replica, which has been sent this one's snapshot.
    fn copied(&mut self) -> Self {
        let mut copy = Self::new(self.engine);
        copy.machine.restore(&mut &self.snapshot_bytes()[..]).unwrap();
        copy
    }

    fn step(&mut self, id: TransactionId, step: Step) -> Standing {
        match self.act(Action::Transaction(id, step)) {
            Reply::Transaction(standing) => standing,
            other => panic!("{other:?}"),
        }
    }

    /// Prepares a transaction that this partition decides.
    fn prepare(&mut self, id: TransactionId, work: Work) -> Standing {
        let (decider, others, patience) = (PARTITION, Vec::new(), Duration::ZERO);
        self.step(id, Step::Prepare(Proposal { decider, others, patience, request: None, work }))
    }

    fn stage(&mut self, index: Index) {
        if self.engine == Engine::Disk {
            self.machine.stage(index, &[]).unwrap();
        }
    }

    fn ask(&self, query: &Query) -> Reply {
        format::decode(&self.machine.query(&format::encode(query)).unwrap()).unwrap()
    }

    fn scan(&self, span: Span, direction: Direction, max_items: u32) -> Page {
        let scan = Scan {
            span,
            direction,
            listing: Listing::KeysAndValues,
            max_items,
            max_weight: u32::MAX,
            horizon: None,
        };
        let region = self.machine.region().clone();
        let Reply::Page(page) = self.ask(&Query::Scan(region, scan)) else { panic!("no page") };
        page
    }

    fn snapshot_bytes(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.machine.snapshot().unwrap().write_to(&mut bytes).unwrap();
        bytes
    }

    /// Loses what is only in memory, and comes back as the library would bring it back.
    fn restarted(self) -> Self {
        drop(self.machine);
        let meters = Meters::default();
        let mut replica = Self {
            machine: open(self.engine, self.first_region.clone(), &self.folder, &meters),
            meters,
            ..self
        };
        let mut applied = replica.machine.durable_index().unwrap_or_default();
        if let Some((index, bytes)) = replica.snapshot.clone().filter(|(at, _)| *at > applied) {
            replica.machine.restore(&mut &bytes[..]).unwrap();
            replica.stage(index);
            applied = index;
        }
        while applied < replica.index() {
            let mut replies = Vec::new();
            replica.machine.apply_batch(&replica.log[applied.0 as usize..], &mut replies).unwrap();
            applied = applied + replies.len() as u64;
        }
        replica.stage(replica.index());
        replica
    }
}

/// The id of a transaction, which is the older the lower `began` is.
fn aged(began: u64) -> TransactionId {
    let random = uuid::Uuid::from_bytes(*b"0123456789abcdef");
    TransactionId { age: Age { began: Timestamp(began), random }, attempt: 0 }
}

fn batch(mode: Mode, operations: Vec<Operation>) -> Batch {
    Batch { mode, allowance: u32::MAX, operations }
}

#[test]
fn the_protocol_is_pinned() {
    let write = |action| Write { epoch: RouteEpoch(5), action };
    let (name, owner, span) = ("n", "o", Span::new(Some("a"), Some("b")));
    let operations = vec![
        Operation::Get("k", Condition::Always),
        Operation::Put("k", Condition::Absent, b"vv"),
        Operation::Delete("k", Condition::Present),
        Operation::Delete("k", Condition::At(Version(9))),
        Operation::DeleteRange(span.clone()),
    ];
    assert_pinned(
        write(Action::Batch(Batch { mode: Mode::Separate, allowance: 7, operations })),
        b"\x01\x05\x00\x01\x07\x05\x00\x01k\x00\x01\x01k\x01\x02vv\x02\x01k\x02\x02\x01k\x03\x09\x03\x01a\x01b",
    );
    let operations = vec![
        Operation::Check("k", Condition::Absent),
        Operation::CheckEmpty(span.clone()),
        Operation::CheckLock("n", Version(9)),
        Operation::Increment("k", Condition::Always, -2),
    ];
    assert_pinned(
        write(Action::Batch(Batch { mode: Mode::Atomic, allowance: 7, operations })),
        b"\x01\x05\x00\x00\x07\x04\x04\x01k\x01\x05\x01a\x01b\x06\x01n\x09\x07\x01k\x00\x03",
    );
    let lease = Duration::new(2, 3);
    assert_pinned(write(Action::Acquire { name, owner, lease }), b"\x01\x05\x01\x01n\x01o\x02\x03");
    assert_pinned(write(Action::Release { name, owner }), b"\x01\x05\x02\x01n\x01o");
    let operations = vec![
        Operation::PutExpiring("k", Condition::Always, b"vv", lease),
        Operation::Touch("k", Condition::Always, lease),
    ];
    let (ticket, token) = (Ticket { line: LineId(7), number: 8 }, Version(9));
    let waiter = Waiter { ticket, leads_line: true, may_undo: false };
    for (action, golden) in [
        (
            Action::Batch(Batch { mode: Mode::Atomic, allowance: 7, operations }),
            &b"\x01\x05\x00\x00\x07\x02\x08\x01k\x00\x02vv\x02\x03\x09\x01k\x00\x02\x03"[..],
        ),
        (
            Action::Await { name, owner, lease, waiter },
            b"\x01\x05\x0a\x01n\x01o\x02\x03\x07\x08\x01\x00",
        ),
        (Action::Leave { name, ticket }, b"\x01\x05\x0b\x01n\x07\x08"),
        (Action::Renew { name, owner, lease, token }, b"\x01\x05\x0c\x01n\x01o\x02\x03\x09"),
        (Action::ReleaseToken { name, owner, token }, b"\x01\x05\x0d\x01n\x01o\x09"),
        (Action::Watch(owned()), b"\x01\x05\x0e\x00\x01x"),
    ] {
        assert_pinned(write(action), golden);
    }
    assert_pinned(write(Action::Advance { name, count: 8 }), b"\x01\x05\x03\x01n\x08");
    assert_pinned(write(Action::ClaimV1(*b"0123456789abcdef")), b"\x01\x05\x040123456789abcdef");

    let empty = |mode| Query::Batch(Batch { mode, allowance: 7, operations: vec![] });
    let direction = Direction::Forward;
    let scan = Scan {
        span,
        direction,
        listing: Listing::KeysAndValues,
        max_items: 3,
        max_weight: 4,
        horizon: None,
    };
    assert_pinned(Query::Describe, b"\x01\x00");
    assert_pinned(empty(Mode::Atomic), b"\x01\x01\x00\x07\x00");
    assert_pinned(empty(Mode::StopAtAllowance), b"\x01\x01\x02\x07\x00");
    assert_pinned(Query::Scan(owned(), scan), b"\x01\x02\x00\x01x\x01a\x01b\x00\x01\x03\x04\x00");
    assert_pinned(Query::Lock(name), b"\x01\x03\x01n");

    let version = Version(9);
    let description = Description { leader: NodeId(2), members: vec![NodeId(2), NodeId(3)] };
    let outcomes = vec![
        Outcome::Found(version, "vv".into()),
        Outcome::Written(version),
        Outcome::Deleted,
        Outcome::NoKey,
        Outcome::Unmet(Some(version)),
        Outcome::RangeDeleted { keys: 8, rest: Some("k".into()) },
        Outcome::OverAllowance,
        Outcome::Exhausted,
        Outcome::Checked,
        Outcome::Incremented(version, -2),
        Outcome::NotEmpty,
        Outcome::LockLost,
        Outcome::NotANumber,
        Outcome::Overflow,
    ];
    let items = vec![Item { key: "k".into(), version, value: b"vv".into(), left: None }];
    let holder = Holder { owner: owner.into(), token: version, left: lease };
    for (reply, golden) in [
        (Reply::Described(description), &b"\x01\x00\x02\x02\x02\x03"[..]),
        (Reply::WrongRoute, b"\x01\x01"),
        (Reply::Exhausted, b"\x01\x02"),
        (
            Reply::Outcomes(outcomes),
            b"\x01\x03\x0e\x00\x09\x02vv\x01\x09\x02\x03\x04\x01\x09\x05\x08\x01\x01k\x06\x07\x08\x09\x09\x03\x0a\x0b\x0c\x0d",
        ),
        (Reply::Aborted(3, Outcome::Unmet(None)), b"\x01\x04\x03\x04\x00"),
        (
            Reply::Page(Page { items, next: Some(("l".into(), 70)) }),
            b"\x01\x05\x01\x01k\x09\x02vv\x00\x01\x01l\x46",
        ),
        (Reply::Held(holder), b"\x01\x06\x01o\x09\x02\x03"),
        (Reply::NotHeld, b"\x01\x07"),
        (Reply::Advanced(6), b"\x01\x08\x06"),
        (Reply::Done, b"\x01\x09"),
    ] {
        assert_pinned(reply, golden);
    }
}

#[test]
fn a_name_or_a_range_of_another_partition_is_refused() {
    let (mut replica, name) = (Replica::new(Engine::Memory), "x");
    let empty = replica.snapshot_bytes();
    let puts = ["a", name].map(|key| Operation::Put(key, Condition::Always, b""));
    let wider = |operation| Share {
        region: Region::new("", None),
        ..share(batch(Mode::Separate, vec![operation]))
    };
    for action in [
        Action::Batch(batch(Mode::Separate, puts.into())),
        Action::Acquire { name, owner: "me", lease: Duration::from_secs(1) },
        Action::Release { name, owner: "me" },
        Action::Advance { name, count: 1 },
        Action::Claim { point: name, hash: [0; 16] },
        Action::Share(wider(Operation::DeleteRange(Span::new(Some("w"), None))), None),
    ] {
        assert_eq!(replica.act(action), Reply::WrongRoute);
    }
    let get = batch(Mode::Separate, vec![Operation::Get(name, Condition::Always)]);
    for query in [
        Query::Batch(get),
        Query::Lock(name),
        Query::Share(wider(Operation::CheckEmpty(Span::of_prefix("")))),
    ] {
        assert_eq!(replica.ask(&query), Reply::WrongRoute);
    }
    assert_eq!(replica.snapshot_bytes(), empty);
}

#[test]
fn a_lease_is_timed_by_the_log_and_each_new_holder_gets_a_higher_token() {
    for engine in ENGINES {
        let mut replica = Replica::new(engine);
        let (name, lease) = ("lock", Duration::from_millis(1000));
        for (at_ms, asker, (owner, token, left_ms)) in [
            (0, "ann", ("ann", FIRST, 1000)),
            (999, "bob", ("ann", FIRST, 1)),
            (999, "ann", ("ann", FIRST, 1000)),
            // A new leader's clock may be behind.
            (500, "bob", ("ann", FIRST, 1499)),
            (1999, "bob", ("bob", FIRST + 1, 1000)),
            (2999, "bob", ("bob", FIRST + 2, 1000)),
        ] {
            replica.now = SystemTime::UNIX_EPOCH + Duration::from_millis(at_ms);
            let (token, left) = (Version(token), Duration::from_millis(left_ms));
            let expected = Reply::Held(Holder { owner: owner.into(), token, left });
            assert_eq!(replica.act(Action::Acquire { name, owner: asker, lease }), expected);
        }
        let mut replica = replica.restarted();
        let mut release = |owner| replica.act(Action::Release { name, owner });
        assert!(matches!(release("ann"), Reply::Held(holder) if holder.owner == "bob"));
        assert_eq!([release("bob"), release("bob")], [Reply::Done, Reply::NotHeld]);
        let again = replica.act(Action::Acquire { name, owner: "ann", lease });
        assert!(matches!(again, Reply::Held(holder) if holder.token == Version(FIRST + 3)));
    }
}

#[test]
fn abandoned_locks_do_not_pile_up() {
    for engine in ENGINES {
        let mut replica = Replica::new(engine);
        let sizes = (1000..1200).map(|number| {
            let (name, lease) = (&number.to_string(), Duration::from_secs(10));
            replica.now += Duration::from_secs(1);
            replica.act(Action::Acquire { name, owner: "me", lease });
            replica.snapshot_bytes().len()
        });
        let sizes = sizes.collect_vec();
        assert!(sizes[5] < sizes[130] && sizes[130] == sizes[199], "{sizes:?}");
    }
}

#[test]
fn a_range_deletion_stops_at_the_key_limit_and_an_atomic_one_then_deletes_nothing() {
    let mut replica = Replica::new(Engine::Disk);
    let keys = (0..=MAX_RANGE_KEYS).map(|number| format!("{number:05}")).collect_vec();
    let puts = keys.iter().map(|key| Operation::Put(key, Condition::Always, b""));
    replica.act(Action::Batch(batch(Mode::Separate, puts.collect())));

    let all = Span::new(None, None);
    let operations =
        vec![Operation::DeleteRange(all.clone()), Operation::Put("later", Condition::Always, b"")];
    let cut = Outcome::RangeDeleted { keys: MAX_RANGE_KEYS as u64, rest: keys.last().cloned() };
    let mut run = |mode| replica.act(Action::Batch(batch(mode, operations.clone())));
    assert_eq!(run(Mode::Atomic), Reply::Aborted(0, cut.clone()));
    assert_eq!(run(Mode::Separate), Reply::Outcomes(vec![cut]));
    let left = replica.scan(all, Direction::Forward, 10).items;
    assert_eq!(left.iter().map(|item| &item.key).collect_vec(), [&keys[MAX_RANGE_KEYS]]);
}

#[test]
fn a_batch_of_commands_ends_once_its_replies_are_large() {
    let mut replica = Replica::new(Engine::Memory);
    let (value, always) = (vec![0; 400 << 10], Condition::Always);
    let operations = vec![Operation::Put("k", always, &value), Operation::Get("k", always)];
    replica.act(Action::Batch(batch(Mode::Separate, operations)));
    let mut replies = Vec::new();
    replica.machine.apply_batch(&vec![replica.log[0].clone(); 10], &mut replies).unwrap();
    assert_eq!(replies.len(), 3);
}

#[test]
fn locks_and_sequences_count_toward_usage() {
    for engine in ENGINES {
        let mut replica = Replica::new(engine);
        let mut use_after = |action| {
            replica.act(action);
            if engine == Engine::Disk {
                replica.machine.flush().unwrap();
            }
            replica.meters.collect()[0].1.bytes
        };
        let (name, owner, lease) = (&"n".repeat(1000), "me", Duration::from_secs(1));
        let sequence = use_after(Action::Advance { name, count: 1 });
        assert!((1000..1050).contains(&sequence), "{sequence}");
        let lock = use_after(Action::Acquire { name, owner, lease }) - sequence;
        assert!((2000..2050).contains(&lock), "{lock}");
        assert_eq!(use_after(Action::Release { name, owner }), sequence);
    }
}

/// The keys as a plain map, and the last version given out.
#[derive(Clone)]
struct Model(BTreeMap<String, (Version, Vec<u8>)>, u64);

impl Model {
    fn run(&mut self, operation: &Operation) -> Outcome {
        let current = operation.key().and_then(|key| self.0.get(key)).cloned();
        let version = current.as_ref().map(|(version, _)| *version);
        match operation {
            Operation::Get(_, condition)
            | Operation::Put(_, condition, _)
            | Operation::Delete(_, condition)
            | Operation::Check(_, condition)
            | Operation::Increment(_, condition, _)
                if !condition.holds(version) =>
            {
                Outcome::Unmet(version)
            }
            Operation::Get(..) => {
                current.map_or(Outcome::NoKey, |it| Outcome::Found(it.0, it.1.into()))
            }
            Operation::Put(key, _, value) => {
                self.1 += 1;
                self.0.insert((*key).to_owned(), (Version(self.1), value.to_vec()));
                Outcome::Written(Version(self.1))
            }
            Operation::Delete(key, _) => {
                self.0.remove(*key).map_or(Outcome::NoKey, |_| Outcome::Deleted)
            }
            Operation::DeleteRange(span) => {
                let keys = self.0.extract_if(.., |key, _| span.contains(key)).count() as u64;
                Outcome::RangeDeleted { keys, rest: None }
            }
            Operation::Check(..) => Outcome::Checked,
            Operation::CheckEmpty(span) if self.0.keys().any(|key| span.contains(key)) => {
                Outcome::NotEmpty
            }
            Operation::CheckEmpty(_) => Outcome::Checked,
            Operation::CheckLock(..) => Outcome::LockLost,
            Operation::PutExpiring(..) | Operation::Touch(..) => {
                unreachable!("the model has no clock")
            }
            Operation::Increment(key, _, by) => {
                let text = current.map_or(b"0".into(), |(_, value)| value);
                let Ok(old) = String::from_utf8_lossy(text.trim_ascii()).parse::<i64>() else {
                    return Outcome::NotANumber;
                };
                self.run(&Operation::Put(
                    key,
                    Condition::Always,
                    (old + by).to_string().as_bytes(),
                ));
                Outcome::Incremented(Version(self.1), old + by)
            }
        }
    }

    fn bytes(&self) -> u64 {
        self.0.iter().map(|(key, (_, value))| (key.len() + value.len()) as u64).sum()
    }
}

#[test]
fn both_engines_agree_with_a_plain_map_and_count_its_bytes_through_snapshots_and_restarts() {
    let keys = (0..400).map(|number| format!("{number:03}")).collect_vec();
    for (engine, seed) in ENGINES.into_iter().cartesian_product(0..3) {
        let mut random = fastrand::Rng::with_seed(seed);
        let noise = std::iter::repeat_with(|| random.u8(..)).take(50_000).collect_vec();
        let (mut replica, mut model) = (Replica::new(engine), Model(BTreeMap::new(), FIRST - 1));
        // The bytes at each index, and the last reading of them.
        let (mut sizes, mut reading) = (vec![0], None);
        for round in 0..600 {
            let mut draw = || {
                let at = random.usize(..keys.len());
                let (key, near) = (&keys[at], keys.get(at + random.usize(..40)));
                let version = model.0.get(key).map_or(Version(0), |(version, _)| *version);
                let picky = [Condition::Absent, Condition::Present, Condition::At(version)];
                let condition = picky.get(random.usize(..12)).copied().unwrap_or(Condition::Always);
                match random.u8(..100) {
                    0 => Operation::DeleteRange(Span::new(Some(key), near.map(String::as_str))),
                    1..3 => Operation::Put(key, condition, &noise[random.usize(..noise.len())..]),
                    3..60 => Operation::Put(key, condition, &noise[at..][..random.usize(..20)]),
                    60..80 => Operation::Delete(key, condition),
                    80..83 => Operation::Check(key, condition),
                    83 => Operation::CheckEmpty(Span::of_prefix(&key[..random.usize(2..=3)])),
                    84..88 => Operation::Increment(key, condition, random.i64(-99..99)),
                    _ => Operation::Get(key, condition),
                }
            };
            let operations = (0..[8, 8, 1][round % 3]).map(|_| draw()).collect_vec();
            let mode = if random.bool() { Mode::Atomic } else { Mode::Separate };
            let before = model.clone();
            let outcomes = operations.iter().map(|operation| model.run(operation)).collect_vec();
            let expected = match outcomes.iter().position(|it| {
                matches!(it, Outcome::Unmet(_) | Outcome::NotEmpty | Outcome::NotANumber)
            }) {
                Some(at) if mode == Mode::Atomic => {
                    model = before.clone();
                    Reply::Aborted(at as u32, outcomes[at].clone())
                }
                _ => Reply::Outcomes(outcomes),
            };
            let reply = replica.act(Action::Batch(batch(mode, operations)));
            assert!(reply == expected, "{engine:?}, seed {seed}");
            sizes.push(model.bytes());

            let event = random.u8(..100);
            if event < 2 {
                (replica, reading) = (replica.restarted(), None);
            }
            if (2..5).contains(&event) {
                replica.snapshot = Some((replica.index(), replica.snapshot_bytes()));
            }
            let is_flushed = engine == Engine::Disk && !(2..95).contains(&event);
            if is_flushed {
                replica.machine.flush().unwrap();
            }
            for (_, usage) in replica.meters.collect() {
                assert_eq!(usage.bytes, sizes[usage.index.0 as usize], "{engine:?}, seed {seed}");
                reading = Some(usage.bytes);
            }
            if is_flushed || engine == Engine::Memory {
                assert_eq!(reading.unwrap_or(0), model.bytes(), "{engine:?}, seed {seed}");
            }

            let [start, end] = [(); 2].map(|()| random.choice(&keys).map(String::as_str));
            let (span, count) = (Span::new(start, end), random.usize(1..100));
            let direction = if random.bool() { Direction::Forward } else { Direction::Reverse };
            let within = model.0.iter().filter(|(key, _)| span.contains(key));
            let mut expected = direction.order(within).map(|(key, (version, value))| Item {
                key: key.clone(),
                version: *version,
                value: value.clone(),
                left: None,
            });
            let page = replica.scan(span.clone(), direction, count as u32);
            assert!(
                page.items.into_iter().eq(expected.by_ref().take(count)),
                "{engine:?}, seed {seed}"
            );
            assert_eq!(page.next.map(|(key, _)| key), expected.next().map(|item| item.key));
        }
    }
}
