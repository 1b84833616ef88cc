//! Lets a plain write wait in turn for the transactions that hold its keys.
//!
//! Without a place, a stream of overlapping transactions could keep the write out for ever, and each of its
//! tries would put all its values in the log again.

use std::time::Duration;

use raftstore::PartitionId;

use super::{Chore, Courier, Proposal, Standing, Step, TransactionId, Work};
use crate::state::kv::{Condition, Operation};

/// A record in one partition that makes younger transactions give way. It holds nothing, and ends when this
/// is dropped.
pub(crate) struct Place<C: Courier> {
    pub(crate) courier: C,
    pub(crate) partition: PartitionId,
    pub(crate) id: TransactionId,
    pub(crate) patience: Duration,
}

impl<C: Courier> Place<C> {
    /// Waits until the operations are worth another try. Returns `false` if the time is up first.
    pub(crate) async fn wait(&self, operations: &[Operation<'_>]) -> bool {
        let (mut step, mut round) = (self.proposal(operations), 0);
        loop {
            step = match self.courier.send(self.partition, self.id, step).await {
                Ok(Standing::Prepared(_) | Standing::Moved) => return true,
                Ok(Standing::Waiting) => Step::Resume,
                // A place is never committed, so unlike a transaction it may be proposed again.
                Ok(_) => self.proposal(operations),
                Err(_) => return self.courier.pause(round).await,
            };
            if !self.courier.pause(round).await {
                return false;
            }
            round += 1;
        }
    }

    fn proposal<'a>(&self, operations: &[Operation<'a>]) -> Step<'a> {
        let without_value = |operation: &Operation<'a>| match *operation {
            Operation::Put(key, ..) | Operation::Increment(key, ..) => {
                Operation::Delete(key, Condition::Always)
            }
            ref other => other.clone(),
        };
        let work = Work::Place(operations.iter().map(without_value).collect());
        let (decider, patience) = (self.partition, self.patience);
        Step::Prepare(Proposal { decider, others: Vec::new(), patience, request: None, work })
    }
}

impl<C: Courier> Drop for Place<C> {
    fn drop(&mut self) {
        let (id, decider) = (self.id, self.partition);
        self.courier.defer(Chore::Settle { id, decider, others: Vec::new(), is_whole: false });
    }
}
