//! Reads a region out of the giver: first all of it, and then what has changed since that began, in rounds.
//!
//! Only the replica that the driver reads from does this, and only in memory. Changes are noted where they
//! enter the storage, so none is missed, whichever command or tick has made it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::{self, Read};
use std::mem;
use std::ops::Range;

use raftstore::{Bytes, Index, Snapshot};

use super::names::NAMED_TABLES;
use super::{Change, Clocks, HandOverId, Reading, Transfer};
use crate::state::kv::region::Scope;
use crate::state::kv::storage::{Storage, View, Visitor};
use crate::state::kv::{Scheme, history};
use crate::store::{Direction, Period, Space, Table};

/// A parcel ends with the record that takes it to this weight. Records that are passed over count too.
const PARCEL_BYTES: usize = 1 << 20;
/// About the memory that a record takes beyond its key and its value.
const OVERHEAD_BYTES: usize = 64;
/// A copy is given up if the names of the changed records take more than this.
pub(super) const MAX_BACKLOG_BYTES: usize = 64 << 20;

/// A partition's storage, which notes the changes to a region while that is being copied.
pub(crate) struct Tracked {
    storage: Box<dyn Storage>,
    /// It is in a `RefCell` because queries, which take `&self`, begin and advance it.
    copy: RefCell<Option<Box<Copy>>>,
}

struct Copy {
    transfer: Transfer,
    scheme: Scheme,
    first_round: Option<FirstRound>,
    /// What is left of a later round. Each key starts with its table's number.
    round: BTreeSet<Vec<u8>>,
    backlog: BTreeSet<Vec<u8>>,
    backlog_bytes: usize,
    is_frozen: bool,
}

/// Reads through all the giver's records. A view holds memtables in memory, so each parcel has one of its own. But a new
/// view shows new records too. So while those come quickly, one view is kept, or the round might never end.
struct FirstRound {
    /// The least key that has not been read, with its table's number.
    cursor: Vec<u8>,
    view: Option<View>,
    /// The weights of the records that have been read, and of all that have been written meanwhile.
    read: usize,
    written: usize,
}

impl FirstRound {
    fn next(&mut self, storage: &dyn Storage) -> io::Result<Option<(Vec<u8>, Bytes)>> {
        let view = self.view.get_or_insert_with(|| storage.view(&self.cursor, Table::KeptReplies));
        Ok(view.next().transpose()?.inspect(|(key, value)| {
            self.cursor.clone_from(key);
            self.cursor.push(0);
            self.read += weight(key, Some(value));
        }))
    }

    fn end_parcel(&mut self) {
        self.view.take_if(|_| self.written <= self.read / 2);
    }
}

fn weight(key: &[u8], value: Option<&Bytes>) -> usize {
    OVERHEAD_BYTES + key.len() + value.map_or(0, Bytes::len)
}

impl Copy {
    /// Whether a record moves. Kept replies name no key, so the taker gets them all.
    fn concerns(&self, table: u8, key: &[u8]) -> bool {
        let scope = Scope { scheme: self.scheme, region: &self.transfer.region };
        match moved_table(table) {
            Some(Table::KeptReplies) => true,
            Some(Table::History) => scope.has(history::name(key)),
            table => table.is_some() && scope.has(key),
        }
    }

    /// The next record of this round, where `None` is the value of one that has been removed.
    fn next(&mut self, storage: &dyn Storage) -> io::Result<Option<(Vec<u8>, Option<Bytes>)>> {
        if let Some(first_round) = &mut self.first_round {
            return Ok(first_round.next(storage)?.map(|(key, value)| (key, Some(value))));
        }
        let Some(key) = self.round.pop_first() else { return Ok(None) };
        let value = storage.get(moved_table(key[0]).expect("only those are noted"), &key[1..])?;
        Ok(Some((key, value)))
    }
}

/// The table of this number, if its records move.
fn moved_table(number: u8) -> Option<Table> {
    let mut all = NAMED_TABLES.into_iter().chain([Table::History, Table::KeptReplies]);
    all.find(|&table| table as u8 == number)
}

impl Tracked {
    pub(crate) fn new(storage: Box<dyn Storage>) -> Self {
        Self { storage, copy: RefCell::default() }
    }

    /// Begins a copy, in place of any other.
    pub(crate) fn begin_copy(&self, transfer: Transfer, scheme: Scheme) {
        let first_round =
            Some(FirstRound { cursor: Table::Keys.key(&[]), view: None, read: 0, written: 0 });
        let (round, backlog, backlog_bytes, is_frozen) = Default::default();
        let copy = Copy { transfer, scheme, first_round, round, backlog, backlog_bytes, is_frozen };
        self.copy.replace(Some(copy.into()));
    }

    /// Reads the next parcel. Returns `None` if this replica has no copy of that id.
    pub(crate) fn read_copy(&self, id: HandOverId, now: Clocks) -> io::Result<Option<Reading>> {
        let taken = self.copy.borrow_mut().take_if(|copy| copy.transfer.id == id);
        let Some(mut copy) = taken else { return Ok(None) };
        if copy.first_round.is_none() && copy.round.is_empty() {
            (copy.round, copy.backlog_bytes) = (mem::take(&mut copy.backlog), 0);
        }
        let (mut changes, mut parcel_weight) = (Vec::new(), 0);
        while parcel_weight < PARCEL_BYTES {
            let Some((key, value)) = copy.next(&*self.storage)? else {
                copy.first_round = None;
                break;
            };
            parcel_weight += weight(&key, value.as_ref());
            // The first round leaves what has changed to the second.
            let is_left = copy.first_round.is_some() && copy.backlog.contains(&key);
            if !is_left && copy.concerns(key[0], &key[1..]) {
                changes.extend(Change::of(&key, value.as_deref(), now)?);
            }
        }
        copy.first_round.iter_mut().for_each(FirstRound::end_parcel);
        let ends_round = copy.first_round.is_none() && copy.round.is_empty();
        let Copy { backlog_bytes, is_frozen, .. } = *copy;
        self.copy.replace(Some(copy));
        Ok(Some(Reading { changes, ends_round, backlog_bytes, is_frozen }))
    }

    /// Tells the copy where its hand-over stands. One that has ended is dropped.
    pub(crate) fn update_copy(&mut self, ownership: &super::Ownership) {
        let copy = self.copy.get_mut();
        copy.take_if(|copy| !ownership.awaits(copy.transfer.id));
        copy.iter_mut().for_each(|copy| copy.is_frozen = ownership.is_frozen_for(copy.transfer.id));
    }
}

impl Storage for Tracked {
    fn set(&mut self, table: Table, key: &[u8], value: Option<Bytes>) {
        let copy = self.copy.get_mut();
        if let Some(first_round) = copy.as_mut().and_then(|it| it.first_round.as_mut()) {
            first_round.written += weight(key, value.as_ref());
        }
        // After the freeze, new replies are those of the keys that stay.
        if let Some(open) =
            copy.as_mut().filter(|it| !it.is_frozen && it.concerns(table as u8, key))
            && open.backlog.insert(table.key(key))
        {
            open.backlog_bytes += OVERHEAD_BYTES + key.len();
            copy.take_if(|copy| copy.backlog_bytes > MAX_BACKLOG_BYTES);
        }
        self.storage.set(table, key, value);
    }

    /// The copy is not told, since the taker keeps each reply for the time that it had left.
    fn remove_period(&mut self, period: Period) {
        self.storage.remove_period(period);
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        self.copy.take();
        self.storage.restore(snapshot)
    }

    fn get(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.storage.get(table, key)
    }

    fn head(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.storage.head(table, key)
    }

    fn walk(&self, of: Table, keys: Range<&[u8]>, way: Direction, to: Visitor) -> io::Result<()> {
        self.storage.walk(of, keys, way, to)
    }

    fn changed(&mut self, index: Index) {
        self.storage.changed(index);
    }

    fn view(&self, start: &[u8], last: Table) -> View {
        self.storage.view(start, last)
    }

    fn snapshot(&self) -> Snapshot {
        self.storage.snapshot()
    }

    fn space(&self) -> Option<&Space> {
        self.storage.space()
    }

    fn space_mut(&mut self) -> Option<&mut Space> {
        self.storage.space_mut()
    }
}
