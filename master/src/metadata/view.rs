//! The metadata in memory, as of one point in the group's log.
//!
//! A view may be behind, but it is always whole. Ids are never reused, so what it says is deleted
//! stays deleted, and of later ids it says nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use raftstore::{Index, NodeId, PartitionId};

use super::{
    Cluster, FIRST_DATA_PARTITION, NodeRecord, RetiredVolume, Volume, VolumeId, VolumeName,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct View {
    /// `None` until the cluster is founded.
    pub(crate) cluster: Option<Cluster>,
    pub(crate) nodes: BTreeMap<NodeId, NodeRecord>,
    pub(crate) volumes: BTreeMap<VolumeName, Arc<Volume>>,
    pub(crate) retired: BTreeMap<VolumeId, RetiredVolume>,
}

impl View {
    /// Orders views: a later one has a higher revision.
    pub(crate) fn revision(&self) -> Index {
        self.cluster.as_ref().map_or(Index(0), |cluster| cluster.changed_at)
    }

    /// A node's `host:port`, or CubeFS's empty string for none.
    pub(crate) fn address(&self, node: Option<NodeId>) -> &str {
        node.and_then(|node| self.nodes.get(&node)).map_or("", |record| &record.address)
    }

    /// The ids that were given to volumes since deleted.
    pub(crate) fn deleted_partitions(&self) -> Deleted {
        let next =
            self.cluster.as_ref().map_or(FIRST_DATA_PARTITION, |cluster| cluster.next_partition);
        let mut live: Vec<_> =
            self.volumes.values().map(|volume| volume.birth.id_range()).collect();
        live.sort_unstable_by_key(|ids| ids.start);
        let starts = [FIRST_DATA_PARTITION].into_iter().chain(live.iter().map(|ids| ids.end));
        let ends = live.iter().map(|ids| ids.start).chain([next]);
        Deleted(
            starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect(),
        )
    }
}

/// Runs of partition ids, in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Deleted(pub(crate) Vec<Range<PartitionId>>);

impl Deleted {
    pub(crate) fn contains(&self, id: PartitionId) -> bool {
        self.0.get(self.0.partition_point(|ids| ids.end <= id)).is_some_and(|ids| ids.contains(&id))
    }
}
