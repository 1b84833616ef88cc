//! One entry of the address book, and the succession of links with that node.
//!
//! A peer has at most one link up, and only while it is in the book and not blocked.

use std::sync::Arc;

use consensus::NodeId;
use metrics::counter;
use quinn::Connection;
use tokio::sync::{Mutex, watch};

use super::{Link, Shared, receive};
use crate::identity::{HeardCount, Stamps};

/// Another node, as the transport knows it.
pub(super) struct Peer {
    node: NodeId,
    state: watch::Sender<State>,
    /// Held from `link_up` to `link_down`, so that the owner hears of a link only after the last has
    /// ended.
    turn: Mutex<()>,
}

/// A peer's address and link. The task that dials the peer watches this for changes.
#[derive(Default)]
struct State {
    /// The peer's `host:port`, or `None` while it is not in the address book.
    address: Option<String>,
    /// Whether a test has cut this node off from the peer.
    blocked: bool,
    newest_link: Option<Link>,
}

impl State {
    /// The reason why a link with this peer is forbidden, if it is.
    fn objection(&self) -> Option<&'static str> {
        match self {
            Self { address: None, .. } => Some("the node was removed from the address book"),
            Self { blocked: true, .. } => Some("the node was cut off"),
            _ => None,
        }
    }
}

impl Peer {
    pub(super) fn new(node: NodeId) -> Self {
        Self { node, state: watch::Sender::default(), turn: Mutex::new(()) }
    }

    pub(super) fn node(&self) -> NodeId {
        self.node
    }

    pub(super) fn address(&self) -> Option<String> {
        self.state.borrow().address.clone()
    }

    pub(super) fn set_address(&self, address: Option<String>) {
        self.change(|state| state.address = address);
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.state.borrow().blocked
    }

    #[cfg(any(test, feature = "testkit"))]
    pub(super) fn set_blocked(&self, blocked: bool) {
        self.change(|state| state.blocked = blocked);
    }

    /// Waits until the peer may be dialed, and returns where.
    pub(super) async fn address_to_dial(&self) -> String {
        let mut state = self.state.subscribe();
        let state = state.wait_for(|state| state.objection().is_none()).await;
        (state.ok().and_then(|state| state.address.clone()))
            .expect("the sender is in self, and no address is an objection")
    }

    /// Makes `connection`, which has passed the handshake, the link with this peer, and runs it
    /// until it ends.
    pub(super) async fn serve(&self, shared: &Shared, connection: Connection, heard: HeardCount) {
        let link = self.replace_link(connection, &shared.stamps);
        // The credentials may have been replaced during the handshake.
        self.end_untrusted_link(shared);
        let _turn = self.turn.lock().await;
        if link.end_reason().is_some() {
            return;
        }
        tracing::info!(peer = %self.node, link = %link.id(), "link up");
        let ended_links = counter!("raftstore_transport_ended_links_total");
        shared.reported.clear(self.node);
        shared.inbound.link_up(link.clone());
        shared.links_changed.notify_one();
        receive::deliver(&link, &shared.inbound, heard).await;
        shared.links_changed.notify_one();
        let reason = link.end_reason();
        tracing::info!(peer = %self.node, link = %link.id(), reason, "link down");
        ended_links.increment(1);
        shared.inbound.link_down(self.node, link.id());
    }

    /// Ends the link if this node's credentials no longer accept the certificate that the peer
    /// presented.
    pub(super) fn end_untrusted_link(&self, shared: &Shared) {
        let link = self.state.borrow().newest_link.clone();
        if let Some(link) = link.filter(|link| !shared.quic.accepts(link)) {
            link.end("the secret or certificate that it was made with is no longer accepted");
        }
    }

    pub(super) fn end_link(&self, reason: &str) {
        self.state.borrow().newest_link.iter().for_each(|link| link.end(reason));
    }

    /// Makes `connection` the peer's newest link, and ends the previous one.
    fn replace_link(&self, connection: Connection, stamps: &Arc<Stamps>) -> Link {
        // The id is drawn under the lock, so the link that survives a race has the higher one.
        self.change(|state| {
            let link = Link::new(self.node, connection, Arc::clone(stamps));
            if let Some(old) = state.newest_link.replace(link.clone()) {
                old.end("a new connection replaced it");
            }
            link
        })
    }

    /// Changes the state, and ends the link if the result forbids one.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut result = None;
        self.state.send_modify(|state| {
            result = Some(change(state));
            if let (Some(objection), Some(link)) = (state.objection(), &state.newest_link) {
                link.end(objection);
            }
        });
        result.expect("send_modify calls its argument")
    }
}
