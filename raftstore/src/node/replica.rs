//! The state of one replica that several threads share. The replica's worker and its apply pool write
//! this state, and its handles read it.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use consensus::{Index, MemberType, PartitionId, View};
use parking_lot::Mutex;

use super::Node;
use super::budget::Account;
use super::input::{Input, ReplicaControl, Report};
use super::mailbox::Mailbox;
use super::request::{Caller, Responder};
use crate::api::Error;

/// A replica's index in its apply pool. The key is valid from the replica's claim until its last task,
/// and is then used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolKey(pub(crate) u32);

/// A log index that threads share without a lock.
#[derive(Debug, Default)]
pub(crate) struct SharedIndex(AtomicU64);

impl SharedIndex {
    pub(crate) fn get(&self) -> Index {
        Index(self.0.load(Acquire))
    }

    pub(crate) fn set(&self, index: Index) {
        self.0.store(index.0, Release);
    }

    /// Sets the index, unless it is already higher.
    pub(crate) fn raise(&self, index: Index) {
        self.0.fetch_max(index.0, Release);
    }
}

/// One incarnation of a partition's replica on this node. Opening the partition again makes another.
pub(crate) struct Replica {
    /// The last index that the state machine has applied.
    pub(crate) applied: SharedIndex,
    /// The last index known to be committed. A run that is applied at once does not raise this, so the
    /// true commit index is the higher of this and `applied`.
    pub(crate) committed: SharedIndex,
    pub(crate) id: PartitionId,
    pub(crate) node: Arc<Node>,
    /// The replica's account with its worker's budget. It is made at the first request, which many
    /// replicas never get.
    account: OnceLock<Arc<Account>>,
    pub(crate) reserved: bool,
    /// The term, leader and members, as the worker last published them.
    pub(crate) view: Mutex<View>,
    /// Why the replica has ended. This is set as soon as it begins to close.
    ended: OnceLock<Box<Error>>,
    /// The replica's index in its apply pool.
    pub(crate) key: PoolKey,
    /// Whether the state machine is restoring a snapshot.
    pub(crate) restoring: AtomicBool,
    pub(crate) has_receipts: AtomicBool,
    opened: AtomicBool,
}

impl Replica {
    pub(crate) fn new(node: &Arc<Node>, id: PartitionId, reserved: bool, key: PoolKey) -> Self {
        Self {
            applied: SharedIndex::default(),
            committed: SharedIndex::default(),
            id,
            node: Arc::clone(node),
            account: OnceLock::new(),
            reserved,
            view: Mutex::default(),
            ended: OnceLock::new(),
            key,
            restoring: AtomicBool::new(false),
            has_receipts: AtomicBool::new(false),
            opened: AtomicBool::new(false),
        }
    }

    pub(crate) fn mailbox(&self) -> &Mailbox {
        self.node.mailbox(self.id)
    }

    pub(crate) fn account(&self) -> &Arc<Account> {
        self.account.get_or_init(|| Account::new(&self.mailbox().budget, self.reserved))
    }

    pub(crate) fn mark_open(&self) {
        self.opened.store(true, Release);
    }

    /// Makes calls on the replica's handles fail with `reason`. If a reason is already set, that one
    /// stays.
    pub(crate) fn mark_ended(&self, reason: Error) {
        self.ended.get_or_init(|| Box::new(reason));
    }

    /// Whether the replica has finished opening, and has not begun to close.
    pub(crate) fn is_running(&self) -> bool {
        self.opened.load(Acquire) && self.ended.get().is_none()
    }

    /// Fails if the replica has ended. Unlike [`is_running`](Self::is_running), this accepts a replica
    /// that is still opening.
    pub(crate) fn check_running(&self) -> Result<(), Error> {
        self.ended.get().map_or(Ok(()), |reason| Err((**reason).clone()))
    }

    /// Whether this node is a reserve member, which gets no log and so has no state to read. This is
    /// unrelated to the `reserved` field, which is about budgets.
    pub(crate) fn is_reserve(&self) -> bool {
        let view = self.view.lock();
        view.membership
            .member(self.node.id())
            .is_some_and(|member| member.kind == MemberType::Reserve)
    }

    /// Charges a call that reads this replica's state, which a reserve member does not have.
    pub(crate) fn admit_read(&self, bytes: usize, caller: Caller) -> Result<Responder, Error> {
        if self.is_reserve() {
            return Err(Error::NotLocal);
        }
        Ok(Responder::new(caller, self.account().charge(bytes)?))
    }

    /// Has `caller` answered once the replica has applied `index`.
    pub(crate) fn await_index(self: &Arc<Self>, index: Index, caller: Caller) -> Result<(), Error> {
        let control = ReplicaControl::Await(index, Box::new(self.admit_read(0, caller)?));
        self.mailbox().send(Input::ReplicaControl(Arc::clone(self), control));
        Ok(())
    }

    /// Sends a report to the replica's worker, which ignores it if the replica has closed by then.
    pub(crate) fn report(self: &Arc<Self>, report: Report) {
        self.mailbox().send(Input::Report(Arc::clone(self), Box::new(report)));
    }
}
