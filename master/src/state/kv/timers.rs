//! All that a partition stores which ends by its lease clock.

use std::io;
use std::time::Duration;

use super::expiries::Expiries;
use super::lease_clock::LeaseClock;
use super::locks::Locks;
use super::storage::Storage;

/// The lease clock, and what a partition keeps in memory of the leases, queues and expiries that it times.
pub(super) struct Timers {
    pub(super) clock: LeaseClock,
    pub(super) locks: Locks,
    pub(super) expiries: Expiries,
}

impl Timers {
    pub(super) fn load(storage: &dyn Storage) -> io::Result<Self> {
        Ok(Self {
            clock: LeaseClock::load(storage)?,
            locks: Locks::load(storage)?,
            expiries: Expiries::load(storage)?,
        })
    }

    /// The reading of the partition clock at which the first of them may be over.
    pub(super) fn next_wake(&self) -> Option<Duration> {
        let ends =
            [self.locks.ends.first(), self.locks.queues.first_end(), self.expiries.ends.first()];
        ends.into_iter().flatten().min().map(|end| self.clock.wake_for(end))
    }
}
