//! The nodes that a cluster starts with, as `--peers` lists them.

use std::str::FromStr;

use itertools::Itertools;
use raftstore_api::{Address, NodeNumber};

pub(crate) const MAX_FOUNDERS: u8 = 7;

/// The founders' numbers and addresses, sorted by number. No number or address appears twice.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Founders(Vec<(NodeNumber, Address)>);

impl Founders {
    pub(crate) fn nodes(&self) -> &[(NodeNumber, Address)] {
        &self.0
    }

    pub(crate) fn address_of(&self, node: NodeNumber) -> Option<&Address> {
        self.0.iter().find(|(number, _)| *number == node).map(|(_, address)| address)
    }
}

impl FromStr for Founders {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let parsed = list.split(',').map(|peer| {
            parse_peer(peer.trim()).ok_or_else(|| {
                let most = NodeNumber::MAX;
                format!(
                    "{peer:?} is not id:host:port, with an id from 1 to {most} and a port from 1"
                )
            })
        });
        let mut nodes: Vec<_> = parsed.try_collect()?;
        nodes.sort_by_key(|&(number, _)| number);
        if nodes.len() > usize::from(MAX_FOUNDERS) {
            Err(format!("there are {} peers, and the limit is {MAX_FOUNDERS}", nodes.len()))
        } else if let Some(number) = nodes.iter().map(|(number, _)| number).duplicates().next() {
            Err(format!("node {number} is listed twice"))
        } else if let Some(address) = nodes.iter().map(|(_, address)| address).duplicates().next() {
            Err(format!("two nodes have the address {address}"))
        } else {
            Ok(Self(nodes))
        }
    }
}

fn parse_peer(peer: &str) -> Option<(NodeNumber, Address)> {
    let (number, address) = peer.split_once(':')?;
    Some((number.parse().ok()?, address.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_ipv6_parse_in_any_order() {
        let founders: Founders = "2:[::1]:2, 1:host:1".parse().unwrap();
        let nodes =
            founders.nodes().iter().map(|(number, address)| (number.get(), address.as_str()));
        assert_eq!(nodes.collect_vec(), [(1, "host:1"), (2, "[::1]:2")]);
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
