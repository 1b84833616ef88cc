//! What a replica reports about itself: the [`View`] that its host routes requests by, and the
//! fuller [`Status`] for monitoring and tests.

use std::sync::Arc;

use crate::lane::TailState;
use crate::{Index, Membership, NodeId, ReplicaId, Term};

/// Who leads a group and who is in it, as one replica sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// The replica's term.
    pub term: Term,
    /// The leader of that term, while the replica is in touch with it.
    pub leader: Option<NodeId>,
    /// The latest membership, which may not have committed yet.
    pub membership: Arc<Membership>,
}

/// A replica's Raft state at one moment, for monitoring and tests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    /// Who leads and who is in the group.
    pub view: View,
    /// The replica's id.
    pub replica: ReplicaId,
    /// The candidate that the replica voted for in this term.
    pub vote: Option<NodeId>,
    /// The index before the log's first entry.
    pub compacted: Index,
    /// The highest index known to be committed.
    pub committed: Index,
    /// The log's last index.
    pub last: Index,
    /// Whether the replica is settled: it has nothing to do until its next input, and needs no
    /// timer.
    pub settled: bool,
    /// On a leader, the progress of each other member. It is empty in any other role.
    pub followers: Vec<FollowerStatus>,
}

impl Status {
    /// Adds the progress of the replica's lane, which the group itself does not know in full.
    pub(crate) fn include(&mut self, tail: &TailState) {
        self.last = tail.last;
        self.committed = self.committed.max(tail.released);
        self.settled = tail.is_quiet;
        for follower in &mut self.followers {
            if let Some((_, matched)) = tail.matched.iter().find(|(node, _)| *node == follower.node)
            {
                follower.matched = follower.matched.max(*matched);
                follower.committed = follower.committed.max(tail.announced);
                follower.next = tail.last + 1;
                follower.in_flight += usize::from(follower.matched < tail.last);
            }
        }
    }
}

/// How far a follower has come, as its leader sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FollowerStatus {
    /// The follower's node.
    pub node: NodeId,
    /// The follower's log is durable and equal to the leader's up to here.
    pub matched: Index,
    /// The next entry to send.
    pub next: Index,
    /// The commit index that the follower has acknowledged.
    pub committed: Index,
    /// How the follower is being sent the log.
    pub mode: ReplicationMode,
    /// How many appends the follower has not acknowledged.
    pub in_flight: usize,
    /// Whether the follower is bonded: it has vouched that it follows this leader.
    pub bonded: bool,
}

/// How a leader is sending a follower the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplicationMode {
    /// The leader is looking for the last entry that both logs share.
    Probe,
    /// The leader is streaming entries.
    Replicate,
    /// The leader is sending a snapshot, because the entries that the follower needs are compacted.
    Snapshot,
}
