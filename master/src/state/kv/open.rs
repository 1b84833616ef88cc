//! Builds the state machine for a replica of a volume's partition.

use std::io;

use raftstore::{NodeId, PartitionId, StateMachine};

use super::machine::{KeyValueFsm, ReplicaSpec};
use super::storage::{Memory, Storage};
use super::{Dues, Engine, VersionEpoch, records};
use crate::state::metadata::Volume;
use crate::state::usage::Meters;
use crate::store::Store;

/// Opens the machine of this node's replica of a partition, which must not be running. It blocks on
/// the store.
pub(crate) fn open(
    store: &Store,
    (meters, dues): (Meters, Dues),
    node: NodeId,
    volume: &Volume,
    slot: u32,
) -> io::Result<impl StateMachine + use<>> {
    let (shape, partition) = (&volume.settings.shape, volume.partition(slot));
    let storage = storage(shape.engine, store, partition, meters)?;
    let share = shape.layout.share(slot, volume.partitions());
    let version_epoch = VersionEpoch(volume.floor().0);
    KeyValueFsm::open(storage, ReplicaSpec { node, partition, share, version_epoch }, dues)
}

/// Opens a partition's storage on the given engine, and has it report its size to `meters`.
pub(super) fn storage(
    engine: Engine,
    store: &Store,
    partition: PartitionId,
    meters: Meters,
) -> io::Result<Box<dyn Storage>> {
    let meter = Box::new(move |applied| meters.record(partition, records::usage(applied)));
    Ok(match engine {
        Engine::Disk => Box::new(store.space(partition)?.metered(meter)),
        Engine::Memory => Box::new(Memory::new(meter)),
    })
}
