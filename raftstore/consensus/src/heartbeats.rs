//! The node's heartbeats: one for each peer in each interval, of the same size however many groups the
//! two nodes share.
//!
//! In plain Raft every leader sends empty appends to keep its followers from campaigning (section 3.4
//! of the Raft thesis), so idle traffic grows with the number of groups. Here one heartbeat keeps a
//! link alive, and the link keeps all its [bonds](crate::links) alive. When a peer is silent for an
//! election timeout, its link ends, and the groups that relied on the link get their timers back.
//!
//! A heartbeat shows only that the peer's node is up. It says nothing of any one group, so it carries
//! no commit index and never confirms a read. It does carry a [`Digest`] of the bonds. If a withdrawal
//! were lost, a follower would wait for ever on a leader that has gone. The *audit* prevents that: it
//! ends a link whose two digests stay different.

use std::collections::BTreeMap;

use crate::{Digest, Instant, LinkId, NodeId, Settings};

/// A peer is unavailable once it has missed this many heartbeats.
const MISSED_HEARTBEATS: u32 = 3;

/// The message that a node sends each peer at every interval. An idle node sends nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    /// The digest of the sender's bonds with the receiver.
    pub digest: Digest,
}

/// Something that the runtime must do or know about one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeartbeatEvent {
    /// Send this heartbeat, ahead of other traffic.
    Send(Heartbeat),
    /// End the link, and then report its end in the usual way.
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
    /// The two ends have disagreed about their bonds for a long time. A new link starts with no bonds,
    /// so the ends agree again.
    #[error("the nodes disagree about which replicas they vouch for")]
    Audit,
}

/// What a node knows of one peer. The record outlives the link, so that the peer's silence is still
/// timed.
#[derive(Debug)]
struct Peer {
    link: Option<LinkId>,
    heard: Instant,
    next_heartbeat: Instant,
    available: bool,
    /// The digest in the peer's last heartbeat.
    theirs: Digest,
    /// This node's digest and the peer's, and the time since which neither has changed.
    compared: ((Digest, Digest), Instant),
}

/// Decides when a node sends heartbeats, and when it gives up on a link. One serves all of a node's
/// workers.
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

    /// Notes that a link to `peer` has begun.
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

    /// Notes that the link to `peer` has ended. Returns when the peer was last heard, which the runtime
    /// passes to each [`Host::link_down`](crate::host::Host::link_down).
    pub fn link_down(&mut self, peer: NodeId) -> Instant {
        self.peers.get_mut(&peer).map_or(Instant::START, |state| {
            state.link = None;
            state.heard
        })
    }

    /// Takes a heartbeat that has come on `link`. One from a link that has ended is ignored.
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

    /// Returns the heartbeats to send, the links to end and the changes of availability. Call this at
    /// least once in each heartbeat interval. `digest` gives the digest of this node's bonds with a
    /// peer.
    pub fn tick(
        &mut self,
        now: Instant,
        digest: impl Fn(NodeId) -> Digest,
    ) -> Vec<(NodeId, HeartbeatEvent)> {
        let Settings { heartbeat, election_timeout, .. } = self.settings;
        // If this node was itself paused, it has not yet read what its peers sent meanwhile. Their
        // silence then proves nothing, and must not end their links.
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
            // Digests differ for a while whenever messages are in flight or wait for a slow disk. That
            // cannot outlast the stall timeout, since a stalled replica withdraws its bonds. So only a
            // difference that stays unchanged for longer than that is a fault.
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

    /// Ticks every 100 ms, and returns each event other than a send, with the number of its tick.
    /// `theirs` gives the digest that the peer sends before each tick, if it sends one.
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
