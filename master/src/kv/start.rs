//! Gives a replica of a volume's partition its state machine.

use std::io;
use std::sync::Arc;

use raftstore::{Partition, PartitionConfig, Pending};

use super::Engine;
use super::machine::{KeyValueFsm, Place};
use super::storage::{Memory, Storage};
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
    let (shape, partition) = (&volume.settings.shape, volume.partition(slot));
    let storage: Box<dyn Storage> = match shape.engine {
        Engine::Sled => Box::new(Space::open(&node.store, partition)?),
        Engine::Memory => Box::new(Memory::default()),
    };
    let share = shape.layout.share(slot, volume.partitions());
    let place = Place { node: node.id(), partition, share, version_epoch: shape.version_epoch };
    let machine = KeyValueFsm::open(storage, place, node.meters.clone())?;
    Ok(node.server.create_partition(config, machine))
}
