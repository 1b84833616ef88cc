//! What a host keeps on disk for a replica, and hands back to open it.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::{Index, Membership, NodeId, Position, ReplicaId, Term};

/// All that a replica must remember besides its entries.
///
/// It sums the log up, so that opening a replica reads no entry. It changes only with a term, a
/// vote or a membership.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HardState {
    /// The replica's id.
    pub replica: ReplicaId,
    /// The highest term that it has seen.
    pub term: Term,
    /// Whom it voted for in that term.
    pub vote: Option<NodeId>,
    /// Where each term starts in the log.
    pub terms: Vec<Position>,
    /// Each membership in the log with its index, after the one that the log starts under.
    pub memberships: Vec<(Index, Arc<Membership>)>,
}

/// The place in the log that a snapshot stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotMeta {
    /// The last entry that it includes.
    pub position: Position,
    /// The membership at that entry, with both halves if it is joint.
    pub membership: Arc<Membership>,
}

/// How to open a replica.
#[derive(Clone, Debug)]
pub struct Opening {
    /// Where its state comes from.
    pub origin: Origin,
    /// The id in this node's tombstone for the group, if any. The promises of that replica and of
    /// earlier ones are forgotten, so the new one never answers for them.
    pub buried: ReplicaId,
    /// Its entries do not wait for room behind those of other groups.
    pub reserved: bool,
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
