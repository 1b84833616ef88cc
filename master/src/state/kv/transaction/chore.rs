//! Ends a transaction in place of its coordinator. Any node may do that at any time, and more than once.

use raftstore::{Error, PartitionId};
use serde::{Deserialize, Serialize};

use super::coordinator::on_each;
use super::{Courier, Standing, Step, TransactionId};

/// What is left to do for a transaction.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Chore {
    /// Aborts the transaction unless it has committed, and tells `others` the decision. `is_whole` says that
    /// these are all the others, so that the decider can then forget.
    Settle {
        id: TransactionId,
        decider: PartitionId,
        others: Vec<PartitionId>,
        is_whole: bool,
    },
    Forget(TransactionId, Vec<PartitionId>),
    /// Keeps the transaction's exports on these partitions from being given up.
    Renew(TransactionId, Vec<PartitionId>),
}

impl Chore {
    /// About how many partitions the chore reaches.
    pub(crate) fn partitions(&self) -> usize {
        let (Self::Settle { others: all, .. } | Self::Forget(_, all) | Self::Renew(_, all)) = self;
        all.len()
    }

    /// Makes one try. Whatever fails is left in a record, which will be overdue.
    pub(crate) async fn run(self, courier: &impl Courier) {
        match self {
            Self::Forget(id, partitions) => {
                _ = tell(courier, id, &partitions, || Step::Forget).await
            }
            Self::Renew(id, partitions) => _ = tell(courier, id, &partitions, || Step::Renew).await,
            Self::Settle { id, decider, others, is_whole } => {
                match courier.send(decider, id, Step::Abort).await {
                    Ok(Standing::Committed(_)) => {
                        let told = tell(courier, id, &others, || Step::Commit).await;
                        if is_whole && told.iter().all(Result::is_ok) {
                            _ = courier.send(decider, id, Step::Forget).await;
                        }
                    }
                    Ok(Standing::Absent) => _ = tell(courier, id, &others, || Step::Abort).await,
                    _ => {}
                }
            }
        }
    }
}

async fn tell(
    courier: &impl Courier,
    id: TransactionId,
    partitions: &[PartitionId],
    step: fn() -> Step<'static>,
) -> Vec<Result<Standing, Error>> {
    on_each(0..partitions.len(), |at| courier.send(partitions[at], id, step())).await
}
