//! Links between nodes: one QUIC connection for each pair, under mutual TLS.
//!
//! A *link* delivers every frame in its channel's order, or it ends, so nothing is lost silently. In
//! each pair the node with the lower id dials, and keeps dialing while the other is in its address
//! book. The transport sends nothing on an idle link, so its owner must notice a silent peer.
//!
//! A connection passes through these files in order:
//!
//! 1. `connect` dials or accepts it on the endpoint in `quic`, which uses the UDP socket in `socket`.
//! 2. `tls` and `verifier` check that the peer belongs to the cluster.
//! 3. `handshake` checks which node the peer is, and that neither side has lost or rolled back its
//!    disk.
//! 4. `peer` makes the connection that node's current [`Link`].
//! 5. Frames leave through `link`, each on a [`Channel`], and `receive` hands those that arrive to the
//!    owner's [`Inbound`]. The transport does not look inside them. [`transfer`] sends each snapshot
//!    file on a stream of its own.
//!
//! The owner fills the address book, or `seeds` does so from what other nodes know.
//!
//! This folder imports `snapshot`, `identity`, `format` and `api`, and knows nothing of workers or
//! replicas. It runs as tokio tasks, uses timers, and reads the wall clock to check certificates. Its
//! disk I/O runs on tokio's blocking pool.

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
mod seeds;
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
pub(crate) use self::seeds::Seeds;
use self::seeds::SharedBook;
pub(crate) use self::socket::bind;
use self::tls::Credentials;
pub(crate) use self::tls::Trust;
use self::transfer::IncomingSnapshot;
use crate::api::{Error, Refusal};
use crate::format::archive::FormatError;
use crate::identity::{Identity, Stamps};

/// The longest address: a host name of 253 bytes, a colon and a port.
const MAX_ADDRESS_BYTES: usize = 259;

/// Refuses an address that is not of the form `host:port`.
pub(crate) fn check_address(address: &str) -> Result<(), Error> {
    let is_host = |host: &str| {
        !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let is_named = address
        .split_once(':')
        .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok());
    if address.len() <= MAX_ADDRESS_BYTES && (is_named || address.parse::<SocketAddr>().is_ok()) {
        return Ok(());
    }
    Err(Error::BadAddress(address[..address.floor_char_boundary(MAX_ADDRESS_BYTES)].to_owned()))
}

/// What a transport starts from.
pub(crate) struct Settings {
    /// The node's UDP socket, from [`bind`].
    pub(crate) socket: UdpSocket,
    pub(crate) identity: Arc<Identity>,
    pub(crate) stamps: Arc<Stamps>,
    pub(crate) trust: Trust,
    pub(crate) seeds: Option<Seeds>,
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

/// The callbacks through which the transport reports to its owner. They run on tokio's worker threads,
/// so they must not block.
pub(crate) trait Inbound: Send + Sync + 'static {
    /// Announces a link. This call precedes every other about the link, and follows `link_down` for the
    /// peer's previous link.
    fn link_up(&self, link: Link);

    /// Announces that a link has ended. This is called exactly once for each `link_up`, after the
    /// link's last frame.
    fn link_down(&self, peer: NodeId, link: LinkId);

    /// Delivers a frame, whose start is 16-byte aligned. The frame counts against the link's receive
    /// budget until `permit` is dropped. An error ends the link.
    fn frame(
        &self,
        peer: NodeId,
        link: LinkId,
        frame: Bytes,
        permit: Permit,
    ) -> Result<(), FormatError>;

    /// Delivers a stream on which the peer offers a snapshot file.
    fn snapshot(&self, link: Link, incoming: IncomingSnapshot);

    /// Reports why there is no link with `peer`. Each reason is reported once, until a link with that
    /// peer comes up.
    fn refused(&self, peer: NodeId, refusal: Refusal);

    /// Reports that a greeting has changed the address book.
    fn book_changed(&self) {}

    /// Reports that the peer `witness` has shown this node to run on an older copy of its data folder.
    /// No link comes up afterwards.
    fn rolled_back(&self, witness: NodeId);
}

/// What the transport's tasks share.
struct Shared {
    identity: Arc<Identity>,
    stamps: Arc<Stamps>,
    /// Wakes the task that saves the stamps, whenever a link comes up or ends.
    links_changed: Notify,
    inbound: Arc<dyn Inbound>,
    quic: Quic,
    /// The address book. A removed node keeps its entry, whose lock makes its last link end before any
    /// later one comes up.
    peers: DashMap<NodeId, Arc<Peer>>,
    /// What a node with seeds stores and shares of its address book.
    book: Option<SharedBook>,
    reported: Reported,
    /// The longest pause between dials, and the time that each quick attempt gets.
    redial_interval: Duration,
    handshake_timeout: Duration,
    /// Serves as a latch: it is cancelled when the first node is added to the address book.
    book_filled: CancellationToken,
    closing: CancellationToken,
    tasks: TaskTracker,
    runtime: Handle,
}

impl Shared {
    fn peer(&self, node: NodeId) -> Option<Arc<Peer>> {
        self.peers.get(&node).map(|peer| Arc::clone(&peer))
    }

    /// Returns the entry for `node`, and makes it if need be. A new entry with a higher id than this
    /// node's gets a task that dials it.
    fn entry(self: &Arc<Self>, node: NodeId) -> Arc<Peer> {
        let peer = match self.peers.entry(node) {
            Entry::Occupied(entry) => return Arc::clone(entry.get()),
            Entry::Vacant(entry) => Arc::clone(&entry.insert(Arc::new(Peer::new(node)))),
        };
        if self.identity.node() < node {
            let dial = connect::keep_linked(Arc::clone(self), Arc::clone(&peer));
            self.tasks.spawn_on(dial, &self.runtime);
        }
        peer
    }

    /// Sets the address at which `node` is dialed, or with `None` takes it out of the address book.
    fn set_address(self: &Arc<Self>, node: NodeId, address: Option<String>) {
        match address.filter(|_| !self.identity.has_lost(node)) {
            None => self.peer(node).into_iter().for_each(|peer| peer.set_address(None)),
            address => self.entry(node).set_address(address),
        }
    }

    /// Runs `work` until it ends or the transport closes.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn_on(self.closing.clone().run_until_cancelled_owned(work), &self.runtime);
    }

    /// Logs a refusal and tells the owner, unless it has been reported already.
    fn report(&self, peer: NodeId, refusal: Refusal) {
        // With seeds, one node of a pair learns of the other a moment sooner.
        let is_early = self.book.is_some() && matches!(refusal, Refusal::NotInAddressBook { .. });
        if !is_early && self.reported.is_news(peer, &refusal) {
            tracing::warn!(%peer, "no link with this peer: {refusal}");
            self.inbound.refused(peer, refusal);
        }
    }
}

/// This node's end of all its links. Its methods may be called from any thread.
pub(crate) struct Transport {
    shared: Arc<Shared>,
}

impl Transport {
    /// Starts listening, on the tokio runtime that is current.
    pub(crate) fn start(
        settings: Settings,
        inbound: Arc<dyn Inbound>,
    ) -> Result<Self, TransportError> {
        let credentials = Credentials::new(&settings.trust)?;
        let node = settings.identity.node();
        let listening = settings.socket.local_addr()?;
        let own_address = |seeds: &Seeds| seeds.advertised.clone().unwrap_or(listening.to_string());
        let shared = Arc::new(Shared {
            book: settings.seeds.as_ref().map(own_address).map(SharedBook::new),
            runtime: Handle::current(),
            quic: Quic::new(settings.socket, node, credentials, settings.election_timeout)?,
            identity: settings.identity,
            stamps: settings.stamps,
            links_changed: Notify::new(),
            inbound,
            peers: DashMap::new(),
            reported: Reported::default(),
            redial_interval: (settings.heartbeat.saturating_mul(2))
                .clamp(Duration::from_millis(50), Duration::from_millis(200)),
            // The first handshake between two nodes waits for several disk syncs on each side.
            handshake_timeout: (settings.election_timeout.saturating_mul(5))
                .max(Duration::from_secs(5)),
            book_filled: CancellationToken::new(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        shared.tasks.spawn(connect::listen(Arc::clone(&shared), settings.election_timeout));
        shared.tasks.spawn(connect::keep_stamps(Arc::clone(&shared)));
        if let Some((book, seeds)) = shared.book.as_ref().zip(settings.seeds) {
            book.start(&shared, seeds);
            shared.book_filled.cancel();
        }
        Ok(Self { shared })
    }

    /// Adds a node to the address book, or changes its `host:port`. A live link stays up. This node's
    /// own id may be added, and is never dialed. A node that an operator has declared lost is not
    /// added.
    pub(crate) fn add_node(&self, node: NodeId, address: String) {
        self.shared.book.iter().for_each(|book| book.set(&self.shared, node, Some(&address)));
        self.shared.set_address(node, Some(address));
        self.shared.book_filled.cancel();
    }

    /// Takes a node out of the address book, and ends its link.
    pub(crate) fn remove_node(&self, node: NodeId) {
        self.shared.book.iter().for_each(|book| book.set(&self.shared, node, None));
        self.shared.set_address(node, None);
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

    /// One of this node's seeds that has not answered since the node started, if there is any.
    pub(crate) fn silent_seed(&self) -> Option<String> {
        self.shared.book.as_ref()?.silent_seed()
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.shared.quic.local_addr()
    }

    /// Cuts this node off from `peer`, or lets them link again.
    #[cfg(any(test, feature = "testkit"))]
    pub(crate) fn block(&self, peer: NodeId, blocked: bool) {
        self.shared.entry(peer).set_blocked(blocked);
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
}

impl Drop for Transport {
    fn drop(&mut self) {
        self.begin_closing();
    }
}
