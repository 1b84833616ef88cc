//! Where a node is reached, by both HTTP and QUIC.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const MAX_HOST_BYTES: usize = 253;

/// `host:port`. It is safe in a URL, a header and a log.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String")]
pub struct Address(String);

/// Text that is not an [`Address`].
#[derive(Debug, thiserror::Error)]
#[error("an address is host:port or [IPv6]:port, with a port from 1")]
pub struct BadAddress;

impl Address {
    /// The address as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The part after the last colon.
    pub fn port(&self) -> &str {
        self.0.rsplit_once(':').map_or("", |(_, port)| port)
    }
}

impl FromStr for Address {
    type Err = BadAddress;

    fn from_str(address: &str) -> Result<Self, BadAddress> {
        let (host, port) = address.rsplit_once(':').ok_or(BadAddress)?;
        let port = port.parse::<u16>().ok().filter(|&port| port > 0).ok_or(BadAddress)?;
        let is_name = (1..=MAX_HOST_BYTES).contains(&host.len())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        Ok(Self(if is_name {
            format!("{host}:{port}")
        } else {
            address.parse::<SocketAddr>().map_err(|_| BadAddress)?.to_string()
        }))
    }
}

impl TryFrom<String> for Address {
    type Error = BadAddress;

    fn try_from(address: String) -> Result<Self, BadAddress> {
        address.parse()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_and_a_port_parse() {
        for (given, parsed) in [("a.b:01", "a.b:1"), ("[0::1]:2", "[::1]:2")] {
            assert_eq!(given.parse::<Address>().unwrap().as_str(), parsed);
        }
        for given in ["", "host", ":1", "host:0", "host:70000", "a b:1", "a/b:1", "u@h:1", "::1:2"]
        {
            assert!(given.parse::<Address>().is_err(), "{given}");
        }
    }
}
