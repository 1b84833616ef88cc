//! The [`Machine`] that a pool's threads pass around, and the buffers and context that a thread uses to
//! run it.

use std::sync::Arc;

use bytes::Bytes;
use consensus::{Block, Index, prefetch, prefetch_start};

use super::commands::Commands;
use super::pool::PoolThread;
use super::runner::{Runner, catch_failure};
use super::schedule::HeldRun;
use super::task::{Task, Waiters};
use crate::api::{BoxError, Error, ReceiptChange};
use crate::node::input::Report;
use crate::node::replica::Replica;

/// A thread's buffers, which it reuses for every replica.
#[derive(Default)]
pub(super) struct Scratch {
    pub(super) commands: Commands,
    /// The replies of one call of `apply_batch`.
    pub(super) replies: Vec<Bytes>,
    /// The results of the commands that have been applied or refused, and not yet answered.
    pub(super) outcomes: Vec<(Index, Result<Bytes, Error>)>,
    /// The total size of the state machine's replies in `outcomes`.
    pub(super) reply_bytes: usize,
    /// The changes to an on-disk machine's receipts that go with its next stage.
    pub(super) receipts: Vec<ReceiptChange>,
    /// The callers that are about to be answered.
    pub(super) waiters: Waiters,
}

/// The context in which a thread runs one task.
pub(super) struct Step<'a> {
    pub(super) replica: &'a Arc<Replica>,
    pub(super) thread: PoolThread<'a>,
    /// Whether a caller waits for the task's entries.
    pub(super) is_awaited: bool,
    pub(super) scratch: &'a mut Scratch,
}

/// A replica with its state machine. Only the thread that holds this value can call the machine.
pub(super) struct Machine {
    replica: Arc<Replica>,
    /// This is `None` until the replica is opened, and after its state machine has failed.
    runner: Option<Runner>,
}

impl Machine {
    pub(super) fn new(replica: Arc<Replica>) -> Self {
        Self { replica, runner: None }
    }

    /// Prefetches the memory that applying a command will touch.
    #[inline]
    pub(super) fn prefetch(&self) {
        prefetch(&self.replica.applied);
        self.runner.iter().for_each(|runner| prefetch_start(&*runner.machine));
    }

    /// Runs a task, and returns the machine. It returns `None` if the replica has closed or failed to
    /// open.
    pub(super) fn run(
        mut self,
        task: Task,
        is_awaited: bool,
        thread: PoolThread<'_>,
        scratch: &mut Scratch,
    ) -> Option<Self> {
        match task {
            Task::Open(opener) => self.runner = Some(opener.open(&self.replica, thread)?),
            Task::Close(closing) => {
                closing.close(&self.replica, self.runner);
                return None;
            }
            Task::Read(_, responder) | Task::Await(_, responder) if self.runner.is_none() => {
                responder.respond(Err(self.replica.check_running().err().unwrap_or(Error::Stopped)))
            }
            task => self.call(is_awaited, thread, scratch, |runner, step| runner.run(step, task)),
        }
        scratch.commands.release();
        Some(self)
    }

    /// Applies a run of `block`.
    #[inline]
    pub(super) fn run_held(
        mut self,
        block: &Block,
        run: HeldRun,
        thread: PoolThread<'_>,
        scratch: &mut Scratch,
    ) -> Self {
        self.call(run.is_awaited, thread, scratch, |runner, step| {
            runner.apply_run(step, block, run.position)
        });
        self
    }

    /// Calls into the state machine, unless it has failed before. If this call fails, the machine is
    /// dropped and the worker is told to close the replica.
    #[inline]
    fn call(
        &mut self,
        is_awaited: bool,
        thread: PoolThread<'_>,
        scratch: &mut Scratch,
        call: impl FnOnce(&mut Runner, &mut Step<'_>) -> Result<(), BoxError>,
    ) {
        let replica = &self.replica;
        if let Some(runner) = &mut self.runner
            && let Err(error) =
                catch_failure(|| call(runner, &mut Step { replica, thread, is_awaited, scratch }))
        {
            // The buffers may hold part of the failed batch, which must not reach the next replica.
            *scratch = Scratch::default();
            replica.mark_ended(error.clone());
            self.runner.take().expect("it has just run").fail(replica, &error);
            replica.report(Report::Failed(error));
        }
    }
}
