//! Runs operations on keys, and stores their changes with the keys' expiries and history.

use std::io;
use std::mem;

use raftstore::Command;

use super::KeyValueFsm;
use crate::base::timestamp::Timestamp;
use crate::state::kv::kept_outcomes::Pass;
use crate::state::kv::pending::Changes;
use crate::state::kv::records::{self, Ledger};
use crate::state::kv::storage::Storage;
use crate::state::kv::version::Counter;
use crate::state::kv::write_set::WriteSet;
use crate::state::kv::{Batch, Condition, Operation, Outcome, Region, Reply, VersionEpoch};
use crate::store::Table;

impl KeyValueFsm {
    /// Begins a batch at this lease time. Its operations on ranges keep to `region`.
    pub(super) fn write_set<'a, 's>(
        &'s self,
        region: Option<&'s Region>,
        epoch: VersionEpoch,
        now: Timestamp,
    ) -> WriteSet<'a, 's> {
        let (scope, versions) = (self.scope(region), self.ledger.versions);
        let mut write_set =
            WriteSet::new(&*self.storage, scope, (versions, epoch), (&self.timers, now));
        write_set.changes.events = self.history.is_on().then(Vec::new);
        write_set
    }

    /// Runs a batch of operations on keys, and stores its changes unless it was aborted. Operations on ranges
    /// keep to `region`, and leave out what their earlier `passes` have dealt with.
    pub(super) fn change_keys(
        &mut self,
        batch: Batch,
        (region, passes): (Option<&Region>, &[Vec<Pass>]),
        entry: &Command,
        epoch: VersionEpoch,
    ) -> io::Result<Reply> {
        // A single unconditional put, the commonest command, cannot fail half way and needs no write set.
        if let [Operation::Put(key, Condition::Always, value)] = batch.operations[..]
            && self.timers.expiries.are_unused()
            && !self.history.is_on()
            && let Some(version) = self.ledger.versions.next(epoch)
        {
            self.ledger.changed_at = entry.index();
            self.storage.set(Table::Keys, key.as_bytes(), Some(records::record(version, value)));
            return Ok(Reply::Outcomes(vec![Outcome::Written(version)]));
        }
        let mut write_set = self.write_set(region, epoch, self.timers.clock.at(entry).at);
        write_set.passes = passes;
        let reply = write_set.run(batch)?;
        let WriteSet { versions, changes, .. } = write_set;
        if !matches!(reply, Reply::Aborted(..)) {
            self.store_changes(changes, versions, entry)?;
        }
        Ok(reply)
    }

    pub(super) fn store_changes(
        &mut self,
        mut changes: Changes,
        versions: Counter,
        entry: &Command,
    ) -> io::Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let storage = &mut *self.storage;
        self.ledger = Ledger { versions, changed_at: entry.index() };
        if changes.expiries.values().any(Option::is_some) {
            self.timers.clock.advance(storage, entry);
        }
        for (key, end) in mem::take(&mut changes.expiries) {
            self.timers.expiries.set(storage, &key, end)?;
        }
        match changes.events.take() {
            Some(events) => {
                self.history.record(storage, events, versions.last(), !self.ownership.is_idle())?
            }
            None => self.history.turn_off(storage),
        }
        changes.into_records().for_each(|(key, record)| storage.set(Table::Keys, &key, record));
        Ok(())
    }
}
