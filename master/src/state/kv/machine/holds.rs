//! Says which requests must wait, because a prepared transaction holds what they need, or because a
//! hand-over has to catch up.
//!
//! A lease can run out while a transaction that has checked it is undecided. So all that would show the
//! lock as free waits for the decision, and the transaction then counts as earlier than the lease's end.

use std::io;

use raftstore::{Command, Index};

use super::KeyValueFsm;
use crate::state::kv::transaction::{Access, Footprint};
use crate::state::kv::{Action, Operation, Page, Query, Scan, Share, Target, VersionEpoch, locks};

impl KeyValueFsm {
    pub(super) fn is_slowed(&self, action: &Action, entry: &Command) -> bool {
        let Some(region) = self.ownership.slowed_at(entry.elapsed()) else { return false };
        let operations =
            if let Action::Transaction(..) = action { &[] } else { action.operations() };
        let mut names = operations.iter().filter_map(Operation::key).chain(action.name());
        names.any(|name| self.scope(Some(region)).has(name.as_bytes()))
    }

    pub(super) fn blocks_action(
        &self,
        action: &Action,
        entry: &Command,
        epoch: VersionEpoch,
    ) -> io::Result<bool> {
        Ok(match action {
            Action::Batch(batch) | Action::Share(Share { batch, .. }, _) => {
                self.blocks_batch(&batch.operations)?
            }
            // While the lease runs, this renews it or is refused. The token stays, so no check is affected.
            Action::Acquire { name, .. }
            | Action::Await { name, .. }
            | Action::Renew { name, .. }
                if self.is_held(|held| held.checks_lock(name)) =>
            {
                let token = locks::token(&*self.storage, name, self.timers.clock.at(entry))?;
                token.is_none_or(|token| !epoch.has_given(token))
                    || self.is_held(Footprint::is_total)
            }
            Action::Release { name, .. } | Action::ReleaseToken { name, .. } => {
                self.is_held(|held| held.blocks(Target::Lock(name), Access::Write))
            }
            Action::Leave { name, ticket } => {
                let now = self.timers.clock.at(entry).at;
                self.is_held(|held| held.blocks(Target::Lock(name), Access::Write))
                    && self.timers.locks.queues.get(&*self.storage, name, now)?.leave(*ticket)
            }
            Action::Acquire { .. }
            | Action::Await { .. }
            | Action::Renew { .. }
            | Action::Advance { .. }
            | Action::Load(_) => self.is_held(Footprint::is_total),
            Action::ClaimV1(_)
            | Action::Claim { .. }
            | Action::Transaction(..)
            | Action::HandOver(..)
            | Action::Watch(_) => false,
        })
    }

    pub(super) fn blocks_query(&self, query: &Query) -> io::Result<bool> {
        match query {
            Query::Batch(batch) | Query::Share(Share { batch, .. }) => {
                self.blocks_batch(&batch.operations)
            }
            Query::Lock(name) => self.has_expired_under_a_check(name),
            _ => Ok(false),
        }
    }

    /// If the page covers a key that the scan must wait for, returns the horizon for its next try.
    pub(super) fn blocks_page(&self, scan: &Scan, page: &Page) -> Option<Index> {
        let holds = || self.transactions.holds();
        let horizon = scan.horizon.or_else(|| holds().map(|(since, _)| since).max())?;
        let read = page.next.as_ref().map(|(next, _)| scan.span.short_of(next, scan.direction));
        let read = Target::Span(read.as_ref().unwrap_or(&scan.span));
        holds()
            .any(|(since, held)| since <= horizon && held.blocks(read, Access::Read))
            .then_some(horizon)
    }

    fn blocks_batch(&self, operations: &[Operation]) -> io::Result<bool> {
        Ok(self.is_held(|held| held.blocks_any(operations))
            || self.would_show_expiry(operations)?)
    }

    pub(super) fn would_show_expiry(&self, operations: &[Operation]) -> io::Result<bool> {
        for operation in operations {
            if let Operation::CheckLock(name, _) = operation
                && self.has_expired_under_a_check(name)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn has_expired_under_a_check(&self, name: &str) -> io::Result<bool> {
        Ok(self.is_held(|held| held.checks_lock(name))
            && locks::token(&*self.storage, name, self.timers.clock.applied())?.is_none())
    }

    pub(super) fn is_held(&self, blocks: impl Fn(&Footprint) -> bool) -> bool {
        self.transactions.holds().any(|(_, held)| blocks(held))
    }
}
