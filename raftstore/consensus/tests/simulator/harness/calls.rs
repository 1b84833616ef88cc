//! The callers that wait for a host's answer, and the forwarded requests and answers that cross a link.

use consensus::host::{Forward, LeaderHint, Refusal, Request, Source};
use consensus::{CallerId, LinkId, NodeId, PartitionId, Ticket};

use super::history::Operation;
use super::network::{Channel, Packet};
use super::node::Node;
use super::world::World;

/// Who stands behind a [`CallerId`].
#[derive(Debug)]
pub(super) enum Waiter {
    /// A client, whose request the history knows by this ticket.
    Client(Ticket),
    /// A peer that has forwarded a request on this link.
    Peer(NodeId, LinkId, PartitionId, Ticket),
    /// The test itself, which does not look at the answer.
    Nobody,
}

/// How a request has ended.
#[derive(Clone, Debug)]
pub(super) enum Outcome {
    /// This write has been applied, and got this number.
    Applied(Operation, u64),
    /// A read has found that this many writes were applied.
    Read(u64),
    Done,
    Refused(Refusal),
    Redirected(LeaderHint),
}

/// A message between the routers of two nodes.
#[derive(Clone, Debug)]
pub(super) enum Call {
    Ask(Forward),
    Answer(PartitionId, Ticket, Outcome),
    Locate(PartitionId),
    Located(PartitionId, LeaderHint),
}

impl Node {
    /// Registers a waiter, and returns the id by which a host will answer it.
    pub(super) fn wait(&mut self, world: &mut World, waiter: Waiter) -> CallerId {
        let caller = CallerId(world.serial());
        self.callers.insert(caller, waiter);
        caller
    }

    pub(super) fn answer(&mut self, world: &mut World, caller: CallerId, outcome: Outcome) {
        match self.callers.remove(&caller).expect("a caller is answered only once") {
            Waiter::Client(ticket) => world.conclude(ticket, outcome),
            Waiter::Peer(peer, link, group, ticket) if self.links.get(&peer) == Some(&link) => {
                self.call(world, peer, group, false, Call::Answer(group, ticket, outcome))
            }
            Waiter::Peer(..) | Waiter::Nobody => {}
        }
    }

    pub(super) fn call(
        &mut self,
        world: &mut World,
        to: NodeId,
        group: PartitionId,
        is_bulk: bool,
        call: Call,
    ) {
        let shard = world.config.shard_of(self.id, group);
        let channel = if is_bulk { Channel::BulkRequests(shard) } else { Channel::Requests(shard) };
        self.transmit(world, to, channel, Packet::Call(call));
    }

    /// Sends a packet, if there is a link.
    pub(super) fn transmit(
        &mut self,
        world: &mut World,
        to: NodeId,
        channel: Channel,
        packet: Packet,
    ) {
        if let Some(&link) = self.links.get(&to) {
            world.send(self.id, to, link, channel, packet);
        }
    }

    pub(super) fn on_call(&mut self, world: &mut World, peer: NodeId, link: LinkId, call: Call) {
        match call {
            Call::Ask(Forward { term, partition, ticket, timeout, operation, .. }) => {
                let caller = self.wait(world, Waiter::Peer(peer, link, partition, ticket));
                let request =
                    Request { partition, operation, source: Source::Peer(term), timeout, caller };
                self.host(world, partition).request(request);
            }
            Call::Answer(group, ticket, Outcome::Redirected(leader_hint)) => {
                self.host(world, group).on_redirect(peer, ticket, leader_hint)
            }
            Call::Answer(group, ticket, outcome) => {
                if let Some(caller) = self.host(world, group).on_answer(peer, ticket) {
                    self.answer(world, caller, outcome);
                }
            }
            Call::Locate(group) => {
                let leader_hint = self.host(world, group).leader_hint(group);
                self.call(world, peer, group, false, Call::Located(group, leader_hint));
            }
            Call::Located(group, leader_hint) => {
                self.host(world, group).on_located(group, leader_hint)
            }
        }
    }
}
