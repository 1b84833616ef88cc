//! Carries the steps of a [transaction](Transaction) to partitions, on whichever nodes those are.

use std::time::Duration;

use raftstore::{Bytes, Error, PartitionId, RequestOptions};
use uuid::Uuid;

use super::keys::{ATTEMPT_TIME, is_transient};
use crate::base::deadline::Deadline;
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::node::Locator;
use crate::state::kv::{
    Action, Age, Chore, Courier, KeyedRequest, Part, Place, Reply, Standing, Step, Transaction,
    TransactionId, Write,
};

/// How long a transaction may take before any node may abort it. The keys of one whose coordinator has died
/// are held for about this long.
const PATIENCE: Duration = Duration::from_secs(2);
const TIME_PER_PARTITION: Duration = Duration::from_micros(300);

/// A new transaction. Of two that conflict, the one that `began` earlier goes first.
pub(super) fn transaction(
    began: Timestamp,
    parts: Vec<Part>,
    request: Option<KeyedRequest>,
) -> Transaction {
    let (age, patience) = (Age { began, random: Uuid::new_v4() }, patience(parts.len()));
    Transaction { age, parts, request, patience }
}

pub(super) fn patience(partitions: usize) -> Duration {
    PATIENCE + TIME_PER_PARTITION * partitions as u32
}

/// The [`Courier`] of a running node, for one request.
#[derive(Clone)]
pub(crate) struct NodeCourier {
    pub(crate) locator: Locator,

    pub(crate) deadline: Deadline,
}

impl NodeCourier {
    /// A place in a partition's queue, for a write that has been blocked.
    pub(super) fn place(self, partition: PartitionId) -> Place<Self> {
        let age = Age { began: Timestamp::now(), random: Uuid::new_v4() };
        Place {
            courier: self,
            partition,
            id: TransactionId { age, attempt: 0 },
            patience: PATIENCE,
        }
    }

    /// Submits a command, and repeats it only while it is known not to have been applied.
    async fn submit(
        &self,
        to: PartitionId,
        command: Bytes,
        if_deleted: Standing,
    ) -> Result<Standing, Error> {
        let reply = loop {
            let wait = Some(self.deadline.leader_wait()).filter(|wait| !wait.is_zero());
            let options =
                RequestOptions::new().timeout(wait.ok_or(Error::Overloaded)?.min(ATTEMPT_TIME));
            let pending = self.locator.handle(to).submit_with(command.clone(), options);
            match self.deadline.limit(pending).await.ok_or(Error::OutcomeUnknown)? {
                Err(error) if is_transient(&error) && self.locator.is_deleted(to) => {
                    return Ok(if_deleted);
                }
                Err(error) if is_transient(&error) && self.deadline.pause().await => {}
                reply => break reply?,
            }
        };
        match format::decode(&reply) {
            Ok(Reply::Transaction(standing)) => Ok(standing),
            Ok(Reply::IdReused) => Err(Error::RequestIdReused),
            Ok(Reply::TooManyIds) => Err(Error::TooManyRequestIds),
            Ok(Reply::Exhausted) => Err(Error::UnknownPartition(to)),
            _ => Err(Error::OutcomeUnknown),
        }
    }
}

impl Courier for NodeCourier {
    fn send(
        &self,
        to: PartitionId,
        id: TransactionId,
        step: Step,
    ) -> impl Future<Output = Result<Standing, Error>> + Send {
        let if_deleted = step.answer_of_deleted();
        self.submit(to, Write::encode(Action::Transaction(id, step)), if_deleted)
    }

    fn pause(&self, round: u32) -> impl Future<Output = bool> + Send {
        self.deadline.back_off(round)
    }

    fn defer(&self, chore: Chore) {
        let deadline = Deadline::after(patience(chore.partitions()));
        let courier = Self { deadline, ..self.clone() };
        tokio::spawn(async move { chore.run(&courier).await });
    }
}
