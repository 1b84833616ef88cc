//! Decides which task each of a pool's threads runs next, and detects state machines that are stuck.
//! The pool keeps all of this under one lock.
//!
//! A machine is either in its entry here or on one thread, so calls on it never overlap. A replica has
//! a backlog only while tasks have had to wait for it, so an idle replica holds no queue.
//!
//! The schedule reads no clock. Its time is that of the last [`watch`](Schedule::watch), which runs
//! once in each tick.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use consensus::{Block, FAR_AHEAD, Index, Instant, NEAR_AHEAD};
use slab::Slab;

use super::entries::{Entries, Entry};
use super::machine::Machine;
use super::task::{Job, Task, Waiters};
use crate::node::replica::{PoolKey, Replica};
use crate::node::request::Responder;
use crate::node::series::STALLS;

/// Once a replica's backlog holds more bytes than this, its worker is told to hold its entries back.
/// They are later read from the log.
const BACKLOG_BYTES: usize = 8 << 20;
/// Once all backlogs together hold more bytes than this, entries are held back for any replica that is
/// behind at all.
pub(crate) const POOL_BACKLOG_BYTES: usize = 128 << 20;

/// A run of the block that the thread already holds. Nearly all work is of this kind, so unlike a
/// [`Task::Run`] it takes no reference of its own to the block.
#[derive(Clone, Copy)]
pub(super) struct HeldRun {
    pub(super) position: usize,
    /// Whether a caller waits for the run's entries.
    pub(super) is_awaited: bool,
}

/// What one thread is running.
#[derive(Default)]
struct ThreadState {
    /// The replica whose machine the thread has, or `None` if the thread is idle.
    key: Option<PoolKey>,
    /// The last index of the run that the thread is applying, or 0 for any other task.
    last: Index,
    /// The callers that wait for the task's entries. They are kept here and not on the thread, so that
    /// they can be answered if the machine gets stuck.
    waiters: VecDeque<(Index, Responder)>,
    /// When the task started, or last reported progress.
    moved: Instant,
    /// Flips with each pick, so that the thread alternates between the backlogs and the stream.
    prefers_backlog: bool,
}

/// Work that has been refused or abandoned. The pool disposes of it after releasing the lock: reads get
/// an error, and the rest is dropped, which tells the waiters that their outcome is unknown.
#[derive(Default)]
pub(super) struct Abandoned {
    pub(super) reads: Vec<(Arc<Replica>, Responder)>,
    waiters: Waiters,
    tasks: Vec<Task>,
    machines: Vec<Machine>,
}

/// What [`Schedule::watch`] has found, from which the pool decides whether to add a thread.
pub(super) struct PoolLoad {
    pub(super) threads: usize,
    pub(super) idle: usize,
    /// How many threads are running a machine that is not stuck.
    pub(super) working: usize,
    /// Whether some work has waited for a thread for a whole tick.
    pub(super) is_waiting: bool,
}

/// A pool's replicas, its queued work, and what each of its threads is doing.
#[derive(Default)]
pub(super) struct Schedule {
    entries: Entries,
    /// The jobs in the order of their submission, each with the time of its arrival.
    stream: VecDeque<(Instant, Job)>,
    /// If the job at the stream's front is a block, the position of its next run.
    position: usize,
    /// The replicas that have a backlog and no thread, each with the time since when it has waited.
    runnable: VecDeque<(Instant, PoolKey)>,
    threads: Slab<ThreadState>,
    /// The time of the last watch.
    now: Instant,
    is_closed: bool,
    /// The weight of the tasks in all backlogs.
    pub(super) backlog_bytes: usize,
    /// The weight of the jobs that have left the stream since the pool last took this count.
    pub(super) dispatched_bytes: usize,
    pub(super) abandoned: Option<Box<Abandoned>>,
}

impl Schedule {
    /// Enters the replica that `make` builds from a free key.
    pub(super) fn admit(&mut self, make: impl FnOnce(PoolKey) -> Replica) -> Arc<Replica> {
        self.entries.insert(make)
    }

    pub(super) fn extend(&mut self, jobs: impl Iterator<Item = Job>) {
        self.stream.extend(jobs.map(|job| (self.now, job)));
    }

    pub(super) fn has_work(&self) -> bool {
        !(self.stream.is_empty() && self.runnable.is_empty())
    }

    pub(super) fn is_stream_empty(&self) -> bool {
        self.stream.is_empty()
    }

    pub(super) fn add_thread(&mut self) -> usize {
        self.threads.insert(ThreadState::default())
    }

    /// Removes a thread, unless `keeps_one` is set and it is the last. Returns whether it was removed.
    pub(super) fn remove_thread(&mut self, thread: usize, keeps_one: bool) -> bool {
        (!keeps_one || self.threads.len() > 1) && self.threads.try_remove(thread).is_some()
    }

    /// Takes a machine back from `thread` after a task. `None` means that the task was the replica's
    /// last. Callers that the task has left unanswered are abandoned.
    #[inline]
    pub(super) fn finish(&mut self, thread: usize, machine: Option<Machine>) {
        let thread = &mut self.threads[thread];
        let key = thread.key.take().expect("the thread has run a task");
        if !thread.waiters.is_empty() {
            self.abandoned.get_or_insert_default().waiters.extend(thread.waiters.drain(..));
        }
        let entry = self.entries.entry(key);
        entry.machine = machine;
        if entry.machine.is_none() || self.is_closed {
            self.discard(key);
        } else if entry.backlog.is_some() {
            self.resume_backlog(key);
        }
    }

    /// Gives `thread` the next run of the block at the stream's front, and puts that block in `held`.
    /// This is the fast path. It returns `None` if a backlog needs a thread, the run cannot start at
    /// once, or the block is being timed, and the caller then tries [`next`](Self::next).
    #[inline]
    pub(super) fn next_run(
        &mut self,
        thread: usize,
        held: &mut Option<Arc<Block>>,
    ) -> Option<(Machine, HeldRun)> {
        let (_, Job::Block { block, keys, responders, queued: None }) = self.stream.front_mut()?
        else {
            return None;
        };
        let position = self.position;
        let key_at = |distance: usize| keys.get(position + distance).copied().flatten();
        let key = key_at(0).filter(|_| self.runnable.is_empty())?;
        self.entries.look_ahead(key_at(2 * FAR_AHEAD), key_at(2 * NEAR_AHEAD));
        let Entry { machine, backlog: None } = self.entries.entry(key) else {
            return None;
        };
        let (machine, run, thread) =
            (machine.take()?, &block.runs()[position], &mut self.threads[thread]);
        self.position += 1;
        (thread.key, thread.last, thread.moved) = (Some(key), run.last(), self.now);
        let is_awaited = !responders.is_empty();
        if is_awaited {
            thread
                .waiters
                .extend((run.first.0..).map(Index).zip(responders.drain(..run.commands.len())));
        }
        if !held.as_ref().is_some_and(|held| Arc::ptr_eq(held, block)) {
            *held = Some(Arc::clone(block));
        }
        Some((machine, HeldRun { position, is_awaited }))
    }

    /// Gives `thread` its next task of any kind, with the machine to run it on. The last value says
    /// whether a caller waits for the task's entries. Tasks of the stream whose machines are not free
    /// go to their backlogs on the way.
    pub(super) fn next(&mut self, thread: usize) -> Option<(Machine, Task, bool)> {
        let (key, mut task) = loop {
            let prefers_backlog = &mut self.threads[thread].prefers_backlog;
            *prefers_backlog = !*prefers_backlog;
            if (*prefers_backlog || self.stream.is_empty())
                && let Some((_, key)) = self.runnable.pop_front()
            {
                let backlog = self.entries.entry(key).backlog.as_mut().expect("it is runnable");
                // The backlog is empty if it held only reads, and a stall has refused them.
                let task = backlog.tasks.pop_front().unwrap_or(Task::Nothing);
                let bytes = task.weight();
                backlog.bytes -= bytes;
                self.backlog_bytes -= bytes;
                break (key, task);
            }
            let Some((key, task)) = self.take_from_stream() else {
                self.runnable.front()?;
                continue;
            };
            match self.entries.entry(key) {
                Entry { machine: Some(_), backlog: None } => break (key, task),
                _ => self.defer(key, task, self.now),
            }
        };
        let thread = &mut self.threads[thread];
        task.waiters().into_iter().for_each(|waiters| thread.waiters.extend(waiters.drain(..)));
        (thread.key, thread.last, thread.moved) = (Some(key), task.last_of_run(), self.now);
        let machine = self.entries.entry(key).machine.take().expect("no other thread has it");
        Some((machine, task, !thread.waiters.is_empty()))
    }

    /// Records that the machine on `thread` is making progress, and moves the waiters for the entries
    /// up to `applied` into `done`. If the machine had stalled, its worker is told that it has
    /// recovered.
    pub(super) fn progress(&mut self, thread: usize, applied: Index, done: &mut Waiters) {
        let thread = &mut self.threads[thread];
        thread.moved = self.now;
        done.extend(
            thread.waiters.drain(..thread.waiters.partition_point(|(index, _)| *index <= applied)),
        );
        let backlog = thread.key.and_then(|key| self.entries.entry(key).backlog.as_mut());
        if backlog.is_some_and(|backlog| std::mem::take(&mut backlog.stalled))
            && let Some((Entry { backlog: Some(backlog), .. }, replica)) =
                thread.key.and_then(|key| self.entries.get(key))
        {
            backlog.report(replica);
        }
    }

    /// Moves the whole stream to the backlogs, where each replica's share is counted and bounded.
    pub(super) fn spill(&mut self) {
        while let Some(&(arrived, _)) = self.stream.front()
            && let Some((key, task)) = self.take_from_stream()
        {
            self.defer(key, task, arrived);
        }
    }

    /// Does the schedule's part of a tick. It finds the machines that are stuck, and copies the runs in
    /// backlogs out of their blocks, so that the blocks can be freed.
    ///
    /// A replica that gets no thread counts as stuck, just like one that has a thread and makes no
    /// progress. That happens when a store under all the machines hangs.
    pub(super) fn watch(&mut self, now: Instant, stall_timeout: Duration) -> PoolLoad {
        // Work is stamped with the time of the watch before its arrival, which can be a tick too early.
        // Measuring its age up to the previous watch, and not up to `now`, makes up for that.
        let before = std::mem::replace(&mut self.now, now);
        let is_overdue = |since: Instant| before - since > stall_timeout;
        if self.stream.front().is_some_and(|(arrived, _)| is_overdue(*arrived)) {
            self.spill();
        }
        self.show_commits();
        let running =
            self.threads.iter().filter_map(|(_, thread)| Some((thread.moved, thread.key?)));
        let (busy, working) =
            (running.clone().count(), running.clone().filter(|it| !is_overdue(it.0)).count());
        for (since, key) in running.chain(self.runnable.iter().copied()).collect::<Vec<_>>() {
            if is_overdue(since) {
                self.stall(key);
            }
            if let Some(backlog) = &mut self.entries.entry(key).backlog
                && std::mem::take(&mut backlog.pins_blocks)
            {
                backlog.tasks.iter_mut().for_each(Task::unpin);
                // A run weighs a little less once it is out of its block.
                let bytes = backlog.tasks.iter().map(Task::weight).sum();
                self.backlog_bytes = self.backlog_bytes + bytes - backlog.bytes;
                backlog.bytes = bytes;
            }
        }
        if !self.has_work() {
            self.stream.shrink_to(1024);
            self.runnable.shrink_to(1024);
        }
        let fronts = [self.stream.front().map(|it| it.0), self.runnable.front().map(|it| it.0)];
        let is_waiting = fronts.into_iter().flatten().any(|since| since < before);
        PoolLoad {
            threads: self.threads.len(),
            idle: self.threads.len() - busy,
            working,
            is_waiting,
        }
    }

    /// The replicas that have a task under way or in their backlog.
    pub(super) fn busy(&self) -> impl Iterator<Item = &Arc<Replica>> {
        self.show_commits();
        let keys = self.threads.iter().filter_map(|(_, thread)| thread.key);
        let keys = keys.chain(self.runnable.iter().map(|(_, key)| *key));
        keys.filter_map(|key| self.entries.replica(key))
    }

    /// Closes the schedule. Every task that is left is abandoned, and each machine is dropped as soon
    /// as it is on no thread.
    pub(super) fn abandon(&mut self) {
        self.is_closed = true;
        self.spill();
        self.runnable.clear();
        let waiters = self.threads.iter_mut().flat_map(|(_, thread)| thread.waiters.drain(..));
        self.abandoned.get_or_insert_default().waiters.extend(waiters);
        for key in self.entries.keys() {
            match self.entries.get(key) {
                Some((Entry { machine: None, backlog }, replica)) => {
                    let tasks = backlog.take().map(|backlog| backlog.tasks).unwrap_or_default();
                    self.abandoned.get_or_insert_default().take_all(replica, tasks);
                }
                _ => self.discard(key),
            }
        }
    }

    /// Raises the commit index of each replica that is in the middle of a run. The fast path raises
    /// only the applied index, so without this a slow run would not show as a lag.
    fn show_commits(&self) {
        for (_, thread) in &self.threads {
            let replica = thread.key.and_then(|key| self.entries.replica(key));
            replica.into_iter().for_each(|replica| replica.committed.raise(thread.last));
        }
    }

    /// Updates a replica's backlog after its machine has finished a task. The worker is told if that
    /// ends a stall or a pause, and the replica queues for a thread again if it has more tasks.
    fn resume_backlog(&mut self, key: PoolKey) {
        let (entry, replica) = self.entries.get(key).expect("the replica has a machine");
        let backlog = entry.backlog.as_mut().expect("the replica has a backlog");
        let resumes = backlog.bytes == 0 && std::mem::take(&mut backlog.paused);
        if std::mem::take(&mut backlog.stalled) || resumes {
            backlog.report(replica);
        }
        match backlog.tasks.is_empty() {
            true => entry.backlog = None,
            false => self.runnable.push_back((self.now, key)),
        }
    }

    /// Drops the block at the stream's front, if all its runs have been taken.
    #[inline]
    pub(super) fn drop_finished_block(&mut self) {
        if matches!(self.stream.front(), Some((_, Job::Block { keys, .. })) if keys.len() == self.position)
        {
            self.pop_job();
        }
    }

    fn pop_job(&mut self) -> Option<Job> {
        let (_, job) = self.stream.pop_front()?;
        self.position = 0;
        self.dispatched_bytes += job.weight();
        Some(job)
    }

    /// Takes the next task off the stream. A block yields one task for each run that is not skipped,
    /// and a query for a replica that has closed is abandoned.
    fn take_from_stream(&mut self) -> Option<(PoolKey, Task)> {
        loop {
            if let (_, Job::Block { block, keys, responders, queued }) = self.stream.front_mut()?
                && let Some(&key) = keys.get(self.position)
            {
                let position = self.position;
                self.position += 1;
                let Some(key) = key else {
                    continue;
                };
                let run = &block.runs()[position];
                let answered = responders.drain(..run.commands.len().min(responders.len()));
                let waiters = (run.first.0..).map(Index).zip(answered).collect();
                let task = Task::Run {
                    block: Arc::clone(block),
                    position,
                    waiters,
                    queued: queued.take(),
                };
                return Some((key, task));
            }
            match self.pop_job()? {
                Job::Task(key, task) => return Some((key, task)),
                Job::Query(replica, query, responder)
                    if self
                        .entries
                        .replica(replica.key)
                        .is_some_and(|it| Arc::ptr_eq(it, &replica)) =>
                {
                    return Some((replica.key, Task::Read(query, responder)));
                }
                Job::Query(replica, _, responder) => {
                    self.abandoned.get_or_insert_default().reads.push((replica, responder))
                }
                Job::Block { .. } => {}
            }
        }
    }

    /// Adds a task to its replica's backlog, and tells the worker to pause if the backlog is full.
    /// `since` is when the task began to wait. If the replica has stalled, the task's callers are
    /// answered at once.
    fn defer(&mut self, key: PoolKey, task: Task, since: Instant) {
        // A replica can be gone before its last task only if the pool has closed.
        let Some((entry, replica)) = self.entries.get(key) else {
            return self.abandoned.get_or_insert_default().tasks.push(task);
        };
        if entry.backlog.is_none() && entry.machine.is_some() {
            self.runnable.push_back((since, key));
        }
        let backlog = entry.backlog.get_or_insert_default();
        replica.committed.raise(task.last_of_run());
        backlog.pins_blocks |= matches!(task, Task::Run { .. });
        let (was_behind, bytes) = (backlog.bytes > 0, task.weight());
        backlog.bytes += bytes;
        self.backlog_bytes += bytes;
        let is_full = backlog.bytes > BACKLOG_BYTES || self.backlog_bytes > POOL_BACKLOG_BYTES;
        if was_behind && is_full && !std::mem::replace(&mut backlog.paused, true) {
            backlog.report(replica);
        }
        match backlog.stalled {
            true => {
                backlog.tasks.extend(self.abandoned.get_or_insert_default().strip(replica, task))
            }
            false => backlog.tasks.push_back(task),
        }
    }

    /// Declares a replica's machine stuck, and tells its worker. All callers that wait for the machine
    /// are answered, but its entries stay queued.
    fn stall(&mut self, key: PoolKey) {
        let Some((Entry { backlog, .. }, replica)) = self.entries.get(key) else {
            return;
        };
        let backlog = backlog.get_or_insert_default();
        if std::mem::replace(&mut backlog.stalled, true) {
            return;
        }
        let abandoned = self.abandoned.get_or_insert_default();
        let threads = self.threads.iter_mut().filter(|(_, thread)| thread.key == Some(key));
        abandoned.waiters.extend(threads.flat_map(|(_, thread)| thread.waiters.drain(..)));
        backlog.tasks =
            backlog.tasks.drain(..).filter_map(|task| abandoned.strip(replica, task)).collect();
        metrics::counter!(STALLS).increment(1);
        tracing::warn!(partition = %replica.id, "its state machine is stuck, so the replica will not lead until that moves");
        backlog.report(replica);
    }

    /// Removes a replica, and abandons its machine and its remaining tasks.
    fn discard(&mut self, key: PoolKey) {
        let Some((Entry { machine, backlog }, replica)) = self.entries.remove(key) else {
            return;
        };
        let abandoned = self.abandoned.get_or_insert_default();
        abandoned.machines.extend(machine);
        if let Some(backlog) = backlog {
            self.backlog_bytes -= backlog.bytes;
            abandoned.take_all(&replica, backlog.tasks);
        }
    }
}

impl Abandoned {
    /// Abandons all these tasks, with their callers.
    fn take_all(&mut self, replica: &Arc<Replica>, tasks: VecDeque<Task>) {
        for task in tasks {
            let left = self.strip(replica, task);
            self.tasks.extend(left);
        }
    }

    /// Takes over the callers that wait for `task`, and returns the task without them. Nothing is left
    /// of a read.
    fn strip(&mut self, replica: &Arc<Replica>, mut task: Task) -> Option<Task> {
        if let Task::Read(_, responder) | Task::Await(_, responder) = task {
            self.reads.push((Arc::clone(replica), responder));
            return None;
        }
        task.waiters().into_iter().for_each(|waiters| self.waiters.append(waiters));
        Some(task)
    }
}
