//! The changes that have been staged, and are not in the memtable yet.
//!
//! To insert each into the memtable as it comes would miss the processor's cache at most steps of the search, and
//! would keep every value that a busy key has had. So they wait in hash maps, and are inserted in order of key: before
//! the memtable is sealed, or when a range of their space is read.

use std::collections::HashMap;

use dashmap::DashMap;
use itertools::Itertools;
use lsm_tree::Slice;

use super::records::SpaceId;
use super::tree::Batch;

/// The postponed changes of each space, by full key. `None` is a removal.
#[derive(Default)]
pub(super) struct Postponed(DashMap<SpaceId, HashMap<Slice, Option<Slice>>>);

impl Postponed {
    pub(super) fn add(&self, batch: Batch) {
        for (space, changes) in &batch.into_iter().chunk_by(|(key, _)| SpaceId::of(key)) {
            let changes = changes.map(|(key, change)| (key[..].into(), change));
            self.0.entry(space).or_default().extend(changes);
        }
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<Option<Slice>> {
        self.0.get(&SpaceId::of(key))?.get(&Slice::from(key)).cloned()
    }

    pub(super) fn spaces(&self) -> Vec<SpaceId> {
        self.0.iter().map(|changes| *changes.key()).collect()
    }

    /// Hands a space's changes to `insert`, in order of key. The space's other calls wait meanwhile, so a
    /// reader finds each change either here or where `insert` has put it.
    pub(super) fn drain(&self, space: SpaceId, insert: impl FnOnce(Vec<(Slice, Option<Slice>)>)) {
        self.0.remove_if_mut(&space, |_, changes| {
            let mut changes = changes.drain().collect_vec();
            changes.sort_unstable_by(|(one, _), (other, _)| one[..].cmp(other));
            insert(changes);
            true
        });
    }
}
