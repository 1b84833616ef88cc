//! The steps of a transaction, and a partition's answers. They are logged and stored, so add variants only
//! at the end.

use std::time::Duration;

use raftstore::PartitionId;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;
use crate::state::kv::{Answer, KeyedRequest, Operation, Outcome, Refusal, Region, Share};

/// A transaction's priority, where less is older. It orders only who waits for whom, so a wrong clock does
/// no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Age {
    pub(crate) began: Timestamp,
    pub(crate) random: Uuid,
}

/// Names one attempt at a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TransactionId {
    pub(crate) age: Age,
    pub(crate) attempt: u32,
}

versioned!(TransactionId, "id of a transaction", 1);

/// What a partition is to do about a transaction. Any step but `Prepare` may be repeated.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Step<'a> {
    Prepare(#[serde(borrow)] Proposal<'a>),
    /// Tries again to prepare a transaction that is waiting.
    Resume,
    Commit,
    /// Drops the transaction, unless it has committed.
    Abort,
    /// Drops the record of a transaction that has committed.
    Forget,
    /// Puts off the time when the record is overdue.
    Renew,
    /// Makes this the answer to a request, unless it has one.
    Refuse(KeyedRequest, #[serde(borrow)] Work<'a>, Refusal),
    /// Asks for the answer that this part of a request has got.
    Recall(KeyedRequest, #[serde(borrow)] Work<'a>),
}

impl Step<'_> {
    /// What stands for the answer of a partition that has been merged into another. It froze only once it had no
    /// record of any transaction.
    pub(crate) fn answer_of_deleted(&self) -> Standing {
        match self {
            Self::Prepare(_) | Self::Resume | Self::Refuse(..) | Self::Recall(..) => {
                Standing::Moved
            }
            Self::Commit | Self::Abort | Self::Forget | Self::Renew => Standing::Absent,
        }
    }
}

/// One partition's part of a transaction.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Proposal<'a> {
    pub(crate) decider: PartitionId,
    /// All the partitions but the decider. Only the decider is told them.
    pub(crate) others: Vec<PartitionId>,
    /// How long the coordinator may take, before the transaction is overdue.
    pub(crate) patience: Duration,
    pub(crate) request: Option<KeyedRequest>,
    #[serde(borrow)]
    pub(crate) work: Work<'a>,
}

/// What a partition does when it commits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Work<'a> {
    Batch(#[serde(borrow)] Share<'a>),
    /// Each replica begins an [export](crate::state::kv::export) of this region, and keeps it until the
    /// transaction is forgotten. This holds the whole partition against writes.
    Export(Region),
    /// Nothing, since this is never prepared. It keeps a [place](super::Place) for these operations.
    Place(#[serde(borrow)] Vec<Operation<'a>>),
}

impl Work<'_> {
    pub(crate) fn is_export(&self) -> bool {
        matches!(self, Self::Export(_))
    }

    /// The refusal of the request by the operation at this position in the work.
    pub(super) fn refusal(&self, at: usize, outcome: Outcome) -> Refusal {
        let place = if let Self::Batch(share) = self { share.places.get(at) } else { None };
        Refusal { place: place.copied().unwrap_or_default(), outcome }
    }

    /// The operations on keys.
    pub(crate) fn operations(&self) -> &[Operation<'_>] {
        match self {
            Self::Batch(share) => &share.batch.operations,
            Self::Export(_) => &[],
            Self::Place(operations) => operations,
        }
    }
}

/// Where a transaction stands on a partition, after a [`Step`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Standing {
    /// The partition has no record of it.
    Absent,
    /// It waits for younger transactions, and keeps new ones from getting ahead.
    Waiting,
    /// It has given way to an older one, or to too many, and has left no record.
    Yielded,
    /// The operation at this place of its part would have this outcome. It has left no record.
    Failed(u32, Outcome),
    /// It is prepared, and its gets will return this many bytes.
    Prepared(u32),
    /// It has committed. The outcomes are there only if this very step did it.
    Committed(Option<Vec<Outcome>>),
    /// Its request has this answer already, and it has left no record.
    Answered(Answer),
    /// The partition does not own all that the work needs, and has left no record.
    Moved,
}
