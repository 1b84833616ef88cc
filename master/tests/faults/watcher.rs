//! A watcher of each volume, which resumes through every fault. Its events must be just the writes that were made.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;

use itertools::Itertools;
use parking_lot::Mutex;
use raftstore_api::data::WatchRequest;
use raftstore_client::{Client, Event, MAX_RETRY_TIME, Options, TryStreamExt, Volume};

use crate::clients::VOLUMES;
use crate::harness::{block_on, wait_until};
use crate::history::{History, Item, Key, Step, Value};
use crate::network::{HOSTS, address};

/// One event of a key: its version, and its value unless the key was deleted.
type Change = (u64, Option<Value>);

/// The value of each key's last write, which the check makes.
const LAST: Value = Value(0);

pub(crate) struct Watchers {
    client: Client,
    seen: Arc<Mutex<BTreeMap<Key, Vec<Change>>>>,
}

impl Watchers {
    /// Returns once the watches have begun.
    pub(crate) fn start() -> Self {
        let options = Options { retry_for: MAX_RETRY_TIME, ..Options::default() };
        let client =
            Client::new(HOSTS.map(|host| address(host).parse().unwrap()), options).unwrap();
        let watchers = Self { client, seen: Arc::default() };
        for volume in VOLUMES {
            let (mut events, seen) = (
                watchers.volume(volume).watch(WatchRequest::default()),
                Arc::downgrade(&watchers.seen),
            );
            let mut next = move || block_on(events.try_next());
            assert_eq!(next().unwrap(), Some(Event::Synced));
            thread::spawn(move || {
                while let (event, Some(seen)) = (next(), seen.upgrade()) {
                    let (name, change) = match event.unwrap().unwrap() {
                        Event::Put { key, value, version } => {
                            (key, (version, Some(Value::from_bytes(&value))))
                        }
                        Event::Delete { key, version } => (key, (version, None)),
                        Event::Synced | Event::Cursor(_) => continue,
                    };
                    seen.lock().entry(Key { volume, name }).or_default().push(change);
                }
            });
        }
        watchers
    }

    fn volume(&self, name: &str) -> Volume {
        self.client.volume(name.parse().unwrap())
    }

    /// Checks the events against a history that ends with a read of each key.
    pub(crate) fn check(self, history: &History) {
        // Only each key's own events are in order, so only another write shows that none is still to come.
        let put = async |key: &Key| {
            self.volume(key.volume).put(&key.name, LAST.to_bytes(), Default::default()).await
        };
        block_on(futures_util::future::try_join_all(history.0.keys().map(put))).unwrap();
        wait_until("the last event of each key", || {
            let seen = self.seen.lock();
            history
                .0
                .keys()
                .all(|key| seen.get(key).is_some_and(|it| it[it.len() - 1].1 == Some(LAST)))
        });
        let seen = self.seen.lock();
        assert!(seen.keys().eq(history.0.keys()), "there are events of keys that nobody wrote");
        for (key, changes) in seen.iter() {
            let (changes, steps) = (
                &changes[..changes.len() - 1],
                history.0[key].iter().map(|it| it.step).collect_vec(),
            );
            if let Err(fault) = judge(changes, &steps) {
                panic!("{key:?} has {fault}: {changes:?}\n{steps:?}");
            }
        }
        println!(
            "watchers: {} events are just the writes",
            seen.values().map(|it| it.len() - 1).sum::<usize>()
        );
    }
}

/// Compares a key's events with its history, whose last step is the final read.
fn judge(changes: &[Change], steps: &[Step]) -> Result<(), &'static str> {
    let item = |&(version, value): &Change| value.map(|value| Item { value, version });
    let (items, deletes) = (
        changes.iter().filter_map(item).collect_vec(),
        changes.iter().filter(|it| it.1.is_none()).count(),
    );
    let count = |is_it: fn(&&Step) -> bool| steps.iter().filter(is_it).count();
    let sure = count(|it| matches!(it, Step::Deleted { existed: true }));
    let may_have_written = |value| {
        steps.iter().any(|it| matches!(*it, Step::Wrote(_, Item { value: own, .. }) | Step::MayWrite(_, own) if own == value))
    };
    let is_missing = |step: &Step| matches!(step, Step::Wrote(_, it) | Step::Read(Some(it)) if !items.contains(it));
    let faults = [
        (!changes.is_sorted_by(|one, next| one.0 < next.0), "an event twice or out of order"),
        (steps.iter().any(is_missing), "a write with no event"),
        (!items.iter().all(|it| may_have_written(it.value)), "an event with no write"),
        (
            !(sure..=sure + count(|it| matches!(it, Step::MayDelete))).contains(&deletes),
            "a wrong number of deletes",
        ),
        (
            !matches!(steps.last(), Some(&Step::Read(last)) if last == changes.last().and_then(item)),
            "a wrong last event",
        ),
    ];
    faults.into_iter().find(|(is_found, _)| *is_found).map_or(Ok(()), |(_, fault)| Err(fault))
}

#[test]
fn a_lost_repeated_or_invented_event_is_caught() {
    let [first, second] = [1, 3].map(|version| Item { value: Value(version), version });
    let wrote = |item| Step::Wrote(crate::history::Condition::Always, item);
    let steps =
        [wrote(first), Step::Deleted { existed: true }, wrote(second), Step::Read(Some(second))];
    let (one, delete, three, invented) =
        ((1, Some(Value(1))), (2, None), (3, Some(Value(3))), (0, Some(Value(9))));
    assert_eq!(judge(&[one, delete, three], &steps), Ok(()));
    for wrong in [
        &[delete, three][..],
        &[one, three],
        &[one, one, delete, three],
        &[invented, one, delete, three],
        &[one, three, (4, None)],
    ] {
        assert!(judge(wrong, &steps).is_err(), "{wrong:?}");
    }
}
