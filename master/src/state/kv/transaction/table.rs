//! The transactions that a partition has records of.
//!
//! The records are replicated state, and all are kept in memory too. When each is overdue is a matter for
//! this replica's own clock, since all that follows from it is safe at any time.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use raftstore::{Bytes, Index, PartitionId};
use serde::{Deserialize, Serialize};

use super::{Chore, Footprint, Proposal, TransactionId, Work};
use crate::base::format::{self, versioned};
use crate::state::kv::export::Export;
use crate::state::kv::storage::Storage;
use crate::store::{Direction, Table};

// These two decide what commands do, so all replicas must agree on them.
/// The most records in a partition.
const MAX_RECORDS: usize = 1024;
/// No transaction begins while the records take more than this.
const MAX_RECORD_BYTES: usize = 64 << 20;
/// The most exports that a replica keeps. Another one displaces the oldest.
const MAX_EXPORTS: usize = 4;

/// How far a transaction has come on one partition.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum State {
    Waiting,
    Prepared,
    /// It holds nothing any more. The record is there to tell the decision, or to keep an export.
    Committed,
}

/// What is stored of a transaction, under its id.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record<'a> {
    pub(crate) state: State,
    /// The index of the entry that led to this state.
    pub(crate) since: Index,
    #[serde(borrow)]
    pub(crate) proposal: Proposal<'a>,
}

versioned!(Record<'_>, "record of a transaction", 1);

/// A record, with what is often needed of it.
struct Open {
    bytes: Bytes,
    state: State,
    since: Index,
    footprint: Footprint,
    patience: Duration,
    due: Instant,
    /// It is in a `RefCell` because queries, which take `&self`, advance it.
    export: Option<RefCell<Export>>,
}

impl Open {
    fn new(Record { state, since, proposal }: &Record, bytes: Bytes) -> Self {
        let Proposal { patience, work, .. } = proposal;
        Self {
            bytes,
            state: *state,
            since: *since,
            footprint: Footprint::of(work),
            patience: *patience,
            due: Instant::now() + *patience,
            export: None,
        }
    }
}

/// For each replica on this node that has records, when the first of them is overdue. Clones share the times.
#[derive(Clone, Default)]
pub(crate) struct Dues(Arc<DashMap<PartitionId, Instant>>);

impl Dues {
    pub(crate) fn overdue(&self) -> Vec<PartitionId> {
        let now = Instant::now();
        self.0.iter().filter(|due| *due.value() <= now).map(|due| *due.key()).collect()
    }
}

/// What a transaction that wants to prepare is to do.
pub(crate) enum Turn {
    Go,
    Wait,
    Yield,
}

/// A partition's records of transactions.
pub(crate) struct Transactions {
    open: BTreeMap<TransactionId, Open>,
    partition: PartitionId,
    dues: Dues,
}

impl Transactions {
    pub(crate) fn new(partition: PartitionId, dues: Dues) -> Self {
        Self { open: BTreeMap::new(), partition, dues }
    }

    /// Replaces what is in memory by the stored records.
    pub(crate) fn load(&mut self, storage: &dyn Storage) -> io::Result<()> {
        self.open.clear();
        storage.walk(
            Table::Transactions,
            &[]..&[u8::MAX],
            Direction::Forward,
            &mut |id, bytes| {
                let open = Open::new(&format::decode(bytes)?, Bytes::copy_from_slice(bytes));
                self.open.insert(format::decode(id)?, open);
                Ok(ControlFlow::Continue(()))
            },
        )?;
        self.publish_due();
        Ok(())
    }

    /// The bytes of a transaction's [`Record`].
    pub(crate) fn record(&self, id: TransactionId) -> Option<Bytes> {
        self.open.get(&id).map(|open| open.bytes.clone())
    }

    pub(crate) fn state(&self, id: TransactionId) -> Option<State> {
        self.open.get(&id).map(|open| open.state)
    }

    pub(crate) fn is_export(&self, id: TransactionId) -> bool {
        self.open.get(&id).is_some_and(|open| open.footprint.is_total())
    }

    /// Whether a backup may still read one of this partition's exports.
    pub(crate) fn keeps_an_export(&self) -> bool {
        self.open.values().any(|open| open.state == State::Committed && open.footprint.is_total())
    }

    /// Aborts the transactions that are waiting. Returns whether no other holds anything here, or depends on a
    /// decision that is recorded here. An export that has been committed can do without.
    pub(crate) fn drain(&mut self, storage: &mut dyn Storage) -> bool {
        let waiting = self.open.iter().filter(|(_, open)| open.state == State::Waiting);
        waiting
            .map(|(&id, _)| id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.remove(storage, id));
        self.open.values().all(|open| open.state == State::Committed && open.footprint.is_total())
    }

    /// What each prepared transaction holds, and the index since which it does.
    pub(crate) fn holds(&self) -> impl Iterator<Item = (Index, &Footprint)> {
        let prepared = self.open.values().filter(|open| open.state == State::Prepared);
        prepared.map(|open| (open.since, &open.footprint))
    }

    pub(crate) fn turn_of(&self, id: TransactionId, work: &Work) -> Turn {
        let bytes: usize = self.open.values().map(|open| open.bytes.len()).sum();
        let is_full = self.open.len() >= MAX_RECORDS || bytes > MAX_RECORD_BYTES;
        if is_full && !self.open.contains_key(&id) {
            return Turn::Yield;
        }
        let mut turn = Turn::Go;
        for (other, open) in self.open.iter().filter(|(_, open)| open.state != State::Committed) {
            // Nobody ever waits for a place, so it can wait for anyone.
            let is_older = other.age < id.age && !matches!(work, Work::Place(_));
            if (is_older || open.state == State::Prepared) && open.footprint.blocks_work(work) {
                if is_older {
                    return Turn::Yield;
                }
                turn = Turn::Wait;
            }
        }
        turn
    }

    pub(crate) fn store(&mut self, storage: &mut dyn Storage, id: TransactionId, record: &Record) {
        let bytes = Bytes::from(format::encode(record));
        storage.set(Table::Transactions, &format::encode(&id), Some(bytes.clone()));
        self.open.insert(id, Open::new(record, bytes));
        self.publish_due();
    }

    pub(crate) fn remove(&mut self, storage: &mut dyn Storage, id: TransactionId) {
        if self.open.remove(&id).is_some() {
            storage.set(Table::Transactions, &format::encode(&id), None);
            self.publish_due();
        }
    }

    pub(crate) fn renew(&mut self, id: TransactionId) {
        self.open.entry(id).and_modify(|open| open.due = Instant::now() + open.patience);
        self.publish_due();
    }

    /// Keeps an export for as long as the transaction's record.
    pub(crate) fn attach(&mut self, id: TransactionId, export: Export) {
        let mut exporting: Vec<_> =
            self.open.values_mut().filter(|it| it.export.is_some()).collect();
        if exporting.len() == MAX_EXPORTS {
            exporting.sort_by_key(|open| open.since);
            exporting[0].export = None;
        }
        self.open.entry(id).and_modify(|open| open.export = Some(export.into()));
    }

    pub(crate) fn export(&self, id: TransactionId) -> Option<&RefCell<Export>> {
        self.open.get(&id)?.export.as_ref()
    }

    /// What is to be done about each record that is overdue.
    pub(crate) fn chores(&self) -> io::Result<Vec<Chore>> {
        let (now, here, mut chores) = (Instant::now(), self.partition, Vec::new());
        for (&id, open) in self.open.iter().filter(|(_, open)| open.due <= now) {
            let Record { state, proposal, .. } = format::decode(&open.bytes)?;
            let Proposal { decider, others, work, .. } = proposal;
            chores.push(match (state, work) {
                (State::Committed, Work::Export(_)) => Chore::Forget(id, vec![here]),
                _ if decider == here => Chore::Settle { id, decider, others, is_whole: true },
                _ => Chore::Settle { id, decider, others: vec![here], is_whole: false },
            });
        }
        Ok(chores)
    }

    fn publish_due(&self) {
        match self.open.values().map(|open| open.due).min() {
            Some(due) => _ = self.dues.0.insert(self.partition, due),
            None => _ = self.dues.0.remove(&self.partition),
        }
    }
}

impl Drop for Transactions {
    fn drop(&mut self) {
        self.dues.0.remove(&self.partition);
    }
}
