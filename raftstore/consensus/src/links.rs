//! A shard's view of its peers: which are linked, the bonds with each, and each one's send window.
//!
//! A *bond* is a leader and a follower vouching for each other in one term. It lasts until either
//! withdraws or the link ends, and while it lasts the node's heartbeats stand in for the group's.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU64;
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
pub(crate) struct Bond(Option<NonZeroU64>);

impl Bond {
    pub(crate) fn holds(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn tie(&mut self, links: &mut Links, peer: NodeId, group: PartitionId, term: Term) {
        if self.0.is_none()
            && let Some(link) = links.peers.get_mut(&peer)
        {
            let mark = NonZeroU64::MIN | xxh3_64_with_seed(&group.0.to_le_bytes(), term.0);
            link.digest.0 ^= mark.get();
            self.0 = Some(mark);
        }
    }

    pub(crate) fn cut(&mut self, links: &mut Links, peer: NodeId) {
        if let (Some(mark), Some(link)) = (self.0.take(), links.peers.get_mut(&peer)) {
            link.digest.0 ^= mark.get();
        }
    }
}

/// Which of a link's two channels for the log something travels on. Each has a window of its own,
/// so large entries never take the room of small ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Traffic {
    Small,
    Bulk,
}

#[derive(Debug, Default)]
struct Window {
    unacknowledged_bytes: usize,
    /// Groups with entries to send once the window has room, oldest first.
    waiting: VecDeque<PartitionId>,
}

#[derive(Debug, Default)]
struct Link {
    digest: Digest,
    windows: [Window; 2],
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

    pub(crate) fn has_room(&self, peer: NodeId, traffic: Traffic) -> bool {
        self.owes_less_than(peer, traffic, self.window_bytes)
    }

    pub(crate) fn owes_less_than(&self, peer: NodeId, traffic: Traffic, bytes: usize) -> bool {
        let window = self.peers.get(&peer).map(|link| &link.windows[traffic as usize]);
        window.is_some_and(|window| window.unacknowledged_bytes < bytes)
    }

    /// Whether any group waits for room in the window.
    pub(crate) fn is_awaited(&self, peer: NodeId, traffic: Traffic) -> bool {
        self.peers.get(&peer).is_some_and(|link| !link.windows[traffic as usize].waiting.is_empty())
    }

    pub(crate) fn charge(&mut self, peer: NodeId, traffic: Traffic, bytes: usize) {
        if let Some(window) = self.window(peer, traffic) {
            window.unacknowledged_bytes += bytes;
        }
    }

    pub(crate) fn refund(&mut self, peer: NodeId, traffic: Traffic, bytes: usize) {
        if let Some(window) = self.window(peer, traffic) {
            window.unacknowledged_bytes -= bytes;
        }
    }

    pub(crate) fn wait_for_room(&mut self, peer: NodeId, traffic: Traffic, group: PartitionId) {
        if let Some(window) = self.window(peer, traffic) {
            window.waiting.push_back(group);
        }
    }

    /// A group whose turn has come, with the peer that now has room for it.
    pub(crate) fn next_with_room(&mut self) -> Option<(NodeId, PartitionId)> {
        self.peers.iter_mut().find_map(|(&peer, link)| {
            let windows = link.windows.iter_mut();
            let mut roomy = windows.filter(|it| it.unacknowledged_bytes < self.window_bytes);
            roomy.find_map(|window| Some((peer, window.waiting.pop_front()?)))
        })
    }

    fn window(&mut self, peer: NodeId, traffic: Traffic) -> Option<&mut Window> {
        self.peers.get_mut(&peer).map(|link| &mut link.windows[traffic as usize])
    }
}
