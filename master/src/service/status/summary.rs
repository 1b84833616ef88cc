//! The question behind the status page's map: what a node leads, what is wrong with it, and how busy it
//! is. The answer takes about a byte for each partition that the node leads.

use raftstore::PartitionId;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::{Condition, IdSet, Question, Status};
use crate::base::format::versioned;
use crate::base::telemetry::Traffic;
use crate::state::metadata::Placed;

/// Asks a node for its [`NodeSummary`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SummaryQuestion;

versioned!(SummaryQuestion, "request for a summary", 1);

/// The partitions that a node leads, its condition, and its traffic.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeSummary {
    pub(super) leading: IdSet,
    pub(super) condition: Condition,
    pub(crate) traffic: Traffic,
}

versioned!(NodeSummary, "node's summary", 2);

impl Question for SummaryQuestion {
    type Answer = NodeSummary;
    const ROUTE: &'static str = "/peer/summary";

    async fn answer(&self, status: &Status) -> NodeSummary {
        let Status { server, metadata, telemetry, local, .. } = status;
        let view = metadata.view();
        let held = view.partitions().filter(|placed| placed.involved().contains(&server.node_id()));
        let leads = |&id: &PartitionId| server.partition(id).is_some_and(|it| it.is_leader());
        block_in_place(|| NodeSummary {
            leading: held.map(Placed::id).filter(leads).collect(),
            condition: local.condition(),
            traffic: telemetry.traffic(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::format::{assert_pinned, encode};
    use crate::node::peers::MAX_MESSAGE_BYTES;
    use crate::state::metadata::MAX_REPLICAS_PER_NODE;

    #[test]
    fn the_bytes_are_pinned() {
        let ids = [2, 5, 305].map(PartitionId);
        let summary = NodeSummary { leading: IdSet::from_iter(ids), ..NodeSummary::default() };
        assert!(summary.leading.ids().eq(ids));
        assert_pinned(summary, &[b"\x02\x03\x02\x03\xac\x02".as_slice(), &[0; 11]].concat());
        assert_eq!(encode(&SummaryQuestion), b"\x01");
    }

    #[test]
    fn the_summary_of_a_full_node_fits_a_message_though_its_ids_are_far_apart() {
        let ids = (1..=u64::from(MAX_REPLICAS_PER_NODE)).map(|n| PartitionId(n * 100_000_000));
        let summary = NodeSummary { leading: ids.collect(), ..NodeSummary::default() };
        assert!(encode(&summary).len() + 4096 < MAX_MESSAGE_BYTES);
    }
}
