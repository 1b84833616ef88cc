//! The thread pools that run state machines, so that a worker never waits for one.
//!
//! A worker hands its pool one ordered stream of jobs: tasks for single replicas, and whole blocks
//! from lanes. Usually one thread works straight through it. A task whose machine is busy on another
//! thread goes to that replica's own backlog, so each machine sees its tasks in the stream's order,
//! and a blocked one holds up no other.
//!
//! A pool's threads answer callers directly, and report to the worker through its mailbox in `node`.
//! They may block on a state machine, a snapshot or the log. They never touch a worker's Raft state.

mod closing;
mod commands;
mod entries;
mod machine;
mod opening;
mod ownership;
mod pool;
mod runner;
mod saving;
mod schedule;
mod task;

pub(crate) use closing::{CloseReason, Closing, Deletion};
pub(crate) use opening::Opener;
pub(crate) use pool::Pool;
use runner::Runner;
pub(crate) use schedule::POOL_BACKLOG_BYTES;
pub(crate) use task::{Job, Task};
