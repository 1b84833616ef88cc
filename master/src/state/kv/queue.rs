//! The waiters for one lock, in the order in which they will get it.
//!
//! The partition never gives a lock to a waiter by itself. It only refuses everybody else while the first
//! waiter's place lasts, and a place lapses unless it is renewed. So a waiter that has gone holds nothing.
//!
//! The waiters on one node form a *line*. Only the first of a line asks again, and that renews all its places.

use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use raftstore_api::limits::MAX_WAITERS_PER_LOCK;
use serde::{Deserialize, Serialize};

use super::records;
use super::storage::Storage;
use crate::base::format::{self, versioned};
use crate::base::timestamp::Timestamp;
use crate::store::{Direction, Table};

// These constants decide what commands do, so all replicas must agree on them.
/// How long a place lasts.
pub(crate) const PLACE_TIME: Duration = Duration::from_secs(4);
/// A waiter that has taken the lock can give it back by leaving for at least this long, which spans an election.
pub(crate) const UNDO_TIME: Duration = Duration::from_secs(30);

/// Names a line, at random.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LineId(pub(crate) u64);

/// Names a waiter. The numbers of a line grow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(crate) line: LineId,
    pub(crate) number: u64,
}

/// What a request for a lock says of its waiter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Waiter {
    pub(crate) ticket: Ticket,
    /// Those before it in its line have gone.
    pub(crate) leads_line: bool,
    /// The lock is to be freed if the waiter leaves just after it has taken it.
    pub(crate) may_undo: bool,
}

/// A waiter's ticket, and when its place lapses.
type Place = (Ticket, Timestamp);

/// The record of a lock's waiters, which is stored under the lock's name unless it is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Queue {
    places: Vec<Place>,
    /// The waiter that has just taken the lock, if no other request has been told since that it holds it.
    taker: Option<Place>,
}

versioned!(Queue, "queue for a lock", 1);

impl Queue {
    /// Renews the places of a waiter's line, if the waiter leads it.
    pub(super) fn hear_from(&mut self, Waiter { ticket, leads_line, .. }: Waiter, now: Timestamp) {
        let is_renewed = |other: &Ticket| leads_line && other.line == ticket.line;
        self.places.retain(|(other, _)| !is_renewed(other) || other.number >= ticket.number);
        let renewed = self.places.iter_mut().filter(|(other, _)| is_renewed(other));
        renewed.for_each(|(_, end)| *end = now.after(PLACE_TIME));
    }

    /// Whether a free lock may be taken by this waiter, or with `None` by someone who does not wait.
    pub(super) fn admits(&self, waiter: Option<Waiter>) -> bool {
        self.places.first().is_none_or(|(first, _)| {
            waiter.is_some_and(|it| {
                *first == it.ticket || it.leads_line && first.line == it.ticket.line
            })
        })
    }

    /// Adds a waiter at the end, unless it has a place. Returns `false` if the queue is full.
    pub(super) fn join(&mut self, ticket: Ticket, now: Timestamp) -> bool {
        let has_place = self.places.iter().any(|(other, _)| *other == ticket);
        let joins = !has_place && self.places.len() < MAX_WAITERS_PER_LOCK;
        self.places.extend(joins.then(|| (ticket, now.after(PLACE_TIME))));
        has_place || joins
    }

    /// Notes that a request has taken the lock, or renewed it if it `was_held`.
    pub(super) fn grant(&mut self, waiter: Option<Waiter>, was_held: bool, now: Timestamp) {
        let was_taker = waiter.is_some_and(|it| self.leave(it.ticket));
        let taker = waiter.filter(|it| it.may_undo && (was_taker || !was_held));
        // Takers lapse together at multiples of the time, so that one sweep removes many.
        let periods = now.seconds() / UNDO_TIME.as_secs();
        let end = Timestamp::default().after(UNDO_TIME * (periods as u32 + 2));
        self.taker = taker.map(|it| (it.ticket, end));
    }

    /// Notes that the lock has been released, and returns whether that changes the queue.
    pub(super) fn forget_taker(&mut self) -> bool {
        self.taker.take().is_some()
    }

    /// Removes a waiter, and returns whether it had taken the lock.
    pub(super) fn leave(&mut self, ticket: Ticket) -> bool {
        self.places.retain(|(other, _)| *other != ticket);
        self.taker.take_if(|(taker, _)| *taker == ticket).is_some()
    }

    /// The same queue by another clock, which reads `to` when this one's reads `from`.
    pub(super) fn shifted(mut self, from: Timestamp, to: Timestamp) -> Self {
        let all = self.places.iter_mut().chain(&mut self.taker);
        all.for_each(|(_, end)| *end = to.after(end.since(from)));
        self
    }

    /// When the last place lapses, or `None` if the queue is empty.
    fn end(&self) -> Option<Timestamp> {
        self.places.iter().chain(&self.taker).map(|(_, end)| *end).max()
    }
}

/// A partition's queues. While it has none, these calls read nothing.
pub(super) struct Queues {
    /// A time before which no stored queue lapses altogether, or `None` if none is stored.
    first_end: Option<Timestamp>,
}

impl Queues {
    pub(super) fn load(storage: &dyn Storage) -> io::Result<Self> {
        Ok(Self { first_end: ends(storage)?.into_iter().map(|(end, _)| end).min() })
    }

    pub(super) fn first_end(&self) -> Option<Timestamp> {
        self.first_end
    }

    /// A lock's queue, without the places that have lapsed.
    pub(super) fn get(
        &self,
        storage: &dyn Storage,
        name: &str,
        now: Timestamp,
    ) -> io::Result<Queue> {
        let stored = self.first_end.map(|_| records::load(storage, Table::Queues, name));
        let mut queue: Queue = stored.transpose()?.flatten().unwrap_or_default();
        queue.places.retain(|(_, end)| *end >= now);
        queue.taker.take_if(|(_, end)| *end < now);
        Ok(queue)
    }

    pub(super) fn set(&mut self, storage: &mut dyn Storage, name: &str, queue: &Queue) {
        match queue.end() {
            Some(end) => {
                records::save(storage, Table::Queues, name, queue);
                self.first_end = Some(self.first_end.map_or(end, |first| first.min(end)));
            }
            None if self.first_end.is_some() => storage.set(Table::Queues, name.as_bytes(), None),
            None => {}
        }
    }

    /// Removes the queues whose places have all lapsed. Only a lock that has waiters, or has just been taken by one, has a queue.
    pub(super) fn clear_lapsed(
        &mut self,
        storage: &mut dyn Storage,
        now: Timestamp,
    ) -> io::Result<()> {
        if self.first_end.is_some_and(|first| first < now) {
            let (lapsed, live): (Vec<_>, _) = ends(storage)?.into_iter().partition(|it| it.0 < now);
            lapsed.iter().for_each(|(_, name)| storage.set(Table::Queues, name, None));
            self.first_end = live.into_iter().map(|(end, _)| end).min();
        }
        Ok(())
    }
}

/// The name of each stored queue, with its end.
fn ends(storage: &dyn Storage) -> io::Result<Vec<(Timestamp, Vec<u8>)>> {
    let mut all = Vec::new();
    storage.walk(Table::Queues, &[]..&[u8::MAX], Direction::Forward, &mut |name, record| {
        all.push((format::decode::<Queue>(record)?.end().unwrap_or_default(), name.to_vec()));
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let place = |number| (Ticket { line: LineId(7), number }, Timestamp(9));
        let queue = Queue { places: vec![place(2)], taker: Some(place(1)) };
        format::assert_pinned(queue, b"\x01\x01\x07\x02\x09\x01\x07\x01\x09");
    }
}
