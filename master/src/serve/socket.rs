//! Binds the port that a node serves HTTP on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::io::Errno;
use rustix::net::sockopt::set_ipv6_v6only;
use tokio::net::{TcpListener, TcpSocket};

const BACKLOG: u32 = 1024;

/// `[::]` means every address of the machine: IPv4 too, and IPv4 alone where the kernel has no IPv6.
pub(super) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => match TcpSocket::new_v6() {
            Err(error)
                if address.ip() == Ipv6Addr::UNSPECIFIED
                    && Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) =>
            {
                return listen((Ipv4Addr::UNSPECIFIED, address.port()).into());
            }
            socket => {
                let socket = socket?;
                set_ipv6_v6only(&socket, false)?;
                socket
            }
        },
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
