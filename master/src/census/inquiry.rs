//! The questions on which `cluster status`, `safe-to-stop` and a handover of leadership rest.

use std::collections::BTreeMap;

use raftstore::NodeId;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::{Gaps, Question};
use crate::condition::Condition;
use crate::format::Format;
use crate::metadata::NodeList;
use crate::node::Node;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Inquiry {
    Condition,
    /// Which of these nodes hold the log of each partition that the node leads.
    Holdings(NodeList),
    /// Which of the node's voting replicas do not apply, within a moment, all that is committed.
    Unapplied,
}

impl Format for Inquiry {
    const NAME: &'static str = "inquiry about a node's health";
    const VERSION: u8 = 2;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Testimony {
    Condition(Condition),
    Holdings(Vec<Holding>),
    /// `None` if the node cannot tell, as when a worker is stuck.
    Unapplied(Option<Gaps>),
}

impl Format for Testimony {
    const NAME: &'static str = "answer about a node's health";
    const VERSION: u8 = 2;
}

/// Partitions whose logs are held by the same voters.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Holding {
    pub(crate) partitions: Gaps,
    pub(crate) holders: NodeList,
    /// How many voters are a quorum of each of the partitions.
    pub(crate) quorum: usize,
}

impl Question for Inquiry {
    type Answer = Testimony;
    const ROUTE: &'static str = "/peer/health";

    async fn answer(&self, node: &Node) -> Testimony {
        node.testify(self).await
    }
}

impl Node {
    pub(crate) async fn testify(&self, inquiry: &Inquiry) -> Testimony {
        match inquiry {
            Inquiry::Condition => Testimony::Condition(block_in_place(|| self.condition())),
            Inquiry::Holdings(nodes) => Testimony::Holdings(self.holdings(nodes).await),
            Inquiry::Unapplied => {
                let own = self.stragglers(|lag| lag.node == self.id()).await;
                Testimony::Unapplied(own.map(|own| own.into_iter().map(|(id, _)| id).collect()))
            }
        }
    }

    /// The condition of each of `nodes`, or `None` for one that does not answer.
    pub(crate) async fn conditions_of(
        &self,
        nodes: Vec<NodeId>,
    ) -> BTreeMap<NodeId, Option<Condition>> {
        let mut answers = self.canvass(nodes.clone(), Inquiry::Condition).await;
        let condition = |node| match answers.remove(&node) {
            Some(Testimony::Condition(condition)) => (node, Some(condition)),
            _ => (node, None),
        };
        nodes.into_iter().map(condition).collect()
    }

    /// What the leaders on `leaders` know of the logs that `holders` have.
    pub(crate) async fn holdings_of(
        &self,
        leaders: Vec<NodeId>,
        holders: NodeList,
    ) -> Vec<Holding> {
        let answers = self.canvass(leaders, Inquiry::Holdings(holders)).await.into_values();
        let holdings = answers.filter_map(|answer| match answer {
            Testimony::Holdings(holdings) => Some(holdings),
            _ => None,
        });
        holdings.flatten().collect()
    }

    /// The partitions that each of `nodes` has yet to apply. A node that does not say is left out.
    pub(crate) async fn unapplied_on(&self, nodes: Vec<NodeId>) -> BTreeMap<NodeId, Gaps> {
        let answers = self.canvass(nodes, Inquiry::Unapplied).await.into_iter();
        let unapplied = answers.filter_map(|(node, answer)| match answer {
            Testimony::Unapplied(ids) => Some((node, ids?)),
            _ => None,
        });
        unapplied.collect()
    }
}

#[cfg(test)]
mod tests {
    use raftstore::PartitionId;

    use super::*;
    use crate::format::assert_pinned;

    #[test]
    fn the_bytes_are_pinned() {
        let (nodes, ids) =
            (|| NodeList(vec![NodeId(3)]), || Gaps::from_iter([5, 1].map(PartitionId)));
        assert_pinned(Inquiry::Condition, b"\x02\x00");
        assert_pinned(Inquiry::Holdings(nodes()), b"\x02\x01\x01\x03");
        assert_pinned(Inquiry::Unapplied, b"\x02\x02");
        let condition = Condition { stopped: ids(), ..Condition::default() };
        assert_pinned(Testimony::Condition(condition), b"\x02\x00\0\0\0\x02\x01\x04\0\0\0");
        let holding = Holding { partitions: ids(), holders: nodes(), quorum: 2 };
        assert_pinned(Testimony::Holdings(vec![holding]), b"\x02\x01\x01\x02\x01\x04\x01\x03\x02");
        assert_pinned(Testimony::Unapplied(Some(ids())), b"\x02\x02\x01\x02\x01\x04");
    }
}
