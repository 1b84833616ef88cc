//! Carries [errands](crate::format::errand) to other nodes, and their replies back.
//!
//! An errand travels as a call on the peer's link. The worker that gets it puts it in the node's
//! [`Inbox`], from which `server` carries it out. A node's errands to itself take the same way in.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use consensus::{Header, NodeId, PartitionId};
use dashmap::DashMap;
use tokio::sync::{mpsc, oneshot};

use super::Node;
use super::input::Arrival;
use crate::format::call::{Call, CallBody};
use crate::format::errand::{Errand, ErrandReply};
use crate::format::frame;
use crate::transport::{Channel, Link};

/// What the workers leave for the layer above them. An errand from a peer holds its frame's permit, and a
/// leader asks for a replica no faster than it retries, so the queue needs no bound of its own.
pub(crate) type Inbox = mpsc::UnboundedReceiver<Incoming>;

/// One item in the [`Inbox`].
pub(crate) enum Incoming {
    Errand(PartitionId, Errand, ReplyTo),
    /// The replica on this node has sent this header to a replica that is not here.
    Wanted(NodeId, Header),
}

/// Who gets an errand's reply.
pub(crate) enum ReplyTo {
    Here(oneshot::Sender<ErrandReply>),
    Peer { link: Link, ticket: u64, _arrival: Arrival },
}

impl ReplyTo {
    pub(crate) fn send(self, partition: PartitionId, reply: ErrandReply) {
        match self {
            Self::Here(sender) => _ = sender.send(reply),
            Self::Peer { link, ticket, .. } => {
                send(&link, partition, CallBody::ErrandReply { ticket, reply: Box::new(reply) })
            }
        }
    }
}

/// A node's errands, in both directions.
pub(crate) struct Errands {
    inbox: mpsc::UnboundedSender<Incoming>,
    /// Who waits for the reply to each errand that has been sent.
    waiting: DashMap<u64, oneshot::Sender<ErrandReply>>,
    next_ticket: AtomicU64,
    /// Whether the node opens the replicas that leaders ask for.
    pub(crate) is_hosting: AtomicBool,
}

impl Errands {
    pub(crate) fn new() -> (Self, Inbox) {
        let (inbox, receiver) = mpsc::unbounded_channel();
        // Tickets start at random, so that a reply from before a restart answers no later errand.
        let next_ticket = fastrand::u64(..).into();
        (Self { inbox, waiting: DashMap::new(), next_ticket, is_hosting: false.into() }, receiver)
    }

    pub(crate) fn deliver(&self, incoming: Incoming) {
        // The send fails only once the node has stopped.
        let _ = self.inbox.send(incoming);
    }

    pub(crate) fn on_reply(&self, ticket: u64, reply: ErrandReply) {
        self.waiting
            .remove(&ticket)
            .into_iter()
            .for_each(|(_, sender)| _ = sender.send(reply.clone()));
    }
}

/// An errand that has been sent.
pub(crate) struct Asked {
    node: Arc<Node>,
    ticket: u64,
    /// The link that the errand took, if it is for another node.
    link: Option<Link>,
    reply: oneshot::Receiver<ErrandReply>,
}

impl Asked {
    /// Waits for the reply. Returns `None` if there was no link, or if the link ends first.
    pub(crate) async fn reply(mut self) -> Option<ErrandReply> {
        match &self.link {
            Some(link) => link.unless_ended(&mut self.reply).await?.ok(),
            None => (&mut self.reply).await.ok(),
        }
    }
}

impl Drop for Asked {
    fn drop(&mut self) {
        self.node.errands.waiting.remove(&self.ticket);
    }
}

impl Node {
    /// Sends an errand at once, to any node or to this one.
    pub(crate) fn ask(
        self: &Arc<Self>,
        to: NodeId,
        partition: PartitionId,
        errand: Errand,
    ) -> Asked {
        let (errands, link) = (&self.errands, self.peers.link(to));
        let (ticket, (sender, reply)) =
            (errands.next_ticket.fetch_add(1, Relaxed), oneshot::channel());
        if to == self.id() {
            errands.deliver(Incoming::Errand(partition, errand, ReplyTo::Here(sender)));
        } else if let Some(link) = &link {
            errands.waiting.insert(ticket, sender);
            send(link, partition, CallBody::Errand { ticket, errand: Box::new(errand) });
        }
        Asked { node: Arc::clone(self), ticket, link, reply }
    }
}

fn send(link: &Link, partition: PartitionId, body: CallBody) {
    let has_state = matches!(&body, CallBody::Errand { errand, .. }
        if matches!(**errand, Errand::Found { first_state: Some(_), .. }));
    let channel = if has_state { Channel::BulkRequests(0) } else { Channel::Requests(0) };
    link.send(channel, frame::encode_calls(vec![Call::new(partition, body)]));
}
