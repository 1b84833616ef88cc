//! Locks with leases. Time comes from the log, so every replica sees a lease end at the same entry.
//!
//! A lease that has run out counts as absent, even while its record exists. The machine asks to be woken
//! at the first end, and the tick that the leader then logs clears the expired records. Those who wait for
//! a lock are in its [`queue`](super::queue).

use std::io;
use std::time::Duration;

use super::ends::Ends;
use super::lease_clock::Moment;
use super::queue::Queues;
use super::records::{self, Lease};
use super::storage::Storage;
use super::{Holder, Reply, Ticket, Version, Waiter};
use crate::base::timestamp::Timestamp;
use crate::store::Table;

/// How many expired leases are cleared when a new lock is taken. It is more than one, so that they go
/// faster than they come even where no tick is logged, as in format version 1. All replicas must agree
/// on it.
const CLEARED_PER_NEW_LOCK: usize = 4;

/// What a partition keeps in memory of its locks.
pub(super) struct Locks {
    pub(super) ends: Ends,
    pub(super) queues: Queues,
}

/// A request to take or renew a lock.
#[derive(Clone, Copy)]
pub(super) struct Bid<'a> {
    pub(super) name: &'a str,
    pub(super) owner: &'a str,
    pub(super) lease: Duration,
    /// With this, the bid takes a place in the queue if it is refused.
    pub(super) waiter: Option<Waiter>,
}

impl Locks {
    pub(super) fn load(storage: &dyn Storage) -> io::Result<Self> {
        Ok(Self {
            ends: Ends::load(storage, Table::LocksByExpiry)?,
            queues: Queues::load(storage)?,
        })
    }

    /// Takes or renews a lock, unless another owner holds it or is next in its queue.
    ///
    /// `token` chooses the lease's token, or the reply that refuses it. For a renewal it is passed the current
    /// one. It is passed `None` when the lock is free, even if the same owner held it last.
    pub(super) fn acquire(
        &mut self,
        storage: &mut dyn Storage,
        Bid { name, owner, lease, waiter }: Bid,
        now: Moment,
        token: impl FnOnce(Option<Version>) -> Result<Version, Reply>,
    ) -> io::Result<Reply> {
        let (old, mut queue) = (load(storage, name)?, self.queues.get(storage, name, now.at)?);
        let old_end = old.as_ref().map(|lease| lease.end);
        let running = old.filter(|lease| !now.is_past(lease.end));
        waiter.into_iter().for_each(|waiter| queue.hear_from(waiter, now.at));
        if !running.as_ref().map_or_else(|| queue.admits(waiter), |lease| lease.owner == owner) {
            let holder = running.map(|lease| holder(lease, now.at));
            let Some(Waiter { ticket, .. }) = waiter else {
                return Ok(holder.map_or(Reply::Queued(None), Reply::Held));
            };
            let has_place = queue.join(ticket, now.at);
            self.queues.set(storage, name, &queue);
            return Ok(if has_place { Reply::Queued(holder) } else { Reply::QueueFull });
        }
        let token = match token(running.as_ref().map(|lease| lease.token)) {
            Ok(token) => token,
            Err(refusal) => return Ok(refusal),
        };
        queue.grant(waiter, running.is_some(), now.at);
        self.queues.set(storage, name, &queue);
        match old_end {
            Some(end) => self.remove(storage, name, end),
            None => self.clear_expired(storage, now, CLEARED_PER_NEW_LOCK)?,
        }
        let lease = Lease { owner: owner.to_owned(), token, end: now.at.after(lease) };
        self.insert(storage, name, &lease);
        Ok(Reply::Held(holder(lease, now.at)))
    }

    /// Frees a lock, if `owner` holds it, and with this `token` if there is one.
    pub(super) fn release(
        &mut self,
        storage: &mut dyn Storage,
        (name, owner): (&str, &str),
        token: Option<Version>,
        now: Moment,
    ) -> io::Result<Reply> {
        Ok(match running(storage, name, now)? {
            None => Reply::NotHeld,
            Some(lease) if lease.owner != owner => Reply::Held(holder(lease, now.at)),
            Some(lease) if token.is_some_and(|token| token != lease.token) => Reply::WrongToken,
            Some(lease) => {
                self.remove(storage, name, lease.end);
                let mut queue = self.queues.get(storage, name, now.at)?;
                if queue.forget_taker() {
                    self.queues.set(storage, name, &queue);
                }
                Reply::Done
            }
        })
    }

    /// Takes a waiter out of the queue. If it had just taken the lock, nobody has heard so, and the lock is freed.
    pub(super) fn leave(
        &mut self,
        storage: &mut dyn Storage,
        name: &str,
        ticket: Ticket,
        now: Moment,
    ) -> io::Result<Reply> {
        let mut queue = self.queues.get(storage, name, now.at)?;
        if queue.leave(ticket) {
            self.set(storage, name, None)?;
        }
        self.queues.set(storage, name, &queue);
        Ok(Reply::Done)
    }

    /// Replaces a lock's record, or with `None` removes it.
    pub(super) fn set(
        &mut self,
        storage: &mut dyn Storage,
        name: &str,
        lease: Option<&Lease>,
    ) -> io::Result<()> {
        load(storage, name)?.into_iter().for_each(|old| self.remove(storage, name, old.end));
        lease.into_iter().for_each(|lease| self.insert(storage, name, lease));
        Ok(())
    }

    /// Removes up to `most` of the leases that ended before `now`, earliest first.
    pub(super) fn clear_expired(
        &self,
        storage: &mut dyn Storage,
        now: Moment,
        most: usize,
    ) -> io::Result<()> {
        for (end, name) in self.ends.before(storage, now.at, most)? {
            self.remove(storage, &name, end);
        }
        Ok(())
    }

    fn insert(&mut self, storage: &mut dyn Storage, name: &str, lease: &Lease) {
        records::save(storage, Table::Locks, name, lease);
        self.ends.add(storage, name, lease.end);
    }

    fn remove(&self, storage: &mut dyn Storage, name: &str, end: Timestamp) {
        storage.set(Table::Locks, name.as_bytes(), None);
        self.ends.remove(storage, name, end);
    }
}

/// A lock's lease, unless the lock is free at this moment.
pub(super) fn running(storage: &dyn Storage, name: &str, now: Moment) -> io::Result<Option<Lease>> {
    Ok(load(storage, name)?.filter(|lease| !now.is_past(lease.end)))
}

/// The token with which a lock is held, unless it is free at this moment.
pub(super) fn token(storage: &dyn Storage, name: &str, now: Moment) -> io::Result<Option<Version>> {
    Ok(running(storage, name, now)?.map(|lease| lease.token))
}

pub(super) fn holder(lease: Lease, now: Timestamp) -> Holder {
    Holder { left: lease.end.since(now), owner: lease.owner, token: lease.token }
}

fn load(storage: &dyn Storage, name: &str) -> io::Result<Option<Lease>> {
    records::load(storage, Table::Locks, name)
}
