//! Running state machines, off the workers.
//!
//! A worker hands its pool one ordered stream of jobs: tasks for single replicas, and whole blocks
//! from lanes. Usually one thread works straight through it. A task whose machine is busy on another
//! thread goes to that replica's own backlog, so each machine sees its tasks in the stream's order,
//! and a blocked one holds up no other.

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

pub(crate) use closing::Closing;
pub(crate) use opening::{Done, Opener, Ready};
pub(crate) use pool::Pool;
use runner::Runner;
pub(crate) use schedule::POOL_BACKLOG_BYTES;
pub(crate) use task::{Job, Key, Task};
