//! What the threads of a node share about one replica: its handles read it, its worker feeds it, and
//! the apply pool runs it.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use consensus::View;
use parking_lot::Mutex;

use crate::apply::{Queue, Runner, Task};
use crate::budget::Account;
use crate::node::Node;
use crate::worker::{Mailbox, Worker};
use crate::{Error, Index, MemberType, PartitionConfig, PartitionId};

#[derive(Debug, Default)]
pub(crate) struct SharedIndex(AtomicU64);

impl SharedIndex {
    pub(crate) fn get(&self) -> Index {
        Index(self.0.load(Acquire))
    }

    pub(crate) fn set(&self, index: Index) {
        self.0.store(index.0, Release);
    }
}

pub(crate) struct Replica {
    pub(crate) id: PartitionId,
    pub(crate) node: Arc<Node>,
    pub(crate) account: Arc<Account>,
    pub(crate) view: Mutex<View>,
    pub(crate) applied: SharedIndex,
    pub(crate) committed: SharedIndex,
    pub(crate) restoring: AtomicBool,
    pub(crate) queue: Mutex<Queue>,
    /// `None` until it is opened, and after it has failed or closed. Only the apply thread that has
    /// been given the replica locks it.
    pub(crate) runner: Mutex<Option<Runner>>,
    frees_space: fn(&[u8]) -> bool,
    opened: AtomicBool,
    ended: OnceLock<Box<Error>>,
}

impl Replica {
    pub(crate) fn new(node: &Arc<Node>, config: &PartitionConfig) -> Self {
        let PartitionConfig { id, reserved, frees_space, .. } = *config;
        Self {
            id,
            node: Arc::clone(node),
            account: Account::new(&node.mailbox(id).budget, reserved),
            view: Mutex::default(),
            applied: SharedIndex::default(),
            committed: SharedIndex::default(),
            restoring: AtomicBool::new(false),
            queue: Mutex::default(),
            runner: Mutex::new(None),
            frees_space,
            opened: AtomicBool::new(false),
            ended: OnceLock::new(),
        }
    }

    /// Whether a command has to wait while the disk is full.
    pub(crate) fn needs_room(&self, command: &[u8]) -> bool {
        !self.account.reserved && !(self.frees_space)(command)
    }

    pub(crate) fn mailbox(&self) -> &Mailbox {
        self.node.mailbox(self.id)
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

    /// Queues a task for the state machine, and wakes a thread for it.
    pub(crate) fn run(self: &Arc<Self>, task: Task) {
        self.enqueue(task);
        self.mailbox().pool.wake();
    }

    /// Runs `news` on the worker, unless the replica has closed by then.
    pub(crate) fn tell_worker(
        self: &Arc<Self>,
        news: impl FnOnce(&mut Worker, PartitionId) + Send + 'static,
    ) {
        let replica = Arc::clone(self);
        self.mailbox().run(move |worker| {
            if worker.hosts(&replica) {
                news(worker, replica.id);
            }
        });
    }
}
