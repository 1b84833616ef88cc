//! Writes small and 4 MiB values, and knows what each key may hold after any crash.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::*;
use crate::data::Volume;

const SMALL_BYTES: usize = 24;
const LARGE_BYTES: usize = 4 * MIB;
/// Large values go to this many keys in turn. Each small value has a key of its own.
const LARGE_KEYS: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Size {
    Small,
    Large,
}

/// The writes that a key may hold, by their numbers.
#[derive(Clone, Copy, Debug, Default)]
struct Expected {
    acknowledged: Option<u64>,
    /// A write that is under way, or whose outcome is unknown. The key gets no other until it is settled.
    in_doubt: Option<u64>,
}

/// The one source of writes to a volume.
pub(super) struct Witness {
    pub(super) volume: Volume,
    keys: Mutex<BTreeMap<String, Expected>>,
    numbers: AtomicU64,
    acknowledged: [AtomicU64; 2],
}

fn value(key: &str, number: u64) -> Vec<u8> {
    noise(&number.to_string(), if key.starts_with("large") { LARGE_BYTES } else { SMALL_BYTES })
}

impl Witness {
    pub(super) fn new(volume: Volume) -> Self {
        let (keys, numbers, acknowledged) = Default::default();
        Self { volume, keys, numbers, acknowledged }
    }

    pub(super) fn acknowledged(&self, size: Size) -> u64 {
        self.acknowledged[size as usize].load(SeqCst)
    }

    /// Makes one attempt at a write. Only one thread may write large values.
    pub(super) fn write(&self, node: &Client, size: Size) {
        let number = self.numbers.fetch_add(1, SeqCst);
        let key = match size {
            Size::Small => format!("small-{number}"),
            Size::Large => format!("large-{}", self.acknowledged(size) % LARGE_KEYS),
        };
        let mut expected = self.keys.lock().get(&key).copied().unwrap_or_default();
        // A write in doubt is repeated under its request id, so no older one can overtake a newer.
        let number = *expected.in_doubt.get_or_insert(number);
        let before = self.keys.lock().insert(key.clone(), expected).unwrap_or_default();
        let (path, id) = (self.volume.path(&format!("keys/{key}")), number.to_string());
        let headers = [("Idempotency-Key", id.as_str())];
        let headers = if size == Size::Large { &headers[..] } else { &[] };
        let settled = match node.try_send("PUT", &path, headers, &value(&key, number)) {
            Some(reply) if reply.status == 200 => {
                self.acknowledged[size as usize].fetch_add(1, SeqCst);
                Expected { acknowledged: Some(number), in_doubt: None }
            }
            Some(reply) if reply.status != 504 => before,
            _ => expected,
        };
        self.keys.lock().insert(key, settled);
    }

    /// Checks the volume after a crash of all nodes, and then each node's own copy of it.
    pub(super) fn check(&self, nodes: &[Client]) {
        let (found, mut keys) = (self.read(&nodes[0], "linearizable"), self.keys.lock());
        assert_eq!(found.keys().find(|&key| !keys.contains_key(key)), None, "nobody wrote it");
        for (key, expected) in keys.iter_mut() {
            let found = found.get(key);
            let is_found = |number: &Option<u64>| number.map(|it| value(key, it)).as_ref() == found;
            let mut allowed =
                [expected.acknowledged].into_iter().chain(expected.in_doubt.map(Some));
            let Some(acknowledged) = allowed.find(is_found) else {
                let bytes = found.map(|value| value.len());
                panic!("a write is lost: {key} should be {expected:?}, and has {bytes:?} bytes");
            };
            *expected = Expected { acknowledged, in_doubt: None };
        }
        for node in nodes {
            wait_until("a replica to agree", || self.read(node, "stale") == found);
        }
    }

    fn read(&self, node: &Client, consistency: &str) -> BTreeMap<String, Vec<u8>> {
        let query = format!("prefix=small&limit=10000&consistency={consistency}");
        let items = self.volume.through(node).items(&query);
        let small = items.into_iter().map(|item| (item.key, item.value.unwrap().0));
        let large = keys("large", LARGE_KEYS as usize).into_iter().filter_map(|key| {
            let path = format!("keys/{key}?consistency={consistency}");
            let reply = self.volume.through(node).send("GET", &path, &[], &[]);
            (reply.status != 404).then_some((key, reply.body))
        });
        small.chain(large).collect()
    }
}
