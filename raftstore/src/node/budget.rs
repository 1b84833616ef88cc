//! Bounds the bytes of unanswered requests, which count from the call until the answer.
//!
//! Each worker has a [`Budget`], its own share of the node's limit, so that no counter is common to all
//! cores. Each partition draws on that through an [`Account`], which may take a quarter of it. A
//! request holds a [`Charge`] until it is answered.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use consensus::PartitionId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::api::{Error, MAX_BYTES};

/// The overhead that each request is charged on top of its own bytes.
pub(super) const REQUEST_BYTES: usize = 256;

/// One worker's share of the node's budget for requests.
#[derive(Debug)]
pub(crate) struct Budget {
    used: AtomicUsize,
    limit: usize,
    /// The accounts of remote handles. All remote handles of one partition share one account.
    remote: Mutex<FxHashMap<PartitionId, Weak<Account>>>,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit, remote: Mutex::default() })
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(super) fn has_room(&self) -> bool {
        self.used() <= self.limit
    }

    /// Whether a batch that is only for reserved partitions may still be queued. Such batches may fill
    /// the budget to twice its limit. The worker then holds each of their partitions to its own
    /// quarter.
    pub(super) fn has_reserve(&self) -> bool {
        self.used() <= self.limit.saturating_mul(2)
    }

    /// Charges bytes that belong to no one partition, as those of a batch do.
    pub(super) fn take(&self, bytes: usize) {
        self.used.fetch_add(bytes, Relaxed);
    }

    pub(super) fn give_back(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    /// The account for requests to this partition that do not go through a local replica.
    pub(crate) fn remote_account(self: &Arc<Self>, id: PartitionId) -> Arc<Account> {
        let mut remote = self.remote.lock();
        remote.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            // Unused accounts are swept out whenever the map would otherwise have to grow.
            if remote.len() == remote.capacity() {
                remote.retain(|_, account| account.strong_count() > 0);
            }
            let account = Account::new(self, false);
            remote.insert(id, Arc::downgrade(&account));
            account
        })
    }
}

/// One partition's use of a budget.
#[derive(Debug)]
pub(crate) struct Account {
    budget: Arc<Budget>,
    used: AtomicUsize,
    /// Whether the partition is reserved. It is then held only to its own quarter, whatever the other
    /// partitions have used.
    reserved: bool,
}

impl Account {
    pub(crate) fn new(budget: &Arc<Budget>, reserved: bool) -> Arc<Self> {
        Arc::new(Self { budget: Arc::clone(budget), used: AtomicUsize::new(0), reserved })
    }

    /// A charge of no bytes yet.
    pub(super) fn open_charge(self: &Arc<Self>) -> Charge {
        Charge { account: Arc::clone(self), bytes: 0 }
    }

    /// Charges one request, as [`Charge::add`] does.
    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge, Error> {
        let mut charge = self.open_charge();
        charge.add(bytes).map(|()| charge)
    }

    /// Charges a command of a batch. The worker's budget has already admitted the batch, so only the
    /// partition's quarter is checked.
    pub(crate) fn take_over(self: &Arc<Self>, bytes: usize) -> Result<Charge, Error> {
        let mut charge = self.open_charge();
        charge.admit(bytes, true).map(|()| charge)
    }
}

/// Bytes taken from a budget, and given back on drop.
#[derive(Debug)]
pub(crate) struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl Charge {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a request, or refuses it as `Overloaded`. A request is admitted while any room is left,
    /// even if it overshoots the limit, so that one of the largest size can always get in. A request
    /// over [`MAX_BYTES`] is refused as `TooLarge`.
    pub(super) fn add(&mut self, bytes: usize) -> Result<(), Error> {
        if bytes > MAX_BYTES {
            return Err(Error::TooLarge(bytes));
        }
        self.admit(bytes, self.account.reserved)
    }

    fn admit(&mut self, bytes: usize, ignores_others: bool) -> Result<(), Error> {
        let (Account { budget, used, .. }, bytes) = (&*self.account, bytes + REQUEST_BYTES);
        let used_here = used.fetch_add(bytes, Relaxed);
        let used_by_all = budget.used.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
        if used_here <= budget.limit / 4 && (ignores_others || used_by_all <= budget.limit) {
            return Ok(());
        }
        self.shrink_to(self.bytes - bytes);
        Err(Error::Overloaded)
    }

    /// Gives back what is held beyond `bytes`.
    pub(super) fn shrink_to(&mut self, bytes: usize) {
        if self.bytes > bytes {
            let spare = std::mem::replace(&mut self.bytes, bytes) - bytes;
            self.account.used.fetch_sub(spare, Relaxed);
            self.account.budget.give_back(spare);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_gets_a_quarter_and_only_a_reserved_one_gets_past_a_spent_budget() {
        let budget = Budget::new(4000);
        let accounts = [(); 5].map(|()| Account::new(&budget, false));
        let first = accounts[0].charge(1000).unwrap();
        assert_eq!(accounts[0].charge(1).unwrap_err(), Error::Overloaded);
        let _others: Vec<_> =
            accounts[1..4].iter().map(|account| account.charge(1000).unwrap()).collect();
        assert_eq!(accounts[4].charge(1).unwrap_err(), Error::Overloaded);
        assert!(Account::new(&budget, true).charge(1).is_ok());
        drop(first);
        assert!(accounts[4].charge(1).is_ok());
    }

    #[test]
    fn the_remote_handles_of_a_partition_share_its_quarter_and_leave_nothing_behind() {
        let budget = Budget::new(4000);
        let charge = |id| budget.remote_account(PartitionId(id)).charge(1000);
        let _first = charge(0).unwrap();
        (1..1000).for_each(|id| drop(charge(id).unwrap()));
        assert_eq!(charge(0).unwrap_err(), Error::Overloaded);
        assert!(budget.remote.lock().len() < 10);
    }
}
