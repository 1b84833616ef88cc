//! Locks with leases, timed by the log so that every replica sees one end at the same command.
//!
//! A lease that has run out counts as none. Its record is found again through a table in order of
//! expiry, and each new lock clears a few, so abandoned locks do not pile up.

use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use raftstore::Bytes;

use super::records::{self, Lease};
use super::storage::Storage;
use super::{Holder, Reply, Version};
use crate::store::{Direction, Table};
use crate::timestamp::Timestamp;

/// More than one, so that they go faster than they come. Replicas must agree on it.
const CLEARED_PER_NEW_LOCK: usize = 4;

pub(super) fn show(storage: &dyn Storage, name: &str, now: Timestamp) -> io::Result<Reply> {
    let lease = load(storage, name)?.filter(|lease| now < lease.end);
    Ok(lease.map_or(Reply::NotHeld, |lease| held(lease, now)))
}

/// `token` is given the token that a renewal has, and none for any other holder: the last owner too.
pub(super) fn acquire(
    storage: &mut dyn Storage,
    (name, owner): (&str, &str),
    length: Duration,
    now: Timestamp,
    token: impl FnOnce(Option<Version>) -> Option<Version>,
) -> io::Result<Reply> {
    let old = load(storage, name)?;
    let old_end = old.as_ref().map(|lease| lease.end);
    let token = match old.filter(|lease| now < lease.end) {
        Some(lease) if lease.owner != owner => return Ok(held(lease, now)),
        renewed => token(renewed.map(|lease| lease.token)),
    };
    let Some(token) = token else {
        return Ok(Reply::Exhausted);
    };
    match old_end {
        Some(end) => remove(storage, name.as_bytes(), end),
        None => clear_expired(storage, now)?,
    }
    let lease = Lease { owner: owner.to_owned(), token, end: now.after(length) };
    store(storage, name, &lease);
    Ok(held(lease, now))
}

/// The lock must have no record.
pub(super) fn store(storage: &mut dyn Storage, name: &str, lease: &Lease) {
    records::save(storage, Table::Locks, name, lease);
    storage.set(Table::LocksByExpiry, &by_expiry(lease.end, name.as_bytes()), Some(Bytes::new()));
}

pub(super) fn release(
    storage: &mut dyn Storage,
    (name, owner): (&str, &str),
    now: Timestamp,
) -> io::Result<Reply> {
    Ok(match load(storage, name)?.filter(|lease| now < lease.end) {
        None => Reply::NotHeld,
        Some(lease) if lease.owner != owner => held(lease, now),
        Some(lease) => {
            remove(storage, name.as_bytes(), lease.end);
            Reply::Done
        }
    })
}

fn load(storage: &dyn Storage, name: &str) -> io::Result<Option<Lease>> {
    records::load(storage, Table::Locks, name)
}

fn held(lease: Lease, now: Timestamp) -> Reply {
    Reply::Held(Holder { left: lease.end.since(now), owner: lease.owner, token: lease.token })
}

fn by_expiry(end: Timestamp, name: &[u8]) -> Vec<u8> {
    [&end.0.to_be_bytes(), name].concat()
}

fn remove(storage: &mut dyn Storage, name: &[u8], end: Timestamp) {
    storage.set(Table::Locks, name, None);
    storage.set(Table::LocksByExpiry, &by_expiry(end, name), None);
}

fn clear_expired(storage: &mut dyn Storage, now: Timestamp) -> io::Result<()> {
    let (past, mut expired) = (by_expiry(now, &[]), Vec::new());
    storage.walk(Table::LocksByExpiry, &[][..]..&past, Direction::Forward, &mut |key, _| {
        expired.push(key.to_vec());
        let has_room = expired.len() < CLEARED_PER_NEW_LOCK;
        Ok(if has_room { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })?;
    for (end, name) in expired.iter().filter_map(|key| key.split_first_chunk()) {
        remove(storage, name, Timestamp(u64::from_be_bytes(*end)));
    }
    Ok(())
}
