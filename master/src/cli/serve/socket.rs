//! Binds the port that a node serves HTTP on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use raftstore_api::{Address, BadAddress};
use rustix::io::Errno;
use rustix::net::sockopt::set_ipv6_v6only;
use tokio::net::{TcpListener, TcpSocket};

const BACKLOG: u32 = 1024;

/// Binds a TCP listener. `[::]` means every address of the machine: IPv4 too, and IPv4 alone where
/// the kernel has no IPv6.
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

/// Returns the address at which others reach a node that was told to listen on `given`, and is
/// bound to `bound`. A wildcard is replaced by the host's name.
pub(super) fn address_of_listener(given: &str, bound: SocketAddr) -> Result<Address, BadAddress> {
    let system = rustix::system::uname();
    let host = match given.rsplit_once(':') {
        Some((host, _)) if !bound.ip().is_unspecified() => host.into(),
        _ => system.nodename().to_string_lossy(),
    };
    format!("{host}:{}", bound.port()).parse()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_keeps_its_name_gets_its_port_and_is_never_a_wildcard() {
        let of = |given, bound: &str| address_of_listener(given, bound.parse().unwrap()).unwrap();
        assert_eq!(of("localhost:0", "127.0.0.1:9").as_str(), "localhost:9");
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        assert_eq!(of("[::]:9", "[::]:9").as_str(), format!("{host}:9"));
    }
}
