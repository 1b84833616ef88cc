//! The questions on which `cluster status`, `safe-to-stop` and a handover of leadership rest.

use std::collections::BTreeMap;

use raftstore::NodeId;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::stopping::holdings;
use super::{Condition, IdSet, Question, Status, stragglers};
use crate::base::format::versioned;
use crate::state::metadata::NodeList;

/// A question about the health of a node and its replicas.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum HealthQuestion {
    Condition,
    /// Asks which of these nodes hold the log of each partition that the asked node leads.
    Holdings(NodeList),
    /// Asks which of the node's voting replicas fail to apply, within a moment, all that is committed.
    Unapplied,
}

versioned!(HealthQuestion, "inquiry about a node's health", 2);

/// The answer to the [`HealthQuestion`] of the same name.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum HealthAnswer {
    Condition(Condition),
    Holdings(Vec<LogHolders>),
    /// The partitions, or `None` if the node cannot tell, as when a worker is stuck.
    Unapplied(Option<IdSet>),
}

versioned!(HealthAnswer, "answer about a node's health", 2);

/// A set of partitions whose logs are held by the same voters, according to their leader.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LogHolders {
    pub(crate) partitions: IdSet,
    pub(crate) holders: NodeList,
    /// How many voters are a quorum of each of the partitions.
    pub(crate) quorum: usize,
}

impl Question for HealthQuestion {
    type Answer = HealthAnswer;
    const ROUTE: &'static str = "/peer/health";

    async fn answer(&self, status: &Status) -> HealthAnswer {
        match self {
            Self::Condition => HealthAnswer::Condition(block_in_place(|| status.local.condition())),
            Self::Holdings(nodes) => HealthAnswer::Holdings(holdings(&status.server, nodes).await),
            Self::Unapplied => {
                let own =
                    stragglers(&status.server, |lag| lag.node == status.server.node_id()).await;
                HealthAnswer::Unapplied(own.map(|own| own.into_iter().map(|(id, _)| id).collect()))
            }
        }
    }
}

impl Status {
    /// The condition of each of `nodes`, or `None` for one that does not answer.
    pub(crate) async fn conditions_of(
        &self,
        nodes: Vec<NodeId>,
    ) -> BTreeMap<NodeId, Option<Condition>> {
        let mut answers = self.ask_all(nodes.clone(), HealthQuestion::Condition).await;
        let condition = |node| match answers.remove(&node) {
            Some(HealthAnswer::Condition(condition)) => (node, Some(condition)),
            _ => (node, None),
        };
        nodes.into_iter().map(condition).collect()
    }

    /// Asks the nodes in `leaders` which of `holders` hold the log of each partition that they lead.
    pub(crate) async fn holdings_of(
        &self,
        leaders: Vec<NodeId>,
        holders: NodeList,
    ) -> Vec<LogHolders> {
        let answers = self.ask_all(leaders, HealthQuestion::Holdings(holders)).await.into_values();
        let holdings = answers.filter_map(|answer| match answer {
            HealthAnswer::Holdings(holdings) => Some(holdings),
            _ => None,
        });
        holdings.flatten().collect()
    }

    /// The partitions that each of `nodes` has yet to apply. A node that does not say is left out.
    pub(crate) async fn unapplied_on(&self, nodes: Vec<NodeId>) -> BTreeMap<NodeId, IdSet> {
        let answers = self.ask_all(nodes, HealthQuestion::Unapplied).await.into_iter();
        let unapplied = answers.filter_map(|(node, answer)| match answer {
            HealthAnswer::Unapplied(ids) => Some((node, ids?)),
            _ => None,
        });
        unapplied.collect()
    }
}

#[cfg(test)]
mod tests {
    use raftstore::PartitionId;

    use super::*;
    use crate::base::format::assert_pinned;

    #[test]
    fn the_bytes_are_pinned() {
        let (nodes, ids) =
            (|| NodeList(vec![NodeId(3)]), || IdSet::from_iter([5, 1].map(PartitionId)));
        assert_pinned(HealthQuestion::Condition, b"\x02\x00");
        assert_pinned(HealthQuestion::Holdings(nodes()), b"\x02\x01\x01\x03");
        assert_pinned(HealthQuestion::Unapplied, b"\x02\x02");
        let condition = Condition { stopped: ids(), ..Condition::default() };
        assert_pinned(HealthAnswer::Condition(condition), b"\x02\x00\0\0\0\x02\x01\x04\0\0\0");
        let holding = LogHolders { partitions: ids(), holders: nodes(), quorum: 2 };
        assert_pinned(
            HealthAnswer::Holdings(vec![holding]),
            b"\x02\x01\x01\x02\x01\x04\x01\x03\x02",
        );
        assert_pinned(HealthAnswer::Unapplied(Some(ids())), b"\x02\x02\x01\x02\x01\x04");
    }
}
