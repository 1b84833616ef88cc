//! An *errand*: a rare question from one node to another, about a partition that need not exist there.

use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

/// What one node asks of another.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub(crate) enum Errand {
    /// Keep other attempts from founding the partition, on behalf of the attempt with this token.
    Claim(u64),
    /// End the claim of the attempt with this token.
    Release(u64),
    /// Found the partition, and store it before answering with [`ErrandReply::Founded`].
    Found { founders: Vec<u64>, first_state: Option<Bytes> },
    /// Open a founder's replica, which has no log yet.
    Invite(Founding),
    /// Answer with the digest of the state that was frozen at this index.
    Digest(u64),
    /// Report that the replica differed from most voters at this index.
    Differs(u64),
}

/// A founding that has been stored on the node `origin`, and has no leader yet.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub(crate) struct Founding {
    pub(crate) origin: u64,
    pub(crate) founders: Vec<u64>,
    pub(crate) fingerprint: u64,
}

/// The answer to an [`Errand`].
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub(crate) enum ErrandReply {
    Done,
    /// The attempt has the claim, and the node knows nothing of the partition.
    Granted {
        is_hosting: bool,
        /// Whether the node runs any replica, which shows that it has met its cluster.
        has_replicas: bool,
        silent_seed: Option<String>,
    },
    /// Another attempt has the claim, or an earlier replica is still closing.
    Busy,
    /// The node has never linked with this founder.
    Unmet(u64),
    /// The node has a replica already, with this fingerprint if it knows one.
    Holds(u64),
    /// The node has had a replica, and has dropped it.
    Dropped,
    NotHosting,
    Founded(Founding),
    Digest(u128),
    Failed(String),
}
