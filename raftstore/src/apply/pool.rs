//! The threads that run one worker's state machines.
//!
//! Usually one thread runs a whole turn's jobs, woken once. When a job has waited for a whole tick,
//! because state machines are slow or blocked, another thread is woken or started, so the number of
//! threads follows the number of blocked machines and not that of partitions.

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

/// The most threads, not counting those in state machines that are stuck.
const MAX_THREADS: usize = 32;
/// The most threads, with those.
const MAX_THREADS_WITH_STUCK: usize = 256;
/// How long a thread other than the last stays without work.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this many bytes the stream is moved to the backlogs, which can push back on their replicas.
const STREAM_BYTES: usize = 32 << 20;

enum Wake {
    Work,
    Exit,
}

pub(crate) struct Pool {
    /// Jobs on their way to the schedule, so that whoever brings them never waits for its lock.
    arrivals: (Sender<Vec<Job>>, Receiver<Vec<Job>>),
    wakes: (Sender<Wake>, Receiver<Wake>),
    schedule: Mutex<Schedule>,
    /// The weight of the jobs that have arrived or are in the stream, and of the backlogs.
    stream_bytes: AtomicUsize,
    backlog_bytes: AtomicUsize,
    /// The watch last found work that had no thread.
    has_work: AtomicBool,
    is_closed: AtomicBool,
    pub(super) apply_seconds: Histogram,
}

/// One of a pool's threads, as the code that runs on it refers to it.
#[derive(Clone, Copy)]
pub(super) struct PoolThread<'a> {
    pub(super) pool: &'a Pool,
    number: usize,
}

impl PoolThread<'_> {
    /// Shows that the machine is getting on, and moves those who wait for the entries up to `applied`
    /// to `done`.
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

    /// Claims a partition on `node`, and enters its replica in this pool. It stays until a task fails
    /// to open it, or closes it.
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
        if self.is_closed.load(SeqCst) {
            return self.close();
        }
        if waiting > STREAM_BYTES {
            self.with_schedule(true, Schedule::spill);
        }
        self.wake();
    }

    pub(crate) fn query(&self, replica: &Arc<Replica>, query: Bytes, responder: Responder) {
        self.submit(vec![Job::Query(Arc::clone(replica), query, responder)]);
    }

    /// Whether nothing is known to be waiting for a thread.
    pub(crate) fn is_idle(&self) -> bool {
        self.arrivals.1.is_empty() && !self.has_work.load(Relaxed)
    }

    /// The weight of all entries that wait.
    pub(crate) fn backlog_bytes(&self) -> usize {
        self.stream_bytes.load(Relaxed) + self.backlog_bytes.load(Relaxed)
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.backlog_bytes() > POOL_BACKLOG_BYTES
    }

    /// The replicas that have a task under way or waiting for their machine.
    pub(crate) fn busy(&self) -> Vec<Arc<Replica>> {
        self.schedule.lock().busy().cloned().collect()
    }

    /// The pool's part of a tick: finds state machines that are stuck, and jobs that are waiting.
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

    /// Ends every task that is left, and lets the threads end. One that is in a state machine ends
    /// when that returns.
    pub(crate) fn close(&self) {
        let was_closed = self.is_closed.swap(true, SeqCst);
        self.with_schedule(true, Schedule::abandon);
        if !was_closed {
            self.signal(Wake::Exit);
        }
    }

    fn wake(&self) {
        if self.wakes.1.is_empty() {
            self.signal(Wake::Work);
        }
    }

    fn signal(&self, wake: Wake) {
        self.wakes.0.send(wake).expect("the pool holds the receiver");
    }

    /// Runs `act` under the lock, after taking in the jobs that have arrived if it `takes_arrivals`.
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
                // What was left of the stream has gone to backlogs, and this thread has used up the wake
                // for whatever arrived meanwhile.
                _ if !self.arrivals.1.is_empty() => continue,
                _ => return scratch.commands.release(),
            });
        }
    }
}
