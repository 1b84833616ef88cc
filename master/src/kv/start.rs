//! Gives a replica of a volume's partition its state machine.

use std::io;
use std::sync::Arc;

use raftstore::{Partition, PartitionConfig, Pending};

use super::{Engine, KeyValueFsm};
use crate::metadata::Volume;
use crate::node::Node;
use crate::store::Space;

/// Starts the replica, which must not be running. It blocks on the store.
pub(crate) fn start(
    node: &Node,
    volume: &Volume,
    slot: u32,
    config: PartitionConfig,
) -> io::Result<Pending<Arc<dyn Partition>>> {
    let shape = &volume.settings.shape;
    let space = match shape.engine {
        Engine::Sled => Space::open(&node.store, volume.partition(slot))?,
    };
    let share = shape.layout.share(slot, volume.partitions());
    let founders = volume.birth.founders(slot).collect();
    let machine = KeyValueFsm::new(space, share, shape.version_epoch, node.id(), founders);
    Ok(node.server.create_partition(config, machine))
}
