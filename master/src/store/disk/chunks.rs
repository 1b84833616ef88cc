//! How a record is laid out in sled.
//!
//! Sled rewrites a whole leaf to change one key, so a long value is cut into chunks that lie apart
//! from the records. Removing chunks loads them, and one batch may drop any number of long values.
//! So the batch only leaves a note of each, and the chunks are swept up after it.

use std::io;

use raftstore::Bytes;
use serde::{Deserialize, Serialize};

use super::Tree;
use super::footprint::Footprint;
use crate::base::format::{self, FormatError, versioned};

pub(super) const CHUNK_BYTES: usize = 16 << 10;
/// How much of the start of any value can be read without its chunks.
pub(crate) const HEAD_BYTES: usize = 16;

/// The first byte of a sled key.
#[derive(Clone, Copy)]
pub(super) enum Area {
    Records = 1,
    Chunks = 2,
    /// Notes of chunks to sweep. Each holds, under a record's key, an earlier form of the record that
    /// had more chunks.
    Notes = 3,
}

impl Area {
    pub(super) fn key(self, key: &[u8]) -> Vec<u8> {
        [&[self as u8], key].concat()
    }
}

/// A value in sled.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Stored<'a> {
    Whole(#[serde(with = "serde_bytes")] &'a [u8]),
    /// The value has this length and starts with these bytes. It is in chunks, each of them `Whole`.
    Chunked(u32, #[serde(with = "serde_bytes")] &'a [u8]),
}

versioned!(Stored<'_>, "value in the store", 1);

impl Stored<'_> {
    fn chunks(&self) -> u32 {
        match self {
            Self::Whole(_) => 0,
            Self::Chunked(length, _) => length.div_ceil(CHUNK_BYTES as u32),
        }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Whole(value) => value.len(),
            Self::Chunked(length, _) => *length as usize,
        }
    }
}

/// The suffix has a fixed length, so the chunks of two keys never collide.
fn chunk_key(key: &[u8], number: u32) -> Vec<u8> {
    [&[Area::Chunks as u8], key, &number.to_be_bytes()].concat()
}

/// The whole of a short value, or the start of a long one.
pub(super) fn head(stored: &[u8]) -> io::Result<&[u8]> {
    let (Stored::Whole(head) | Stored::Chunked(_, head)) = format::decode(stored)?;
    Ok(head)
}

pub(super) fn assemble(tree: &Tree, key: &[u8], stored: &[u8]) -> io::Result<Bytes> {
    let chunks = match format::decode(stored)? {
        Stored::Whole(value) => return Ok(Bytes::copy_from_slice(value)),
        chunked => chunked.chunks(),
    };
    let mut value = Vec::new();
    for number in 0..chunks {
        match tree.get(chunk_key(key, number))?.as_deref().map(format::decode).transpose()? {
            Some(Stored::Whole(bytes)) => value.extend_from_slice(bytes),
            _ => return Err(FormatError::malformed::<Stored>("a chunk is missing").into()),
        }
    }
    Ok(value.into())
}

/// Changes to records that are made all or not at all.
pub(in crate::store) struct Batch<'t> {
    tree: &'t Tree,
    writes: sled::Batch,
    removed: Vec<Vec<u8>>,
    footprint: Footprint,
    pub(super) leaves_notes: bool,
}

impl<'t> Batch<'t> {
    pub(super) fn new(tree: &'t Tree) -> Self {
        let (writes, removed, footprint) = Default::default();
        Self { tree, writes, removed, footprint, leaves_notes: false }
    }

    /// Gives the length of the value that is replaced. A key may be set once, and `None` removes it.
    pub(in crate::store) fn set(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> io::Result<Option<usize>> {
        let record = Area::Records.key(key);
        let old_bytes = self.tree.get(&record)?;
        let old: Option<Stored> = old_bytes.as_deref().map(format::decode).transpose()?;
        let new = value.map(|value| self.cut(key, value));
        if let Some(old) = &old
            && old.chunks() > new.as_ref().map_or(0, Stored::chunks)
        {
            self.writes.insert(Area::Notes.key(key), format::encode(old));
            self.leaves_notes = true;
        }
        let [old_size, new_size] =
            [&old, &new].map(|stored| stored.as_ref().map_or(0, |it| key.len() + it.bytes()));
        self.footprint.add(Footprint::of_change(old_size, new_size));
        match new {
            Some(new) => self.writes.insert(record, format::encode(&new)),
            None if old.is_none() => {}
            None => {
                self.writes.remove(&record[..]);
                self.removed.push(record);
            }
        }
        Ok(old.as_ref().map(Stored::bytes))
    }

    /// Adds the value's chunks, if it needs any, and returns its record.
    fn cut<'a>(&mut self, key: &[u8], value: &'a [u8]) -> Stored<'a> {
        if value.len() <= CHUNK_BYTES {
            return Stored::Whole(value);
        }
        for (chunk, number) in value.chunks(CHUNK_BYTES).zip(0..) {
            self.writes.insert(chunk_key(key, number), format::encode(&Stored::Whole(chunk)));
        }
        Stored::Chunked(value.len() as u32, &value[..HEAD_BYTES])
    }

    pub(super) fn apply(self) -> io::Result<Footprint> {
        self.tree.apply_batch(self.writes)?;
        // A batch keeps the leaves that it has emptied. This changes no key, and drops them.
        for key in self.removed {
            _ = self.tree.compare_and_swap(key, None::<&[u8]>, None::<&[u8]>)?;
        }
        Ok(self.footprint)
    }
}

/// Removes the chunks that a record no longer uses, and then the note of them.
pub(super) fn sweep(tree: &Tree, key: &[u8]) -> io::Result<Footprint> {
    let chunks = |area: Area| -> io::Result<u32> {
        let stored = tree.get(area.key(key))?;
        Ok(stored.as_deref().map(format::decode::<Stored>).transpose()?.map_or(0, |it| it.chunks()))
    };
    let unused = chunks(Area::Records)?..chunks(Area::Notes)?;
    for number in unused.clone() {
        tree.remove(chunk_key(key, number))?;
    }
    tree.remove(Area::Notes.key(key))?;
    Ok(Footprint::of_change(key.len() + unused.len() * CHUNK_BYTES, 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_in_sled_are_pinned() {
        format::assert_pinned(Stored::Whole(b"abc"), b"\x01\x00\x03abc");
        format::assert_pinned(Stored::Chunked(3, b"ab"), b"\x01\x01\x03\x02ab");
        assert_eq!(Area::Records.key(b"key"), b"\x01key");
        assert_eq!(chunk_key(b"key", 2), b"\x02key\0\0\0\x02");
        assert_eq!(Area::Notes.key(b"key"), b"\x03key");
    }
}
