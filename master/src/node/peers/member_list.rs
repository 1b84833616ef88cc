//! What a node knows of its cluster's members, and what it concludes when another node's list differs.
//!
//! Usually one of the two nodes is just behind, and takes the other's list. But two operator errors
//! fork a cluster, so that two lists go on changing, each with its own copy of the data:
//!
//! - A cluster grew from one node. That node starts on an empty folder while the others are stopped,
//!   and founds a second cluster.
//! - A survivor was away while nodes joined. It is recovered and started before them, and goes on
//!   alone.
//!
//! In both cases the node that was started wrongly is listed by the others, and has never heard of
//! them. That node is the one that stops.

use raftstore::NodeId;
use serde::{Deserialize, Serialize};

use super::{Contact, Directory};
use crate::state::metadata::{NodeList, NodeRecord, Stage, View, number_of};

/// A cluster's members, and the incarnations that are known to have ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemberList {
    pub(crate) directory: Directory,
    /// For each node that has been removed or replaced, the last of its incarnations that has ended.
    pub(crate) ended: NodeList,
}

/// What a node concludes from comparing another node's member list with its own.
#[derive(Debug, PartialEq)]
pub(super) enum Conclusion {
    /// Both lists are of one cluster, and the later of the two counts.
    Agreement,
    /// The other node serves another copy of the cluster. This node ignores it and goes on.
    Stranger,
    /// This node has founded a second cluster.
    FoundedAgain,
    /// This node was recovered without these nodes, which hold a later state of the cluster.
    RecoveredAlone(Vec<NodeId>),
}

impl MemberList {
    pub(crate) fn of(view: &View) -> Self {
        let last_ended = |node: &NodeRecord| match node.stage {
            Stage::Removed => Some(node.id),
            _ => node.previous_incarnation(),
        };
        let ended = NodeList(view.nodes.values().filter_map(last_ended).collect());
        Self { directory: Directory::of(view), ended }
    }

    /// Compares this list, which node `own` holds, with that of node `other`. The `lost` are nodes that
    /// a recovery has given up, and they count in neither list.
    pub(super) fn compare(
        &self,
        own: NodeId,
        theirs: &Self,
        other: NodeId,
        lost: &[NodeId],
    ) -> Conclusion {
        let Some((ours, their_cluster)) = self.directory.cluster.zip(theirs.directory.cluster)
        else {
            return Conclusion::Agreement;
        };
        let recoveries = |list: &Self| list.directory.nodes_revision.recoveries();
        // Nodes are matched by number, not by id. A second founder has the id of the first incarnation,
        // while the first cluster may list a later one.
        let has_own_number = |contact: &Contact| number_of(contact.id) == number_of(own);
        let is_unknown_here =
            theirs.directory.contacts.iter().any(has_own_number) && !self.knows(other);
        if ours != their_cluster {
            return if is_unknown_here { Conclusion::FoundedAgain } else { Conclusion::Stranger };
        }
        if recoveries(self) > recoveries(theirs) && is_unknown_here {
            let missed = self.outnumbered_by(theirs, lost);
            return missed.map_or(Conclusion::Agreement, Conclusion::RecoveredAlone);
        }
        let has_missed_us = recoveries(theirs) > recoveries(self) && !theirs.knows(own);
        match theirs.outnumbered_by(self, lost) {
            Some(_) if has_missed_us => Conclusion::Stranger,
            _ => Conclusion::Agreement,
        }
    }

    /// Whether node `own` should take this list in place of `old`, which is of the same cluster.
    ///
    /// The revision usually decides. But after an older copy of a folder has outvoted some entries, the
    /// history that lost may have the higher revision. So, between lists with the same count of
    /// recoveries, one that alone knows of an incarnation's start or end wins whatever its revision.
    pub(super) fn supersedes(&self, old: &Self, own: NodeId) -> bool {
        let (revision, old_revision) =
            (self.directory.nodes_revision, old.directory.nodes_revision);
        if revision.recoveries() != old_revision.recoveries() {
            return revision > old_revision;
        }
        match (self.has_news_for(old), old.has_news_for(self)) {
            (true, false) => true,
            (false, true) => false,
            // A list that has never heard of this node would make it retire, and may be from before its
            // admission.
            _ => revision >= old_revision && self.knows(own),
        }
    }

    /// Whether this list knows of an incarnation's start or end that `other` does not.
    fn has_news_for(&self, other: &Self) -> bool {
        self.survivors(&[]).any(|id| !other.knows(id))
            || other.survivors(&[]).any(|id| self.knows(id) && !self.lists(id))
    }

    /// The members of `earlier` that this recovered list has never heard of, if they are at least as
    /// many as its own members. If they are fewer, they count as nodes whose admission was lost with
    /// the recovery, and they retire.
    fn outnumbered_by(&self, earlier: &Self, lost: &[NodeId]) -> Option<Vec<NodeId>> {
        let missed: Vec<_> = earlier.survivors(lost).filter(|&id| !self.knows(id)).collect();
        (missed.len() >= self.survivors(lost).count().max(1)).then_some(missed)
    }

    /// The members, without the `lost`.
    fn survivors(&self, lost: &[NodeId]) -> impl Iterator<Item = NodeId> {
        self.directory.contacts.iter().map(|contact| contact.id).filter(|id| !lost.contains(id))
    }

    /// Whether this incarnation is a member.
    fn lists(&self, id: NodeId) -> bool {
        self.directory.address_of(id).is_some()
    }

    /// Whether this incarnation is a member, or is known to have ended.
    fn knows(&self, id: NodeId) -> bool {
        let has_ended = |last: &NodeId| number_of(*last) == number_of(id) && *last >= id;
        self.lists(id) || self.ended.iter().any(has_ended)
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    const SECOND_INCARNATION: u64 = 1_000_000_000;

    fn list(cluster: u128, revision: u64, members: &[u64], ended: &[u64]) -> MemberList {
        let contact = |&id| Contact { id: NodeId(id), address: "h:1".parse().unwrap() };
        let directory = Directory {
            cluster: Some(Uuid::from_u128(cluster)),
            nodes_revision: postcard::from_bytes(&postcard::to_stdvec(&revision).unwrap()).unwrap(),
            contacts: members.iter().map(contact).collect(),
        };
        MemberList { directory, ended: ended.iter().copied().map(NodeId).collect() }
    }

    #[test]
    fn a_history_that_was_outvoted_does_not_undo_a_replacement_by_its_higher_revision() {
        let (lost, won) =
            (list(7, 60, &[1, 2, 3], &[]), list(7, 16, &[1, 2, SECOND_INCARNATION + 3], &[3]));
        for own in [2, 3, SECOND_INCARNATION + 3].map(NodeId) {
            assert!(won.supersedes(&lost, own) && !lost.supersedes(&won, own));
        }
    }

    #[test]
    fn a_newcomer_is_not_retired_by_a_view_from_before_its_admission() {
        let (admitted, early) = (list(7, 16, &[1, 4], &[]), list(7, 5, &[1, 2], &[]));
        assert!(!early.supersedes(&admitted, NodeId(4)));
        assert!(list(7, 17, &[1], &[2, 4]).supersedes(&admitted, NodeId(4)));
    }

    #[test]
    fn only_the_second_founder_stops_even_if_its_node_had_been_replaced() {
        let (first, second) =
            (list(7, 9, &[SECOND_INCARNATION + 1, 2, 3], &[1]), list(8, 3, &[1], &[]));
        assert_eq!(second.compare(NodeId(1), &first, NodeId(2), &[]), Conclusion::FoundedAgain);
        assert_eq!(first.compare(NodeId(2), &second, NodeId(1), &[]), Conclusion::Stranger);
    }
}
