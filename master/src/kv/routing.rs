//! Which partition of a hash volume owns a key.
//!
//! This is a stored format: any change would strand keys that are already written. Each partition
//! owns one unbroken run of hashes, so that it can be split without touching the others.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// Counts the changes to how a volume's keys are shared out. A request names the one it was routed by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RouteEpoch(pub(crate) u64);

impl RouteEpoch {
    pub(crate) const FIRST: Self = Self(1);
}

/// The keys that one partition owns.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Share {
    Hash { slot: u32, slots: u32 },
}

impl Share {
    pub(super) fn owns(self, key: &str) -> bool {
        let Self::Hash { slot, slots } = self;
        hash_slot(key, slots) == slot
    }
}

/// Which of `slots` equal runs of hashes holds `key`.
pub(crate) fn hash_slot(key: &str, slots: u32) -> u32 {
    ((u128::from(hash(key)) * u128::from(slots)) >> u64::BITS) as u32
}

/// The tag is what lies between the first `{` and the next `}`, unless that is nothing.
fn hash(key: &str) -> u64 {
    let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    xxh3_64(tag.filter(|tag| !tag.is_empty()).unwrap_or(key).as_bytes())
}

#[cfg(test)]
mod tests {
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
            assert_eq!(hash(key), expected, "{key}");
            assert_eq!([1, 3, 1000, 100_000].map(|count| hash_slot(key, count)), slots, "{key}");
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
            assert_eq!(hash(key), xxh3_64(routed_by.as_bytes()), "{key}");
        }
    }
}
