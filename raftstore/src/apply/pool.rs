//! The threads that run one worker's state machines.
//!
//! Usually one thread is woken once, and runs all the jobs of a turn. If a job has waited for a whole
//! tick, because state machines are slow or blocked, another thread is woken or started. So the number
//! of threads follows the number of blocked machines, and not the number of partitions.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;
use consensus::{Index, Instant, PartitionId};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use metrics::{Histogram, histogram};
use parking_lot::Mutex;

use super::machine::Scratch;
use super::schedule::{POOL_BACKLOG_BYTES, Schedule};
use super::task::{Job, Waiters};
use crate::api::Error;
use crate::node::Node;
use crate::node::replica::Replica;
use crate::node::request::Responder;

/// The most threads in a pool, not counting those that are in stuck state machines.
const MAX_THREADS: usize = 32;
/// The most threads in a pool, counting the stuck ones too.
const MAX_THREADS_WITH_STUCK: usize = 256;
/// A thread that has had no work for this long ends, unless it is the pool's last.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Once the stream holds more bytes than this, its jobs are moved to the replicas' backlogs. Only a
/// backlog can tell the worker to hold a replica's entries back.
const STREAM_BYTES: usize = 32 << 20;

/// A signal to one idle thread. A thread that gets `Exit` passes it on to the next.
enum Wake {
    Work,
    Exit,
}

/// The apply pool of one worker: its threads, and the schedule that they take tasks from.
pub(crate) struct Pool {
    /// Jobs on their way to the schedule. They go through a channel, so that whoever submits them does
    /// not have to wait for the schedule's lock.
    arrivals: (Sender<Vec<Job>>, Receiver<Vec<Job>>),
    wakes: (Sender<Wake>, Receiver<Wake>),
    schedule: Mutex<Schedule>,
    /// The weight of the jobs that are in `arrivals` or in the stream.
    stream_bytes: AtomicUsize,
    /// The weight of all backlogs, copied from the schedule so that it can be read without the lock.
    backlog_bytes: AtomicUsize,
    /// Whether the last [`watch`](Self::watch) found work that had no thread.
    has_work: AtomicBool,
    is_closed: AtomicBool,
    pub(super) apply_seconds: Histogram,
}

/// Identifies one of a pool's threads to the code that runs on it.
#[derive(Clone, Copy)]
pub(super) struct PoolThread<'a> {
    pub(super) pool: &'a Pool,
    number: usize,
}

impl PoolThread<'_> {
    /// Records that this thread's machine is making progress, so that it is not taken for stuck. Moves
    /// the waiters for the entries up to `applied` into `done`.
    pub(super) fn progress(self, applied: Index, done: &mut Waiters) {
        self.pool.schedule.lock().progress(self.number, applied, done);
    }
}

impl Pool {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            arrivals: unbounded(),
            wakes: unbounded(),
            schedule: Mutex::default(),
            stream_bytes: AtomicUsize::new(0),
            backlog_bytes: AtomicUsize::new(0),
            has_work: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            apply_seconds: histogram!("raftstore_apply_seconds"),
        })
    }

    /// Claims a partition on `node`, and enters a new replica for it in this pool. The replica stays
    /// until its `Open` task fails or its `Close` task has run.
    pub(crate) fn claim(
        &self,
        node: &Arc<Node>,
        id: PartitionId,
        reserved: bool,
    ) -> Result<Arc<Replica>, Error> {
        let make = |key| Replica::new(node, id, reserved, key);
        node.registry.claim(id, || self.schedule.lock().admit(make))
    }

    /// Adds jobs to the stream, and makes sure that a thread will come for them.
    pub(crate) fn submit(&self, jobs: Vec<Job>) {
        let bytes: usize = jobs.iter().map(Job::weight).sum();
        let waiting = self.stream_bytes.fetch_add(bytes, Relaxed);
        self.arrivals.0.send(jobs).expect("the pool holds the receiver");
        // Check only after sending. Otherwise the pool could close in between, and nobody would answer
        // the callers in these jobs.
        if self.is_closed.load(SeqCst) {
            return self.close();
        }
        if waiting > STREAM_BYTES {
            self.with_schedule(true, Schedule::spill);
        }
        self.wake();
    }

    /// Queues a local query, which does not go through the worker.
    pub(crate) fn query(&self, replica: &Arc<Replica>, query: Option<Bytes>, responder: Responder) {
        self.submit(vec![Job::Query(Arc::clone(replica), query, responder)]);
    }

    /// Whether nothing is known to be waiting for a thread.
    pub(crate) fn is_idle(&self) -> bool {
        self.arrivals.1.is_empty() && !self.has_work.load(Relaxed)
    }

    /// The weight of all entries that wait to be applied, in the stream and in the backlogs.
    pub(crate) fn backlog_bytes(&self) -> usize {
        self.stream_bytes.load(Relaxed) + self.backlog_bytes.load(Relaxed)
    }

    /// Whether the waiting entries are over the pool's budget.
    pub(crate) fn is_behind(&self) -> bool {
        self.backlog_bytes() > POOL_BACKLOG_BYTES
    }

    /// The replicas that have a task under way or waiting for their machine.
    pub(crate) fn busy(&self) -> Vec<Arc<Replica>> {
        self.schedule.lock().busy().cloned().collect()
    }

    /// Does the pool's part of a tick. It finds the state machines that are stuck, and wakes or starts
    /// a thread if work has been waiting.
    pub(crate) fn watch(self: &Arc<Self>, now: Instant, stall_timeout: Duration) {
        let load = self.with_schedule(true, |schedule| {
            self.has_work.store(schedule.has_work(), Relaxed);
            schedule.watch(now, stall_timeout)
        });
        if load.is_waiting {
            if load.idle == 0 && load.working < MAX_THREADS && load.threads < MAX_THREADS_WITH_STUCK
            {
                self.add_thread();
            }
            self.wake();
        }
    }

    /// Starts one more thread. If the system has none to give, the next tick tries again.
    pub(crate) fn add_thread(self: &Arc<Self>) {
        let (pool, number) = (Arc::clone(self), self.schedule.lock().add_thread());
        let builder = std::thread::Builder::new().name("raft-apply".to_owned());
        if let Err(error) = builder.spawn(move || pool.work(number)) {
            self.schedule.lock().remove_thread(number, false);
            tracing::warn!("cannot start a thread for state machines: {error}");
        }
    }

    /// Abandons every task that is left, and tells the threads to end. A thread that is inside a state
    /// machine ends when that call returns.
    pub(crate) fn close(&self) {
        let was_closed = self.is_closed.swap(true, SeqCst);
        self.with_schedule(true, Schedule::abandon);
        if !was_closed {
            self.signal(Wake::Exit);
        }
    }

    /// Wakes one thread, unless a signal is already waiting for one.
    fn wake(&self) {
        if self.wakes.1.is_empty() {
            self.signal(Wake::Work);
        }
    }

    fn signal(&self, wake: Wake) {
        self.wakes.0.send(wake).expect("the pool holds the receiver");
    }

    /// Runs `act` under the schedule's lock. With `takes_arrivals`, the jobs that have arrived are
    /// first added to the stream. Whatever `act` abandons is answered and dropped after the lock is
    /// released.
    #[inline]
    fn with_schedule<T>(&self, takes_arrivals: bool, act: impl FnOnce(&mut Schedule) -> T) -> T {
        let mut schedule = self.schedule.lock();
        if takes_arrivals {
            schedule.extend(self.arrivals.1.try_iter().flatten());
        }
        let result = act(&mut schedule);
        if schedule.dispatched_bytes > 0 {
            self.stream_bytes.fetch_sub(std::mem::take(&mut schedule.dispatched_bytes), Relaxed);
        }
        self.backlog_bytes.store(schedule.backlog_bytes, Relaxed);
        let abandoned = schedule.abandoned.take();
        drop(schedule);
        for (replica, responder) in abandoned.into_iter().flat_map(|abandoned| abandoned.reads) {
            responder.respond(Err(replica.check_running().err().unwrap_or(Error::Overloaded)));
        }
        result
    }

    /// The main loop of the thread with this number.
    fn work(&self, number: usize) {
        let mut scratch = Scratch::default();
        loop {
            match self.wakes.1.recv_timeout(IDLE_TIMEOUT) {
                Ok(Wake::Work) => self.run_tasks(PoolThread { pool: self, number }, &mut scratch),
                Ok(Wake::Exit) | Err(RecvTimeoutError::Disconnected) => {
                    return self.signal(Wake::Exit);
                }
                Err(RecvTimeoutError::Timeout)
                    if self.schedule.lock().remove_thread(number, true) =>
                {
                    return;
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    /// Runs tasks until there are none left. Each pass takes the lock once, both to hand back the last
    /// machine and to take the next.
    fn run_tasks(&self, thread: PoolThread<'_>, scratch: &mut Scratch) {
        let (mut finished, mut block) = (None, None);
        loop {
            let mut task = None;
            let run = self.with_schedule(false, |schedule| {
                finished
                    .take()
                    .into_iter()
                    .for_each(|machine| schedule.finish(thread.number, machine));
                schedule.drop_finished_block();
                if schedule.is_stream_empty() {
                    schedule.extend(self.arrivals.1.try_iter().flatten());
                }
                let run = schedule.next_run(thread.number, &mut block);
                if run.is_none() {
                    task = schedule.next(thread.number);
                }
                run
            });
            finished = Some(match (run, &block, task) {
                (Some((machine, run)), Some(block), _) => {
                    Some(machine.run_held(block, run, thread, scratch))
                }
                (.., Some((machine, task, is_awaited))) => {
                    machine.run(task, is_awaited, thread, scratch)
                }
                // The rest of the stream went to backlogs, and more jobs have arrived. This thread may
                // have consumed their wake, so it must take them itself.
                _ if !self.arrivals.1.is_empty() => continue,
                _ => return scratch.commands.release(),
            });
        }
    }
}
