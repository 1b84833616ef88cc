//! Which task each of a pool's threads runs next. All of this is under one lock.
//!
//! A machine is either in its entry here or on one thread, so calls on it never overlap. A replica
//! has a backlog only while tasks have had to wait for it, so an idle one holds no queue.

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

/// A replica that is this many bytes behind is given no more, and is later fed from disk.
const BACKLOG_BYTES: usize = 8 << 20;
/// Past this many bytes of entries in all backlogs, a replica that is behind at all is given no more.
pub(crate) const POOL_BACKLOG_BYTES: usize = 128 << 20;

/// A run of the block that its thread holds. Nearly all work is of this kind, so it takes no reference
/// of its own to the block.
#[derive(Clone, Copy)]
pub(super) struct HeldRun {
    pub(super) position: usize,
    /// Somebody waits for its entries.
    pub(super) is_awaited: bool,
}

/// What one thread is running.
#[derive(Default)]
struct ThreadState {
    key: Option<PoolKey>,
    /// The end of the run that it applies, or else 0.
    last: Index,
    /// Who waits for the task's entries. They are kept here so that a stall can answer them.
    waiters: VecDeque<(Index, Responder)>,
    /// When the machine last showed a sign of life, by the watch's clock.
    moved: Instant,
    /// Backlogs and the stream take turns.
    prefers_backlog: bool,
}

/// What has been refused or abandoned. It is answered after the lock has been released.
#[derive(Default)]
pub(super) struct Abandoned {
    pub(super) reads: Vec<(Arc<Replica>, Responder)>,
    waiters: Waiters,
    tasks: Vec<Task>,
    machines: Vec<Machine>,
}

/// What the watch has found.
pub(super) struct PoolLoad {
    pub(super) threads: usize,
    pub(super) idle: usize,
    /// The threads whose machines are not stuck.
    pub(super) working: usize,
    /// Something has waited for a thread for a whole tick.
    pub(super) is_waiting: bool,
}

#[derive(Default)]
pub(super) struct Schedule {
    entries: Entries,
    /// Each job with the time of its arrival, by the watch's clock.
    stream: VecDeque<(Instant, Job)>,
    /// The next run of the block at the front.
    position: usize,
    /// The replicas that have a backlog and no thread.
    runnable: VecDeque<(Instant, PoolKey)>,
    threads: Slab<ThreadState>,
    /// When the watch last looked.
    now: Instant,
    is_closed: bool,
    pub(super) backlog_bytes: usize,
    /// The weight of the jobs that have left the stream, since it was last taken.
    pub(super) dispatched_bytes: usize,
    pub(super) abandoned: Option<Box<Abandoned>>,
}

impl Schedule {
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

    /// Removes a thread, unless it is the last and `keeps_one`. Returns whether it did.
    pub(super) fn remove_thread(&mut self, thread: usize, keeps_one: bool) -> bool {
        (!keeps_one || self.threads.len() > 1) && self.threads.try_remove(thread).is_some()
    }

    /// Takes a machine back from `thread`; with `None`, one that has run its last task.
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

    /// Gives `thread` the next run of the stream, if that can start at once. Its block is
    /// put in `held`.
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

    /// Gives `thread` its next task of any kind, with the machine to run it on. The last
    /// value says whether anybody waits for the task's entries.
    pub(super) fn next(&mut self, thread: usize) -> Option<(Machine, Task, bool)> {
        let (key, mut task) = loop {
            let prefers_backlog = &mut self.threads[thread].prefers_backlog;
            *prefers_backlog = !*prefers_backlog;
            if (*prefers_backlog || self.stream.is_empty())
                && let Some((_, key)) = self.runnable.pop_front()
            {
                let backlog = self.entries.entry(key).backlog.as_mut().expect("it is runnable");
                // A stall may have refused all that was waiting.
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

    /// Notes that the machine on `thread` is getting on, and moves those who wait for the entries up to
    /// `applied` to `done`.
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

    /// The pool's part of a tick: finds the machines that are stuck, and has backlogs let go of blocks.
    ///
    /// A replica that gets no thread, as when a store under all the machines hangs, is as stuck as one
    /// that has a thread and does not move.
    pub(super) fn watch(&mut self, now: Instant, stall_timeout: Duration) -> PoolLoad {
        // Work is stamped with the time of the look before it, so it is at least this old.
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

    /// Ends every task that is left, and drops the machines as soon as they are on no thread.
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

    /// A run that is applied at once raises only its replica's applied index. This shows the commit of
    /// those that are taking longer.
    fn show_commits(&self) {
        for (_, thread) in &self.threads {
            let replica = thread.key.and_then(|key| self.entries.replica(key));
            replica.into_iter().for_each(|replica| replica.committed.raise(thread.last));
        }
    }

    /// The machine of a replica that has a backlog has finished a task.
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
                    return Some((replica.key, Task::Read(Some(query), responder)));
                }
                Job::Query(replica, _, responder) => {
                    self.abandoned.get_or_insert_default().reads.push((replica, responder))
                }
                Job::Block { .. } => {}
            }
        }
    }

    /// Puts a task behind the others of its replica. It has been waiting `since` then.
    fn defer(&mut self, key: PoolKey, task: Task, since: Instant) {
        // Only a pool that has closed has dropped a replica before its last task.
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

    /// Declares a machine stuck. Nobody is left waiting for it.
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

    /// Forgets a replica, and ends what is left of its tasks.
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
    fn take_all(&mut self, replica: &Arc<Replica>, tasks: VecDeque<Task>) {
        for task in tasks {
            let left = self.strip(replica, task);
            self.tasks.extend(left);
        }
    }

    /// Takes over whoever waits for `task`, and returns what is left of it.
    fn strip(&mut self, replica: &Arc<Replica>, mut task: Task) -> Option<Task> {
        if let Task::Read(_, responder) = task {
            self.reads.push((Arc::clone(replica), responder));
            return None;
        }
        task.waiters().into_iter().for_each(|waiters| self.waiters.append(waiters));
        Some(task)
    }
}
