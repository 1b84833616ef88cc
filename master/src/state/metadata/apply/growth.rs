//! Applies the commands that split and merge a volume's partitions, and those that rebuild its routes.

use std::collections::HashSet;

use raftstore::PartitionId;

use super::{Edit, check_nodes, expect};
use crate::state::kv::{HandOverId, Region, RouteEpoch, RouteTable, Transfer};
use crate::state::metadata::{
    Birth, Growth, GrowthChange, HandOver, Outcome, Refusal, Volume, VolumeId,
};

impl Edit<'_> {
    pub(super) fn grow(&mut self, id: VolumeId, change: GrowthChange) -> Outcome {
        let view = self.records.view.clone();
        let volume = view.volume(id).ok_or(Refusal::NoVolume)?;
        let (mut growth, new_id) = (Growth::of(volume), self.cluster.revision.hand_over_id());
        let position = |id| {
            let found = volume.hand_overs().iter().position(|it| it.transfer.id == id);
            found.ok_or(Refusal::Superseded)
        };
        match change {
            GrowthChange::SetSplitBytes(split_bytes) => growth.split_bytes = split_bytes,
            GrowthChange::BeginRebuild => {
                // A late one would put old routes in the place of those of later hand-overs.
                expect(true, view.doubts_routes(volume))?;
                growth.rebuilding = Some((new_id, self.cluster.recoveries()));
            }
            GrowthChange::EndRebuild(id, table) => {
                self.end_rebuild(volume, &mut growth, id, table)?
            }
            _ if view.doubts_routes(volume) => return Err(Refusal::Superseded),
            GrowthChange::Split { from, region, birth } => {
                let to = self.cluster.next_partition;
                self.begin(
                    volume,
                    &mut growth,
                    Transfer { id: new_id, from, to, region },
                    Some(birth),
                )?;
            }
            GrowthChange::Merge { from, to } => {
                let region =
                    volume.slot(from).map_or(Region::new("", None), |slot| volume.region(slot));
                self.begin(volume, &mut growth, Transfer { id: new_id, from, to, region }, None)?;
            }
            GrowthChange::Route(id) => {
                let hand_over = &mut growth.hand_overs[position(id)?];
                if !std::mem::replace(&mut hand_over.is_routed, true) {
                    let table = volume.routes().after(&hand_over.transfer);
                    growth.table = Some(table.ok_or(Refusal::Superseded)?);
                    let route_epoch = RouteEpoch(volume.route_epoch.0 + 1);
                    self.records.put(Volume { route_epoch, ..Volume::clone(volume) });
                }
            }
            GrowthChange::End(id, reason) => {
                let ended = growth.hand_overs.remove(position(id)?);
                if ended.has_unrouted_spare() {
                    self.delete_partition(&mut growth, ended.spare());
                }
                if !ended.is_routed {
                    growth.setback = Some((ended.transfer, reason));
                }
            }
        }
        self.records.put(growth);
        Ok(())
    }

    /// Records a hand-over. With a `birth` it is a split.
    fn begin(
        &mut self,
        volume: &Volume,
        growth: &mut Growth,
        transfer: Transfer,
        birth: Option<Birth>,
    ) -> Outcome {
        let table = volume.routes();
        let after = table.after(&transfer).ok_or(Refusal::Superseded)?;
        expect(birth.is_some(), after.partitions.len() > table.partitions.len())?;
        expect(
            false,
            volume.is_handing_over(transfer.from) || volume.is_handing_over(transfer.to),
        )?;
        let is_merge = birth.is_none();
        if let Some(birth) = birth {
            check_nodes(&birth.founders)?;
            growth.born.insert(transfer.to, birth);
            self.cluster.next_partition = PartitionId(transfer.to.0 + 1);
        }
        growth.hand_overs.push(HandOver { transfer, is_merge, is_routed: false });
        (growth.table, growth.checked_at) = (Some(table), self.cluster.recoveries());
        Ok(())
    }

    fn end_rebuild(
        &mut self,
        volume: &Volume,
        growth: &mut Growth,
        id: HandOverId,
        table: RouteTable,
    ) -> Outcome {
        let begun = growth.rebuilding.take().filter(|&(latest, _)| latest == id);
        growth.checked_at = begun.ok_or(Refusal::Superseded)?.1;
        if growth.table.is_some() || !table.partitions.iter().copied().eq(volume.routed()) {
            let staying: HashSet<_> = table.partitions.iter().collect();
            let view = self.records.view.clone();
            for dropped in view.all_partitions_of(volume).filter(|it| !staying.contains(&it.id())) {
                self.delete_partition(growth, dropped.id());
            }
            (growth.table, growth.hand_overs) = (Some(table), Vec::new());
        }
        Ok(())
    }

    fn delete_partition(&mut self, growth: &mut Growth, id: PartitionId) {
        if growth.born.remove(&id).is_none() {
            growth.gone.insert(id);
        }
        if let Some(placement) = self.records.view.placements.get(&id).cloned() {
            self.records.remove(&placement);
        }
    }
}
