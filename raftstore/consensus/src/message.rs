//! The messages that nodes exchange for Raft.
//!
//! A [`Message`] goes from one replica to another. It may be lost, repeated or delayed without harm
//! to safety. The thesis pairs requests and responses as RPCs (§3.3); here both are one-way
//! messages, and its AppendEntries is [`Body::Append`]. Snapshots travel outside these types.
//!
//! A [`ShardMessage`] speaks for many groups at once, and relies on its link: those from one shard
//! to another arrive once each and in order, until the link ends.

use std::sync::Arc;

use crate::{
    Block, Entry, Fingerprint, Index, LaneId, Membership, PartitionId, Payload, Position,
    ReplicaId, Round, RunId, TaggedPosition, Term, WorkerId,
};

/// Anything that a shard sends to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Packet {
    /// A message for one replica.
    Group(Message),
    /// A message for a whole shard.
    Shard(ShardMessage),
}

/// A message between two shards. The link that carries it names the nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardMessage {
    /// The sender.
    pub from: WorkerId,
    /// The receiver.
    pub to: WorkerId,
    /// The content.
    pub body: ShardBody,
}

/// What one shard says to another. The receiver must handle a variant's fields in the order given
/// here, because the lists of groups limit what the numbers after them cover.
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
        /// The watermark: the runs up to here are committed, except those of groups that have left.
        committed: RunId,
    },
    /// A lane's follower acknowledges the blocks that it has synced.
    Acknowledge {
        /// The lane, as its leader names it.
        lane: LaneId,
        /// The groups whose runs the follower has refused or no longer vouches for, each with the
        /// last such run.
        exceptions: Vec<(PartitionId, RunId)>,
        /// All other runs up to here are durable.
        durable: RunId,
    },
    /// The lane has ended, and all its groups have left it.
    Close(LaneId),
    /// The sender's leaders ask whether these followers are still bonded to them, to confirm all
    /// their reads up to this round.
    Confirm(Round, Vec<BondedFollower>),
    /// The answer to `Confirm`. It repeats the round, and lists the followers that are still
    /// bonded.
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
    /// The group, the two replicas and the term.
    pub header: Header,
    /// The content.
    pub body: Body,
}

/// What every message between replicas carries: its group, sender, receiver and term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The group of both replicas.
    pub group: PartitionId,
    /// The founding that the sender descends from.
    pub fingerprint: Fingerprint,
    /// The sender.
    pub from: ReplicaId,
    /// The receiver, by the id that the sender knows. A blank replica takes its id from here.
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
        /// The position of the candidate's last entry, by which a voter judges whether its log is
        /// up to date.
        last: Position,
        /// The leader asked for this election, so having a live leader is no reason to refuse.
        invited: bool,
    },
    /// A voter answers a `RequestVote`.
    VoteReply {
        /// Which round this is.
        phase: VotePhase,
        /// Whether the voter grants its vote or pre-vote.
        granted: bool,
    },
    /// A leader sends entries, or none to probe the follower's log or to pass on the commit index.
    /// The leader also vouches that it leads in this term, until it withdraws or the link ends.
    Append {
        /// The entry before `entries`. The follower rejects the append unless its log holds that
        /// entry.
        previous: TaggedPosition,
        /// The leader's commit index.
        committed: Index,
        /// The entries.
        entries: Vec<Entry>,
        /// The append travels on the bulk channel. There it may arrive after a withdrawal, so it
        /// vouches for nothing.
        is_bulk: bool,
    },
    /// A leader sends a reserve member the membership, in place of an append. Whichever of the two
    /// arrived last tells the receiver whether it is a reserve member.
    Standby(Arc<Membership>),
    /// A follower answers an append, a standby notice or a snapshot.
    AppendReply {
        /// Whether the logs matched, and how far.
        outcome: AppendOutcome,
        /// The follower's commit index.
        committed: Index,
        /// The follower vouches that it follows this leader, until it withdraws or the link ends.
        /// This completes the bond.
        vouches: bool,
        /// The follower's worker, if the follower would take the group's entries from a lane.
        worker: Option<WorkerId>,
    },
    /// The sender neither leads nor follows the receiver, which ends any bond between them. A
    /// replica with no leader also sends this to make itself known to the voters.
    Withdraw,
    /// A leader asks a voter to confirm its leadership, for the reads up to this round. It is sent
    /// to a voter that a [`ShardBody::Confirm`] cannot cover, such as one with no bond.
    Confirm(Round),
    /// The answer to `Confirm`: the voter is still in the leader's term.
    Confirmed(Round),
    /// A follower asks for the index that it must apply before it serves its reads up to this
    /// round.
    ReadIndex(Round),
    /// The answer to `ReadIndex`: the leader's commit index, after a quorum has confirmed its
    /// leadership.
    ReadIndexReply(Round, Index),
    /// A leader invites a follower to campaign at once and replace it.
    TimeoutNow,
    /// A leader asks to be told once the follower has applied this index, which is committed.
    AskApplied(Index),
    /// A follower's state machine has applied the log up to here.
    Applied(Index),
    /// The sender's committed entries from `first` to `last` are all of one term. These notices
    /// precede a snapshot or a removal, either of which would make the receiver drop its log
    /// without comparing it.
    Committed {
        /// The index of the first of those entries.
        first: Index,
        /// The position of the last of them.
        last: TaggedPosition,
    },
    /// The receiver's removal has committed.
    Removed {
        /// A committed membership that does not list the receiver.
        membership: Arc<Membership>,
        /// An index at which it was in force.
        index: Index,
    },
    /// The sender has had a message from the receiver with another fingerprint than its own.
    Conflict {
        /// This notice answers another, and is not answered in turn.
        is_answer: bool,
    },
    /// A stranded replica, whose log ends at this position, asks whether a node holds a more
    /// up-to-date log.
    Inquiry(Position),
    /// The answer to `Inquiry`: the latest membership of the node's replica, if its log is more up
    /// to date.
    InquiryReply(Option<Arc<Membership>>),
}

/// The result of an append, as the follower reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppendOutcome {
    /// The follower's log is durable and equal to the leader's up to here.
    Matched(Index),
    /// The follower does not have the entry before the ones sent.
    Rejected {
        /// The index of that entry.
        previous: Index,
        /// The follower's last entry that might be in the leader's log too. The leader probes from
        /// there.
        hint: Position,
    },
}

impl Body {
    /// Whether this is an append that holds a user's command whose bytes pass `test`.
    pub fn has_command(&self, test: impl Fn(&[u8]) -> bool) -> bool {
        let passes =
            |entry: &Entry| matches!(&entry.payload, Payload::Command(it) if test(&it.data));
        matches!(self, Self::Append { entries, .. } if entries.iter().any(passes))
    }

    /// Whether the message travels on the bulk channel, where other log traffic overtakes it.
    pub fn is_bulk(&self) -> bool {
        matches!(self, Self::Append { is_bulk: true, .. })
    }

    /// Whether the message should overtake log traffic. Messages that vouch or withdraw never do,
    /// because the last of them to arrive decides whether a bond holds.
    pub fn is_urgent(&self) -> bool {
        matches!(self, Self::RequestVote { .. } | Self::VoteReply { .. })
    }
}
