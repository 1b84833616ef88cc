//! A giver's records in the form in which they travel to the taker. The two have different clocks, so what
//! expires travels with the time that it has left.

use std::io;
use std::time::Duration;

use raftstore::{Bytes, Command};
use serde::{Deserialize, Serialize};

use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::state::kv::history::History;
use crate::state::kv::kept_replies::{HandedReply, KeptReplies};
use crate::state::kv::lease_clock::Moment;
use crate::state::kv::queue::Queue;
use crate::state::kv::storage::Storage;
use crate::state::kv::timers::Timers;
use crate::state::kv::{Record, records};
use crate::store::Table;

/// The present state of one record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Change {
    Stored(Record),
    NoKey(String),
    NoLock(String),
    Reply(HandedReply),
    NoExpiry(String),
    /// A lock's queue, by a clock that reads zero now.
    Queue(String, Queue),
    /// The key and the value of an entry in the history.
    History(Bytes, Bytes),
}

/// The parts of a taker that changes are stored in.
pub(in crate::state::kv) struct Taker<'a> {
    pub(in crate::state::kv) storage: &'a mut dyn Storage,
    pub(in crate::state::kv) timers: &'a mut Timers,
    pub(in crate::state::kv) kept: &'a mut KeptReplies,
    pub(in crate::state::kv) history: &'a mut History,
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
        const EXPIRIES: u8 = Table::Expiries as u8;
        const QUEUES: u8 = Table::Queues as u8;
        const HISTORY: u8 = Table::History as u8;
        const REPLIES: u8 = Table::KeptReplies as u8;
        Ok(match (key[0], value) {
            (REPLIES, Some(record)) => HandedReply::of(key, record, now.elapsed)?.map(Self::Reply),
            (HISTORY, Some(record)) => {
                Some(Self::History(key[1..].to_vec().into(), record.to_vec().into()))
            }
            (QUEUES, record) => {
                let queue: Queue = record.map(format::decode).transpose()?.unwrap_or_default();
                Some(Self::Queue(
                    records::text(&key[1..])?,
                    queue.shifted(now.lease_time, Timestamp(0)),
                ))
            }
            (_, Some(value)) => Record::of(key, value, now.lease_time)?.map(Self::Stored),
            (KEYS, None) => Some(Self::NoKey(records::text(&key[1..])?)),
            (LOCKS, None) => Some(Self::NoLock(records::text(&key[1..])?)),
            (EXPIRIES, None) => Some(Self::NoExpiry(records::text(&key[1..])?)),
            (_, None) => None,
        })
    }

    pub(in crate::state::kv) fn store(
        self,
        Taker { storage, timers, kept, history }: Taker,
        entry: &Command,
        now: Moment,
    ) -> io::Result<()> {
        match self {
            Self::Stored(record) => {
                record.store((storage, timers), now, Timestamp::of(entry.time()))?
            }
            Self::NoKey(key) => storage.set(Table::Keys, key.as_bytes(), None),
            Self::NoLock(name) => timers.locks.set(storage, &name, None)?,
            Self::NoExpiry(key) => timers.expiries.set(storage, &key, None)?,
            Self::Queue(name, queue) => {
                timers.locks.queues.set(storage, &name, &queue.shifted(Timestamp(0), now.at))
            }
            Self::History(key, record) => history.adopt(storage, &key, record),
            Self::Reply(reply) => kept.adopt(storage, reply, entry)?,
        }
        Ok(())
    }
}
