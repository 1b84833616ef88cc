//! News from a server, for whoever subscribes.

use consensus::{NodeId, PartitionId, Term};
use parking_lot::RwLock;
use tokio::sync::broadcast::{self, error::RecvError};

use super::{Availability, Error, Member, Refusal};

/// Something that has happened on this node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A replica has learned of a new leader, or has lost the last.
    #[non_exhaustive]
    Leader {
        /// Its partition.
        partition: PartitionId,
        /// The leader, if it has one.
        leader: Option<NodeId>,
        /// Its term.
        term: Term,
    },
    /// A replica has applied a membership.
    #[non_exhaustive]
    Membership {
        /// Its partition.
        partition: PartitionId,
        /// The members now.
        members: Vec<Member>,
    },
    /// A replica was removed or deleted, and its data is gone.
    #[non_exhaustive]
    Removed {
        /// Its partition.
        partition: PartitionId,
    },
    /// A peer's heartbeats have started or stopped.
    #[non_exhaustive]
    Peer {
        /// The peer.
        node: NodeId,
        /// Which it is.
        availability: Availability,
    },
    /// This node and a peer cannot be linked.
    #[non_exhaustive]
    Refused {
        /// The peer.
        node: NodeId,
        /// Why, and what to do.
        refusal: Refusal,
    },
    /// A peer has a replica from another founding of this partition: the two were given different
    /// founders, or the id was used twice. Neither changes the other. Delete the one that is wrong.
    #[non_exhaustive]
    Conflict {
        /// The partition.
        partition: PartitionId,
        /// The peer.
        node: NodeId,
    },
    /// A node has come back on an older copy of its data folder, and has forgotten what it
    /// acknowledged since. It has stopped itself. Both it and the peer that caught it report this.
    #[non_exhaustive]
    RolledBack {
        /// That node, which may be this one.
        node: NodeId,
    },
    /// A replica has failed, or the whole node has because its disk did.
    #[non_exhaustive]
    Fatal {
        /// The replica's partition, or `None` for the node.
        partition: Option<PartitionId>,
        /// The cause.
        error: Error,
    },
    /// The subscriber fell more than 4,096 events behind, and has missed this many. Read the state
    /// that it cares about again.
    Lagged(u64),
}

/// A subscription to a server's events, from the moment that it was made.
#[derive(Debug)]
pub struct Events(broadcast::Receiver<Event>);

impl Events {
    /// The next event, or `None` once the server has shut down. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<Event> {
        match self.0.recv().await {
            Ok(event) => Some(event),
            Err(RecvError::Lagged(missed)) => Some(Event::Lagged(missed)),
            Err(RecvError::Closed) => None,
        }
    }
}

/// The sending end, until the server shuts down. It never waits for a subscriber.
#[derive(Debug)]
pub(crate) struct Publisher(RwLock<Option<broadcast::Sender<Event>>>);

impl Publisher {
    pub(crate) fn new() -> Self {
        Self(RwLock::new(Some(broadcast::Sender::new(4096))))
    }

    pub(crate) fn subscribe(&self) -> Events {
        let sender = self.0.read().clone();
        Events(sender.unwrap_or_else(|| broadcast::Sender::new(1)).subscribe())
    }

    pub(crate) fn publish(&self, event: Event) {
        if let Some(sender) = &*self.0.read() {
            // It fails only when nobody subscribes.
            let _ = sender.send(event);
        }
    }

    pub(crate) fn end(&self) {
        self.0.write().take();
    }
}
