//! Numbers that only grow: the versions of keys, the tokens of locks, and the ids of sequences.
//!
//! Each has an epoch in its high bits and a count below. Whatever starts a partition afresh or rolls
//! it back must raise the epoch. All stay below 2^53, so JSON keeps them exact.

use std::fmt;

use serde::{Deserialize, Serialize};

const COUNT_BITS: u32 = 45;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct VersionEpoch(pub(crate) u8);

impl VersionEpoch {
    /// The epoch in which a number was given out, if it can have been.
    pub(crate) fn of(number: u64) -> Option<Self> {
        u8::try_from(number >> COUNT_BITS).ok().map(Self)
    }

    /// This epoch raised by so many recoveries, if there is room.
    pub(crate) fn after(self, recoveries: u8) -> Option<Self> {
        self.0.checked_add(recoveries).map(Self)
    }

    pub(super) fn has_given(self, version: Version) -> bool {
        version.0 >> COUNT_BITS == u64::from(self.0)
    }
}

/// Each write of a key and each new holder of a lock gets its partition's next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Version(pub(crate) u64);

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The last number that was given out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Counter(pub(super) u64);

impl Counter {
    /// Gives out `count` numbers and returns the first, unless the epoch has too few left.
    pub(super) fn take(&mut self, epoch: VersionEpoch, count: u32) -> Option<u64> {
        let floor = u64::from(epoch.0) << COUNT_BITS;
        let before = self.0.max(floor);
        let last = before + u64::from(count);
        (last - floor < 1 << COUNT_BITS).then(|| {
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
        assert_eq!(counter.take(VersionEpoch(1), 1), Some((1 << 45) + 1));

        let mut counter = Counter((1 << 53) - 2);
        assert_eq!(counter.take(VersionEpoch(u8::MAX), 1), Some((1 << 53) - 1));
        assert_eq!(counter.take(VersionEpoch(u8::MAX), 1), None);
    }
}
