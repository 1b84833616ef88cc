//! A request that needs a leader, and the ways in which it can be refused.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::{CallerId, Failure, Index, MemberChange, NodeId, PartitionId, Proposal, Term};

/// What a request asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Replicate a command, and apply it.
    Submit(Proposal),
    /// Run a linearizable query on the leader's state machine.
    Query(Bytes),
    /// Wait until the local replica has applied all that was committed when the request arrived. The
    /// request is never forwarded: the replica asks the leader only for a read index (section 6.4 of
    /// the Raft thesis).
    Barrier,
    /// Change the membership.
    ChangeMembers(Vec<MemberChange>),
    /// Transfer the leadership to the given node.
    Transfer(NodeId),
    /// Wait until the leader's replica has applied the given index.
    Await(Index),
}

impl Operation {
    /// The size of what the caller has handed over.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Submit(Proposal { data, .. }) | Self::Query(data) => data.len(),
            Self::ChangeMembers(changes) => size_of_val(&changes[..]),
            Self::Barrier | Self::Transfer(_) | Self::Await(_) => 0,
        }
    }
}

/// Where a request came from, which decides where it may go.
#[derive(Clone, Debug)]
pub enum Source {
    /// The handle of a replica on this node.
    Local,
    /// A caller that needs no replica here, with the nodes to ask.
    Remote(Arc<[NodeId]>),
    /// A caller that needs no replica here, for whom every known node is asked.
    Anywhere,
    /// A peer that takes this node for the leader of the given term. Its request is never forwarded
    /// again.
    Peer(Term),
}

/// A request, as the runtime gives it to a host. Its caller is answered exactly once.
#[derive(Debug)]
pub struct Request {
    /// The partition that the request is for.
    pub partition: PartitionId,
    /// What the request asks for.
    pub operation: Operation,
    /// Where the request came from.
    pub source: Source,
    /// How long the request may wait for a leader to take it.
    pub timeout: Duration,
    /// Who waits for the answer.
    pub caller: CallerId,
}

/// What a node knows of a partition's leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaderHint {
    /// The node has no replica of the partition.
    NoReplica,
    /// The node's replica knows no leader.
    NoLeader,
    /// The given node leads in the given term.
    Leader(NodeId, Term),
}

/// Why a request has failed. A command was not applied and never will be, unless the case is
/// [`OutcomeUnknown`](Self::OutcomeUnknown).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The request reached a log or the wire, and this node cannot tell what became of it.
    OutcomeUnknown,
    /// No leader took the request in time.
    NoLeader,
    /// A leader is known, but there was no room on the way to its log in time.
    Overloaded,
    /// None of the nodes that were asked has a replica.
    UnknownPartition(PartitionId),
    /// The leader's disk is full, or those of too many followers are.
    DiskFull,
    /// A new member is not in the address book.
    UnknownNode(NodeId),
    /// The replica, or the whole node, has stopped.
    Stopped,
    /// The state could not be saved, for this reason.
    SaveFailed(String),
    /// Raft has refused the request, or could not finish it.
    Failed(Failure),
}
