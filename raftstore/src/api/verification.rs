//! The result of comparing a partition's replicas.

use consensus::{Index, NodeId};

/// What [`Partition::verify`](crate::Partition::verify) has found. Each list is in order of node id.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verification {
    /// The index at which the replicas were compared.
    pub index: Index,
    /// The replicas that have the state which the most voters share.
    pub agreeing: Vec<NodeId>,
    /// The replicas that have another state.
    pub differing: Vec<NodeId>,
    /// The replicas that gave no digest, each with the reason.
    pub unchecked: Vec<(NodeId, String)>,
    /// Whether the agreeing replicas are a majority of the voters. If not, nothing says that they are
    /// the sound ones.
    pub has_majority: bool,
}

impl Verification {
    /// Whether every replica was checked, and all agree.
    pub fn is_sound(&self) -> bool {
        self.differing.is_empty() && self.unchecked.is_empty()
    }
}
