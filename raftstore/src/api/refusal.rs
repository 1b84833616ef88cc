//! The reasons why two nodes refuse to link, and the advice that each reason's message gives.

use std::fmt;
use std::ops::RangeInclusive;

use consensus::NodeId;

/// Why this node and a peer did not *link*, that is, set up the one connection that carries all their
/// traffic.
///
/// Both nodes are told, and they keep trying, so the link comes up by itself once the cause is gone.
/// The `Display` text says what to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Refusal {
    /// The peer belongs to a cluster of another name.
    #[non_exhaustive]
    OtherCluster {
        /// This node's cluster.
        ours: String,
        /// The peer's cluster.
        theirs: String,
    },
    /// The node that answered at an address is not the one that the address book lists there.
    #[non_exhaustive]
    WrongNode {
        /// The node whose address book is wrong.
        dialer: NodeId,
        /// The node that it dialed.
        expected: NodeId,
        /// The node that answered.
        found: NodeId,
    },
    /// One of the two nodes does not accept the other's secret or certificate. The peer's id comes from
    /// an unauthenticated packet, so it may be false.
    Untrusted,
    /// By the clock of one of the two nodes, the other's certificate has expired or is not valid yet.
    CertificateOutOfDate,
    /// One of the two nodes has a valid certificate, but no [cluster key](crate::Config::cluster_key)
    /// that the other accepts.
    OtherClusterKey,
    /// The two nodes run releases that have no version of the wire protocol in common.
    #[non_exhaustive]
    NoCommonWireVersion {
        /// The versions that this node speaks.
        ours: RangeInclusive<u16>,
        /// The versions that the peer speaks.
        theirs: RangeInclusive<u16>,
    },
    /// The node that answered does not know the node that dialed.
    #[non_exhaustive]
    NotInAddressBook {
        /// The node that is missing.
        node: NodeId,
        /// The node whose address book lacks it.
        book_of: NodeId,
    },
    /// The peer has come back with a different data folder from the one that this node first met.
    PeerHasAnotherDisk,
    /// This node has come back with a different data folder from the one that the peer first met.
    ThisNodeHasAnotherDisk,
    /// The peer has come back on an older copy of its data folder. It has stopped itself.
    PeerWasRolledBack,
    /// A seed does not share its address book with this node.
    NotASeed,
    /// A seed has this node's own id, and another data folder.
    SameNodeId,
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const REPLACE: &str = "start it on its old folder; if that is lost, remove its replicas \
            with `change_member`, then call `replace_node` on the other nodes";
        match self {
            Self::OtherCluster { ours, theirs } => write!(
                formatter,
                "the peer is in cluster {theirs:?} and this node is in {ours:?}: check the \
                 addresses and the cluster name"
            ),
            Self::WrongNode { dialer, expected, found } => write!(
                formatter,
                "node {dialer} dialed node {expected} and reached node {found}: correct that \
                 address on node {dialer}"
            ),
            Self::Untrusted => formatter.write_str(
                "the two nodes do not accept each other's secret or certificate: give both the same \
                 secret, or valid certificates of an authority that both trust",
            ),
            Self::CertificateOutOfDate => formatter.write_str(
                "by the clock of one of the two nodes, the other's certificate has expired or is \
                 not valid yet: renew the certificate, or set the clock",
            ),
            Self::OtherClusterKey => formatter.write_str(
                "the certificates are valid, but the two nodes do not accept each other's cluster \
                 key or token: give both the same one",
            ),
            Self::NoCommonWireVersion { ours, theirs } => write!(
                formatter,
                "the peer speaks wire versions {theirs:?} and this node speaks {ours:?}: upgrade \
                 the older of the two"
            ),
            Self::NotInAddressBook { node, book_of } => write!(
                formatter,
                "node {node} is not in the address book of node {book_of}: call `add_node` there, \
                 unless it has been given up as lost"
            ),
            Self::PeerHasAnotherDisk => write!(
                formatter,
                "the peer came back with an empty or different data folder under a known id: \
                 {REPLACE}"
            ),
            Self::PeerWasRolledBack => formatter.write_str(
                "the peer came back on an older copy of its data folder, and has forgotten what it \
                 acknowledged since: start it on its latest folder, or replace it like a node that \
                 has lost its disk",
            ),
            Self::NotASeed => formatter.write_str(
                "the seed does not share its address book: start every node with `Config::seeds`, \
                 and use no id that has been given up as lost",
            ),
            Self::SameNodeId => {
                formatter.write_str("two nodes have this id: give each node an id of its own")
            }
            Self::ThisNodeHasAnotherDisk => write!(
                formatter,
                "this node came back with an empty or different data folder under a known id: \
                 {REPLACE}"
            ),
        }
    }
}

impl std::error::Error for Refusal {}
