//! What a host keeps on disk for a replica, and hands back to open it.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::{
    Elapsed, Entry, Fingerprint, Index, Membership, NodeId, Position, ReplicaId, TaggedPosition,
    Term, TermTag,
};

/// All that a replica must remember besides its entries.
///
/// It sums the log up, so that opening a replica reads no entry. It must be written when a term, a
/// vote or a membership changes, and is written now and then for the sake of `committed`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HardState {
    /// The founding that the replica descends from.
    pub fingerprint: Fingerprint,
    /// The replica's id.
    pub replica: ReplicaId,
    /// The highest term that it has seen.
    pub term: Term,
    /// Whom it voted for in that term.
    pub vote: Option<NodeId>,
    /// Where each term starts in the log.
    pub terms: Vec<TaggedPosition>,
    /// Each membership in the log with its index, after the one that the log starts under.
    pub memberships: Vec<(Index, Arc<Membership>)>,
    /// The log is committed and durable up to here at least. Raft does not need this, but without it
    /// a restarted replica could not tell that a leader is replacing committed entries.
    pub committed: Index,
    /// The partition clock in the log's last entry, as of this write.
    pub clock: Elapsed,
    /// The node's count of [recoveries](crate::Losses::recoveries) when the replica was made.
    pub recoveries_at_creation: u8,
    /// Set once a leader has contradicted the replica's committed entries.
    pub contradiction: Option<Contradiction>,
}

/// A leader's entry that differs from one which a replica knew to be committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contradiction {
    /// The leader.
    pub leader: NodeId,
    /// Where the leader's entry is.
    pub position: Position,
    /// The replica has since dropped its own log, to take the leader's. Until then it must not run.
    pub is_emptied: bool,
}

/// What a node has of a group, as it tells a stranded replica that asks.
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
    /// It keeps its id, so its group needs no quorum to take it back. It moves to the next term,
    /// because a leader of this one may count on entries that the replica has now dropped.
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

    /// What a replica with this state holds, if its log ends at `last`.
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

/// The place in the log that a snapshot stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotMeta {
    /// The last entry that it includes.
    pub position: Position,
    /// The tag of that entry's term.
    pub tag: TermTag,
    /// The membership at that entry, with both halves if it is joint.
    pub membership: Arc<Membership>,
    /// The partition clock at that entry, or at a later one of the same log.
    pub clock: Elapsed,
}

impl SnapshotMeta {
    /// Where the first state of a group with these founders stands.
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
    /// Where its state comes from.
    pub origin: Origin,
    /// The id in this node's tombstone for the group, if any. The promises of that replica and of
    /// earlier ones are forgotten, so the new one never answers for them.
    pub tombstone: ReplicaId,
    /// Its entries do not wait for room behind those of other groups.
    pub reserved: bool,
    /// Its state machine stores itself, so a compaction comes with no stored snapshot.
    pub on_disk: bool,
}

/// Where a replica's state comes from.
#[derive(Clone, Debug)]
pub enum Origin {
    /// The group is born here, and on the other founders with the same membership. Over a
    /// tombstone this opens a blank replica.
    Founder {
        /// The founders.
        membership: Arc<Membership>,
        /// The founder that campaigns first.
        first_leader: NodeId,
        /// The host holds a snapshot of the state that the group is born with, for an
        /// [`Install`](crate::Write::Install) at [`SnapshotMeta::founding`]. The log then starts after
        /// the founding entry, so a later member can only be filled from a snapshot.
        has_first_state: bool,
    },
    /// The replica is blank, and waits for a leader.
    Blank,
    /// The replica was here before. Everything given is durable.
    Stored {
        /// The last state written.
        state: HardState,
        /// The index before the log's first entry.
        compacted: Index,
        /// The log's last index.
        last: Index,
        /// What the state machine holds; from `compacted` to `last`.
        applied: Index,
        /// The partition clock in the last entry. If the log has none, this is the reading in the
        /// stored snapshot if that ends where the log does, and otherwise the one in `state`.
        clock: Elapsed,
        /// The entries that end at `last`, if the host has a few at hand.
        newest: Vec<Entry>,
    },
}

/// One copy of each membership that replicas are opened with. Thousands of groups have the same few,
/// and one copy stays in the processor's cache.
#[derive(Debug, Default)]
pub(crate) struct SharedMemberships(FxHashSet<Arc<Membership>>);

impl SharedMemberships {
    pub(crate) fn share(&mut self, origin: &mut Origin) {
        match origin {
            Origin::Founder { membership, .. } => self.replace(membership),
            Origin::Stored { state, .. } => {
                state.memberships.iter_mut().for_each(|(_, membership)| self.replace(membership))
            }
            Origin::Blank => {}
        }
    }

    fn replace(&mut self, membership: &mut Arc<Membership>) {
        if let Some(known) = self.0.get(membership) {
            *membership = Arc::clone(known);
            return;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|known| Arc::strong_count(known) > 1);
            self.0.reserve(self.0.len());
        }
        self.0.insert(Arc::clone(membership));
    }
}
