//! The QUIC endpoint, and how it is tuned.
//!
//! Only the flow control of single streams ever holds data back, because the connection's windows are
//! large enough for all streams at once. So a stream that nobody reads never takes credit from
//! heartbeats, and a link's buffers are bounded by the number of streams times their window.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use consensus::NodeId;
use parking_lot::RwLock;
use quinn::congestion::BbrConfig;
use quinn::{
    ClientConfig, ConnectError, Connecting, ConnectionId, Endpoint, EndpointConfig, Incoming,
    MtuDiscoveryConfig, ServerConfig, TokioRuntime, TransportConfig, VarInt,
};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

use super::socket::{ClosableSocket, MAX_PACKET_BYTES};
use super::tls::{Credentials, SERVER_NAME};
use super::{Channel, Link, TransportError};

const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const MAX_SNAPSHOT_STREAMS: u32 = 8;
/// Lets a whole frame of usual size leave at once, on a link that has just come up.
const INITIAL_CONGESTION_WINDOW_BYTES: u64 = 256 << 10;
/// How long closing waits for peers to be told.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);
const FIRST_CONNECTION_ID_BYTES: usize = 20;

/// This node's QUIC endpoint, which both dials and accepts.
pub(super) struct Quic {
    endpoint: Endpoint,
    socket: Arc<ClosableSocket>,
    node: NodeId,
    tuning: Arc<TransportConfig>,
    /// The credentials in force, and the settings for dialing that follow from them.
    current: RwLock<(Credentials, ClientConfig)>,
}

impl Quic {
    pub(super) fn new(
        socket: UdpSocket,
        node: NodeId,
        credentials: Credentials,
        election_timeout: Duration,
    ) -> Result<Self, TransportError> {
        let tuning = Arc::new(tuning(election_timeout));
        let (server, client) = connection_configs(node, &credentials, &tuning)?;
        let socket = Arc::new(ClosableSocket::new(socket)?);
        let endpoint = Endpoint::new_with_abstract_socket(
            endpoint_config(node, &credentials),
            Some(server),
            socket.clone(),
            Arc::new(TokioRuntime),
        )?;
        Ok(Self { endpoint, socket, node, tuning, current: RwLock::new((credentials, client)) })
    }

    /// Uses `credentials` for every later handshake. An error changes nothing.
    pub(super) fn set_credentials(&self, credentials: Credentials) -> Result<(), TransportError> {
        let mut current = self.current.write();
        // The node's own certificate is checked only if it or the authorities have changed. Otherwise a
        // certificate that has expired in use would keep the operator from withdrawing a secret.
        if !credentials.has_certificates_of(&current.0) {
            credentials.check_own_certificate()?;
        }
        let (server, client) = connection_configs(self.node, &credentials, &self.tuning)?;
        self.endpoint.set_server_config(Some(server));
        *current = (credentials, client);
        Ok(())
    }

    /// Whether the credentials in force accept the peer of `link`.
    pub(super) fn accepts(&self, link: &Link) -> bool {
        self.current.read().0.accepts(link.connection(), link.made())
    }

    pub(super) fn local_addr(&self) -> SocketAddr {
        self.socket.address()
    }

    pub(super) fn connect(&self, address: SocketAddr) -> Result<Connecting, ConnectError> {
        let config = self.current.read().1.clone();
        self.endpoint.connect_with(config, address, SERVER_NAME)
    }

    /// The next node to dial this one, or `None` once closed.
    pub(super) async fn accept(&self) -> Option<Incoming> {
        self.endpoint.accept().await
    }

    pub(super) fn close(&self) {
        let reason = b"the node is shutting down";
        self.endpoint.close(VarInt::from_u32(0), reason);
    }

    /// Waits briefly for the peers to be told of the close, and then closes the socket.
    pub(super) async fn release_port(&self) {
        // The wait is bounded because a dial to a dead peer takes long to wind down, and has nobody to
        // tell.
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, self.endpoint.wait_idle()).await;
        self.socket.close();
    }

    /// Falls silent, as a killed process does.
    #[cfg(test)]
    pub(super) fn unplug(&self) {
        self.socket.close();
    }
}

fn connection_configs(
    node: NodeId,
    credentials: &Credentials,
    tuning: &Arc<TransportConfig>,
) -> Result<(ServerConfig, ClientConfig), TransportError> {
    let server = credentials.server().map_err(TransportError::Tls)?;
    let mut server = ServerConfig::with_crypto(Arc::new(server));
    server.transport_config(Arc::clone(tuning)).max_incoming(1024).incoming_buffer_size(64 << 10);
    let client = credentials.client().map_err(TransportError::Tls)?;
    let mut client = ClientConfig::new(Arc::new(client));
    client
        .transport_config(Arc::clone(tuning))
        .initial_dst_cid_provider(Arc::new(move || first_connection_id(node)));
    Ok((server, client))
}

/// Makes the first connection id of a dial: the dialer's node id, and then random bytes. The other side
/// can read this even when TLS fails, so it is the only way for that side to say which node has the
/// wrong secret.
fn first_connection_id(dialer: NodeId) -> ConnectionId {
    let mut bytes = [0; FIRST_CONNECTION_ID_BYTES];
    let (id, random) = bytes.split_at_mut(size_of::<u64>());
    id.copy_from_slice(&dialer.0.to_le_bytes());
    (SystemRandom::new().fill(random)).expect("the system gave random bytes for the TLS key");
    ConnectionId::new(&bytes)
}

/// The node id that the dialer put in its first connection id. Nothing authenticates it.
pub(super) fn claimed_dialer(incoming: &Incoming) -> Option<NodeId> {
    let id = incoming.orig_dst_cid();
    Some(NodeId(u64::from_le_bytes(*id.first_chunk()?)))
}

/// Configures the endpoint. Its keys for stateless resets and for connection ids are the same after a
/// restart, so a restarted node resets its old connections at their next packet.
fn endpoint_config(node: NodeId, credentials: &Credentials) -> EndpointConfig {
    let reset_key = credentials.stable_key(node, "reset key");
    let reset_key = hmac::Key::new(hmac::HMAC_SHA256, reset_key.as_ref());
    let id_key = credentials.stable_key(node, "connection id key");
    let id_key = u64::from_le_bytes(*id_key.as_ref().first_chunk().expect("a key of 32 bytes"));
    let mut config = EndpointConfig::new(Arc::new(reset_key));
    config
        .cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)))
        // Peers' heartbeats can arrive together, and each of them should get its reset.
        .min_reset_interval(Duration::ZERO)
        .max_udp_payload_size(MAX_PACKET_BYTES)
        .expect("a packet size that QUIC allows");
    config
}

fn tuning(election_timeout: Duration) -> TransportConfig {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery
        .upper_bound(MAX_PACKET_BYTES)
        // A burst of loss can be mistaken for a smaller MTU, which should not last a minute.
        .black_hole_cooldown(Duration::from_secs(5));
    // Cubic takes every lost packet for congestion, and so crawls on a long link that loses a few.
    let mut congestion = BbrConfig::default();
    congestion.initial_window(INITIAL_CONGESTION_WINDOW_BYTES);
    // The idle timeout is only a backstop. The transport's owner ends a silent link long before.
    let idle_timeout = (election_timeout.saturating_mul(10)).max(Duration::from_secs(60));
    let channels = Channel::COUNT as u32;
    let streams = u64::from(channels + MAX_SNAPSHOT_STREAMS);

    let mut config = TransportConfig::default();
    config
        .max_concurrent_uni_streams(channels.into())
        .max_concurrent_bidi_streams(MAX_SNAPSHOT_STREAMS.into())
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .receive_window(VarInt::MAX)
        .send_window((streams + 1) * u64::from(STREAM_WINDOW_BYTES))
        .max_idle_timeout(idle_timeout.try_into().ok())
        .initial_rtt(Duration::from_millis(100))
        .mtu_discovery_config(Some(discovery))
        .congestion_controller_factory(Arc::new(congestion))
        .datagram_receive_buffer_size(None);
    config
}
