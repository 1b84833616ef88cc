//! A worker: one thread that owns a share of the partitions, and takes no lock to run Raft on them.
//!
//! Every decision is made by the worker's [`Host`], which does no I/O and which the simulator runs too.
//! The worker only turns [inputs](Input) into calls on the host, and carries out the effects that come
//! back. It works in *turns*:
//!
//! 1. `turn` drains the mailbox, reads the clocks, and gives the host each input. `calls` handles the
//!    requests that peers forward, and `replicas` opens and closes replicas. Whoever waits for an
//!    answer is kept in `callers`, and `awaiting` hurries a replica that someone waits for.
//! 2. `effects` sorts what the host asks for. Records go to `journal`, packets to `outbound`, reads of
//!    the log to `fetching`, and snapshots for followers to `snapshots`.
//! 3. The turn ends by sending a few frames to each peer, one batch to the journal, and one list of
//!    jobs to the apply pool.
//!
//! A worker never blocks: other threads do its disk and network I/O, and report back to its mailbox in
//! `node`. It may use `apply` and the folders below that. It never calls a state machine itself, and
//! knows nothing of the handles in `server`.

mod awaiting;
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
use awaiting::Awaited;
use callers::Callers;
use fetching::Fetches;
use journal::Journal;
use metrics::WorkerMetrics;
use outbound::Outbound;
use replicas::Replicas;
pub(crate) use status::gather_lags;

/// The state of one worker thread: its host, and what the worker needs to carry out the host's effects.
pub(crate) struct Worker {
    node: Arc<Node>,
    id: WorkerId,
    pool: Arc<Pool>,
    host: Host<Content>,
    /// Empty lists of effects, which the host gets in exchange for its full ones. Swapping the two
    /// keeps their allocations.
    spare: Effects<Content>,
    replicas: Replicas,
    callers: Callers,
    awaited: Awaited,
    outbound: Outbound,
    journal: Journal,
    fetches: Fetches,
    /// The jobs that have not been submitted to the apply pool yet.
    jobs: Vec<Job>,
    metrics: WorkerMetrics,
    /// The identity's count of meetings with peers, as of the last check on the waiting founders.
    introductions: u64,
    /// Whether the node has failed. The worker then waits for no more journal syncs.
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
            awaited: Awaited::default(),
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

    /// Starts the apply pool's first thread, and takes turns until the worker is told to exit.
    pub(crate) fn run(mut self, inbox: &Receiver<Input>) {
        self.pool.add_thread();
        // A panic here means that one of Raft's invariants is broken, so the whole node must stop.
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
