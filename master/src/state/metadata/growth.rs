//! The record of how a volume has split and merged, and of the [hand-overs](crate::state::kv::hand_over)
//! that are under way. A volume that has never done either, and has the default settings, has none.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use raftstore::PartitionId;
use raftstore_api::VolumeName;
use raftstore_api::limits::DEFAULT_SPLIT_BYTES;
use serde::{Deserialize, Serialize};

use super::{NodeList, View, Volume};
use crate::base::format::versioned;
use crate::state::kv::{HandOverId, Layout, Region, RouteTable, Transfer};

/// The size at which the cluster splits a volume's partitions. With 0 it splits and merges none by itself.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SplitBytes(pub(crate) u64);

impl Default for SplitBytes {
    fn default() -> Self {
        Self(DEFAULT_SPLIT_BYTES)
    }
}

/// What has become of a volume's partitions since it was created.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Growth {
    pub(crate) name: VolumeName,
    pub(crate) split_bytes: SplitBytes,
    /// The routes, from the first hand-over on.
    pub(crate) table: Option<RouteTable>,
    /// The partitions that splits have made, and that still exist.
    pub(crate) born: BTreeMap<PartitionId, Birth>,
    /// Those of the volume's first partitions that exist no more.
    pub(crate) gone: BTreeSet<PartitionId>,
    /// A partition is in at most one of these.
    pub(crate) hand_overs: Vec<HandOver>,
    /// The last hand-over that was called off, and why.
    pub(crate) setback: Option<(Transfer, String)>,
    /// The cluster's [count of recoveries](super::Cluster::recoveries) when the routes were last known to be right.
    pub(crate) checked_at: u16,
    /// The latest try at rebuilding the routes, and that count when it began.
    pub(crate) rebuilding: Option<(HandOverId, u16)>,
}

versioned!(Growth, "record of a volume's growth", 1);

/// How a partition was made by a split.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Birth {
    pub(crate) founders: NodeList,
    /// The cluster chose the split, and may therefore undo it.
    pub(crate) is_automatic: bool,
}

/// A split or a merge that is under way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HandOver {
    pub(crate) transfer: Transfer,
    pub(crate) is_merge: bool,
    /// The taker has activated the region, and the routes say so.
    pub(crate) is_routed: bool,
}

impl HandOver {
    /// The partition that the split makes, or that the merge ends.
    pub(crate) fn spare(&self) -> PartitionId {
        if self.is_merge { self.transfer.from } else { self.transfer.to }
    }

    /// Whether the routes lack that partition.
    pub(crate) fn has_unrouted_spare(&self) -> bool {
        self.is_merge == self.is_routed
    }
}

impl Growth {
    /// The volume's record, or the one that stands for none.
    pub(super) fn of(volume: &Volume) -> Self {
        volume.growth.as_deref().cloned().unwrap_or_else(|| {
            let (split_bytes, table, born, gone, hand_overs, setback, checked_at, rebuilding) =
                Default::default();
            let name = volume.settings.name.clone();
            Self {
                name,
                split_bytes,
                table,
                born,
                gone,
                hand_overs,
                setback,
                checked_at,
                rebuilding,
            }
        })
    }
}

impl Volume {
    pub(crate) fn table(&self) -> Option<&RouteTable> {
        self.growth.as_ref()?.table.as_ref()
    }

    /// The routes as a table, which a volume that has never handed over does not keep.
    pub(super) fn routes(&self) -> RouteTable {
        RouteTable { layout: self.layout().clone(), partitions: self.routed().collect() }
    }

    pub(crate) fn layout(&self) -> &Layout {
        self.table().map_or(&self.settings.shape.layout, |table| &table.layout)
    }

    /// How many partitions the routes have.
    pub(crate) fn partitions(&self) -> u32 {
        self.table().map_or(self.initial.partitions, |table| table.partitions.len() as u32)
    }

    /// The id of the partition at this position in the routes, counting from 0.
    pub(crate) fn partition(&self, slot: u32) -> PartitionId {
        self.table().map_or_else(|| self.initial.id(slot), |table| table.partitions[slot as usize])
    }

    /// The partitions that the routes have, in the order of their regions.
    pub(crate) fn routed(&self) -> impl Iterator<Item = PartitionId> + Clone {
        (0..self.partitions()).map(|slot| self.partition(slot))
    }

    pub(crate) fn slot(&self, id: PartitionId) -> Option<u32> {
        self.routed().position(|routed| routed == id).map(|slot| slot as u32)
    }

    pub(crate) fn region(&self, slot: u32) -> Region {
        self.layout().region(slot, self.partitions())
    }

    /// The volume as it will be once the metadata has heard of a hand-over, if that can come next.
    pub(crate) fn after(&self, transfer: &Transfer) -> Option<Self> {
        let growth = Growth { table: Some(self.routes().after(transfer)?), ..Growth::of(self) };
        Some(Self { growth: Some(growth.into()), ..self.clone() })
    }

    /// The ids of all the partitions that exist, routed or not, as runs in ascending order.
    pub(crate) fn id_runs(&self) -> Vec<Range<PartitionId>> {
        let (first, next) = (self.initial.id_range(), |id: PartitionId| PartitionId(id.0 + 1));
        let Some(growth) = &self.growth else { return vec![first] };
        let starts = [first.start].into_iter().chain(growth.gone.iter().copied().map(next));
        let kept = starts
            .zip(growth.gone.iter().copied().chain([first.end]))
            .map(|(start, end)| start..end);
        kept.chain(growth.born.keys().map(|&id| id..next(id)))
            .filter(|run| !run.is_empty())
            .collect()
    }

    pub(crate) fn birth(&self, id: PartitionId) -> Option<&Birth> {
        self.growth.as_ref()?.born.get(&id)
    }

    pub(crate) fn split_bytes(&self) -> SplitBytes {
        self.growth.as_ref().map(|growth| growth.split_bytes).unwrap_or_default()
    }

    pub(crate) fn hand_overs(&self) -> &[HandOver] {
        self.growth.as_ref().map_or(&[], |growth| &growth.hand_overs)
    }

    pub(crate) fn is_handing_over(&self, id: PartitionId) -> bool {
        self.hand_overs().iter().any(|it| it.transfer.from == id || it.transfer.to == id)
    }
}

impl View {
    /// Whether a recovery may have left the volume's routes and its partitions at odds. A recovery of the
    /// metadata group may even have lost every record of a hand-over.
    pub(crate) fn doubts_routes(&self, volume: &Volume) -> bool {
        let checked_at = volume.growth.as_ref().map_or(0, |growth| growth.checked_at);
        self.cluster.as_ref().is_some_and(|cluster| cluster.recoveries() > checked_at)
            && (volume.table().is_some() || self.revision().recoveries() > 0)
    }
}
