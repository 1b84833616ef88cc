//! Carries out a batch on a draft of the keys, so that an atomic one that fails has changed nothing.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::{Bound, ControlFlow};

use raftstore::Bytes;

use super::records::{self, Summary};
use super::storage::Storage;
use super::version::Counter;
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
    pub(super) versions: Counter,
    pub(super) changes: Changes<'a>,
    /// What is left of the batch's limits.
    value_bytes_left: usize,
    range_keys_left: usize,
}

impl<'a, 's> Draft<'a, 's> {
    pub(super) fn new(storage: &'s dyn Storage, versions: Counter, epoch: VersionEpoch) -> Self {
        let changes = Changes::new();
        Self { storage, epoch, versions, changes, value_bytes_left: 0, range_keys_left: 0 }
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
        // A plain put reads nothing, so it never waits for the disk.
        if condition != Condition::Always
            && let Err(unmet) = check(self.head(key)?.as_deref(), condition)?
        {
            return Ok(unmet);
        }
        let Some(version) = self.versions.take(self.epoch, 1).map(Version) else {
            return Ok(Outcome::Exhausted);
        };
        self.changes.insert(key.into(), Some(records::record(version, value)));
        Ok(Outcome::Written(version))
    }

    fn delete(&mut self, key: &'a [u8], condition: Condition) -> io::Result<Outcome> {
        let head = self.head(key)?;
        Ok(match check(head.as_deref(), condition)? {
            Err(unmet) => unmet,
            Ok(None) => Outcome::NoKey,
            Ok(Some(_)) => {
                self.changes.insert(key.into(), None);
                Outcome::Deleted
            }
        })
    }

    fn delete_range(&mut self, span: &Span) -> io::Result<Outcome> {
        let found = self.first_keys(span, self.range_keys_left + 1)?;
        let (keys, mut found) = (found.len().min(self.range_keys_left), found.into_iter());
        self.changes.extend(found.by_ref().take(keys).map(|key| (key.into(), None)));
        self.range_keys_left -= keys;
        let rest = found.next().map(|key| records::text(&key)).transpose()?;
        Ok(Outcome::RangeDeleted { keys: keys as u64, rest })
    }

    /// Keys of the span, of which the first `count` have none missing.
    fn first_keys(&self, span: &Span, count: usize) -> io::Result<BTreeSet<Vec<u8>>> {
        let (range, mut found) = (span.range(), BTreeSet::new());
        self.storage.walk(Table::Keys, range.clone(), Direction::Forward, &mut |key, _| {
            if !self.changes.contains_key(key) {
                found.insert(key.to_vec());
            }
            Ok(if found.len() < count { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        let bounds = (Bound::Included(range.start), Bound::Excluded(range.end));
        let drafted = self.changes.range::<[u8], _>(bounds).filter(|(_, record)| record.is_some());
        found.extend(drafted.map(|(key, _)| key.to_vec()));
        Ok(found)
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
