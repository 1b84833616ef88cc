//! A giver's records in the form in which they travel to the taker. The two have different clocks, so what
//! expires travels with the time that it has left.

use std::io;
use std::time::Duration;

use raftstore::Command;
use serde::{Deserialize, Serialize};

use crate::base::timestamp::Timestamp;
use crate::state::kv::kept_replies::{HandedReply, KeptReplies};
use crate::state::kv::lease_clock::Moment;
use crate::state::kv::storage::Storage;
use crate::state::kv::{Record, locks, records};
use crate::store::Table;

/// The present state of one record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Change {
    Stored(Record),
    NoKey(String),
    NoLock(String),
    Reply(HandedReply),
}

/// Readings of the giver's clocks.
#[derive(Clone, Copy)]
pub(crate) struct Clocks {
    pub(crate) lease_time: Timestamp,
    pub(crate) elapsed: Duration,
}

impl Change {
    /// Converts a record, whose key starts with its table's number. `None` is one that has been removed.
    pub(super) fn of(key: &[u8], value: Option<&[u8]>, now: Clocks) -> io::Result<Option<Self>> {
        const KEYS: u8 = Table::Keys as u8;
        const LOCKS: u8 = Table::Locks as u8;
        const REPLIES: u8 = Table::KeptReplies as u8;
        Ok(match (key[0], value) {
            (REPLIES, Some(record)) => {
                HandedReply::of(&key[1..], record, now.elapsed)?.map(Self::Reply)
            }
            (_, Some(value)) => Record::of(key, value, now.lease_time)?.map(Self::Stored),
            (KEYS, None) => Some(Self::NoKey(records::text(&key[1..])?)),
            (LOCKS, None) => Some(Self::NoLock(records::text(&key[1..])?)),
            (_, None) => None,
        })
    }

    pub(in crate::state::kv) fn store(
        self,
        storage: &mut dyn Storage,
        kept: &mut KeptReplies,
        entry: &Command,
        now: Moment,
    ) -> io::Result<()> {
        match self {
            Self::Stored(record) => record.store(storage, now, Timestamp::of(entry.time()))?,
            Self::NoKey(key) => storage.set(Table::Keys, key.as_bytes(), None),
            Self::NoLock(name) => locks::discard(storage, &name)?,
            Self::Reply(reply) => kept.adopt(storage, reply, entry)?,
        }
        Ok(())
    }
}
