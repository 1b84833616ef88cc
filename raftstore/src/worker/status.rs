//! What a worker reports about its replicas: the status of one, and the voters that lag.
//!
//! The search for lagging voters visits no idle partition. A leader with a lagging follower is never
//! settled, and a replica with entries left to apply is either busy in the apply pool or listed as
//! behind. So it is enough to look at those.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use consensus::{FollowerStatus, MemberType, Membership, NodeId, PartitionId, ReplicationMode};
use rustc_hash::FxHashSet;

use super::Worker;
use crate::api::{Availability, Lag, MemberStatus, PartitionStatus, Pending, Progress, Promise};
use crate::node::Node;
use crate::node::input::Control;
use crate::node::replica::Replica;

/// Asks every worker for its lagging voters, and settles `promise` with the merged list.
pub(crate) fn gather_lags(node: &Arc<Node>, promise: Promise<Vec<Lag>>) {
    let mut answers = Vec::new();
    for mailbox in node.peers.mailboxes.iter() {
        let (promise, answer) = Pending::new();
        mailbox.tell(Control::Lags(promise));
        answers.push(answer);
    }
    let gathered = async {
        let mut lags = Vec::new();
        for answer in answers {
            lags.extend(answer.await?);
        }
        // A worker can list the same voter more than once.
        lags.sort_unstable_by_key(|lag| (lag.partition, lag.node));
        lags.dedup_by_key(|lag| (lag.partition, lag.node));
        Ok(lags)
    };
    node.runtime.spawn(async { promise.settle(gathered.await) });
}

/// Whether `node` is an active member.
fn votes(membership: &Membership, node: NodeId) -> bool {
    membership.member(node).is_some_and(|member| member.kind == MemberType::Active)
}

impl Worker {
    pub(super) fn status(&self, replica: &Replica) -> PartitionStatus {
        // A founder that has not met the others yet has no Raft state.
        let raft = self.host.status(replica.id);
        let view =
            raft.as_ref().map_or_else(|| replica.view.lock().clone(), |raft| raft.view.clone());
        let followers = raft.as_ref().map_or(&[][..], |raft| &raft.followers);
        let progress = |follower: &FollowerStatus| Progress {
            matched_index: follower.matched,
            committed_index: follower.committed,
            next_index: follower.next,
            mode: follower.mode,
            in_flight: follower.in_flight,
            following: follower.bonded,
        };
        let member = |member: &consensus::Member| MemberStatus {
            node: member.node,
            member_type: member.kind,
            availability: Availability::of(
                member.node == self.node.id() || self.node.peers.is_available(member.node),
            ),
            progress: followers.iter().find(|follower| follower.node == member.node).map(progress),
        };
        let raft = raft.as_ref();
        PartitionStatus {
            id: replica.id,
            node: self.node.id(),
            term: view.term,
            leader: view.leader,
            vote: raft.and_then(|raft| raft.vote),
            compacted_index: raft.map(|raft| raft.compacted).unwrap_or_default(),
            applied_index: replica.applied.get(),
            committed_index: raft.map(|raft| raft.committed).unwrap_or_default(),
            last_index: raft.map(|raft| raft.last).unwrap_or_default(),
            restoring: replica.restoring.load(Relaxed),
            has_receipts: replica.has_receipts.load(Relaxed),
            joint: view.membership.is_joint(),
            settled: raft.is_some_and(|raft| raft.settled),
            members: view.membership.members().iter().map(member).collect(),
        }
    }

    /// Lists this worker's replicas that lag in applying, and the lagging followers of its leaders.
    pub(super) fn lags(&self) -> Vec<Lag> {
        let busy = self.pool.busy();
        let own =
            busy.iter().chain(self.replicas.behind()).filter_map(|replica| self.own_lag(replica));
        let unsettled: FxHashSet<_> = self.host.unsettled().collect();
        own.chain(unsettled.into_iter().flat_map(|id| self.follower_lags(id))).collect()
    }

    /// The lag of this node's replica, if it is a running voter that has not applied all that is
    /// committed.
    fn own_lag(&self, replica: &Replica) -> Option<Lag> {
        let (id, node) = (replica.id, self.node.id());
        self.host.running(id)?;
        let (reached_index, committed_index) = (replica.applied.get(), replica.committed.get());
        let restoring = replica.restoring.load(Relaxed);
        (reached_index < committed_index && votes(&replica.view.lock().membership, node)).then_some(
            Lag { partition: id, node, reached_index, committed_index, restoring, following: true },
        )
    }

    /// If this node leads the partition, lists the linked voters that have not stored the commit index
    /// or are not bonded.
    fn follower_lags(&self, id: PartitionId) -> Vec<Lag> {
        let Some(status) = self.host.status(id) else {
            return Vec::new();
        };
        let lags = |follower: &&FollowerStatus| {
            (follower.matched < status.committed || !follower.bonded)
                && self.outbound.link(follower.node).is_some()
                && votes(&status.view.membership, follower.node)
        };
        let lag = |follower: &FollowerStatus| Lag {
            partition: id,
            node: follower.node,
            reached_index: follower.matched,
            committed_index: status.committed,
            restoring: follower.mode == ReplicationMode::Snapshot,
            following: follower.bonded,
        };
        status.followers.iter().filter(lags).map(lag).collect()
    }
}
