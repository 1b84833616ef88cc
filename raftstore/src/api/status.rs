//! What a server and its replicas report about themselves.

use std::time::Duration;

use consensus::{Index, MemberType, Membership, NodeId, PartitionId, ReplicationMode, Term};

use super::{Error, Refusal};

/// A member of a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// Where its replica is.
    pub node: NodeId,
    /// Its part; while the voters change, the part that it is getting.
    pub member_type: MemberType,
}

impl Member {
    pub(crate) fn all(membership: &Membership) -> Vec<Self> {
        let members = membership.members().iter();
        members.map(|member| Self { node: member.node, member_type: member.kind }).collect()
    }
}

/// Whether a node's heartbeats are arriving. No quorum depends on this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Availability {
    /// They are.
    Available,
    /// It has missed three, or has never been heard.
    Unavailable,
}

impl Availability {
    pub(crate) fn of(is_available: bool) -> Self {
        if is_available { Self::Available } else { Self::Unavailable }
    }
}

/// The state of one replica.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// The partition.
    pub id: PartitionId,
    /// The node that this replica is on.
    pub node: NodeId,
    /// Its term.
    pub term: Term,
    /// The leader that it is in touch with.
    pub leader: Option<NodeId>,
    /// Whom it voted for in this term.
    pub vote: Option<NodeId>,
    /// The log has been dropped up to here.
    pub compacted_index: Index,
    /// The state machine has applied the log up to here.
    pub applied_index: Index,
    /// The log is known to be committed up to here.
    pub committed_index: Index,
    /// The log ends here.
    pub last_index: Index,
    /// The state machine is being replaced by a snapshot.
    pub restoring: bool,
    /// The voters are changing, and a quorum needs a majority of the old and of the new.
    pub joint: bool,
    /// The replica has nothing to do, and so no timer.
    pub settled: bool,
    /// The latest members, in order of node id.
    pub members: Vec<MemberStatus>,
}

/// One member, as a replica sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberStatus {
    /// Where its replica is.
    pub node: NodeId,
    /// Its part; while the voters change, the part that it is getting.
    pub member_type: MemberType,
    /// Whether this node hears its node.
    pub availability: Availability,
    /// How far it has come. Only the leader knows, and only of the others.
    pub progress: Option<Progress>,
}

/// How far a follower has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Its log is durably the leader's up to here.
    pub matched_index: Index,
    /// It has acknowledged that the log is committed up to here.
    pub committed_index: Index,
    /// The next entry that it will be sent.
    pub next_index: Index,
    /// How it is being sent the log.
    pub mode: ReplicationMode,
    /// How many appends it has not acknowledged.
    pub in_flight: usize,
    /// Whether the replica is running and following this leader.
    pub following: bool,
}

/// A voter that is short of its partition's commit index, as
/// [`RaftServer::lags`](crate::RaftServer::lags) found it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lag {
    /// The partition.
    pub partition: PartitionId,
    /// The node that the voter is on.
    pub node: NodeId,
    /// This node's own replica has applied the log up to here. A follower has stored it up to here.
    pub reached_index: Index,
    /// The log is committed up to here.
    pub committed_index: Index,
    /// The voter is restoring a snapshot, or is being sent one.
    pub restoring: bool,
    /// Whether the voter is running and following its leader. It is true for this node's own replica.
    pub following: bool,
}

/// The state of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStatus {
    /// This node.
    pub node: NodeId,
    /// How many replicas are running here.
    pub partitions: usize,
    /// How many of them lead.
    pub leading: usize,
    /// How many of them neither lead nor have a leader.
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
    /// Its `host:port` in the address book.
    pub address: String,
    /// Whether its heartbeats are arriving.
    pub availability: Availability,
    /// How long ago it was last heard, if it has been since this node started.
    pub silent_for: Option<Duration>,
    /// The round trip to it, while there is a link.
    pub round_trip: Option<Duration>,
    /// Why there is no link, if either side has refused one.
    pub refusal: Option<Refusal>,
}
