//! What a partition stores, whatever its engine.

use std::io;
use std::time::{Duration, SystemTime};

use raftstore::{Bytes, Index};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Version;
use super::storage::Storage;
use super::version::Counter;
use crate::format::{self, Format, FormatError};
use crate::store::{Extent, Table};

/// The partition's own accounts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Ledger {
    pub(super) versions: Counter,
    /// The keys, and the bytes of them and their values.
    pub(super) extent: Extent,
    /// The command that last changed the number of bytes.
    #[serde(with = "format::index")]
    pub(super) resized_at: Index,
}

impl Format for Ledger {
    const NAME: &'static str = "ledger of a partition";
    const VERSION: u8 = 1;
}

/// What is stored under a key.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record<'a> {
    pub(super) version: Version,
    #[serde(with = "serde_bytes")]
    pub(super) value: &'a [u8],
}

impl Format for Record<'_> {
    const NAME: &'static str = "record of a key";
    const VERSION: u8 = 1;
}

/// What the [head](Storage::head) of a [`Record`] tells.
#[derive(Debug, PartialEq)]
pub(super) struct Summary<'a> {
    pub(super) version: Version,
    pub(super) value_bytes: usize,
    /// As much of the value as the head has.
    start: &'a [u8],
}

impl<'a> Summary<'a> {
    pub(super) fn of(head: &'a [u8]) -> io::Result<Self> {
        let ((format, version, value_bytes), start) =
            postcard::take_from_bytes(head).map_err(FormatError::malformed::<Record>)?;
        format::check_version::<Record>(format)?;
        Ok(Self { version, value_bytes, start })
    }

    /// The whole value, which is read only if the head lacks some of it.
    pub(super) fn value(&self, storage: &dyn Storage, key: &[u8]) -> io::Result<Vec<u8>> {
        if self.start.len() == self.value_bytes {
            return Ok(self.start.to_vec());
        }
        let record = storage.get(Table::Keys, key)?.unwrap_or_default();
        Ok(format::decode::<Record>(&record)?.value.to_vec())
    }
}

/// Milliseconds since 1970, by a leader's clock.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(super) struct Moment(pub(super) u64);

impl Moment {
    pub(super) fn of(time: SystemTime) -> Self {
        Self(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64)
    }

    pub(super) fn after(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(wait.as_millis() as u64))
    }

    pub(super) fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// What is stored under a lock's name.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Lease {
    pub(super) owner: String,
    pub(super) token: Version,
    pub(super) end: Moment,
}

impl Format for Lease {
    const NAME: &'static str = "record of a lock";
    const VERSION: u8 = 1;
}

impl Format for Counter {
    const NAME: &'static str = "record of a sequence";
    const VERSION: u8 = 1;
}

pub(super) fn load<T: Format + DeserializeOwned>(
    storage: &dyn Storage,
    table: Table,
    key: &str,
) -> io::Result<Option<T>> {
    Ok(storage.get(table, key.as_bytes())?.as_deref().map(format::decode).transpose()?)
}

/// The bytes to store. They take no more memory than their length, since an engine may keep them.
pub(super) fn stored(record: &(impl Format + Serialize)) -> Bytes {
    format::encode(record).into_boxed_slice().into()
}

/// A key or a name that was stored.
pub(super) fn text(key: &[u8]) -> io::Result<String> {
    Ok(String::from_utf8(key.to_vec()).map_err(FormatError::malformed::<Record>)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::assert_pinned;
    use crate::store::HEAD_BYTES;

    #[test]
    fn the_bytes_are_pinned() {
        let extent = Extent { records: 2, bytes: 3 };
        let ledger = Ledger { versions: Counter(9), extent, resized_at: Index(4) };
        assert_pinned(ledger, b"\x01\x09\x02\x03\x04");
        assert_pinned(Record { version: Version(9), value: b"vv" }, b"\x01\x09\x02vv");
        let lease = Lease { owner: "me".into(), token: Version(9), end: Moment(300) };
        assert_pinned(lease, b"\x01\x02me\x09\xac\x02");
        assert_pinned(Counter(7), b"\x01\x07");
        use Table::{Keys, Locks, LocksByExpiry, Sequences};
        let tables = [Table::Ledger, Keys, Locks, LocksByExpiry, Sequences];
        assert_eq!(tables.map(|table| table as u8), [16, 17, 18, 19, 20]);
    }

    #[test]
    fn the_head_of_the_largest_record_holds_its_summary() {
        let version = Version((1 << 53) - 1);
        let record = stored(&Record { version, value: &vec![0; raftstore::MAX_BYTES] });
        let summary = Summary::of(&record[..HEAD_BYTES]).unwrap();
        assert_eq!((summary.version, summary.value_bytes), (version, raftstore::MAX_BYTES));
    }
}
