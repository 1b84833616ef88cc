//! The hashes by which a hash volume finds the partition of a key.
//!
//! This is a stored format: any change would strand keys that are already written. Each partition
//! owns one unbroken run of hashes or of keys, so that it can be split without touching the others.

use std::ops::Range;

pub(super) use raftstore_api::routing::hash;
use raftstore_api::routing::tag;
use serde::{Deserialize, Serialize};

use super::Span;

/// Counts the changes of a volume's routes, for CubeFS's clients. Nothing else depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RouteEpoch(pub(crate) u64);

impl RouteEpoch {
    pub(crate) const FIRST: Self = Self(1);
}

/// Divides the hashes into `slots` equal ranges, and returns the one that holds `hash`.
pub(super) fn slot_of_hash(hash: u64, slots: u32) -> u32 {
    ((u128::from(hash) * u128::from(slots)) >> u64::BITS) as u32
}

/// The lowest hash of such a range.
pub(super) fn first_hash(slot: u32, slots: u32) -> u64 {
    (u128::from(slot) << u64::BITS).div_ceil(slots.into()) as u64
}

/// Returns the one hash of all a span's keys, if they share a prefix that includes a whole tag.
pub(super) fn common_hash(span: &Span) -> Option<u64> {
    let Range { start, end } = span.range();
    let close = tag(start)?.end;
    // This is the first key after all those that have the prefix.
    let beyond = [&start[..close], &[b'}' + 1]].concat();
    (end <= &beyond[..]).then(|| hash(start))
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;

    /// The hashes are those of the reference implementation of XXH3-64, with seed 0.
    #[test]
    fn hashes_and_slots_are_pinned() {
        for (key, expected, slots) in [
            ("a", 0xe6c632b61e964e1f, [0, 2, 901, 90146]),
            ("greeting", 0x1fc809e0902f8741, [0, 0, 124, 12414]),
            ("users/42/name", 0xc69ab71081b06848, [0, 2, 775, 77579]),
            ("ключ", 0x9a137c08c1e55ede, [0, 1, 601, 60185]),
            ("cart{user7}/items", 0x9868e62998f87bbc, [0, 1, 595, 59535]),
        ] {
            assert_eq!(hash(key.as_bytes()), expected, "{key}");
            assert_eq!(
                [1, 3, 1000, 100_000].map(|count| slot_of_hash(expected, count)),
                slots,
                "{key}"
            );
        }
    }

    #[test]
    fn a_key_with_a_tag_is_routed_by_the_tag_alone() {
        for (key, routed_by) in [
            ("{user}/name", "user"),
            ("a{user}b{other}", "user"),
            ("}{user}", "user"),
            ("{{user}}", "{user"),
            ("{}{user}", "{}{user}"),
            ("{user", "{user"),
        ] {
            assert_eq!(hash(key.as_bytes()), xxh3_64(routed_by.as_bytes()), "{key}");
        }
    }

    #[test]
    fn a_span_has_one_slot_only_if_all_its_keys_have_one_tag() {
        let slot = Some(hash(b"user"));
        for (span, expected) in [
            (Span::of_prefix("a{user}"), slot),
            (Span::new(Some("{user}/1"), Some("{user}/9")), slot),
            (Span::new(Some("{user}"), Some("{user~")), slot),
            (Span::new(Some("{user}"), Some("{user~~")), None),
            (Span::new(Some("{user}"), None), None),
            (Span::of_prefix("{user"), None),
            (Span::of_prefix("{}"), None),
        ] {
            assert_eq!(common_hash(&span), expected, "{span:?}");
        }
    }
}
