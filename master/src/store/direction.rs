//! The two orders in which keys can be read.

use std::cmp::Ordering;

use itertools::Either;
use serde::{Deserialize, Serialize};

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

    /// Says which of two keys a scan in this direction visits first.
    pub(super) fn compare(self, left: &[u8], right: &[u8]) -> Ordering {
        match self {
            Self::Forward => left.cmp(right),
            Self::Reverse => right.cmp(left),
        }
    }
}
