//! The node's heartbeats: one for each peer in each interval, of the same size however many groups
//! the two share.
//!
//! Heartbeats keep a link alive, and the link keeps its bonds alive. They never confirm a read.

use std::collections::BTreeMap;

use crate::{Digest, Instant, LinkId, NodeId, Settings};

/// A peer is unavailable once it has missed this many heartbeats.
const MISSED_HEARTBEATS: u32 = 3;

/// All that an idle node says to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    /// The sender's bonds with the receiver.
    pub digest: Digest,
}

/// Something that the host must do or know about one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeartbeatEvent {
    /// Send this, ahead of other traffic.
    Send(Heartbeat),
    /// End the link, and report that as any other end of a link.
    EndLink(LinkFault),
    /// The peer has become available, or unavailable. No quorum depends on this.
    Available(bool),
}

/// Why a link must end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkFault {
    /// No heartbeat came for an election timeout.
    #[error("the peer was silent for an election timeout")]
    Silent,
    /// The two ends have long disagreed about their bonds. A new link starts with none.
    #[error("the nodes disagree about which replicas they vouch for")]
    Audit,
}

#[derive(Debug)]
struct Peer {
    link: Option<LinkId>,
    heard: Instant,
    next_heartbeat: Instant,
    available: bool,
    theirs: Digest,
    /// Both digests, and since when neither has changed.
    compared: ((Digest, Digest), Instant),
}

/// The clocks that a node keeps of its peers.
#[derive(Debug)]
pub struct NodeHeartbeats {
    settings: Settings,
    peers: BTreeMap<NodeId, Peer>,
    ticked: Instant,
}

impl NodeHeartbeats {
    /// Starts with no peers.
    pub fn new(settings: Settings) -> Self {
        Self { settings, peers: BTreeMap::new(), ticked: Instant::START }
    }

    /// A link to `peer` has begun.
    pub fn link_up(&mut self, peer: NodeId, link: LinkId, now: Instant) {
        let state = Peer {
            link: Some(link),
            heard: now,
            next_heartbeat: now,
            available: self.is_available(peer),
            theirs: Digest::default(),
            compared: (Default::default(), now),
        };
        self.peers.insert(peer, state);
    }

    /// The link to `peer` has ended. Returns when the peer was last heard, for the shards.
    pub fn link_down(&mut self, peer: NodeId) -> Instant {
        self.peers.get_mut(&peer).map_or(Instant::START, |state| {
            state.link = None;
            state.heard
        })
    }

    /// A heartbeat has come on `link`.
    pub fn receive(&mut self, peer: NodeId, link: LinkId, heartbeat: Heartbeat, now: Instant) {
        if let Some(state) = self.peers.get_mut(&peer).filter(|state| state.link == Some(link)) {
            state.heard = now;
            state.theirs = heartbeat.digest;
        }
    }

    /// Whether `peer` had missed fewer than three heartbeats at the last tick.
    pub fn is_available(&self, peer: NodeId) -> bool {
        self.peers.get(&peer).is_some_and(|state| state.available)
    }

    /// When `peer` was last heard, if ever.
    pub fn last_heard(&self, peer: NodeId) -> Option<Instant> {
        self.peers.get(&peer).map(|state| state.heard)
    }

    /// Call this at least once a heartbeat. `digest` gives this node's bonds with a peer.
    pub fn tick(
        &mut self,
        now: Instant,
        digest: impl Fn(NodeId) -> Digest,
    ) -> Vec<(NodeId, HeartbeatEvent)> {
        let Settings { heartbeat, election_timeout, .. } = self.settings;
        // After a pause of its own a node has not listened yet, so silence proves nothing.
        let was_paused =
            now - std::mem::replace(&mut self.ticked, now) > heartbeat * MISSED_HEARTBEATS;
        let mut events = Vec::new();
        for (&peer, state) in &mut self.peers {
            if was_paused && state.link.is_some() && state.available {
                state.heard = now;
            }
            let silence = now - state.heard;
            let available = silence <= heartbeat * MISSED_HEARTBEATS + heartbeat / 2;
            if available != std::mem::replace(&mut state.available, available) {
                events.push((peer, HeartbeatEvent::Available(available)));
            }
            if state.link.is_none() {
                continue;
            }
            let ours = digest(peer);
            if was_paused || state.compared.0 != (ours, state.theirs) {
                state.compared = ((ours, state.theirs), now);
            }
            // Digests differ while messages are in flight or wait for a slow disk, but not for
            // longer than a stall, which withdraws the bonds.
            let steady_for = now - state.compared.1;
            let disagrees = ours != state.theirs
                && steady_for > self.settings.stall_timeout() + election_timeout;
            if silence > election_timeout || disagrees {
                state.link = None;
                let fault = if disagrees { LinkFault::Audit } else { LinkFault::Silent };
                events.push((peer, HeartbeatEvent::EndLink(fault)));
            } else if now + heartbeat / 8 >= state.next_heartbeat {
                // Being a little early is better than missing the only tick of an interval.
                state.next_heartbeat = (state.next_heartbeat + heartbeat).max(now + heartbeat / 2);
                events.push((peer, HeartbeatEvent::Send(Heartbeat { digest: ours })));
            }
        }
        events
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const PEER: NodeId = NodeId(2);

    /// Ticks every 100 ms for `ticks`, and returns when each event that is not a send came.
    fn run(ticks: u64, theirs: impl Fn(u64) -> Option<Digest>) -> Vec<(u64, HeartbeatEvent)> {
        let mut heartbeats = NodeHeartbeats::new(Settings::default());
        heartbeats.link_up(PEER, LinkId(1), Instant::START);
        let mut seen = Vec::new();
        for tick in 1..=ticks {
            let now = Instant::START + Duration::from_millis(tick * 100);
            if let Some(digest) = theirs(tick) {
                heartbeats.receive(PEER, LinkId(1), Heartbeat { digest }, now);
            }
            let events =
                heartbeats.tick(now, |_| Digest(7)).into_iter().map(|(_, event)| (tick, event));
            seen.extend(events.filter(|(_, event)| !matches!(event, HeartbeatEvent::Send(_))));
        }
        seen
    }

    #[test]
    fn a_silent_peer_turns_unavailable_and_then_loses_its_link() {
        let expected = [
            (1, HeartbeatEvent::Available(true)),
            (4, HeartbeatEvent::Available(false)),
            (11, HeartbeatEvent::EndLink(LinkFault::Silent)),
        ];
        assert_eq!(run(20, |_| None), expected);
    }

    #[test]
    fn only_a_steady_disagreement_fails_the_audit() {
        let failed = (52, HeartbeatEvent::EndLink(LinkFault::Audit));
        assert!(run(100, |_| Some(Digest(8))).contains(&failed));
        assert_eq!(run(100, |_| Some(Digest(7))).len(), 1);
        assert_eq!(run(100, |tick| Some(Digest(100 + tick))).len(), 1);
    }
}
