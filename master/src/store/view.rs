//! A space's records in order: its layers of changes, over what the disk has.
//!
//! A view stays right for as long as no later stage reaches the disk. Earlier ones may be reaching
//! it, but only at keys where a layer wins.

use std::cmp::Ordering;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use itertools::{Either, EitherOrBoth, Itertools};
use raftstore::Bytes;
use serde::{Deserialize, Serialize};

use super::disk::{Disk, Found};
use super::overlay::{Layer, changes_in};

/// The order in which a scan visits keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Direction {
    Forward,
    Reverse,
}

impl Direction {
    /// Iterates over `ascending` in this direction.
    pub(crate) fn order<I: DoubleEndedIterator>(
        self,
        ascending: I,
    ) -> impl Iterator<Item = I::Item> {
        match self {
            Self::Forward => Either::Left(ascending),
            Self::Reverse => Either::Right(ascending.rev()),
        }
    }

    fn compare(self, left: &[u8], right: &[u8]) -> Ordering {
        match self {
            Self::Forward => left.cmp(right),
            Self::Reverse => right.cmp(left),
        }
    }
}

pub(super) struct View {
    /// The layers of changes, newest first.
    pub(super) layers: Vec<Arc<Layer>>,
}

pub(super) enum Record<'a> {
    Stored(Found),
    Changed(&'a [u8], &'a Bytes),
}

impl Record<'_> {
    pub(super) fn key(&self) -> &[u8] {
        match self {
            Self::Stored(found) => found.key(),
            Self::Changed(key, _) => key,
        }
    }

    pub(super) fn head(&self) -> io::Result<&[u8]> {
        match self {
            Self::Stored(found) => found.head(),
            Self::Changed(_, value) => Ok(value),
        }
    }

    pub(super) fn value(&self, disk: &Disk) -> io::Result<Bytes> {
        match self {
            Self::Stored(found) => disk.value(found),
            Self::Changed(_, value) => Ok(Bytes::clone(value)),
        }
    }
}

impl View {
    pub(super) fn records<'a>(
        &'a self,
        disk: &'a Disk,
        range: Range<Vec<u8>>,
        direction: Direction,
    ) -> impl Iterator<Item = io::Result<Record<'a>>> {
        let by_age = self.layers.iter().enumerate().map(|(age, layer)| {
            let changes = direction.order(changes_in(layer, &range));
            changes.map(move |(key, value)| (&key[..], age, value))
        });
        let changes = by_age
            .collect_vec()
            .into_iter()
            .kmerge_by(move |left: &(&[u8], usize, _), right: &(&[u8], usize, _)| {
                direction.compare(left.0, right.0).then(left.1.cmp(&right.1)).is_lt()
            })
            .dedup_by(|left, right| left.0 == right.0);
        let merged = disk.scan(range, direction).merge_join_by(changes, move |found, changed| {
            found.as_ref().map_or(Ordering::Less, |found| direction.compare(found.key(), changed.0))
        });
        merged.filter_map(|either| match either {
            EitherOrBoth::Left(found) => Some(found.map(Record::Stored)),
            EitherOrBoth::Right((key, _, value)) | EitherOrBoth::Both(_, (key, _, value)) => {
                Some(Ok(Record::Changed(key, value.as_ref()?)))
            }
        })
    }
}
