//! A shard's view of its peers: which are linked, the bonds with each, and each one's send window.
//!
//! A *bond* is a leader and a follower vouching for each other in one term. It lasts until either
//! withdraws or the link ends, and while it lasts the node's heartbeats stand in for the group's.

use std::collections::{BTreeMap, VecDeque};
use std::ops::BitXor;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{NodeId, PartitionId, Term};

/// A fingerprint of the bonds between two nodes. Both ends have the same one, once the messages
/// between them have arrived. The digests of shards combine with `^`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest(pub u64);

impl BitXor for Digest {
    type Output = Self;

    fn bitxor(self, other: Self) -> Self {
        Self(self.0 ^ other.0)
    }
}

/// One end of a bond. It must be cut before it is dropped, or the digest keeps it.
#[derive(Debug, Default)]
pub(crate) struct Bond(Option<Digest>);

impl Bond {
    pub(crate) fn holds(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn tie(&mut self, links: &mut Links, peer: NodeId, group: PartitionId, term: Term) {
        if self.0.is_none()
            && let Some(link) = links.peers.get_mut(&peer)
        {
            let mark = Digest(xxh3_64_with_seed(&group.0.to_le_bytes(), term.0));
            link.digest = link.digest ^ mark;
            self.0 = Some(mark);
        }
    }

    pub(crate) fn cut(&mut self, links: &mut Links, peer: NodeId) {
        if let (Some(mark), Some(link)) = (self.0.take(), links.peers.get_mut(&peer)) {
            link.digest = link.digest ^ mark;
        }
    }
}

#[derive(Debug, Default)]
struct Link {
    digest: Digest,
    unacknowledged_bytes: usize,
    /// Groups with entries to send once the window has room, oldest first.
    waiting: VecDeque<PartitionId>,
}

#[derive(Debug)]
pub(crate) struct Links {
    peers: BTreeMap<NodeId, Link>,
    window_bytes: usize,
}

impl Links {
    pub(crate) fn new(window_bytes: usize) -> Self {
        Self { peers: BTreeMap::new(), window_bytes }
    }

    pub(crate) fn insert(&mut self, peer: NodeId) {
        self.peers.insert(peer, Link::default());
    }

    pub(crate) fn remove(&mut self, peer: NodeId) {
        self.peers.remove(&peer);
    }

    pub(crate) fn is_up(&self, peer: NodeId) -> bool {
        self.peers.contains_key(&peer)
    }

    pub(crate) fn digests(&self) -> impl Iterator<Item = (NodeId, Digest)> {
        self.peers.iter().map(|(&peer, link)| (peer, link.digest))
    }

    pub(crate) fn has_room(&self, peer: NodeId) -> bool {
        self.peers.get(&peer).is_some_and(|link| link.unacknowledged_bytes < self.window_bytes)
    }

    pub(crate) fn charge(&mut self, peer: NodeId, bytes: usize) {
        if let Some(link) = self.peers.get_mut(&peer) {
            link.unacknowledged_bytes += bytes;
        }
    }

    pub(crate) fn refund(&mut self, peer: NodeId, bytes: usize) {
        if let Some(link) = self.peers.get_mut(&peer) {
            link.unacknowledged_bytes -= bytes;
        }
    }

    pub(crate) fn wait_for_room(&mut self, peer: NodeId, group: PartitionId) {
        if let Some(link) = self.peers.get_mut(&peer) {
            link.waiting.push_back(group);
        }
    }

    /// A group whose turn has come, with the peer that now has room for it.
    pub(crate) fn next_with_room(&mut self) -> Option<(NodeId, PartitionId)> {
        let mut roomy =
            self.peers.iter_mut().filter(|(_, link)| link.unacknowledged_bytes < self.window_bytes);
        roomy.find_map(|(&peer, link)| Some((peer, link.waiting.pop_front()?)))
    }
}
