//! The frames that a worker is filling for each linked peer.

use std::collections::BTreeMap;

use consensus::{LinkId, Message};

use crate::NodeId;
use crate::format::call::Call;
use crate::format::frame::{self, MessageFrame};
use crate::transport::{Channel, Link};

/// A frame is sent when it is this large, so with one more message of any size it is within limits.
const FRAME_BYTES: usize = 1 << 20;

struct Frames {
    link: Link,
    urgent: MessageFrame,
    log: MessageFrame,
    calls: Vec<Call>,
    call_bytes: usize,
}

impl Frames {
    fn flush(&mut self, lane: u8) {
        for (channel, frame) in
            [(Channel::Urgent, &mut self.urgent), (Channel::Log(lane), &mut self.log)]
        {
            if let Some(bytes) = frame.take() {
                self.link.send(channel, bytes);
            }
        }
        if std::mem::take(&mut self.call_bytes) > 0 {
            self.link.send(
                Channel::Requests(lane),
                frame::encode_calls(std::mem::take(&mut self.calls)),
            );
        }
    }
}

pub(super) struct Outbound {
    lane: u8,
    peers: BTreeMap<NodeId, Frames>,
}

impl Outbound {
    pub(super) fn new(lane: u8) -> Self {
        Self { lane, peers: BTreeMap::new() }
    }

    pub(super) fn insert(&mut self, link: Link) {
        let (urgent, log) = Default::default();
        self.peers
            .insert(link.peer(), Frames { link, urgent, log, calls: Vec::new(), call_bytes: 0 });
    }

    pub(super) fn remove(&mut self, peer: NodeId) {
        self.peers.remove(&peer);
    }

    pub(super) fn link(&self, peer: NodeId) -> Option<&Link> {
        self.peers.get(&peer).map(|frames| &frames.link)
    }

    /// What was said on a link that has ended is dropped: its bonds and its tickets ended with it.
    pub(super) fn is_current(&self, peer: NodeId, link: LinkId) -> bool {
        self.link(peer).is_some_and(|current| current.id() == link)
    }

    pub(super) fn message(&mut self, to: NodeId, message: Message) {
        if let Some(frames) = self.peers.get_mut(&to) {
            let frame = if message.body.is_urgent() { &mut frames.urgent } else { &mut frames.log };
            frame.push(message);
            if frame.bytes() >= FRAME_BYTES {
                frames.flush(self.lane);
            }
        }
    }

    pub(super) fn call(&mut self, to: NodeId, call: Call) {
        if let Some(frames) = self.peers.get_mut(&to) {
            frames.call_bytes += call.bytes();
            frames.calls.push(call);
            if frames.call_bytes >= FRAME_BYTES {
                frames.flush(self.lane);
            }
        }
    }

    /// Sends a call at once and among the log's messages, so that none sent later can overtake it.
    pub(super) fn call_in_log_order(&self, to: NodeId, call: Call) {
        if let Some(link) = self.link(to) {
            link.send(Channel::Log(self.lane), frame::encode_calls(vec![call]));
        }
    }

    pub(super) fn flush(&mut self) {
        self.peers.values_mut().for_each(|frames| frames.flush(self.lane));
    }
}
