//! Builds the state machine for a replica of a volume's partition.

use std::io;

use raftstore::{NodeId, PartitionId, StateMachine};

use super::machine::{KeyValueFsm, ReplicaSpec};
use super::memory::Memory;
use super::storage::Storage;
use super::{Dues, Engine, VersionEpoch, records};
use crate::state::metadata::Placed;
use crate::state::usage::Meters;
use crate::store::Store;

/// Opens the machine of this node's replica of a partition, which must not be running. It blocks on
/// the store.
pub(crate) fn open(
    store: &Store,
    (meters, dues): (Meters, Dues),
    node: NodeId,
    placed: Placed,
) -> io::Result<impl StateMachine + use<>> {
    let (shape, partition) = (&placed.volume.settings.shape, placed.id());
    let storage = storage(shape.engine, store, partition, meters.clone())?;
    let (scheme, first_region) = (shape.layout.scheme(), placed.first_region());
    let version_epoch = VersionEpoch(placed.volume.floor().0);
    let place = ReplicaSpec { node, partition, scheme, first_region, version_epoch };
    KeyValueFsm::open(storage, place, (meters, dues))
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
