//! What a node knows of its cluster's members, and what it concludes when another node knows otherwise.
//!
//! Usually one of the two is just behind, and takes the other's list. But two slips leave a cluster
//! with two lists that both go on changing, each beside its own copy of the data:
//!
//! - A cluster grew from one node. That node starts on an empty folder while the others are stopped,
//!   and founds a second cluster.
//! - A survivor was away while nodes joined. It is recovered and started before them, and goes on alone.
//!
//! In both, the node that slipped is listed by the others and has never heard of them. It stops.

use raftstore::NodeId;
use serde::{Deserialize, Serialize};

use super::Directory;
use crate::metadata::{NodeList, NodeNumber, NodeRecord, Stage, View};

/// A directory, and the lives that are known to be over.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Roll {
    pub(crate) directory: Directory,
    /// For each node that has been removed or replaced, its last life that has ended.
    pub(crate) ended: NodeList,
}

/// What a node does about another's roll.
#[derive(Debug, PartialEq)]
pub(super) enum Conclusion {
    /// Both are of one cluster. The later of the two counts.
    Agreement,
    /// The other node serves something else, and this one goes on.
    Stranger,
    /// This node has founded a second cluster.
    FoundedAgain,
    /// This node was recovered without these nodes, which hold a later state of the cluster.
    RecoveredAlone(Vec<NodeId>),
}

impl Roll {
    pub(crate) fn of(view: &View) -> Self {
        let last_ended = |node: &NodeRecord| match node.stage {
            Stage::Removed => Some(node.id),
            _ => node.life_before(),
        };
        let ended = NodeList(view.nodes.values().filter_map(last_ended).collect());
        Self { directory: Directory::of(view), ended }
    }

    /// Compares the roll of node `own` with that of node `other`. Neither counts the `lost`.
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
        let recoveries = |roll: &Self| roll.directory.roster.recoveries();
        let is_unknown_here = theirs.lists(own) && !self.knows(other);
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

    /// The members of `earlier` that this recovered roll has never heard of, if they are at least as
    /// many as its own. Fewer are nodes whose admission was lost with the recovery, and they retire.
    fn outnumbered_by(&self, earlier: &Self, lost: &[NodeId]) -> Option<Vec<NodeId>> {
        let missed: Vec<_> = earlier.survivors(lost).filter(|&id| !self.knows(id)).collect();
        (missed.len() >= self.survivors(lost).count().max(1)).then_some(missed)
    }

    fn survivors(&self, lost: &[NodeId]) -> impl Iterator<Item = NodeId> {
        self.directory.contacts.iter().map(|contact| contact.id).filter(|id| !lost.contains(id))
    }

    fn lists(&self, id: NodeId) -> bool {
        self.directory.address_of(id).is_some()
    }

    fn knows(&self, id: NodeId) -> bool {
        let has_ended = |last: &NodeId| NodeNumber::of(*last) == NodeNumber::of(id) && *last >= id;
        self.lists(id) || self.ended.iter().any(has_ended)
    }
}
