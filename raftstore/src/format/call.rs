//! What nodes say to each other outside Raft: forwarded requests, their answers, snapshot offers and
//! [errands](super::errand).

use bytes::Bytes;
use consensus::host::{self, Operation};
use consensus::{
    Header, Index, Label, LabelKind, MemberChange, MembershipError, NodeId, PartitionId, Proposal,
    SnapshotMeta, Term,
};
use rkyv::{Archive, Deserialize, Serialize};

use super::archive::{FormatError, formats};
use super::errand::{Errand, ErrandReply};
use super::frame::WireHeader;
use super::stored::{MetaTail, StoredMeta, StoredType};
use crate::api::Error;

formats! {
    Offer = "snapshot offer", version 2;
}

/// One message outside Raft, about one partition.
#[derive(Debug, Archive, Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) partition: u64,
    pub(crate) body: CallBody,
}

/// What a [`Call`] asks or answers.
#[derive(Debug, Archive, Serialize, Deserialize)]
pub(crate) enum CallBody {
    /// Asks the receiver to carry out `operation`, if it leads in `term`. The answer repeats `ticket`,
    /// which means something only on this link.
    Ask {
        ticket: u64,
        term: u64,
        timeout_ms: u64,
        operation: WireOperation,
    },
    Answer {
        ticket: u64,
        outcome: Outcome,
    },
    /// Asks which node leads the partition. The answer is `Located`.
    Locate,
    Located(LeaderHint),
    /// A snapshot that is too small to be worth a stream.
    Snapshot(Box<Offer>, Bytes),
    /// Says that a caller waits for this index, so that the leader announces its commits at once.
    AwaitCommit(u64),
    Errand {
        ticket: u64,
        errand: Box<Errand>,
    },
    ErrandReply {
        ticket: u64,
        reply: Box<ErrandReply>,
    },
}

/// The result of a forwarded request.
#[derive(Debug, Archive, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done(Bytes),
    Failed(WireError),
    /// The node asked does not lead in that term, and has done nothing.
    Redirected(LeaderHint),
    /// The command has been applied at this index, with this reply.
    Applied(u64, Bytes),
}

/// What a node knows of a partition's leader.
#[derive(Clone, Copy, Debug, Archive, Serialize, Deserialize)]
pub(crate) enum LeaderHint {
    NoReplica,
    NoLeader,
    Leader { node: u64, term: u64 },
}

impl From<host::LeaderHint> for LeaderHint {
    fn from(leader_hint: host::LeaderHint) -> Self {
        match leader_hint {
            host::LeaderHint::NoReplica => Self::NoReplica,
            host::LeaderHint::NoLeader => Self::NoLeader,
            host::LeaderHint::Leader(node, term) => Self::Leader { node: node.0, term: term.0 },
        }
    }
}

impl From<LeaderHint> for host::LeaderHint {
    fn from(wire: LeaderHint) -> Self {
        match wire {
            LeaderHint::NoReplica => Self::NoReplica,
            LeaderHint::NoLeader => Self::NoLeader,
            LeaderHint::Leader { node, term } => Self::Leader(NodeId(node), Term(term)),
        }
    }
}

/// Announces a snapshot: which replica sends it to which, and what part of the log it covers. An offer
/// heads a snapshot file's stream, or goes in a call together with an inline snapshot.
#[derive(Debug, Archive, Serialize, Deserialize)]
pub(crate) struct Offer {
    header: WireHeader,
    meta: StoredMeta,
    tail: MetaTail,
}

impl Offer {
    pub(crate) fn new(header: Header, meta: &SnapshotMeta) -> Self {
        Self { header: header.into(), meta: meta.into(), tail: meta.into() }
    }

    pub(crate) fn open(self) -> Result<(Header, SnapshotMeta), FormatError> {
        Ok((self.header.into(), self.meta.with(self.tail)?))
    }
}

/// The wire form of an [`Operation`] that is forwarded to a leader.
#[derive(Debug, Archive, Serialize, Deserialize)]
pub(crate) enum WireOperation {
    Submit { label: WireLabel, data: Bytes },
    Query(Bytes),
    ChangeMembers(Vec<WireChange>),
    Transfer(u64),
    Await(u64),
}

/// The wire form of a command's [`Label`].
#[derive(Debug, Archive, Serialize, Deserialize)]
pub(crate) enum WireLabel {
    None,
    Request([u8; 16]),
    Directive([u8; 16]),
}

/// The wire form of a [`MemberChange`].
#[derive(Clone, Copy, Debug, Archive, Serialize, Deserialize)]
pub(crate) enum WireChange {
    Add(u64, StoredType),
    Promote(u64),
    Demote(u64),
    Remove(u64),
    Move { from: u64, to: u64 },
}

impl WireOperation {
    /// Converts an operation for the wire. Returns `None` for a read barrier, which only this node can
    /// do.
    pub(crate) fn of(operation: &Operation) -> Option<Self> {
        let change = |&change| match change {
            MemberChange::Add(node, kind) => WireChange::Add(node.0, kind.into()),
            MemberChange::Promote(node) => WireChange::Promote(node.0),
            MemberChange::Demote(node) => WireChange::Demote(node.0),
            MemberChange::Remove(node) => WireChange::Remove(node.0),
            MemberChange::Move { from, to } => WireChange::Move { from: from.0, to: to.0 },
            _ => unreachable!("{change:?} has no wire form"),
        };
        Some(match operation {
            Operation::Submit(Proposal { label, data }) => {
                let label = label.map_or(WireLabel::None, |Label { kind, bytes }| match kind {
                    LabelKind::Request => WireLabel::Request(bytes),
                    LabelKind::Directive => WireLabel::Directive(bytes),
                });
                Self::Submit { label, data: data.clone() }
            }
            Operation::Query(query) => Self::Query(query.clone()),
            Operation::ChangeMembers(changes) => {
                Self::ChangeMembers(changes.iter().map(change).collect())
            }
            Operation::Transfer(node) => Self::Transfer(node.0),
            Operation::Await(index) => Self::Await(index.0),
            Operation::Barrier => return None,
        })
    }
}

impl From<WireOperation> for Operation {
    fn from(wire: WireOperation) -> Self {
        let change = |change| match change {
            WireChange::Add(node, kind) => MemberChange::Add(NodeId(node), kind.into()),
            WireChange::Promote(node) => MemberChange::Promote(NodeId(node)),
            WireChange::Demote(node) => MemberChange::Demote(NodeId(node)),
            WireChange::Remove(node) => MemberChange::Remove(NodeId(node)),
            WireChange::Move { from, to } => {
                MemberChange::Move { from: NodeId(from), to: NodeId(to) }
            }
        };
        match wire {
            WireOperation::Submit { label, data } => {
                let label = match label {
                    WireLabel::None => None,
                    WireLabel::Request(bytes) => Some(Label { kind: LabelKind::Request, bytes }),
                    WireLabel::Directive(bytes) => {
                        Some(Label { kind: LabelKind::Directive, bytes })
                    }
                };
                Self::Submit(Proposal { label, data })
            }
            WireOperation::Query(query) => Self::Query(query),
            WireOperation::ChangeMembers(changes) => {
                Self::ChangeMembers(changes.into_iter().map(change).collect())
            }
            WireOperation::Await(index) => Self::Await(Index(index)),
            WireOperation::Transfer(node) => Self::Transfer(NodeId(node)),
        }
    }
}

/// The errors that a leader can give.
#[derive(Debug, Archive, Serialize, Deserialize)]
pub(crate) enum WireError {
    OutcomeUnknown,
    NoLeader,
    Overloaded,
    DiskFull,
    TooManyRequestIds,
    Busy,
    NotCaughtUp(u64),
    TooLarge(u64),
    RequestIdReused,
    NotAVoter(u64),
    UnknownNode(u64),
    QueryFailed(String),
    NoVoter,
    TooManyVoters,
    TooManyMembers,
    NamedTwice(u64),
    NotAMember(u64),
    SessionEnded,
    ReplyLost,
    TooManySessions,
    NoDigest,
    VotesAlready(u64),
    NoVoteToMove(u64),
}

impl From<Error> for WireError {
    fn from(error: Error) -> Self {
        match error {
            Error::OutcomeUnknown => Self::OutcomeUnknown,
            Error::Overloaded => Self::Overloaded,
            Error::DiskFull => Self::DiskFull,
            Error::TooManyRequestIds => Self::TooManyRequestIds,
            Error::Busy => Self::Busy,
            Error::NotCaughtUp(node) => Self::NotCaughtUp(node.0),
            Error::TooLarge(bytes) => Self::TooLarge(bytes as u64),
            Error::RequestIdReused => Self::RequestIdReused,
            Error::NotAVoter(node) => Self::NotAVoter(node.0),
            Error::UnknownNode(node) => Self::UnknownNode(node.0),
            Error::QueryFailed(cause) => Self::QueryFailed(cause),
            Error::SessionEnded(_) => Self::SessionEnded,
            Error::ReplyLost => Self::ReplyLost,
            Error::TooManySessions => Self::TooManySessions,
            Error::NoDigest => Self::NoDigest,
            Error::Membership(MembershipError::NoVoter) => Self::NoVoter,
            Error::Membership(MembershipError::TooManyVoters) => Self::TooManyVoters,
            Error::Membership(MembershipError::TooManyMembers) => Self::TooManyMembers,
            Error::Membership(MembershipError::NamedTwice(node)) => Self::NamedTwice(node.0),
            Error::Membership(MembershipError::NotAMember(node)) => Self::NotAMember(node.0),
            Error::Membership(MembershipError::VotesAlready(node)) => Self::VotesAlready(node.0),
            Error::Membership(MembershipError::NoVoteToMove(node)) => Self::NoVoteToMove(node.0),
            // The other errors mean that the replica which was asked has stopped. To a caller on
            // another node, that only means that it has not found a leader.
            _ => Self::NoLeader,
        }
    }
}

impl From<WireError> for Error {
    fn from(wire: WireError) -> Self {
        match wire {
            WireError::OutcomeUnknown => Self::OutcomeUnknown,
            WireError::NoLeader => Self::NoLeader,
            WireError::Overloaded => Self::Overloaded,
            WireError::DiskFull => Self::DiskFull,
            WireError::TooManyRequestIds => Self::TooManyRequestIds,
            WireError::Busy => Self::Busy,
            WireError::NotCaughtUp(node) => Self::NotCaughtUp(NodeId(node)),
            WireError::TooLarge(bytes) => Self::TooLarge(bytes as usize),
            WireError::RequestIdReused => Self::RequestIdReused,
            WireError::NotAVoter(node) => Self::NotAVoter(NodeId(node)),
            WireError::UnknownNode(node) => Self::UnknownNode(NodeId(node)),
            WireError::QueryFailed(cause) => Self::QueryFailed(cause),
            WireError::SessionEnded => Self::session_expired(),
            WireError::ReplyLost => Self::ReplyLost,
            WireError::TooManySessions => Self::TooManySessions,
            WireError::NoDigest => Self::NoDigest,
            WireError::NoVoter => MembershipError::NoVoter.into(),
            WireError::TooManyVoters => MembershipError::TooManyVoters.into(),
            WireError::TooManyMembers => MembershipError::TooManyMembers.into(),
            WireError::NamedTwice(node) => MembershipError::NamedTwice(NodeId(node)).into(),
            WireError::NotAMember(node) => MembershipError::NotAMember(NodeId(node)).into(),
            WireError::VotesAlready(node) => MembershipError::VotesAlready(NodeId(node)).into(),
            WireError::NoVoteToMove(node) => MembershipError::NoVoteToMove(NodeId(node)).into(),
        }
    }
}

impl Call {
    pub(crate) fn new(partition: PartitionId, body: CallBody) -> Self {
        Self { partition: partition.0, body }
    }

    /// Estimates how many bytes the call takes in a frame.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<ArchivedCall>()
            + match &self.body {
                CallBody::Ask {
                    operation: WireOperation::Submit { data, .. } | WireOperation::Query(data),
                    ..
                }
                | CallBody::Answer {
                    outcome: Outcome::Done(data) | Outcome::Applied(_, data),
                    ..
                }
                | CallBody::Snapshot(_, data) => data.len(),
                CallBody::Ask { operation: WireOperation::ChangeMembers(changes), .. } => {
                    size_of_val(&changes[..])
                }
                CallBody::Answer {
                    outcome: Outcome::Failed(WireError::QueryFailed(cause)),
                    ..
                } => cause.len(),
                _ => 0,
            }
    }
}
