//! The sizes of some flushed records, so that a [census](super::census) need not look up a key that is overwritten.
//!
//! Every change to a record that counts passes through a census, so no size here is ever out of date. A key is known by
//! a hash, with a random seed. Two keys are taken for each other about once in 2^61 lookups.

use xxhash_rust::xxh3::xxh3_128_with_seed;

/// How many keys a set has room for.
const WAYS: usize = 8;

/// A cache of a fixed size, by full key. When a key's set is full, it forgets one of the others.
pub(super) struct KnownSizes {
    /// Part of each key's hash, or 0 at a free place. Zeroed memory costs nothing until it is used.
    tags: Vec<[u64; WAYS]>,
    sizes: Vec<[u32; WAYS]>,
    seed: u64,
}

impl KnownSizes {
    pub(super) fn new(bytes: u64) -> Self {
        let sets = (bytes as usize).div_ceil(size_of::<([u64; WAYS], [u32; WAYS])>());
        Self { tags: vec![[0; WAYS]; sets], sizes: vec![[0; WAYS]; sets], seed: fastrand::u64(..) }
    }

    /// Notes a record's new size, or with `None` its removal, and returns the size before. If that is not known,
    /// `look_up` finds it.
    pub(super) fn replace<E>(
        &mut self,
        key: &[u8],
        size: Option<usize>,
        look_up: impl FnOnce() -> Result<Option<usize>, E>,
    ) -> Result<Option<usize>, E> {
        let hash = xxh3_128_with_seed(key, self.seed);
        let (set, tag) = ((hash >> 64) as usize % self.tags.len(), (hash as u64).max(1));
        let (tags, sizes) = (&mut self.tags[set], &mut self.sizes[set]);
        let find = |tag| tags.iter().position(|&own| own == tag);
        let (at, old) = match find(tag) {
            Some(at) => (at, Some(sizes[at] as usize)),
            None => (find(0).unwrap_or_else(|| fastrand::usize(..WAYS)), look_up()?),
        };
        (tags[at], sizes[at]) = size.map_or((0, 0), |size| (tag, size as u32));
        Ok(old)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn every_size_is_right_and_only_keys_that_do_not_fit_are_looked_up_again() {
        for (keys, expected) in [(20, 0..1000), (5000, 4000..5001)] {
            let (mut known, mut random) = (KnownSizes::new(4096), fastrand::Rng::with_seed(1));
            let (mut sizes, mut lookups) = (HashMap::new(), 0);
            for _ in 0..5000 {
                let (key, size) =
                    (random.u32(..keys), (random.u8(..10) > 0).then(|| random.usize(..100)));
                let old = sizes.insert(key, size).flatten();
                let look_up = || {
                    lookups += 1;
                    Ok::<_, ()>(old)
                };
                assert_eq!(known.replace(&key.to_be_bytes(), size, look_up), Ok(old));
            }
            assert!(expected.contains(&lookups), "{lookups} lookups of {keys} keys");
        }
    }
}
