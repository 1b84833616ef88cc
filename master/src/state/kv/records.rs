//! The formats of the records that a partition stores, which are the same on both engines.

use std::io;

use raftstore::{Bytes, Index};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Version;
use super::storage::Storage;
use super::version::Counter;
use crate::base::format::{self, Format, FormatError, versioned};
use crate::base::timestamp::Timestamp;
use crate::state::usage::Usage;
use crate::store::{Applied, Table};

/// The partition's bookkeeping, which is stored as one record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Ledger {
    /// The source of the versions of keys and the tokens of locks.
    pub(super) versions: Counter,
    /// The index of the last command that changed a key, or may have changed a lock or a sequence.
    pub(super) changed_at: Index,
}

versioned!(Ledger, "ledger of a partition", 1);

/// The start of a key's record, which the value follows. Its size is fixed, so the bytes of keys and
/// values can be worked out from the bytes and the number of records.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Header {
    #[serde(with = "postcard::fixint::le")]
    version: u64,
    #[serde(with = "postcard::fixint::le")]
    value_bytes: u32,
}

versioned!(Header, "record of a key", 1);

const HEADER_BYTES: usize = 13;

/// Encodes a key's record: the header, and then the value.
pub(super) fn record(Version(version): Version, value: &[u8]) -> Bytes {
    let header = Header { version, value_bytes: value.len() as u32 };
    let mut record = format::encode_into(&header, Vec::with_capacity(HEADER_BYTES + value.len()));
    record.extend_from_slice(value);
    record.into()
}

/// Converts the size of a partition's records to its usage, which leaves their headers out.
pub(super) fn usage(Applied { index, extent }: Applied) -> Usage {
    Usage { index, bytes: extent.bytes.saturating_sub(extent.records * HEADER_BYTES as u64) }
}

/// What the [head](Storage::head) of a key's record tells, with no need to read the whole value.
#[derive(Debug, PartialEq)]
pub(super) struct Summary<'a> {
    pub(super) version: Version,
    pub(super) value_bytes: usize,
    /// As much of the value as the head has.
    pub(super) start: &'a [u8],
}

impl<'a> Summary<'a> {
    pub(super) fn of(head: &'a [u8]) -> io::Result<Self> {
        let (header, start) = head.split_at(HEADER_BYTES.min(head.len()));
        let Header { version, value_bytes } = format::decode(header)?;
        Ok(Self { version: Version(version), value_bytes: value_bytes as usize, start })
    }

    /// Returns the whole value. It reads the storage only if the head lacks some of the value.
    pub(super) fn value(&self, storage: &dyn Storage, key: &[u8]) -> io::Result<Vec<u8>> {
        if self.start.len() == self.value_bytes {
            return Ok(self.start.to_vec());
        }
        self.read_value(storage, key).map(Vec::from)
    }

    /// Like [`value`](Self::value), but with no copy. `head` must be the head that this summary came
    /// from.
    pub(super) fn shared_value(
        &self,
        head: &Bytes,
        storage: &dyn Storage,
        key: &[u8],
    ) -> io::Result<Bytes> {
        if self.start.len() == self.value_bytes {
            return Ok(head.slice(HEADER_BYTES..));
        }
        self.read_value(storage, key)
    }

    fn read_value(&self, storage: &dyn Storage, key: &[u8]) -> io::Result<Bytes> {
        let record = storage.get(Table::Keys, key)?.unwrap_or_default();
        if record.len() != HEADER_BYTES + self.value_bytes {
            return Err(FormatError::malformed::<Header>("its length is wrong").into());
        }
        Ok(record.slice(HEADER_BYTES..))
    }
}

/// The record of a lock, which is stored under the lock's name.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Lease {
    pub(super) owner: String,
    pub(super) token: Version,
    /// When the lease runs out, in [lease time](super::lease_clock).
    pub(super) end: Timestamp,
}

versioned!(Lease, "record of a lock", 1);

versioned!(Counter, "record of a sequence", 1);

pub(super) fn load<T: Format + DeserializeOwned>(
    storage: &dyn Storage,
    table: Table,
    key: &str,
) -> io::Result<Option<T>> {
    Ok(storage.get(table, key.as_bytes())?.as_deref().map(format::decode).transpose()?)
}

pub(super) fn save(
    storage: &mut dyn Storage,
    table: Table,
    key: &str,
    it: &(impl Format + Serialize),
) {
    storage.set(table, key.as_bytes(), Some(format::encode(it).into()));
}

/// Converts a stored key or name to a string. Bytes that are not UTF-8 mean that the record is damaged.
pub(super) fn text(key: &[u8]) -> io::Result<String> {
    Ok(String::from_utf8(key.to_vec()).map_err(FormatError::malformed::<Header>)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::format::assert_pinned;
    use crate::store::HEAD_BYTES;

    #[test]
    fn the_bytes_are_pinned() {
        assert_pinned(Ledger { versions: Counter(9), changed_at: Index(4) }, b"\x01\x09\x04");
        assert_eq!(record(Version(9), b"vv"), b"\x01\x09\0\0\0\0\0\0\0\x02\0\0\0vv"[..]);
        let lease = Lease { owner: "me".into(), token: Version(9), end: Timestamp(300) };
        assert_pinned(lease, b"\x01\x02me\x09\xac\x02");
        assert_pinned(Counter(7), b"\x01\x07");
        use Table::{Keys, Locks, LocksByExpiry, Sequences};
        let tables = [Table::Ledger, Keys, Locks, LocksByExpiry, Sequences];
        assert_eq!(tables.map(|table| table as u8), [16, 17, 18, 19, 20]);
    }

    #[test]
    fn the_head_of_the_largest_record_holds_its_summary() {
        let version = Version((1 << 53) - 1);
        let record = record(version, &vec![0; raftstore::MAX_BYTES]);
        let summary = Summary::of(&record[..HEAD_BYTES]).unwrap();
        assert_eq!((summary.version, summary.value_bytes), (version, raftstore::MAX_BYTES));
    }
}
