//! Links between nodes: one QUIC connection for each pair, under mutual TLS.
//!
//! A link delivers every frame in its channel's order, or it ends: nothing is lost silently. Of
//! each pair the node with the lower id dials, and keeps dialing while the other is in its address
//! book. The transport sends nothing on an idle link; noticing silence is its owner's job.
//!
//! Frames leave through a [`Link`] and arrive at the owner's [`Inbound`], and the transport does not look
//! inside them. A snapshot file travels on a stream of its own. This folder owns the UDP socket, and
//! reaches the disk through `identity` and `snapshot`. It knows nothing of workers or replicas.

mod channel;
mod connect;
mod handshake;
#[cfg(test)]
pub(crate) mod harness;
mod link;
mod peer;
mod quic;
mod receive;
mod refusal;
mod socket;
#[cfg(test)]
mod tests;
mod tls;
pub(crate) mod transfer;
mod verifier;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use consensus::{LinkId, NodeId};
use dashmap::{DashMap, Entry};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::channel::{Channel, MAX_WORKERS};
pub(crate) use self::link::{Link, MAX_QUEUED_BYTES};
use self::peer::Peer;
use self::quic::Quic;
pub(crate) use self::receive::Permit;
use self::refusal::Reported;
pub(crate) use self::socket::bind;
use self::tls::Credentials;
pub(crate) use self::tls::Trust;
use self::transfer::IncomingSnapshot;
use crate::api::Refusal;
use crate::format::archive::FormatError;
use crate::identity::{Identity, Stamps};

/// What a transport starts from.
pub(crate) struct Settings {
    /// Comes from [`bind`].
    pub(crate) socket: UdpSocket,
    pub(crate) identity: Arc<Identity>,
    pub(crate) stamps: Arc<Stamps>,
    pub(crate) trust: Trust,
    pub(crate) heartbeat: Duration,
    pub(crate) election_timeout: Duration,
}

/// Why a transport cannot start.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TransportError {
    #[error("a cluster secret is empty")]
    EmptySecret,
    #[error("cannot set up TLS: {0}")]
    Tls(Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot use the UDP socket: {0}")]
    Socket(#[from] io::Error),
}

/// Takes what arrives. It is called on the runtime's workers, so it must not block.
pub(crate) trait Inbound: Send + Sync + 'static {
    /// Comes before anything else of this link, and after `link_down` of the peer's previous one.
    fn link_up(&self, link: Link);

    /// Comes exactly once for each `link_up`, after the link's last frame.
    fn link_down(&self, peer: NodeId, link: LinkId);

    /// Takes a frame, whose start is 16-byte aligned. An error ends the link.
    fn frame(
        &self,
        peer: NodeId,
        link: LinkId,
        frame: Bytes,
        permit: Permit,
    ) -> Result<(), FormatError>;

    fn snapshot(&self, link: Link, incoming: IncomingSnapshot);

    /// Comes once for each peer and reason, until a link with that peer comes up.
    fn refused(&self, peer: NodeId, refusal: Refusal);

    /// `witness` has shown that this node runs on an older copy of its folder. No link comes after.
    fn rolled_back(&self, witness: NodeId);
}

/// What the transport's tasks share.
struct Shared {
    identity: Arc<Identity>,
    stamps: Arc<Stamps>,
    links_changed: Notify,
    inbound: Arc<dyn Inbound>,
    quic: Quic,
    /// A removed node keeps its entry, which orders its last link before any later one.
    peers: DashMap<NodeId, Arc<Peer>>,
    reported: Reported,
    redial_interval: Duration,
    handshake_timeout: Duration,
    /// Cancelled by the first entry in the address book.
    book_filled: CancellationToken,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Shared {
    fn peer(&self, node: NodeId) -> Option<Arc<Peer>> {
        self.peers.get(&node).map(|peer| Arc::clone(&peer))
    }

    fn report(&self, peer: NodeId, refusal: Refusal) {
        if self.reported.is_news(peer, &refusal) {
            tracing::warn!(%peer, "no link with this peer: {refusal}");
            self.inbound.refused(peer, refusal);
        }
    }
}

/// This node's end of all its links. Its methods may be called from any thread.
pub(crate) struct Transport {
    shared: Arc<Shared>,
    runtime: Handle,
}

impl Transport {
    /// Starts listening, on the tokio runtime that is current.
    pub(crate) fn start(
        settings: Settings,
        inbound: Arc<dyn Inbound>,
    ) -> Result<Self, TransportError> {
        let credentials = Credentials::new(&settings.trust)?;
        let node = settings.identity.node();
        let shared = Arc::new(Shared {
            quic: Quic::new(settings.socket, node, credentials, settings.election_timeout)?,
            identity: settings.identity,
            stamps: settings.stamps,
            links_changed: Notify::new(),
            inbound,
            peers: DashMap::new(),
            reported: Reported::default(),
            redial_interval: (settings.heartbeat.saturating_mul(2))
                .clamp(Duration::from_millis(50), Duration::from_millis(200)),
            // A first meeting waits for several syncs on each side.
            handshake_timeout: (settings.election_timeout.saturating_mul(5))
                .max(Duration::from_secs(5)),
            book_filled: CancellationToken::new(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        shared.tasks.spawn(connect::listen(Arc::clone(&shared), settings.election_timeout));
        shared.tasks.spawn(connect::keep_stamps(Arc::clone(&shared)));
        Ok(Self { shared, runtime: Handle::current() })
    }

    /// Enters a node in the address book, or changes its `host:port`. A live link stays. This
    /// node's own id may be entered, and is never dialed.
    pub(crate) fn add_node(&self, node: NodeId, address: String) {
        if !self.shared.identity.has_lost(node) {
            self.peer(node).set_address(Some(address));
        }
        self.shared.book_filled.cancel();
    }

    /// Takes a node out of the address book, and ends its link.
    pub(crate) fn remove_node(&self, node: NodeId) {
        if let Some(peer) = self.shared.peer(node) {
            peer.set_address(None);
        }
    }

    /// Uses `trust` from now on, and ends each link whose peer it would not accept.
    pub(crate) fn set_trust(&self, trust: &Trust) -> Result<(), TransportError> {
        self.shared.quic.set_credentials(Credentials::new(trust)?)?;
        let peers: Vec<_> = self.shared.peers.iter().map(|peer| Arc::clone(&peer)).collect();
        peers.iter().for_each(|peer| peer.end_untrusted_link(&self.shared));
        Ok(())
    }

    /// The address book, in order of id.
    pub(crate) fn nodes(&self) -> Vec<(NodeId, String)> {
        let peers = self.shared.peers.iter();
        let mut nodes: Vec<_> =
            peers.filter_map(|peer| Some((peer.node(), peer.address()?))).collect();
        nodes.sort();
        nodes
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.shared.quic.local_addr()
    }

    /// Cuts this node off from `peer`, or lets them meet again.
    #[cfg(any(test, feature = "testkit"))]
    pub(crate) fn block(&self, peer: NodeId, blocked: bool) {
        self.peer(peer).set_blocked(blocked);
    }

    /// Ends every link and tells the peers. Afterwards [`Inbound`] is not called again, and the
    /// port is free, whatever links and snapshots are still held.
    pub(crate) async fn close(&self) {
        self.begin_closing();
        self.shared.tasks.wait().await;
        self.shared.quic.release_port().await;
    }

    fn begin_closing(&self) {
        self.shared.closing.cancel();
        self.shared.quic.close();
        self.shared.tasks.close();
    }

    fn peer(&self, node: NodeId) -> Arc<Peer> {
        let peer = match self.shared.peers.entry(node) {
            Entry::Occupied(entry) => return Arc::clone(entry.get()),
            Entry::Vacant(entry) => Arc::clone(&entry.insert(Arc::new(Peer::new(node)))),
        };
        if self.shared.identity.node() < node {
            let dial = connect::keep_linked(Arc::clone(&self.shared), Arc::clone(&peer));
            self.shared.tasks.spawn_on(dial, &self.runtime);
        }
        peer
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        self.begin_closing();
    }
}
