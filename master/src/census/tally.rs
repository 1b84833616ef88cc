//! One node's account of all its replicas, in about a byte for each that it leads.

use std::collections::HashSet;

use raftstore::PartitionId;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::Question;
use super::traffic::Traffic;
use crate::format::Format;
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
    /// They are placed on the node, and are not running there or are being rebuilt.
    pub(super) ailing: Gaps,
    pub(crate) traffic: Traffic,
}

impl Format for Tally {
    const NAME: &'static str = "tally";
    const VERSION: u8 = 1;
}

/// Rising ids, each as its distance from the last.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Gaps(Vec<u64>);

impl Gaps {
    pub(super) fn between(ids: impl IntoIterator<Item = PartitionId>) -> Self {
        let mut last = 0;
        Self(ids.into_iter().map(|id| id.0 - std::mem::replace(&mut last, id.0)).collect())
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = PartitionId> {
        self.0.iter().scan(0_u64, |last, &gap| {
            *last = last.checked_add(gap)?;
            Some(PartitionId(*last))
        })
    }
}

impl Question for TallyQuestion {
    type Answer = Tally;
    const ROUTE: &'static str = "/peer/tally";

    async fn answer(self, node: &Node) -> Tally {
        block_in_place(|| tally(node))
    }
}

fn tally(node: &Node) -> Tally {
    let (view, own) = (node.metadata.view(), node.id());
    let unfilled: HashSet<_> =
        node.readiness.replicas.borrow().iter().flat_map(|pass| &pass.unfilled).copied().collect();
    let (mut leading, mut ailing) = (Vec::new(), Vec::new());
    for placed in view.partitions().filter(|placed| placed.involved().contains(&own)) {
        let id = placed.id();
        match node.server.partition(id) {
            Some(replica) if replica.is_leader() => leading.push(id),
            Some(_) if unfilled.contains(&id) && node.is_unfilled(&view, id) => ailing.push(id),
            None if node.is_settled_here(placed) => ailing.push(id),
            _ => {}
        }
    }
    Tally {
        leading: Gaps::between(leading),
        ailing: Gaps::between(ailing),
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
        let tally = Tally { leading: Gaps::between(ids), ..Tally::default() };
        assert!(tally.leading.ids().eq(ids));
        assert_pinned(tally, b"\x01\x03\x02\x03\xac\x02\x00\x00\x00\x00\x00");
        assert_eq!(encode(&TallyQuestion), b"\x01");
    }

    #[test]
    fn the_tally_of_a_full_node_fits_a_message_though_its_ids_are_far_apart() {
        let ids = (1..=u64::from(MAX_REPLICAS_PER_NODE)).map(|n| PartitionId(n * 100_000_000));
        let tally = Tally { leading: Gaps::between(ids), ..Tally::default() };
        assert!(encode(&tally).len() + 4096 < MAX_MESSAGE_BYTES);
    }
}
