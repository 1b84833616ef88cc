//! How a volume divides its keys among partitions, and which engine stores them.

use std::ops::Range;

use raftstore_api::limits::MAX_KEY_BYTES;
use serde::{Deserialize, Serialize};

use super::region::{Point, hash_at};
use super::routing::{common_hash, first_hash, hash, slot_of_hash};
use super::{EpochNumber, Region, Scheme, Span};

/// The most bytes that the points between a volume's partitions may take together.
pub(crate) const MAX_POINT_BYTES: usize = 4 << 20;

/// The layout that a volume is created with, and its engine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub(crate) layout: Layout,
    pub(crate) engine: Engine,
    /// The epoch that the partitions start counting in, unless the volume has a floor of its own.
    pub(crate) version_epoch: EpochNumber,
}

/// Which [`Region`] each partition owns. A partition's position in the order of regions is its *slot*.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Layout {
    /// The partitions have equal shares of the hashes.
    #[default]
    Hash,
    /// Holds the split keys in order. Each is the first key of a partition, from the second partition
    /// on.
    Range(Vec<String>),
    /// Like `Range`, with the points of hashes.
    HashRanges(Vec<String>),
}

/// Where a partition keeps its data: in the node's store on disk, or in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Engine {
    #[default]
    Disk,
    Memory,
}

impl Layout {
    /// The layout in which a partition starts at each of these points, and one before them.
    pub(crate) fn divided(scheme: Scheme, splits: Vec<String>) -> Self {
        match scheme {
            Scheme::Hash => Self::HashRanges(splits),
            Scheme::Range => Self::Range(splits),
        }
    }

    /// Checks that the layout can be that of so many partitions, and says what is wrong if not.
    pub(crate) fn check(&self, slots: u32) -> Result<(), String> {
        let (Self::Range(splits) | Self::HashRanges(splits)) = self else { return Ok(()) };
        let is_hash = |point: &String| Point::of_hash(hash_at(point).max(1)).text() == *point;
        Err(if splits.len() + 1 != slots as usize {
            format!("there must be {}", slots.saturating_sub(1))
        } else if !splits.iter().all(|key| (1..=MAX_KEY_BYTES).contains(&key.len())) {
            format!("each must have 1 to {MAX_KEY_BYTES} bytes")
        } else if self.point_bytes() > MAX_POINT_BYTES {
            format!("together they may have {MAX_POINT_BYTES} bytes")
        } else if !splits.is_sorted_by(|earlier, later| earlier < later) {
            "they must be in ascending byte order, with none twice".to_owned()
        } else if self.scheme() == Scheme::Hash && !splits.iter().all(is_hash) {
            "each must be a hash above zero".to_owned()
        } else {
            return Ok(());
        })
    }

    /// The bytes of the points between the partitions.
    pub(crate) fn point_bytes(&self) -> usize {
        match self {
            Self::Hash => 0,
            Self::Range(splits) | Self::HashRanges(splits) => splits.iter().map(String::len).sum(),
        }
    }

    pub(crate) fn scheme(&self) -> Scheme {
        match self {
            Self::Hash | Self::HashRanges(_) => Scheme::Hash,
            Self::Range(_) => Scheme::Range,
        }
    }

    /// Which of `slots` partitions, counting from 0, owns `key`.
    pub(crate) fn slot_of(&self, key: &str, slots: u32) -> u32 {
        match self {
            Self::Hash => slot_of_hash(hash(key.as_bytes()), slots),
            _ => self.slot_at(&self.scheme().point(key.as_bytes()), slots),
        }
    }

    /// Which of `slots` partitions owns a point.
    pub(crate) fn slot_at(&self, point: &[u8], slots: u32) -> u32 {
        match self {
            Self::Hash => slot_of_hash(str::from_utf8(point).map_or(0, hash_at), slots),
            Self::Range(splits) | Self::HashRanges(splits) => {
                splits.partition_point(|split| split.as_bytes() <= point) as u32
            }
        }
    }

    /// The partitions that may have keys in `span`.
    pub(crate) fn slots_of(&self, span: &Span, slots: u32) -> Range<u32> {
        match self {
            _ if span.is_empty() => 0..0,
            Self::Hash | Self::HashRanges(_) => common_hash(span).map_or(0..slots, |hash| {
                let slot = self.slot_at(&Point::of_hash(hash), slots);
                slot..slot + 1
            }),
            Self::Range(splits) => {
                let Range { start, end } = span.range();
                let last = splits.partition_point(|split| split.as_bytes() < end);
                self.slot_at(start, slots)..last as u32 + 1
            }
        }
    }

    /// The first point of a partition.
    pub(crate) fn start(&self, slot: u32, slots: u32) -> String {
        match self {
            _ if slot == 0 => String::new(),
            Self::Hash => Point::of_hash(first_hash(slot, slots)).text(),
            Self::Range(splits) | Self::HashRanges(splits) => splits[slot as usize - 1].clone(),
        }
    }

    pub(crate) fn region(&self, slot: u32, slots: u32) -> Region {
        let end = (slot + 1 < slots).then(|| self.start(slot + 1, slots));
        Region::new(&self.start(slot, slots), end.as_deref())
    }

    /// A point of the partition that a hash picks. In a hash volume the hash spreads it over that partition.
    pub(crate) fn point_for(&self, hash: u128, slots: u32) -> String {
        let slot = (hash % u128::from(slots)) as u32;
        if self.scheme() == Scheme::Range {
            return self.start(slot, slots);
        }
        let (first, last) = self.region(slot, slots).hashes();
        Point::of_hash(first + ((hash >> 64) % (u128::from(last - first) + 1)) as u64).text()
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
            let owns = |other| layout.region(other, 3).contains(key.as_bytes());
            assert!((0..3).all(|other| owns(other) == (other == slot)));
        }
        assert_eq!(layout.slots_of(&Span::new(Some("g"), Some("p")), 3), 1..2);
        assert_eq!(layout.slots_of(&Span::new(Some("f"), Some("pa")), 3), 0..3);
    }

    #[test]
    fn the_regions_of_equal_shares_end_just_where_their_hashes_do() {
        for slots in [1, 2, 3, 7, 1000, 99_991] {
            let splits = (1..slots).map(|slot| Layout::Hash.start(slot, slots)).collect();
            let listed = Layout::divided(Scheme::Hash, splits);
            assert_eq!(listed.check(slots), Ok(()));
            for slot in 0..slots {
                let (first, last) = listed.region(slot, slots).hashes();
                assert_eq!([first, last].map(|hash| slot_of_hash(hash, slots)), [slot; 2]);
                let point = Layout::Hash.point_for(u128::MAX / 3 - u128::from(slot), slots);
                let picked = (u128::MAX / 3 - u128::from(slot)) % u128::from(slots);
                assert_eq!(listed.slot_at(point.as_bytes(), slots), picked as u32);
            }
        }
    }
}
