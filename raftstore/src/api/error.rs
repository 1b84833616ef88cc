//! The errors of requests, of starting a server, and of reading a stopped node's data folder.

use std::io;
use std::net::SocketAddr;

use consensus::host::Refusal;
use consensus::{Failure, MembershipError, NodeId, PartitionId};

use super::{MAX_BATCH_COMMANDS, MAX_BYTES};

/// Any error. A state machine may return whatever type it likes.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed. **Every case but [`OutcomeUnknown`](Self::OutcomeUnknown) means that the
/// command was not applied, and never will be.** Sessions and typed handles have one more
/// exception, [`ReplyLost`](Self::ReplyLost).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request may or may not have been applied. It reached a log or the wire, and then its leader
    /// changed, stopped or was cut off. Retry a command only with the [request
    /// id](crate::RequestOptions::request_id) that it had.
    #[error("the request may or may not have been applied: retry it with the same request id")]
    OutcomeUnknown,
    /// No leader took the request before its timeout. Try again.
    #[error("the partition has no leader that this node can reach")]
    NoLeader,
    /// Too many requests are unanswered, or there was no room on the way to the log before the timeout.
    /// Try again when some have been answered.
    #[error("too many requests are waiting")]
    Overloaded,
    /// The leader's disk is full, or no quorum has room. Commands are taken again once there is space.
    #[error("the leader's disk is full, or those of too many followers are")]
    DiskFull,
    /// The partition remembers as many request ids as it can. Try again when old ones have expired.
    #[error("the partition has no room for another request id")]
    TooManyRequestIds,
    /// Another change, transfer, start or stop of the same partition is under way. Try again when it
    /// has ended.
    #[error("another change, transfer, start or stop of this partition is under way")]
    Busy,
    /// The named node did not answer, or could not catch up with the log. If it was to become a voter,
    /// it may have been left as a passive member.
    #[error("node {0} did not catch up with the leader")]
    NotCaughtUp(NodeId),
    /// A command, a whole batch, a query or a query's reply is over [`MAX_BYTES`]. The value is its
    /// size in bytes.
    #[error("{0} bytes is over the limit of {limit}", limit = MAX_BYTES)]
    TooLarge(usize),
    /// A batch has more than [`MAX_BATCH_COMMANDS`] commands.
    #[error("a batch has at most {} commands", MAX_BATCH_COMMANDS)]
    TooManyCommands,
    /// The request id was first used for a command with other bytes.
    #[error("the request id was already used for a different command")]
    RequestIdReused,
    /// The [session](crate::Session) has ended, for the reason given, and applies no more commands.
    #[error("the session has ended, so open a new one: {0}")]
    SessionEnded(String),
    /// The command **was applied**, but there is no reply to give. Either a session's reply was lost on the
    /// way and the leader no longer has it, or a typed reply does not decode. A session goes on.
    #[error("the command was applied, but its reply is lost: read the state to learn the result")]
    ReplyLost,
    /// The partition has 65,536 sessions already.
    #[error("the partition has all the sessions that it may: close some, or share one")]
    TooManySessions,
    /// The partition's state machine has no [`digest`](crate::StateMachine::digest).
    #[error("the replicas cannot be compared: implement `digest` for their state machine")]
    NoDigest,
    /// The partition runs another state machine than the one that the call named, which is given here.
    #[error("the partition's state machine is not a `{0}`: check the partition's id")]
    WrongMachine(String),
    /// A typed command cannot be encoded or does not decode again, or the answer to a typed query does not
    /// decode. The text gives the cause.
    #[error("the value does not survive serde: {0}")]
    BadValue(String),
    /// The named node was to open a replica, and has not called [`host`](crate::RaftServer::host), or has
    /// declined the replica.
    #[error("node {0} does not open this replica: call `host` on it, with a factory that takes it")]
    NotHosting(NodeId),
    /// [`host`](crate::RaftServer::host) has been called on this server before.
    #[error(
        "the server has its factory already: call `host` once, with one factory for all partitions"
    )]
    AlreadyHosting,
    /// No node that answers has any partition, and the seed at this address may be part of a cluster
    /// that has.
    #[error("the seed {0} has not answered: start it, or take it out of `Config::seeds`")]
    SilentSeed(String),
    /// A partition was to be founded, and the named node does not answer.
    #[error("node {0} does not answer: start it, and check that it has joined the cluster")]
    Unreachable(NodeId),
    /// The partition was to be founded, but a node has had a replica of it, and none that answers has one.
    #[error("partition {0} has existed before: if it was deleted, choose another id")]
    IdUsed(PartitionId),
    /// The membership that was asked for is not valid.
    #[error(transparent)]
    Membership(#[from] MembershipError),
    /// The named node was asked to lead, but only an active member can.
    #[error("node {0} is not a voter of the partition")]
    NotAVoter(NodeId),
    /// The named node is not in the leader's [address book](crate::RaftServer::add_node).
    #[error(
        "node {0} is not in the address book: call `add_node`, or start that node with `seeds`"
    )]
    UnknownNode(NodeId),
    /// None of the nodes that were asked has a replica of the partition.
    #[error("partition {0} is not on the nodes that were asked")]
    UnknownPartition(PartitionId),
    /// The call needs the partition's state on this node, which a remote handle or a reserve member
    /// does not have.
    #[error("the call needs a replica with the partition's state on this node")]
    NotLocal,
    /// The partition already has a replica running on this node.
    #[error("partition {0} is already open on this node")]
    AlreadyOpen(PartitionId),
    /// The replica was removed or deleted. The node can come back only as a new member.
    #[error("this node's replica of the partition was removed or deleted")]
    Removed,
    /// A node cannot be [replaced](crate::RaftServer::replace_node) while the named partition lists it
    /// as a member.
    #[error("partition {0} still has a member on that node: remove it with `change_member` first")]
    StillAMember(PartitionId),
    /// The node was given up by [`StoppedNode::recover`](crate::StoppedNode::recover).
    #[error("node {0} was given up as lost, so its id cannot be used again")]
    LostNode(NodeId),
    /// The address is not of the form `host:port`.
    #[error("{0:?} is not an address of the form host:port")]
    BadAddress(String),
    /// The state machine's [`query`](crate::StateMachine::query) returned this error.
    #[error("the query failed: {0}")]
    QueryFailed(String),
    /// The replica's state machine or its storage failed. The text gives the cause.
    #[error("the replica has failed: {0}")]
    Failed(String),
    /// The leader on the named node *contradicts* this replica: its log differs from entries that the
    /// replica knows to be committed. That happens only if some node has forgotten what it
    /// acknowledged.
    ///
    /// The replica has stopped and kept its data, which may be the only copy. See
    /// [`PartitionConfig::refill_if_contradicted`](crate::PartitionConfig::refill_if_contradicted).
    #[error(
        "the leader on node {0} contradicts entries that this replica knows to be committed, so \
         the replica may hold the only copy of acknowledged writes"
    )]
    Contradicted(NodeId),
    /// This node has stopped, because the named peer has shown that it runs on an older copy of its
    /// data folder.
    #[error("{}", rolled_back(*.0))]
    RolledBack(NodeId),
    /// The replica was [stopped](crate::Partition::stop).
    #[error("the replica is stopped")]
    Stopped,
    /// The server was [shut down](crate::RaftServer::shutdown).
    #[error("the server is shut down")]
    ShutDown,
}

impl Error {
    /// Whether the request may have been applied. After any other error it was not.
    pub fn is_outcome_unknown(&self) -> bool {
        *self == Self::OutcomeUnknown
    }

    /// Whether the request was not applied, and the same call may well succeed a little later.
    pub fn is_transient(&self) -> bool {
        use Error::{Busy, DiskFull, NoLeader, Overloaded, TooManyRequestIds};
        matches!(self, NoLeader | Overloaded | DiskFull | TooManyRequestIds | Busy)
    }

    /// Whether a call that is safe to repeat should be repeated after this error.
    pub(crate) fn invites_retry(&self) -> bool {
        self.is_transient() || self.is_outcome_unknown()
    }

    /// The error of a command whose session the partition does not have.
    pub(crate) fn session_expired() -> Self {
        Self::SessionEnded("the partition did not hear from it within its timeout".to_owned())
    }

    pub(crate) fn failed(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }

    /// Converts a host's reason for refusing a request to the public error.
    pub(crate) fn from_refusal(refusal: Refusal) -> Self {
        match refusal {
            Refusal::OutcomeUnknown => Self::OutcomeUnknown,
            Refusal::NoLeader => Self::NoLeader,
            Refusal::Overloaded => Self::Overloaded,
            Refusal::UnknownPartition(id) => Self::UnknownPartition(id),
            Refusal::DiskFull => Self::DiskFull,
            Refusal::UnknownNode(node) => Self::UnknownNode(node),
            Refusal::Stopped => Self::Stopped,
            Refusal::SaveFailed(cause) => {
                Self::failed(format_args!("cannot write a snapshot: {cause}"))
            }
            Refusal::Failed(failure) => Self::from_failure(failure),
        }
    }

    fn from_failure(failure: Failure) -> Self {
        match failure {
            Failure::NotLeader | Failure::NoSuccessor => Self::NoLeader,
            Failure::Interrupted => Self::OutcomeUnknown,
            Failure::Busy => Self::Busy,
            Failure::Membership(error) => Self::Membership(error),
            Failure::NotAVoter(node) => Self::NotAVoter(node),
            Failure::NotCaughtUp(node) => Self::NotCaughtUp(node),
        }
    }
}

/// The message of every `RolledBack` error. `witness` is the peer that caught the older copy.
fn rolled_back(witness: NodeId) -> String {
    format!(
        "the data folder is an older copy: it lacks writes that this node had acknowledged to node \
         {witness}, so it must not take part again"
    )
}

/// Why a server did not start. Nothing that was stored has been lost.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The configuration cannot work. The text says why.
    #[error("{0}")]
    Config(String),
    /// The UDP address is in use, or is not this machine's.
    #[error("cannot listen on UDP {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// The data folder is locked, belongs to another node or cluster, or is damaged.
    #[error("{0}")]
    Folder(BoxError),
    /// The named peer has shown the data folder to be an older copy. Start the node on its latest
    /// folder, or replace it like a node that has lost its disk.
    #[error("{}", rolled_back(*.0))]
    RolledBack(NodeId),
    /// The operating system refused the server a thread or a socket.
    #[error("cannot start the server: {0}")]
    System(BoxError),
}

impl StartError {
    /// Whether a file that all the node's replicas depend on does not hold what was written to it. Such
    /// a node can only be replaced, like one that has lost its disk.
    pub fn is_damage(&self) -> bool {
        let Self::Folder(cause) = self else { return false };
        matches!(cause.downcast_ref(), Some(wal::Error::Damaged { .. }))
    }
}

/// Why a [`StoppedNode`](crate::StoppedNode) cannot be read or recovered. Nothing has been changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FolderError {
    /// The folder is locked, belongs to no node, or holds a file that is damaged or of an unknown
    /// format.
    #[error("{0}")]
    Unusable(BoxError),
    /// The folder has no replica of this partition.
    #[error("the node has no replica of partition {0}")]
    UnknownPartition(PartitionId),
    /// The folder's own node was named as lost.
    #[error("this is the folder of node {0}, so that node is not lost")]
    OwnNode(NodeId),
    /// The named peer, which is not lost, has shown the folder to be an older copy.
    #[error("{}: count this node as lost too", rolled_back(*.0))]
    RolledBack(NodeId),
    /// The named partition is [stranded](crate::StoppedNode::stranded_by), and its replica here cannot
    /// be read. The other survivors would wait for this replica for ever, so count this node as lost
    /// too.
    #[error(
        "the replica of partition {0} cannot be read, and its other survivors would wait for it for \
         ever: count this node as lost too. The cause: {1}"
    )]
    UnfitReplica(PartitionId, BoxError),
    /// The limit of 255 recoveries has been reached.
    #[error("the cluster has been recovered 255 times, which is the limit")]
    TooManyRecoveries,
}
