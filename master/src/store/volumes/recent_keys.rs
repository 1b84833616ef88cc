//! One Bloom filter for the latest flushed tables, so that a [census](super::census) need not ask each for a new key.
//!
//! Every record that counts passes through a census before it is flushed, so the filter misses none of those.

use lsm_tree::TableId;
use xxhash_rust::xxh3::xxh3_64;

/// How many bits of one word stand for a key.
const BITS_PER_KEY: u32 = 4;

/// A set of full keys, of a fixed size, that may pass others too.
pub(super) struct RecentKeys {
    words: Vec<u64>,
    /// The tables whose keys have been added, from the oldest on.
    tables: Vec<TableId>,
}

impl RecentKeys {
    pub(super) fn new(bytes: u64) -> Self {
        Self { words: vec![0; (bytes as usize).div_ceil(size_of::<u64>())], tables: Vec::new() }
    }

    /// Adds a key of the next table. Returns true only if none of the [`tables`](Self::tables) has it.
    pub(super) fn insert(&mut self, key: &[u8]) -> bool {
        let hash = xxh3_64(key);
        let bits = (0..BITS_PER_KEY).fold(0, |bits, nth| bits | 1 << ((hash >> (6 * nth)) % 64));
        let at = (hash >> 32) as usize % self.words.len();
        let is_new = self.words[at] & bits != bits;
        self.words[at] |= bits;
        is_new
    }

    pub(super) fn tables(&self) -> &[TableId] {
        &self.tables
    }

    /// Notes the tables that the keys since the last call have been flushed to.
    pub(super) fn cover(&mut self, tables: Vec<TableId>) {
        self.tables.extend(tables);
    }

    /// Starts afresh if the oldest table has been merged. Otherwise the filter would fill up.
    pub(super) fn forget_merged(&mut self, unmerged: &[TableId]) {
        if self.tables.first().is_some_and(|oldest| !unmerged.contains(oldest)) {
            self.words.fill(0);
            self.tables.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_new_once_until_its_table_is_merged() {
        let mut recent = RecentKeys::new(4096);
        let count_new =
            |it: &mut RecentKeys| (0..1000u32).filter(|key| it.insert(&key.to_be_bytes())).count();
        assert!(count_new(&mut recent) > 990);
        recent.cover(vec![7, 8]);
        recent.forget_merged(&[6, 7, 8]);
        assert_eq!((count_new(&mut recent), recent.tables()), (0, &[7, 8][..]));
        recent.forget_merged(&[8]);
        assert!(recent.tables().is_empty() && count_new(&mut recent) > 990);
    }
}
