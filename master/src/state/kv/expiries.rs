//! When keys expire. An expiry is a record apart from its key's, so renewing it rewrites no value.
//!
//! A key exists until a tick deletes it, so no read or condition depends on the time.

use std::io;

use serde::{Deserialize, Serialize};

use super::ends::Ends;
use super::records;
use super::storage::Storage;
use crate::base::format::{self, versioned};
use crate::base::timestamp::Timestamp;
use crate::store::Table;

/// When a key expires, in [lease time](super::lease_clock).
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Expiry(Timestamp);

versioned!(Expiry, "expiry of a key", 1);

pub(super) fn decode(record: &[u8]) -> io::Result<Timestamp> {
    Ok(format::decode::<Expiry>(record)?.0)
}

/// A partition's expiries. While it has none, these calls read nothing.
pub(super) struct Expiries {
    pub(super) ends: Ends,
}

impl Expiries {
    pub(super) fn load(storage: &dyn Storage) -> io::Result<Self> {
        Ok(Self { ends: Ends::load(storage, Table::KeysByExpiry)? })
    }

    pub(super) fn are_unused(&self) -> bool {
        self.ends.first().is_none()
    }

    pub(super) fn get(&self, storage: &dyn Storage, key: &str) -> io::Result<Option<Timestamp>> {
        if self.are_unused() {
            return Ok(None);
        }
        Ok(records::load(storage, Table::Expiries, key)?.map(|Expiry(end)| end))
    }

    /// Sets a key's expiry, or with `None` clears it.
    pub(super) fn set(
        &mut self,
        storage: &mut dyn Storage,
        key: &str,
        end: Option<Timestamp>,
    ) -> io::Result<()> {
        if let Some(old) = self.get(storage, key)? {
            self.remove(storage, key, old);
        }
        if let Some(end) = end {
            records::save(storage, Table::Expiries, key, &Expiry(end));
            self.ends.add(storage, key, end);
        }
        Ok(())
    }

    /// Clears an expiry whose time is known.
    pub(super) fn remove(&self, storage: &mut dyn Storage, key: &str, end: Timestamp) {
        storage.set(Table::Expiries, key.as_bytes(), None);
        self.ends.remove(storage, key, end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        format::assert_pinned(Expiry(Timestamp(300)), b"\x01\xac\x02");
    }
}
