//! The kinds of record that a space holds. Within a space, a record's key is its table's number
//! followed by its own key.

use raftstore::{Bytes, ReceiptChange};

/// A kind of record. The numbers are stored: add to them, and never reuse one. Format version 1 used 2.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Table {
    /// The log index that the metadata's other tables reflect.
    Applied = 0,
    Receipts = 1,
    /// The long values of [`Table::Keys`], under the keys of their records.
    LongValues = 3,
    /// From here on, tables hold a machine's own state, and are in its snapshots.
    Ledger = 16,
    Keys = 17,
    Locks = 18,
    LocksByExpiry = 19,
    Sequences = 20,
    Expiries = 21,
    Queues = 22,
    History = 23,
    KeptReplies = 24,
    KeysByExpiry = 25,
    Transactions = 26,
    Cluster = 32,
    Nodes = 33,
    Volumes = 34,
    RetiredVolumes = 35,
    Placements = 36,
    Users = 37,
    RateLimits = 38,
    Restorations = 39,
    Numberings = 40,
    Grants = 41,
    Growths = 42,
}

pub(super) const FIRST_STATE_TABLE: u8 = Table::Ledger as u8;

impl Table {
    /// Puts the table's number before a record's own key.
    pub(crate) fn key(self, key: &[u8]) -> Vec<u8> {
        [&[self as u8], key].concat()
    }
}

/// The key in [`Table::Receipts`] that a change concerns, and its new value. `None` is a removal.
pub(super) fn receipt_record(change: &ReceiptChange) -> (&[u8], Option<Bytes>) {
    match change {
        ReceiptChange::Put(id, receipt) => (&id.0, Some(receipt.clone())),
        ReceiptChange::Delete(id) => (&id.0, None),
    }
}

#[cfg(test)]
mod tests {
    use super::Table::*;

    #[test]
    fn the_numbers_are_pinned() {
        let tables =
            [Applied, Receipts, LongValues, KeptReplies, Transactions, Cluster, Nodes, Volumes];
        assert_eq!(tables.map(|table| table as u8), [0, 1, 3, 24, 26, 32, 33, 34]);
        assert_eq!([Expiries, Queues, History, KeysByExpiry].map(|it| it as u8), [21, 22, 23, 25]);
        assert_eq!(RetiredVolumes.key(b"key"), b"\x23key");
    }
}
