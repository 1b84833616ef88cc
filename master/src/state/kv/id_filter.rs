//! A Bloom filter of request ids, which spares most new ids a lookup on the disk.
//!
//! The filter is only a cache, so replicas may differ in it. It starts with one segment for the ids that are
//! expected, and grows by more, in memory that the store lends. Without a loan the last segment goes on
//! filling, and lets more and more absent ids pass.

use std::iter::{successors, zip};

use raftstore::RequestId;
use xxhash_rust::xxh3::xxh3_128;

use crate::store::{Loan, Space};

const FEWEST_BLOCKS: usize = 16;
/// Each segment lets some absent ids pass, so they should be few. Up to this size a new segment makes the filter
/// four times as large. After that it doubles the filter, which wastes less memory.
const SMALL_BLOCKS: usize = 4 << 10;
/// With this many ids in a block on average, a segment passes about one absent id in three hundred.
const IDS_PER_BLOCK: usize = 40;
/// The first segment has room for a third more ids than are expected.
const EXPECTED_IDS_PER_BLOCK: usize = 30;
/// How many bits of an id's name are left to choose its block.
const BLOCK_BITS: usize = 8 * NAME_BYTES - 48;
pub(super) const NAME_BYTES: usize = 9;

/// The hash of a request id. Its bits are evenly spread, whatever the ids are like.
#[derive(Clone, Copy)]
pub(super) struct IdHash(pub(super) u128);

impl IdHash {
    pub(super) fn of(id: RequestId) -> Self {
        Self(xxh3_128(&id.0))
    }

    /// A hash that has this [name](Self::name).
    pub(super) fn named(name: [u8; NAME_BYTES]) -> Self {
        Self(u128::from_be_bytes(std::array::from_fn(|at| name.get(at).copied().unwrap_or(0))))
    }

    /// The part that names a kept reply. A filter goes by this part alone, so that it passes every id
    /// that a lookup would find, and replicas with different filters give the same answers.
    pub(super) fn name(self) -> [u8; NAME_BYTES] {
        *self.0.to_be_bytes().first_chunk().expect("a name is shorter than a hash")
    }
}

/// A set of ids that may pass others too. All the bits of one id lie in one block of a segment.
pub(super) struct IdFilter {
    segments: Vec<Segment>,
    expected_ids: usize,
    /// How many more ids the last segment is meant to take.
    room: usize,
    /// An id came while there was no segment, so every id must pass.
    is_incomplete: bool,
}

struct Segment {
    blocks: Box<[Block]>,
    _memory: Loan,
}

/// One line of the processor's cache. An id has one bit in each word.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Block([u64; 8]);

/// Which block an id belongs in, and its bits there.
#[derive(Debug, PartialEq)]
struct Probe {
    block: usize,
    bits: [u64; 8],
}

impl Probe {
    fn of(id: IdHash) -> Self {
        let name = id.0 >> (128 - 8 * NAME_BYTES);
        let bits = std::array::from_fn(|word| 1 << ((name as u64 >> (6 * word)) % 64));
        Self { block: (name >> 48) as usize, bits }
    }

    fn position(&self, segment: &Segment) -> usize {
        (self.block * segment.blocks.len()) >> BLOCK_BITS
    }

    fn is_in(&self, segment: &Segment) -> bool {
        let words = &segment.blocks[self.position(segment)].0;
        zip(words, self.bits).fold(0, |missing, (word, bit)| missing | (bit & !word)) == 0
    }
}

impl IdFilter {
    pub(super) fn expecting(expected_ids: usize) -> Self {
        Self { segments: Vec::new(), expected_ids, room: 0, is_incomplete: false }
    }

    /// Adds an id. `lender` is `None` for the memory engine, whose lookups need no filter.
    pub(super) fn insert(&mut self, id: IdHash, lender: Option<&Space>) {
        if let Some(lender) = lender.filter(|_| self.room == 0 && !self.is_incomplete) {
            self.grow(lender);
        }
        self.room = self.room.saturating_sub(1);
        let probe = Probe::of(id);
        match self.segments.last_mut() {
            Some(last) => {
                let words = &mut last.blocks[probe.position(last)].0;
                zip(words, probe.bits).for_each(|(word, bit)| *word |= bit);
            }
            None => self.is_incomplete = true,
        }
    }

    fn grow(&mut self, lender: &Space) {
        let borrow = |count: usize| Some((count, lender.borrow(count * size_of::<Block>())?));
        let lent = match self.segments.iter().map(|segment| segment.blocks.len()).sum() {
            // A first segment that is too small is better than none.
            0 => {
                let wanted = FEWEST_BLOCKS.max(self.expected_ids / EXPECTED_IDS_PER_BLOCK);
                let halved = |&count: &usize| (count > FEWEST_BLOCKS).then_some(count / 2);
                successors(Some(wanted), halved).find_map(borrow)
            }
            blocks @ ..SMALL_BLOCKS => borrow(3 * blocks),
            blocks => borrow(blocks),
        };
        if let Some((count, _memory)) = lent {
            self.segments.push(Segment { blocks: vec![Block::default(); count].into(), _memory });
            self.room = count * IDS_PER_BLOCK;
        }
    }

    pub(super) fn may_hold(&self, id: IdHash) -> bool {
        let probe = Probe::of(id);
        self.is_incomplete || self.segments.iter().any(|segment| probe.is_in(segment))
    }
}

#[cfg(test)]
mod tests {
    use raftstore::PartitionId;

    use super::*;
    use crate::store::Store;

    /// Inserts 100,000 ids, checks that all pass, and returns how many of as many others pass.
    fn false_positives(cache_bytes: usize, expected_ids: usize) -> usize {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::with_cache(folder.path(), cache_bytes).unwrap();
        let (space, mut filter) =
            (store.space(PartitionId(2)).unwrap(), IdFilter::expecting(expected_ids));
        (0..100_000u128).for_each(|id| filter.insert(IdHash::of(id.into()), Some(&space)));
        assert!((0..100_000u128).all(|id| filter.may_hold(IdHash::of(id.into()))));
        let bytes: usize = filter.segments.iter().map(|it| size_of_val(&*it.blocks)).sum();
        assert!(bytes <= cache_bytes / 4);
        (100_000..200_000u128).filter(|&id| filter.may_hold(IdHash::of(id.into()))).count()
    }

    #[test]
    fn every_inserted_id_passes_whatever_memory_there_is_and_few_others_do_with_enough() {
        assert!(false_positives(8 << 20, 100_000) < 200);
        assert!(false_positives(8 << 20, 0) < 2000);
        assert!(false_positives(512 << 10, 100_000) < 5000);
        assert!(false_positives(64 << 10, 0) > 50_000);
        assert_eq!(false_positives(0, 100_000), 100_000);
    }

    #[test]
    fn ids_whose_replies_have_one_name_pass_together() {
        let (one, other) = (IdHash(u128::MAX / 7), IdHash((u128::MAX / 7) ^ ((1 << 56) - 1)));
        assert_eq!(one.name(), other.name());
        assert_eq!(Probe::of(one), Probe::of(other));
    }
}
