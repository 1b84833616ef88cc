//! A replica's state machine as the pool's threads pass it around, and what they use to run it.

use std::sync::Arc;

use bytes::Bytes;
use consensus::{Block, Index, prefetch, prefetch_start};

use super::commands::Commands;
use super::pool::PoolThread;
use super::runner::{Runner, contain};
use super::schedule::HeldRun;
use super::task::{Task, Waiters};
use crate::api::{BoxError, Error, ReceiptChange};
use crate::node::input::Report;
use crate::node::replica::Replica;

/// Buffers that a thread uses for every replica.
#[derive(Default)]
pub(super) struct Scratch {
    pub(super) commands: Commands,
    pub(super) replies: Vec<Bytes>,
    pub(super) outcomes: Vec<(Index, Result<Bytes, Error>)>,
    /// The bytes of the replies among the outcomes.
    pub(super) reply_bytes: usize,
    pub(super) receipts: Vec<ReceiptChange>,
    pub(super) waiters: Waiters,
}

/// What a thread has at hand while it runs one task.
pub(super) struct Step<'a> {
    pub(super) replica: &'a Arc<Replica>,
    pub(super) thread: PoolThread<'a>,
    /// Somebody waits for the task's entries.
    pub(super) is_awaited: bool,
    pub(super) scratch: &'a mut Scratch,
}

pub(super) struct Machine {
    replica: Arc<Replica>,
    /// `None` until it is opened, and after it has failed.
    runner: Option<Runner>,
}

impl Machine {
    pub(super) fn new(replica: Arc<Replica>) -> Self {
        Self { replica, runner: None }
    }

    /// Asks the processor for what applying a command will touch.
    #[inline]
    pub(super) fn prefetch(&self) {
        prefetch(&self.replica.applied);
        self.runner.iter().for_each(|runner| prefetch_start(&*runner.machine));
    }

    /// Runs a task. Returns the machine, unless that was its last.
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
            Task::Read(_, responder) if self.runner.is_none() => {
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

    /// Calls into the state machine, unless that has failed. If it fails now, the replica stops.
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
                contain(|| call(runner, &mut Step { replica, thread, is_awaited, scratch }))
        {
            *scratch = Scratch::default();
            replica.mark_ended(error.clone());
            self.runner.take().expect("it has just run").fail(&error);
            replica.report(Report::Failed(error));
        }
    }
}
