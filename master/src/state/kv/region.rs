//! The run of keys, or of hashes, that a partition owns.
//!
//! Every key, lock and sequence lies at a *point*. In a range volume that is its name, and in a hash volume
//! its hash as 16 hex digits. So in both kinds a partition owns the points between two strings.

use std::io;
use std::ops::{ControlFlow, Deref, Range};

use serde::{Deserialize, Serialize};

use super::Span;
use super::routing::{common_hash, hash};
use super::storage::{Storage, Visitor};
use crate::store::{Direction, Table};

/// How a volume finds the point of a name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scheme {
    Hash,
    Range,
}

/// Where a name lies. Points sort as their bytes do.
pub(crate) enum Point<'a> {
    Name(&'a [u8]),
    Hash([u8; 16]),
}

impl Point<'_> {
    pub(super) fn of_hash(hash: u64) -> Self {
        let digit = |at| b"0123456789abcdef"[(hash >> (60 - 4 * at)) as usize % 16];
        Self::Hash(std::array::from_fn(digit))
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(self).into_owned()
    }
}

impl Deref for Point<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Name(name) => name,
            Self::Hash(digits) => digits,
        }
    }
}

/// The hash that a point of a hash volume stands for. The empty point is the start of all.
pub(super) fn hash_at(point: &str) -> u64 {
    u64::from_str_radix(point, 16).unwrap_or_default()
}

impl Scheme {
    pub(crate) fn point(self, name: &[u8]) -> Point<'_> {
        match self {
            Self::Hash => Point::of_hash(hash(name)),
            Self::Range => Point::Name(name),
        }
    }

    /// The points at which the keys of a span may lie.
    pub(crate) fn points(self, keys: &Span) -> Region {
        match (self, common_hash(keys)) {
            (Self::Range, _) => Region(keys.clone()),
            (Self::Hash, Some(hash)) => Region(Span::of_prefix(&*Point::of_hash(hash))),
            (Self::Hash, None) => Region::new("", None),
        }
    }
}

/// The points from a start up to, and not including, an end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Region(Span);

impl Region {
    pub(crate) fn new(start: &str, end: Option<&str>) -> Self {
        Self(Span::new(Some(start), end))
    }

    pub(crate) fn between(start: &[u8], end: &[u8]) -> Self {
        Self(Span::between(start, end))
    }

    /// The first point and the end, which need not be text.
    pub(crate) fn range(&self) -> Range<&[u8]> {
        self.0.range()
    }

    /// What is left of this region from the end of `part` on.
    pub(crate) fn after(&self, part: &Self) -> Self {
        Self::between(part.range().end.max(self.range().start), self.range().end)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (own, other) = (self.range(), other.range());
        own.start.max(other.start) < own.end.min(other.end)
    }

    pub(super) fn empty() -> Self {
        Self::new("", Some(""))
    }

    pub(crate) fn start(&self) -> &str {
        str::from_utf8(self.0.range().start).unwrap_or_default()
    }

    /// The end, or `None` if the region has every point from its start on.
    pub(crate) fn end(&self) -> Option<&str> {
        str::from_utf8(self.0.range().end).ok()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contains(&self, point: &[u8]) -> bool {
        self.0.range().contains(&point)
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        Self(self.0.intersection(&other.0))
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        other.is_empty() || self.intersection(other) == *other
    }

    /// Whether the `regions` together have all the points of this one.
    pub(super) fn is_covered_by<'a>(&self, regions: impl IntoIterator<Item = &'a Self>) -> bool {
        let mut ranges: Vec<_> = regions.into_iter().map(|region| region.0.range()).collect();
        ranges.sort_by_key(|range| range.start);
        let reach = ranges.into_iter().fold(self.0.range().start, |reach, range| {
            if range.start <= reach { reach.max(range.end) } else { reach }
        });
        reach >= self.0.range().end
    }

    /// This region and the one that follows it. An empty region adds nothing.
    pub(super) fn followed_by(&self, next: &Self) -> Self {
        Self::new(if self.is_empty() { next.start() } else { self.start() }, next.end())
    }

    /// The point half way through a region of hashes, unless it has only one.
    pub(crate) fn middle_hash(&self) -> Option<String> {
        let (start, last) = self.hashes();
        (start < last).then(|| Point::of_hash(start.midpoint(last) + 1).text())
    }

    /// The first and the last of a region's hashes.
    pub(super) fn hashes(&self) -> (u64, u64) {
        (hash_at(self.start()), self.end().map_or(0, hash_at).wrapping_sub(1))
    }
}

/// The names that lie in a region.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub(super) scheme: Scheme,
    pub(super) region: &'a Region,
}

impl Scope<'_> {
    pub(super) fn has(self, name: &[u8]) -> bool {
        self.region.contains(&self.scheme.point(name))
    }

    /// The points of the region at which the keys of a span may lie.
    pub(super) fn points(self, keys: &Span) -> Region {
        self.region.intersection(&self.scheme.points(keys))
    }

    /// The narrowest span that has all the names.
    pub(super) fn span(self) -> Span {
        match self.scheme {
            Scheme::Hash => Span::new(None, None),
            Scheme::Range => self.region.0.clone(),
        }
    }

    /// The spans that have all the other names.
    pub(super) fn spans_outside(self) -> Vec<Span> {
        let below = Span::new(None, Some(self.region.start()));
        let above = self.region.end().map(|end| Span::new(Some(end), None));
        match self.scheme {
            Scheme::Hash => vec![Span::new(None, None)],
            Scheme::Range => [below].into_iter().chain(above).collect(),
        }
    }

    /// Walks those of a span's names that are in the scope. A partition may store others during a hand-over.
    pub(super) fn walk(
        self,
        (storage, table): (&dyn Storage, Table),
        keys: &Span,
        direction: Direction,
        visit: Visitor,
    ) -> io::Result<()> {
        let keys = keys.intersection(&self.span());
        storage.walk(table, keys.range(), direction, &mut |key, head| {
            if self.has(key) { visit(key, head) } else { Ok(ControlFlow::Continue(())) }
        })
    }
}
