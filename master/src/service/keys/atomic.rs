//! Runs an atomic batch that spans partitions, as a [transaction](crate::state::kv::Transaction), and has
//! other writes wait for the keys that such batches hold.

use raftstore::{Error, PartitionId};
use raftstore_api::limits::MAX_GOTTEN_BYTES;

use super::batch::{Request, Results};
use super::shares::Assignment;
use super::{BatchError, Call, RouteError};
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::service::courier::{NodeCourier, transaction};
use crate::state::kv::{
    Failure, Mode, Operation, Outcome, Part, Place, Refusal, Reply, Verdict, Work, Write,
};

impl Call<'_> {
    /// Carries out all the shares or none, and returns each operation's outcome.
    pub(super) async fn transact(
        &self,
        Request { operations, is_read, keyed }: Request<'_>,
        mut shares: Vec<Assignment>,
        began: Timestamp,
    ) -> Result<Results, BatchError> {
        // The first operation's partition decides, which spreads that work as evenly as the keys are.
        shares.sort_by_key(|share| share.places[0]);
        let part = |share: &Assignment| Part {
            partition: share.partition,
            work: Work::Batch(share.share(operations, Mode::Atomic, MAX_GOTTEN_BYTES)),
        };
        let transaction = transaction(began, shares.iter().map(part).collect(), keyed);
        let reply = match transaction.run(&self.courier()).await.map_err(RouteError::from)? {
            Verdict::Committed(_, parts) => Reply::Outcomes(gather(operations, &shares, parts)),
            Verdict::Refused(Refusal { place, outcome }) => Reply::Aborted(place, outcome),
        };
        let is_unchanged = is_read || matches!(reply, Reply::Aborted(..));
        let reserved = self.reserve_numbers(&reply).await;
        reserved.map_err(|error| if is_unchanged { error.of_read() } else { error })?;
        match reply {
            Reply::Aborted(place, outcome) => Err(BatchError::Aborted(place as usize, outcome)),
            Reply::Outcomes(outcomes) => Ok(outcomes.into_iter().map(Ok).collect()),
            _ => unreachable!("the reply was made above"),
        }
    }

    /// Waits after a request has been blocked `round` times before, and says whether there is time for
    /// another try. `write` is the command of a write, which takes a `place` if it is a batch.
    pub(super) async fn wait_for_holds(
        &self,
        partition: PartitionId,
        write: Option<&[u8]>,
        place: &mut Option<Box<Place<NodeCourier>>>,
        round: u32,
    ) -> bool {
        // Most holds end within the first pause.
        if let Some(command) = write.filter(|_| round > 0)
            && let Ok(Write { action, .. }) = format::decode(command)
            && !action.operations().is_empty()
        {
            let new = || self.courier().place(partition).into();
            return place.get_or_insert_with(new).wait(action.operations()).await;
        }
        self.options.deadline.back_off(round).await
    }

    fn courier(&self) -> NodeCourier {
        let (locator, deadline) = (self.router.locator.clone(), self.options.deadline);
        NodeCourier { locator, deadline }
    }
}

/// Puts the outcomes of the shares in the order of the operations. A range adds up its deleted keys.
fn gather(
    operations: &[Operation],
    shares: &[Assignment],
    parts: Vec<Vec<Outcome>>,
) -> Vec<Outcome> {
    // An empty range reaches no partition, and so keeps this outcome.
    let mut outcomes: Vec<_> = operations.iter().map(Operation::outcome_on_nothing).collect();
    for (share, part) in shares.iter().zip(parts) {
        for (&place, outcome) in share.places.iter().zip(part) {
            outcomes[place] = outcomes[place].clone().and(&outcome);
        }
    }
    outcomes
}

impl From<Failure> for RouteError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Contended => Self::Contended,
            Failure::Overdue => Self::NotTried,
            Failure::Unanswered => Self::Partition(Error::NoLeader),
            Failure::InDoubt => Self::OutcomeUnknown,
            Failure::Moved { partition, is_in_doubt } => Self::Moved { partition, is_in_doubt },
            Failure::Partition(Error::RequestIdReused) => Self::KeyReused,
            Failure::Partition(error) => Self::Partition(error),
        }
    }
}
