//! The nodes that a cluster starts with: parsed from `--peers`, and kept in the data folder.
//!
//! They are stored before the metadata group is founded and never change, so a restart with another
//! list cannot found a second group. Their ids are part of the cluster's id, so nodes that were given
//! different lists never link.

use std::net::SocketAddr;

use std::str::FromStr;

use itertools::Itertools;
use raftstore::NodeId;
use serde::{Deserialize, Serialize};

use crate::format::Format;
use crate::metadata::NodeRecord;

pub(crate) const MAX_FOUNDERS: u8 = 7;
const MAX_HOST_BYTES: usize = 253;
pub(crate) const FOUNDERS_FILE: &str = "founders";

/// In order of id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Founders(Vec<NodeRecord>);

impl Format for Founders {
    const NAME: &'static str = "list of founders";
    const VERSION: u8 = 1;
}

impl Founders {
    pub(crate) fn alone(id: NodeId, address: SocketAddr) -> Self {
        Self(vec![NodeRecord { id, address: address.to_string() }])
    }

    pub(crate) fn nodes(&self) -> &[NodeRecord] {
        &self.0
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.0.iter().map(|node| node.id)
    }

    /// What the library records and checks as the cluster's name.
    pub(crate) fn cluster_id(&self, name: &str) -> String {
        format!("{name}, founded by nodes {}", self.ids().join(" "))
    }
}

impl FromStr for Founders {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let parsed = list.split(',').map(|peer| {
            parse_peer(peer.trim()).ok_or_else(|| {
                format!("{peer:?} is not id:host:port, with an id and a port from 1")
            })
        });
        let mut nodes: Vec<NodeRecord> = parsed.try_collect()?;
        nodes.sort_by_key(|node| node.id);
        if nodes.len() > usize::from(MAX_FOUNDERS) {
            Err(format!("there are {} peers, and the limit is {MAX_FOUNDERS}", nodes.len()))
        } else if let Some(id) = nodes.iter().map(|node| node.id).duplicates().next() {
            Err(format!("node {id} is listed twice"))
        } else if let Some(address) = nodes.iter().map(|node| &node.address).duplicates().next() {
            Err(format!("two nodes have the address {address}"))
        } else {
            Ok(Self(nodes))
        }
    }
}

fn parse_peer(peer: &str) -> Option<NodeRecord> {
    let (id, address) = peer.split_once(':')?;
    let (host, port) = address.rsplit_once(':')?;
    let is_name = (1..=MAX_HOST_BYTES).contains(&host.len())
        && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let (id, port) = (id.parse::<u64>().ok()?, port.parse::<u16>().ok()?);
    let address = if is_name {
        format!("{host}:{port}")
    } else {
        address.parse::<SocketAddr>().ok()?.to_string()
    };
    (id > 0 && port > 0).then_some(NodeRecord { id: NodeId(id), address })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format;

    #[test]
    fn names_and_ipv6_parse_in_any_order_and_the_bytes_are_pinned() {
        let founders: Founders = "2:[::1]:2, 1:host:1".parse().unwrap();
        format::assert_pinned(founders, b"\x01\x02\x01\x06host:1\x02\x07[::1]:2");
    }

    #[test]
    fn a_bad_list_is_refused_with_the_cause() {
        let eight = (1..=8).map(|id| format!("{id}:h:{id}")).join(",");
        for (list, cause) in [
            ("", "is not id:host:port"),
            ("h:1", "is not id:host:port"),
            ("0:h:1", "is not id:host:port"),
            ("1:h:70000", "is not id:host:port"),
            ("1:a b:1", "is not id:host:port"),
            ("1:h:1,1:h:2", "node 1 is listed twice"),
            ("1:h:1,2:h:1", "two nodes have the address h:1"),
            (&eight, "the limit is 7"),
        ] {
            let error = list.parse::<Founders>().unwrap_err();
            assert!(error.contains(cause), "{list}: {error}");
        }
    }
}
