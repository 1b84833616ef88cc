//! Finds out whether every group would keep a caught-up quorum without one node.
//!
//! A voter has caught up if it has applied the log, and no one node knows that of all voters. So the
//! nodes are asked three questions in turn:
//!
//! 1. Is the node fit? This comes first, since a leader takes a moment to miss a node that has just
//!    gone.
//! 2. Which voters hold the log of each group that the node leads?
//! 3. Which of the node's own replicas have yet to apply their log?
//!
//! A group that no leader vouches for counts against the stop.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::{
    Availability, Index, MemberStatus, MemberType, NodeId, PartitionId, PartitionStatus,
    RaftServer, ReplicationMode,
};

use super::{CATCH_UP_TIME, Condition, IdSet, LogHolders, Status};
use crate::base::deadline::Deadline;
use crate::state::metadata::{METADATA_PARTITION, NodeList, Placed, View, majority, number_of};

/// The most partitions, and the most problems of nodes, that the reasons name.
const EXAMPLES: usize = 5;

/// Returns the reasons why `candidate` should not be stopped. There are none if it is safe to stop.
pub(crate) async fn reasons_not_to_stop(
    status: &Status,
    view: &View,
    candidate: NodeId,
) -> Vec<String> {
    let conditions = status.conditions_of(view.members().map(|node| node.id).collect()).await;
    let answering = conditions.iter().filter(|(_, it)| it.is_some()).map(|(&node, _)| node);
    let (mut staying, mut problems) = (Vec::new(), Vec::new());
    for (&node, condition) in conditions.iter().filter(|&(&node, _)| node != candidate) {
        match problem(condition.as_ref()) {
            Some(problem) => problems.push(format!("node {} {problem}", number_of(node))),
            None => staying.push(node),
        }
    }
    let holdings = status.holdings_of(answering.collect(), NodeList(staying.clone())).await;
    // This must be asked last. A leader counts a follower that has received a snapshot, and only a
    // later question to the follower shows that it has yet to restore it.
    let unapplied = status.unapplied_on(staying).await;
    let vouched = with_caught_up_quorum(&holdings, &unapplied);
    problems.extend(unapplied.iter().filter(|(_, ids)| ids.len() > 0).map(|(&node, ids)| {
        format!("node {} has {} replicas still to apply", number_of(node), ids.len())
    }));

    let mut reasons = Vec::new();
    if !vouched.contains(&METADATA_PARTITION) {
        reasons.push("the metadata group would have no caught-up quorum".to_owned());
    }
    let at_risk = view.partitions().filter(|it| !vouched.contains(&it.id())).collect_vec();
    if !at_risk.is_empty() {
        let show = |it: &Placed| format!("{} of {}", it.id(), it.volume.settings.name);
        let (count, examples) = (at_risk.len(), at_risk.iter().take(EXAMPLES).map(show).join(", "));
        reasons.push(format!(
            "{count} partitions, such as {examples}, would have no caught-up quorum"
        ));
    }
    if !reasons.is_empty() {
        reasons.extend(problems.into_iter().take(EXAMPLES));
    }
    reasons
}

/// Returns the groups that this node leads and whose log a quorum holds among `nodes`.
///
/// Under load a follower is always a little behind. So it gets [`CATCH_UP_TIME`] to reach the index at
/// which the log ended when the group was first looked at.
pub(super) async fn holdings(server: &RaftServer, nodes: &[NodeId]) -> Vec<LogHolders> {
    let ids = server.stored_partitions().into_iter();
    let led = ids.filter_map(|id| server.partition(id)).filter(|it| it.is_leader());
    let mut doubtful = led.map(|replica| (replica, None)).collect_vec();
    let (mut held, patience) = (HashMap::<_, Vec<_>>::new(), Deadline::after(CATCH_UP_TIME));
    loop {
        let statuses = join_all(doubtful.iter().map(|(replica, _)| replica.status()));
        let mut statuses = Deadline::standard().limit(statuses).await.into_iter().flatten();
        doubtful.retain_mut(|(_, end)| {
            let Some(Ok(status)) = statuses.next() else { return false };
            let Some(quorum) = quorum(&status) else { return true };
            let holders = holders(&status, nodes, *end.get_or_insert(status.last_index));
            let is_short = holders.len() < quorum;
            if !is_short {
                held.entry((holders, quorum)).or_default().push(status.id);
            }
            is_short
        });
        if doubtful.is_empty() || !patience.pause().await {
            break;
        }
    }
    let holding = |((holders, quorum), ids)| LogHolders {
        partitions: IdSet::from_iter(ids),
        holders: NodeList(holders),
        quorum,
    };
    held.into_iter().map(holding).collect()
}

/// Why none of a node's replicas counts towards a quorum, or `None` if the node is fit.
fn problem(condition: Option<&Condition>) -> Option<&'static str> {
    match condition {
        None => Some("does not answer"),
        Some(condition) if condition.obstacle.is_some() => Some("is not ready"),
        Some(condition) => condition.is_disk_full.then_some("is out of disk"),
    }
}

fn voters(status: &PartitionStatus) -> impl Iterator<Item = &MemberStatus> {
    status.members.iter().filter(|member| member.member_type == MemberType::Active)
}

/// How many voters are a quorum, if this replica can tell. Only a leader can, and not while the
/// voters change: the old voters of a joint membership are not shown, and it is soon over.
fn quorum(status: &PartitionStatus) -> Option<usize> {
    (status.leader == Some(status.node) && !status.joint).then(|| majority(voters(status).count()))
}

/// The voters among `nodes` that hold the leader's log up to `end`.
fn holders(leader: &PartitionStatus, nodes: &[NodeId], end: Index) -> Vec<NodeId> {
    let holds_log = |member: &&MemberStatus| match member.progress {
        None => member.node == leader.node,
        Some(progress) => {
            member.availability == Availability::Available
                && progress.following
                && progress.mode == ReplicationMode::Replicate
                && progress.matched_index >= end
        }
    };
    let holders = voters(leader).filter(holds_log).map(|voter| voter.node);
    holders.filter(|node| nodes.contains(node)).collect()
}

/// The groups in which a quorum both holds the log and has applied it. A node that is missing from
/// `unapplied` has not answered, and does not count.
fn with_caught_up_quorum(
    holdings: &[LogHolders],
    unapplied: &BTreeMap<NodeId, IdSet>,
) -> HashSet<PartitionId> {
    let unapplied: HashMap<_, HashSet<_>> =
        unapplied.iter().map(|(node, ids)| (node, ids.ids().collect())).collect();
    let mut vouched = HashSet::new();
    for LogHolders { partitions, holders, quorum } in holdings {
        let backlogs = holders.iter().filter_map(|node| unapplied.get(node)).collect_vec();
        let has_quorum =
            |id: &PartitionId| backlogs.iter().filter(|it| !it.contains(id)).count() >= *quorum;
        vouched.extend(partitions.ids().filter(has_quorum));
    }
    vouched
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_voter_that_holds_the_log_counts_only_once_it_says_that_it_has_applied_it() {
        let ids = |ids: &[u64]| ids.iter().copied().map(PartitionId).collect::<IdSet>();
        let holding = |partitions, holders: &[u64]| LogHolders {
            partitions: ids(partitions),
            holders: holders.iter().copied().map(NodeId).collect(),
            quorum: 2,
        };
        let holdings =
            [holding(&[2, 3], &[1, 2]), holding(&[4], &[1, 2, 3]), holding(&[5], &[1, 4])];
        // Node 4 has not answered.
        let unapplied = [(1, ids(&[])), (2, ids(&[3, 4])), (3, ids(&[2]))];
        let unapplied = unapplied.map(|(node, ids)| (NodeId(node), ids)).into();
        assert_eq!(
            with_caught_up_quorum(&holdings, &unapplied),
            HashSet::from([2, 4].map(PartitionId))
        );
    }
}
