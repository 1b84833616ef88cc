//! Which partition owns which region, once a volume has split or merged.

use raftstore::PartitionId;
use serde::{Deserialize, Serialize};

use super::{Layout, Region, Scheme, Transfer};

/// A volume's partitions in the order of their regions. It only says where to ask: a partition's own record
/// decides what it serves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RouteTable {
    pub(crate) layout: Layout,
    pub(crate) partitions: Vec<PartitionId>,
}

impl RouteTable {
    /// Builds the table from each partition's first point, in order.
    pub(crate) fn new(scheme: Scheme, starts: Vec<(String, PartitionId)>) -> Self {
        let (mut splits, partitions): (Vec<_>, _) = starts.into_iter().unzip();
        splits.remove(0);
        Self { layout: Layout::divided(scheme, splits), partitions }
    }

    fn slots(&self) -> u32 {
        self.partitions.len() as u32
    }

    pub(crate) fn region(&self, slot: u32) -> Region {
        self.layout.region(slot, self.slots())
    }

    /// Each partition with its first point, in order.
    pub(crate) fn starts(&self) -> Vec<(String, PartitionId)> {
        let start = |(slot, &id)| (self.layout.start(slot, self.slots()), id);
        (0..).zip(&self.partitions).map(start).collect()
    }

    /// The table after a hand-over, or `None` if it is not one that can come next.
    pub(crate) fn after(&self, Transfer { from, to, region, .. }: &Transfer) -> Option<Self> {
        let slot = self.layout.slot_at(region.start().as_bytes(), self.slots());
        let (own, slot) = (self.region(slot), slot as usize);
        if self.partitions[slot] != *from || own.end() != region.end() {
            return None;
        }
        let mut starts = self.starts();
        if own == *region {
            self.partitions.get(slot.checked_sub(1)?).filter(|&previous| previous == to)?;
            starts.remove(slot);
        } else if self.partitions.contains(to) {
            return None;
        } else {
            starts.insert(slot + 1, (region.start().to_owned(), *to));
        }
        Some(Self::new(self.layout.scheme(), starts))
    }
}
