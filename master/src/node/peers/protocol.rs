//! The messages that nodes exchange over HTTP, which works even while they have no link.

use itertools::Itertools;
use raftstore::NodeId;
use raftstore_api::raft::RaftStatus;
use raftstore_api::{Address, NodeNumber, Zone};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::MemberList;
use crate::base::format::versioned;
use crate::state::metadata::{NodeList, NodeRecord, Revision, View};

/// A node's Raft id and its address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub(crate) id: NodeId,
    pub(crate) address: Address,
}

/// The members of a cluster, as of one revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Directory {
    /// The cluster's random id. It is `None` in the directory that the founders start with.
    pub(crate) cluster: Option<Uuid>,
    pub(crate) nodes_revision: Revision,
    pub(crate) contacts: Vec<Contact>,
}

impl Directory {
    pub(crate) fn of(view: &View) -> Self {
        let contact = |node: &NodeRecord| Contact { id: node.id, address: node.address.clone() };
        Self {
            cluster: view.cluster.as_ref().map(|cluster| cluster.uuid),
            nodes_revision: view.nodes_revision(),
            contacts: view.members().map(contact).collect(),
        }
    }

    pub(crate) fn address_of(&self, id: NodeId) -> Option<&Address> {
        self.contacts.iter().find(|contact| contact.id == id).map(|contact| &contact.address)
    }
}

/// A node's place in a cluster: all that it needs to start the library and find the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeIdentity {
    pub(crate) id: NodeId,
    pub(crate) cluster_name: String,
    pub(crate) founders: NodeList,
    pub(crate) directory: Directory,
}

impl NodeIdentity {
    /// The name that the library records and checks as the cluster's.
    ///
    /// It includes the founders. Nodes that were given different lists of founders would found
    /// different groups, and this keeps them from linking. The text is stored, so its form must never
    /// change.
    pub(crate) fn cluster_id(&self) -> String {
        let founders = self.founders.iter().sorted().join(", ");
        format!("{}, founded by nodes {founders}", self.cluster_name)
    }
}

/// The request of a node with an empty folder to be admitted to a cluster. A node also sends one to
/// have itself replaced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    /// The folder's random id. The folder has stored it, so the node gets the same identity however
    /// often it asks.
    pub(crate) ticket: Uuid,
    pub(crate) number: NodeNumber,
    pub(crate) address: Address,
    pub(crate) zone: Zone,
    pub(crate) cluster_name: String,
    /// The sender's own incarnation, if the sender has been caught on an older copy of its folder and
    /// asks to end that incarnation.
    pub(crate) replaces: Option<NodeId>,
}

versioned!(JoinRequest, "request to join", 2);

/// The answer to a [`JoinRequest`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum JoinReply {
    /// The node that was asked is a founder of this cluster, and has not seen it founded.
    Founding {
        cluster_id: String,
    },
    Admitted(NodeIdentity),
    /// The node is not admitted, for this reason. It shows the reason, and asks again.
    Refused(String),
}

versioned!(JoinReply, "answer to a request to join", 1);

/// A node's address and member list, which it sends to nodes that it may have lost touch with. The
/// answer is the receiver's own greeting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub(crate) from: Contact,
    pub(crate) cluster_id: String,
    pub(crate) list: MemberList,
    /// The incarnations that `master recover` has given up on the sender's node.
    pub(crate) lost: NodeList,
}

versioned!(Greeting, "greeting", 2);

/// The metadata group as one node sees it, as the JSON of a [`RaftStatus`]. To ask a node for its
/// status, send an empty one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct GroupStatus(pub(crate) String);

impl GroupStatus {
    pub(crate) fn parse(&self) -> Option<RaftStatus> {
        serde_json::from_str(&self.0).ok()
    }
}

versioned!(GroupStatus, "status of the metadata group", 1);

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::base::format::assert_pinned;

    pub(crate) const IDENTITY: &[u8] = b"\x02\x01c\x01\x01\x00\x00\x01\x01\x03h:1";

    pub(crate) fn identity() -> NodeIdentity {
        let contacts = vec![Contact { id: NodeId(1), address: "h:1".parse().unwrap() }];
        NodeIdentity {
            id: NodeId(2),
            cluster_name: "c".into(),
            founders: NodeList(vec![NodeId(1)]),
            directory: Directory { contacts, ..Directory::default() },
        }
    }

    #[test]
    fn the_bytes_are_pinned() {
        let request = JoinRequest {
            ticket: Uuid::from_bytes(*b"0123456789abcdef"),
            number: 2.try_into().unwrap(),
            address: "h:2".parse().unwrap(),
            zone: "z".parse().unwrap(),
            cluster_name: "c".into(),
            replaces: Some(NodeId(2)),
        };
        assert_pinned(request, b"\x02\x100123456789abcdef\x02\x03h:2\x01z\x01c\x01\x02");
        assert_pinned(JoinReply::Founding { cluster_id: "c".into() }, b"\x01\x00\x01c");
        assert_pinned(JoinReply::Admitted(identity()), &[b"\x01\x01", IDENTITY].concat());
        assert_pinned(JoinReply::Refused("no".into()), b"\x01\x02\x02no");
        let (from, directory) = (identity().directory.contacts.remove(0), Directory::default());
        let (ended, lost) = (NodeList(vec![NodeId(4)]), NodeList(vec![NodeId(5)]));
        let greeting =
            Greeting { from, cluster_id: "c".into(), list: MemberList { directory, ended }, lost };
        assert_pinned(greeting, b"\x02\x01\x03h:1\x01c\x00\x00\x00\x01\x04\x01\x05");
        assert_pinned(GroupStatus("{}".into()), b"\x01\x02{}");
        let founders = NodeList([3, 1, 2].map(NodeId).into());
        assert_eq!(
            NodeIdentity { founders, ..identity() }.cluster_id(),
            "c, founded by nodes 1, 2, 3"
        );
    }
}
