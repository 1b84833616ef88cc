//! Simulates a slow, lossy network between nodes, with a relay on loopback in front of each.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep_until};

/// What is left of an Ethernet frame for a datagram.
const MAX_DATAGRAM_BYTES: usize = 1472;
/// A datagram that would wait longer than this for the wire is dropped.
const LONGEST_QUEUE: Duration = Duration::from_millis(100);

/// What happens to the datagrams in each direction between two nodes.
#[derive(Clone, Copy)]
pub(crate) struct Conditions {
    pub(crate) delay: Duration,
    /// The share of datagrams that is dropped at random.
    pub(crate) loss: f64,
    pub(crate) bytes_per_second: u32,
}

/// The relays end when this is dropped.
pub(crate) struct Relays(Runtime);

impl Relays {
    /// Passes what arrives at the first address of each pair to the second. TCP passes unharmed.
    pub(crate) fn start(
        pairs: impl Iterator<Item = (String, String)>,
        conditions: Conditions,
    ) -> Self {
        let relays = Self(Runtime::new().unwrap());
        for (front, node) in pairs {
            let node = node.parse().unwrap();
            let datagrams = relays.0.block_on(UdpSocket::bind(&front)).unwrap();
            let streams = relays.0.block_on(TcpListener::bind(&front)).unwrap();
            relays.0.spawn(relay_datagrams(Arc::new(datagrams), node, conditions));
            relays.0.spawn(relay_streams(streams, node));
        }
        relays
    }
}

async fn relay_streams(front: TcpListener, node: SocketAddr) {
    while let Ok((mut caller, _)) = front.accept().await {
        tokio::spawn(async move {
            tokio::io::copy_bidirectional(&mut caller, &mut TcpStream::connect(node).await?).await
        });
    }
}

async fn relay_datagrams(front: Arc<UdpSocket>, node: SocketAddr, conditions: Conditions) {
    let (mut wires, mut buffer) = (HashMap::new(), vec![0; 1 << 16]);
    while let Ok((length, dialer)) = front.recv_from(&mut buffer).await {
        let wire = wires.entry(dialer).or_insert_with(|| {
            let back = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
            back.set_nonblocking(true).unwrap();
            let back = Arc::new(UdpSocket::from_std(back).unwrap());
            let (answers, mut wire) =
                (Arc::clone(&back), Wire::new(Arc::clone(&front), dialer, conditions));
            tokio::spawn(async move {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(length) = answers.recv(&mut buffer).await {
                    wire.send(&buffer[..length]);
                }
            });
            Wire::new(back, node, conditions)
        });
        wire.send(&buffer[..length]);
    }
}

/// One direction between two nodes.
struct Wire {
    conditions: Conditions,
    random: fastrand::Rng,
    /// The time by which all queued datagrams will have left.
    free_at: Instant,
    under_way: UnboundedSender<(Instant, Vec<u8>)>,
}

impl Wire {
    fn new(socket: Arc<UdpSocket>, to: SocketAddr, conditions: Conditions) -> Self {
        let (under_way, mut arriving) = unbounded_channel::<(Instant, Vec<u8>)>();
        tokio::spawn(async move {
            while let Some((arrival, datagram)) = arriving.recv().await {
                if arrival > Instant::now() {
                    sleep_until(arrival).await;
                }
                let _ = socket.send_to(&datagram, to).await;
            }
        });
        Self { conditions, random: fastrand::Rng::with_seed(1), free_at: Instant::now(), under_way }
    }

    fn send(&mut self, datagram: &[u8]) {
        let (Conditions { delay, loss, bytes_per_second }, now) = (self.conditions, Instant::now());
        let fits = datagram.len() <= MAX_DATAGRAM_BYTES && self.free_at < now + LONGEST_QUEUE;
        if fits && self.random.f64() >= loss {
            let on_the_wire = Duration::from_secs(datagram.len() as u64) / bytes_per_second;
            self.free_at = self.free_at.max(now) + on_the_wire;
            let _ = self.under_way.send((self.free_at + delay, datagram.to_vec()));
        }
    }
}
