//! The events that a server reports, and the broadcast channel that carries them to subscribers.

use consensus::{Index, NodeId, PartitionId, Term};
use parking_lot::RwLock;
use tokio::sync::broadcast::{self, error::RecvError};

use super::{Availability, Error, Member, Refusal};

/// Something that has happened on this node. Subscribe with
/// [`RaftServer::events`](crate::RaftServer::events).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A replica has learned of a new leader, or has lost its leader.
    #[non_exhaustive]
    Leader {
        /// The replica's partition.
        partition: PartitionId,
        /// The new leader, or `None` if the replica has none.
        leader: Option<NodeId>,
        /// The replica's term.
        term: Term,
    },
    /// A replica has applied a membership.
    #[non_exhaustive]
    Membership {
        /// The replica's partition.
        partition: PartitionId,
        /// The members from this point on.
        members: Vec<Member>,
    },
    /// A replica was removed or deleted, and its data is gone.
    #[non_exhaustive]
    Removed {
        /// The replica's partition.
        partition: PartitionId,
    },
    /// A peer's heartbeats have started or stopped.
    #[non_exhaustive]
    Peer {
        /// The peer.
        node: NodeId,
        /// Whether the peer's heartbeats are arriving.
        availability: Availability,
    },
    /// This node and a peer cannot be linked.
    #[non_exhaustive]
    Refused {
        /// The peer.
        node: NodeId,
        /// The reason, whose message says what to do.
        refusal: Refusal,
    },
    /// A peer has a replica from another founding of this partition: the two replicas were given
    /// different founders, or the id was used twice. Neither replica changes the other. Delete the one
    /// that is wrong.
    #[non_exhaustive]
    Conflict {
        /// The partition.
        partition: PartitionId,
        /// The peer.
        node: NodeId,
    },
    /// A [verification](crate::Partition::verify) has found that this node's replica differs from most of
    /// the partition's voters. The replica runs on until you remove it.
    #[non_exhaustive]
    Diverged {
        /// The replica's partition.
        partition: PartitionId,
        /// The index at which the replicas were compared.
        index: Index,
    },
    /// A node has come back on an older copy of its data folder, and has forgotten what it acknowledged
    /// after the copy was made. That node has stopped itself. Both it and the peer that caught it
    /// report this event.
    #[non_exhaustive]
    RolledBack {
        /// The node with the older copy, which may be this one.
        node: NodeId,
    },
    /// A replica has failed, or the whole node has, for example because its disk failed.
    #[non_exhaustive]
    Fatal {
        /// The replica's partition, or `None` for the node.
        partition: Option<PartitionId>,
        /// The cause.
        error: Error,
    },
    /// The subscriber fell more than 4,096 events behind, and has missed this many. It should read the
    /// state that it cares about again.
    Lagged(u64),
}

/// A subscription to a server's events. It receives those that happen after it was made.
#[derive(Debug)]
pub struct Events(broadcast::Receiver<Event>);

impl Events {
    /// Waits for the next event, and returns `None` once the server has shut down. Cancelling the wait
    /// loses no event.
    pub async fn next(&mut self) -> Option<Event> {
        match self.0.recv().await {
            Ok(event) => Some(event),
            Err(RecvError::Lagged(missed)) => Some(Event::Lagged(missed)),
            Err(RecvError::Closed) => None,
        }
    }
}

/// The sending end of a server's events. It never waits for a subscriber, and holds `None` once the
/// server has shut down.
#[derive(Debug)]
pub(crate) struct Publisher(RwLock<Option<broadcast::Sender<Event>>>);

impl Publisher {
    pub(crate) fn new() -> Self {
        Self(RwLock::new(Some(broadcast::Sender::new(4096))))
    }

    /// Makes a subscription. After [`end`](Self::end), it is one that has already ended.
    pub(crate) fn subscribe(&self) -> Events {
        let sender = self.0.read().clone();
        Events(sender.unwrap_or_else(|| broadcast::Sender::new(1)).subscribe())
    }

    pub(crate) fn publish(&self, event: Event) {
        if let Some(sender) = &*self.0.read() {
            // The send fails only when there are no subscribers.
            let _ = sender.send(event);
        }
    }

    /// Closes the channel. Each subscription ends once it has read the events that are queued for it.
    pub(crate) fn end(&self) {
        self.0.write().take();
    }
}
