//! The metadata group's state machine, which records the cluster's nodes, volumes, placements, users
//! and rate limits. Every node has a replica of it.
//!
//! A change passes through these files:
//!
//! 1. A higher layer reads the current [`View`], decides on a [`Change`] ([`protocol`]), and proposes
//!    it.
//! 2. Once it has committed, [`machine`] decodes it and [`apply`] checks it. A change that was decided
//!    on records which have changed since is refused, and its proposer decides again.
//! 3. [`records`] writes each changed record to the store and to a copy of the view.
//! 4. [`machine`] publishes that view. Readers work on the immutable view, not on the state machine.
//!
//! [`reports`] is the one part that is not replicated: the leader keeps the nodes' reports in memory.
//! Each remaining file defines one kind of record.
//!
//! The folder imports `store` and `base`, and types from `kv`, `planner` and `usage`. The machine may
//! block on the store. Applying a command reads no clock, and takes the time from the log entry.
//! Queries read the clock, to tell the age of reports.

mod apply;
mod cluster;
mod grants;
mod growth;
mod machine;
mod reports;

mod nodes;
mod numbering;
mod placement;
mod protocol;
mod records;

mod restoration;
#[cfg(test)]
pub(crate) mod tests;
mod users;
mod view;
mod volumes;

use itertools::Itertools;
use raftstore::{NodeId, PartitionId};

pub(crate) use cluster::{Cluster, RateLimit, Revision};
pub(crate) use grants::Grant;
pub(crate) use growth::{Birth, Growth, HandOver, SplitBytes};
pub(crate) use machine::MetadataFsm;
pub(crate) use reports::{Answer, Gauges, Question, REPORT_INTERVAL, Report, Summary};

pub(crate) use nodes::{NodeRecord, Stage, first_incarnation, number_of};
pub(crate) use numbering::{ClockLine, FIRST_RESERVATION, Numbering};
pub(crate) use placement::{
    InitialPlacement, NodeList, Placed, Placement, are_same_nodes, majority,
};
pub(crate) use protocol::{
    Arrival, Change, Creation, GrowthChange, Outcome, PlacementChange, Refusal,
};

pub(crate) use restoration::{BackupId, Restoration};
pub(crate) use users::{Profile, ProfileUpdate, User, UserKind};
pub(crate) use view::{Deleted, View};
pub(crate) use volumes::{RetiredVolume, Volume, VolumeId, VolumeLimits, VolumeSettings};

pub(crate) const METADATA_PARTITION: PartitionId = PartitionId(1);
/// The id of the first partition of the first volume.
pub(crate) const FIRST_DATA_PARTITION: PartitionId = PartitionId(2);
pub(crate) const MAX_REPLICAS_PER_NODE: u32 = 120_000;

/// Lists nodes for a message, by the numbers that an operator knows them by.
pub(crate) fn numbers(nodes: &[NodeId]) -> String {
    nodes.iter().map(|&node| number_of(node)).sorted().join(", ")
}
