//! Gathers what a worker sends during a turn into a few frames for each linked peer, and puts each
//! frame on its channel. Anything for a peer with no link is dropped.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use consensus::{Block, LinkId, NodeId, Packet, ShardBody, ShardMessage, WorkerId};

use crate::api::Error;
use crate::format::call::{Call, CallBody, Outcome};
use crate::format::frame::{self, FrameParts, MessageFrame};
use crate::node::request::Answer;
use crate::transport::{Channel, Link};

/// A frame is sent as soon as it reaches this size. The message that takes it past this size can then
/// be of any size, and the frame still fits its channel's limit.
const FRAME_BYTES: usize = 1 << 20;

/// Calls, gathered for one frame.
#[derive(Default)]
struct CallFrame {
    calls: Vec<Call>,
    bytes: usize,
}

impl CallFrame {
    fn take(&mut self) -> Option<Bytes> {
        (self.bytes > 0).then(|| frame::encode_calls(std::mem::take(self).calls))
    }
}

/// The link to one peer, with the frame that is being filled for each of its channels.
struct Frames {
    link: Link,
    urgent: MessageFrame,
    /// Finished frames for the log channel, which go out before `log`. They wait for the turn's end, so
    /// that the transport is woken once for all of them.
    ready: Vec<FrameParts>,
    log: MessageFrame,
    bulk_log: MessageFrame,
    calls: CallFrame,
    bulk_calls: CallFrame,
}

impl Frames {
    fn flush(&mut self, WorkerId(worker): WorkerId) {
        let send = |channel, frame: Option<Bytes>| {
            frame.into_iter().for_each(|it| self.link.send(channel, it))
        };
        send(Channel::Urgent, self.urgent.take());
        self.ready.drain(..).for_each(|frame| self.link.send_parts(Channel::Log(worker), frame));
        send(Channel::Log(worker), self.log.take());
        send(Channel::Requests(worker), self.calls.take());
        send(Channel::BulkLog(worker), self.bulk_log.take());
        send(Channel::BulkRequests(worker), self.bulk_calls.take());
    }
}

/// A worker's links, and the frames that it has not sent yet.
pub(super) struct Outbound {
    worker: WorkerId,
    /// An answer of this size or more takes the bulk channel.
    large_bytes: usize,
    peers: BTreeMap<NodeId, Frames>,
    /// The last block that was encoded, with the peer's worker that it was addressed to and the frame.
    /// The lane's other followers can usually be sent the very same bytes.
    last_block: Option<(Arc<Block>, WorkerId, FrameParts)>,
}

impl Outbound {
    pub(super) fn new(worker: WorkerId, large_bytes: usize) -> Self {
        Self { worker, large_bytes, peers: BTreeMap::new(), last_block: None }
    }

    pub(super) fn insert(&mut self, link: Link) {
        let (urgent, ready, log, bulk_log, calls, bulk_calls) = Default::default();
        self.peers
            .insert(link.peer(), Frames { link, urgent, ready, log, bulk_log, calls, bulk_calls });
    }

    pub(super) fn remove(&mut self, peer: NodeId) {
        self.peers.remove(&peer);
    }

    pub(super) fn link(&self, peer: NodeId) -> Option<&Link> {
        self.peers.get(&peer).map(|frames| &frames.link)
    }

    /// Whether `link` is the current link to `peer`. Whatever arrived on an earlier link must be
    /// dropped, because the bonds and the forwarded requests that it refers to ended with that link.
    pub(super) fn is_current(&self, peer: NodeId, link: LinkId) -> bool {
        self.link(peer).is_some_and(|current| current.id() == link)
    }

    /// Adds a Raft packet to the frames for `to`.
    pub(super) fn packet(&mut self, to: NodeId, packet: Packet) {
        let Some(frames) = self.peers.get_mut(&to) else {
            return;
        };
        match packet {
            Packet::Shard(message) => {
                // End the frame of group messages first, so that the log channel keeps the host's
                // order.
                frames.ready.extend(frames.log.take().map(FrameParts::from));
                frames.ready.push(encode_shard(&mut self.last_block, &message));
            }
            Packet::Group(message) => {
                let frame = match &message.body {
                    body if body.is_urgent() => &mut frames.urgent,
                    body if body.is_bulk() => &mut frames.bulk_log,
                    _ => &mut frames.log,
                };
                frame.push(message);
                if frame.bytes() >= FRAME_BYTES {
                    frames.flush(self.worker);
                }
            }
        }
    }

    /// Adds a call to the frames for `to`.
    pub(super) fn call(&mut self, to: NodeId, call: Call, is_bulk: bool) {
        if let Some(frames) = self.peers.get_mut(&to) {
            let frame = if is_bulk { &mut frames.bulk_calls } else { &mut frames.calls };
            frame.bytes += call.bytes();
            frame.calls.push(call);
            if frame.bytes >= FRAME_BYTES {
                frames.flush(self.worker);
            }
        }
    }

    /// Answers a forwarded request, if the link that it came on is still up. A reply can be far larger
    /// than its query, and could overflow the link and end it. So on a congested link, a query's reply
    /// is replaced by `Overloaded`.
    pub(super) fn answer(&mut self, Answer(address, mut outcome): Answer) {
        let Some(link) = self.link(address.peer).filter(|link| link.id() == address.link) else {
            return;
        };
        if address.is_query && link.is_congested() && matches!(outcome, Outcome::Done(_)) {
            outcome = Outcome::Failed(Error::Overloaded.into());
        }
        let call =
            Call::new(address.partition, CallBody::Answer { ticket: address.ticket.0, outcome });
        let is_bulk = call.bytes() >= self.large_bytes;
        self.call(address.peer, call, is_bulk);
    }

    /// Sends a call at once on the log channel, so that no later message on that channel can overtake
    /// it.
    pub(super) fn call_in_log_order(&self, to: NodeId, call: Call) {
        if let Some(link) = self.link(to) {
            link.send(Channel::Log(self.worker.0), frame::encode_calls(vec![call]));
        }
    }

    /// Sends all the frames that have been gathered.
    pub(super) fn flush(&mut self) {
        self.last_block = None;
        self.peers.values_mut().for_each(|frames| frames.flush(self.worker));
    }
}

/// Encodes a shard's message, and reuses the `last` frame if that has the same block for the same
/// worker number. The rest of the message is then the same too, because a lane sends a block only once,
/// with the same watermark and the same departed groups for all followers.
fn encode_shard(
    last: &mut Option<(Arc<Block>, WorkerId, FrameParts)>,
    message: &ShardMessage,
) -> FrameParts {
    let ShardBody::Replicate { block: Some(block), .. } = &message.body else {
        return frame::encode_shard(message);
    };
    last.take_if(|(encoded, to, _)| !Arc::ptr_eq(encoded, block) || *to != message.to);
    last.get_or_insert_with(|| (Arc::clone(block), message.to, frame::encode_shard(message)))
        .2
        .clone()
}
