//! Keeps the reply to each command that has a request id, so that a repeat is answered and not applied.
//!
//! The replies are ordinary records, so on disk their number costs no memory. The partition clock is
//! divided into *periods* of ten minutes, and a reply's key is its period followed by an [`IdHash`]. A
//! repeat is looked for in the present period and the one before, so it is recognised for 10 to 20
//! minutes. Earlier periods are one range of keys, which ticks remove bit by bit. Nearly every id is new,
//! so each period has an [`IdFilter`], which says so without a lookup.

use std::ops::ControlFlow;
use std::time::Duration;
use std::{io, mem};

use raftstore::{Bytes, Command, RequestId};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::id_filter::{IdFilter, IdHash, NAME_BYTES};
use super::storage::Storage;
use super::{Reply, records};
use crate::base::format::{self, versioned};
use crate::store::{Direction, Table};

// These constants decide what commands and ticks do, so all replicas must agree on them.
const PERIOD_SECONDS: u64 = 10 * 60;
/// The most that one tick removes.
const TICK: Amount = Amount { records: 10_000, bytes: 16 << 20 };
/// The most that a partition keeps on disk, and in memory. No volume's capacity bounds its replies.
const MAX_ON_DISK: Amount = Amount { records: 100_000_000, bytes: 1 << 30 };
const MAX_IN_MEMORY: Amount = Amount { records: 2_000_000, bytes: 128 << 20 };

/// The longest key that the store handles at full speed. It has room for 72 bits of an id's hash. Should
/// two ids ever share those, their fingerprints differ, and the second request is refused.
const KEY_BYTES: usize = size_of::<Period>() + NAME_BYTES;

/// The key of the partition's [`Amount`] in the ledger's table.
const AMOUNT_KEY: &str = "kept replies";

/// A number of kept replies, and the bytes of their records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Amount {
    records: u64,
    bytes: u64,
}

versioned!(Amount, "amount of kept replies", 1);

impl Amount {
    fn add(&mut self, record: &[u8]) {
        *self = Self { records: self.records + 1, bytes: self.bytes + record.len() as u64 };
    }

    fn is_below(self, limit: Self) -> bool {
        self.records < limit.records && self.bytes < limit.bytes
    }
}

/// The number of a period of the partition clock.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
struct Period(u32);

impl Period {
    fn of(entry: &Command) -> Self {
        Self((entry.elapsed().as_secs() / PERIOD_SECONDS) as u32)
    }

    fn of_key(key: &[u8]) -> Option<Self> {
        key.first_chunk().map(|period| Self(u32::from_be_bytes(*period)))
    }

    /// The earliest period whose replies still count during this one.
    fn first_valid(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    fn key(self, id: IdHash) -> [u8; KEY_BYTES] {
        let mut key = [0; KEY_BYTES];
        let (period, rest) = key.split_at_mut(size_of::<u32>());
        period.copy_from_slice(&self.0.to_be_bytes());
        rest.copy_from_slice(&id.name());
        key
    }
}

/// The record of one applied command.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Kept<'a> {
    /// A hash of the command's id and action, which tells a repeat from another request with the same
    /// id. It leaves the route epoch out, since a repeat may be routed by a later one.
    #[serde(with = "postcard::fixint::le")]
    fingerprint: u64,
    #[serde(with = "serde_bytes")]
    reply: &'a [u8],
}

versioned!(Kept<'_>, "kept reply", 1);

/// What a partition holds in memory of its kept replies.
pub(super) struct KeptReplies {
    /// A key below which the table has nothing, or `None` if the table is empty. Starting from there
    /// spares a walk the store's marks of the replies that have been removed.
    floor: Option<Vec<u8>>,
    amount: Amount,
    /// The amount that the storage has.
    saved: Amount,
    /// The last period that had replies when the table was loaded. No filter has the ids of those.
    last_unfiltered: Option<Period>,
    /// The filters of the later periods that have replies, in order.
    filters: Vec<(Period, IdFilter)>,
}

impl KeptReplies {
    pub(super) fn load(storage: &dyn Storage) -> io::Result<Self> {
        let amount = records::load(storage, Table::Ledger, AMOUNT_KEY)?.unwrap_or_default();
        let end = |direction| {
            let mut found = None;
            storage.walk(Table::KeptReplies, &[]..&[u8::MAX], direction, &mut |key, _| {
                found = Some(key.to_vec());
                Ok(ControlFlow::Break(()))
            })?;
            io::Result::Ok(found)
        };
        let last_unfiltered = end(Direction::Reverse)?.as_deref().and_then(Period::of_key);
        let floor = end(Direction::Forward)?;
        Ok(Self { floor, amount, saved: amount, last_unfiltered, filters: Vec::new() })
    }

    fn may_hold(&self, period: Period, id: IdHash) -> bool {
        Some(period) <= self.last_unfiltered
            || self.filters.iter().any(|(own, filter)| *own == period && filter.may_hold(id))
    }

    /// Returns the reply for a command that must not be applied: a repeat, a reuse of its id, or one
    /// whose reply could not be kept. A repeat has the same id and the same `action`.
    pub(super) fn answer(
        &self,
        storage: &dyn Storage,
        (id, action): (RequestId, &[u8]),
        command: &Command,
    ) -> io::Result<Option<Bytes>> {
        let (now, refusal) = (Period::of(command), |reply| Some(format::encode(&reply).into()));
        let (id, periods) = (IdHash::of(id), (now.first_valid().0..=now.0).map(Period));
        for period in periods.filter(|&period| self.may_hold(period, id)) {
            if let Some(record) = storage.get(Table::KeptReplies, &period.key(id))? {
                let kept: Kept = format::decode(&record)?;
                return Ok(match kept.fingerprint == fingerprint(id, action) {
                    true => Some(record.slice_ref(kept.reply)),
                    false => refusal(Reply::IdReused),
                });
            }
        }
        let limit = if storage.space().is_some() { MAX_ON_DISK } else { MAX_IN_MEMORY };
        Ok(if self.amount.is_below(limit) { None } else { refusal(Reply::TooManyIds) })
    }

    pub(super) fn keep(
        &mut self,
        storage: &mut dyn Storage,
        (id, action): (RequestId, &[u8]),
        command: &Command,
        reply: &[u8],
    ) {
        let (period, id) = (Period::of(command), IdHash::of(id));
        let record = format::encode(&Kept { fingerprint: fingerprint(id, action), reply });
        self.amount.add(&record);
        storage.set(Table::KeptReplies, &period.key(id), Some(record.into()));
        if Some(period) > self.last_unfiltered {
            if self.filters.last().is_none_or(|(last, _)| *last != period) {
                self.drop_filters_before(period.first_valid());
                self.filters.push((period, IdFilter::default()));
            }
            self.filters.last_mut().expect("it has been pushed").1.insert(id, storage.space());
        }
        if self.first_period().is_none_or(|first| first == period) {
            self.floor = Some(period.0.to_be_bytes().into());
        }
    }

    /// The reading of the partition clock from which the first replies no longer count.
    pub(super) fn next_wake(&self) -> Option<Duration> {
        let first = self.first_period()?;
        Some(Duration::from_secs((u64::from(first.0) + 2) * PERIOD_SECONDS))
    }

    /// Removes some of the replies that no longer count.
    pub(super) fn tick(&mut self, storage: &mut dyn Storage, tick: &Command) -> io::Result<()> {
        self.drop_filters_before(Period::of(tick).first_valid());
        let valid = Period::of(tick).first_valid().0.to_be_bytes();
        let Some(floor) = self.floor.take_if(|floor| floor[..] < valid[..]) else { return Ok(()) };
        let (mut keys, mut removed) = (Vec::new(), Amount::default());
        storage.walk(
            Table::KeptReplies,
            &floor..&[u8::MAX],
            Direction::Forward,
            &mut |key, record| {
                if key >= &valid[..] || !removed.is_below(TICK) {
                    self.floor = Some(key.to_vec());
                    return Ok(ControlFlow::Break(()));
                }
                removed.add(record);
                keys.push(key.to_vec());
                Ok(ControlFlow::Continue(()))
            },
        )?;
        keys.iter().for_each(|key| storage.set(Table::KeptReplies, key, None));
        self.amount.records -= removed.records;
        self.amount.bytes -= removed.bytes;
        self.save(storage);
        Ok(())
    }

    fn drop_filters_before(&mut self, first: Period) {
        self.filters.retain(|(period, _)| *period >= first);
    }

    /// Stores the amount if it has changed. This must follow the last [`keep`](Self::keep) of a batch.
    pub(super) fn save(&mut self, storage: &mut dyn Storage) {
        if mem::replace(&mut self.saved, self.amount) != self.amount {
            let record = (self.amount.records > 0).then(|| format::encode(&self.amount).into());
            storage.set(Table::Ledger, AMOUNT_KEY.as_bytes(), record);
        }
    }

    fn first_period(&self) -> Option<Period> {
        Period::of_key(self.floor.as_ref()?)
    }
}

fn fingerprint(id: IdHash, action: &[u8]) -> u64 {
    xxh3_64_with_seed(action, id.0 as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        format::assert_pinned(Amount { records: 2, bytes: 3 }, b"\x01\x02\x03");
        format::assert_pinned(
            Kept { fingerprint: 7, reply: b"ab" },
            b"\x01\x07\0\0\0\0\0\0\0\x02ab",
        );
        assert_eq!(
            Period(2).key(IdHash(0x010203040506070809 << 56)),
            *b"\0\0\0\x02\x01\x02\x03\x04\x05\x06\x07\x08\x09"
        );
    }
}
