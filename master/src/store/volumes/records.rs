//! How records are laid out in the tree.
//!
//! A key is the id of a space (6 bytes, big-endian), a table's number, and the record's own key. So a
//! space is one range of keys. Space 0 holds the [directory](super::directory).

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::base::format::{self, versioned};
use crate::store::Table;

/// How much of the start of any value can be read without the rest.
pub(crate) const HEAD_BYTES: usize = 16;
/// A key's value that is longer than this lies apart from its record, so that neither a scan of keys
/// nor an overwrite has to read it.
const LONG_BYTES: usize = 16 << 10;
/// The tree holds a key of up to 20 bytes inline, and is markedly slower with longer ones. So the id of a
/// space is short. Ids are the tree's sequence numbers, which last 44 years at 100,000 batches a second.
pub(super) const SPACE_BYTES: usize = 6;

/// A record's full key. A short one lies within the nodes of a map, where it is quick to compare.
pub(super) type Key = SmallVec<[u8; 32]>;

/// Names one life of a partition's data on this node. A partition that is restored, or that leaves and
/// comes back, gets a new one, and so can never see what is left of its earlier records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct SpaceId(pub(super) u64);

impl SpaceId {
    pub(super) const DIRECTORY: Self = Self(0);

    /// The space that a full key lies in.
    pub(super) fn of(key: &[u8]) -> Self {
        Self(key.iter().take(SPACE_BYTES).fold(0, |id, &byte| id << 8 | u64::from(byte)))
    }

    /// The id as far from the last as this one is from the first. Annexes have such ids.
    pub(super) fn mirrored(self) -> Self {
        Self((1 << (8 * SPACE_BYTES)) - 1 - self.0)
    }

    /// The key that the record with this full key would have in this space.
    pub(super) fn moved(self, key: &[u8]) -> Key {
        self.key(&[&key[SPACE_BYTES..]])
    }

    /// Builds a full key from the parts that follow the id.
    pub(super) fn key(self, parts: &[&[u8]]) -> Key {
        let mut key = Key::from_slice(&self.0.to_be_bytes()[size_of::<u64>() - SPACE_BYTES..]);
        parts.iter().for_each(|part| key.extend_from_slice(part));
        key
    }

    pub(super) fn record(self, table: Table, key: &[u8]) -> Key {
        self.key(&[&[table as u8], key])
    }

    pub(super) fn table(self, table: Table) -> Range<Key> {
        self.record(table, &[])..self.key(&[&[table as u8 + 1]])
    }

    /// The keys of this space from those that start with `first` on.
    pub(super) fn from(self, first: &[u8]) -> Range<Key> {
        self.key(&[first])..Self(self.0 + 1).key(&[])
    }
}

/// The key under which the long value of the record with this full key lies.
pub(super) fn long_value_key(record: &[u8]) -> Key {
    SpaceId::of(record).record(Table::LongValues, &record[SPACE_BYTES + 1..])
}

/// A record's value in the tree.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Stored<'a> {
    Whole(#[serde(with = "serde_bytes")] &'a [u8]),
    /// The value has this length and starts with these bytes. It lies whole in [`Table::LongValues`].
    Long(u32, #[serde(with = "serde_bytes")] &'a [u8]),
}

versioned!(Stored<'_>, "value in the store", 2);

impl<'a> Stored<'a> {
    /// Chooses how a value is stored under a full key.
    pub(super) fn new(key: &[u8], value: &'a [u8]) -> Self {
        match key[SPACE_BYTES] == Table::Keys as u8 && value.len() > LONG_BYTES {
            true => Self::Long(value.len() as u32, &value[..HEAD_BYTES]),
            false => Self::Whole(value),
        }
    }

    pub(super) fn decode(bytes: &'a [u8]) -> io::Result<Self> {
        Ok(format::decode(bytes)?)
    }

    /// The whole of a short value, or the start of a long one.
    pub(super) fn head(&self) -> &'a [u8] {
        let (Self::Whole(head) | Self::Long(_, head)) = self;
        head
    }

    pub(super) fn value_bytes(&self) -> usize {
        match self {
            Self::Whole(value) => value.len(),
            Self::Long(length, _) => *length as usize,
        }
    }

    pub(super) fn is_long(&self) -> bool {
        matches!(self, Self::Long(..))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        format::assert_pinned(Stored::Whole(b"abc"), b"\x02\x00\x03abc");
        format::assert_pinned(Stored::Long(3, b"ab"), b"\x02\x01\x03\x02ab");
        let key = SpaceId(258).record(Table::Keys, b"key");
        assert_eq!(*key, *b"\0\0\0\0\x01\x02\x11key");
        assert_eq!(*long_value_key(&key), *b"\0\0\0\0\x01\x02\x03key");
        assert_eq!(*SpaceId(258).mirrored().moved(&key), *b"\xff\xff\xff\xff\xfe\xfd\x11key");
    }
}
