//! Finds the voters that are short of their partition's commit index, without visiting idle ones.
//!
//! A leader with such a follower has a timer, and a replica with entries left to apply is
//! [warm](super::Warm). Those two sets are all that needs a look.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use consensus::{FollowerStatus, Membership};

use super::Worker;
use crate::node::Node;
use crate::partition::Promise;
use crate::{Lag, MemberType, NodeId, PartitionId, Pending, ReplicationMode};

/// Asks every worker, and settles `promise` with all their answers.
pub(crate) fn gather_lags(node: &Arc<Node>, promise: Promise<Vec<Lag>>) {
    let mut answers = Vec::new();
    for mailbox in node.peers.mailboxes.iter() {
        let (promise, answer) = Pending::new();
        mailbox.run(|worker| promise.settle(Ok(worker.lags())));
        answers.push(answer);
    }
    let gathered = async {
        let mut lags = Vec::new();
        for answer in answers {
            lags.extend(answer.await?);
        }
        // A partition can be in the timer heap more than once.
        lags.sort_unstable_by_key(|lag| (lag.partition, lag.node));
        lags.dedup_by_key(|lag| (lag.partition, lag.node));
        Ok(lags)
    };
    node.runtime.spawn(async { promise.settle(gathered.await) });
}

fn votes(membership: &Membership, node: NodeId) -> bool {
    membership.member(node).is_some_and(|member| member.kind == MemberType::Active)
}

impl Worker {
    fn lags(&self) -> Vec<Lag> {
        let own = self.warm.ids().filter_map(|id| self.own_lag(id));
        own.chain(self.shard.timed().flat_map(|id| self.follower_lags(id))).collect()
    }

    fn own_lag(&self, id: PartitionId) -> Option<Lag> {
        let (replica, node) = (&self.hosted.get(&id)?.replica, self.node.id());
        let (reached_index, committed_index) = (replica.applied.get(), replica.committed.get());
        let restoring = replica.restoring.load(Relaxed);
        (reached_index < committed_index && votes(&replica.view.lock().membership, node)).then_some(
            Lag { partition: id, node, reached_index, committed_index, restoring, following: true },
        )
    }

    fn follower_lags(&self, id: PartitionId) -> Vec<Lag> {
        let Some(status) = self.shard.status(id) else {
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
