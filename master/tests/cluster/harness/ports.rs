//! Reserves consecutive ports that no other test, in this process or another, will take.

use std::net::{TcpListener, UdpSocket};

/// The blocks lie below the ephemeral range, so that no outgoing connection lands on a port while
/// its node is down.
const BLOCKS: std::ops::Range<u16> = 2800..4000;
const BLOCK_SIZE: u16 = 8;

pub(crate) struct Ports {
    base: u16,
    /// Listening on the block's first port is what claims it.
    _claim: TcpListener,
}

impl Ports {
    pub(crate) fn reserve() -> Self {
        let bind = |port| TcpListener::bind(("127.0.0.1", port)).ok();
        let is_free = |port| bind(port).is_some() && UdpSocket::bind(("127.0.0.1", port)).is_ok();
        super::wait_for("free ports", || {
            let base = fastrand::u16(BLOCKS) * BLOCK_SIZE;
            let claim = bind(base)?;
            (base + 1..base + BLOCK_SIZE).all(is_free).then_some(Self { base, _claim: claim })
        })
    }

    /// The port of a node, counting from 1.
    pub(crate) fn of(&self, node: u16) -> u16 {
        assert!((1..BLOCK_SIZE).contains(&node));
        self.base + node
    }

    pub(crate) fn address(&self, node: u16) -> String {
        format!("127.0.0.1:{}", self.of(node))
    }
}
