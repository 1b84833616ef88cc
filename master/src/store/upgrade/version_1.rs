//! Reads a store of format version 1, in which one sled database held every partition.
//!
//! A record's key is `01`, the partition id (8 bytes, big-endian), a table's number and its own key. A
//! long value is cut into chunks, whose keys start with `02` and end with the chunk's number. Table 0
//! holds the applied index, and a partition without one is only leftovers. Table 2 holds *deferred*
//! changes, which count as made but have yet to reach their own tables.

use std::io;
use std::path::Path;

use itertools::Itertools;
use raftstore::{Bytes, PartitionId};
use serde::Deserialize;

use crate::base::format::{self, FormatError, versioned};
use crate::store::sled_folder::{self, LEAF_KEYS, Tree};
use crate::store::{Applied, Table};

const RECORDS: u8 = 1;
const CHUNKS: u8 = 2;
const DEFERRED_TABLE: u8 = 2;
const CHUNK_BYTES: u32 = 16 << 10;
/// How many keys are read at a time.
const PAGE_KEYS: usize = 256;

#[derive(Deserialize)]
enum Stored<'a> {
    Whole(#[serde(with = "serde_bytes")] &'a [u8]),
    /// The value's length and its first bytes. Each of its chunks is `Whole`.
    Chunked(u32, #[expect(dead_code)] &'a [u8]),
}

versioned!(Stored<'_>, "value in the store", 1);

/// A deferred change, where `None` is a removal.
#[derive(Deserialize)]
struct Deferred<'a>(#[serde(borrow, with = "serde_bytes")] Option<&'a [u8]>);

versioned!(Deferred<'_>, "deferred change", 1);

pub(super) struct OldStore(Tree);

impl OldStore {
    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        sled_folder::open(folder).map(Self)
    }

    /// The partitions that have data, in order of id.
    pub(super) fn partitions(&self) -> io::Result<Vec<(PartitionId, Applied)>> {
        let (mut partitions, mut next) = (Vec::new(), PartitionId(0));
        while let Some((key, stored)) = self.0.range(prefix(next)..).next().transpose()?
            && let [RECORDS, key @ ..] = &*key
            && let Some((id, rest)) = key.split_first_chunk()
        {
            let id = PartitionId(u64::from_be_bytes(*id));
            if rest == [Table::Applied as u8] {
                partitions.push((id, format::decode(&self.value(key, &stored)?)?));
            }
            next = PartitionId(id.0 + 1);
        }
        Ok(partitions)
    }

    /// Gives `change` the changes that build a partition's records from nothing. Each key starts with
    /// its table's number, and `None` is a removal.
    pub(super) fn replay(
        &self,
        partition: PartitionId,
        mut change: impl FnMut(&[u8], Option<Bytes>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut deferred = Vec::new();
        let prefix = prefix(partition);
        let mut start = [&prefix[..], &[Table::Receipts as u8]].concat();
        loop {
            let page = self.page(&start, &prefix)?;
            let Some((last, _)) = page.last() else { break };
            start = [&last[..], &[0]].concat();
            for (key, stored) in &page {
                let value = self.value(&key[1..], stored)?;
                match &key[prefix.len()..] {
                    [DEFERRED_TABLE, key @ ..] => deferred.push((key.to_vec(), value)),
                    key => change(key, Some(value))?,
                }
            }
        }
        deferred.iter().try_for_each(|(key, stored)| {
            let Deferred(value) = format::decode(stored)?;
            change(key, value.map(Bytes::copy_from_slice))
        })
    }

    /// Reads the next records from `start` on that have this prefix.
    fn page(
        &self,
        start: &[u8],
        prefix: &[u8],
    ) -> io::Result<Vec<(sled::InlineArray, sled::InlineArray)>> {
        let page: Vec<_> = (self.0.range(start..))
            .take_while(|found| found.as_ref().map_or(true, |(key, _)| key.starts_with(prefix)))
            .take(PAGE_KEYS)
            .try_collect()?;
        // A short-lived iterator never tells sled's cache of the leaves that it loads, so they would stay.
        for (key, _) in page.iter().step_by(LEAF_KEYS / 4).chain(page.last()) {
            self.0.get(key)?;
        }
        Ok(page)
    }

    /// The value of the record whose key, without its first byte, is `key`.
    fn value(&self, key: &[u8], stored: &[u8]) -> io::Result<Bytes> {
        let length = match format::decode(stored)? {
            Stored::Whole(value) => return Ok(Bytes::copy_from_slice(value)),
            Stored::Chunked(length, _) => length,
        };
        let mut value = Vec::new();
        for number in 0..length.div_ceil(CHUNK_BYTES) {
            let chunk = self.0.get([&[CHUNKS], key, &number.to_be_bytes()].concat())?;
            match chunk.as_deref().map(format::decode).transpose()? {
                Some(Stored::Whole(bytes)) => value.extend_from_slice(bytes),
                _ => return Err(FormatError::malformed::<Stored>("a chunk is missing").into()),
            }
        }
        Ok(value.into())
    }
}

fn prefix(partition: PartitionId) -> Vec<u8> {
    [&[RECORDS][..], &partition.0.to_be_bytes()].concat()
}
