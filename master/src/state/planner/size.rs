//! How many replicas a cluster of a given size gives a partition.
//!
//! A volume records the count that it wants, which a small cluster may not have the nodes for. It
//! then has as many as the nodes allow, with one exception: two replicas need both their nodes for
//! every write, so they fail more often than one does. A volume that wants more than two therefore
//! goes from one replica straight to three.

/// The fewest replicas, or voters, that keep a quorum when one of them fails.
pub(crate) const FEWEST_TOLERANT: usize = 3;

/// How many nodes the cluster is meant to have. Those that are down or expected count too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClusterSize(pub(crate) usize);

impl ClusterSize {
    pub(crate) fn can_bear_a_failure(self) -> bool {
        self.0 >= FEWEST_TOLERANT
    }

    /// How many replicas a new partition gets, if its volume wants `wanted`.
    pub(crate) fn replicas(self, wanted: u8) -> u8 {
        match self.0 {
            nodes if nodes >= wanted.into() => wanted,
            ..FEWEST_TOLERANT => 1,
            nodes => nodes as u8,
        }
    }

    /// How many replicas an existing partition should have, if it has `placed` of them. It loses none
    /// as the cluster shrinks.
    pub(crate) fn replicas_keeping(self, wanted: u8, placed: usize) -> usize {
        placed.clamp(self.replicas(wanted).into(), wanted.into())
    }
}

/// Whether going from `before` replicas to `after` would stop at two on the way to three or more.
pub(super) fn stops_at_two(before: usize, after: usize, wanted: usize) -> bool {
    (before, after) == (1, 2) && wanted >= FEWEST_TOLERANT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_gets_two_replicas_only_if_it_asks_for_two() {
        let by_size = |wanted| [1, 2, 3, 4, 5].map(|nodes| ClusterSize(nodes).replicas(wanted));
        assert_eq!(by_size(1), [1, 1, 1, 1, 1]);
        assert_eq!(by_size(2), [1, 2, 2, 2, 2]);
        assert_eq!(by_size(3), [1, 1, 3, 3, 3]);
        assert_eq!(by_size(5), [1, 1, 3, 4, 5]);
        assert_eq!([1, 2, 3, 4].map(|had| ClusterSize(2).replicas_keeping(3, had)), [1, 2, 3, 3]);
    }
}
