//! The metadata group: the cluster's nodes, volumes, placements, users and limits, on every node.

mod apply;
mod cluster;
mod grants;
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
pub(crate) use machine::MetadataFsm;
pub(crate) use reports::{Answer, Gauges, Question, REPORT_INTERVAL, Report, Summary};

pub(crate) use nodes::{NodeRecord, Stage, first_incarnation, number_of};
pub(crate) use numbering::{ClockLine, FIRST_RESERVATION, Numbering};
pub(crate) use placement::{
    InitialPlacement, NodeList, Placed, Placement, are_same_nodes, majority,
};
pub(crate) use protocol::{Arrival, Change, Creation, Order, Outcome, Refusal};

pub(crate) use restoration::{BackupId, Restoration};
pub(crate) use users::{Profile, ProfileUpdate, User, UserKind};
pub(crate) use view::{Deleted, View};
pub(crate) use volumes::{RetiredVolume, Volume, VolumeId, VolumeLimits, VolumeSettings};

pub(crate) const METADATA_PARTITION: PartitionId = PartitionId(1);
pub(crate) const FIRST_DATA_PARTITION: PartitionId = PartitionId(2);
pub(crate) const MAX_REPLICAS_PER_NODE: u32 = 120_000;

/// Nodes as an operator knows them, for a message.
pub(crate) fn numbers(nodes: &[NodeId]) -> String {
    nodes.iter().map(|&node| number_of(node)).sorted().join(", ")
}
