//! Locks with leases. Time comes from the log, so every replica sees a lease end at the same entry.
//!
//! A lease that has run out counts as absent, even while its record exists. A second table orders the
//! leases by their ends. The machine asks to be woken at the first end in that table, and the tick that
//! the leader then logs clears the expired records.

use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use raftstore::{Bytes, Command};

use super::lease_clock::{LeaseClock, Moment};
use super::records::{self, Lease};
use super::storage::Storage;
use super::{Holder, Reply, Version};
use crate::base::timestamp::Timestamp;
use crate::store::{Direction, Table};

/// How many expired leases are cleared when a new lock is taken. It is more than one, so that they go
/// faster than they come even where no tick is logged, as in format version 1. All replicas must agree
/// on it.
const CLEARED_PER_NEW_LOCK: usize = 4;
/// How many expired leases one tick clears. All replicas must agree on it.
const CLEARED_PER_TICK: usize = 1000;

/// What a partition keeps in memory of its locks.
pub(super) struct Locks {
    clock: LeaseClock,
    /// A time before which no stored lease ends, or `None` if none is stored. Only a tick makes it exact.
    /// Finding the first end after every change would step over the store's marks of removed leases.
    first_end: Option<Timestamp>,
}

impl Locks {
    pub(super) fn load(storage: &dyn Storage) -> io::Result<Self> {
        Ok(Self {
            clock: LeaseClock::load(storage)?,
            first_end: first_end(storage, Some(Timestamp(0)))?,
        })
    }

    pub(super) fn clock(&self) -> &LeaseClock {
        &self.clock
    }

    /// The reading of the partition clock at which the first lease may be over.
    pub(super) fn next_wake(&self) -> Option<Duration> {
        self.first_end.map(|end| self.clock.wake_for(end))
    }

    /// Takes or renews a lock, unless another owner holds it.
    ///
    /// `token` chooses the lease's token. For a renewal it is passed the current one. It is passed `None`
    /// when the lock is free, even if the same owner held it last.
    pub(super) fn acquire(
        &mut self,
        storage: &mut dyn Storage,
        entry: &Command,
        (name, owner): (&str, &str),
        length: Duration,
        token: impl FnOnce(Option<Version>) -> Option<Version>,
    ) -> io::Result<Reply> {
        let (now, old) = (self.clock.advance(storage, entry), load(storage, name)?);
        let old_end = old.as_ref().map(|lease| lease.end);
        let token = match old.filter(|lease| !now.is_past(lease.end)) {
            Some(lease) if lease.owner != owner => return Ok(held(lease, now.at)),
            renewed => token(renewed.map(|lease| lease.token)),
        };
        let Some(token) = token else {
            return Ok(Reply::Exhausted);
        };
        match old_end {
            Some(end) => remove(storage, name.as_bytes(), end),
            None => self.clear_expired(storage, now, CLEARED_PER_NEW_LOCK)?,
        }
        let lease = Lease { owner: owner.to_owned(), token, end: now.at.after(length) };
        store(storage, name, &lease);
        self.first_end = self.first_end.filter(|first| *first < lease.end).or(Some(lease.end));
        Ok(held(lease, now.at))
    }

    /// Frees a lock, if `owner` holds it.
    pub(super) fn release(
        &mut self,
        storage: &mut dyn Storage,
        entry: &Command,
        (name, owner): (&str, &str),
    ) -> io::Result<Reply> {
        let now = self.clock.advance(storage, entry);
        Ok(match load(storage, name)?.filter(|lease| !now.is_past(lease.end)) {
            None => Reply::NotHeld,
            Some(lease) if lease.owner != owner => held(lease, now.at),
            Some(lease) => {
                remove(storage, name.as_bytes(), lease.end);
                Reply::Done
            }
        })
    }

    /// Runs `load`, which may [`store`] any leases, at the moment of `entry`.
    pub(super) fn restore<T>(
        &mut self,
        storage: &mut dyn Storage,
        entry: &Command,
        load: impl FnOnce(&mut dyn Storage, Moment) -> io::Result<T>,
    ) -> io::Result<T> {
        let now = self.clock.advance(storage, entry);
        let result = load(storage, now)?;
        self.first_end = first_end(storage, Some(Timestamp(0)))?;
        Ok(result)
    }

    /// Clears expired leases, and says whether any lease was stored.
    pub(super) fn tick(&mut self, storage: &mut dyn Storage, tick: &Command) -> io::Result<bool> {
        // Replicas may hold different bounds, so what a tick does must follow from the exact end.
        self.first_end = first_end(storage, self.first_end)?;
        if self.first_end.is_none() {
            return Ok(false);
        }
        let now = self.clock.advance(storage, tick);
        self.clear_expired(storage, now, CLEARED_PER_TICK)?;
        self.first_end = first_end(storage, self.first_end)?;
        Ok(true)
    }

    /// Whether the last [`tick`](Self::tick) has left leases that have ended.
    pub(super) fn has_ended_leases(&self) -> bool {
        self.first_end.is_some_and(|end| self.clock.applied().is_past(end))
    }

    /// Removes up to `most` of the leases that ended before `now`, earliest first.
    fn clear_expired(&self, storage: &mut dyn Storage, now: Moment, most: usize) -> io::Result<()> {
        let Some(first) = self.first_end.filter(|first| *first < now.at) else { return Ok(()) };
        let ([first, past], mut expired) =
            ([first, now.at].map(|it| by_expiry(it, &[])), Vec::new());
        storage.walk(
            Table::LocksByExpiry,
            &first[..]..&past,
            Direction::Forward,
            &mut |key, _| {
                expired.push(key.to_vec());
                Ok(if expired.len() < most {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                })
            },
        )?;
        for (end, name) in expired.iter().filter_map(|key| key.split_first_chunk()) {
            remove(storage, name, Timestamp(u64::from_be_bytes(*end)));
        }
        Ok(())
    }

    /// Answers a query for a lock's holder.
    pub(super) fn show(&self, storage: &dyn Storage, name: &str) -> io::Result<Reply> {
        let lease = load(storage, name)?.filter(|lease| !self.clock.applied().is_past(lease.end));
        Ok(lease.map_or(Reply::NotHeld, |lease| held(lease, self.clock.estimate())))
    }
}

/// Writes a lease to both tables. The lock must have no record, or its old entry in the table of ends
/// would remain.
pub(super) fn store(storage: &mut dyn Storage, name: &str, lease: &Lease) {
    records::save(storage, Table::Locks, name, lease);
    storage.set(Table::LocksByExpiry, &by_expiry(lease.end, name.as_bytes()), Some(Bytes::new()));
}

/// Removes a lock's record, if it has one.
pub(super) fn discard(storage: &mut dyn Storage, name: &str) -> io::Result<()> {
    load(storage, name)?.into_iter().for_each(|lease| remove(storage, name.as_bytes(), lease.end));
    Ok(())
}

/// The token with which a lock is held, unless it is free at this moment.
pub(super) fn token(storage: &dyn Storage, name: &str, now: Moment) -> io::Result<Option<Version>> {
    Ok(load(storage, name)?.filter(|lease| !now.is_past(lease.end)).map(|lease| lease.token))
}

fn load(storage: &dyn Storage, name: &str) -> io::Result<Option<Lease>> {
    records::load(storage, Table::Locks, name)
}

fn held(lease: Lease, now: Timestamp) -> Reply {
    Reply::Held(Holder { left: lease.end.since(now), owner: lease.owner, token: lease.token })
}

/// A lease's key in the table of ends. The end comes first and is big-endian, so keys sort by time.
fn by_expiry(end: Timestamp, name: &[u8]) -> Vec<u8> {
    [&end.0.to_be_bytes(), name].concat()
}

fn remove(storage: &mut dyn Storage, name: &[u8], end: Timestamp) {
    storage.set(Table::Locks, name, None);
    storage.set(Table::LocksByExpiry, &by_expiry(end, name), None);
}

/// The earliest end of a stored lease, given a time before which none ends.
fn first_end(storage: &dyn Storage, bound: Option<Timestamp>) -> io::Result<Option<Timestamp>> {
    let Some(bound) = bound else { return Ok(None) };
    let (start, mut first) = (by_expiry(bound, &[]), None);
    storage.walk(
        Table::LocksByExpiry,
        &start[..]..&[u8::MAX],
        Direction::Forward,
        &mut |key, _| {
            first = key.first_chunk().map(|end| Timestamp(u64::from_be_bytes(*end)));
            Ok(ControlFlow::Break(()))
        },
    )?;
    Ok(first)
}
