//! Carries out a batch on a draft of the keys, so that an atomic one that fails has changed nothing.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::ops::{Bound, ControlFlow};

use raftstore::Bytes;

use super::records::{self, Ledger, Record, Summary};
use super::storage::Storage;
use super::{Batch, Condition, Mode, Operation, Outcome, Reply, Span, Version, VersionEpoch};
use crate::store::{Direction, Table};

/// The most keys that the ranges of one command delete, so that no command holds its partition up.
/// Replicas must agree on it.
pub(crate) const MAX_RANGE_KEYS: usize = 10_000;

/// Records by key. `None` is a deletion.
pub(super) type Changes<'a> = BTreeMap<Cow<'a, [u8]>, Option<Bytes>>;

pub(super) struct Draft<'a, 's> {
    storage: &'s dyn Storage,
    epoch: VersionEpoch,
    pub(super) ledger: Ledger,
    pub(super) changes: Changes<'a>,
    /// What is left of the batch's limits.
    value_bytes_left: usize,
    range_keys_left: usize,
}

impl<'a, 's> Draft<'a, 's> {
    pub(super) fn new(storage: &'s dyn Storage, ledger: Ledger, epoch: VersionEpoch) -> Self {
        let changes = Changes::new();
        Self { storage, epoch, ledger, changes, value_bytes_left: 0, range_keys_left: 0 }
    }

    /// The draft is to be kept, unless the reply is [`Reply::Aborted`].
    pub(super) fn run(&mut self, batch: Batch<'a>) -> io::Result<Reply> {
        (self.value_bytes_left, self.range_keys_left) = (batch.allowance as usize, MAX_RANGE_KEYS);
        let mut outcomes = Vec::with_capacity(batch.operations.len());
        for operation in batch.operations {
            let outcome = match operation {
                Operation::Get(key, condition) => self.get(key.as_bytes(), condition)?,
                Operation::Put(key, condition, value) => {
                    self.put(key.as_bytes(), condition, value)?
                }
                Operation::Delete(key, condition) => self.delete(key.as_bytes(), condition)?,
                Operation::DeleteRange(span) => self.delete_range(&span)?,
            };
            let is_cut_short = matches!(outcome, Outcome::RangeDeleted { rest: Some(_), .. });
            let is_refusal =
                matches!(outcome, Outcome::Unmet(_) | Outcome::OverAllowance | Outcome::Exhausted);
            match batch.mode {
                Mode::Atomic if is_cut_short || is_refusal => {
                    return Ok(Reply::Aborted(outcomes.len() as u32, outcome));
                }
                Mode::Tentative if outcome == Outcome::OverAllowance => break,
                _ => outcomes.push(outcome),
            }
            if is_cut_short {
                break;
            }
        }
        Ok(Reply::Outcomes(outcomes))
    }

    fn head(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        match self.changes.get(key) {
            Some(change) => Ok(change.clone()),
            None => self.storage.head(Table::Keys, key),
        }
    }

    fn get(&mut self, key: &[u8], condition: Condition) -> io::Result<Outcome> {
        let head = self.head(key)?;
        Ok(match check(head.as_deref(), condition)? {
            Err(unmet) => unmet,
            Ok(None) => Outcome::NoKey,
            Ok(Some(found)) if found.value_bytes > self.value_bytes_left => Outcome::OverAllowance,
            Ok(Some(found)) => {
                self.value_bytes_left -= found.value_bytes;
                Outcome::Found(found.version, found.value(self.storage, key)?)
            }
        })
    }

    fn put(&mut self, key: &'a [u8], condition: Condition, value: &[u8]) -> io::Result<Outcome> {
        let head = self.head(key)?;
        let old = match check(head.as_deref(), condition)? {
            Ok(old) => old,
            Err(unmet) => return Ok(unmet),
        };
        let Some(version) = self.ledger.versions.take(self.epoch, 1).map(Version) else {
            return Ok(Outcome::Exhausted);
        };
        if let Some(old) = old {
            self.discount(key, old.value_bytes);
        }
        self.ledger.extent.records += 1;
        self.ledger.extent.bytes += (key.len() + value.len()) as u64;
        self.changes.insert(key.into(), Some(records::stored(&Record { version, value })));
        Ok(Outcome::Written(version))
    }

    fn delete(&mut self, key: &'a [u8], condition: Condition) -> io::Result<Outcome> {
        let head = self.head(key)?;
        Ok(match check(head.as_deref(), condition)? {
            Err(unmet) => unmet,
            Ok(None) => Outcome::NoKey,
            Ok(Some(old)) => {
                self.discount(key, old.value_bytes);
                self.changes.insert(key.into(), None);
                Outcome::Deleted
            }
        })
    }

    fn delete_range(&mut self, span: &Span) -> io::Result<Outcome> {
        let mut doomed = self.first_keys(span, self.range_keys_left + 1)?.into_iter();
        let mut keys = 0;
        for (key, value_bytes) in doomed.by_ref().take(self.range_keys_left) {
            self.discount(&key, value_bytes);
            self.changes.insert(key.into(), None);
            keys += 1;
        }
        self.range_keys_left -= keys;
        let rest = doomed.next().map(|(key, _)| records::text(&key)).transpose()?;
        Ok(Outcome::RangeDeleted { keys: keys as u64, rest })
    }

    /// Keys of the span with the lengths of their values. The first `count` have none missing.
    fn first_keys(&self, span: &Span, count: usize) -> io::Result<BTreeMap<Vec<u8>, usize>> {
        let (range, mut found) = (span.range(), BTreeMap::new());
        self.storage.walk(Table::Keys, range.clone(), Direction::Forward, &mut |key, head| {
            if !self.changes.contains_key(key) {
                found.insert(key.to_vec(), Summary::of(head)?.value_bytes);
            }
            Ok(if found.len() < count { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        let bounds = (Bound::Included(range.start), Bound::Excluded(range.end));
        for (key, change) in self.changes.range::<[u8], _>(bounds) {
            if let Some(record) = change {
                found.insert(key.to_vec(), Summary::of(record)?.value_bytes);
            }
        }
        Ok(found)
    }

    fn discount(&mut self, key: &[u8], value_bytes: usize) {
        self.ledger.extent.records -= 1;
        self.ledger.extent.bytes -= (key.len() + value_bytes) as u64;
    }
}

/// The record with this head, if the condition holds of it.
fn check(
    head: Option<&[u8]>,
    condition: Condition,
) -> io::Result<Result<Option<Summary<'_>>, Outcome>> {
    let summary = head.map(Summary::of).transpose()?;
    let version = summary.as_ref().map(|summary| summary.version);
    Ok(if condition.holds(version) { Ok(summary) } else { Err(Outcome::Unmet(version)) })
}
