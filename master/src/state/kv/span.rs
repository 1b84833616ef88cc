//! A run of keys in byte order.

use std::ops::Range;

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

/// No UTF-8 has this byte, so it is past every key.
const BEYOND: u8 = u8::MAX;

impl Span {
    pub(crate) fn new(start: Option<&str>, end: Option<&str>) -> Self {
        Self::between(start.unwrap_or_default().as_bytes(), end.map_or(&[BEYOND], str::as_bytes))
    }

    pub(crate) fn of_prefix(prefix: impl AsRef<[u8]>) -> Self {
        Self::between(prefix.as_ref(), &[prefix.as_ref(), &[BEYOND]].concat())
    }

    fn between(start: &[u8], end: &[u8]) -> Self {
        Self { start: start.to_vec(), end: start.max(end).to_vec() }
    }

    pub(crate) fn range(&self) -> Range<&[u8]> {
        // A span that was decoded has not been checked.
        &self.start[..]..self.start.as_slice().max(&self.end)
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

    /// The part that one who goes in this direction has left on coming to `key`.
    pub(crate) fn onward(&self, key: &str, direction: Direction) -> Self {
        match direction {
            Direction::Forward => self.intersection(&Self::new(Some(key), None)),
            Direction::Reverse => self.intersection(&Self::new(None, Some(&successor(key)))),
        }
    }

    /// The part that they have passed by then.
    pub(crate) fn short_of(&self, key: &str, direction: Direction) -> Self {
        match direction {
            Direction::Forward => self.intersection(&Self::new(None, Some(key))),
            Direction::Reverse => self.intersection(&Self::new(Some(&successor(key)), None)),
        }
    }
}

fn successor(key: &str) -> String {
    format!("{key}\0")
}
