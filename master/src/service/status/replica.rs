//! The question behind the status page's details of a partition: how far one node's replica has come.

use raftstore::{Index, MemberStatus, MemberType, NodeId, PartitionId, ReplicationMode};
use serde::{Deserialize, Serialize};

use super::{Question, Status};
use crate::base::deadline::Deadline;
use crate::base::format::versioned;

/// Asks a node for the state of its replica of this partition.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplicaQuestion(pub(crate) PartitionId);

versioned!(ReplicaQuestion, "request for a replica's state", 1);

/// A replica's Raft state, with the members that it knows of.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplicaState {
    pub(crate) leads: bool,
    pub(crate) term: u64,
    pub(crate) last: Index,
    pub(crate) committed: Index,
    pub(crate) applied: Index,
    pub(crate) is_restoring: bool,
    pub(crate) members: Vec<Member>,
}

// The answer is `None` if the node runs no replica of the partition.
versioned!(Option<ReplicaState>, "replica's state", 1);

/// A member of the partition, as the replica that answers sees it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) node: NodeId,
    pub(crate) role: Role,
    /// How much of the log the member is known to hold. Only a leader knows, and 0 means unknown.
    pub(crate) matched: Index,
    pub(crate) needs_snapshot: bool,
}

/// Whether a member votes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    Voter,
    Learner,
}

impl Member {
    fn of(status: &MemberStatus) -> Self {
        let MemberStatus { node, member_type, progress, .. } = *status;
        Self {
            node,
            role: if member_type == MemberType::Active { Role::Voter } else { Role::Learner },
            matched: progress.map_or(Index(0), |progress| progress.matched_index),
            needs_snapshot: progress.is_some_and(|it| it.mode == ReplicationMode::Snapshot),
        }
    }
}

impl Question for ReplicaQuestion {
    type Answer = Option<ReplicaState>;
    const ROUTE: &'static str = "/peer/replica";

    async fn answer(&self, status: &Status) -> Option<ReplicaState> {
        let Self(id) = *self;
        let status =
            Deadline::standard().limit(status.server.partition(id)?.status()).await?.ok()?;
        Some(ReplicaState {
            leads: status.leader == Some(status.node),
            term: status.term.0,
            last: status.last_index,
            committed: status.committed_index,
            applied: status.applied_index,
            is_restoring: status.restoring,
            members: status.members.iter().map(Member::of).collect(),
        })
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::base::format::assert_pinned;

    #[test]
    fn the_bytes_are_pinned() {
        assert_pinned(ReplicaQuestion(PartitionId(9)), b"\x01\x09");
        let member = Member {
            node: NodeId(6),
            role: Role::Learner,
            matched: Index(7),
            needs_snapshot: false,
        };
        let state = ReplicaState {
            leads: true,
            term: 2,
            last: Index(5),
            committed: Index(4),
            applied: Index(3),
            is_restoring: false,
            members: vec![member],
        };
        assert_pinned(Some(state), b"\x01\x01\x01\x02\x05\x04\x03\x00\x01\x06\x01\x07\x00");
    }
}
