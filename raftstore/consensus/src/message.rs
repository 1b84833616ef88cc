//! What nodes say to each other for Raft.
//!
//! A [`Message`] goes from one replica to another. It may be lost, repeated or delayed without harm
//! to safety. A [`ShardMessage`] speaks for many groups, and relies on its link: those from one shard
//! to another arrive once each and in order, until the link ends.

use std::sync::Arc;

use crate::{
    Block, Entry, Fingerprint, Index, LaneId, Membership, PartitionId, Payload, Position,
    ReplicaId, Round, RunId, TaggedPosition, Term, WorkerId,
};

/// Anything that a shard sends to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Packet {
    /// For one replica.
    Group(Message),
    /// For one shard.
    Shard(ShardMessage),
}

/// A message between two shards. The link that carries it names the nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardMessage {
    /// The sender.
    pub from: WorkerId,
    /// The receiver.
    pub to: WorkerId,
    /// What is said.
    pub body: ShardBody,
}

/// What one shard says to another. The receiver takes the fields in the order given here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ShardBody {
    /// A lane's leader sends its next block, its commit watermark, or both.
    Replicate {
        /// The lane, as its leader names it.
        lane: LaneId,
        /// The groups that have left the lane. No watermark covers the runs that they had in it.
        left_out: Vec<PartitionId>,
        /// The runs that follow those sent before.
        block: Option<Arc<Block>>,
        /// The watermark: the runs up to here are committed.
        committed: RunId,
    },
    /// A lane's follower answers.
    Acknowledge {
        /// The lane, as its leader names it.
        lane: LaneId,
        /// The groups whose runs, up to the one named, the follower has refused or no longer vouches for.
        exceptions: Vec<(PartitionId, RunId)>,
        /// All other runs up to here are durable.
        durable: RunId,
    },
    /// The lane has ended, and all its groups have left it.
    Close(LaneId),
    /// Leaders ask whether they still lead, for all their reads up to this round.
    Confirm(Round, Vec<BondedFollower>),
    /// The answer lists those that do.
    Confirmed(Round, Vec<BondedFollower>),
}

/// A replica that is bonded to the leader of a term, or is asked whether it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BondedFollower {
    /// The group.
    pub group: PartitionId,
    /// The follower.
    pub replica: ReplicaId,
    /// The leader's term.
    pub term: Term,
}

/// A message between two replicas of one group. The link that carries it names the nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Who speaks to whom, and when.
    pub header: Header,
    /// What is said.
    pub body: Body,
}

/// Who speaks to whom, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The group of both replicas.
    pub group: PartitionId,
    /// The founding that the sender descends from.
    pub fingerprint: Fingerprint,
    /// The sender.
    pub from: ReplicaId,
    /// The receiver.
    pub to: ReplicaId,
    /// The sender's term; in a pre-vote and its grant, the term that the candidate would take.
    pub term: Term,
}

/// The two rounds of an election.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VotePhase {
    /// Asks whether the voter would vote, and changes nobody's term.
    PreVote,
    /// Asks for the vote.
    Vote,
}

/// What a message says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    /// A candidate asks for a vote.
    RequestVote {
        /// Which round this is.
        phase: VotePhase,
        /// The end of the candidate's log.
        last: Position,
        /// The leader asked for this election, so loyalty to it is no reason to refuse.
        invited: bool,
    },
    /// A voter answers.
    VoteReply {
        /// Which round this is.
        phase: VotePhase,
        /// Yes or no.
        granted: bool,
    },
    /// A leader sends entries, maybe none. It vouches for this term until it withdraws or the link
    /// ends.
    Append {
        /// The entry before these.
        previous: TaggedPosition,
        /// The leader's commit index.
        committed: Index,
        /// The entries.
        entries: Vec<Entry>,
        /// It travels on the bulk channel. There it may arrive after a withdrawal, so it vouches for
        /// nothing.
        is_bulk: bool,
    },
    /// What a reserve member gets in place of an append. The later of the two to arrive says which
    /// kind of member the receiver is.
    Standby(Arc<Membership>),
    /// A follower answers an append, a standby notice or a snapshot.
    AppendReply {
        /// What became of it.
        outcome: AppendOutcome,
        /// The follower's commit index.
        committed: Index,
        /// It vouches for following this leader until it withdraws or the link ends.
        vouches: bool,
        /// The follower's worker, if that would take the group's entries from a lane.
        worker: Option<WorkerId>,
    },
    /// The sender neither leads nor follows the receiver, whatever it has vouched for.
    Withdraw,
    /// A leader asks a voter that is not bonded whether it still leads, for the reads of a round.
    Confirm(Round),
    /// A follower says that it does.
    Confirmed(Round),
    /// A follower asks what it must apply before it serves the reads of a round.
    ReadIndex(Round),
    /// The leader's answer.
    ReadIndexReply(Round, Index),
    /// A leader invites a follower that has its whole log to replace it.
    TimeoutNow,
    /// A leader asks to be told once the follower has applied this index, which is committed.
    AskApplied(Index),
    /// A follower's state machine has applied the log up to here.
    Applied(Index),
    /// The sender's committed entries from `first` to `last` are all of one term. These notices precede
    /// a snapshot or a removal, which would drop the receiver's log without showing whether it agrees.
    Committed {
        /// The index of the first.
        first: Index,
        /// The last.
        last: TaggedPosition,
    },
    /// The receiver's removal has committed.
    Removed {
        /// A committed membership that does not list the receiver.
        membership: Arc<Membership>,
        /// An index at which it was in force.
        index: Index,
    },
    /// The receiver has sent a message from another history than the sender's.
    Conflict {
        /// It answers such a notice, and is not answered in turn.
        is_answer: bool,
    },
    /// A stranded replica, whose log ends here, asks a node whether it holds more of the group.
    Inquiry(Position),
    /// The latest membership of that node's replica, if its log is further on.
    InquiryReply(Option<Arc<Membership>>),
}

/// What became of an append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppendOutcome {
    /// The follower's log is durably the leader's up to here.
    Matched(Index),
    /// The follower does not have the entry before the ones sent.
    Rejected {
        /// The index of that entry.
        previous: Index,
        /// The follower's last entry that might be the leader's too.
        hint: Position,
    },
}

impl Body {
    /// Whether it is an append with a user's command in it that passes `test`.
    pub fn has_command(&self, test: impl Fn(&[u8]) -> bool) -> bool {
        let passes =
            |entry: &Entry| matches!(&entry.payload, Payload::Command(it) if test(&it.data));
        matches!(self, Self::Append { entries, .. } if entries.iter().any(passes))
    }

    /// Whether other log traffic should overtake the message.
    pub fn is_bulk(&self) -> bool {
        matches!(self, Self::Append { is_bulk: true, .. })
    }

    /// Whether the message should overtake log traffic. Those that vouch or withdraw never do,
    /// because their order is their meaning.
    pub fn is_urgent(&self) -> bool {
        matches!(self, Self::RequestVote { .. } | Self::VoteReply { .. })
    }
}
