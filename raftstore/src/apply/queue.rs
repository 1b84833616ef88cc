//! One replica's queue of tasks, and the callers that wait for its commands.
//!
//! A read is right because of where it is in this queue: behind every entry that it must see.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use consensus::{Entry, SnapshotMeta};

use super::{Closing, Opener, Save};
use crate::monitor::STALLS;
use crate::replica::Replica;
use crate::request::Responder;
use crate::snapshot::Content;
use crate::worker::Worker;
use crate::{Error, Index, NodeId, Term};

/// A replica that is this many bytes behind is given no more, and is later fed from disk.
const BACKLOG_BYTES: usize = 8 << 20;

pub(crate) enum Task {
    Open(Box<Opener>),
    Apply {
        first: Index,
        entries: Vec<Entry>,
        bytes: usize,
        /// When it was queued, if it is in the sample that is timed.
        queued: Option<Instant>,
    },
    /// A query; with `None`, a read barrier.
    Read(Option<Bytes>, Responder),
    Restore(Box<(SnapshotMeta, Content)>),
    Save(Save),
    Leader(Option<NodeId>, Term),
    /// Tell the worker that the log is applied up to here.
    Report(Index),
    Close(Box<Closing>),
}

#[derive(Default)]
pub(crate) struct Queue {
    tasks: VecDeque<Task>,
    /// The callers of entries that have been queued, in order of index.
    waiters: VecDeque<(Index, Responder)>,
    backlog_bytes: usize,
    /// Counts signs of life, for the pool's watch.
    beats: u32,
    /// The replica is in the pool's queue, or on one of its threads.
    scheduled: bool,
    /// The worker is holding entries back, and must be told when the backlog is gone.
    pub(crate) paused: bool,
    pub(crate) stalled: bool,
    closed: bool,
    /// More entries are likely to follow, and the worker will say when to shrink.
    keeps_buffers: bool,
}

impl Queue {
    /// Counts a sign of life. Returns whether it ends a stall.
    fn beat(&mut self) -> bool {
        self.beats = self.beats.wrapping_add(1);
        std::mem::take(&mut self.stalled)
    }

    fn shrink(&mut self) {
        self.tasks.shrink_to_fit();
        self.waiters.shrink_to_fit();
    }
}

impl Replica {
    /// Queues a task. No thread is woken, so that a worker can queue a whole turn's first.
    pub(crate) fn enqueue(self: &Arc<Self>, task: Task) {
        let mut queue = self.queue.lock();
        match task {
            Task::Read(_, responder) if queue.closed || queue.stalled => {
                drop(queue);
                responder.respond(Err(self.check_running().err().unwrap_or(Error::Overloaded)));
            }
            _ if queue.closed => drop(queue),
            task => self.push(&mut queue, task),
        }
    }

    /// Queues committed entries with their callers. Returns whether the worker must hold back more.
    pub(crate) fn enqueue_entries(
        self: &Arc<Self>,
        first: Index,
        entries: Vec<Entry>,
        bytes: usize,
        queued: Option<Instant>,
        waiters: impl Iterator<Item = (Index, Responder)>,
    ) -> bool {
        let pool_is_behind = self.mailbox().pool.add_backlog(bytes);
        let mut queue = self.queue.lock();
        queue.keeps_buffers = true;
        queue.waiters.extend(waiters);
        let was_behind = queue.backlog_bytes > 0;
        queue.backlog_bytes += bytes;
        queue.paused |= was_behind && (pool_is_behind || queue.backlog_bytes > BACKLOG_BYTES);
        self.push(&mut queue, Task::Apply { first, entries, bytes, queued });
        let (paused, unanswerable) =
            (queue.paused, queue.stalled.then(|| std::mem::take(&mut queue.waiters)));
        drop((queue, unanswerable));
        paused
    }

    fn push(self: &Arc<Self>, queue: &mut Queue, task: Task) {
        queue.tasks.reserve_exact(usize::from(queue.tasks.capacity() == 0));
        queue.tasks.push_back(task);
        if !std::mem::replace(&mut queue.scheduled, true) {
            self.mailbox().pool.schedule(Arc::clone(self));
        }
    }

    /// Ends a task that held `bytes` of backlog, and takes the next. With none, the thread that
    /// calls this no longer has the replica.
    pub(super) fn next_task(self: &Arc<Self>, bytes: usize) -> Option<Task> {
        let mut queue = self.queue.lock();
        queue.backlog_bytes -= bytes;
        let resumes = queue.backlog_bytes == 0 && std::mem::take(&mut queue.paused);
        if queue.beat() || resumes {
            self.tell_worker(Worker::on_apply_news);
        }
        let task = queue.tasks.pop_front();
        queue.scheduled = task.is_some();
        if task.is_none() && !queue.keeps_buffers {
            queue.shrink();
        }
        task
    }

    /// Gives the queue's buffers back, now or when it is next empty.
    pub(crate) fn shrink_queue(&self) {
        let mut queue = self.queue.lock();
        queue.keeps_buffers = false;
        queue.shrink();
    }

    /// Gives a task back, and puts the replica behind the others that have work.
    pub(super) fn requeue(self: &Arc<Self>, task: Task) {
        self.queue.lock().tasks.push_front(task);
        self.mailbox().pool.schedule(Arc::clone(self));
    }

    /// Notes that the state machine is getting on, and moves the callers of the entries up to
    /// `applied` to `done`.
    pub(super) fn progress(self: &Arc<Self>, applied: Index, done: &mut Vec<(Index, Responder)>) {
        let mut queue = self.queue.lock();
        done.extend(std::iter::from_fn(|| {
            queue.waiters.pop_front_if(|(index, _)| *index <= applied)
        }));
        if queue.beat() {
            self.tell_worker(Worker::on_apply_news);
        }
    }

    pub(super) fn beats(&self) -> u32 {
        self.queue.lock().beats
    }

    /// Declares the state machine stuck, unless it has moved since `beats`. Nobody is left waiting.
    pub(super) fn stall(self: &Arc<Self>, beats: u32) {
        let mut queue = self.queue.lock();
        if queue.beats != beats || !queue.scheduled || std::mem::replace(&mut queue.stalled, true) {
            return;
        }
        let waiters = std::mem::take(&mut queue.waiters);
        let (reads, others) = queue
            .tasks
            .drain(..)
            .partition::<VecDeque<_>, _>(|task| matches!(task, Task::Read(..)));
        queue.tasks = others;
        drop((queue, waiters));
        metrics::counter!(STALLS).increment(1);
        tracing::warn!(partition = %self.id, "its state machine is stuck, so the replica will not lead until that moves");
        reads.into_iter().for_each(|read| self.enqueue(read));
        self.tell_worker(Worker::on_apply_news);
    }

    /// Takes no more tasks, and ends those that are left.
    pub(crate) fn abandon(self: &Arc<Self>) {
        self.mark_ended(Error::ShutDown);
        let mut queue = self.queue.lock();
        queue.closed = true;
        let (tasks, waiters) =
            (std::mem::take(&mut queue.tasks), std::mem::take(&mut queue.waiters));
        drop((queue, waiters));
        tasks.into_iter().for_each(|task| self.enqueue(task));
    }
}
