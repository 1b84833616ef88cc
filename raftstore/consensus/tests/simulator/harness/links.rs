//! A node's side of its links: dialling, heartbeats, receiving, and the end of a link, which each side
//! notices at its own time.

use consensus::{Digest, HeartbeatEvent, LinkFault, LinkId, NodeId};

use super::Path;
use super::network::{Channel, Packet};
use super::node::{Host, Node};
use super::world::World;

impl Node {
    /// Sends the heartbeats that are due, ends the links that have failed, and dials unlinked peers.
    pub(super) fn beat(&mut self, world: &mut World) {
        let shards = &self.shards;
        for (peer, event) in
            self.heartbeats.tick(world.now + self.clock_offset, |peer| digest(shards, peer))
        {
            match event {
                HeartbeatEvent::Send(heartbeat) => {
                    world.coverage.note(Path::Heartbeat);
                    let packet = Packet::Heartbeat(heartbeat, world.disk(self.id).stamp());
                    world.send(self.id, peer, self.links[&peer], Channel::Urgent, packet);
                }
                HeartbeatEvent::EndLink(fault) => {
                    trace!(world, "node {} ends its link to {peer}: {fault}", self.id);
                    world.coverage.note(match fault {
                        LinkFault::Silent => Path::SilentLink,
                        LinkFault::Audit => Path::FailedAudit,
                    });
                    self.end_link(world, peer);
                }
                HeartbeatEvent::Available(_) => {}
            }
        }
        // Of two nodes the lower dials, and a handshake needs both directions.
        for peer in world.config.node_ids().filter(|peer| *peer > self.id) {
            if !self.links.contains_key(&peer)
                && world.network.is_open_both_ways(self.id, peer)
                && world.network.listening.contains(&peer)
            {
                world.connect(self.id, peer);
            }
        }
    }

    pub(super) fn link_up(&mut self, world: &mut World, peer: NodeId, link: LinkId) {
        if self.links.get(&peer).is_some_and(|current| *current > link) {
            return;
        }
        self.link_down(world, peer);
        self.begin_turn(world);
        self.links.insert(peer, link);
        self.heartbeats.link_up(peer, link, world.now + self.clock_offset);
        for shard in &mut self.shards {
            shard.link_up(peer);
        }
        self.admit_founders(world);
    }

    /// Ends the link here. The peer may be told, or may have to find out.
    pub(super) fn end_link(&mut self, world: &mut World, peer: NodeId) {
        if let Some(&link) = self.links.get(&peer)
            && world.chance(50)
        {
            world.send(self.id, peer, link, Channel::Urgent, Packet::Close);
        }
        self.link_down(world, peer);
    }

    pub(super) fn receive(
        &mut self,
        world: &mut World,
        peer: NodeId,
        link: LinkId,
        packet: Packet,
    ) {
        let is_current = self.links.get(&peer) == Some(&link);
        if let (true, Packet::Heartbeat(_, stamp) | Packet::Raft(_, stamp)) = (is_current, &packet)
        {
            let heard = world.disk(self.id).heard.entry(peer).or_default();
            if (stamp.start, stamp.synced) > (heard.start, heard.synced) {
                *heard = *stamp;
            }
        }
        match packet {
            Packet::Heartbeat(..) if !is_current => {
                world.send(self.id, peer, link, Channel::Urgent, Packet::Close)
            }
            _ if !is_current => {}
            Packet::Heartbeat(heartbeat, _) => {
                self.heartbeats.receive(peer, link, heartbeat, world.now + self.clock_offset)
            }
            Packet::Raft(packet, _) => self.deliver(world, peer, packet),
            Packet::Call(call) => self.on_call(world, peer, link, call),
            Packet::InlineSnapshot(in_flight) => self.receive_snapshot(world, *in_flight),
            Packet::Close => self.link_down(world, peer),
        }
    }

    /// Gives a packet to the host that it is for.
    pub(super) fn deliver(&mut self, world: &mut World, peer: NodeId, packet: consensus::Packet) {
        match &packet {
            consensus::Packet::Group(message) => {
                self.host(world, message.header.group).receive(peer, packet)
            }
            consensus::Packet::Shard(message) => {
                self.begin_turn(world);
                self.shards[usize::from(message.to.0)].receive(peer, packet);
            }
        }
    }

    fn link_down(&mut self, world: &mut World, peer: NodeId) {
        if self.links.remove(&peer).is_some() {
            self.begin_turn(world);
            let disk = world.disk(self.id);
            disk.stored_heard.clone_from(&disk.heard);
            let heard = self.heartbeats.link_down(peer);
            for shard in &mut self.shards {
                shard.link_down(peer, heard);
            }
            self.flush(world);
        }
    }
}

/// The digest of a node's bonds with `peer`, over all its shards.
pub(super) fn digest(shards: &[Host], peer: NodeId) -> Digest {
    let digests = shards.iter().flat_map(Host::digests);
    let with_peer = digests.filter(|(node, _)| *node == peer);
    with_peer.fold(Digest::default(), |all, (_, digest)| all ^ digest)
}
