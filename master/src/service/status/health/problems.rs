//! Puts into words what keeps a cluster from being healthy, the gravest first.

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};
use raftstore_api::NodeNumber;

use super::{ClusterHealth, Conditions, EXAMPLES};
use crate::node::peers::Live;
use crate::service::status::{Condition, MissingLink, ReplicaHealth, ReplicaName};
use crate::state::metadata::{NodeRecord, Stage, View, number_of};
use crate::state::planner::Health;

const NO_LEADER: &str = "the metadata group has no leader: nothing can be changed or repaired until most of its voters are back";

/// What is known of the cluster, for describing its problems.
pub(super) struct Findings<'a> {
    pub(super) view: &'a View,
    pub(super) live: &'a Live,
    pub(super) conditions: &'a Conditions,
    pub(super) replicas: &'a ReplicaHealth,
}

impl Findings<'_> {
    pub(super) fn list(&self, health: &ClusterHealth, has_leader: bool) -> Vec<String> {
        let mut problems = Vec::from_iter((!has_leader).then(|| NO_LEADER.to_owned()));
        let of_partitions = [
            (&health.without_quorum, "have no quorum, and serve nothing but stale reads"),
            (&health.lacking, "have fewer working replicas than they should"),
            (
                &health.damaged,
                "have a replica that has stopped or is being rebuilt: see its node's log",
            ),
        ];
        for (ids, problem) in of_partitions.into_iter().filter(|(ids, _)| !ids.is_empty()) {
            problems.push(format!(
                "{} partitions, such as {}, {problem}",
                ids.len(),
                examples(ids)
            ));
        }
        problems.extend(self.view.listed().filter_map(|node| {
            Some(format!("node {} at {} {}", node.number(), node.address, self.problem(node)?))
        }));
        problems.extend(self.missing_links().take(EXAMPLES));
        problems.extend(by_node(self.replicas.leaderless(), "stay without a leader"));
        problems.extend(by_node(self.replicas.behind(), "stay behind or are being restored"));
        let volumes = self.view.volumes.values();
        let unfinished = volumes.filter(|volume| self.view.awaited_backup(volume).is_some());
        problems.extend(unfinished.take(EXAMPLES).map(|volume| {
            let name = &volume.settings.name;
            format!("volume {name} is being restored: if that has stopped, run `master restore` again or delete the volume")
        }));
        problems
    }

    /// What is wrong with a node, if anything, as the end of a sentence that starts with its name.
    fn problem(&self, node: &NodeRecord) -> Option<String> {
        let is_live = self.live.has(node.id);
        let problem = match (node.stage, self.conditions.get(&node.id)) {
            (Stage::Expected, _) => {
                "is expected, and has not joined: start it on an empty data folder"
            }
            (Stage::Leaving, _) => "is being drained",
            _ if !is_live && node.health == Health::Lost => {
                "is lost: start it, replace it or remove it"
            }
            _ if !is_live => "is down",
            (_, Some(None)) => "does not answer over HTTP",
            (_, Some(Some(Condition { obstacle: Some(obstacle), .. }))) => {
                return Some(format!("is not ready: {obstacle}"));
            }
            (_, Some(Some(Condition { is_disk_full: true, .. }))) => {
                "is out of disk, and refuses writes"
            }
            _ if node.is_full => "is out of disk, and gets no more replicas",
            _ if node.health != Health::Up => "is starting",
            _ => return None,
        };
        Some(problem.to_owned())
    }

    /// Describes the links that are refused, and those that are missing between two live nodes. Each
    /// link is named once, though both its ends may report it.
    fn missing_links(&self) -> impl Iterator<Item = String> {
        let answers = self.conditions.iter().filter_map(|(&node, it)| Some((node, it.as_ref()?)));
        let links =
            answers.flat_map(|(node, it)| it.missing_links.iter().map(move |it| (node, it)));
        let is_news = |(_, link): &(NodeId, &MissingLink)| {
            self.live.has(link.peer)
                || (link.refusal.is_some() && self.view.member(link.peer).is_some())
        };
        let ends =
            |&(node, link): &(NodeId, &MissingLink)| (node.min(link.peer), node.max(link.peer));
        links.filter(is_news).unique_by(ends).map(|(node, link)| {
            let (node, peer) = (number_of(node), number_of(link.peer));
            let cause = link.refusal.as_deref().unwrap_or("check UDP between the two");
            format!("node {node} has no link to node {peer}: {cause}")
        })
    }
}

fn examples(ids: &[PartitionId]) -> String {
    ids.iter().take(EXAMPLES).join(", ")
}

/// Describes `replicas` in one message for each node that has any of them.
fn by_node(replicas: impl Iterator<Item = ReplicaName>, problem: &str) -> Vec<String> {
    let by_node = replicas.map(|(id, node)| (number_of(node), id)).sorted().into_group_map();
    let describe = |(node, ids): (NodeNumber, Vec<_>)| {
        let (count, examples) = (ids.len(), examples(&ids));
        format!("node {node} has {count} replicas that {problem}, of partitions such as {examples}")
    };
    by_node.into_iter().sorted().map(describe).collect()
}
