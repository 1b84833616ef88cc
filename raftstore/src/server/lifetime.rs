//! Starts a node's threads, and stops them in an order that loses nothing.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use consensus::{PartitionId, WorkerId};
use crossbeam_channel::{Receiver, Sender};
use tokio::runtime::Runtime;
use tokio::sync::{oneshot, watch};
use wal::Wal;

use super::errands;
use super::hosting::Hosting;
use super::ticker::Ticker;
use crate::api::{BoxError, Error, StartError};
use crate::apply::Pool;
use crate::identity::{Identity, LOG_FOLDER_NAME, Stamps, rollback_witness};
use crate::node::digests::Digests;
use crate::node::errands::Errands;
use crate::node::input::{Control, ShutdownMode};
use crate::node::mailbox::Mailboxes;
use crate::node::peers::Peers;
use crate::node::registry::Registry;
use crate::node::{Config, Node};
use crate::snapshot::Store;
use crate::transport::transfer::RateLimit;
use crate::transport::{self, Seeds, Transport};
use crate::worker::Worker;

/// How many election timeouts a shutdown waits for other nodes to take over this node's leaderships.
const HANDOVER_TIMEOUTS: u32 = 2;
/// How many election timeouts a shutdown then waits for the state machines to close.
const CLOSING_TIMEOUTS: u32 = 5;
/// How long a shutdown waits for the log to close. This is a fixed time, because the disk's speed has
/// nothing to do with the election timeout.
const LOG_CLOSING_TIME: Duration = Duration::from_secs(30);

/// The apply pool of each worker, in the order of their mailboxes.
pub(super) type Pools = Vec<Arc<Pool>>;

/// Keeps a node running. The server and all its handles share one, and dropping it stops the node
/// abruptly, in the background.
pub(crate) struct Running {
    node: Arc<Node>,
    pools: Pools,
    pub(super) hosting: Arc<Hosting>,
    stop: Sender<ShutdownMode>,
    /// The result of the shutdown, once it has finished.
    stopped: watch::Receiver<Option<Result<(), Error>>>,
}

impl Running {
    /// Starts a node. One thread of its own opens the node, runs its tick loop and stops it, so that
    /// none of this blocks the caller's executor.
    pub(crate) async fn start(config: Config) -> Result<Self, StartError> {
        config.check()?;
        let (report_start, started) = oneshot::channel();
        let (report_stop, stopped) = watch::channel(None);
        let (stop, stop_request) = crossbeam_channel::bounded(1);
        spawn("raft-tick", move || match NodeThreads::start(config) {
            Ok(threads) => {
                // If the caller has given up waiting, it has dropped `stop` too, and that stops the
                // node.
                let _ =
                    report_start.send(Ok((Arc::clone(&threads.hosting), threads.pools.clone())));
                report_stop.send_replace(Some(threads.run(&stop_request)));
            }
            Err(error) => drop(report_start.send(Err(error))),
        })?;
        let (hosting, pools) = started.await.map_err(system)??;
        Ok(Self { node: Arc::clone(&hosting.node), pools, hosting, stop, stopped })
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// The pool that runs this partition's state machine.
    pub(crate) fn pool(&self, id: PartitionId) -> &Pool {
        &self.pools[self.node.peers.mailboxes.position_of(id)]
    }

    /// Stops the node, and waits until it has stopped. Any number of callers may wait. The first
    /// decides the mode, and all get the same result.
    pub(crate) async fn stop(&self, mode: ShutdownMode) -> Result<(), Error> {
        self.node.stopped.get_or_init(|| Error::ShutDown);
        let _ = self.stop.try_send(mode);
        let mut stopped = self.stopped.clone();
        let result = stopped.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(Error::failed("the server panicked while it shut down")))
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "node {}", self.node.id())
    }
}

/// The threads of a running node, as the tick thread owns them.
struct NodeThreads {
    node: Arc<Node>,
    pools: Pools,
    hosting: Arc<Hosting>,
    runtime: Runtime,
    workers: Vec<JoinHandle<()>>,
}

impl NodeThreads {
    /// Opens the data folder and the log, and starts the transport and the workers.
    fn start(config: Config) -> Result<Self, StartError> {
        set_batch_scheduling();
        // Bind the port first, so that a node that cannot have it leaves no new folder behind.
        let socket = transport::bind(config.address)
            .map_err(|error| StartError::Listen(config.address, error))?;
        let identity = Arc::new(
            Identity::open(&config.folder, &config.cluster_name, config.node).map_err(folder)?,
        );
        if let Some(witness) = rollback_witness(&config.folder).map_err(folder)? {
            return Err(StartError::RolledBack(witness));
        }
        let seeds = config.seeds.clone().map(|addresses| {
            let advertised = config.advertised.clone();
            identity.load_book().map(|stored| Seeds { addresses, advertised, stored })
        });
        let seeds = seeds.transpose().map_err(folder)?;
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(config.workers).thread_name("raft-io").enable_all();
        let runtime = runtime.build().map_err(system)?;

        let (mailboxes, inboxes) = Mailboxes::new(&config);
        let pools: Pools = mailboxes.iter().map(|_| Pool::new()).collect();
        let wal = open_log(&config, Arc::clone(&mailboxes)).map_err(folder)?;
        let counted = wal.clone();
        let stamps = Stamps::begin(&config.folder, move || counted.synced_writes());
        let stamps = Arc::new(stamps.map_err(folder)?);
        let snapshots =
            Store::open(&config.folder, &wal, runtime.handle().clone()).map_err(folder)?;
        let peers = Arc::new(Peers::new(config.consensus(), mailboxes, Arc::clone(&snapshots)));
        let settings = transport::Settings {
            socket,
            identity: Arc::clone(&identity),
            stamps: Arc::clone(&stamps),
            trust: config.trust.clone(),
            seeds,
            heartbeat: config.heartbeat,
            election_timeout: config.election_timeout,
        };
        let transport = runtime
            .block_on(async { Transport::start(settings, peers.clone()) })
            .map_err(system)?;
        let (errands, inbox) = Errands::new();
        let node = Arc::new(Node {
            snapshot_rate: RateLimit::new(config.snapshot_bytes_per_second),
            config,
            identity,
            stamps,
            wal,
            snapshots,
            transport,
            peers,
            runtime: runtime.handle().clone(),
            registry: Registry::default(),
            errands,
            digests: Digests::new(),
            contradicted: Default::default(),
            stopped: OnceLock::new(),
        });

        let hosting = Arc::new(Hosting::new(Arc::clone(&node), pools.clone()));
        runtime.spawn(errands::serve(Arc::clone(&hosting), inbox));

        let mut threads = Self { node, pools, hosting, runtime, workers: Vec::new() };
        for (id, inbox) in (0..).zip(inboxes) {
            let (node, pool) =
                (Arc::clone(&threads.node), Arc::clone(&threads.pools[usize::from(id)]));
            match spawn("raft-worker", move || Worker::new(node, WorkerId(id), pool).run(&inbox)) {
                Ok(worker) => threads.workers.push(worker),
                Err(error) => {
                    let _ = threads.finish();
                    return Err(error);
                }
            }
        }
        Ok(threads)
    }

    /// Ticks until asked to stop, and then closes the replicas and stops the node. A graceful stop
    /// first hands the leaderships over. An abrupt one first ends the links, so that peers hear nothing
    /// more.
    fn run(self, stop_request: &Receiver<ShutdownMode>) -> Result<(), Error> {
        let node = &self.node;
        let mut ticker = Ticker::new(node, &self.pools);
        let mode = ticker.run_until(stop_request, None).unwrap_or(ShutdownMode::Abrupt);
        node.stopped.get_or_init(|| Error::ShutDown);
        let mailboxes = &node.peers.mailboxes;
        if mode == ShutdownMode::Graceful {
            // Each worker drops its sender when it has handed over, and the last drop ends the wait.
            let (working, done) = crossbeam_channel::bounded::<()>(0);
            mailboxes.tell_all(move || Control::HandOver(working.clone()));
            ticker.run_until(&done, Some(node.config.election_timeout * HANDOVER_TIMEOUTS));
        } else {
            self.runtime.block_on(node.transport.close());
        }
        mailboxes.tell_all(|| Control::ShutDown(mode));
        let (working, done) = crossbeam_channel::bounded::<()>(0);
        node.registry.when_empty(working);
        ticker.run_until(&done, Some(node.config.election_timeout * CLOSING_TIMEOUTS));
        self.finish()
    }

    /// Ends the node's threads and closes its log. It does not wait for state machines that are still
    /// busy.
    fn finish(self) -> Result<(), Error> {
        let Self { node, pools, hosting, runtime, workers } = self;
        runtime.block_on(node.transport.close());
        node.peers.mailboxes.tell_all(|| Control::Exit);
        let has_panicked =
            workers.into_iter().map(JoinHandle::join).filter(Result::is_err).count() > 0;
        for replica in node.registry.take_all() {
            tracing::warn!(partition = %replica.id, "shutting down without waiting for this state machine");
            replica.mark_ended(Error::ShutDown);
        }
        pools.iter().for_each(|pool| pool.close());
        node.snapshots.close();
        runtime.shutdown_timeout(node.config.election_timeout);
        hosting.drop_factory();
        let closed = close_log(&node);
        node.peers.events.end();
        if has_panicked { Err(Error::failed("a worker panicked")) } else { closed }
    }
}

/// Opens the write-ahead log, and has it tell the workers when a checkpoint is due or the disk fails.
fn open_log(config: &Config, mailboxes: Arc<Mailboxes>) -> Result<Wal, wal::Error> {
    let workers = Arc::clone(&mailboxes);
    let mut options = wal::Options::default()
        .before_checkpoint(move |guard| workers.tell_all(|| Control::Checkpoint(guard.clone())))
        .journal_bytes(config.journal_bytes)
        .leave_free(config.leave_free)
        .on_failure(move |error| mailboxes.fail_node(Error::failed(error)));
    if let Some(file_system) = &config.file_system {
        options = options.file_system(Arc::clone(file_system));
    }
    Wal::open(&config.folder.join(LOG_FOLDER_NAME), options)
}

/// Closes the log and unlocks the data folder. This runs on a thread of its own, so that a disk that
/// hangs cannot hang the shutdown. The folder then stays locked until the disk answers.
fn close_log(node: &Arc<Node>) -> Result<(), Error> {
    let (report, closed) = crossbeam_channel::bounded(1);
    let owned = Arc::clone(node);
    let close = move || {
        let result = owned.wal.close().map_err(Error::failed);
        owned.stamps.close();
        owned.identity.release();
        let _ = report.send(result);
    };
    spawn("raft-close", close).map_err(Error::failed)?;
    closed.recv_timeout(LOG_CLOSING_TIME).unwrap_or_else(|_| {
        Err(Error::failed("the disk does not answer, so the log is still open"))
    })
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, StartError> {
    thread::Builder::new().name(name.to_owned()).spawn(work).map_err(system)
}

fn system(error: impl Into<BoxError>) -> StartError {
    StartError::System(error.into())
}

fn folder(error: impl Into<BoxError>) -> StartError {
    StartError::Folder(error.into())
}

/// Gives this thread Linux's `SCHED_BATCH` policy, which the node's other threads then inherit.
///
/// Those threads form a pipeline. Under the usual policy, a thread that is woken takes the core from
/// the thread that feeds it, so on a busy machine each runs in many short bursts. Under the batch
/// policy, a woken thread takes an idle core, or waits for one and then finds more work queued. Its
/// share of the processor is the same.
fn set_batch_scheduling() {
    use scheduler::{Policy, get_self_policy, set_self_policy};
    // Only the default policy is replaced, since any other is the operator's choice. If the system
    // refuses the change, the node is only slower. The `scheduler` crate panics on a policy that it
    // does not know, so the panic is caught.
    if matches!(std::panic::catch_unwind(get_self_policy), Ok(Ok(Policy::Other))) {
        _ = set_self_policy(Policy::Batch, 0);
    }
}
