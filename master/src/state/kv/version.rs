//! Numbers that only grow: the versions of keys, the tokens of locks, and the ids of sequences.
//!
//! A partition counts them within an *epoch*, which is a range of 2^45 numbers. Whatever starts a
//! partition afresh or rolls it back must give it an epoch above all its earlier numbers, or one could
//! be given out twice. All numbers stay below 2^53, so JSON keeps them exact.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How many numbers an epoch spans.
const EPOCH_LENGTH: u64 = 1 << 45;

/// A lower or upper bound on versions, tokens and ids alike. It is unrelated to the watermark of a
/// lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct NumberBound(pub(crate) u64);

impl NumberBound {
    /// Every number is below this.
    pub(crate) const LIMIT: Self = Self(1 << 53);

    pub(crate) fn plus(self, numbers: u64) -> Self {
        Self(self.0.saturating_add(numbers))
    }

    pub(crate) fn plus_epochs(self, epochs: u16) -> Self {
        self.plus(u64::from(epochs) * EPOCH_LENGTH)
    }
}

/// Names one of the 256 epochs that begin at a multiple of 2^45.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct EpochNumber(pub(crate) u8);

impl EpochNumber {
    pub(crate) fn containing(number: NumberBound) -> Self {
        Self(u8::try_from(number.0 / EPOCH_LENGTH).unwrap_or(u8::MAX))
    }

    pub(crate) fn floor(self) -> NumberBound {
        NumberBound::default().plus_epochs(self.0.into())
    }
}

/// An epoch, given by its floor: the 2^45 numbers that follow it. The floor can be any number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct VersionEpoch(pub(crate) u64);

impl VersionEpoch {
    /// The epoch to count in after so many recoveries, or `None` if it would start past the limit. A
    /// recovery can lose acknowledged commands, so each one moves the partition up by a whole epoch.
    pub(crate) fn after(self, recoveries: u8) -> Option<Self> {
        let floor = NumberBound(self.0).plus_epochs(recoveries.into());
        (floor < NumberBound::LIMIT).then_some(Self(floor.0))
    }

    /// Whether `version` lies within this epoch.
    pub(super) fn has_given(self, version: Version) -> bool {
        (self.0 + 1..self.0 + EPOCH_LENGTH).contains(&version.0)
    }
}

/// The version of a key, or the token of a lock. Each write of a key and each new holder of a lock gets
/// the partition's next number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Version(pub(crate) u64);

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A source of growing numbers. It holds the last number that it gave out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Counter(pub(super) u64);

impl Counter {
    pub(super) fn last(self) -> Version {
        Version(self.0)
    }

    pub(super) fn next(&mut self, epoch: VersionEpoch) -> Option<Version> {
        self.take(epoch, 1).map(Version)
    }
    /// Gives out `count` numbers and returns the first, unless the epoch has too few left.
    pub(super) fn take(&mut self, epoch: VersionEpoch, count: u32) -> Option<u64> {
        let before = self.0.max(epoch.0);
        let last = before + u64::from(count);
        (last - epoch.0 < EPOCH_LENGTH && last < NumberBound::LIMIT.0).then(|| {
            self.0 = last;
            before + 1
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_epoch_outranks_any_count_and_all_stay_below_two_to_the_53() {
        let mut counter = Counter((1 << 45) - 4);
        assert_eq!(counter.take(VersionEpoch(0), 4), None);
        assert_eq!(counter.take(VersionEpoch(0), 3), Some((1 << 45) - 3));
        assert_eq!(counter.take(VersionEpoch(0), 1), None);
        assert_eq!(counter.take(VersionEpoch(1 << 45), 1), Some((1 << 45) + 1));

        for last_epoch in [255 << 45, (1 << 53) - 9].map(VersionEpoch) {
            let mut counter = Counter((1 << 53) - 2);
            assert_eq!(counter.take(last_epoch, 1), Some((1 << 53) - 1));
            assert_eq!((counter.take(last_epoch, 1), last_epoch.after(1)), (None, None));
        }
    }
}
