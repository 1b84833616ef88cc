//! Simulated snapshots, and their transfer to another node.

use std::ops::Deref;
use std::rc::Rc;

use consensus::host::{self, OutgoingSnapshot};
use consensus::{Header, NodeId, SnapshotMeta};

use super::Path;
use super::machine::Image;
use super::network::{Channel, Packet};
use super::node::Node;
use super::world::{Action, World};

#[derive(Clone, Debug)]
pub(crate) struct Snapshot {
    pub(super) meta: SnapshotMeta,
    pub(super) image: Image,
    is_inline: bool,
}

/// A handle to one snapshot file, or to one inline snapshot. Clones stand for the same file.
#[derive(Clone, Debug)]
pub(crate) struct Content(Rc<Snapshot>);

impl Content {
    pub(super) fn new(world: &World, meta: SnapshotMeta, image: Image) -> Self {
        Self(Rc::new(Snapshot { meta, image, is_inline: world.config.inline_snapshots }))
    }

    /// Whether both handles stand for the same file.
    pub(super) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Deref for Content {
    type Target = Snapshot;

    fn deref(&self) -> &Snapshot {
        &self.0
    }
}

impl host::Snapshot for Content {
    fn bytes(&self) -> u64 {
        u64::from(!self.is_inline)
    }

    fn is_inline(&self) -> bool {
        self.is_inline
    }
}

/// A snapshot on its way. A file has a stream of its own, which keeps no order with any message.
#[derive(Clone, Debug)]
pub(super) struct SnapshotInFlight {
    from: NodeId,
    header: Header,
    snapshot: Snapshot,
}

impl Node {
    pub(super) fn send_snapshot(&mut self, world: &mut World, outgoing: OutgoingSnapshot<Content>) {
        let OutgoingSnapshot { to, header, meta, content } = outgoing;
        assert_eq!(meta.position, content.meta.position, "a snapshot is sent as another");
        let in_flight = Box::new(SnapshotInFlight {
            from: self.id,
            header,
            snapshot: Snapshot { meta, ..(*content).clone() },
        });
        if content.is_inline {
            world.coverage.note(Path::SnapshotSent);
            let channel = Channel::Log(world.config.shard_of(self.id, header.group));
            return self.transmit(world, to, channel, Packet::InlineSnapshot(in_flight));
        }
        let half = world.network.snapshot_time / 2;
        let arrival = world.now + half + world.up_to(half);
        let delivered = world.network.is_open_both_ways(self.id, to)
            && !world.chance(world.network.snapshot_failures);
        world.coverage.note(if delivered { Path::SnapshotSent } else { Path::SnapshotFailed });
        if delivered {
            world.schedule(arrival, to, None, Action::SnapshotArrives(in_flight));
        }
        if let Some(replica) = self.replicas.get(&header.group) {
            let report = Action::SnapshotSent(header.group, replica.incarnation, to, delivered);
            let reported = arrival + world.up_to(world.config.latency);
            world.schedule(reported, self.id, Some(self.incarnation), report);
        }
    }

    pub(super) fn receive_snapshot(
        &mut self,
        world: &mut World,
        SnapshotInFlight { from, header, snapshot }: SnapshotInFlight,
    ) {
        let (meta, content) = (snapshot.meta.clone(), Content(Rc::new(snapshot)));
        if !self.host(world, header.group).receive_snapshot(from, header, meta, content) {
            world.coverage.note(Path::SnapshotRefused);
        }
    }
}
