//! A range of keys in byte order, as scans, range deletions and range partitions use it.

use std::ops::{Bound, Range};

use serde::{Deserialize, Serialize};

use crate::store::Direction;

/// The keys from `start` up to, and not including, `end`. The start is never past the end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Span {
    #[serde(with = "serde_bytes")]
    start: Vec<u8>,
    #[serde(with = "serde_bytes")]
    end: Vec<u8>,
}

/// This byte never occurs in UTF-8, so it sorts after every key.
const BEYOND: u8 = u8::MAX;

impl Span {
    /// Builds a span, where `None` leaves that side unbounded.
    pub(crate) fn new(start: Option<&str>, end: Option<&str>) -> Self {
        Self::between(start.unwrap_or_default().as_bytes(), end.map_or(&[BEYOND], str::as_bytes))
    }

    pub(crate) fn of_prefix(prefix: impl AsRef<[u8]>) -> Self {
        Self::between(prefix.as_ref(), &[prefix.as_ref(), &[BEYOND]].concat())
    }

    pub(crate) fn between(start: &[u8], end: &[u8]) -> Self {
        Self { start: start.to_vec(), end: start.max(end).to_vec() }
    }

    pub(crate) fn range(&self) -> Range<&[u8]> {
        // A span that was decoded has not been checked, and its start could be past its end.
        &self.start[..]..self.start.as_slice().max(&self.end)
    }

    /// The span as a map of byte strings takes it.
    pub(super) fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>) {
        (Bound::Included(self.range().start), Bound::Excluded(self.range().end))
    }

    /// The longest prefix that the start and the end share. All the span's keys have it.
    pub(crate) fn common_prefix(&self) -> &[u8] {
        &self.start[..shared_length(&self.start, &self.end)]
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.range().is_empty()
    }

    pub(crate) fn contains(&self, key: &str) -> bool {
        self.range().contains(&key.as_bytes())
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        Self::between((&self.start).max(&other.start), (&self.end).min(&other.end))
    }

    /// The part of the span that a scan in `direction` has yet to cover when it reaches `key`,
    /// including `key`.
    pub(crate) fn onward(&self, key: &str, direction: Direction) -> Self {
        match direction {
            Direction::Forward => self.intersection(&Self::new(Some(key), None)),
            Direction::Reverse => self.intersection(&Self::new(None, Some(&successor(key)))),
        }
    }

    /// The part of the span that a scan in `direction` has covered before it reaches `key`.
    pub(crate) fn short_of(&self, key: &str, direction: Direction) -> Self {
        match direction {
            Direction::Forward => self.intersection(&Self::new(None, Some(key))),
            Direction::Reverse => self.intersection(&Self::new(Some(&successor(key)), None)),
        }
    }
}

/// The first key after `key`.
fn successor(key: &str) -> String {
    format!("{key}\0")
}

/// How many bytes two keys have in common at their starts.
pub(super) fn shared_length(one: &[u8], other: &[u8]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}
