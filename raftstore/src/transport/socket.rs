//! The UDP socket: bound with large buffers, and closable on demand.
//!
//! Every quinn connection and stream keeps the socket open for as long as anyone holds it. A node that
//! restarts within one process needs its port back at a known moment, so quinn gets a wrapper,
//! [`ClosableSocket`], from which the real socket can be taken away.

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use parking_lot::{Mutex, RwLock};
use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, Runtime, TokioRuntime, UdpPoller};
use socket2::{Domain, Socket, Type};

/// The size to request for the socket's buffers. The default of about 200 KiB drops packets under load.
/// Linux silently caps the request at `net.core.rmem_max` and `net.core.wmem_max`.
const BUFFER_BYTES: usize = 7 << 20;

/// The largest packet. Each packet is encrypted, decrypted and acknowledged by itself, so packets are
/// made as large as the path allows, up to this size.
pub(super) const MAX_PACKET_BYTES: u16 = 16_000;
/// The kernel sends or receives many packets in one call, but no more bytes than one datagram can hold.
const MAX_CALL_BYTES: usize = 65_507;

/// Binds the socket that a transport starts from.
pub(crate) fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        // `[::]` then takes IPv4 too, whatever the system's default is.
        socket.set_only_v6(false)?;
    }
    socket.set_recv_buffer_size(BUFFER_BYTES)?;
    socket.set_send_buffer_size(BUFFER_BYTES)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// Holds one connection's real poller, until the socket is closed.
type PollerSlot = Mutex<Option<Pin<Box<dyn UdpPoller>>>>;

/// A UDP socket that can be closed while quinn still holds it. Once closed, it acts as a network that
/// loses every packet.
#[derive(Debug)]
pub(super) struct ClosableSocket {
    address: SocketAddr,
    open: RwLock<Option<Arc<dyn AsyncUdpSocket>>>,
    /// The pollers of all connections. Each holds the real socket too, so `close` must empty them.
    pollers: Mutex<Vec<Weak<PollerSlot>>>,
}

impl ClosableSocket {
    pub(super) fn new(socket: UdpSocket) -> io::Result<Self> {
        Ok(Self {
            address: socket.local_addr()?,
            open: RwLock::new(Some(TokioRuntime.wrap_udp_socket(socket)?)),
            pollers: Mutex::default(),
        })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(super) fn close(&self) {
        let mut pollers = self.pollers.lock();
        self.open.write().take();
        for slot in pollers.drain(..).filter_map(|slot| slot.upgrade()) {
            slot.lock().take();
        }
    }

    fn while_open<T>(&self, closed: T, act: impl FnOnce(&Arc<dyn AsyncUdpSocket>) -> T) -> T {
        self.open.read().as_ref().map_or(closed, act)
    }
}

impl AsyncUdpSocket for ClosableSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        let mut pollers = self.pollers.lock();
        let poller = self.while_open(None, |socket| Some(Arc::clone(socket).create_io_poller()));
        let slot = Arc::new(Mutex::new(poller));
        pollers.retain(|slot| slot.strong_count() > 0);
        pollers.push(Arc::downgrade(&slot));
        Box::pin(Poller(slot))
    }

    /// Sends a batch of packets, split into as many system calls as it needs. If only some of the calls
    /// find room, quinn sends the whole batch again, and the peer drops the duplicates.
    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let call_bytes =
            transmit.segment_size.map_or(usize::MAX, |size| MAX_CALL_BYTES / size * size);
        self.while_open(Ok(()), |socket| {
            let send = |contents| socket.try_send(&Transmit { contents, ..transmit.clone() });
            transmit.contents.chunks(call_bytes).try_for_each(send)
        })
    }

    fn poll_recv(
        &self,
        context: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.while_open(Poll::Pending, |socket| socket.poll_recv(context, buffers, meta))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }

    fn max_transmit_segments(&self) -> usize {
        self.while_open(1, |socket| socket.max_transmit_segments())
    }

    /// Caps the packets in one receive at what a datagram can hold, because quinn makes each of its
    /// buffers this many times as large as the largest packet.
    fn max_receive_segments(&self) -> usize {
        let enough = usize::from(u16::MAX.div_ceil(MAX_PACKET_BYTES));
        self.while_open(1, |socket| socket.max_receive_segments().min(enough))
    }

    fn may_fragment(&self) -> bool {
        self.while_open(true, |socket| socket.may_fragment())
    }
}

/// The poller that quinn gets. Once the socket is closed, it is always ready.
#[derive(Debug)]
struct Poller(Arc<PollerSlot>);

impl UdpPoller for Poller {
    fn poll_writable(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        match self.0.lock().as_mut() {
            Some(poller) => poller.as_mut().poll_writable(context),
            None => Poll::Ready(Ok(())),
        }
    }
}

impl Drop for Poller {
    /// Drops the real poller under the slot's lock, while `close` can still reach the slot. A
    /// concurrent `close` then waits, and does not return before this poller has let go of the socket.
    fn drop(&mut self) {
        self.0.lock().take();
    }
}
