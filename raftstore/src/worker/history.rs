//! What a worker does when replicas of one partition turn out to have different histories, and its
//! answers to survivors that ask what this node holds.

use consensus::{Header, Position};

use super::{Ending, Worker};
use crate::format::stored;
use crate::monitor::CONFLICTS;
use crate::node::group;
use crate::{Error, Event, Index, NodeId, PartitionId};

impl Worker {
    pub(super) fn on_conflict(&mut self, partition: PartitionId, peer: NodeId) {
        metrics::counter!(CONFLICTS).increment(1);
        tracing::error!(%partition, %peer, "the peer's replica comes from another founding of this partition, so the two ignore each other: they were given different founders, or the id was used twice");
        self.node.publish(Event::Conflict { partition, node: peer });
    }

    pub(super) fn on_contradiction(&mut self, id: PartitionId, leader: NodeId, index: Index) {
        tracing::error!(partition = %id, %leader, %index, "the leader's log differs from this replica's at a committed index");
        self.node.contradicted.lock().insert(id);
        self.close(id, Ending::Fail(Error::Contradicted(leader)), None);
    }

    /// The partition is not open here, but what is stored of it still shows where it has moved.
    pub(super) fn on_inquiry(&mut self, peer: NodeId, inquiry: Header, last: Position) {
        let holding = |info: wal::GroupInfo| {
            stored::decode_state(&info.state).map(|state| state.holding(Index(info.last.0)))
        };
        match self.node.wal.group(group(inquiry.group)).map(holding).transpose() {
            Ok(holding) => self.shard.answer_inquiry(peer, inquiry, last, holding.flatten()),
            Err(error) => {
                tracing::warn!(partition = %inquiry.group, "cannot tell a survivor what this node holds: {error}")
            }
        }
    }

    pub(crate) fn read_address_book(&mut self) {
        self.shard.set_nodes(self.node.transport.nodes().into_iter().map(|(id, _)| id).collect());
    }
}
