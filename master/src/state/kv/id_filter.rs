//! A Bloom filter of request ids, which spares most new ids a lookup on the disk.
//!
//! The filter is only a cache, so replicas may differ in it. It grows by segments, each larger than
//! the last, in memory that the store lends. Without a loan the last segment goes on filling, and
//! lets more and more absent ids pass.

use std::iter::zip;

use raftstore::RequestId;
use xxhash_rust::xxh3::xxh3_128;

use crate::store::{Loan, Space};

const FIRST_BLOCKS: usize = 16;
/// Each segment lets some absent ids pass, so they should be few. Up to this size a segment is four
/// times the last. After that it is twice the last, which wastes less memory.
const SMALL_BLOCKS: usize = 16 << 10;
/// With this many ids in a block on average, a segment passes about one absent id in three hundred.
const IDS_PER_BLOCK: usize = 40;
/// A small segment costs little memory, so it is filled less, and passes hardly any absent id.
const IDS_PER_SMALL_BLOCK: usize = 24;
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
#[derive(Default)]
pub(super) struct IdFilter {
    segments: Vec<Segment>,
    /// How many more ids the last segment is meant to take.
    room: usize,
    /// An id came while there was no segment, so every id must pass.
    is_incomplete: bool,
}

struct Segment {
    /// Their number is a power of two.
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
        self.block & (segment.blocks.len() - 1)
    }

    fn is_in(&self, segment: &Segment) -> bool {
        let words = &segment.blocks[self.position(segment)].0;
        zip(words, self.bits).fold(0, |missing, (word, bit)| missing | (bit & !word)) == 0
    }
}

impl IdFilter {
    /// Adds an id. `lender` is `None` for the memory engine, whose lookups need no filter.
    pub(super) fn insert(&mut self, id: IdHash, lender: Option<&Space>) {
        if self.room == 0 && !self.is_incomplete {
            let last = self.segments.last().map(|last| last.blocks.len());
            let count =
                last.map_or(FIRST_BLOCKS, |last| last * if last < SMALL_BLOCKS { 4 } else { 2 });
            if let Some(_memory) = lender.and_then(|it| it.borrow(count * size_of::<Block>())) {
                let blocks = vec![Block::default(); count].into();
                self.segments.push(Segment { blocks, _memory });
                self.room =
                    count * if count < SMALL_BLOCKS { IDS_PER_SMALL_BLOCK } else { IDS_PER_BLOCK };
            }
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
    fn false_positives(cache_bytes: usize) -> usize {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::with_cache(folder.path(), cache_bytes).unwrap();
        let (space, mut filter) = (store.space(PartitionId(2)).unwrap(), IdFilter::default());
        (0..100_000u128).for_each(|id| filter.insert(IdHash::of(id.into()), Some(&space)));
        assert!((0..100_000u128).all(|id| filter.may_hold(IdHash::of(id.into()))));
        let bytes: usize = filter.segments.iter().map(|it| size_of_val(&*it.blocks)).sum();
        assert!(bytes <= cache_bytes / 4);
        (100_000..200_000u128).filter(|&id| filter.may_hold(IdHash::of(id.into()))).count()
    }

    #[test]
    fn every_inserted_id_passes_whatever_memory_there_is_and_few_others_do_with_enough() {
        assert!(false_positives(8 << 20) < 200);
        assert!(false_positives(64 << 10) > 50_000);
        assert_eq!(false_positives(0), 100_000);
    }

    #[test]
    fn ids_whose_replies_have_one_name_pass_together() {
        let (one, other) = (IdHash(u128::MAX / 7), IdHash((u128::MAX / 7) ^ ((1 << 56) - 1)));
        assert_eq!(one.name(), other.name());
        assert_eq!(Probe::of(one), Probe::of(other));
    }
}
