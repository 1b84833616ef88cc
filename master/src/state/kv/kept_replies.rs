//! Keeps the reply to each command that has a request id, so that a repeat is answered and not applied.
//!
//! The replies are ordinary records, so on disk their number costs no memory. The partition clock is
//! divided into *periods* of ten minutes, and a reply's key is its period followed by an [`IdHash`]. A
//! repeat is looked for in the present period and the one before, so it is recognised for 10 to 20
//! minutes. Earlier periods are one range of keys, which ticks remove bit by bit. Nearly every id is new,
//! so each period has an [`IdFilter`], which says so without a lookup.
//!
//! A reply names no key, so a hand-over gives the taker every reply that a repeat may still ask for.

use std::ops::ControlFlow;
use std::time::Duration;
use std::{io, mem};

use raftstore::{Bytes, Command, RequestId};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::id_filter::{IdFilter, IdHash, NAME_BYTES};
use super::kept_outcomes::KeptOutcomes;
use super::storage::Storage;
use super::{KeyedRequest, Reply, records};
use crate::base::format::{self, versioned};
use crate::store::{Direction, Table};

// These constants decide what commands and ticks do, so all replicas must agree on them.
const PERIOD_SECONDS: u64 = 10 * 60;
/// The most that one tick removes.
const TICK: Amount = Amount { records: 10_000, bytes: 16 << 20 };
/// The most that a partition keeps on disk, and in memory. No volume's capacity bounds its replies.
const MAX_ON_DISK: Amount = Amount { records: 100_000_000, bytes: 1 << 30 };
const MAX_IN_MEMORY: Amount = Amount { records: 2_000_000, bytes: 128 << 20 };

/// The removal of a period's replies is spread over this time. All partitions of a volume reach the end of a period
/// together, and to remove its replies at once would leave the store no time for writes.
const SWEEP: Duration = Duration::from_secs(PERIOD_SECONDS / 10 * 9);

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

    /// The reading of the partition clock from which the period's replies no longer count.
    fn expiry(self) -> Duration {
        Duration::from_secs((u64::from(self.0) + 2) * PERIOD_SECONDS)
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
    /// id.
    #[serde(with = "postcard::fixint::le")]
    fingerprint: u64,
    #[serde(with = "serde_bytes")]
    reply: &'a [u8],
    /// Whether `reply` holds [`KeptOutcomes`], and not a [`Reply`].
    has_outcomes: bool,
    /// For a reply from another partition, the second of this one's clock until which it was promised. Without
    /// it, each hand-over would give the reply a new life.
    promised_until: Option<u64>,
}

versioned!(Kept<'_>, "kept reply", 1);

/// A kept reply on its way to another partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HandedReply {
    name: [u8; NAME_BYTES],
    seconds_left: u64,
    #[serde(with = "serde_bytes")]
    record: Vec<u8>,
}

impl HandedReply {
    /// Converts a stored record, unless its promise has run out by `elapsed`.
    pub(super) fn of(key: &[u8], record: &[u8], elapsed: Duration) -> io::Result<Option<Self>> {
        let (Some(period), Some(&name)) = (Period::of_key(key), key.last_chunk()) else {
            return Ok(None);
        };
        let (kept, now) = (format::decode::<Kept>(record)?, elapsed.as_secs());
        let until = kept.promised_until.unwrap_or(period.expiry().as_secs());
        let seconds_left = until.checked_sub(now).map(|left| left.min(PERIOD_SECONDS));
        Ok(seconds_left.map(|seconds_left| Self { name, seconds_left, record: record.to_vec() }))
    }
}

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

    /// The record of an id, with its period, if that still counts.
    fn find(
        &self,
        storage: &dyn Storage,
        id: IdHash,
        now: Period,
    ) -> io::Result<Option<(Period, Bytes)>> {
        let periods = (now.first_valid().0..=now.0).map(Period);
        for period in periods.filter(|&period| self.may_hold(period, id)) {
            if let Some(record) = storage.get(Table::KeptReplies, &period.key(id))? {
                return Ok(Some((period, record)));
            }
        }
        Ok(None)
    }

    /// Returns what was kept for a command that is a repeat, which has the same id and the same `action`. The
    /// error is the reply for a reuse of an id, or for a command whose reply could not be kept.
    pub(super) fn answer(
        &self,
        storage: &dyn Storage,
        (id, action): (RequestId, &[u8]),
        command: &Command,
    ) -> io::Result<Result<Option<Bytes>, Reply>> {
        let id = IdHash::of(id);
        let Some((_, record)) = self.find(storage, id, Period::of(command))? else {
            let limit = if storage.space().is_some() { MAX_ON_DISK } else { MAX_IN_MEMORY };
            return Ok(if self.amount.is_below(limit) { Ok(None) } else { Err(Reply::TooManyIds) });
        };
        let kept: Kept = format::decode(&record)?;
        let is_repeat = kept.fingerprint == fingerprint(id, action);
        Ok(if is_repeat { Ok(Some(record.slice_ref(kept.reply))) } else { Err(Reply::IdReused) })
    }

    /// Keeps the reply to a command whose id is new.
    pub(super) fn keep(
        &mut self,
        storage: &mut dyn Storage,
        (id, action): (RequestId, &[u8]),
        command: &Command,
        reply: &[u8],
    ) {
        let (id, has_outcomes, promised_until) = (IdHash::of(id), false, None);
        let kept =
            Kept { fingerprint: fingerprint(id, action), reply, has_outcomes, promised_until };
        self.insert(storage, id, Period::of(command), &kept);
    }

    /// Keeps the outcomes of a request, in place of those that were kept before.
    pub(super) fn keep_outcomes(
        &mut self,
        storage: &mut dyn Storage,
        KeyedRequest { id, hash }: KeyedRequest,
        command: &Command,
        outcomes: &KeptOutcomes,
    ) -> io::Result<()> {
        let (id, now, reply) = (IdHash::of(id), Period::of(command), &format::encode(outcomes));
        let (fingerprint, promised_until) = (fingerprint(id, &hash), None);
        let kept = Kept { fingerprint, reply, has_outcomes: true, promised_until };
        match self.take(storage, id, now)? {
            // The record keeps its key, by which a copy that is under way may be about to read it.
            Some((period, _)) => self.store(storage, id, period, &kept),
            None => self.insert(storage, id, now, &kept),
        }
        Ok(())
    }

    /// Keeps another partition's reply, joined with what this one has under the same id.
    pub(super) fn adopt(
        &mut self,
        storage: &mut dyn Storage,
        handed: HandedReply,
        command: &Command,
    ) -> io::Result<()> {
        let (id, now) = (IdHash::named(handed.name), Period::of(command));
        let mut promised_until = command.elapsed().as_secs() + 1 + handed.seconds_left;
        let (mut kept, found, joined): (Kept, _, _);
        (kept, found) = (format::decode(&handed.record)?, self.take(storage, id, now)?);
        if let Some((period, record)) = &found {
            let own: Kept = format::decode(record)?;
            promised_until =
                promised_until.max(own.promised_until.unwrap_or(period.expiry().as_secs()));
            if own.has_outcomes && own.fingerprint == kept.fingerprint {
                let mut outcomes: KeptOutcomes = format::decode(own.reply)?;
                outcomes.join(format::decode(kept.reply)?);
                joined = format::encode(&outcomes);
                kept.reply = &joined;
            }
        }
        self.insert(storage, id, now, &Kept { promised_until: Some(promised_until), ..kept });
        Ok(())
    }

    /// Removes and returns what [`find`](Self::find) finds.
    fn take(
        &mut self,
        storage: &mut dyn Storage,
        id: IdHash,
        now: Period,
    ) -> io::Result<Option<(Period, Bytes)>> {
        let found = self.find(storage, id, now)?;
        if let Some((period, record)) = &found {
            storage.set(Table::KeptReplies, &period.key(id), None);
            self.amount.records -= 1;
            self.amount.bytes -= record.len() as u64;
        }
        Ok(found)
    }

    fn store(&mut self, storage: &mut dyn Storage, id: IdHash, period: Period, kept: &Kept) {
        let record = format::encode(kept);
        self.amount.add(&record);
        storage.set(Table::KeptReplies, &period.key(id), Some(record.into()));
    }

    /// Stores a record in the present period, and notes it there.
    fn insert(&mut self, storage: &mut dyn Storage, id: IdHash, period: Period, kept: &Kept) {
        self.store(storage, id, period, kept);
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

    /// The reading of the partition clock at which the first replies are to be removed. Hashes are evenly spread, so
    /// the first that is left says how far the [`SWEEP`] has come.
    pub(super) fn next_wake(&self) -> Option<Duration> {
        let hash = self.floor.as_ref()?.get(size_of::<Period>()..)?.first_chunk();
        let swept = hash.map_or(0, |&hash| u16::from_be_bytes(hash));
        Some(self.first_period()?.expiry() + SWEEP * swept.into() / (1 << u16::BITS))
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
            Kept { fingerprint: 7, reply: b"ab", has_outcomes: true, promised_until: Some(9) },
            b"\x01\x07\0\0\0\0\0\0\0\x02ab\x01\x01\x09",
        );
        assert_eq!(
            Period(2).key(IdHash(0x010203040506070809 << 56)),
            *b"\0\0\0\x02\x01\x02\x03\x04\x05\x06\x07\x08\x09"
        );
    }
}
