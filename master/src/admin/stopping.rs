//! Finds out whether every group would keep a caught-up quorum without one node.
//!
//! Only a group's leader knows how far its followers have come, so every node is asked about the
//! groups that it leads, and a group that nobody vouches for counts against the stop. The nodes are
//! first asked whether they are fit, since a leader takes a moment to miss one that has just gone.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::{
    Availability, Index, MemberStatus, MemberType, NodeId, PartitionId, PartitionStatus,
    ReplicationMode,
};
use serde::{Deserialize, Serialize};

use crate::deadline::Deadline;
use crate::format::Format;
use crate::metadata::{METADATA_PARTITION, NodeList, NodeRecord, Placed, View, majority};
use crate::node::Node;

pub(crate) const STOPPING_ROUTE: &str = "/peer/stopping";
/// How long followers get to take what their leader had when it was asked.
const CATCH_UP_TIME: Duration = Duration::from_secs(1);
const EXAMPLES: usize = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Inquiry {
    Fitness,
    /// Which of the groups that the node leads have a caught-up quorum among these nodes.
    Quorums(NodeList),
}

impl Format for Inquiry {
    const NAME: &'static str = "inquiry before a stop";
    const VERSION: u8 = 1;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Testimony {
    Fit,
    Starting,
    DiskFull,
    /// Their ids in order, each as its distance from the one before, so that they fit a message.
    Quorums(Vec<u64>),
}

impl Format for Testimony {
    const NAME: &'static str = "answer to an inquiry before a stop";
    const VERSION: u8 = 1;
}

/// Whether the group has a quorum among `nodes` that holds its log up to `end`.
fn has_quorum(leader: &PartitionStatus, nodes: &[NodeId], end: Index) -> bool {
    let is_caught_up = |member: &MemberStatus| match member.progress {
        None => member.node == leader.node,
        Some(progress) => {
            member.availability == Availability::Available
                && progress.following
                && progress.mode == ReplicationMode::Replicate
                && progress.matched_index >= end
        }
    };
    let voters = || leader.members.iter().filter(|it| it.member_type == MemberType::Active);
    let left = voters().filter(|voter| nodes.contains(&voter.node) && is_caught_up(voter));
    // The old voters of a joint membership are not shown, and it is soon over.
    leader.leader == Some(leader.node)
        && !leader.joint
        && left.count() >= majority(voters().count())
}

impl Node {
    /// There are none if it is safe to stop `candidate`.
    pub(crate) async fn reasons_not_to_stop(&self, view: &View, candidate: NodeId) -> Vec<String> {
        let members = view.members().collect_vec();
        let fitness = self.inquire(&members, &Inquiry::Fitness).await;
        let (mut answering, mut staying, mut ailments) = (Vec::new(), Vec::new(), Vec::new());
        for (node, testimony) in members.into_iter().zip(fitness) {
            answering.extend(testimony.is_some().then_some(node));
            let ailment = match testimony {
                _ if node.id == candidate => continue,
                Some(Testimony::Fit) => {
                    staying.push(node.id);
                    continue;
                }
                Some(Testimony::Starting) => "is not ready",
                Some(Testimony::DiskFull) => "is out of disk",
                _ => "does not answer",
            };
            ailments.push(format!("node {} {ailment}", node.number()));
        }

        let mut vouched = HashSet::new();
        for testimony in self.inquire(&answering, &Inquiry::Quorums(NodeList(staying))).await {
            if let Some(Testimony::Quorums(steps)) = testimony {
                vouched.extend(steps.into_iter().scan(0, |id: &mut u64, step| {
                    *id = id.checked_add(step)?;
                    Some(PartitionId(*id))
                }));
            }
        }
        let mut reasons = Vec::new();
        if !vouched.contains(&METADATA_PARTITION) {
            reasons.push("the metadata group would have no caught-up quorum".to_owned());
        }
        let at_risk = view.partitions().filter(|it| !vouched.contains(&it.id())).collect_vec();
        if !at_risk.is_empty() {
            let show = |it: &Placed| format!("{} of {}", it.id(), it.volume.settings.name);
            let (count, examples) =
                (at_risk.len(), at_risk.iter().take(EXAMPLES).map(show).join(", "));
            reasons.push(format!(
                "{count} partitions, such as {examples}, would have no caught-up quorum"
            ));
        }
        if !reasons.is_empty() {
            reasons.extend(ailments.into_iter().take(EXAMPLES));
        }
        reasons
    }

    /// `None` for a node that does not answer.
    async fn inquire(&self, nodes: &[&NodeRecord], inquiry: &Inquiry) -> Vec<Option<Testimony>> {
        join_all(nodes.iter().map(|node| self.inquire_of(node.id, inquiry)).collect_vec()).await
    }

    async fn inquire_of(&self, node: NodeId, inquiry: &Inquiry) -> Option<Testimony> {
        if node == self.id() {
            return Some(self.testify(inquiry).await);
        }
        self.caller.exchange(&self.book.address_of(node)?, STOPPING_ROUTE, inquiry).await.ok()
    }

    pub(crate) async fn testify(&self, inquiry: &Inquiry) -> Testimony {
        match inquiry {
            Inquiry::Fitness if self.obstacle().is_some() => Testimony::Starting,
            Inquiry::Fitness if self.server.status().disk_full => Testimony::DiskFull,
            Inquiry::Fitness => Testimony::Fit,
            Inquiry::Quorums(nodes) => {
                let ids = self.groups_with_quorum(nodes).await.into_iter().map(|id| id.0).sorted();
                let steps = [0].into_iter().chain(ids).tuple_windows().map(|(last, id)| id - last);
                Testimony::Quorums(steps.collect())
            }
        }
    }

    /// Under load a follower is always a little behind, so it is held to the log's end as it first was.
    async fn groups_with_quorum(&self, nodes: &[NodeId]) -> Vec<PartitionId> {
        let ids = self.server.stored_partitions().into_iter();
        let led = ids.filter_map(|id| self.server.partition(id)).filter(|it| it.is_leader());
        let mut doubtful = led.map(|replica| (replica, None)).collect_vec();
        let (mut sound, deadline) = (Vec::new(), Deadline::after(CATCH_UP_TIME));
        loop {
            let statuses = doubtful.iter().map(|(replica, _)| replica.status()).collect_vec();
            let mut statuses = join_all(statuses).await.into_iter();
            doubtful.retain_mut(|(_, end)| {
                let Some(Ok(status)) = statuses.next() else { return false };
                let is_sound = has_quorum(&status, nodes, *end.get_or_insert(status.last_index));
                sound.extend(is_sound.then_some(status.id));
                !is_sound
            });
            if doubtful.is_empty() || !deadline.pause().await {
                return sound;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::assert_pinned;

    #[test]
    fn the_bytes_are_pinned() {
        assert_pinned(Inquiry::Fitness, b"\x01\x00");
        assert_pinned(Inquiry::Quorums(NodeList(vec![NodeId(3)])), b"\x01\x01\x01\x03");
        assert_pinned(Testimony::Fit, b"\x01\x00");
        assert_pinned(Testimony::Starting, b"\x01\x01");
        assert_pinned(Testimony::DiskFull, b"\x01\x02");
        assert_pinned(Testimony::Quorums(vec![1, 4]), b"\x01\x03\x02\x01\x04");
    }
}
