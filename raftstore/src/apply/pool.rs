//! The threads that run one worker's state machines.
//!
//! Usually one thread runs a whole turn's replicas, woken once. When a replica has waited for a
//! whole tick, because state machines are slow or blocked, another thread is woken or started, so
//! the number of threads follows the number of blocked machines and not that of partitions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use consensus::Instant;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use metrics::{Histogram, histogram};
use parking_lot::Mutex;

use super::runner::{Scratch, serve};
use crate::replica::Replica;

/// The most threads, not counting those in state machines that are stuck.
const MAX_THREADS: usize = 32;
/// The most threads, with those.
const MAX_THREADS_WITH_STUCK: usize = 256;
/// How long a thread other than the last stays without work.
const IDLE_LIFE: Duration = Duration::from_secs(10);
/// Past this many bytes of entries in all queues, a replica that is behind at all is given no more.
pub(crate) const POOL_BACKLOG_BYTES: usize = 128 << 20;

enum Wake {
    Work,
    Exit,
}

/// What one thread is running.
struct Run {
    replica: Arc<Replica>,
    /// The replica's beats, and when the watch first saw them.
    seen: Option<(u32, Instant)>,
}

type Seat = Mutex<Option<Run>>;

pub(crate) struct Pool {
    /// No thread ever blocks on this, so filling it wakes nobody.
    runnable: (Sender<Arc<Replica>>, Receiver<Arc<Replica>>),
    wakes: (Sender<Wake>, Receiver<Wake>),
    seats: Mutex<Vec<Arc<Seat>>>,
    taken: AtomicU64,
    /// What `taken` will be once all that was runnable at the last tick has been.
    due: AtomicU64,
    /// The same for an earlier tick, with its time, until it has been reached.
    overdue: Mutex<(u64, Instant)>,
    backlog_bytes: AtomicUsize,
    pub(super) apply_seconds: Histogram,
}

impl Pool {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            runnable: unbounded(),
            wakes: unbounded(),
            seats: Mutex::default(),
            taken: AtomicU64::new(0),
            due: AtomicU64::new(0),
            overdue: Mutex::default(),
            backlog_bytes: AtomicUsize::new(0),
            apply_seconds: histogram!("raftstore_apply_seconds"),
        })
    }

    pub(super) fn schedule(&self, replica: Arc<Replica>) {
        self.runnable.0.send(replica).expect("the pool holds the receiver");
    }

    /// Makes sure that a thread will come for what is scheduled.
    pub(crate) fn wake(&self) {
        if !self.runnable.1.is_empty() && self.wakes.1.is_empty() {
            self.signal(Wake::Work);
        }
    }

    /// Returns whether the queues hold too much.
    pub(super) fn add_backlog(&self, bytes: usize) -> bool {
        self.backlog_bytes.fetch_add(bytes, Relaxed) > POOL_BACKLOG_BYTES
    }

    pub(super) fn remove_backlog(&self, bytes: usize) {
        self.backlog_bytes.fetch_sub(bytes, Relaxed);
    }

    /// Whether no replica is waiting for a thread.
    pub(crate) fn is_idle(&self) -> bool {
        self.runnable.1.is_empty()
    }

    pub(crate) fn backlog_bytes(&self) -> usize {
        self.backlog_bytes.load(Relaxed)
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.backlog_bytes() > POOL_BACKLOG_BYTES
    }

    /// The pool's part of a tick: finds state machines that are stuck, and replicas that are waiting.
    pub(crate) fn watch(self: &Arc<Self>, now: Instant, stall_timeout: Duration) {
        let (mut threads, mut idle, mut working) = (0, 0, 0);
        for seat in self.seats.lock().iter() {
            threads += 1;
            let mut seat = seat.lock();
            let Some(run) = &mut *seat else {
                idle += 1;
                continue;
            };
            let beats = run.replica.beats();
            let (_, since) = *run
                .seen
                .insert(run.seen.filter(|(seen, _)| *seen == beats).unwrap_or((beats, now)));
            if now - since > stall_timeout {
                run.replica.stall(beats);
            } else {
                working += 1;
            }
        }
        let taken = self.taken.load(Relaxed);
        let due = taken + self.runnable.1.len() as u64;
        if self.due.swap(due, Relaxed) > taken {
            if idle == 0 && working < MAX_THREADS && threads < MAX_THREADS_WITH_STUCK {
                self.add_thread();
            }
            self.wake();
        }
        let mut overdue = self.overdue.lock();
        let waiting = overdue.0.saturating_sub(taken);
        if waiting == 0 || now - overdue.1 > stall_timeout {
            *overdue = (due, now);
            self.stall_first(waiting as usize);
        }
    }

    /// A replica that gets no thread, as when a store under all the machines hangs, is as stuck as
    /// one that has a thread and does not move.
    fn stall_first(&self, count: usize) {
        if count > 0 {
            let waiting: Vec<_> = self.runnable.1.try_iter().take(self.runnable.1.len()).collect();
            waiting.iter().take(count).for_each(|replica| replica.stall(replica.beats()));
            waiting.into_iter().for_each(|replica| self.schedule(replica));
            self.wake();
        }
    }

    /// Starts one more thread. If the system has none to give, the next tick tries again.
    pub(crate) fn add_thread(self: &Arc<Self>) {
        let seat = Arc::<Seat>::default();
        let mut seats = self.seats.lock();
        let (pool, own_seat) = (Arc::clone(self), Arc::clone(&seat));
        match std::thread::Builder::new()
            .name("raft-apply".to_owned())
            .spawn(move || pool.work(&own_seat))
        {
            Ok(_) => seats.push(seat),
            Err(error) => tracing::warn!("cannot start a thread for state machines: {error}"),
        }
    }

    /// Lets the threads end. One that is in a state machine ends when that returns.
    pub(crate) fn close(&self) {
        self.runnable.1.try_iter().for_each(drop);
        self.signal(Wake::Exit);
    }

    fn signal(&self, wake: Wake) {
        self.wakes.0.send(wake).expect("the pool holds the receiver");
    }

    fn work(&self, seat: &Arc<Seat>) {
        let mut scratch = Scratch::default();
        loop {
            match self.wakes.1.recv_timeout(IDLE_LIFE) {
                Ok(Wake::Work) => {}
                Ok(Wake::Exit) | Err(RecvTimeoutError::Disconnected) => {
                    return self.signal(Wake::Exit);
                }
                Err(RecvTimeoutError::Timeout) => {
                    let mut seats = self.seats.lock();
                    if seats.len() > 1 {
                        return seats.retain(|other| !Arc::ptr_eq(other, seat));
                    }
                }
            }
            for replica in self.runnable.1.try_iter() {
                self.taken.fetch_add(1, Relaxed);
                *seat.lock() = Some(Run { replica: Arc::clone(&replica), seen: None });
                serve(&replica, &mut scratch);
            }
            *seat.lock() = None;
        }
    }
}
