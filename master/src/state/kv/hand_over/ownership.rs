//! A partition's record of what it owns. This replicated state alone decides which requests it serves, so at
//! most one partition serves a key at any instant.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Cursor, HandOverId, Standing, Tenure, Transfer};
use crate::base::format::versioned;
use crate::state::kv::Region;

// A giver that is slowed takes writes to the region for the first part of each cycle of its clock. This decides
// what commands do, so all replicas must agree on it.
const SLOWED_CYCLE_MS: u128 = 300;
const SLOWED_OPEN_MS: u128 = 100;

/// A partition that has never heard of a hand-over stores no such record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ownership {
    pub(crate) region: Region,
    activated: Option<HandOverId>,
    /// The partition counts versions as after at least so many recoveries.
    pub(crate) recoveries: u8,
    /// The highest id that it has heard of. Steps with a lower one are stale.
    latest: HandOverId,
    role: Role,
    /// The last hand-over that it has completed.
    completed: Option<Transfer>,
    /// If it may store records that it does not own, how far they have been swept away.
    pub(crate) litter: Option<Cursor>,
}

versioned!(Ownership, "record of what a partition owns", 1);

/// What a partition does in the latest hand-over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Role {
    /// That hand-over has ended here.
    Idle,
    Slowed(Transfer),
    Draining(Transfer),
    Frozen(Transfer),
    /// It takes parcels from this driver, of this group or a later one.
    Taking(Transfer, Uuid, u32),
}

impl Ownership {
    /// The record of a new partition. One that is made for a split starts with no region.
    pub(crate) fn new(region: Option<Region>) -> Self {
        Self {
            activated: region.is_some().then(HandOverId::default),
            region: region.unwrap_or_else(Region::empty),
            recoveries: 0,
            latest: HandOverId::default(),
            role: Role::Idle,
            completed: None,
            litter: None,
        }
    }

    /// The region whose writes must wait at this reading of the partition clock.
    pub(crate) fn slowed_at(&self, elapsed: Duration) -> Option<&Region> {
        let Role::Slowed(transfer) = &self.role else { return None };
        (elapsed.as_millis() % SLOWED_CYCLE_MS >= SLOWED_OPEN_MS).then_some(&transfer.region)
    }

    pub(crate) fn is_draining(&self) -> bool {
        matches!(self.role, Role::Draining(_))
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.role == Role::Idle
    }

    pub(crate) fn is_frozen_for(&self, id: HandOverId) -> bool {
        matches!(&self.role, Role::Frozen(transfer) if transfer.id == id)
    }

    /// Whether the hand-over has yet to end here.
    pub(crate) fn awaits(&self, id: HandOverId) -> bool {
        id > self.latest || (id == self.latest && !self.is_idle())
    }

    /// The hand-over that has last taken a region from this partition, or given it one.
    pub(crate) fn last_transfer(&self) -> Option<&Transfer> {
        if let Role::Frozen(transfer) = &self.role {
            Some(transfer)
        } else {
            self.completed.as_ref()
        }
    }

    /// Makes `id` the latest hand-over, unless it is stale or has ended here. Then the error says which.
    fn attend(&mut self, id: HandOverId) -> Result<(), Standing> {
        if id < self.latest || (id > self.latest && matches!(self.role, Role::Frozen(_))) {
            return Err(Standing::Stale);
        } else if id > self.latest {
            self.stand_down();
            self.latest = id;
        } else if self.is_idle() {
            let is_completed = self.completed.as_ref().is_some_and(|transfer| transfer.id == id);
            return Err(if is_completed { Standing::Completed } else { Standing::CalledOff });
        }
        Ok(())
    }

    fn stand_down(&mut self) {
        if let Role::Taking(..) = std::mem::replace(&mut self.role, Role::Idle) {
            self.litter = Some(Cursor::default());
        }
    }

    pub(crate) fn open(&mut self, transfer: Transfer, driver: Uuid) -> Result<Standing, Standing> {
        // Leftovers of the region would come back to life.
        if transfer.id > self.latest && self.litter.is_some() && self.is_idle() {
            return Ok(Standing::Littered);
        }
        self.attend(transfer.id)?;
        let fits = self.region.is_empty() || self.region.end() == Some(transfer.region.start());
        match self.role {
            Role::Idle if fits && self.litter.is_none() => {
                self.role = Role::Taking(transfer, driver, 0)
            }
            Role::Taking(_, own, _) if own == driver => {}
            _ => return Err(Standing::Stale),
        }
        Ok(Standing::Going)
    }

    /// Accepts a parcel, unless one of a later group has come. It could undo that.
    pub(crate) fn accept(&mut self, id: HandOverId, group: u32) -> Result<(), Standing> {
        self.attend(id)?;
        match &mut self.role {
            Role::Taking(_, _, latest) if group >= *latest => *latest = group,
            _ => return Err(Standing::Stale),
        }
        Ok(())
    }

    pub(crate) fn activate(&mut self, id: HandOverId, recoveries: u8) -> Result<(), Standing> {
        self.attend(id)?;
        let Role::Taking(transfer, ..) = self.role.clone() else { return Err(Standing::Stale) };
        (self.region, self.activated) = (self.region.followed_by(&transfer.region), Some(id));
        self.recoveries = self.recoveries.max(recoveries);
        (self.role, self.completed) = (Role::Idle, Some(transfer));
        Ok(())
    }

    /// Ends the hand-over here. Returns `false`, and does not, if the partition has frozen for it.
    pub(crate) fn call_off(&mut self, id: HandOverId) -> Result<bool, Standing> {
        self.attend(id)?;
        if !self.is_frozen_for(id) {
            self.stand_down();
        }
        Ok(self.is_idle())
    }

    pub(crate) fn slow(&mut self, transfer: Transfer) -> Result<(), Standing> {
        self.attend(transfer.id)?;
        if self.is_idle() {
            self.role = Role::Slowed(transfer);
        }
        Ok(())
    }

    /// Begins to drain, unless the partition has frozen already.
    pub(crate) fn drain(&mut self, transfer: Transfer) -> Result<(), Standing> {
        self.attend(transfer.id)?;
        let fits =
            self.region.covers(&transfer.region) && self.region.end() == transfer.region.end();
        match self.role {
            Role::Frozen(_) => {}
            Role::Idle | Role::Slowed(_) | Role::Draining(_) if fits => {
                self.role = Role::Draining(transfer)
            }
            _ => return Err(Standing::Stale),
        }
        Ok(())
    }

    /// Stops serving the region that the partition has been draining for.
    pub(crate) fn freeze(&mut self) {
        if let Role::Draining(transfer) = self.role.clone() {
            self.region = Region::new(self.region.start(), Some(transfer.region.start()));
            self.role = Role::Frozen(transfer);
        }
    }

    pub(crate) fn thaw(&mut self, id: HandOverId) -> Result<(), Standing> {
        self.attend(id)?;
        self.region = self.tenure().region;
        self.stand_down();
        Ok(())
    }

    pub(crate) fn finish(&mut self, id: HandOverId) -> Result<(), Standing> {
        self.attend(id)?;
        let Role::Frozen(transfer) = self.role.clone() else { return Err(Standing::Stale) };
        (self.role, self.completed) = (Role::Idle, Some(transfer));
        self.litter = Some(Cursor::default());
        Ok(())
    }

    /// Says what the partition has. From now on only a [`reset`](Self::reset) of this id, or a later
    /// hand-over, changes that.
    pub(crate) fn report(&mut self, id: HandOverId) -> Result<Tenure, Standing> {
        if id < self.latest {
            return Err(Standing::Stale);
        }
        self.latest = id;
        Ok(self.tenure())
    }

    pub(crate) fn reset(
        &mut self,
        id: HandOverId,
        region: Region,
        recoveries: u8,
    ) -> Result<(), Standing> {
        if id != self.latest {
            return Err(Standing::Stale);
        }
        if !region.covers(&self.tenure().region) {
            self.litter = Some(Cursor::default());
        }
        self.stand_down();
        self.activated = self.activated.or((!region.is_empty()).then_some(id));
        (self.region, self.recoveries) = (region, self.recoveries.max(recoveries));
        self.completed = None;
        Ok(())
    }

    pub(crate) fn tenure(&self) -> Tenure {
        let region = match &self.role {
            Role::Frozen(transfer) => self.region.followed_by(&transfer.region),
            _ => self.region.clone(),
        };
        Tenure { region, activated: self.activated, is_idle: self.is_idle() }
    }
}

#[cfg(test)]
mod tests {
    use raftstore::PartitionId;

    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let mut ownership = Ownership::new(Some(Region::new("a", None)));
        let (from, to, region) = (PartitionId(2), PartitionId(3), Region::new("m", None));
        ownership.drain(Transfer { id: HandOverId(9), from, to, region }).unwrap();
        ownership.freeze();
        crate::base::format::assert_pinned(
            ownership,
            b"\x01\x01a\x01m\x01\x00\x00\x09\x03\x09\x02\x03\x01m\x01\xff\x00\x00",
        );
    }
}
