//! Runs real coordinators against real state machines, while a seed reorders and loses their steps, kills
//! coordinators, restarts partitions, and has transactions settled at any moment.
//!
//! The load is a bank. Each transfer also counts itself on both its partitions, which shows one that is torn,
//! lost or applied twice.

use std::future::ready;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use parking_lot::Mutex;
use raftstore::{Bytes, Error, RequestId};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::super::memory::Memory;
use super::*;

/// Each partition owns the keys that start with its letter.
const LETTERS: [&str; 3] = ["a", "b", "c"];
const CALLS: usize = 40;
/// How many rounds of waiting a call has time for.
const MAX_ROUNDS: u32 = 12;

fn key(partition: usize, name: impl std::fmt::Display) -> &'static str {
    format!("{}/{name}", LETTERS[partition]).leak()
}

fn region(partition: usize) -> Region {
    Layout::Range(vec!["b".into(), "c".into()]).region(partition as u32, 3)
}

fn open(partition: usize) -> KeyValueFsm {
    let (first_region, scheme) = (Some(region(partition)), Scheme::Range);
    let (node, partition) = (NodeId(1), PartitionId(partition as u64));
    let place =
        ReplicaSpec { node, partition, scheme, first_region, version_epoch: VersionEpoch(0) };
    KeyValueFsm::open(Box::new(Memory::new(Box::new(drop))), place, Default::default()).unwrap()
}

/// A step on its way to a partition.
struct Letter {
    to: usize,
    command: Bytes,
    reply: Option<oneshot::Sender<Result<Standing, Error>>>,
}

#[derive(Default)]
struct Post {
    letters: Mutex<Vec<Letter>>,
    chores: Mutex<Vec<Chore>>,
    /// A coordinator is being killed, and so leaves no chore.
    is_killing: AtomicBool,
}

impl Courier for Post {
    fn send(
        &self,
        to: PartitionId,
        id: TransactionId,
        step: Step,
    ) -> impl Future<Output = Result<Standing, Error>> + Send {
        let command =
            format::encode(&Write { epoch: EPOCH, action: Action::Transaction(id, step) });
        let (reply, replied) = oneshot::channel();
        let letter = Letter { to: to.0 as usize, command: command.into(), reply: Some(reply) };
        self.letters.lock().push(letter);
        async { replied.await.unwrap_or(Err(Error::OutcomeUnknown)) }
    }

    fn pause(&self, round: u32) -> impl Future<Output = bool> + Send {
        ready(round < MAX_ROUNDS)
    }

    fn defer(&self, chore: Chore) {
        self.chores.lock().extend((!self.is_killing.load(Relaxed)).then_some(chore));
    }
}

#[derive(Clone, Copy, Debug)]
enum Call {
    /// Fails if `flag` is set on the second partition, and sets it on the first.
    Transfer {
        number: usize,
        from: usize,
        to: usize,
        flag: Option<u8>,
        is_keyed: bool,
    },
    /// Reads the accounts, and the counts of the transfers that were acknowledged before.
    Audit,
    Export,
}

type Ending = Result<Verdict, Failure>;
type Task<'a> = Pin<Box<dyn Future<Output = Option<(Call, Ending)>> + 'a>>;

struct World<'a> {
    post: &'a Post,
    random: Rng,
    machines: Vec<KeyValueFsm>,
    index: Index,
    tasks: Vec<Task<'a>>,
    /// Each transfer, with the number of its calls, and the endings of those that have returned.
    transfers: Vec<(Call, usize, Vec<Ending>)>,
    tally: BTreeMap<&'static str, usize>,
}

fn number(text: &[u8]) -> i64 {
    str::from_utf8(text).unwrap().parse().unwrap()
}

fn found(outcome: &Outcome) -> i64 {
    if let Outcome::Found(_, value) = outcome { number(value) } else { 0 }
}

impl World<'_> {
    fn ask(&self, partition: usize, query: &Query) -> Reply {
        format::decode(&self.machines[partition].query(&format::encode(query)).unwrap()).unwrap()
    }

    /// A key's number, or `None` while the key is held.
    fn read(&self, partition: usize, name: impl std::fmt::Display) -> Option<i64> {
        let get =
            batch(Mode::Atomic, vec![Operation::Get(key(partition, name), Condition::Always)]);
        let Reply::Outcomes(got) = self.ask(partition, &Query::Batch(get)) else {
            return None;
        };
        Some(found(&got[0]))
    }

    /// The numbers of the transfers that were acknowledged and have this partition.
    fn acknowledged(&self, partition: usize) -> impl Iterator<Item = usize> {
        self.transfers.iter().filter_map(move |(call, _, results)| match *call {
            Call::Transfer { number, from, to, .. } if [from, to].contains(&partition) => {
                results.iter().any(|it| matches!(it, Ok(Verdict::Committed(..)))).then_some(number)
            }
            _ => None,
        })
    }

    fn begin(&mut self, call: Call) {
        let part = |partition: usize, operations| Part {
            partition: PartitionId(partition as u64),
            work: Work::Batch(Share {
                region: region(partition),
                ..share(batch(Mode::Atomic, operations))
            }),
        };
        let add = |key, by| Operation::Increment(key, Condition::Always, by);
        let (mut request, mut parts) = (None, Vec::new());
        match call {
            Call::Transfer { number, from, to, flag, is_keyed } => {
                let side = |at, by| vec![add(key(at, "account"), by), add(key(at, number), 1)];
                let (mut first, mut second) = (side(from, -5), side(to, 5));
                if let Some(flag) = flag.map(|flag| format!("flag {flag}")) {
                    first.push(add(key(from, &flag), 1));
                    second.push(Operation::Check(key(to, &flag), Condition::Absent));
                }
                parts.extend([part(from, first), part(to, second)]);
                let id = RequestId::from(number as u128);
                request = is_keyed.then_some(KeyedRequest { id, hash: id.0 });
                self.transfers[number].1 += 1;
            }
            Call::Audit => parts.extend((0..3).map(|at| {
                let counts = self.acknowledged(at).map(|number| key(at, number));
                let keys = [key(at, "account")].into_iter().chain(counts);
                part(at, keys.map(|key| Operation::Get(key, Condition::Always)).collect())
            })),
            Call::Export => parts.extend((0..3).map(|at| Part {
                partition: PartitionId(at),
                work: Work::Export(region(at as usize)),
            })),
        }
        let (began, random) = (self.random.u64(..9), Uuid::from_u128(self.random.u128(..)));
        let age = Age { began: Timestamp(began), random };
        let (transaction, post) =
            (Transaction { age, parts, request, patience: Duration::ZERO }, self.post);
        self.tasks.push(Box::pin(async move { Some((call, transaction.run(post).await)) }));
    }

    /// Begins a new call, or repeats a keyed one.
    fn begin_any(&mut self) {
        let (number, from) = (self.transfers.len(), self.random.usize(..3));
        let earlier = self.transfers.get(self.random.usize(number.saturating_sub(3)..=number));
        let call = match (self.random.u8(..10), earlier) {
            (0, _) => Call::Export,
            (1..3, _) => Call::Audit,
            (3..6, Some(&(repeat @ Call::Transfer { is_keyed: true, .. }, ..))) => repeat,
            _ => {
                let (to, is_keyed) = ((from + self.random.usize(1..3)) % 3, self.random.bool());
                let flag = Some(self.random.u8(..6)).filter(|flag| *flag < 3);
                self.transfers.push((
                    Call::Transfer { number, from, to, flag, is_keyed },
                    0,
                    vec![],
                ));
                self.transfers[number].0
            }
        };
        self.begin(call);
    }

    /// Runs every task as far as it can go, and checks the calls that return.
    fn poll(&mut self) {
        let post = self.post;
        for chore in std::mem::take(&mut *post.chores.lock()) {
            self.tasks.push(Box::pin(async move {
                chore.run(post).await;
                None
            }));
        }
        for mut task in std::mem::take(&mut self.tasks) {
            match task.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Pending => self.tasks.push(task),
                Poll::Ready(ended) => {
                    ended.into_iter().for_each(|(call, end)| self.judge(call, end))
                }
            }
        }
    }

    fn judge(&mut self, call: Call, result: Ending) {
        let seen = match (call, result) {
            (Call::Transfer { number, .. }, result) => {
                let seen = match result {
                    Ok(Verdict::Committed(..)) => "transfers",
                    Ok(Verdict::Refused(_)) => "refusals",
                    Err(Failure::InDoubt) => "doubts",
                    Err(_) => "failures",
                };
                self.transfers[number].2.push(result);
                seen
            }
            (Call::Audit, Ok(Verdict::Committed(_, parts))) => {
                assert_eq!(parts.iter().map(|part| found(&part[0])).sum::<i64>(), 0, "an audit");
                assert!(parts.iter().flat_map(|part| &part[1..]).all(|count| found(count) == 1));
                "audits"
            }
            (Call::Export, Ok(Verdict::Committed(export, _))) => {
                let query = Query::Export(Bookmark { export, chunk: ChunkNumber::FIRST });
                let balance = |at| match self.ask(at, &query) {
                    Reply::Exported(chunk) => {
                        let account = chunk.records.iter().find(|it| it.name == key(at, "account"));
                        Some(account.map_or(0, |account| match &account.content {
                            Content::Key(_, value) => number(value),
                            other => panic!("{other:?}"),
                        }))
                    }
                    _ => None,
                };
                let total = (0..3).map(balance).sum::<Option<i64>>();
                assert_eq!(total.unwrap_or(0), 0, "a backup");
                self.post.defer(Chore::Forget(export, (0..3).map(PartitionId).collect()));
                if total.is_some() { "backups" } else { "lost exports" }
            }
            (_, result) => {
                assert!(result.is_err_and(|it| it != Failure::InDoubt), "a read is never in doubt");
                "failures"
            }
        };
        *self.tally.entry(seen).or_default() += 1;
    }

    /// Applies or refuses some step that is on its way. With `fault`, its answer may also be lost.
    fn deliver(&mut self, fault: u8) {
        let mut letters = self.post.letters.lock();
        let Some(at) = self.random.choice(0..letters.len()) else { return };
        match fault {
            // The sender gives up, and the step may still arrive.
            1 => letters[at].reply = None,
            2 => drop(letters.swap_remove(at)),
            3 => _ = letters.swap_remove(at).reply.map(|it| it.send(Err(Error::NoLeader))),
            _ => {
                let Letter { to, command, reply } = letters.swap_remove(at);
                self.index = self.index + 1;
                let command = Command::new(self.index, SystemTime::UNIX_EPOCH, command);
                match format::decode(&self.machines[to].apply(&command).unwrap()).unwrap() {
                    Reply::Transaction(standing) => _ = reply.map(|it| it.send(Ok(standing))),
                    other => panic!("{other:?}"),
                }
            }
        }
    }

    /// Has a partition's transactions settled, which with no patience are all overdue. Returns their number.
    fn settle(&mut self, partition: usize) -> usize {
        let Reply::Chores(chores) = self.ask(partition, &Query::Chores) else {
            panic!("no chores")
        };
        chores.into_iter().map(|chore| self.post.defer(chore)).count()
    }

    fn restart(&mut self, partition: usize) {
        let mut snapshot = Vec::new();
        self.machines[partition].frozen().write_to(&mut snapshot).unwrap();
        self.machines[partition] = open(partition);
        self.machines[partition].restore(&mut &snapshot[..]).unwrap();
    }

    fn kill(&mut self) {
        self.post.is_killing.store(true, Relaxed);
        self.random
            .choice(0..self.tasks.len())
            .into_iter()
            .for_each(|at| drop(self.tasks.remove(at)));
        self.post.is_killing.store(false, Relaxed);
    }

    fn run(&mut self) {
        let mut calls = 0;
        while calls < CALLS || !self.tasks.is_empty() {
            let partition = self.random.usize(..3);
            match self.random.u8(..200) {
                _ if calls < CALLS && self.tasks.is_empty() => {
                    self.begin_any();
                    calls += 1;
                }
                0..8 if calls < CALLS => {
                    self.begin_any();
                    calls += 1;
                }
                8..14 => _ = self.settle(partition),
                14..16 => self.restart(partition),
                16..18 => self.kill(),
                draw => self.deliver(draw.saturating_sub(17).div_ceil(3)),
            }
            self.poll();
            // Even a plain read never sees a transfer that is only half there.
            let total = (0..3).map(|at| self.read(at, "account")).sum::<Option<i64>>();
            assert_eq!(total.unwrap_or(0), 0, "a plain read");
        }
        for round in 0.. {
            let unsettled: usize = (0..3).map(|at| self.settle(at)).sum();
            if unsettled == 0 && self.post.letters.lock().is_empty() {
                break;
            }
            assert!(round < 5, "keys stay held");
            self.poll();
            while !self.post.letters.lock().is_empty() {
                self.deliver(0);
                self.poll();
            }
        }
    }

    /// Checks each transfer's counts against what its callers were told.
    fn check(&self) {
        let mut flags = Vec::new();
        for (call, calls, results) in &self.transfers {
            let Call::Transfer { number, from, to, flag, .. } = *call else { unreachable!() };
            let count = self.read(from, number).unwrap();
            assert!(count <= 1 && self.read(to, number) == Some(count), "{call:?} is torn");
            let answers = results.iter().flatten().map(|verdict| match verdict {
                Verdict::Committed(_, outcomes) => Ok(outcomes),
                Verdict::Refused(refusal) => Err(refusal),
            });
            let answers = answers.collect_vec();
            assert!(answers.iter().all_equal(), "{call:?} got {results:?}");
            let is_in_doubt = results.len() < *calls || results.contains(&Err(Failure::InDoubt));
            let expected = answers.first().map(Result::is_ok).or((!is_in_doubt).then_some(false));
            assert!(expected.is_none_or(|it| it == (count == 1)), "{call:?} got {results:?}");
            // Each of two such transfers would have had to come before the other.
            assert!(count == 0 || flag.is_none() || !flags.contains(&(flag, to, from)), "{call:?}");
            flags.extend((count == 1).then_some((flag, from, to)));
        }
    }
}

#[test]
fn a_bank_keeps_its_total_and_each_transfer_applies_once_whatever_step_fails() {
    let mut tally = BTreeMap::new();
    for seed in 0..150 {
        println!("seed {seed}");
        let (post, machines) = (Post::default(), (0..3).map(open).collect());
        let (random, (index, tasks, transfers)) = (Rng::with_seed(seed), Default::default());
        let mut world = World { post: &post, random, machines, index, tasks, transfers, tally };
        world.run();
        world.check();
        tally = std::mem::take(&mut world.tally);
    }
    println!("{tally:?}");
    for outcome in ["transfers", "refusals", "doubts", "failures", "audits", "backups"] {
        assert!(tally.get(outcome) > Some(&20), "too few {outcome} to show anything: {tally:?}");
    }
}
