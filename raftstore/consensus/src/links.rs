//! A shard's view of its peers: which are linked, the bonds with each, and each one's send windows.
//!
//! A *link* is one unbroken connection between two nodes. Nothing that is sent on it is lost unless the
//! link ends.
//!
//! # Bonds
//!
//! A *bond* is a leader and a follower vouching for each other in one term. The leader's append vouches
//! that it leads, and the follower's reply vouches that it follows. The bond lasts until either
//! withdraws or the link ends. While it lasts, the [node's heartbeats](crate::heartbeats) stand in for
//! the group's: the follower runs no election timer, and the leader counts the follower as being in
//! touch. That is why an idle group needs no timer and sends nothing.
//!
//! Plain Raft finds a lost leader by a timeout in each group (section 3.4 of the Raft thesis). Here the
//! silence of a group means nothing, so every loss must be announced. A replica that gives up its role,
//! closes or stalls sends a withdrawal, and a node that dies or is cut off loses its links.
//!
//! The two ends of a bond are not cut at the same moment, so a bond can be stale. That can delay an
//! election, which costs only availability. A bond alone never commits an entry or confirms a read:
//! both need an answer from the follower.
//!
//! # Send windows
//!
//! All groups of a shard share the windows to a peer, so the bytes in flight are bounded however many
//! groups are busy. A group that finds a window full joins its queue, and is served in order of
//! arrival.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU64;
use std::ops::BitXor;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{NodeId, PartitionId, Term};

/// A hash of the set of bonds between two nodes. Both ends have the same digest once the messages
/// between them have arrived. The digests of a node's shards combine with `^`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest(pub u64);

impl BitXor for Digest {
    type Output = Self;

    fn bitxor(self, other: Self) -> Self {
        Self(self.0 ^ other.0)
    }
}

/// One end of a bond. While the bond holds, this keeps the hash that it added to its link's digest. It
/// must be cut before it is dropped, or the digest would keep that hash and fail the audit.
#[derive(Debug, Default)]
pub(crate) struct Bond(Option<NonZeroU64>);

impl Bond {
    pub(crate) fn holds(&self) -> bool {
        self.0.is_some()
    }

    /// Makes the bond hold, unless it already does or there is no link to `peer`.
    pub(crate) fn tie(&mut self, links: &mut Links, peer: NodeId, group: PartitionId, term: Term) {
        if self.0.is_none()
            && let Some(link) = links.peers.get_mut(&peer)
        {
            // Both ends hash the same group and term. XOR makes the digest independent of the order in
            // which bonds were tied, and lets `cut` take one out again.
            let mark = NonZeroU64::MIN | xxh3_64_with_seed(&group.0.to_le_bytes(), term.0);
            link.digest.0 ^= mark.get();
            self.0 = Some(mark);
        }
    }

    /// Ends the bond at this end. It sends nothing to the peer.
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

/// The flow control of one channel to one peer.
#[derive(Debug, Default)]
struct Window {
    unacknowledged_bytes: usize,
    /// Groups with entries to send once the window has room, oldest first.
    waiting: VecDeque<PartitionId>,
}

/// A shard's part of one link.
#[derive(Debug, Default)]
struct Link {
    digest: Digest,
    /// One window for each kind of [`Traffic`].
    windows: [Window; 2],
}

/// The links that are up, by peer.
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

    /// Whether `peer` is linked and its window is not full. One send may overfill a window that has
    /// room.
    pub(crate) fn has_room(&self, peer: NodeId, traffic: Traffic) -> bool {
        self.has_less_in_flight_than(peer, traffic, self.window_bytes)
    }

    /// Whether `peer` is linked and has left fewer than `bytes` unacknowledged on this channel.
    pub(crate) fn has_less_in_flight_than(
        &self,
        peer: NodeId,
        traffic: Traffic,
        bytes: usize,
    ) -> bool {
        let window = self.peers.get(&peer).map(|link| &link.windows[traffic as usize]);
        window.is_some_and(|window| window.unacknowledged_bytes < bytes)
    }

    /// Whether any group waits for room in the window.
    pub(crate) fn is_awaited(&self, peer: NodeId, traffic: Traffic) -> bool {
        self.peers.get(&peer).is_some_and(|link| !link.windows[traffic as usize].waiting.is_empty())
    }

    /// Counts bytes that have been sent against the window.
    pub(crate) fn charge(&mut self, peer: NodeId, traffic: Traffic, bytes: usize) {
        if let Some(window) = self.window(peer, traffic) {
            window.unacknowledged_bytes += bytes;
        }
    }

    /// Gives back the room of bytes that have been acknowledged or given up on.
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

    /// Takes the first group from the queue of some window that has room, and returns it with the peer.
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
