//! The load: clients that contend for a few keys, and also write keys that nobody touches again.
//!
//! The first kind shows an operation out of order. The second shows a lost write, which on a busy
//! key the next write could hide.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;
use raftstore_api::data::Consistency;

use crate::harness::wait_until;
use crate::history::{Condition, Event, History, Item, Key, Step, Value};
use crate::network::{HOSTS, Host};
use crate::requests::{Ask, Caller};

/// Each volume is named for its engine.
pub(crate) const VOLUMES: [&str; 2] = ["disk", "memory"];
const CLIENTS_PER_HOST: usize = 3;
const BUSY_KEYS: usize = 6;
const MAX_PAUSE_MS: u64 = 120;
/// At either limit a busy key gives way to a new one, since each unknown outcome doubles the
/// checker's search.
const MAX_EVENTS: usize = 300;
const MAX_UNKNOWN: usize = 4;

#[derive(Default)]
struct Record {
    history: History,
    /// How many keys have been in each place among the busy ones.
    generations: [u32; BUSY_KEYS],
    /// When each node was last sent a write that it acknowledged.
    last_writes: BTreeMap<Host, Duration>,
    counts: BTreeMap<&'static str, u64>,
}

impl Record {
    fn busy_key(&mut self, place: usize) -> Key {
        let name = format!("busy-{place}-{}", self.generations[place]);
        let key = Key { volume: VOLUMES[place % VOLUMES.len()], name };
        let events = self.history.0.entry(key.clone()).or_default();
        let unknown = events.iter().filter(|event| event.step.is_unknown()).count();
        self.generations[place] += u32::from(events.len() >= MAX_EVENTS || unknown >= MAX_UNKNOWN);
        key
    }

    fn add(&mut self, key: Key, event: Option<Event>) {
        *self.counts.entry(label(event.map(|event| event.step))).or_default() += 1;
        if let Some(Event { host, called, step: Step::Wrote(..), .. }) = event {
            self.last_writes.insert(host, called);
        }
        self.history.0.entry(key).or_default().extend(event);
    }
}

fn label(step: Option<Step>) -> &'static str {
    match step {
        Some(Step::Read(_)) => "reads",
        Some(Step::Wrote(Condition::Always, _)) => "writes",
        Some(Step::Wrote(Condition::Unchanged(_), _)) => "swaps won",
        Some(Step::ConditionFailed(_)) => "swaps lost",
        Some(Step::Deleted { .. }) => "deletes",
        Some(Step::MayWrite(..) | Step::MayDelete) => "unknown",
        None => "not applied",
    }
}

struct Shared {
    started: Instant,
    consistency: Consistency,
    is_over: AtomicBool,
    record: Mutex<Record>,
}

pub(crate) struct Clients {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Clients {
    pub(crate) fn start(rng: &mut Rng, started: Instant, consistency: Consistency) -> Self {
        let (is_over, record) = Default::default();
        let shared = Arc::new(Shared { started, consistency, is_over, record });
        // A client keeps to one node, or all would soon be waiting on the one that is frozen.
        let threads = HOSTS.repeat(CLIENTS_PER_HOST).into_iter().map(|host| {
            let (shared, rng) = (Arc::clone(&shared), rng.fork());
            thread::spawn(move || work(&shared, &Caller::new(host), rng))
        });
        Self { threads: threads.collect(), shared }
    }

    pub(crate) fn assert_running(&self) {
        assert!(!self.threads.iter().any(JoinHandle::is_finished), "a client has failed");
    }

    pub(crate) fn wait_for_a_write_through_every_node(&self) {
        let now = self.shared.started.elapsed();
        for host in HOSTS {
            wait_until(&format!("a write through node {host}"), || {
                self.shared.record.lock().last_writes.get(&host).is_some_and(|&sent| sent > now)
            });
        }
    }

    /// Prints how many operations there were of each kind.
    pub(crate) fn finish(mut self) -> History {
        self.shared.is_over.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
        let record = std::mem::take(&mut *self.shared.record.lock());
        println!("operations: {:?}", record.counts);
        record.history
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.shared.is_over.store(true, Ordering::Relaxed);
    }
}

fn work(shared: &Shared, caller: &Caller, mut rng: Rng) {
    let mut last_seen: [Option<(Key, Item)>; BUSY_KEYS] = Default::default();
    while !shared.is_over.load(Ordering::Relaxed) {
        let (place, value) = (rng.usize(..BUSY_KEYS), Value(rng.u64(..)));
        let busy = shared.record.lock().busy_key(place);
        let seen = last_seen[place].as_ref().filter(|(key, _)| *key == busy).map(|&(_, item)| item);
        // With an idempotency key the node itself repeats a write whose outcome it does not know.
        let is_idempotent = rng.u8(..4) == 0;
        let write = |condition| Ask::Write { condition, value, is_idempotent };
        let (key, ask) = match rng.u8(..100) {
            0..50 => (busy.clone(), Ask::Read { consistency: shared.consistency }),
            50..60 => (busy.clone(), write(Condition::Always)),
            60..85 => (busy.clone(), write(Condition::Unchanged(seen))),
            85..88 => (busy.clone(), Ask::Delete),
            _ => (Key { name: format!("once-{:x}", value.0), ..busy }, write(Condition::Always)),
        };

        let called = shared.started.elapsed();
        let step = caller.ask(&key, ask);
        let returned = shared.started.elapsed();

        if key == busy {
            match step {
                Some(Step::Read(Some(item)) | Step::Wrote(_, item)) => {
                    last_seen[place] = Some((busy, item));
                }
                Some(Step::Read(None) | Step::Deleted { .. }) => last_seen[place] = None,
                _ => {}
            }
        }
        let event = step.map(|step| Event { called, returned, host: caller.host, step });
        shared.record.lock().add(key, event);
        thread::sleep(Duration::from_millis(rng.u64(..MAX_PAUSE_MS)));
    }
}
