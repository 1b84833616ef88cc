//! Applying a retried command only once (thesis §6.3).
//!
//! A client that gets no answer may send its command again, and both copies may commit. So each
//! replica keeps a *receipt* with the reply to every command that has a request id, and answers a
//! repeat from the receipt without applying it. Before it applies a tick or a command, the runtime
//! calls [`RequestTable::expire`]. For a command it then calls [`RequestTable::admit`], and
//! [`RequestTable::record`] if it has applied one with an id.
//!
//! A request id needs no session, so a repeat that comes after its receipt has expired is applied
//! again. `sessions.rs` has the thesis's own scheme, which refuses such a repeat.
//!
//! The table is replicated state. It depends on nothing but the entries applied, so its limits are
//! constants, and changing one would make replicas of two releases disagree.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Command, Elapsed, Index, Label, RequestId, Timestamp};

/// How long a reply is kept, by the partition clock.
const LIFETIME_MILLISECONDS: u64 = 10 * 60 * 1000;
/// An idle partition drops its expired receipts at whole multiples of this, so that one tick drops
/// many.
const SWEEP_MILLISECONDS: u64 = 60 * 1000;
/// A table that weighs this much refuses new ids.
const MAX_BYTES: usize = 128 << 20;
/// The limit in place of [`MAX_BYTES`] for untimed entries, which every replica must judge as
/// format version 1 did.
const MAX_UNTIMED_BYTES: usize = 64 << 20;
/// What a receipt weighs besides its reply.
const RECEIPT_BYTES: usize = 96;

/// The record of one applied request, from which a repeat of it is answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The request's id.
    pub id: RequestId,
    /// The index of the entry that was applied.
    pub index: Index,
    /// The partition clock in that entry.
    pub clock: Elapsed,
    /// The wall clock in that entry. Only entries of format version 1 expire receipts by it.
    pub time: Timestamp,
    /// A hash of the command's bytes, which tells a repeat from another command with the same id.
    pub fingerprint: u64,
    /// What the state machine answered.
    pub reply: Bytes,
}

impl Receipt {
    /// The receipt for `command`, applied at `index`; `None` if it has no request id.
    pub fn of(command: &Command, index: Index, clock: Elapsed, reply: &Bytes) -> Option<Self> {
        Some(Self {
            id: command.label?.request()?,
            index,
            clock,
            time: command.time,
            fingerprint: xxh3_64(&command.data),
            // A copy, because the reply may be a slice that keeps a large buffer alive.
            reply: Bytes::copy_from_slice(reply),
        })
    }
}

/// What to do with a committed command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Apply the command, and [`record`](RequestTable::record) its receipt if it has a request id.
    Fresh,
    /// Skip the command: it was applied before, with this reply.
    Repeat(Bytes),
    /// Skip the command: its id was used for a command with other bytes.
    Reused,
    /// Skip the command: the table has no room for its receipt.
    Full,
}

/// The receipts of one replica.
#[derive(Clone, Debug, Default)]
pub struct RequestTable {
    /// The receipts in log order, which is also the order in which they expire.
    receipts: VecDeque<Receipt>,
    /// The log index of each id's receipt. Users choose the ids, so this map keeps the standard
    /// keyed hash. Nothing iterates over it, so its random order cannot make replicas differ.
    indexes: HashMap<RequestId, Index>,
    bytes: usize,
}

impl RequestTable {
    /// Drops the receipts that have expired by the clocks of the entry being applied, and passes
    /// each to `expired`.
    ///
    /// Receipts from untimed entries count as made when the partition clock started, so they last
    /// for a full lifetime after the first entry that is timed.
    pub fn expire(&mut self, clock: Elapsed, time: Timestamp, mut expired: impl FnMut(Receipt)) {
        let outlived = |receipt: &mut Receipt| match clock {
            Elapsed::UNTIMED => time.0.saturating_sub(receipt.time.0) > LIFETIME_MILLISECONDS,
            Elapsed(now) => now.saturating_sub(receipt.clock.0) > LIFETIME_MILLISECONDS,
        };
        while let Some(receipt) = self.receipts.pop_front_if(outlived) {
            self.indexes.remove(&receipt.id);
            self.bytes -= RECEIPT_BYTES + receipt.reply.len();
            expired(receipt);
        }
    }

    /// The reading of the partition clock at which an entry is next needed to drop receipts, if
    /// there are any.
    pub fn next_wake(&self) -> Option<Elapsed> {
        let expiry = self.receipts.front()?.clock.0 + LIFETIME_MILLISECONDS + 1;
        Some(Elapsed(expiry.next_multiple_of(SWEEP_MILLISECONDS)))
    }

    /// Decides whether to apply the next command of the log. Call [`expire`](Self::expire) for its
    /// entry first.
    pub fn admit(&self, clock: Elapsed, command: &Command) -> Admission {
        let max_bytes = if clock == Elapsed::UNTIMED { MAX_UNTIMED_BYTES } else { MAX_BYTES };
        let Some(id) = command.label.and_then(Label::request) else {
            return Admission::Fresh;
        };
        match self.receipt(id) {
            Some(first) if first.fingerprint == xxh3_64(&command.data) => {
                Admission::Repeat(first.reply.clone())
            }
            Some(_) => Admission::Reused,
            None if self.bytes >= max_bytes => Admission::Full,
            None => Admission::Fresh,
        }
    }

    /// Remembers a receipt that is later in the log than all the others.
    pub fn record(&mut self, receipt: Receipt) {
        self.bytes += RECEIPT_BYTES + receipt.reply.len();
        self.indexes.insert(receipt.id, receipt.index);
        self.receipts.push_back(receipt);
    }

    /// Every receipt, oldest first.
    pub fn receipts(&self) -> impl ExactSizeIterator<Item = &Receipt> {
        self.receipts.iter()
    }

    fn receipt(&self, id: RequestId) -> Option<&Receipt> {
        let at =
            self.receipts.binary_search_by_key(self.indexes.get(&id)?, |receipt| receipt.index);
        self.receipts.get(at.ok()?)
    }
}

impl FromIterator<Receipt> for RequestTable {
    /// A table of stored receipts, given in any order.
    fn from_iter<I: IntoIterator<Item = Receipt>>(receipts: I) -> Self {
        let mut receipts: Vec<_> = receipts.into_iter().collect();
        receipts.sort_by_key(|receipt| receipt.index);
        let mut table = Self::default();
        receipts.into_iter().for_each(|receipt| table.record(receipt));
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const YEAR: u64 = 365 * 86_400_000;

    fn command(id: u128, data: &'static str) -> Command {
        Command {
            time: Timestamp(YEAR),
            label: Some(RequestId::from(id).into()),
            data: data.into(),
        }
    }

    fn table_with(clock: Elapsed, reply: Bytes) -> RequestTable {
        Receipt::of(&command(1, "a"), Index(5), clock, &reply).into_iter().collect()
    }

    fn remembers_after(table: &mut RequestTable, clock: u64, time: u64) -> bool {
        table.expire(Elapsed(clock), Timestamp(time), drop);
        table.admit(Elapsed(1), &command(1, "a")) == Admission::Repeat("first".into())
    }

    #[test]
    fn a_repeat_gets_the_first_reply_for_ten_minutes_whatever_the_wall_clock_says() {
        let mut table = table_with(Elapsed(1000), "first".into());
        assert_eq!(table.next_wake(), Some(Elapsed(660_000)));
        assert!(remembers_after(&mut table, 601_000, 50 * YEAR));
        assert!(!remembers_after(&mut table, 601_001, 0));
        assert_eq!(table.next_wake(), None);
    }

    #[test]
    fn untimed_entries_expire_receipts_by_their_wall_clock() {
        let mut table = table_with(Elapsed::UNTIMED, "first".into());
        assert!(remembers_after(&mut table, 0, YEAR + 600_000));
        assert!(!remembers_after(&mut table, 0, YEAR + 600_001));
    }

    #[test]
    fn an_untimed_receipt_lives_ten_minutes_from_the_start_of_the_partition_clock() {
        let mut table = table_with(Elapsed::UNTIMED, "first".into());
        assert!(remembers_after(&mut table, 600_000, 50 * YEAR));
        assert!(!remembers_after(&mut table, 600_001, 0));
    }

    #[test]
    fn an_id_reused_for_other_bytes_is_refused() {
        assert_eq!(
            table_with(Elapsed(1), Bytes::new()).admit(Elapsed(1), &command(1, "b")),
            Admission::Reused
        );
    }

    #[test]
    fn untimed_entries_keep_their_lower_limit() {
        let table = table_with(Elapsed::UNTIMED, vec![0; MAX_UNTIMED_BYTES].into());
        assert_eq!(table.admit(Elapsed::UNTIMED, &command(2, "b")), Admission::Full);
        assert_eq!(table.admit(Elapsed(1), &command(2, "b")), Admission::Fresh);
    }

    #[test]
    fn a_full_table_refuses_new_ids_and_keeps_the_old() {
        let mut table = table_with(Elapsed(1000), vec![0; MAX_BYTES].into());
        assert_eq!(table.admit(Elapsed(1), &command(2, "b")), Admission::Full);
        assert!(matches!(table.admit(Elapsed(1), &command(1, "a")), Admission::Repeat(_)));
        table.expire(Elapsed(700_000), Timestamp(0), drop);
        assert_eq!(table.admit(Elapsed(1), &command(2, "b")), Admission::Fresh);
    }
}
