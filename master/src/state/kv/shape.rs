//! How a volume divides its keys among partitions, and which engine stores them.

use std::ops::Range;

use raftstore_api::limits::MAX_KEY_BYTES;
use serde::{Deserialize, Serialize};

use super::routing::{common_hash_slot, hash_slot};
use super::{EpochNumber, OwnedKeys, Span};

const MAX_SPLIT_KEYS: usize = 10_000;

/// A volume's layout and engine. They are chosen when the volume is created, and never change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub(crate) layout: Layout,
    pub(crate) engine: Engine,
    /// The epoch that the partitions start counting in, unless the volume has a floor of its own.
    pub(crate) version_epoch: EpochNumber,
}

/// How keys are assigned to partitions: by their hashes, or by ranges of keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Layout {
    #[default]
    Hash,
    /// Holds the split keys in order. Each is the first key of a partition, from the second partition
    /// on.
    Range(Vec<String>),
}

/// Where a partition keeps its data: in the node's store on disk, or in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Engine {
    #[default]
    Disk,
    Memory,
}

impl Layout {
    /// Checks that `keys` can be the split keys of a range volume, and says what is wrong if not.
    pub(crate) fn check_splits(keys: &[String]) -> Result<(), String> {
        Err(if keys.len() > MAX_SPLIT_KEYS {
            format!("there may be {MAX_SPLIT_KEYS} at most")
        } else if !keys.iter().all(|key| (1..=MAX_KEY_BYTES).contains(&key.len())) {
            format!("each must have 1 to {MAX_KEY_BYTES} bytes")
        } else if !keys.is_sorted_by(|earlier, later| earlier < later) {
            "they must be in ascending byte order, with none twice".to_owned()
        } else {
            return Ok(());
        })
    }

    /// Which of `slots` partitions, counting from 0, owns `key`.
    pub(crate) fn slot_of(&self, key: &str, slots: u32) -> u32 {
        match self {
            Self::Hash => hash_slot(key.as_bytes(), slots),
            Self::Range(splits) => splits.partition_point(|split| split.as_str() <= key) as u32,
        }
    }

    /// The partitions that may have keys in `span`.
    pub(crate) fn slots_of(&self, span: &Span, slots: u32) -> Range<u32> {
        match self {
            _ if span.is_empty() => 0..0,
            Self::Hash => common_hash_slot(span, slots).map_or(0..slots, |slot| slot..slot + 1),
            Self::Range(splits) => {
                let Range { start, end } = span.range();
                let first = splits.partition_point(|split| split.as_bytes() <= start);
                let last = splits.partition_point(|split| split.as_bytes() < end);
                first as u32..last as u32 + 1
            }
        }
    }

    /// The keys that partition number `slot` owns when it is created.
    pub(super) fn share(&self, slot: u32, slots: u32) -> OwnedKeys {
        match self {
            Self::Hash => OwnedKeys::Hash { slot, slots },
            Self::Range(splits) => {
                let split = |slot: u32| splits.get(slot as usize).map(String::as_str);
                OwnedKeys::Range(Span::new(slot.checked_sub(1).and_then(split), split(slot)).into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_within_a_volumes_record_are_pinned() {
        let layout = Layout::Range(vec!["g".into(), "p".into()]);
        let shape = Shape { layout, engine: Engine::Memory, version_epoch: EpochNumber(3) };
        assert_eq!(postcard::to_stdvec(&shape).unwrap(), b"\x01\x02\x01g\x01p\x01\x03");
        assert_eq!(postcard::to_stdvec(&Shape::default()).unwrap(), [0, 0, 0]);
    }

    #[test]
    fn a_split_key_is_the_first_of_its_partition() {
        let layout = Layout::Range(vec!["g".into(), "p".into()]);
        for (key, slot) in [("a", 0), ("fz", 0), ("g", 1), ("{a}", 2), ("oz", 1), ("p", 2)] {
            assert_eq!(layout.slot_of(key, 3), slot, "{key}");
            assert!((0..3).all(|other| layout.share(other, 3).owns(key) == (other == slot)));
        }
        assert_eq!(layout.slots_of(&Span::new(Some("g"), Some("p")), 3), 1..2);
        assert_eq!(layout.slots_of(&Span::new(Some("f"), Some("pa")), 3), 0..3);
    }
}
