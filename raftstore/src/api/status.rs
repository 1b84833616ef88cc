//! What a server and its replicas report about themselves.

use std::time::Duration;

use consensus::{Index, MemberType, Membership, NodeId, PartitionId, ReplicationMode, Term};

use super::{Error, Refusal};

/// A member of a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// The node that holds the member's replica.
    pub node: NodeId,
    /// The member's type. While the voters are changing, this is the type that it will have afterwards.
    pub member_type: MemberType,
}

impl Member {
    pub(crate) fn all(membership: &Membership) -> Vec<Self> {
        let members = membership.members().iter();
        members.map(|member| Self { node: member.node, member_type: member.kind }).collect()
    }
}

/// Whether a node's heartbeats are arriving. This is only a report, and never changes a quorum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Availability {
    /// The node's heartbeats are arriving.
    Available,
    /// The node has missed three heartbeats, or has never been heard from.
    Unavailable,
}

impl Availability {
    pub(crate) fn of(is_available: bool) -> Self {
        if is_available { Self::Available } else { Self::Unavailable }
    }
}

/// The state of one replica, from [`Partition::status`](crate::Partition::status).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// The partition.
    pub id: PartitionId,
    /// The node that this replica is on.
    pub node: NodeId,
    /// The replica's current term.
    pub term: Term,
    /// The leader that the replica is in touch with.
    pub leader: Option<NodeId>,
    /// The node that the replica voted for in this term.
    pub vote: Option<NodeId>,
    /// The last index that compaction has dropped from the log.
    pub compacted_index: Index,
    /// The last index that the state machine has applied.
    pub applied_index: Index,
    /// The last index that the replica knows to be committed.
    pub committed_index: Index,
    /// The index of the log's last entry.
    pub last_index: Index,
    /// Whether the state machine is restoring a snapshot.
    pub restoring: bool,
    /// Whether the library remembers any [request id](crate::RequestOptions::request_id) for the replica.
    pub has_receipts: bool,
    /// Whether the voters are changing. Meanwhile a quorum needs a majority of the old voters and a
    /// majority of the new.
    pub joint: bool,
    /// Whether the replica is *settled*: it has nothing to do, and so needs no timer.
    pub settled: bool,
    /// The latest members, in order of node id.
    pub members: Vec<MemberStatus>,
}

/// One member, as a replica sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberStatus {
    /// The node that holds the member's replica.
    pub node: NodeId,
    /// The member's type. While the voters are changing, this is the type that it will have afterwards.
    pub member_type: MemberType,
    /// Whether the heartbeats of the member's node are reaching this node.
    pub availability: Availability,
    /// The member's replication progress. Only a leader reports it, and only for the other members.
    pub progress: Option<Progress>,
}

/// How far a leader has replicated its log to one follower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The last index up to which the follower's log durably matches the leader's.
    pub matched_index: Index,
    /// The commit index that the follower has acknowledged.
    pub committed_index: Index,
    /// The index of the next entry that the follower will be sent.
    pub next_index: Index,
    /// How the leader is sending the follower the log.
    pub mode: ReplicationMode,
    /// How many appends the follower has not acknowledged.
    pub in_flight: usize,
    /// Whether the replica is running and following this leader.
    pub following: bool,
}

/// A voter that is behind its partition's commit index, or is not following its leader, as
/// [`RaftServer::lags`](crate::RaftServer::lags) found it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lag {
    /// The partition.
    pub partition: PartitionId,
    /// The node that the voter is on.
    pub node: NodeId,
    /// How far the voter has come. For this node's own replica that is the last index applied, and for
    /// a follower on another node it is the last index stored.
    pub reached_index: Index,
    /// The partition's commit index.
    pub committed_index: Index,
    /// Whether the voter is restoring a snapshot, or is being sent one.
    pub restoring: bool,
    /// Whether the voter is running and following its leader. This is always true for this node's own
    /// replica.
    pub following: bool,
}

/// The state of a node, from [`RaftServer::status`](crate::RaftServer::status).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStatus {
    /// This node.
    pub node: NodeId,
    /// How many replicas are running here.
    pub partitions: usize,
    /// How many of the running replicas lead.
    pub leading: usize,
    /// How many of the running replicas neither lead nor have a leader.
    pub leaderless: usize,
    /// Whether commands are being refused for lack of disk space.
    pub disk_full: bool,
    /// Whether one of the threads that run Raft has done nothing for four election timeouts. The
    /// partitions on that thread take no requests through this node meanwhile.
    pub stuck: bool,
    /// Why the node has stopped for good, if it has.
    pub stopped: Option<Error>,
    /// The other nodes in the address book, in order of id.
    pub peers: Vec<PeerStatus>,
}

/// Another node, as this one sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStatus {
    /// The peer.
    pub node: NodeId,
    /// The peer's `host:port` in the address book.
    pub address: String,
    /// Whether the peer's heartbeats are arriving.
    pub availability: Availability,
    /// How long ago the peer was last heard from, or `None` if it has not been since this node started.
    pub silent_for: Option<Duration>,
    /// The round-trip time to the peer, while there is a link.
    pub round_trip: Option<Duration>,
    /// Why there is no link, if either side has refused one.
    pub refusal: Option<Refusal>,
}
