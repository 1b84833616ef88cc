//! What a partition does as its clock runs: it deletes the keys that expire, and clears away what has ended.

use std::io;
use std::time::Duration;

use raftstore::Command;

use super::KeyValueFsm;
use crate::state::kv::transaction::Access;
use crate::state::kv::write_set::WriteSet;
use crate::state::kv::{Target, VersionEpoch};

// These constants decide what ticks do, so all replicas must agree on them.
const LEASES_PER_TICK: usize = 1000;
const KEYS_PER_TICK: usize = 4000;
/// A key that may not be deleted just now gets this much more time, so that it holds up no other.
const REPRIEVE: Duration = Duration::from_millis(500);

impl KeyValueFsm {
    pub(super) fn tick(&mut self, tick: &Command) -> io::Result<()> {
        let epoch = self.begin(tick);
        self.kept.tick(&mut *self.storage, tick);
        self.clear_leases(tick)?;
        self.timers.locks.queues.clear_lapsed(&mut *self.storage, self.timers.clock.at(tick).at)?;
        self.expire_keys(tick, epoch.unwrap_or(self.place.version_epoch))?;
        let now = (tick.elapsed(), self.ledger.versions.last());
        self.history.tick(&mut *self.storage, now, !self.ownership.is_idle())
    }

    /// Clears some of the leases that have run out.
    pub(super) fn clear_leases(&mut self, entry: &Command) -> io::Result<()> {
        self.timers.locks.ends.refresh(&*self.storage)?;
        if self.timers.locks.ends.first().is_some() {
            let now = self.timers.clock.advance(&mut *self.storage, entry);
            self.timers.locks.clear_expired(&mut *self.storage, now, LEASES_PER_TICK)?;
            self.timers.locks.ends.refresh(&*self.storage)?;
            self.ledger.changed_at = entry.index();
        }
        Ok(())
    }

    /// Whether [`clear_leases`](Self::clear_leases) has just left some that have ended.
    pub(super) fn has_ended_leases(&self) -> bool {
        self.timers.locks.ends.first().is_some_and(|end| self.timers.clock.applied().is_past(end))
    }

    /// Deletes some of the keys whose time is over, but none that the partition does not own, or that a
    /// transaction holds.
    fn expire_keys(&mut self, tick: &Command, epoch: VersionEpoch) -> io::Result<()> {
        self.timers.expiries.ends.refresh(&*self.storage)?;
        if self.timers.expiries.are_unused() {
            return Ok(());
        }
        let now = self.timers.clock.advance(&mut *self.storage, tick).at;
        let mut write_set = self.write_set(None, epoch, now);
        for (_, key) in self.timers.expiries.ends.before(&*self.storage, now, KEYS_PER_TICK)? {
            if self.owns(&key) && !self.is_held(|it| it.blocks(Target::Key(&key), Access::Write)) {
                write_set.remove(key.into_bytes().into());
            } else {
                write_set.changes.expiries.insert(key, Some(now.after(REPRIEVE)));
            }
        }
        let WriteSet { versions, changes, .. } = write_set;
        self.store_changes(changes, versions, tick)?;
        self.timers.expiries.ends.refresh(&*self.storage)
    }
}
