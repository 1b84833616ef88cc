//! Keeps the reply to each command that has a request id, so that a repeat is answered and not applied.
//!
//! The replies are stored records, so on disk their number costs no memory. The partition clock is
//! divided into *periods* of two minutes, and a reply's key is its period followed by an [`IdHash`]. A
//! repeat is looked for in the present period and the five before, so it is recognised for 10 to 12
//! minutes. A tick removes each earlier period as a whole. Nearly every id is new, so each period has an
//! [`IdFilter`], which says so without a lookup.
//!
//! A reply names no key, so a hand-over gives the taker every reply that a repeat may still ask for.

use std::collections::BTreeMap;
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
use crate::store::{Period, Table};

// These constants decide what commands and ticks do, so all replicas must agree on them.
const PROMISED_SECONDS: u64 = 10 * 60;
/// The store rewrites a period's replies while it lasts, so it should be short. But each is one more place to look.
const PERIOD_SECONDS: u64 = 2 * 60;
/// The most that a partition keeps on disk, and in memory. No volume's capacity bounds its replies.
const MAX_ON_DISK: Amount = Amount { records: 100_000_000, bytes: 1 << 30 };
const MAX_IN_MEMORY: Amount = Amount { records: 2_000_000, bytes: 128 << 20 };

/// The longest key that the store handles at full speed. It has room for 72 bits of an id's hash. Should
/// two ids ever share those, their fingerprints differ, and the second request is refused.
const KEY_BYTES: usize = size_of::<Period>() + NAME_BYTES;

/// The key of the partition's [`Amounts`] in the ledger's table.
const AMOUNTS_KEY: &str = "kept replies";

/// A number of kept replies, and the bytes of their records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Amount {
    records: u64,
    bytes: u64,
}

impl Amount {
    fn plus(self, other: Self) -> Self {
        Self { records: self.records + other.records, bytes: self.bytes + other.bytes }
    }

    fn is_below(self, limit: Self) -> bool {
        self.records < limit.records && self.bytes < limit.bytes
    }
}

/// The periods that have not been removed, in order.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Amounts(Vec<(Period, Amount)>);

versioned!(Amounts, "amounts of kept replies", 1);

fn period_of(entry: &Command) -> Period {
    Period((entry.elapsed().as_secs() / PERIOD_SECONDS) as u32)
}

/// The earliest period whose replies still count during this one.
fn first_valid(now: Period) -> Period {
    Period(now.0.saturating_sub((PROMISED_SECONDS / PERIOD_SECONDS) as u32))
}

/// The second of the partition clock from which a period's replies no longer count.
fn expiry(period: Period) -> u64 {
    (u64::from(period.0) + 1) * PERIOD_SECONDS + PROMISED_SECONDS
}

fn key(period: Period, id: IdHash) -> [u8; KEY_BYTES] {
    let mut key = [0; KEY_BYTES];
    let (prefix, rest) = key.split_at_mut(size_of::<Period>());
    prefix.copy_from_slice(&period.prefix());
    rest.copy_from_slice(&id.name());
    key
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
    /// Converts a stored record, unless its promise has run out by `elapsed`. The key starts with its table's number.
    pub(super) fn of(key: &[u8], record: &[u8], elapsed: Duration) -> io::Result<Option<Self>> {
        let (Some(period), Some(&name)) = (Period::of_record(key), key.last_chunk()) else {
            return Ok(None);
        };
        let (kept, now) = (format::decode::<Kept>(record)?, elapsed.as_secs());
        let until = kept.promised_until.unwrap_or(expiry(period));
        let seconds_left = until.checked_sub(now).map(|left| left.min(PROMISED_SECONDS));
        Ok(seconds_left.map(|seconds_left| Self { name, seconds_left, record: record.to_vec() }))
    }
}

/// What a partition holds in memory of its kept replies.
pub(super) struct KeptReplies {
    periods: BTreeMap<Period, Summary>,
    /// The amounts differ from those in the storage.
    has_changed: bool,
}

/// What is known of a period's replies without a lookup.
struct Summary {
    amount: Amount,
    /// A period that began before the machine was loaded has none.
    filter: Option<IdFilter>,
}

impl KeptReplies {
    pub(super) fn load(storage: &dyn Storage) -> io::Result<Self> {
        let Amounts(stored) =
            records::load(storage, Table::Ledger, AMOUNTS_KEY)?.unwrap_or_default();
        let periods = stored.into_iter().map(|(it, amount)| (it, Summary { amount, filter: None }));
        Ok(Self { periods: periods.collect(), has_changed: false })
    }

    /// The record of an id, with its period, if that still counts.
    fn find(
        &self,
        storage: &dyn Storage,
        id: IdHash,
        now: Period,
    ) -> io::Result<Option<(Period, Bytes)>> {
        for (&period, Summary { filter, .. }) in self.periods.range(first_valid(now)..) {
            if filter.as_ref().is_none_or(|filter| filter.may_hold(id))
                && let Some(record) = storage.get(Table::KeptReplies, &key(period, id))?
            {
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
        let Some((_, record)) = self.find(storage, id, period_of(command))? else {
            let limit = if storage.space().is_some() { MAX_ON_DISK } else { MAX_IN_MEMORY };
            let amount =
                self.periods.values().fold(Amount::default(), |sum, it| sum.plus(it.amount));
            return Ok(if amount.is_below(limit) { Ok(None) } else { Err(Reply::TooManyIds) });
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
        self.insert(storage, id, period_of(command), &kept);
    }

    /// Keeps the outcomes of a request, in place of those that were kept before.
    pub(super) fn keep_outcomes(
        &mut self,
        storage: &mut dyn Storage,
        KeyedRequest { id, hash }: KeyedRequest,
        command: &Command,
        outcomes: &KeptOutcomes,
    ) -> io::Result<()> {
        let (id, now, reply) = (IdHash::of(id), period_of(command), &format::encode(outcomes));
        let (fingerprint, promised_until) = (fingerprint(id, &hash), None);
        let kept = Kept { fingerprint, reply, has_outcomes: true, promised_until };
        // A record keeps its key, by which a copy that is under way may be about to read it.
        let period = self.take(storage, id, now)?.map_or(now, |(period, _)| period);
        self.insert(storage, id, period, &kept);
        Ok(())
    }

    /// Keeps another partition's reply, joined with what this one has under the same id.
    pub(super) fn adopt(
        &mut self,
        storage: &mut dyn Storage,
        handed: HandedReply,
        command: &Command,
    ) -> io::Result<()> {
        let (id, now) = (IdHash::named(handed.name), period_of(command));
        let mut promised_until = command.elapsed().as_secs() + 1 + handed.seconds_left;
        let (mut kept, found, joined): (Kept, _, _);
        (kept, found) = (format::decode(&handed.record)?, self.take(storage, id, now)?);
        if let Some((period, record)) = &found {
            let own: Kept = format::decode(record)?;
            promised_until = promised_until.max(own.promised_until.unwrap_or(expiry(*period)));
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
            storage.set(Table::KeptReplies, &key(*period, id), None);
            let Summary { amount, .. } = self.summary(*period);
            amount.records -= 1;
            amount.bytes -= record.len() as u64;
        }
        Ok(found)
    }

    fn insert(&mut self, storage: &mut dyn Storage, id: IdHash, period: Period, kept: &Kept) {
        let (record, Summary { amount, filter }) = (format::encode(kept), self.summary(period));
        *amount = amount.plus(Amount { records: 1, bytes: record.len() as u64 });
        filter.iter_mut().for_each(|filter| filter.insert(id, storage.space()));
        storage.set(Table::KeptReplies, &key(period, id), Some(record.into()));
    }

    /// The summary of a period that is about to change. A new period is expected to be like the last.
    fn summary(&mut self, period: Period) -> &mut Summary {
        self.has_changed = true;
        let expected = self.periods.last_key_value().map_or(0, |(_, last)| last.amount.records);
        self.periods.entry(period).or_insert_with(|| Summary {
            amount: Amount::default(),
            filter: Some(IdFilter::expecting(expected as usize)),
        })
    }

    /// The reading of the partition clock at which the first period is to be removed.
    pub(super) fn next_wake(&self) -> Option<Duration> {
        self.periods.first_key_value().map(|(&first, _)| Duration::from_secs(expiry(first)))
    }

    /// Removes the periods that no longer count.
    pub(super) fn tick(&mut self, storage: &mut dyn Storage, tick: &Command) {
        for (period, _) in self.periods.extract_if(..first_valid(period_of(tick)), |_, _| true) {
            storage.remove_period(period);
            self.has_changed = true;
        }
        self.save(storage);
    }

    /// Stores the amounts if they have changed. This must follow the last [`keep`](Self::keep) of a batch.
    pub(super) fn save(&mut self, storage: &mut dyn Storage) {
        if mem::take(&mut self.has_changed) {
            let amounts = Amounts(self.periods.iter().map(|(&it, own)| (it, own.amount)).collect());
            let record = (!self.periods.is_empty()).then(|| format::encode(&amounts).into());
            storage.set(Table::Ledger, AMOUNTS_KEY.as_bytes(), record);
        }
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
        let amounts = Amounts(vec![(Period(7), Amount { records: 2, bytes: 3 })]);
        format::assert_pinned(amounts, b"\x01\x01\x07\x02\x03");
        format::assert_pinned(
            Kept { fingerprint: 7, reply: b"ab", has_outcomes: true, promised_until: Some(9) },
            b"\x01\x07\0\0\0\0\0\0\0\x02ab\x01\x01\x09",
        );
        assert_eq!(
            key(Period(2), IdHash(0x010203040506070809 << 56)),
            *b"\0\0\0\x02\x01\x02\x03\x04\x05\x06\x07\x08\x09"
        );
    }
}
