//! The work that an apply pool is given. A [`Job`] is an item of the pool's stream, and a [`Task`] is
//! one step for one replica's state machine.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use consensus::host::Save;
use consensus::{Block, Entry, Index, NodeId, SnapshotMeta, Term};
use tokio::sync::OwnedSemaphorePermit;

use super::{Closing, Opener};
use crate::node::replica::{PoolKey, Replica};
use crate::node::request::Responder;
use crate::snapshot::Content;

/// A block under this size counts as small in [`Job::is_minor`].
const MINOR_BLOCK_BYTES: usize = 128 << 10;

/// The callers that wait for entries, each with its entry's index, in order of index.
pub(super) type Waiters = Vec<(Index, Responder)>;

/// One step for a state machine. A replica's tasks run in order, and reads rely on that: a read is
/// queued behind every entry that it must see.
pub(crate) enum Task {
    Open(Box<Opener>),
    /// Apply consecutive entries, starting at index `first`.
    Apply {
        first: Index,
        entries: Vec<Entry>,
        waiters: Waiters,
        /// When the task was queued, if it is in the sample that is timed.
        queued: Option<Instant>,
    },
    /// Apply the run at this position of a block.
    Run {
        block: Arc<Block>,
        position: usize,
        waiters: Waiters,
        queued: Option<Instant>,
    },
    /// Answer a query or, with `None`, a read barrier.
    Read(Option<Bytes>, Responder),
    /// Answer once this index has been applied.
    Await(Index, Responder),
    /// Refuse all who wait for an index, since this node has become a reserve member and gets no more.
    DismissWaiters,
    /// Replace the state with this snapshot.
    Restore(Box<(SnapshotMeta, Content)>),
    /// Take a snapshot, flush, or report what is durable. A large snapshot comes with its permit to be
    /// written, once it has been given one.
    Save(Box<Save>, Option<OwnedSemaphorePermit>),
    /// Tell the state machine that the leader has changed.
    Leader(Option<NodeId>, Term),
    /// Tell the worker that the log is applied up to here.
    Report(Index),
    /// Close the replica. This is its last task.
    Close(Box<Closing>),
    /// Do nothing. Finishing this task shows that a stalled replica can get a thread again.
    Nothing,
}

impl Task {
    /// The bytes that the task's entries count for in a budget.
    pub(super) fn weight(&self) -> usize {
        match self {
            Self::Apply { entries, .. } => entries.iter().map(Entry::weight).sum(),
            Self::Run { block, position, .. } => block.weight_of(&block.runs()[*position]),
            _ => 0,
        }
    }

    /// The last index of a `Run`, or 0 for any other task.
    pub(super) fn last_of_run(&self) -> Index {
        match self {
            Self::Run { block, position, .. } => block.runs()[*position].last(),
            _ => Index(0),
        }
    }

    pub(super) fn waiters(&mut self) -> Option<&mut Waiters> {
        match self {
            Self::Apply { waiters, .. } | Self::Run { waiters, .. } => Some(waiters),
            _ => None,
        }
    }

    /// Turns a `Run` into an `Apply` with its own copy of the entries, so that it no longer keeps the
    /// whole block in memory.
    pub(super) fn unpin(&mut self) {
        if let Self::Run { block, position, waiters, queued } = self {
            let (run, waiters) = (&block.runs()[*position], std::mem::take(waiters));
            let entries = block.copy_entries(run).collect();
            *self = Self::Apply { first: run.first, entries, waiters, queued: *queued };
        }
    }
}

/// One item of a pool's stream.
pub(crate) enum Job {
    /// A task for the replica with this key.
    Task(PoolKey, Task),
    /// A local [read](Task::Read), straight from a handle. It names the replica itself, because the replica may have
    /// closed and its key been used again by the time that the query runs.
    Query(Arc<Replica>, Option<Bytes>, Responder),
    /// A lane's committed block, whose runs are for many replicas.
    Block {
        block: Arc<Block>,
        /// The replica of each run, or `None` for a run that is to be skipped.
        keys: Vec<Option<PoolKey>>,
        /// On a leader, the responder of each command in the runs that are not skipped, in order.
        responders: VecDeque<Responder>,
        /// When the job was queued, if it is in the sample that is timed.
        queued: Option<Instant>,
    },
}

impl Job {
    /// Whether this is a small block that nobody on this node waits for, and that is not being timed.
    pub(crate) fn is_minor(&self) -> bool {
        matches!(self, Self::Block { block, responders, queued: None, .. }
            if responders.is_empty() && block.weight() < MINOR_BLOCK_BYTES)
    }
    /// The bytes that the job counts for in a budget. A block counts in full until its last run has
    /// been taken.
    pub(super) fn weight(&self) -> usize {
        match self {
            Self::Task(_, task) => task.weight(),
            Self::Query(..) => 0,
            Self::Block { block, .. } => block.weight(),
        }
    }
}
