//! A worker: one thread that owns a share of the partitions, and takes no lock to run Raft on them.
//!
//! Every decision is made by its [`Host`], which has no I/O and which the simulator runs too. The worker
//! only turns [inputs](Input) into calls on the host, and carries out the host's effects. A turn drains
//! whatever has queued, and ends in a few frames for each peer, one batch for the journal, and one list
//! of jobs for the apply pool. A worker never blocks.
//!
//! A worker reads its inputs from its mailbox in `node`, and may use `apply` and the folders below
//! that. It never calls a state machine itself, and knows nothing of the handles in `server`.

mod callers;
mod calls;
mod effects;
mod fetching;
mod journal;
mod metrics;
mod outbound;
mod replicas;
mod snapshots;
mod status;
mod turn;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use consensus::WorkerId;
use consensus::host::{Effects, Host, Setup};
use crossbeam_channel::Receiver;

use crate::api::Error;
use crate::apply::{Job, Pool};
use crate::node::Node;
use crate::node::input::Input;
use crate::node::mailbox::Mailbox;
use crate::snapshot::Content;
use callers::Callers;
use fetching::Fetches;
use journal::Journal;
use metrics::WorkerMetrics;
use outbound::Outbound;
use replicas::Replicas;
pub(crate) use status::gather_lags;

pub(crate) struct Worker {
    node: Arc<Node>,
    id: WorkerId,
    pool: Arc<Pool>,
    host: Host<Content>,
    /// The host is given these while its last effects are carried out.
    spare: Effects<Content>,
    replicas: Replicas,
    callers: Callers,
    outbound: Outbound,
    journal: Journal,
    fetches: Fetches,
    /// What this turn has for the apply pool.
    jobs: Vec<Job>,
    metrics: WorkerMetrics,
    /// How many nodes this one had met when the founders were last looked at.
    introductions: u64,
    has_failed: bool,
    is_exiting: bool,
}

impl Worker {
    pub(crate) fn new(node: Arc<Node>, id: WorkerId, pool: Arc<Pool>) -> Self {
        let mailbox = node.peers.mailboxes.get(id).expect("each worker has a mailbox");
        let settings = node.config.consensus();
        Self {
            id,
            pool,
            host: Host::new(Setup {
                node: node.id(),
                worker: id,
                settings,
                log_settings: node.config.log_settings(),
                losses: node.identity.losses(),
                seed: fastrand::u64(..),
            }),
            spare: Effects::default(),
            replicas: Replicas::default(),
            callers: Callers::default(),
            outbound: Outbound::new(id, settings.large_bytes),
            journal: Journal::new(node.wal.clone(), mailbox.sender.clone()),
            fetches: Fetches::default(),
            jobs: Vec::new(),
            metrics: WorkerMetrics::new(),
            introductions: 0,
            has_failed: false,
            is_exiting: false,
            node,
        }
    }

    pub(crate) fn run(mut self, inbox: &Receiver<Input>) {
        self.pool.add_thread();
        // A panic here is a broken invariant of Raft's. The node must not go on as if it were whole.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.take_turns(inbox))) {
            self.node.fail(Error::failed("a worker panicked"));
            self.node.peers.mailboxes.fail_node(Error::failed("a worker panicked"));
            resume_unwind(panic);
        }
    }

    fn mailbox(&self) -> &Mailbox {
        self.node.peers.mailboxes.get(self.id).expect("each worker has a mailbox")
    }
}
