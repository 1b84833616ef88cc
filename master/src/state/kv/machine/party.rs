//! A partition's side of a [hand-over](crate::state::kv::hand_over), as its giver or its taker.

use std::io;

use raftstore::Command;

use super::{KeyValueFsm, OWNERSHIP_KEY};
use crate::state::kv::hand_over::{
    Baton, Change, Clocks, HandOverId, Reading, Standing, Step, Taker, Transfer, sweep,
};
use crate::state::kv::history::Floor;
use crate::state::kv::region::Scope;
use crate::state::kv::{Region, records};
use crate::store::Table;

/// An error is the answer to a step that does not apply any more.
type Answer = Result<Standing, Standing>;

impl KeyValueFsm {
    pub(super) fn take_part(
        &mut self,
        id: HandOverId,
        step: Step,
        entry: &Command,
    ) -> io::Result<Standing> {
        let (baton, before) = (self.baton(entry), self.ownership.clone());
        let mut handed_floors = Vec::new();
        let ownership = &mut self.ownership;
        let answer = match step {
            Step::Open(transfer, driver) => ownership.open(transfer, driver),
            Step::Copy { group, changes } => match ownership.accept(id, group) {
                Ok(()) => Ok(self.store_parcel(changes, entry)?),
                Err(standing) => Err(standing),
            },
            Step::Activate(theirs) => ownership.activate(id, theirs.recoveries).map(|()| {
                self.ledger.versions.0 = self.ledger.versions.0.max(theirs.last_version.0);
                handed_floors = theirs.floors;
                Standing::Completed
            }),
            Step::Bar | Step::CallOff => ownership.call_off(id).map(|has_ended| match has_ended {
                true => Standing::CalledOff,
                false => Standing::Frozen(baton),
            }),
            Step::Slow(transfer) => ownership.slow(transfer).map(|()| Standing::Going),
            Step::Freeze(transfer) => self.freeze(transfer, entry)?,
            Step::Thaw => ownership.thaw(id).map(|()| Standing::CalledOff),
            Step::Finish => ownership.finish(id).map(|()| Standing::Completed),
            Step::Sweep => self.sweep(entry)?,
            Step::Report => ownership.report(id).map(Standing::Reported),
            Step::Reset(region, recoveries) => ownership.reset(id, region, recoveries).map(|()| {
                self.history.turn_off(&mut *self.storage);
                Standing::Completed
            }),
        };
        if self.ownership != before {
            records::save(&mut *self.storage, Table::Ledger, OWNERSHIP_KEY, &self.ownership);
        }
        if self.ownership.is_idle()
            && !before.is_idle()
            && self.ownership.region != before.tenure().region
        {
            self.fit_history(&before.tenure().region, handed_floors, entry);
        }
        self.storage.update_copy(&self.ownership);
        self.ledger.changed_at = entry.index();
        Ok(answer.unwrap_or_else(|standing| standing))
    }

    /// Gives the history floors for just what the partition owns after a hand-over. It `had` this region
    /// before, and a taker has been `handed` the giver's floors.
    fn fit_history(&mut self, had: &Region, handed: Vec<Floor>, entry: &Command) {
        let owned = &self.ownership.region;
        let mut floors = self.history.floors_of(&had.intersection(owned));
        let gained = owned.after(&if had.is_empty() { Region::empty() } else { had.clone() });
        let handed =
            handed.into_iter().map(|(region, floor)| (region.intersection(&gained), floor));
        floors.extend(handed.filter(|(region, _)| !region.is_empty()));
        self.history.set_floors(&mut *self.storage, floors);
        if self.history.is_on() {
            self.keep_history_on(entry);
        }
    }

    fn baton(&self, entry: &Command) -> Baton {
        Baton {
            last_version: self.ledger.versions.last(),
            recoveries: self.recoveries(entry),
            floors: self.history.floors_of(&self.ownership.tenure().region),
        }
    }

    fn store_parcel(&mut self, changes: Vec<Change>, entry: &Command) -> io::Result<Standing> {
        let Self { storage, timers, kept, history, .. } = self;
        let now = timers.clock.advance(&mut **storage, entry);
        for change in changes {
            change.store(Taker { storage: &mut **storage, timers, kept, history }, entry, now)?;
        }
        Ok(Standing::Going)
    }

    /// Freezes, unless a transaction still depends on this partition.
    fn freeze(&mut self, transfer: Transfer, entry: &Command) -> io::Result<Answer> {
        if transfer.region == self.ownership.region && self.transactions.keeps_an_export() {
            return Ok(Err(Standing::Exporting));
        } else if let Err(standing) = self.ownership.drain(transfer) {
            return Ok(Err(standing));
        }
        if self.ownership.is_draining() {
            // The taker's copy of a lease may end a little later, so one that has been seen to end must go.
            self.clear_leases(entry)?;
            if self.has_ended_leases() || !self.transactions.drain(&mut *self.storage) {
                return Ok(Ok(Standing::Draining));
            }
            self.ownership.freeze();
        }
        Ok(Ok(Standing::Frozen(self.baton(entry))))
    }

    fn sweep(&mut self, entry: &Command) -> io::Result<Answer> {
        // A partition that is frozen or taking needs records that it does not own.
        if !self.ownership.is_idle() {
            return Ok(Err(Standing::Stale));
        }
        if let Some(from) = self.ownership.litter.take() {
            let owned = Scope { scheme: self.place.scheme, region: &self.ownership.region };
            self.ownership.litter = sweep((&mut *self.storage, &mut self.timers), owned, &from)?;
        }
        let is_littered = self.ownership.litter.is_some();
        Ok(Ok(if is_littered { Standing::Littered } else { Standing::Swept(entry.index()) }))
    }

    pub(super) fn read_parcel(&self, of: Transfer, is_first: bool) -> io::Result<Option<Reading>> {
        let id = of.id;
        if is_first && self.ownership.awaits(id) && self.ownership.region.covers(&of.region) {
            self.storage.begin_copy(of, self.place.scheme);
        }
        let now = Clocks { lease_time: self.timers.clock.estimate(), elapsed: self.elapsed };
        self.storage.read_copy(id, now)
    }
}
