//! A table that orders names by the times at which they end. Leases have one, and so do keys that expire.

use std::io;
use std::ops::ControlFlow;

use raftstore::Bytes;

use super::records;
use super::storage::Storage;
use crate::base::timestamp::Timestamp;
use crate::store::{Direction, Table};

/// What a partition keeps in memory of such a table.
pub(super) struct Ends {
    table: Table,
    /// A time before which nothing ends, or `None` if the table is empty. Only [`refresh`](Self::refresh) makes it
    /// exact. Finding the first end after every change would step over the store's marks of removed entries.
    first: Option<Timestamp>,
}

impl Ends {
    pub(super) fn load(storage: &dyn Storage, table: Table) -> io::Result<Self> {
        let mut ends = Self { table, first: Some(Timestamp(0)) };
        ends.refresh(storage).map(|()| ends)
    }

    /// Replicas may differ in this, so nothing that is replicated may depend on it unless it is exact.
    pub(super) fn first(&self) -> Option<Timestamp> {
        self.first
    }

    pub(super) fn refresh(&mut self, storage: &dyn Storage) -> io::Result<()> {
        self.first = self.before(storage, Timestamp(u64::MAX), 1)?.pop().map(|(end, _)| end);
        Ok(())
    }

    pub(super) fn add(&mut self, storage: &mut dyn Storage, name: &str, end: Timestamp) {
        storage.set(self.table, &key(end, name), Some(Bytes::new()));
        self.first = Some(self.first.map_or(end, |first| first.min(end)));
    }

    pub(super) fn remove(&self, storage: &mut dyn Storage, name: &str, end: Timestamp) {
        storage.set(self.table, &key(end, name), None);
    }

    /// Up to `most` of the names that end before `time`, earliest first.
    pub(super) fn before(
        &self,
        storage: &dyn Storage,
        time: Timestamp,
        most: usize,
    ) -> io::Result<Vec<(Timestamp, String)>> {
        let Some(first) = self.first.filter(|first| *first < time) else { return Ok(Vec::new()) };
        let ([start, end], mut found) = ([first, time].map(|it| key(it, "")), Vec::new());
        storage.walk(self.table, &start[..]..&end, Direction::Forward, &mut |key, _| {
            if let Some((end, name)) = key.split_first_chunk() {
                found.push((Timestamp(u64::from_be_bytes(*end)), records::text(name)?));
            }
            Ok(if found.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        Ok(found)
    }
}

/// The end comes first and is big-endian, so keys sort by time.
fn key(end: Timestamp, name: &str) -> Vec<u8> {
    [&end.0.to_be_bytes(), name.as_bytes()].concat()
}
