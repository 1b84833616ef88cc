//! The clock by which a partition's leases end, and its keys expire.
//!
//! *Lease time* is the partition clock plus a fixed origin, so no wall clock can shorten or lengthen a
//! lease. The origin is chosen so that lease time equals the wall clock at one logged entry: the first
//! that concerns a lock or an expiry and carries a partition clock. The leases of format version 1, whose ends are
//! wall-clock times, thereby keep the time that they had left, with no record rewritten.

use std::io;
use std::time::{Duration, Instant};

use raftstore::Command;
use serde::{Deserialize, Serialize};

use super::records;
use super::storage::Storage;
use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;
use crate::store::Table;

/// The key of the clock's record in the ledger's table.
const KEY: &str = "lease clock";

/// The replicated state of the clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    /// The lease time at which the partition clock read zero.
    origin: Timestamp,
    /// The lease time of the last entry that concerned a lock or an expiry.
    last: Timestamp,
}

versioned!(Record, "clock of a partition's leases", 1);

/// The lease time of one entry.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moment {
    pub(super) at: Timestamp,
    /// The entry carries a partition clock, as all do but those of format version 1.
    pub(super) is_timed: bool,
}

impl Moment {
    /// Whether a lease with this end has run out. The partition clock is rounded down, so a lease lasts
    /// through its last millisecond.
    pub(super) fn is_past(self, end: Timestamp) -> bool {
        if self.is_timed { end < self.at } else { end <= self.at }
    }
}

/// A partition's lease clock.
pub(super) struct LeaseClock {
    /// `None` until the origin has been chosen.
    record: Option<Record>,
    /// When this replica applied or loaded that record. Only estimates depend on it.
    seen: Instant,
}

impl LeaseClock {
    pub(super) fn load(storage: &dyn Storage) -> io::Result<Self> {
        Ok(Self { record: records::load(storage, Table::Ledger, KEY)?, seen: Instant::now() })
    }

    /// The moment of an entry.
    pub(super) fn at(&self, entry: &Command) -> Moment {
        match entry.elapsed() {
            Duration::ZERO => Moment { at: Timestamp::of(entry.time()), is_timed: false },
            elapsed => Moment { at: self.origin(entry).after(elapsed), is_timed: true },
        }
    }

    /// Moves the clock on to an entry that concerns a lock or an expiry.
    pub(super) fn advance(&mut self, storage: &mut dyn Storage, entry: &Command) -> Moment {
        let now = self.at(entry);
        if now.is_timed {
            let record = Record { origin: self.origin(entry), last: now.at };
            records::save(storage, Table::Ledger, KEY, &record);
            *self = Self { record: Some(record), seen: Instant::now() };
        }
        now
    }

    /// The clock's origin, or the one that this entry would give it.
    fn origin(&self, entry: &Command) -> Timestamp {
        let chosen = || Timestamp::of(entry.time()).before(entry.elapsed());
        self.record.map_or_else(chosen, |record| record.origin)
    }

    /// The moment of the last applied entry that concerned a lock or an expiry. A read may treat a lease as over
    /// only if it had ended by this moment, since nothing expires except by the log.
    pub(super) fn applied(&self) -> Moment {
        Moment { at: self.record.map(|record| record.last).unwrap_or_default(), is_timed: true }
    }

    /// Estimates the present lease time from this node's own clock, to tell how long a lease has left.
    pub(super) fn estimate(&self) -> Timestamp {
        self.record.map_or_else(Timestamp::now, |record| record.last.after(self.seen.elapsed()))
    }

    /// The reading of the partition clock at which a lease with this end is over. With no origin yet it
    /// is zero, so that a tick is due at once.
    pub(super) fn wake_for(&self, end: Timestamp) -> Duration {
        let past_the_end = end.after(Duration::from_millis(1));
        self.record.map(|record| past_the_end.since(record.origin)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::format::assert_pinned;

    #[test]
    fn the_bytes_are_pinned() {
        assert_pinned(Record { origin: Timestamp(7), last: Timestamp(300) }, b"\x01\x07\xac\x02");
    }
}
