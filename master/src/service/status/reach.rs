//! Decides whether a node hears enough of the others to be worth sending requests to.
//!
//! In a network split, a node that reaches the metadata group is on the side that can repair the
//! cluster, so it is as good as any other. Keys are served without that group, so a node that does not
//! reach it is still of use if it reaches most partitions. To require all partitions would take every
//! node out of service when the cluster loses a few.

use itertools::Itertools;
use parking_lot::Mutex;
use raftstore::{NodeId, PeerStatus};
use tokio::task::block_in_place;

use super::LocalStatus;
use crate::state::metadata::{Revision, View, majority, number_of};

/// For how many election timeouts a silent peer still counts, so that a reconnect changes nothing.
pub(crate) const GRACE_TIMEOUTS: u32 = 4;

/// Caches the result of [`Reach::has_most_partitions`], with the revision and the heard nodes that it
/// came from. Working it out visits every partition, and anyone may call the readiness probe.
#[derive(Default)]
pub(super) struct LastVerdict(Mutex<Option<(Revision, Vec<NodeId>, bool)>>);

/// The nodes that this node has heard within [`GRACE_TIMEOUTS`] election timeouts.
pub(super) struct Reach<'a> {
    local: &'a LocalStatus,
    peers: Vec<PeerStatus>,
    /// The heard nodes and this one, sorted for binary search.
    heard: Vec<NodeId>,
}

impl<'a> Reach<'a> {
    pub(super) fn new(local: &'a LocalStatus, peers: Vec<PeerStatus>) -> Self {
        let grace = GRACE_TIMEOUTS * local.peers.election_timeout;
        let heard = peers.iter().filter(|peer| peer.silent_for.is_some_and(|time| time < grace));
        let heard = heard.map(|peer| peer.node).chain([local.server.node_id()]).sorted().collect();
        Self { local, peers, heard }
    }

    /// Whether this node hears the metadata group's leader, or a quorum of its voters.
    pub(super) fn has_metadata(&self) -> bool {
        let metadata = &self.local.metadata;
        metadata.leader().is_some_and(|leader| self.hears(leader))
            || self.has_quorum_of(&metadata.voters())
    }

    /// Whether this node hears a quorum in more than half of the volumes' partitions.
    pub(super) fn has_most_partitions(&self) -> bool {
        let view = self.local.metadata.view();
        // The lock is held while the verdict is worked out, so waiting for it blocks too.
        block_in_place(|| {
            let mut last = self.local.verdict.0.lock();
            if let Some((revision, heard, verdict)) = &*last
                && (*revision, heard) == (view.revision(), &self.heard)
            {
                return *verdict;
            }
            let verdict = self.has_most_of(&view);
            *last = Some((view.revision(), self.heard.clone(), verdict));
            verdict
        })
    }

    /// Says what is known of each peer that is not heard, as clauses to end a sentence with.
    pub(super) fn describe_silent_peers(&self) -> String {
        let describe = |peer: &PeerStatus| {
            let (number, address) = (number_of(peer.node), &peer.address);
            match (&peer.refusal, peer.silent_for) {
                (Some(refusal), _) => Some(format!("; no link to node {number}: {refusal}")),
                _ if self.hears(peer.node) => None,
                (None, None) => Some(format!("; node {number} at {address} has not been heard")),
                (None, Some(_)) => Some(format!("; node {number} at {address} has fallen silent")),
            }
        };
        self.peers.iter().filter_map(describe).collect()
    }

    fn has_most_of(&self, view: &View) -> bool {
        let (reached, all) = view.partitions().fold((0, 0), |(reached, all), placed| {
            (reached + usize::from(self.has_quorum_of(placed.last_known_members())), all + 1)
        });
        reached >= majority(all)
    }

    fn has_quorum_of(&self, voters: &[NodeId]) -> bool {
        voters.iter().filter(|&&voter| self.hears(voter)).count() >= majority(voters.len())
    }

    fn hears(&self, node: NodeId) -> bool {
        self.heard.binary_search(&node).is_ok()
    }
}
