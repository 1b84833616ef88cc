//! How a key finds its partition in a hash volume. The server's stored data depends on it, so it never changes.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

/// Hashes a key's tag, or the whole key if it has none. So keys with the same tag share a partition.
pub fn hash(key: &[u8]) -> u64 {
    xxh3_64(tag(key).map_or(key, |tag| &key[tag]))
}

/// Finds a key's *tag*: the bytes between its first `{` and the next `}`, if there are any.
pub fn tag(key: &[u8]) -> Option<Range<usize>> {
    let start = key.iter().position(|&byte| byte == b'{')? + 1;
    let length = key[start..].iter().position(|&byte| byte == b'}')?;
    (length > 0).then_some(start..start + length)
}
