//! Where a volume's partitions are born.
//!
//! The log holds only a rule and its inputs, and each node works out the rest. Founders that
//! disagreed would be separate groups with one id, so a released rule never changes.

use std::ops::Range;

use raftstore::{NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use crate::format;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Rule {
    /// Partition `p` is born on the nodes from position `p` onward, wrapping round. Counting by id
    /// makes each volume start where the last one stopped.
    RoundRobin,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) rule: Rule,
    pub(crate) partitions: u32,
    pub(crate) replicas: u8,
    /// Distinct, and at least as many as `replicas`.
    #[serde(with = "format::node_ids")]
    pub(crate) nodes: Vec<NodeId>,
}

/// A placement that has been given its partition ids.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Birth {
    #[serde(with = "format::partition_id")]
    pub(crate) first: PartitionId,
    pub(crate) placement: Placement,
}

impl Birth {
    pub(crate) fn id_range(&self) -> Range<PartitionId> {
        self.first..self.id(self.placement.partitions)
    }

    pub(crate) fn id(&self, slot: u32) -> PartitionId {
        PartitionId(self.first.0 + u64::from(slot))
    }

    pub(crate) fn slots(&self) -> Range<u32> {
        0..self.placement.partitions
    }

    /// The partition's founders. The first of them is to lead.
    pub(crate) fn founders(&self, slot: u32) -> impl Iterator<Item = NodeId> {
        let Placement { rule: Rule::RoundRobin, replicas, nodes, .. } = &self.placement;
        let start = self.id(slot).0 % nodes.len() as u64;
        nodes.iter().copied().cycle().skip(start as usize).take(usize::from(*replicas))
    }

    /// How many of the partitions are born on `node`, without visiting each.
    pub(crate) fn replicas_on(&self, node: NodeId) -> u32 {
        let (partitions, period) = (self.placement.partitions, self.placement.nodes.len() as u32);
        let slots = (0..period.min(partitions))
            .filter(|&slot| self.founders(slot).any(|founder| founder == node));
        slots.map(|slot| (partitions - slot).div_ceil(period)).sum()
    }
}

#[cfg(test)]
mod tests {
    use itertools::{Itertools, iproduct};

    use super::*;

    fn birth(first: u64, partitions: u32, replicas: u8, nodes: u64) -> Birth {
        let nodes = (1..=nodes).map(NodeId).collect();
        Birth {
            first: PartitionId(first),
            placement: Placement { rule: Rule::RoundRobin, partitions, replicas, nodes },
        }
    }

    #[test]
    fn the_rule_is_pinned() {
        let birth = birth(2, 4, 3, 5);
        let founders =
            birth.slots().map(|slot| birth.founders(slot).map(|node| node.0).collect_vec());
        assert_eq!(founders.collect_vec(), [[3, 4, 5], [4, 5, 1], [5, 1, 2], [1, 2, 3]]);
    }

    #[test]
    fn founders_are_distinct_and_counted_exactly() {
        for (first, partitions, replicas, nodes) in iproduct!(2..5, 1..20, 1..=3, 3..8) {
            let birth = birth(first, partitions, replicas, nodes);
            assert!(
                birth
                    .slots()
                    .all(|slot| birth.founders(slot).unique().count() == usize::from(replicas))
            );
            let counts = birth.slots().flat_map(|slot| birth.founders(slot)).counts();
            for node in (0..=nodes).map(NodeId) {
                assert_eq!(
                    birth.replicas_on(node) as usize,
                    counts.get(&node).copied().unwrap_or(0),
                    "{birth:?}"
                );
            }
        }
    }
}
