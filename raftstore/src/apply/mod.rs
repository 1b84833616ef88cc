//! The thread pools that run state machines, so that a worker never waits for one.
//!
//! Each worker has a [`Pool`], and hands it one ordered *stream* of [`Job`]s: tasks for single
//! replicas, and whole blocks from lanes. Usually one thread works straight through the stream. A task
//! whose machine is busy on another thread goes to that replica's own *backlog*. So each machine sees
//! its tasks in the stream's order, and a blocked machine holds up no other.
//!
//! A job enters through `pool`. `schedule` picks each thread's next task, and lends the thread that
//! replica's `machine` from the table in `entries`. The [`Runner`] inside it then calls the user's
//! state machine: `runner` applies entries and answers queries, `opening` and `closing` are a replica's
//! first and last tasks, and `saving` takes and restores snapshots. `directives` applies the entries of
//! sessions and verifications, and `extras` holds what the library keeps beside a machine.
//!
//! A pool's threads answer callers directly, and report to the worker through its mailbox. They may
//! block on a state machine, a snapshot or the log, and they never touch a worker's Raft state. This
//! folder uses `node` and the folders below that.

mod closing;
mod commands;
mod directives;
mod entries;
mod extras;
mod machine;
mod opening;
mod ownership;
mod pool;
mod runner;
mod saving;
mod schedule;
mod task;

pub(crate) use closing::{CloseReason, Closing, Deletion};
pub(crate) use opening::{MakeMachine, Opener};
pub(crate) use pool::Pool;
use runner::Runner;
pub(crate) use schedule::POOL_BACKLOG_BYTES;
pub(crate) use task::{Job, Task};
