//! The metadata in memory, as of one point in the group's log.
//!
//! A view may be out of date, but it is always consistent. Ids are never reused, so what a view shows
//! as deleted stays deleted; about ids that were given out later it says nothing. Views share
//! structure, so a new one costs only what has changed.

use std::ops::Range;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use itertools::Itertools;
use raftstore::{NodeId, PartitionId};
use raftstore_api::{AccessKey, NodeNumber, UserId, VolumeName};

use super::{
    Cluster, FIRST_DATA_PARTITION, Grant, NodeRecord, Numbering, Placed, Placement, RateLimit,
    Restoration, RetiredVolume, Revision, Stage, User, Volume, VolumeId, majority, number_of,
};
use crate::state::planner::{Health, NodeInfo};

/// All the metadata's records, with indexes over them. A view never changes once it is published.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct View {
    /// `None` until the cluster is founded.
    pub(crate) cluster: Option<Cluster>,
    /// The latest incarnation of every node number that has ever been used.
    pub(crate) nodes: OrdMap<NodeNumber, NodeRecord>,
    pub(crate) volumes: OrdMap<VolumeName, Arc<Volume>>,
    pub(super) volumes_by_first_partition: OrdMap<PartitionId, Arc<Volume>>,
    /// The volume of each partition that a split has made.
    pub(super) born: OrdMap<PartitionId, VolumeName>,
    pub(crate) retired: OrdMap<VolumeId, RetiredVolume>,
    /// The placements that have replaced an initial placement.
    pub(super) placements: OrdMap<PartitionId, Placement>,
    /// The partitions that have a pending move.
    pub(crate) moving: OrdSet<PartitionId>,
    pub(crate) users: OrdMap<UserId, User>,
    pub(super) users_by_key: OrdMap<AccessKey, UserId>,
    pub(super) grants: OrdMap<UserId, OrdMap<VolumeName, Grant>>,
    pub(crate) rate_limits: OrdMap<String, RateLimit>,
    pub(crate) restorations: OrdMap<VolumeName, Restoration>,
    pub(crate) numberings: OrdMap<VolumeName, Numbering>,
}

impl View {
    /// The revision of the last command that changed the view. A later view has a higher revision.
    pub(crate) fn revision(&self) -> Revision {
        self.cluster.as_ref().map_or_else(Revision::default, |cluster| cluster.revision)
    }

    /// The revision of the nodes' records.
    pub(crate) fn nodes_revision(&self) -> Revision {
        self.cluster.as_ref().map_or_else(Revision::default, |cluster| cluster.nodes_revision)
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| cluster.is_frozen)
    }

    /// The incarnations that recoveries have given up.
    pub(crate) fn lost_nodes(&self) -> &[NodeId] {
        self.cluster.as_ref().map_or(&[], |cluster| &cluster.lost)
    }

    pub(crate) fn next_partition(&self) -> PartitionId {
        self.cluster.as_ref().map_or(FIRST_DATA_PARTITION, |cluster| cluster.next_partition)
    }

    /// The nodes that an operator is shown: all but the removed.
    pub(crate) fn listed(&self) -> impl Iterator<Item = &NodeRecord> {
        self.nodes.values().filter(|node| node.stage != Stage::Removed)
    }

    /// The nodes that have joined, and have not left.
    pub(crate) fn members(&self) -> impl Iterator<Item = &NodeRecord> {
        self.nodes.values().filter(|node| node.takes_part())
    }

    pub(crate) fn member(&self, id: NodeId) -> Option<&NodeRecord> {
        self.nodes.get(&number_of(id)).filter(|node| node.id == id && node.takes_part())
    }

    pub(crate) fn is_up(&self, id: NodeId) -> bool {
        self.member(id).is_some_and(|node| node.health == Health::Up)
    }

    /// Whether most of a partition's nodes are up.
    pub(crate) fn has_quorum_up(&self, placed: Placed) -> bool {
        placed.nodes().iter().filter(|&&node| self.is_up(node)).count()
            >= majority(placed.nodes().len())
    }

    /// Whether this incarnation of a node has been removed or replaced. That is never undone, so a
    /// `true` from an old view can be trusted.
    pub(crate) fn has_ended(&self, id: NodeId) -> bool {
        let latest = self.nodes.get(&number_of(id));
        latest.is_some_and(|node| node.id > id || (node.id == id && node.stage == Stage::Removed))
    }

    pub(crate) fn node_infos(&self) -> Vec<NodeInfo<'_>> {
        self.members().map(NodeRecord::info).collect()
    }

    /// A node's `host:port`. For no node it is the empty string, as in CubeFS's API.
    pub(crate) fn address(&self, node: Option<NodeId>) -> &str {
        let record = node.and_then(|node| self.nodes.get(&number_of(node)));
        record.map_or("", |record| record.address.as_str())
    }

    pub(crate) fn user_with(&self, key: &AccessKey) -> Option<&User> {
        self.users.get(self.users_by_key.get(key)?)
    }

    pub(crate) fn volume(&self, id: VolumeId) -> Option<&Arc<Volume>> {
        self.volumes.values().find(|volume| volume.id == id)
    }

    pub(crate) fn volumes_of(&self, owner: &UserId) -> impl Iterator<Item = &Arc<Volume>> {
        self.volumes.values().filter(move |volume| volume.settings.owner == *owner)
    }

    /// One of the volume's partitions, with its placement.
    pub(crate) fn placed<'a>(&'a self, volume: &'a Volume, id: PartitionId) -> Placed<'a> {
        Placed { volume, id, placement: self.placements.get(&id) }
    }

    pub(crate) fn partition(&self, id: PartitionId) -> Option<Placed<'_>> {
        if let Some(name) = self.born.get(&id) {
            return Some(self.placed(self.volumes.get(name)?, id));
        }
        let (_, volume) = self.volumes_by_first_partition.get_prev(&id)?;
        let is_gone = volume.growth.as_ref().is_some_and(|growth| growth.gone.contains(&id));
        (volume.initial.id_range().contains(&id) && !is_gone).then(|| self.placed(volume, id))
    }

    /// The partitions that the volume's routes have, in the order of their regions.
    pub(crate) fn partitions_of<'a>(
        &'a self,
        volume: &'a Volume,
    ) -> impl Iterator<Item = Placed<'a>> + Clone {
        volume.routed().map(move |id| self.placed(volume, id))
    }

    /// Those, and the ones that a hand-over has yet to route or to delete, in order of id.
    pub(crate) fn all_partitions_of<'a>(
        &'a self,
        volume: &'a Volume,
    ) -> impl Iterator<Item = Placed<'a>> + Clone {
        let ids = volume.id_runs().into_iter().flat_map(|run| run.start.0..run.end.0);
        ids.map(move |id| self.placed(volume, PartitionId(id)))
    }

    pub(super) fn placements_of(&self, volume: &Volume) -> impl Iterator<Item = &Placement> {
        volume.id_runs().into_iter().flat_map(|run| self.placements.range(run).map(|(_, it)| it))
    }

    /// All the volumes, the oldest first.
    pub(crate) fn volumes_by_age(&self) -> Vec<&Volume> {
        self.volumes_by_first_partition.values().map(|volume| &**volume).collect()
    }

    /// Every partition that exists, volume by volume.
    pub(crate) fn partitions(&self) -> impl Iterator<Item = Placed<'_>> + Clone {
        self.volumes_by_age().into_iter().flat_map(|volume| self.all_partitions_of(volume))
    }

    /// The ids of the partitions that have been deleted: the gaps between those that exist.
    pub(crate) fn deleted_partitions(&self) -> Deleted {
        let runs = self.volumes.values().flat_map(|volume| volume.id_runs());
        let runs = runs.sorted_by_key(|ids| ids.start).collect_vec();
        let live = || runs.iter();
        let starts = [FIRST_DATA_PARTITION].into_iter().chain(live().map(|ids| ids.end));
        let ends = live().map(|ids| ids.start).chain([self.next_partition()]);
        Deleted(
            starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect(),
        )
    }
}

/// The ids of deleted partitions, as ranges in ascending order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Deleted(pub(crate) Vec<Range<PartitionId>>);

impl Deleted {
    pub(crate) fn contains(&self, id: PartitionId) -> bool {
        self.0.get(self.0.partition_point(|ids| ids.end <= id)).is_some_and(|ids| ids.contains(&id))
    }
}
