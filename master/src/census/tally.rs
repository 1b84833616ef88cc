//! One node's account of all its replicas, in about a byte for each that it leads.

use raftstore::PartitionId;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::traffic::Traffic;
use super::{Gaps, Question};
use crate::condition::Condition;
use crate::format::Format;
use crate::metadata::Placed;
use crate::node::Node;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TallyQuestion;

impl Format for TallyQuestion {
    const NAME: &'static str = "request for a tally";
    const VERSION: u8 = 1;
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(super) leading: Gaps,
    pub(super) condition: Condition,
    pub(crate) traffic: Traffic,
}

impl Format for Tally {
    const NAME: &'static str = "tally";
    const VERSION: u8 = 2;
}

impl Question for TallyQuestion {
    type Answer = Tally;
    const ROUTE: &'static str = "/peer/tally";

    async fn answer(&self, node: &Node) -> Tally {
        block_in_place(|| tally(node))
    }
}

fn tally(node: &Node) -> Tally {
    let view = node.metadata.view();
    let held = view.partitions().filter(|placed| placed.involved().contains(&node.id()));
    let leads = |&id: &PartitionId| node.server.partition(id).is_some_and(|it| it.is_leader());
    Tally {
        leading: held.map(Placed::id).filter(leads).collect(),
        condition: node.condition(),
        traffic: Traffic::so_far(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::enrolment::MAX_MESSAGE_BYTES;
    use crate::format::{assert_pinned, encode};
    use crate::metadata::MAX_REPLICAS_PER_NODE;

    #[test]
    fn the_bytes_are_pinned() {
        let ids = [2, 5, 305].map(PartitionId);
        let tally = Tally { leading: Gaps::from_iter(ids), ..Tally::default() };
        assert!(tally.leading.ids().eq(ids));
        assert_pinned(tally, &[b"\x02\x03\x02\x03\xac\x02".as_slice(), &[0; 11]].concat());
        assert_eq!(encode(&TallyQuestion), b"\x01");
    }

    #[test]
    fn the_tally_of_a_full_node_fits_a_message_though_its_ids_are_far_apart() {
        let ids = (1..=u64::from(MAX_REPLICAS_PER_NODE)).map(|n| PartitionId(n * 100_000_000));
        let tally = Tally { leading: ids.collect(), ..Tally::default() };
        assert!(encode(&tally).len() + 4096 < MAX_MESSAGE_BYTES);
    }
}
