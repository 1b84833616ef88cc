//! A partition's recent changes to keys, which watches read.
//!
//! History is kept only while it is *on*. A node that follows the partition turns it on through the log, and
//! says so again every minute. So a volume that nobody watches stores none, and its deletions take no versions.
//!
//! An entry's key is its version followed by the key that changed. Each region has a *floor*: the history of the
//! region is whole after that version, and a reader from before it is refused. A hand-over carries the entries
//! and the floors along.

use std::collections::VecDeque;
use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use raftstore::Bytes;
use serde::{Deserialize, Serialize};

use super::pending::Event;
use super::records::{self, Summary};
use super::region::Scope;
use super::storage::Storage;
use super::{Region, Span, Version};
use crate::base::format::{self, versioned};
use crate::store::{Direction, Table};

// These constants decide what commands and ticks do, so all replicas must agree on them.
/// How long changes are kept. Clients are promised five minutes, and a cursor may be half a minute old when
/// its client last hears of it.
const RETENTION: Duration = Duration::from_secs(6 * 60);
/// How often a follower must turn history on again, and how often old changes are removed.
pub(crate) const HISTORY_INTERVAL: Duration = Duration::from_secs(60);
/// The most entries, and the most bytes, that one tick removes or one query visits.
const STEP_ENTRIES: usize = 10_000;
const STEP_BYTES: usize = 16 << 20;

/// The most bytes that a partition's history holds on disk, and in memory. No volume's capacity bounds it.
const MAX_ON_DISK: u64 = 4 << 30;
const MAX_IN_MEMORY: u64 = 256 << 20;

/// The key of the [`State`] in the ledger's table.
const STATE_KEY: &str = "history";
/// About the memory that a change takes beyond its key and its value.
const OVERHEAD_BYTES: usize = 128;

/// A region, and the version after which its history is whole.
pub(crate) type Floor = (Region, Version);

/// One write or deletion of a key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyChange {
    pub(crate) key: String,
    pub(crate) version: Version,
    /// `None` for a deletion.
    pub(crate) value: Option<Bytes>,
}

impl KeyChange {
    pub(crate) fn weight(&self) -> usize {
        OVERHEAD_BYTES + self.key.len() + self.value.as_ref().map_or(0, Bytes::len)
    }
}

/// Which changes a query asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ChangeScan {
    pub(crate) span: Span,
    pub(crate) after: Version,
    /// The page ends with the change that takes it to this weight.
    pub(crate) max_weight: usize,
}

/// Some changes, in order of version.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ChangePage {
    pub(crate) changes: Vec<KeyChange>,
    /// The page has all that was asked for up to this version.
    pub(crate) through: Version,
    /// That is the partition's last version.
    pub(crate) is_last: bool,
}

/// What is stored about the history, for as long as it is on or has entries.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct State {
    /// It is empty while history is off. Where regions overlap, the first counts.
    floors: Vec<Floor>,
    /// How many recoveries there had been when history went on. Another may have taken changes back.
    recoveries: u8,
    /// The reading of the partition clock after which history goes off.
    watched_until: Duration,
    /// The partition's last version at some readings of its clock, oldest first.
    marks: VecDeque<(Duration, Version)>,
    next_upkeep: Duration,
    /// No entry has a lower version. Starting from there spares a walk the store's marks of removed entries.
    first: Version,
    /// The size of the entries. One that has been adopted twice counts twice, until the table is found empty.
    bytes: u64,
}

versioned!(State, "state of a partition's history", 1);

/// A partition's history. A method that takes the storage mutably stores what it changes.
pub(super) struct History(Option<Box<State>>);

impl History {
    pub(super) fn load(storage: &dyn Storage) -> io::Result<Self> {
        Ok(Self(records::load::<State>(storage, Table::Ledger, STATE_KEY)?.map(Box::new)))
    }

    fn floors(&self) -> &[Floor] {
        self.0.as_ref().map_or(&[], |state| &state.floors)
    }

    pub(super) fn is_on(&self) -> bool {
        !self.floors().is_empty()
    }

    /// Notes keys' new records and their deletions. History must be on, and `last` is the partition's last version.
    ///
    /// Over its limit, the history loses its oldest entries. During a hand-over it goes off instead, since entries and
    /// floors are then on their way.
    pub(super) fn record(
        &mut self,
        storage: &mut dyn Storage,
        events: Vec<Event>,
        last: Version,
        is_handing_over: bool,
    ) -> io::Result<()> {
        let (state, limit) = (
            self.0.get_or_insert_default(),
            if storage.space().is_some() { MAX_ON_DISK } else { MAX_IN_MEMORY },
        );
        for (Version(version), key, record) in events {
            state.add(
                storage,
                &[&version.to_be_bytes(), &*key].concat(),
                record.unwrap_or_default(),
            );
        }
        if state.bytes > limit && is_handing_over {
            state.floors.clear();
        }
        while state.bytes > limit && !is_handing_over {
            if !state.remove(storage, last, last)? {
                state.bytes = 0;
            }
            state.floors.iter_mut().for_each(|(_, floor)| *floor = state.first.max(*floor));
        }
        self.save(storage);
        Ok(())
    }

    /// Stores an entry that a giver has read from its own table.
    pub(super) fn adopt(&mut self, storage: &mut dyn Storage, entry_key: &[u8], record: Bytes) {
        self.0.get_or_insert_default().add(storage, entry_key, record);
        self.update(storage, |state| state.first = Version(0));
    }

    /// Turns history on, or keeps it on, for all that the partition owns. `fresh` takes a version. That
    /// makes a new floor higher than any cursor from before, even if only deletions have come since.
    pub(super) fn keep_on(
        &mut self,
        storage: &mut dyn Storage,
        (owned, recoveries): (&Region, u8),
        now: Duration,
        fresh: impl FnOnce() -> Option<Version>,
    ) {
        let is_covered = owned.is_covered_by(self.floors().iter().map(|(region, _)| region));
        self.update(storage, |state| {
            if !is_covered {
                state.floors.extend(fresh().map(|floor| (owned.clone(), floor)));
            }
            (state.recoveries, state.watched_until) =
                (recoveries, now + RETENTION + HISTORY_INTERVAL);
        });
    }

    pub(super) fn turn_off(&mut self, storage: &mut dyn Storage) {
        if self.is_on() {
            self.update(storage, |state| {
                *state = State { first: state.first, bytes: state.bytes, ..State::default() }
            });
        }
    }

    /// Turns history off if there has been another recovery. This must come before each entry is applied.
    pub(super) fn heed(&mut self, storage: &mut dyn Storage, recoveries: u8) {
        if self.0.as_ref().is_some_and(|state| state.recoveries != recoveries) {
            self.turn_off(storage);
        }
    }

    /// The floors within a region.
    pub(super) fn floors_of(&self, region: &Region) -> Vec<Floor> {
        let within = self.floors().iter().filter(|(own, _)| own.overlaps(region));
        within.map(|(own, floor)| (own.intersection(region), *floor)).collect()
    }

    /// Sets the floors after the partition's region has changed. The marks start again, since they say nothing
    /// about the age of a giver's changes.
    pub(super) fn set_floors(&mut self, storage: &mut dyn Storage, floors: Vec<Floor>) {
        if self.0.is_some() || !floors.is_empty() {
            self.update(storage, |state| (state.floors, state.marks) = (floors, VecDeque::new()));
        }
    }

    /// Whether all of a region's changes after a version are here.
    pub(super) fn is_whole(&self, region: &Region, after: Version) -> bool {
        let floors = self.floors();
        let covers = |count: &usize| region.is_covered_by(floors[..*count].iter().map(|it| &it.0));
        (1..=floors.len()).find(covers).is_some_and(|count| {
            floors[..count].iter().all(|(own, floor)| *floor <= after || !own.overlaps(region))
        })
    }

    pub(super) fn next_wake(&self) -> Option<Duration> {
        self.0.as_ref().map(|state| state.next_upkeep)
    }

    /// Removes old changes, and turns history off if nobody watches any more. `last` is the partition's last
    /// version. During a hand-over it does neither, since entries and floors are then on their way.
    pub(super) fn tick(
        &mut self,
        storage: &mut dyn Storage,
        (now, last): (Duration, Version),
        is_handing_over: bool,
    ) -> io::Result<()> {
        let Some(mut state) = self.0.take_if(|state| state.next_upkeep <= now) else {
            return Ok(());
        };
        state.next_upkeep = now + HISTORY_INTERVAL;
        let has_more = !is_handing_over && {
            let through = state.age(now, last);
            state.remove(storage, through, last)?
        };
        if has_more {
            state.next_upkeep = now;
        }
        self.0 = Some(state).filter(|it| has_more || is_handing_over || !it.floors.is_empty());
        self.save(storage);
        Ok(())
    }

    fn update(&mut self, storage: &mut dyn Storage, change: impl FnOnce(&mut State)) {
        change(self.0.get_or_insert_default());
        self.save(storage);
    }

    fn save(&self, storage: &mut dyn Storage) {
        let record = self.0.as_deref().map(|state| format::encode(state).into());
        storage.set(Table::Ledger, STATE_KEY.as_bytes(), record);
    }
}

impl State {
    fn add(&mut self, storage: &mut dyn Storage, entry_key: &[u8], record: Bytes) {
        self.bytes += size(entry_key, &record);
        storage.set(Table::History, entry_key, Some(record));
    }
    /// Raises the floors as far as the time allows. Returns the version up to which entries may go.
    fn age(&mut self, now: Duration, last: Version) -> Version {
        if self.floors.is_empty() || now > self.watched_until {
            (self.floors, self.marks) = Default::default();
            return Version(u64::MAX - 1);
        }
        if self.marks.back().is_none_or(|(then, _)| *then + HISTORY_INTERVAL <= now) {
            self.marks.push_back((now, last));
        }
        let old = self.marks.iter().take_while(|(then, _)| *then + RETENTION <= now).count();
        let Some(newest) = old.checked_sub(1) else { return Version(0) };
        self.marks.drain(..newest);
        let (_, through) = self.marks[0];
        self.floors.iter_mut().for_each(|(_, floor)| *floor = through.max(*floor));
        if self.floors.iter().all(|(_, floor)| *floor == through) {
            let ranges = || self.floors.iter().map(|(region, _)| region.range());
            let (start, end) = (ranges().map(|it| it.start).min(), ranges().map(|it| it.end).max());
            let all = Region::between(start.unwrap_or_default(), end.unwrap_or_default());
            self.floors = vec![(all, through)];
        }
        through
    }

    /// Removes some of the entries up to a version, and returns whether more are left.
    fn remove(
        &mut self,
        storage: &mut dyn Storage,
        through: Version,
        last: Version,
    ) -> io::Result<bool> {
        let mut keys = Vec::new();
        let reached = walk(storage, self.first, through, |key, record| {
            keys.push(key.to_vec());
            self.bytes = self.bytes.saturating_sub(size(key, record));
            Ok(true)
        })?;
        keys.iter().for_each(|key| storage.set(Table::History, key, None));
        // While history is off this may pass the partition's last version, and it may go on again at any time.
        self.first = self.first.max(reached.min(last));
        Ok(reached < through)
    }
}

/// The key that an entry is about.
pub(super) fn name(entry_key: &[u8]) -> &[u8] {
    entry_key.get(size_of::<u64>()..).unwrap_or_default()
}

fn size(entry_key: &[u8], record: &[u8]) -> u64 {
    (entry_key.len() + record.len() + OVERHEAD_BYTES / 2) as u64
}

fn version(entry_key: &[u8]) -> Version {
    Version(entry_key.first_chunk().copied().map_or(0, u64::from_be_bytes))
}

/// Reads a page of the changes in a scope. `last` is the partition's last version.
pub(super) fn read(
    storage: &dyn Storage,
    scope: Scope,
    scan: &ChangeScan,
    last: Version,
) -> io::Result<ChangePage> {
    let (mut changes, mut weight) = (Vec::new(), 0);
    let through = walk(storage, Version(scan.after.0 + 1), last, |entry_key, record| {
        let key = name(entry_key);
        if scope.has(key) && scan.span.range().contains(&key) {
            let found = (!record.is_empty()).then(|| Summary::of(record)).transpose()?;
            let value = found.map(|found| Bytes::copy_from_slice(found.start));
            let change = KeyChange { key: records::text(key)?, version: version(entry_key), value };
            weight += change.weight();
            changes.push(change);
        }
        Ok(weight < scan.max_weight)
    })?;
    Ok(ChangePage { changes, through, is_last: through == last })
}

/// Visits the entries from one version through another, for one step or until `visit` has had enough. Returns
/// the version through which it has visited them all. After a merge, several entries can have one version.
fn walk(
    storage: &dyn Storage,
    first: Version,
    last: Version,
    mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<bool>,
) -> io::Result<Version> {
    let [start, end] = [first.0, first.0.max(last.0 + 1)].map(u64::to_be_bytes);
    let (mut entries, mut bytes, mut stop) = (0, 0, None);
    storage.walk(Table::History, &start[..]..&end, Direction::Forward, &mut |key, record| {
        if stop.is_some_and(|stop| version(key) > stop) {
            return Ok(ControlFlow::Break(()));
        }
        (entries, bytes) = (entries + 1, bytes + key.len() + record.len());
        if !visit(key, record)? || entries >= STEP_ENTRIES || bytes >= STEP_BYTES {
            stop = Some(version(key));
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(stop.unwrap_or(last))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let state = State {
            floors: vec![(Region::new("a", Some("b")), Version(1))],
            recoveries: 2,
            watched_until: Duration::from_secs(3),
            marks: [(Duration::from_secs(4), Version(5))].into(),
            next_upkeep: Duration::from_secs(6),
            first: Version(7),
            bytes: 8,
        };
        let golden = b"\x01\x01\x01a\x01b\x01\x02\x03\x00\x01\x04\x00\x05\x06\x00\x07\x08";
        format::assert_pinned(state, golden);
    }
}
