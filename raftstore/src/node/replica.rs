//! What the threads of a node share about one replica: its handles read it, its worker feeds it, and
//! the apply pool runs it.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use consensus::{Index, MemberType, PartitionId, View};
use parking_lot::Mutex;

use super::Node;
use super::budget::Account;
use super::input::{Input, Report};
use super::mailbox::Mailbox;
use crate::api::Error;

/// Names a replica in its apply pool, from its claim until its last task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolKey(pub(crate) u32);

#[derive(Debug, Default)]
pub(crate) struct SharedIndex(AtomicU64);

impl SharedIndex {
    pub(crate) fn get(&self) -> Index {
        Index(self.0.load(Acquire))
    }

    pub(crate) fn set(&self, index: Index) {
        self.0.store(index.0, Release);
    }

    pub(crate) fn raise(&self, index: Index) {
        self.0.fetch_max(index.0, Release);
    }
}

pub(crate) struct Replica {
    pub(crate) applied: SharedIndex,
    /// It may be behind `applied`, which then counts.
    pub(crate) committed: SharedIndex,
    pub(crate) id: PartitionId,
    pub(crate) node: Arc<Node>,
    /// Made for the first request, which many replicas never get.
    account: OnceLock<Arc<Account>>,
    pub(crate) reserved: bool,
    pub(crate) view: Mutex<View>,
    ended: OnceLock<Box<Error>>,
    /// What the apply pool knows it by.
    pub(crate) key: PoolKey,
    pub(crate) restoring: AtomicBool,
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

    /// From now on its handles give `reason`, or an earlier one.
    pub(crate) fn mark_ended(&self, reason: Error) {
        self.ended.get_or_init(|| Box::new(reason));
    }

    pub(crate) fn is_running(&self) -> bool {
        self.opened.load(Acquire) && self.ended.get().is_none()
    }

    pub(crate) fn check_running(&self) -> Result<(), Error> {
        self.ended.get().map_or(Ok(()), |reason| Err((**reason).clone()))
    }

    pub(crate) fn is_reserve(&self) -> bool {
        let view = self.view.lock();
        view.membership
            .member(self.node.id())
            .is_some_and(|member| member.kind == MemberType::Reserve)
    }

    /// Tells the worker, which ignores the report if the replica has closed by then.
    pub(crate) fn report(self: &Arc<Self>, report: Report) {
        self.mailbox().send(Input::Report(Arc::clone(self), Box::new(report)));
    }
}
