//! Runs a batch of operations against a set of pending changes, which lies over the stored keys. The
//! caller stores the changes afterwards, so an atomic batch that fails has changed nothing.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use raftstore::Bytes;

use super::kept_outcomes::Pass;
use super::pending::{Changes, Emptied};
use super::records::{self, Summary};
use super::region::Scope;
use super::storage::Storage;
use super::timers::Timers;
use super::version::Counter;
use super::{
    Batch, Condition, Mode, Operation, Outcome, Reply, Span, Version, VersionEpoch, locks,
};
use crate::base::timestamp::Timestamp;
use crate::store::{Direction, Table};

/// The most keys that the range deletions of one command remove, so that no command holds its partition
/// up. It affects the result of a command, so all replicas must agree on it.
pub(crate) const MAX_RANGE_KEYS: usize = 10_000;
/// The longest value that is read as a number, with any white space around it.
const MAX_NUMBER_BYTES: usize = 64;

/// One batch while it runs. Reads see the pending changes first, and then the storage.
pub(super) struct WriteSet<'a, 's> {
    storage: &'s dyn Storage,
    /// The keys that operations on ranges see.
    scope: Scope<'s>,
    /// For each operation, the passes that an earlier try at the request has made. Their keys are left alone.
    pub(super) passes: &'s [Vec<Pass>],
    epoch: VersionEpoch,
    timers: &'s Timers,
    /// The lease time from which expiries are counted.
    now: Timestamp,
    /// A copy of the partition's counter, advanced by the batch's puts.
    pub(super) versions: Counter,
    pub(super) changes: Changes<'a>,
    emptied: Emptied,
    /// What is left of the batch's limits.
    value_bytes_left: usize,
    range_keys_left: usize,
}

impl<'a, 's> WriteSet<'a, 's> {
    pub(super) fn new(
        storage: &'s dyn Storage,
        scope: Scope<'s>,
        (versions, epoch): (Counter, VersionEpoch),
        (timers, now): (&'s Timers, Timestamp),
    ) -> Self {
        let (changes, emptied) = Default::default();
        Self {
            storage,
            scope,
            passes: &[],
            epoch,
            timers,
            now,
            versions,
            changes,
            emptied,
            value_bytes_left: 0,
            range_keys_left: 0,
        }
    }

    /// Runs a batch. The caller must store the resulting changes, unless the reply is
    /// [`Reply::Aborted`].
    pub(super) fn run(&mut self, batch: Batch<'a>) -> io::Result<Reply> {
        (self.value_bytes_left, self.range_keys_left) = (batch.allowance as usize, MAX_RANGE_KEYS);
        let mut outcomes = Vec::with_capacity(batch.operations.len());
        for (at, operation) in batch.operations.into_iter().enumerate() {
            let passes = self.passes.get(at).map_or(&[][..], Vec::as_slice);
            let outcome = match operation {
                Operation::Get(key, condition) => self.get(key, condition)?,
                Operation::Put(key, condition, value) => self.put(key, condition, value, None)?,
                Operation::PutExpiring(key, condition, value, ttl) => {
                    self.put(key, condition, value, Some(ttl))?
                }
                Operation::Touch(key, condition, ttl) => self.touch(key, condition, ttl)?,
                Operation::Delete(key, condition) => self.delete(key.as_bytes(), condition)?,
                Operation::DeleteRange(span) => self.delete_range(&span, passes)?,
                Operation::Check(key, condition) => {
                    let head = self.head(key.as_bytes())?;
                    check(head.as_deref(), condition)?.err().unwrap_or(Outcome::Checked)
                }
                Operation::CheckEmpty(span) => self.check_empty(&span, passes)?,
                Operation::CheckLock(name, token) => {
                    let is_held = locks::token(self.storage, name, self.timers.clock.applied())?
                        == Some(token);
                    if is_held { Outcome::Checked } else { Outcome::LockLost }
                }
                Operation::Increment(key, condition, by) => {
                    self.increment(key.as_bytes(), condition, by)?
                }
            };
            let is_cut_short = matches!(outcome, Outcome::RangeDeleted { rest: Some(_), .. });
            match batch.mode {
                Mode::Atomic if outcome.is_failure() => {
                    return Ok(Reply::Aborted(outcomes.len() as u32, outcome));
                }
                Mode::StopAtAllowance if outcome == Outcome::OverAllowance => break,
                _ => outcomes.push(outcome),
            }
            if is_cut_short {
                break;
            }
        }
        Ok(Reply::Outcomes(outcomes))
    }

    /// The [head](Storage::head) of a key's record, as the batch's earlier operations have left it.
    fn head(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        match self.changes.puts.get(key) {
            Some(record) => Ok(Some(record.clone())),
            None if self.changes.deletions.contains(key) => Ok(None),
            None => self.storage.head(Table::Keys, key),
        }
    }

    fn get(&mut self, key: &str, condition: Condition) -> io::Result<Outcome> {
        let head = self.head(key.as_bytes())?;
        let found = match check(head.as_deref(), condition)? {
            Err(unmet) => return Ok(unmet),
            Ok(None) => return Ok(Outcome::NoKey),
            Ok(Some(found)) if found.value_bytes > self.value_bytes_left => {
                return Ok(Outcome::OverAllowance);
            }
            Ok(Some(found)) => found,
        };
        self.value_bytes_left -= found.value_bytes;
        let head = head.as_ref().expect("it has been found");
        let value = found.shared_value(head, self.storage, key.as_bytes())?;
        let end = match self.changes.expiries.get(key) {
            Some(end) => *end,
            None => self.timers.expiries.get(self.storage, key)?,
        };
        Ok(match end {
            Some(end) => Outcome::FoundExpiring(found.version, value, end.since(self.now)),
            None => Outcome::Found(found.version, value),
        })
    }

    fn put(
        &mut self,
        key: &'a str,
        condition: Condition,
        value: &[u8],
        ttl: Option<Duration>,
    ) -> io::Result<Outcome> {
        // A plain put reads nothing, so it never waits for the disk.
        if condition != Condition::Always
            && let Err(unmet) = check(self.head(key.as_bytes())?.as_deref(), condition)?
        {
            return Ok(unmet);
        }
        let Some(version) = self.store(key.as_bytes(), value) else {
            return Ok(Outcome::Exhausted);
        };
        self.expire(key, ttl);
        Ok(Outcome::Written(version))
    }

    /// Writes a value under a new version, unless none is left.
    fn store(&mut self, key: &'a [u8], value: &[u8]) -> Option<Version> {
        let version = self.versions.next(self.epoch)?;
        let record = records::record(version, value);
        if let Some(events) = &mut self.changes.events {
            events.push((version, key.into(), Some(record.clone())));
        }
        self.changes.puts.insert(key, record);
        Some(version)
    }

    /// Has a key expire after `ttl`, or with `None` never.
    fn expire(&mut self, key: &str, ttl: Option<Duration>) {
        if ttl.is_some() || self.may_have_expiries() {
            self.changes.expiries.insert(key.to_owned(), ttl.map(|ttl| self.now.after(ttl)));
        }
    }

    fn may_have_expiries(&self) -> bool {
        !(self.timers.expiries.are_unused() && self.changes.expiries.is_empty())
    }

    fn touch(&mut self, key: &str, condition: Condition, ttl: Duration) -> io::Result<Outcome> {
        Ok(match check(self.head(key.as_bytes())?.as_deref(), condition)? {
            Err(unmet) => unmet,
            Ok(None) => Outcome::NoKey,
            Ok(Some(found)) => {
                self.expire(key, Some(ttl));
                Outcome::Written(found.version)
            }
        })
    }

    fn increment(&mut self, key: &'a [u8], condition: Condition, by: i64) -> io::Result<Outcome> {
        let head = self.head(key)?;
        let old = match check(head.as_deref(), condition)? {
            Err(unmet) => return Ok(unmet),
            Ok(None) => Some(0),
            Ok(Some(found)) if found.value_bytes > MAX_NUMBER_BYTES => None,
            Ok(Some(found)) => {
                let value = found.value(self.storage, key)?;
                str::from_utf8(value.trim_ascii()).ok().and_then(|text| text.parse::<i64>().ok())
            }
        };
        let Some(old) = old else { return Ok(Outcome::NotANumber) };
        let Some(new) = old.checked_add(by) else { return Ok(Outcome::Overflow) };
        let version = self.store(key, new.to_string().as_bytes());
        Ok(version.map_or(Outcome::Exhausted, |version| Outcome::Incremented(version, new)))
    }

    fn check_empty(&self, span: &Span, passes: &[Pass]) -> io::Result<Outcome> {
        let mut is_empty = self.changes.puts_in(span).next().is_none();
        self.scope.walk((self.storage, Table::Keys), span, Direction::Forward, &mut |key, _| {
            is_empty &= self.is_dealt_with(key, passes);
            Ok(if is_empty { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        Ok(if is_empty { Outcome::Checked } else { Outcome::NotEmpty })
    }

    fn delete(&mut self, key: &'a [u8], condition: Condition) -> io::Result<Outcome> {
        let head = self.head(key)?;
        Ok(match check(head.as_deref(), condition)? {
            Err(unmet) => unmet,
            Ok(None) => Outcome::NoKey,
            Ok(Some(_)) => {
                self.remove(key.into());
                Outcome::Deleted
            }
        })
    }

    /// Whether an operation on a range passes over a stored key.
    fn is_dealt_with(&self, key: &[u8], passes: &[Pass]) -> bool {
        self.changes.deletions.contains(key)
            || passes.iter().any(|it| it.has_passed(self.scope.scheme, key))
    }

    fn delete_range(&mut self, span: &Span, passes: &[Pass]) -> io::Result<Outcome> {
        let found = self.first_keys(span, self.range_keys_left + 1, passes)?;
        let (keys, mut found) = (found.len().min(self.range_keys_left), found.into_iter());
        found.by_ref().take(keys).for_each(|key| self.remove(key.into()));
        self.range_keys_left -= keys;
        let rest = found.next().map(|key| records::text(&key)).transpose()?;
        Ok(Outcome::RangeDeleted { keys: keys as u64, rest })
    }

    /// Deletes a key that exists.
    pub(super) fn remove(&mut self, key: Cow<'a, [u8]>) {
        if self.may_have_expiries() {
            self.expire(&String::from_utf8_lossy(&key), None);
        }
        // With no version left for the deletion, the history cannot be whole any more.
        self.changes.events = self.changes.events.take().and_then(|mut events| {
            events.push((self.versions.next(self.epoch)?, key.clone(), None));
            Some(events)
        });
        self.changes.puts.remove(&*key);
        self.changes.deletions.insert(key);
    }

    /// Returns keys of the span. The first `count` of them are the span's first keys, and after those
    /// there may be gaps. The span is marked as emptied, so the batch must end unless the caller
    /// deletes every key that is returned.
    fn first_keys(
        &mut self,
        span: &Span,
        count: usize,
        passes: &[Pass],
    ) -> io::Result<BTreeSet<Vec<u8>>> {
        let mut found = BTreeSet::new();
        // After earlier passes some keys are left alone, so the span does not count as emptied.
        let emptied = if passes.is_empty() { &mut self.emptied } else { &mut Emptied::default() };
        for part in emptied.add(span.range()) {
            let part = Span::between(&part.start, &part.end);
            self.scope.walk(
                (self.storage, Table::Keys),
                &part,
                Direction::Forward,
                &mut |key, _| {
                    if !self.is_dealt_with(key, passes) {
                        found.insert(key.to_vec());
                    }
                    let has_room = found.len() < count;
                    Ok(if has_room { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
                },
            )?;
        }
        found.extend(self.changes.puts_in(span).map(<[u8]>::to_vec));
        Ok(found)
    }
}

/// Returns the summary of the record with this head, if the condition holds. Otherwise it returns the
/// outcome to report.
fn check(
    head: Option<&[u8]>,
    condition: Condition,
) -> io::Result<Result<Option<Summary<'_>>, Outcome>> {
    let summary = head.map(Summary::of).transpose()?;
    let version = summary.as_ref().map(|summary| summary.version);
    Ok(if condition.holds(version) { Ok(summary) } else { Err(Outcome::Unmet(version)) })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::Read;
    use std::ops::Range;

    use itertools::Itertools;
    use raftstore::Snapshot;

    use super::super::memory::Memory;
    use super::super::storage::{View, Visitor};
    use super::*;
    use crate::store::Period;

    /// A storage that counts the keys which its walks visit.
    struct Counted(Memory, Cell<usize>);

    impl Storage for Counted {
        fn get(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
            self.0.get(table, key)
        }

        fn walk(
            &self,
            of: Table,
            keys: Range<&[u8]>,
            way: Direction,
            to: Visitor,
        ) -> io::Result<()> {
            self.0.walk(of, keys, way, &mut |key, head| {
                self.1.update(|visits| visits + 1);
                to(key, head)
            })
        }

        fn set(&mut self, table: Table, key: &[u8], value: Option<Bytes>) {
            self.0.set(table, key, value);
        }

        fn remove_period(&mut self, period: Period) {
            self.0.remove_period(period);
        }

        fn view(&self, start: &[u8], last: Table) -> View {
            self.0.view(start, last)
        }

        fn snapshot(&self) -> Snapshot {
            self.0.snapshot()
        }

        fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
            self.0.restore(snapshot)
        }
    }

    #[test]
    fn ranges_that_overlap_in_any_way_visit_each_stored_key_once() {
        let keys = (0..300).map(|number| format!("{number:03}")).collect_vec();
        let mut storage = Counted(Memory::new(Box::new(drop)), Cell::new(0));
        for key in &keys {
            storage.set(Table::Keys, key.as_bytes(), Some(records::record(Version(1), b"")));
        }
        for seed in 0..20 {
            let (mut random, mut left) =
                (fastrand::Rng::with_seed(seed), BTreeSet::from_iter(&keys));
            let (mut operations, mut expected) = (Vec::new(), Vec::new());
            for longest in (1..60).chain([keys.len(); 10]) {
                let first = if longest < keys.len() { random.usize(..keys.len()) } else { 0 };
                let end = keys.get(first + random.usize(longest / 2..=longest));
                let span = Span::new(Some(&keys[first]), end.map(String::as_str));
                let keys = left.extract_if(.., |key| span.contains(key)).count() as u64;
                expected.push(Outcome::RangeDeleted { keys, rest: None });
                operations.push(Operation::DeleteRange(span));
            }
            let scope = Scope {
                scheme: super::super::Scheme::Range,
                region: &super::super::Region::new("", None),
            };
            let timers = Timers::load(&storage).unwrap();
            let mut write_set = WriteSet::new(
                &storage,
                scope,
                (Counter(1), VersionEpoch(0)),
                (&timers, Timestamp(0)),
            );
            let reply = write_set.run(Batch { mode: Mode::Atomic, allowance: 0, operations });
            assert_eq!(reply.unwrap(), Reply::Outcomes(expected), "seed {seed}");
            assert_eq!(storage.1.take(), keys.len() - left.len(), "seed {seed}");
        }
    }
}
