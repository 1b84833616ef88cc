//! The version of a key: an epoch in the high bits, and below it the log index of the last write.
//!
//! A log only grows, so a key's version does too, even across a delete. Whatever starts a log
//! afresh or rolls it back must raise the epoch. Versions stay below 2^53, so JSON keeps them exact.

use std::fmt;

use raftstore::Index;
use serde::{Deserialize, Serialize};

const INDEX_BITS: u32 = 45;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct VersionEpoch(pub(crate) u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Version(pub(super) u64);

impl Version {
    /// `None` once the log has outgrown the epoch.
    pub(super) fn new(epoch: VersionEpoch, index: Index) -> Option<Self> {
        (index.0 < 1 << INDEX_BITS).then_some(Self(u64::from(epoch.0) << INDEX_BITS | index.0))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_epoch_outranks_any_index_and_all_stay_below_two_to_the_53() {
        let last = Index((1 << INDEX_BITS) - 1);
        assert!(Version::new(VersionEpoch(1), Index(1)) > Version::new(VersionEpoch(0), last));
        assert_eq!(Version::new(VersionEpoch(u8::MAX), last), Some(Version((1 << 53) - 1)));
        assert_eq!(Version::new(VersionEpoch(0), last + 1), None);
    }
}
