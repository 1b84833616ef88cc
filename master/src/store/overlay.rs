//! One partition's changes that are staged and not yet durable, shared with the flusher.
//!
//! A change stays readable here until the disk has it, so nobody reads a key from the disk while it
//! is being written. The flusher takes all that is staged or nothing, so the disk never holds a
//! state between two stages.

use std::collections::btree_map::{self, BTreeMap, Entry};
use std::ops::{Bound, Range};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, mem};

use parking_lot::{Condvar, Mutex, MutexGuard};
use raftstore::{Bytes, Index, PartitionId};

use super::applied::{Applied, Extent, Meter};
use super::deferred;
use super::disk::{Batch, Disk};
use super::flusher::Flusher;
use super::keys::Key;

/// How much a partition may stage while a snapshot holds its overlay back, before it is paced.
const FREE_HELD_BYTES: usize = 32 << 20;
/// Once it is paced, a partition may stage one byte for every so many bytes that the snapshot writes.
const SNAPSHOT_BYTES_PER_HELD: usize = 16;
/// The longest that a stage waits for a snapshot that is making progress. If it waited longer, its
/// replica would be taken for stuck.
const PACING_WAIT: Duration = Duration::from_millis(250);
/// This much staged in one partition starts a round of the flusher, which runs while commands go on.
/// Otherwise the log would reach `--compact-after`, by default 16 MiB, and the library would make the
/// partition wait for a round.
const HURRYING_BYTES: usize = 10 << 20;
/// The memory that a change takes beyond its key and value.
const CHANGE_OVERHEAD_BYTES: usize = 128;

/// Changes by their full key. `None` is a removal.
pub(super) type Layer = BTreeMap<Key, Option<Bytes>>;

pub(super) fn changes_in<'a>(
    layer: &'a Layer,
    range: &Range<Vec<u8>>,
) -> btree_map::Range<'a, Key, Option<Bytes>> {
    layer.range::<[u8], _>((Bound::Included(&range.start[..]), Bound::Excluded(&range.end[..])))
}

pub(super) fn change_bytes(key: &[u8], value: Option<&Bytes>) -> usize {
    CHANGE_OVERHEAD_BYTES + key.len() + value.map_or(0, Bytes::len)
}

pub(super) struct Overlay {
    partition: PartitionId,
    pub(super) meter: OnceLock<Meter>,
    state: Mutex<State>,
    /// Signalled when a move or a hold ends, and when a snapshot has made room.
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The staged changes. Views share the layer, but only a snapshot's view lives until the next
    /// stage, which then has to copy it.
    staged: Arc<Layer>,
    staged_bytes: usize,
    /// `None` if the flusher has taken up every stage.
    staged_index: Option<Index>,
    /// What the flusher is writing: older than `staged`.
    moving: Option<Arc<Layer>>,
    durable: Applied,
    /// The meter has been told the durable extent.
    is_metered: bool,
    /// The flusher is going to visit.
    queued: bool,
    /// A snapshot is reading the disk, which must stay as it is.
    held: bool,
    /// How much that snapshot has written.
    snapshot_bytes: usize,
}

impl State {
    fn is_ahead_of_snapshot(&self) -> bool {
        let earned = self.snapshot_bytes / SNAPSHOT_BYTES_PER_HELD;
        self.held && self.staged_bytes >= FREE_HELD_BYTES + earned
    }
}

/// Changes that the flusher is writing to the disk. Dropping it wakes those who wait for the write,
/// whether that succeeded or not.
pub(super) struct Move {
    overlay: Arc<Overlay>,
    layer: Arc<Layer>,
    pub(super) bytes: usize,
    applied: Applied,
    durable: bool,
}

impl Overlay {
    pub(super) fn new(partition: PartitionId, durable: Applied) -> Arc<Self> {
        let state = Mutex::new(State { durable, is_metered: true, ..State::default() });
        Arc::new(Self { partition, meter: OnceLock::new(), state, changed: Condvar::new() })
    }

    pub(super) fn durable(&self) -> Applied {
        self.state.lock().durable
    }

    pub(super) fn is_durable(&self) -> bool {
        let state = self.state.lock();
        state.staged_index.is_none() && state.moving.is_none()
    }

    /// The latest change to `key`, if it has one.
    pub(super) fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        let state = self.state.lock();
        state.staged.get(key).or_else(|| state.moving.as_ref()?.get(key)).cloned()
    }

    /// The changes, the newest first.
    pub(super) fn layers(&self) -> impl Iterator<Item = Arc<Layer>> + use<> {
        let state = self.state.lock();
        [Arc::clone(&state.staged)].into_iter().chain(state.moving.clone())
    }

    /// Adds the changes up to `index`, and returns how many keys are staged in all.
    pub(super) fn stage(
        self: &Arc<Self>,
        changes: Layer,
        index: Index,
        flusher: &Flusher,
    ) -> usize {
        let mut state = self.state.lock();
        self.pace(&mut state);
        let before = state.staged_bytes;
        let State { staged, staged_bytes, .. } = &mut *state;
        let staged = Arc::make_mut(staged);
        for (key, value) in changes {
            *staged_bytes += change_bytes(&key, value.as_ref());
            match staged.entry(key) {
                Entry::Vacant(entry) => drop(entry.insert(value)),
                Entry::Occupied(mut entry) => {
                    let replaced = entry.insert(value);
                    *staged_bytes -= change_bytes(entry.key(), replaced.as_ref());
                }
            }
        }
        state.staged_index = Some(index);
        if !state.held {
            let growth = state.staged_bytes.saturating_sub(before);
            self.queue(&mut state, growth, flusher);
            if state.staged_bytes >= HURRYING_BYTES {
                flusher.hurry();
            }
        }
        state.staged.len()
    }

    fn pace(&self, state: &mut MutexGuard<State>) {
        let before = state.snapshot_bytes;
        while state.is_ahead_of_snapshot() && state.snapshot_bytes == before {
            self.changed.wait_while_for(state, |state| state.is_ahead_of_snapshot(), PACING_WAIT);
        }
    }

    /// The snapshot that holds the overlay has written `bytes` more.
    pub(super) fn note_progress(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.snapshot_bytes += bytes;
        if !state.is_ahead_of_snapshot() {
            self.changed.notify_all();
        }
    }

    /// Puts the overlay in the flusher's queue. The caller holds the state's lock, so whoever sees
    /// `queued` can count on the flusher's next round.
    fn queue(self: &Arc<Self>, state: &mut State, bytes: usize, flusher: &Flusher) {
        let was_queued = mem::replace(&mut state.queued, true);
        flusher.add((!was_queued).then(|| Arc::clone(self)), bytes);
    }

    /// Keeps what is staged, and what will be, off the disk until [`release`](Self::release).
    pub(super) fn hold(&self) {
        let was_held = mem::replace(&mut self.state.lock().held, true);
        assert!(!was_held, "a partition has one snapshot view at a time");
    }

    pub(super) fn release(self: &Arc<Self>, flusher: &Flusher) {
        let mut state = self.state.lock();
        (state.held, state.snapshot_bytes) = (false, 0);
        if state.staged_index.is_some() {
            let bytes = state.staged_bytes;
            self.queue(&mut state, bytes, flusher);
        }
        self.changed.notify_all();
    }

    /// Forgets what is staged. On return the flusher is not writing for this partition.
    pub(super) fn discard(&self) {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.moving.is_some());
        *state = State { queued: state.queued, held: state.held, ..State::default() };
    }

    /// After a [`discard`](Self::discard), a snapshot of this extent has been put on the disk.
    pub(super) fn restored(&self, extent: Extent) {
        self.state.lock().durable.extent = extent;
    }

    pub(super) fn start_move(self: Arc<Self>) -> Option<Move> {
        let mut state = self.state.lock();
        state.queued = false;
        if state.held {
            return None;
        }
        let applied = Applied { index: state.staged_index.take()?, ..state.durable };
        let (layer, bytes) = (mem::take(&mut state.staged), mem::take(&mut state.staged_bytes));
        state.moving = Some(Arc::clone(&layer));
        drop(state);
        Some(Move { overlay: self, layer, bytes, applied, durable: false })
    }
}

impl Move {
    pub(super) fn write(&mut self, batch: &mut Batch) -> io::Result<()> {
        self.applied.extent.write(&self.layer, batch)?;
        self.applied.write(self.overlay.partition, batch)
    }

    /// About how much memory its leaves may take.
    pub(super) fn reach(&self) -> usize {
        self.applied.extent.reach(self.layer.len())
    }

    /// Staging stops near the limit of a batch. One large command, or a hold, can go far past it.
    pub(super) fn fits_a_batch(&self, disk: &Disk) -> bool {
        let most = self.applied.extent.max_batch_keys(disk.budget());
        most.is_none_or(|most| self.layer.len() <= 2 * most)
    }

    pub(super) fn write_in_steps(&mut self, disk: &Disk) -> io::Result<()> {
        deferred::write(disk, self.overlay.partition, &self.layer, self.applied)?;
        deferred::settle(disk, self.overlay.partition, &mut self.applied)
    }

    pub(super) fn finish(mut self) {
        self.durable = true;
    }
}

impl Drop for Move {
    fn drop(&mut self) {
        let mut state = self.overlay.state.lock();
        state.moving = None;
        if self.durable {
            let is_same =
                mem::replace(&mut state.durable, self.applied).extent == self.applied.extent;
            let is_known = mem::replace(&mut state.is_metered, true) && is_same;
            if let Some(meter) = self.overlay.meter.get().filter(|_| !is_known) {
                meter(self.applied);
            }
        } else {
            // The store has failed. Until the node has stopped, reads must still see these changes.
            state.staged_index.get_or_insert(self.applied.index);
            let staged = Arc::make_mut(&mut state.staged);
            for (key, value) in self.layer.iter() {
                staged.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        self.overlay.changed.notify_all();
    }
}
