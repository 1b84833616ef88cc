//! What a batch has changed so far, before anything is stored.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::{Bound, Range};

use itertools::Itertools;
use raftstore::Bytes;

use super::{Span, Version};
use crate::base::timestamp::Timestamp;

/// A change's version, its key, and the key's new record if it has one.
pub(super) type Event<'a> = (Version, Cow<'a, [u8]>, Option<Bytes>);

/// The pending puts and deletions. A key that is in both was put last, so its put wins. The two are
/// kept apart so that a range deletion can find the puts without stepping over the deletions.
#[derive(Default)]
pub(super) struct Changes<'a> {
    pub(super) puts: BTreeMap<&'a [u8], Bytes>,
    pub(super) deletions: BTreeSet<Cow<'a, [u8]>>,
    /// The keys' new expiries, where `None` clears one.
    pub(super) expiries: BTreeMap<String, Option<Timestamp>>,
    /// Each put with its record, and each deletion, in order. It is `None` unless they are for the history.
    pub(super) events: Option<Vec<Event<'a>>>,
}

impl<'a> Changes<'a> {
    pub(super) fn is_empty(&self) -> bool {
        self.puts.is_empty() && self.deletions.is_empty() && self.expiries.is_empty()
    }

    pub(super) fn puts_in(&self, span: &Span) -> impl Iterator<Item = &[u8]> {
        self.puts.range::<[u8], _>(span.bounds()).map(|(key, _)| *key)
    }

    /// Returns each key with its record, in the order in which they must be stored. `None` is a
    /// deletion.
    pub(super) fn into_records(self) -> impl Iterator<Item = (Cow<'a, [u8]>, Option<Bytes>)> {
        let puts = self.puts.into_iter().map(|(key, record)| (key.into(), Some(record)));
        self.deletions.into_iter().map(|key| (key, None)).chain(puts)
    }
}

/// The ranges whose stored keys the batch has deleted, as a map from each range's end to its start.
///
/// No range is walked twice, so a batch steps over each stored key at most once. The same holds for the
/// engine's own marks of deleted keys. Those differ between replicas, so they cannot be charged to a
/// limit instead.
#[derive(Default)]
pub(super) struct Emptied(BTreeMap<Vec<u8>, Vec<u8>>);

impl Emptied {
    /// Adds a range, and returns the parts of it that were not covered before, in order.
    pub(super) fn add(&mut self, range: Range<&[u8]>) -> Vec<Range<Vec<u8>>> {
        let (mut first, mut rest) = (range.start.to_vec(), range.start.to_vec());
        let mut parts = Vec::new();
        let onward = (Bound::Included(range.start), Bound::Unbounded);
        let met = self.0.range::<[u8], _>(onward).take_while(|(_, start)| start[..] <= *range.end);
        for (end, start) in met.map(|(end, start)| (end.clone(), start.clone())).collect_vec() {
            self.0.remove(&end);
            first = first.min(start.clone());
            parts.push(mem::replace(&mut rest, end)..start);
        }
        self.0.insert(range.end.max(&rest).to_vec(), first);
        parts.push(rest..range.end.to_vec());
        parts.retain(|part| !part.is_empty());
        parts
    }
}
