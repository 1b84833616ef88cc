//! A node's links: dialling, heartbeats, and ends that each side notices at its own time.

use consensus::{Digest, LinkFault, LinkId, NodeId, PulseEvent, Shard};

use super::Path;
use super::network::Packet;
use super::node::Node;
use super::world::World;

impl Node {
    pub(super) fn beat(&mut self, world: &mut World) {
        let shards = &self.shards;
        for (peer, event) in
            self.pulse.tick(world.now + self.clock_offset, |peer| digest(shards, peer))
        {
            match event {
                PulseEvent::Send(heartbeat) => {
                    world.coverage.note(Path::Heartbeat);
                    let packet = Packet::Heartbeat(heartbeat, world.disk(self.id).stamp());
                    world.send(self.id, peer, self.links[&peer], packet);
                }
                PulseEvent::EndLink(fault) => {
                    trace!(world, "node {} ends its link to {peer}: {fault}", self.id);
                    world.coverage.note(match fault {
                        LinkFault::Silent => Path::SilentLink,
                        LinkFault::Audit => Path::FailedAudit,
                    });
                    self.end_link(world, peer);
                }
                PulseEvent::Available(_) => {}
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
        self.pulse.link_up(peer, link, world.now + self.clock_offset);
        for shard in &mut self.shards {
            shard.link_up(peer);
        }
    }

    /// Ends the link here. The peer may be told, or may have to find out.
    pub(super) fn end_link(&mut self, world: &mut World, peer: NodeId) {
        if let Some(&link) = self.links.get(&peer)
            && world.chance(50)
        {
            world.send(self.id, peer, link, Packet::Close);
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
        if let (true, Packet::Heartbeat(_, stamp) | Packet::Message(_, stamp)) =
            (is_current, &packet)
        {
            let heard = world.disk(self.id).heard.entry(peer).or_default();
            if (stamp.start, stamp.synced) > (heard.start, heard.synced) {
                *heard = *stamp;
            }
        }
        match packet {
            Packet::Heartbeat(..) if !is_current => world.send(self.id, peer, link, Packet::Close),
            _ if !is_current => {}
            Packet::Heartbeat(heartbeat, _) => {
                self.pulse.receive(peer, link, heartbeat, world.now + self.clock_offset)
            }
            Packet::Message(message, _) => {
                self.shard(world, message.header.group).receive(peer, message)
            }
            Packet::Close => self.link_down(world, peer),
        }
    }

    fn link_down(&mut self, world: &mut World, peer: NodeId) {
        if self.links.remove(&peer).is_some() {
            self.begin_turn(world);
            let disk = world.disk(self.id);
            disk.stored_heard.clone_from(&disk.heard);
            let heard = self.pulse.link_down(peer);
            for shard in &mut self.shards {
                shard.link_down(peer, heard);
            }
        }
    }
}

pub(super) fn digest(shards: &[Shard], peer: NodeId) -> Digest {
    let digests = shards.iter().flat_map(Shard::digests);
    let with_peer = digests.filter(|(node, _)| *node == peer);
    with_peer.fold(Digest::default(), |all, (_, digest)| all ^ digest)
}
