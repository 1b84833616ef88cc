//! Running state machines, off the workers.
//!
//! Each replica has a queue of tasks, which is the only order that its state machine knows. A pool
//! of threads takes replicas that have tasks, one thread to a replica at a time.

mod closing;
mod opening;
mod ownership;
mod pool;
mod queue;
mod runner;
mod saving;

pub(crate) use closing::Closing;
pub(crate) use opening::{Opened, Opener};
pub(crate) use pool::{POOL_BACKLOG_BYTES, Pool};
pub(crate) use queue::{Queue, Task};
pub(crate) use runner::Runner;
pub(crate) use saving::{Save, Saved, Turn};
