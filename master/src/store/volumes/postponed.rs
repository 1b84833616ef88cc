//! The changes to [`Table::KeptReplies`] that have been staged, and are not in the memtable yet.
//!
//! Kept replies are many, their keys are random, and nearly none is ever read. To insert each into the
//! memtable as it comes would miss the processor's cache at most steps of the search. So they wait in hash
//! maps, and are inserted in order of key: before the memtable is sealed, or when their table is walked.

use std::collections::HashMap;
use std::ops::Range;

use dashmap::DashMap;
use itertools::Itertools;
use lsm_tree::Slice;

use super::records::{Key, SPACE_BYTES, SpaceId};
use crate::store::Table;

/// The postponed changes of each space, by full key. `None` is a removal.
#[derive(Default)]
pub(super) struct Postponed(DashMap<SpaceId, HashMap<Slice, Option<Slice>>>);

impl Postponed {
    /// Whether changes to this full key are postponed.
    pub(super) fn takes(key: &[u8]) -> bool {
        key.get(SPACE_BYTES) == Some(&(Table::KeptReplies as u8))
    }

    /// Whether a range of one space's keys may have any that are postponed.
    pub(super) fn reaches(range: &Range<Key>) -> bool {
        let table = SpaceId::of(&range.start).table(Table::KeptReplies);
        range.start < table.end && table.start < range.end
    }

    pub(super) fn add(&self, key: &[u8], change: Option<Slice>) {
        self.0.entry(SpaceId::of(key)).or_default().insert(key.into(), change);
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
