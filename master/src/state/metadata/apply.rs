//! Applies each [`Change`] to the records.
//!
//! There is no rollback. Every check comes before a command's first write, so that a command which is
//! refused leaves no trace.

mod access;
mod growth;

use std::collections::BTreeSet;

use itertools::Itertools;
use raftstore::NodeId;
use raftstore_api::VolumeName;

use super::numbering::{CREATION_RESERVATION, HIGHEST_FLOOR};
use super::records::Records;
use super::{
    Arrival, BackupId, Change, Cluster, Creation, FIRST_DATA_PARTITION, FIRST_RESERVATION, Growth,
    NodeList, NodeRecord, Numbering, Outcome, Placed, Placement, PlacementChange, Refusal,
    Restoration, RetiredVolume, Revision, SplitBytes, Volume, VolumeId, VolumeLimits, majority,
};
use crate::base::timestamp::Timestamp;
use crate::state::kv::{NumberBound, RouteEpoch};

/// The context of one command while it is being applied.
struct Edit<'a> {
    records: &'a mut Records,
    /// A working copy of the cluster's record, which is stored last, if the command succeeds. Its
    /// revision is already that of the command.
    cluster: Cluster,
    now: Timestamp,
}

/// Applies one command. `revision` and `now` come from its log entry, so all replicas agree on them.
pub(super) fn apply(
    records: &mut Records,
    change: Change,
    revision: Revision,
    now: Timestamp,
) -> Outcome {
    let cluster = match (&records.view.cluster, &change) {
        (Some(_), Change::Found { .. }) => return Ok(()),
        (Some(cluster), _) => Cluster { revision, ..cluster.clone() },
        (None, Change::Found { name, uuid, .. }) => Cluster {
            name: name.clone(),
            uuid: *uuid,
            created: now,
            revision,
            nodes_revision: revision,
            is_frozen: false,
            next_volume: VolumeId(1),
            next_partition: FIRST_DATA_PARTITION,
            lost: NodeList::default(),
        },
        (None, _) => return Err(Refusal::NotFounded),
    };
    let mut edit = Edit { records, cluster, now };
    edit.make(change)?;
    edit.records.put(edit.cluster);
    Ok(())
}

/// Refuses a command that a concurrent change has superseded: its proposer saw another value.
fn expect<T: PartialEq>(expected: T, found: T) -> Outcome {
    if expected == found { Ok(()) } else { Err(Refusal::Superseded) }
}

fn check_nodes(nodes: &[NodeId]) -> Outcome {
    if !nodes.is_empty() && nodes.iter().all_unique() { Ok(()) } else { Err(Refusal::BadPlacement) }
}

impl Edit<'_> {
    fn make(&mut self, change: Change) -> Outcome {
        // These commands were decided on the nodes' records, so they are stale once any of those
        // changes.
        if let Change::SetNodes { nodes_revision, .. }
        | Change::CreateVolume(Creation { nodes_revision, .. }, _)
        | Change::CreateVolumeV1(Creation { nodes_revision, .. })
        | Change::BeginRestore { creation: Creation { nodes_revision, .. }, .. }
        | Change::BeginRestoreV1(Creation { nodes_revision, .. }, _)
        | Change::UpdateVolume { nodes_revision, .. }
        | Change::Place { nodes_revision, .. } = &change
        {
            expect(*nodes_revision, self.cluster.nodes_revision)?;
        }
        match change {
            Change::Found { nodes, .. } | Change::SetNodes { nodes, .. } => self.set_nodes(nodes),
            Change::SetFrozen(is_frozen) => self.cluster.is_frozen = is_frozen,
            Change::CreateVolumeV1(creation) => self.create_volume(creation, None, 0)?,
            Change::CreateVolume(creation, split_bytes) => {
                let (name, floor) = (creation.settings.name.clone(), self.floor_for(&creation));
                self.create_volume(creation, floor, CREATION_RESERVATION)?;
                self.begin_growth(&name, split_bytes);
            }
            Change::Grow(volume, change) => self.grow(volume, change)?,
            Change::UpdateVolume { name, revision, limits, unpin, .. } => {
                self.update_volume(&name, revision, limits, unpin)?;
            }
            Change::DeleteVolumeV1(id) => self.delete_volume(id)?,
            Change::DeleteVolume(id) => {
                self.write_off_numbers(id)?;
                self.delete_volume(id)?;
            }
            Change::ReserveNumbers { volume, ceiling } => self.reserve_numbers(volume, ceiling)?,
            Change::Released { node, volumes } => self.release(&volumes, |holder| holder == node),
            Change::Place { orders, .. } => self.place(orders)?,
            Change::Arrived(arrivals) => arrivals.into_iter().for_each(|one| self.arrive(one)),
            Change::CreateUser(profile) => self.create_user(profile)?,
            Change::DeleteUser(id) => self.delete_user(&id)?,
            Change::UpdateUser(id, update) => self.update_user(&id, update)?,
            Change::SetOwner { volume, revision, owner } => {
                self.set_owner(volume, revision, owner)?
            }
            Change::SetGrants { volume, grants } => self.set_grants(volume, grants)?,
            Change::SetRateLimit(limit) => self.records.put(limit),
            Change::RemoveRateLimit { route } => {
                if let Some(limit) = self.records.view.rate_limits.get(&route).cloned() {
                    self.records.remove(&limit);
                }
            }
            Change::BeginRestoreV1(creation, backup) => {
                self.begin_restore(creation, backup, None)?
            }
            Change::BeginRestore { creation, backup, floor, split_bytes } => {
                let (name, floor) =
                    (creation.settings.name.clone(), self.floor_for(&creation).max(Some(floor)));
                self.begin_restore(creation, backup, floor)?;
                self.begin_growth(&name, split_bytes);
            }
            Change::WriteOff(lost) => {
                self.cluster.lost = self.cluster.lost.iter().chain(&*lost).copied().collect();
            }
            Change::FinishRestore(volumes) => self.finish_restore(&volumes)?,
        }
        Ok(())
    }

    fn set_nodes(&mut self, nodes: Vec<NodeRecord>) {
        nodes.into_iter().for_each(|node| self.records.put(node));
        self.cluster.nodes_revision = self.cluster.revision;
        // An incarnation that has ended no longer counts as a holder of any deleted volume.
        let view = self.records.view.clone();
        self.release(&view.retired.keys().copied().collect_vec(), |node| view.has_ended(node));
    }

    fn floor_for(&self, creation: &Creation) -> Option<NumberBound> {
        self.records.view.floor_for(&creation.settings.name, &self.cluster, self.now)
    }

    /// Creates a volume whose numbers start above `floor`, with the first `reserved` of them reserved.
    /// With no floor, the volume counts within the epoch that its settings name.
    fn create_volume(
        &mut self,
        creation: Creation,
        floor: Option<NumberBound>,
        reserved: u64,
    ) -> Outcome {
        let Creation { mut settings, limits, initial, owner, .. } = creation;
        // The volume may replace one whose record a recovery has lost, so each recovery raises its
        // epoch.
        let epoch = &mut settings.shape.version_epoch;
        epoch.0 = epoch.0.saturating_add(self.cluster.revision.recoveries());
        let view = &self.records.view;
        if view.volumes.contains_key(&settings.name) {
            return Err(Refusal::DuplicateVolume);
        }
        if let Some(retired) = view.retired.values().find(|old| old.name == settings.name) {
            return Err(Refusal::NameRetired(retired.holders.clone()));
        }
        expect(initial.first, self.cluster.next_partition)?;
        if initial.partitions == 0 || initial.pattern.is_empty() {
            return Err(Refusal::BadPlacement);
        }
        initial.pattern.iter().try_for_each(|founders| check_nodes(founders))?;
        if floor > Some(HIGHEST_FLOOR) {
            return Err(Refusal::NoNumbersLeft(settings.name));
        }
        if !view.users.contains_key(&owner.id) {
            self.create_user(owner)?;
        }
        let Cluster { next_volume: id, revision, .. } = self.cluster;
        self.cluster.next_volume = VolumeId(id.0 + 1);
        self.cluster.next_partition = initial.id_range().end;
        if let Some(floor) = floor {
            let (name, ceiling) = (settings.name.clone(), floor.plus(reserved));
            let recoveries = self.cluster.recoveries();
            self.records.put(Numbering { name, volume: id, floor, ceiling, recoveries });
        }
        let (created, route_epoch, own_floor) = (self.now, RouteEpoch::FIRST, floor);
        self.records.put(Volume {
            id,
            created,
            revision,
            settings,
            limits,
            route_epoch,
            initial,
            own_floor,
            growth: None,
        });
        Ok(())
    }

    /// Gives a new volume a record of its growth, unless that would say nothing.
    fn begin_growth(&mut self, name: &VolumeName, split_bytes: SplitBytes) {
        let plain = Growth::of(&self.records.view.volumes[name]);
        let growth = Growth { split_bytes, checked_at: self.cluster.recoveries(), ..plain.clone() };
        if growth != plain {
            self.records.put(growth);
        }
    }

    fn reserve_numbers(&mut self, id: VolumeId, ceiling: NumberBound) -> Outcome {
        let view = self.records.view.clone();
        let volume = view.volume(id).ok_or(Refusal::NoVolume)?;
        if let Some(numbering) = view.numbering(volume).filter(|it| it.ceiling < ceiling) {
            self.records.put(Numbering { ceiling, ..numbering.clone() });
        }
        Ok(())
    }

    /// Gives a volume that is about to be deleted a [`Numbering`], if it has none, so that the next
    /// volume of its name can start above it.
    fn write_off_numbers(&mut self, id: VolumeId) -> Outcome {
        let view = self.records.view.clone();
        let volume = view.volume(id).ok_or(Refusal::NoVolume)?;
        if view.numbering(volume).is_none() {
            self.records.put(Numbering::of_whole_epochs(volume, &self.cluster));
        }
        Ok(())
    }

    fn begin_restore(
        &mut self,
        creation: Creation,
        backup: BackupId,
        floor: Option<NumberBound>,
    ) -> Outcome {
        let name = creation.settings.name.clone();
        self.create_volume(creation, floor, FIRST_RESERVATION)?;
        let created = &self.records.view.volumes[&name];
        let (volume, epoch) = (created.id, created.settings.shape.version_epoch);
        self.records.put(Restoration { name, volume, epoch, awaits: Some(backup) });
        Ok(())
    }

    fn finish_restore(&mut self, volumes: &[VolumeId]) -> Outcome {
        let (view, ids) = (self.records.view.clone(), BTreeSet::from_iter(volumes));
        let found = view.volumes.values().filter(|volume| ids.contains(&volume.id));
        if found.count() < ids.len() {
            return Err(Refusal::NoVolume);
        }
        for last in view.restorations.values().filter(|last| ids.contains(&last.volume)) {
            self.records.put(Restoration { awaits: None, ..last.clone() });
        }
        Ok(())
    }

    fn update_volume(
        &mut self,
        name: &VolumeName,
        expected: Revision,
        limits: VolumeLimits,
        unpin: bool,
    ) -> Outcome {
        let (view, revision) = (self.records.view.clone(), self.cluster.revision);
        let volume = view.volumes.get(name).ok_or(Refusal::NoVolume)?;
        expect(expected, volume.revision)?;
        if unpin {
            for pinned in view.placements_of(volume).filter(|placement| placement.is_pinned) {
                self.records.put(Placement { revision, is_pinned: false, ..pinned.clone() });
            }
        }
        self.records.put(Volume { revision, limits, ..Volume::clone(volume) });
        Ok(())
    }

    /// Removes a volume with its placements and grants. A [`RetiredVolume`] holds its name for as long
    /// as its replicas could still serve.
    fn delete_volume(&mut self, id: VolumeId) -> Outcome {
        let view = self.records.view.clone();
        let volume = view.volume(id).ok_or(Refusal::NoVolume)?;
        let partitions = view.all_partitions_of(volume);
        let holders: NodeList = partitions.clone().flat_map(Placed::involved).copied().collect();
        let quorums = partitions.flat_map(Placed::voter_sets).map(|nodes| majority(nodes.len()));
        self.retire(RetiredVolume {
            id,
            name: volume.settings.name.clone(),
            holders: holders.iter().copied().filter(|&node| !view.has_ended(node)).collect(),
            quorum: quorums.min().unwrap_or(1) as u8,
        });
        for placement in view.placements_of(volume) {
            self.records.remove(placement);
        }
        volume.growth.iter().for_each(|growth| self.records.remove(&**growth));
        for grant in view.grants().filter(|grant| grant.volume == volume.settings.name) {
            self.records.remove(grant);
        }
        self.records.remove(&**volume);
        Ok(())
    }

    /// Removes the nodes that `is_released` accepts from the holders of these deleted volumes.
    fn release(&mut self, volumes: &[VolumeId], is_released: impl Fn(NodeId) -> bool) {
        for id in volumes {
            if let Some(mut retired) = self.records.view.retired.get(id).cloned() {
                retired.holders.0.retain(|&holder| !is_released(holder));
                self.retire(retired);
            }
        }
    }

    /// Stores a deleted volume's record while its holders could still form a quorum. After that it
    /// removes the record, which frees the name.
    fn retire(&mut self, retired: RetiredVolume) {
        if retired.can_serve() { self.records.put(retired) } else { self.records.remove(&retired) }
    }

    fn place(&mut self, orders: Vec<PlacementChange>) -> Outcome {
        let placements = orders.into_iter().map(|order| {
            let placed = self.records.view.partition(order.partition).ok_or(Refusal::Superseded)?;
            expect(order.revision, placed.revision())?;
            check_nodes(&order.nodes)?;
            Ok(placed.moved_to(order.nodes, order.is_pinned, self.cluster.revision))
        });
        let placements: Vec<_> = placements.collect::<Result<_, Refusal>>()?;
        placements.into_iter().for_each(|placement| self.records.put(placement));
        Ok(())
    }

    /// Ends a partition's pending move, unless the partition has been placed again meanwhile.
    fn arrive(&mut self, arrival: Arrival) {
        let placement = self.records.view.placements.get(&arrival.partition);
        if let Some(reached) = placement.filter(|found| found.revision == arrival.revision) {
            let revision = self.cluster.revision;
            self.records.put(Placement { revision, pending_move: None, ..reached.clone() });
        }
    }
}
