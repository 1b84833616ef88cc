//! Raft for many groups.

mod ids;

pub use ids::{GroupId, Index, LinkId, NodeId, ReplicaId, RequestId, Term};
