//! The changes that have been staged, and are not in the memtable yet.
//!
//! To insert each into the memtable as it comes would miss the processor's cache at most steps of the search, and
//! would keep every value that a busy key has had. So they wait here, and are inserted in order of key: before
//! the memtable is sealed, or when a range of their space is read.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::iter::zip;

use dashmap::DashMap;
use itertools::Itertools;
use lsm_tree::Slice;

use super::records::{SPACE_BYTES, SpaceId};
use super::tree::Batch;
use crate::store::Table;

/// A [`List`] is searched in steps of this many tags, which the processor compares many at a time.
const TAGS_PER_STEP: usize = 256;

/// A list moves into the hash map once it has been searched this often, and once more for every so many changes.
const CHEAP_SEARCHES: usize = 16;

/// A full key and its new value. `None` is a removal.
type Change = (Slice, Option<Slice>);

/// The postponed changes of each space.
#[derive(Default)]
pub(super) struct Postponed(DashMap<SpaceId, Changes>);

#[derive(Default)]
struct Changes {
    by_key: HashMap<Slice, Option<Slice>>,
    /// The latest kept replies. Their filters make reads of them rare, so they are not worth the cache misses of the
    /// hash map. After a restart there is no filter for a while, and then they move there.
    kept_replies: List,
    searches: usize,
}

/// Changes in the order in which they came. To add one is quick, and to find one takes a scan.
#[derive(Default)]
struct List {
    changes: Vec<Change>,
    /// A short hash of each change's key, which keeps a scan within the processor's cache.
    tags: Vec<u16>,
    hasher: RandomState,
}

impl Postponed {
    pub(super) fn add(&self, batch: Batch) {
        for (space, changes) in &batch.into_iter().chunk_by(|(key, _)| SpaceId::of(key)) {
            let mut own = self.0.entry(space).or_default();
            for (key, change) in changes {
                match is_kept_reply(&key) {
                    true => own.kept_replies.push(&key, change),
                    false => _ = own.by_key.insert(key[..].into(), change),
                }
            }
        }
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<Option<Slice>> {
        let space = SpaceId::of(key);
        match is_kept_reply(key) {
            true => self.0.get_mut(&space)?.kept_reply(key),
            false => self.0.get(&space)?.by_key.get(&Slice::from(key)).cloned(),
        }
    }

    pub(super) fn spaces(&self) -> Vec<SpaceId> {
        self.0.iter().map(|changes| *changes.key()).collect()
    }

    /// Hands the last change to each of a space's keys to `insert`, in order of key. The space's other calls wait
    /// meanwhile, so a reader finds each change either here or where `insert` has put it.
    pub(super) fn drain(&self, space: SpaceId, insert: impl FnOnce(Vec<Change>)) {
        self.0.remove_if_mut(&space, |_, own| {
            let newest_first = own.kept_replies.drain().rev();
            let mut changes = newest_first.chain(own.by_key.drain()).collect_vec();
            changes.sort_by(|(one, _), (other, _)| one[..].cmp(other));
            changes.dedup_by(|(older, _), (newer, _)| older == newer);
            insert(changes);
            true
        });
    }
}

impl Changes {
    fn kept_reply(&mut self, key: &[u8]) -> Option<Option<Slice>> {
        self.searches += 1;
        if self.searches > CHEAP_SEARCHES + self.kept_replies.changes.len() / CHEAP_SEARCHES {
            self.by_key.extend(self.kept_replies.drain());
        }
        self.kept_replies.find(key).or_else(|| self.by_key.get(&Slice::from(key))).cloned()
    }
}

impl List {
    fn push(&mut self, key: &[u8], change: Option<Slice>) {
        self.tags.push(self.tag(key));
        self.changes.push((key.into(), change));
    }

    /// The last change to a key.
    fn find(&self, key: &[u8]) -> Option<&Option<Slice>> {
        let tag = self.tag(key);
        zip(self.tags.rchunks(TAGS_PER_STEP), self.changes.rchunks(TAGS_PER_STEP))
            .filter(|(tags, _)| tags.contains(&tag))
            .flat_map(|(tags, changes)| zip(tags, changes).rev())
            .find(|(own_tag, (own_key, _))| **own_tag == tag && own_key[..] == *key)
            .map(|(_, (_, change))| change)
    }

    fn drain(&mut self) -> impl DoubleEndedIterator<Item = Change> {
        self.tags.clear();
        self.changes.drain(..)
    }

    fn tag(&self, key: &[u8]) -> u16 {
        self.hasher.hash_one(key) as u16
    }
}

fn is_kept_reply(key: &[u8]) -> bool {
    key.get(SPACE_BYTES) == Some(&(Table::KeptReplies as u8))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn the_last_change_to_each_key_is_found_and_drained_in_order_however_often_it_is_read() {
        [1, 10, 100].into_iter().for_each(agrees_with_a_map);
    }

    fn agrees_with_a_map(changes_per_read: u32) {
        let (postponed, mut expected) = (Postponed::default(), BTreeMap::new());
        let (space, mut random) = (SpaceId(7), fastrand::Rng::with_seed(1));
        for step in 1..6000u32 {
            let table = [Table::Keys, Table::KeptReplies, Table::Transactions][random.usize(..3)];
            let key = space.record(table, &random.u16(..300).to_be_bytes());
            if step % changes_per_read == 0 && step < 5000 {
                assert_eq!(postponed.get(&key).as_ref(), expected.get(&key[..]));
            }
            let change = (random.u8(..5) > 0).then(|| Slice::from(&step.to_be_bytes()[..]));
            expected.insert(key.to_vec(), change.clone());
            postponed.add(vec![(key, change)]);
        }
        let mut drained = Vec::new();
        postponed.drain(space, |changes| drained = changes);
        let expected = expected.into_iter().map(|(key, change)| (key.into(), change));
        assert_eq!(drained, expected.collect_vec());
        assert_eq!(postponed.spaces(), []);
    }
}
