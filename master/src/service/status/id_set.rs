//! A set of partition ids that is small enough to send: about a byte for each id.

use itertools::Itertools;
use raftstore::PartitionId;
use serde::{Deserialize, Serialize};

/// Partition ids in rising order, each stored as its distance from the one before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct IdSet(Vec<u64>);

impl FromIterator<PartitionId> for IdSet {
    fn from_iter<I: IntoIterator<Item = PartitionId>>(ids: I) -> Self {
        let rising = ids.into_iter().map(|id| id.0).sorted_unstable().dedup();
        Self([0].into_iter().chain(rising).tuple_windows().map(|(last, id)| id - last).collect())
    }
}

impl IdSet {
    pub(crate) fn ids(&self) -> impl Iterator<Item = PartitionId> {
        self.0.iter().scan(0_u64, |last, &gap| {
            *last = last.checked_add(gap)?;
            Some(PartitionId(*last))
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}
