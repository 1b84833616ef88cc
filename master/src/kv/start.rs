//! Gives a replica of a volume's partition its state machine.

use std::io;
use std::sync::Arc;

use raftstore::{Partition, PartitionConfig, PartitionId, Pending};

use super::machine::{KeyValueFsm, Place};
use super::storage::{Memory, Storage};
use super::{Engine, VersionEpoch, Write, records};
use crate::metadata::Volume;
use crate::node::Node;
use crate::store::{Space, Store};
use crate::usage::Meters;

/// Starts the replica, which must not be running. It blocks on the store.
pub(crate) fn start(
    node: &Node,
    volume: &Volume,
    slot: u32,
    config: PartitionConfig,
) -> io::Result<Pending<Arc<dyn Partition>>> {
    let shape = &volume.settings.shape;
    let storage = storage(shape.engine, &node.store, volume.partition(slot), node.meters.clone())?;
    let share = shape.layout.share(slot, volume.partitions());
    let place = Place { node: node.id(), share, version_epoch: VersionEpoch(volume.floor().0) };
    let config = node.settings.refills.permit(volume.partition(slot), config);
    let config = config.frees_space(Write::frees_space).starts_empty();
    Ok(node.server.create_partition(config, KeyValueFsm::open(storage, place)?))
}

pub(super) fn storage(
    engine: Engine,
    store: &Store,
    partition: PartitionId,
    meters: Meters,
) -> io::Result<Box<dyn Storage>> {
    let meter = Box::new(move |applied| meters.record(partition, records::usage(applied)));
    Ok(match engine {
        Engine::Sled => Box::new(Space::open(store, partition)?.metered(meter)),
        Engine::Memory => Box::new(Memory::new(meter)),
    })
}
