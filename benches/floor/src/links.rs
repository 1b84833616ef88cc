//! The QUIC links, tuned as Raftstore's are, on a thread of their own.
//!
//! Each pair of nodes has one connection, and each node opens one stream on it. Its records go out
//! on that stream, and the count of bytes that the other node has synced comes back.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use quinn::congestion::CubicConfig;
use quinn::crypto::rustls::QuicClientConfig;
use quinn::rustls::crypto::{CryptoProvider, ring};
use quinn::rustls::pki_types::PrivateKeyDer;
use quinn::rustls::{self, RootCertStore};
use quinn::{
    ClientConfig, Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig, RecvStream, SendStream,
    ServerConfig, TokioRuntime, TransportConfig, VarInt,
};
use rcgen::{CertificateParams, KeyPair};
use socket2::SockRef;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};

use crate::journal::JournalInput;
use crate::or_exit;

const MAX_PACKET_BYTES: u16 = 6000;
const SOCKET_BUFFER_BYTES: usize = 7 << 20;
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const INITIAL_CONGESTION_WINDOW_BYTES: u64 = 256 << 10;
/// The most packets' worth that is read from a stream at once.
const READ_PIECES: usize = 256;
const SERVER_NAME: &str = "floor";
/// Every node has this Ed25519 key, in PKCS #8. TLS is here for its cost, and protects nothing.
const PUBLISHED_KEY: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20\
    public, and for benchmarks alone";

pub(crate) struct Links {
    runtime: Handle,
    endpoint: Endpoint,
}

/// Another node's journal, as this node's stream sees it.
pub(crate) struct Follower {
    pub(crate) pieces: mpsc::UnboundedSender<Vec<Bytes>>,
    /// How many bytes of this node's stream the other node has synced.
    pub(crate) synced: watch::Receiver<u64>,
}

impl Links {
    pub(crate) fn listen(address: SocketAddr) -> Result<Self> {
        ensure!(
            address.ip().is_loopback(),
            "the floor's key is public, so it will not listen on {address}"
        );
        let driver = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let runtime = driver.handle().clone();
        std::thread::Builder::new()
            .name("links".into())
            .spawn(move || driver.block_on(std::future::pending::<()>()))?;
        let _entered = runtime.enter();
        let endpoint = endpoint(address)?;
        Ok(Self { runtime, endpoint })
    }

    pub(crate) fn address(&self) -> Result<SocketAddr> {
        Ok(self.endpoint.local_addr()?)
    }

    /// Dials the `earlier` nodes and is dialled by the rest. Their streams go into `inputs`.
    pub(crate) async fn connect(
        &self,
        earlier: &[SocketAddr],
        [first, second]: [JournalInput; 2],
    ) -> Result<[Follower; 2]> {
        let link = |at: usize, input| {
            let dialled = earlier.get(at).copied();
            (self.runtime).spawn(link(self.endpoint.clone(), dialled, input))
        };
        let (first, second) = (link(0, first), link(1, second));
        Ok([first.await??, second.await??])
    }
}

async fn link(
    endpoint: Endpoint,
    dialled: Option<SocketAddr>,
    input: JournalInput,
) -> Result<Follower> {
    let connection = match dialled {
        Some(address) => endpoint.connect(address, SERVER_NAME)?.await?,
        None => endpoint.accept().await.context("closed early")?.await?,
    };
    let (records, answers) = connection.open_bi().await?;
    let (pieces, queued) = mpsc::unbounded_channel();
    let (progress, synced) = watch::channel(0);
    spawn(send_records(queued, records));
    spawn(receive_answers(answers, progress));
    spawn(receive_records(connection, input));
    Ok(Follower { pieces, synced })
}

fn spawn(task: impl Future<Output = Result<()>> + Send + 'static) {
    tokio::spawn(async { or_exit(task.await) });
}

async fn send_records(
    mut queued: mpsc::UnboundedReceiver<Vec<Bytes>>,
    mut stream: SendStream,
) -> Result<()> {
    while let Some(mut pieces) = queued.recv().await {
        stream.write_all_chunks(&mut pieces).await?;
    }
    Ok(())
}

async fn receive_records(connection: Connection, input: JournalInput) -> Result<()> {
    let (answers, mut stream) = connection.accept_bi().await?;
    spawn(send_answers(input.synced.clone(), answers));
    let mut pieces = vec![Bytes::new(); READ_PIECES];
    while let Some(read) = stream.read_chunks(&mut pieces).await? {
        input.append(pieces[..read].iter_mut().map(std::mem::take).collect())?;
    }
    Ok(())
}

async fn send_answers(mut synced: watch::Receiver<u64>, mut stream: SendStream) -> Result<()> {
    while synced.changed().await.is_ok() {
        let answer = synced.borrow_and_update().to_le_bytes();
        stream.write_all(&answer).await?;
    }
    Ok(())
}

async fn receive_answers(mut stream: RecvStream, synced: watch::Sender<u64>) -> Result<()> {
    let mut answer = [0; size_of::<u64>()];
    loop {
        stream.read_exact(&mut answer).await?;
        synced.send_replace(u64::from_le_bytes(answer));
    }
}

fn endpoint(address: SocketAddr) -> Result<Endpoint> {
    let socket = UdpSocket::bind(address)?;
    SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
    SockRef::from(&socket).set_send_buffer_size(SOCKET_BUFFER_BYTES)?;
    let (mut server, mut client) = tls()?;
    let tuning = Arc::new(tuning());
    server.transport_config(Arc::clone(&tuning));
    client.transport_config(tuning);
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_PACKET_BYTES)?;
    let mut endpoint = Endpoint::new(config, Some(server), socket, Arc::new(TokioRuntime))?;
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

fn tls() -> Result<(ServerConfig, ClientConfig)> {
    let key = KeyPair::from_pkcs8_der_and_sign_algo(&PUBLISHED_KEY.into(), &rcgen::PKCS_ED25519)?;
    let certificate = CertificateParams::new([SERVER_NAME.to_owned()])?.self_signed(&key)?;
    let mut roots = RootCertStore::empty();
    roots.add(certificate.der().clone())?;
    #[allow(deprecated, reason = "Raftstore uses ring, which has no post-quantum key exchange")]
    let provider = CryptoProvider {
        cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
        ..ring::default_provider()
    };
    let client = rustls::ClientConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let key = PrivateKeyDer::Pkcs8(PUBLISHED_KEY.into());
    Ok((
        ServerConfig::with_single_cert(vec![certificate.into()], key)?,
        ClientConfig::new(Arc::new(QuicClientConfig::try_from(client)?)),
    ))
}

fn tuning() -> TransportConfig {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_PACKET_BYTES).black_hole_cooldown(Duration::from_secs(5));
    let mut congestion = CubicConfig::default();
    congestion.initial_window(INITIAL_CONGESTION_WINDOW_BYTES);
    let mut config = TransportConfig::default();
    config
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .receive_window(VarInt::MAX)
        .send_window(2 * u64::from(STREAM_WINDOW_BYTES))
        .max_idle_timeout(None)
        .initial_rtt(Duration::from_millis(100))
        .mtu_discovery_config(Some(discovery))
        .congestion_controller_factory(Arc::new(congestion))
        .datagram_receive_buffer_size(None);
    config
}
