//! The work that an apply pool is given.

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

const MINOR_BLOCK_BYTES: usize = 128 << 10;

/// Who waits for which entries, in order of index.
pub(super) type Waiters = Vec<(Index, Responder)>;

/// One step for a state machine. A read is right because of its place among these: it is behind
/// every entry that it must see.
pub(crate) enum Task {
    Open(Box<Opener>),
    Apply {
        first: Index,
        entries: Vec<Entry>,
        waiters: Waiters,
        /// When it was queued, if it is in the sample that is timed.
        queued: Option<Instant>,
    },
    /// Apply the run at this position of a block.
    Run {
        block: Arc<Block>,
        position: usize,
        waiters: Waiters,
        queued: Option<Instant>,
    },
    /// A query; with `None`, a read barrier.
    Read(Option<Bytes>, Responder),
    Restore(Box<(SnapshotMeta, Content)>),
    /// The permit is a large snapshot's turn to be written, once it has one.
    Save(Box<Save>, Option<OwnedSemaphorePermit>),
    Leader(Option<NodeId>, Term),
    /// Tell the worker that the log is applied up to here.
    Report(Index),
    Close(Box<Closing>),
    /// Shows only that the machine has a thread again.
    Nothing,
}

impl Task {
    /// What its entries count for in a budget.
    pub(super) fn weight(&self) -> usize {
        match self {
            Self::Apply { entries, .. } => entries.iter().map(Entry::weight).sum(),
            Self::Run { block, position, .. } => block.weight_of(&block.runs()[*position]),
            _ => 0,
        }
    }

    /// The last index of a run, and 0 for any other task.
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

    /// Has a run hold only its own bytes, and no longer its whole block.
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
    Task(PoolKey, Task),
    /// A query from a handle, whose replica may have closed by the time that its turn comes.
    Query(Arc<Replica>, Bytes, Responder),
    Block {
        block: Arc<Block>,
        /// The replica of each run, or `None` for a run that is to be skipped.
        keys: Vec<Option<PoolKey>>,
        /// On a leader, who waits for each command of the runs that are not skipped.
        responders: VecDeque<Responder>,
        /// When it was queued, if it is in the sample that is timed.
        queued: Option<Instant>,
    },
}

impl Job {
    /// Whether it is a small block whose commands nobody here waits for.
    pub(crate) fn is_minor(&self) -> bool {
        matches!(self, Self::Block { block, responders, queued: None, .. }
            if responders.is_empty() && block.weight() < MINOR_BLOCK_BYTES)
    }
    /// What it counts for in a budget. A block counts whole until its last run has been taken.
    pub(super) fn weight(&self) -> usize {
        match self {
            Self::Task(_, task) => task.weight(),
            Self::Query(..) => 0,
            Self::Block { block, .. } => block.weight(),
        }
    }
}
