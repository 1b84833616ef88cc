//! What a volume's partition is asked, and what it answers. New operations are new variants.

use raftstore::NodeId;
use serde::{Deserialize, Serialize};

use super::{RouteEpoch, Version};
use crate::format::{self, Format};

/// A command in the partition's log.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Write<'a> {
    Put {
        epoch: RouteEpoch,
        key: &'a str,
        #[serde(with = "serde_bytes")]
        value: &'a [u8],
    },
    Delete {
        epoch: RouteEpoch,
        key: &'a str,
    },
}

impl Format for Write<'_> {
    const NAME: &'static str = "key-value command";
    const VERSION: u8 = 1;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Query<'a> {
    Get {
        epoch: RouteEpoch,
        key: &'a str,
    },
    /// Lets a node with no replica learn who leads.
    Describe,
}

impl Format for Query<'_> {
    const NAME: &'static str = "key-value query";
    const VERSION: u8 = 1;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply<'a> {
    /// Nothing was done: the key is not this partition's, or was routed by another epoch.
    WrongRoute,
    /// Nothing was done: the partition has no version left to give.
    OutOfVersions,
    NoKey,
    Written(Version),
    Deleted,
    Found(Version, #[serde(with = "serde_bytes")] &'a [u8]),
    Described(Description),
}

impl Format for Reply<'_> {
    const NAME: &'static str = "key-value reply";
    const VERSION: u8 = 1;
}

/// Where a partition that has a leader is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Description {
    #[serde(with = "format::node_id")]
    pub(crate) leader: NodeId,
    #[serde(with = "format::node_ids")]
    pub(crate) members: Vec<NodeId>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::assert_pinned;

    #[test]
    fn the_bytes_are_pinned() {
        let (epoch, key) = (RouteEpoch(5), "k");
        assert_pinned(Write::Put { epoch, key, value: b"vv" }, b"\x01\x00\x05\x01k\x02vv");
        assert_pinned(Write::Delete { epoch, key }, b"\x01\x01\x05\x01k");
        assert_pinned(Query::Get { epoch, key }, b"\x01\x00\x05\x01k");
        assert_pinned(Query::Describe, b"\x01\x01");
        assert_pinned(Reply::WrongRoute, b"\x01\x00");
        assert_pinned(Reply::OutOfVersions, b"\x01\x01");
        assert_pinned(Reply::NoKey, b"\x01\x02");
        assert_pinned(Reply::Written(Version(9)), b"\x01\x03\x09");
        assert_pinned(Reply::Deleted, b"\x01\x04");
        assert_pinned(Reply::Found(Version(9), b"vv"), b"\x01\x05\x09\x02vv");
        let description = Description { leader: NodeId(2), members: vec![NodeId(2), NodeId(3)] };
        assert_pinned(Reply::Described(description), b"\x01\x06\x02\x02\x02\x03");
    }
}
