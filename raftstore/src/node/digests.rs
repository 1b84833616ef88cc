//! The states that replicas have frozen for a verification, and their hashing.
//!
//! A replica freezes its state when it applies the verification's entry, which is cheap. The state is read
//! only if the verifier then asks for its digest. So an old entry that is applied again costs no reading.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use consensus::{Index, PartitionId};
use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use xxhash_rust::xxh3::Xxh3;

use super::Node;
use crate::api::{BoxError, Snapshot};

/// The most partitions with frozen states, and the most states of each. A replica that finds no place goes
/// unchecked.
const MAX_PARTITIONS: usize = 4096;
const MAX_FOR_PARTITION: usize = 16;
/// How long a frozen state waits to be asked for.
const UNCLAIMED_TIME: Duration = Duration::from_secs(30);
/// At the slowest pace a step takes a second, so no shorter wait shows that hashing has stopped.
const SHORTEST_PATIENCE: Duration = Duration::from_secs(2);
/// The most bytes that are hashed between two looks at the pace and at a cancellation.
const STEP_BYTES: usize = 64 << 10;

/// A state machine's [digest](crate::StateMachine::digest), before it is hashed.
struct FrozenDigest {
    index: Index,
    /// The lock is held while the view is read, so that `cancel` can wait for the reading to end.
    view: Mutex<Option<Snapshot>>,
    /// Whether the state is to be hashed, or is being given up.
    is_claimed: AtomicBool,
    is_cancelled: AtomicBool,
}

impl FrozenDigest {
    fn hash(&self, bytes_per_second: u64, steps: &AtomicU64) -> io::Result<u128> {
        let mut view = self.view.lock();
        let bytes_per_second = bytes_per_second.max(STEP_BYTES as u64) as f64;
        let mut hasher = PacedHasher {
            frozen: self,
            steps,
            hash: Xxh3::new(),
            bytes_per_second,
            due: Instant::now(),
        };
        view.take().ok_or_else(cancelled)?.write_to(&mut hasher)?;
        Ok(hasher.hash.digest128())
    }
}

fn cancelled() -> io::Error {
    io::Error::other("the replica has closed, or has restored a snapshot")
}

struct PacedHasher<'a> {
    frozen: &'a FrozenDigest,
    steps: &'a AtomicU64,
    hash: Xxh3,
    bytes_per_second: f64,
    /// When the bytes so far would have been read at the full rate.
    due: Instant,
}

impl Write for PacedHasher<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.frozen.is_cancelled.load(Relaxed) {
            return Err(cancelled());
        }
        let step = &bytes[..bytes.len().min(STEP_BYTES)];
        self.hash.update(step);
        self.steps.fetch_add(1, Relaxed);
        self.due += Duration::from_secs_f64(step.len() as f64 / self.bytes_per_second);
        let lead = self.due.saturating_duration_since(Instant::now());
        if lead > Duration::from_millis(5) {
            std::thread::sleep(lead);
        }
        Ok(step.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A node's frozen states, from their freezing until they are hashed or given up.
pub(crate) struct Digests {
    frozen: DashMap<PartitionId, Vec<Arc<FrozenDigest>>>,
    /// The one permit to hash.
    turn: Semaphore,
    /// How many steps all hashing has made, which shows whether it goes on.
    steps: AtomicU64,
}

impl Digests {
    pub(crate) fn new() -> Self {
        Self { frozen: DashMap::new(), turn: Semaphore::new(1), steps: 0.into() }
    }

    /// Whether another state of the partition may be frozen.
    pub(crate) fn has_place(&self, id: PartitionId) -> bool {
        let has_place = self.frozen.get(&id).map(|all| all.len() < MAX_FOR_PARTITION);
        has_place.unwrap_or_else(|| self.frozen.len() < MAX_PARTITIONS)
    }

    /// Makes the hashing of the partition's states fail, and blocks until their views have been dropped.
    pub(crate) fn cancel(&self, id: PartitionId) {
        for frozen in self.frozen.remove(&id).into_iter().flat_map(|(_, all)| all) {
            frozen.is_cancelled.store(true, Relaxed);
            frozen.view.lock().take();
        }
    }

    /// Takes the state that was frozen at `index`, unless someone else has.
    fn claim(&self, id: PartitionId, index: Index) -> Option<Arc<FrozenDigest>> {
        let all = self.frozen.get(&id)?;
        all.iter().find(|it| it.index == index && !it.is_claimed.swap(true, Relaxed)).cloned()
    }

    /// Drops a state that has been claimed. The view goes first, so that `cancel` never misses it.
    fn forget(&self, id: PartitionId, frozen: &Arc<FrozenDigest>) {
        frozen.view.lock().take();
        self.frozen.remove_if_mut(&id, |_, all| {
            all.retain(|other| !Arc::ptr_eq(other, frozen));
            all.is_empty()
        });
    }
}

impl Node {
    /// Keeps the view that a replica has frozen at `index` for a while.
    pub(crate) fn keep_digest(self: &Arc<Self>, id: PartitionId, index: Index, view: Snapshot) {
        let (view, is_claimed, is_cancelled) = (Some(view).into(), false.into(), false.into());
        let frozen = Arc::new(FrozenDigest { index, view, is_claimed, is_cancelled });
        self.digests.frozen.entry(id).or_default().push(frozen);
        let node = Arc::clone(self);
        self.runtime.spawn(async move {
            tokio::time::sleep(UNCLAIMED_TIME).await;
            node.digests.claim(id, index).iter().for_each(|it| node.digests.forget(id, it));
        });
    }

    /// Hashes the state that was frozen at `index`, once no other is being hashed. The wait ends if the
    /// node hashes nothing for a whole request timeout.
    pub(crate) async fn digest(
        self: &Arc<Self>,
        id: PartitionId,
        index: Index,
    ) -> Result<u128, BoxError> {
        let missing =
            "its replica froze no state at that index: it skipped the entry, or is too busy";
        let (node, frozen) = (Arc::clone(self), self.digests.claim(id, index).ok_or(missing)?);
        let mut hashing = self.runtime.spawn(async move {
            let _turn = node.digests.turn.acquire().await;
            let (hasher, owned) = (Arc::clone(&node), Arc::clone(&frozen));
            let rate = node.config.digest_bytes_per_second;
            let digest = spawn_blocking(move || owned.hash(rate, &hasher.digests.steps)).await;
            node.digests.forget(id, &frozen);
            digest
        });
        let patience = self.config.request_timeout.max(SHORTEST_PATIENCE);
        loop {
            let steps = self.digests.steps.load(Relaxed);
            match timeout(patience, &mut hashing).await {
                Ok(digest) => return Ok(digest???),
                Err(_) if self.digests.steps.load(Relaxed) > steps => {}
                Err(_) => return Err("its node has stopped making progress with digests".into()),
            }
        }
    }
}
