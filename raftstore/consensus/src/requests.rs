//! Exactly once: the replies that a replica remembers, by request id.
//!
//! The table is replicated state. It depends on nothing but the commands applied, so its limits are
//! constants, and changing one would make replicas of two releases disagree.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Command, Index, RequestId, Timestamp};

/// How long a reply is kept, by the times in the log.
const LIFETIME_MILLISECONDS: u64 = 10 * 60 * 1000;
/// A table that weighs this much refuses new ids.
const MAX_BYTES: usize = 64 << 20;
/// What a receipt weighs besides its reply.
const RECEIPT_BYTES: usize = 96;

/// The record of one applied request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The request's id.
    pub id: RequestId,
    /// Where it was applied.
    pub index: Index,
    /// The time in that entry.
    pub time: Timestamp,
    /// A hash of its bytes.
    pub fingerprint: u64,
    /// What the state machine answered.
    pub reply: Bytes,
}

impl Receipt {
    /// The receipt for `command`, applied at `index`; `None` if it has no request id.
    pub fn of(command: &Command, index: Index, reply: &Bytes) -> Option<Self> {
        Some(Self {
            id: command.request?,
            index,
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
    /// Apply it, and [`record`](RequestTable::record) its receipt.
    Fresh,
    /// Skip it: it was applied before, with this reply.
    Repeat(Bytes),
    /// Skip it: its id was used for other bytes.
    Reused,
    /// Skip it: there is no room to remember it.
    Full,
}

/// The receipts of one replica.
#[derive(Clone, Debug, Default)]
pub struct RequestTable {
    /// Oldest first.
    receipts: VecDeque<Receipt>,
    /// Users choose the ids, so this map keeps its keyed hash. Nothing iterates over it.
    indexes: HashMap<RequestId, Index>,
    bytes: usize,
}

impl RequestTable {
    /// Decides about the next command of the log. `expired` is told of each receipt that the
    /// command's time has outlived.
    pub fn admit(&mut self, command: &Command, mut expired: impl FnMut(Receipt)) -> Admission {
        let outlived = |receipt: &mut Receipt| {
            command.time.0.saturating_sub(receipt.time.0) > LIFETIME_MILLISECONDS
        };
        while let Some(receipt) = self.receipts.pop_front_if(outlived) {
            self.indexes.remove(&receipt.id);
            self.bytes -= RECEIPT_BYTES + receipt.reply.len();
            expired(receipt);
        }
        let Some(id) = command.request else {
            return Admission::Fresh;
        };
        match self.receipt(id) {
            Some(first) if first.fingerprint == xxh3_64(&command.data) => {
                Admission::Repeat(first.reply.clone())
            }
            Some(_) => Admission::Reused,
            None if self.bytes >= MAX_BYTES => Admission::Full,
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

    fn command(id: u128, time: u64, data: &'static str) -> Command {
        Command { time: Timestamp(time), request: Some(id.into()), data: data.into() }
    }

    fn table_with(reply: Bytes) -> RequestTable {
        Receipt::of(&command(1, 1000, "a"), Index(5), &reply).into_iter().collect()
    }

    #[test]
    fn a_repeat_gets_the_first_reply_for_ten_minutes() {
        let mut table = table_with("first".into());
        let mut expired = Vec::new();
        let mut admit =
            |time| table.admit(&command(1, time, "a"), |receipt| expired.push(receipt.index));
        assert_eq!(admit(0), Admission::Repeat("first".into()), "a leader's clock may be behind");
        assert_eq!(admit(601_000), Admission::Repeat("first".into()));
        assert_eq!(admit(601_001), Admission::Fresh);
        assert_eq!(expired, [Index(5)]);
    }

    #[test]
    fn an_id_reused_for_other_bytes_is_refused() {
        assert_eq!(table_with(Bytes::new()).admit(&command(1, 1000, "b"), drop), Admission::Reused);
    }

    #[test]
    fn a_full_table_refuses_new_ids_and_keeps_the_old() {
        let mut table = table_with(vec![0; MAX_BYTES].into());
        assert_eq!(table.admit(&command(2, 1000, "b"), drop), Admission::Full);
        assert!(matches!(table.admit(&command(1, 1000, "a"), drop), Admission::Repeat(_)));
        assert_eq!(table.admit(&command(2, 700_000, "b"), drop), Admission::Fresh);
    }
}
