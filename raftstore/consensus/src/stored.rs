//! What a host keeps on disk for a replica besides its entries, and what it hands back to open the
//! replica.
//!
//! Raft itself needs only the term and the vote (thesis §3.8), and for a snapshot its last position
//! and membership (§5.1). The other fields make opening cheap, carry the partition clock across a
//! restart, or let a replica notice that Raft's assumptions have been broken.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::{
    Elapsed, Entry, Fingerprint, Header, Index, Membership, NodeId, Position, ReplicaId,
    TaggedPosition, Term, TermTag,
};

/// All that a replica must remember across a restart, besides its entries and its snapshot.
///
/// It includes a summary of the log, so that opening a replica does not have to scan the entries.
/// It must be written when a term, a vote or a membership changes, and is written now and then to
/// update `committed`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HardState {
    /// The founding that the replica descends from.
    pub fingerprint: Fingerprint,
    /// The replica's id.
    pub replica: ReplicaId,
    /// The replica's current term.
    pub term: Term,
    /// The candidate that the replica voted for in that term.
    pub vote: Option<NodeId>,
    /// Where each term starts in the log.
    pub terms: Vec<TaggedPosition>,
    /// The membership in force at the start of the log and each later one, with their indexes.
    pub memberships: Vec<(Index, Arc<Membership>)>,
    /// The log is committed and durable up to here at least. Raft does not need this, but without it
    /// a restarted replica could not tell that a leader is replacing committed entries.
    pub committed: Index,
    /// The partition clock in the log's last entry, as of this write.
    pub clock: Elapsed,
    /// The node's count of [recoveries](crate::Losses::recoveries) when the replica was created. It
    /// shows whether the replica was already stored when an operator ran the latest recovery.
    pub recoveries_at_creation: u8,
    /// Set once a leader has contradicted the replica's committed entries.
    pub contradiction: Option<Contradiction>,
}

/// The record that a leader's log differs from entries which a replica knew to be committed.
///
/// Raft rules that out unless some node has forgotten what it stored. The replica is then
/// *contradicted*: it stops and keeps its data, which may be the only copy of those entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contradiction {
    /// The node that sent the differing entry.
    pub leader: NodeId,
    /// The position of that entry.
    pub position: Position,
    /// The replica has since dropped its own log, to take the leader's. Until then it must not run.
    pub is_emptied: bool,
}

/// A node's replica in brief: its founding, the end of its log, and its latest membership. The node
/// answers a stranded replica's inquiry from this.
#[derive(Clone, Debug)]
pub struct ReplicaSummary {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) last: Position,
    pub(crate) membership: Arc<Membership>,
}

impl HardState {
    /// The leader whose contradiction keeps this replica from running, if any.
    pub fn contradicted_by(&self) -> Option<NodeId> {
        let standing = self.contradiction.filter(|contradiction| !contradiction.is_emptied);
        standing.map(|contradiction| contradiction.leader)
    }

    /// The state in which a contradicted replica starts again, with no log and no snapshot.
    ///
    /// The replica keeps its id, so its group needs no quorum to take it back. It moves to the next
    /// term, because a leader of the current term may still count on entries that the replica has
    /// dropped.
    #[must_use]
    pub fn emptied(&self) -> Self {
        Self {
            fingerprint: self.fingerprint,
            replica: self.replica,
            term: self.term.next(),
            recoveries_at_creation: self.recoveries_at_creation,
            contradiction: self.contradiction.map(|it| Contradiction { is_emptied: true, ..it }),
            ..Self::default()
        }
    }

    /// Summarises a stored replica with this state, whose log ends at `last`. Returns `None` if the
    /// state has no term or no membership for that index, as on a blank replica.
    pub fn replica_summary(&self, last: Index) -> Option<ReplicaSummary> {
        let term = self.terms.iter().rfind(|start| start.position.index <= last)?.position.term;
        let (_, membership) = self.memberships.iter().rfind(|(index, _)| *index <= last)?;
        Some(ReplicaSummary {
            fingerprint: self.fingerprint,
            last: Position { term, index: last },
            membership: Arc::clone(membership),
        })
    }
}

/// What Raft must know about a snapshot: the last entry that it replaces, and what was in force
/// there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotMeta {
    /// The last entry that the snapshot includes.
    pub position: Position,
    /// The tag of that entry's term.
    pub tag: TermTag,
    /// The membership at that entry, with both halves if it is joint.
    pub membership: Arc<Membership>,
    /// The partition clock at that entry, or at a later one of the same log.
    pub clock: Elapsed,
}

impl SnapshotMeta {
    /// Describes the snapshot of the state that a group with these founders starts from. It takes
    /// the place of the founding entry, at index 1 of term 1.
    pub fn founding(membership: Arc<Membership>) -> Self {
        let position = Position { term: Term(1), index: Index(1) };
        Self { position, tag: TermTag::UNKNOWN, membership, clock: Elapsed::UNTIMED }
    }

    pub(crate) fn tagged_position(&self) -> TaggedPosition {
        TaggedPosition { position: self.position, tag: self.tag }
    }
}

/// How to open a replica.
#[derive(Clone, Debug)]
pub struct Opening {
    /// Where the replica's state comes from.
    pub origin: Origin,
    /// The id in this node's tombstone for the group, or [`ReplicaId::NONE`] if there is none. The
    /// votes and entries of that replica and of earlier ones are deleted, so this replica never
    /// answers under their ids.
    pub tombstone: ReplicaId,
    /// The group does not wait behind other groups, for room in a send window or for a campaign.
    pub reserved: bool,
    /// The state machine stores itself, so a compaction comes with no stored snapshot.
    pub on_disk: bool,
}

/// Where a replica's state comes from.
#[derive(Clone, Debug)]
pub enum Origin {
    /// The replica is a founder: the group is being created here, and on the other founders with
    /// the same membership. If the node has a tombstone for the group, a blank replica opens
    /// instead.
    Founder {
        /// The founders.
        membership: Arc<Membership>,
        /// The founder that campaigns first.
        first_leader: NodeId,
        /// The host holds a snapshot of the state that the group starts from, for an
        /// [`Install`](crate::Write::Install) at [`SnapshotMeta::founding`]. The log then starts
        /// after the founding entry, so a later member can only be filled from a snapshot.
        has_first_state: bool,
        /// The fingerprint, if this founder has chosen it and will invite the others. Otherwise every
        /// founder works it out from the membership.
        fingerprint: Option<Fingerprint>,
    },
    /// The replica has been asked for by the replica on this node, with this header. It takes its id and
    /// its fingerprint from the header, and has no log or membership yet. If the node's tombstone bars
    /// that id, a blank replica opens instead.
    Invited(NodeId, Header),
    /// The replica has no id, log or membership yet, and waits to get them from a leader.
    Blank,
    /// The replica is reopened from disk. Everything given here must be durable.
    Stored {
        /// The last state written.
        state: HardState,
        /// The index before the log's first entry.
        compacted: Index,
        /// The log's last index.
        last: Index,
        /// The last index that the state machine holds. It must be from `compacted` to `last`.
        applied: Index,
        /// The partition clock in the last entry. If the log has none, this is the reading in the
        /// stored snapshot if that ends where the log does, and otherwise the one in `state`.
        clock: Elapsed,
        /// The entries that end at `last`, if the host has a few at hand.
        newest: Vec<Entry>,
    },
}

/// Interns the memberships that replicas are opened with. Thousands of groups have the same few,
/// and a single copy of each stays in the processor's cache.
#[derive(Debug, Default)]
pub(crate) struct SharedMemberships(FxHashSet<Arc<Membership>>);

impl SharedMemberships {
    /// Replaces each membership in `origin` with the shared copy.
    pub(crate) fn share(&mut self, origin: &mut Origin) {
        match origin {
            Origin::Founder { membership, .. } => self.replace(membership),
            Origin::Stored { state, .. } => {
                state.memberships.iter_mut().for_each(|(_, membership)| self.replace(membership))
            }
            Origin::Blank | Origin::Invited(..) => {}
        }
    }

    fn replace(&mut self, membership: &mut Arc<Membership>) {
        if let Some(known) = self.0.get(membership) {
            *membership = Arc::clone(known);
            return;
        }
        if self.0.len() == self.0.capacity() {
            // Before the set grows, drop the memberships that no replica uses any more.
            self.0.retain(|known| Arc::strong_count(known) > 1);
            self.0.reserve(self.0.len());
        }
        self.0.insert(Arc::clone(membership));
    }
}
