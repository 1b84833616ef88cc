//! Runs an atomic batch that spans partitions, as a [transaction](crate::state::kv::Transaction), and has
//! other writes wait for the keys that such batches hold.

use raftstore::{Bytes, Error};
use raftstore_api::limits::MAX_GOTTEN_BYTES;
use xxhash_rust::xxh3::xxh3_128;

use super::batch::Share;
use super::{BatchError, Call, RouteError, Step};
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::service::courier::{NodeCourier, transaction};
use crate::state::kv::{
    Action, Failure, KeyedRequest, Mode, Operation, Outcome, Part, Place, Refusal, Reply, Verdict,
    Work, Write,
};

impl Call<'_> {
    /// Carries out all the shares or none, and returns each operation's outcome.
    pub(super) async fn transact(
        &self,
        operations: &[Operation<'_>],
        mut shares: Vec<Share>,
        request: impl Fn() -> Bytes,
    ) -> Result<Vec<Result<Outcome, RouteError>>, BatchError> {
        // The first operation's partition decides, which spreads that work as evenly as the keys are.
        shares.sort_by_key(|share| share.places[0]);
        let part = |share: &Share| Part {
            partition: self.volume.partition(share.slot),
            work: Work::Batch(share.batch(operations, Mode::Atomic, MAX_GOTTEN_BYTES)),
        };
        let is_read = operations.iter().all(Operation::is_read);
        let key = self.options.idempotency.filter(|_| !is_read);
        let request = key.map(|key| KeyedRequest {
            id: key.request_id(Step::Write(0)),
            hash: xxh3_128(&request()).to_be_bytes(),
        });
        let transaction = transaction(Timestamp::now(), shares.iter().map(part).collect(), request);
        let reply = match transaction.run(&self.courier()).await.map_err(RouteError::from)? {
            Verdict::Committed(_, parts) => Reply::Outcomes(gather(operations, &shares, parts)),
            Verdict::Refused(Refusal { part, at, outcome }) => {
                let place = shares.get(part as usize).and_then(|it| it.places.get(at as usize));
                Reply::Aborted(*place.ok_or(RouteError::Unreadable)? as u32, outcome)
            }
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
    /// another try. `write` has the slot and the command of a write, which takes a `place` if it is a batch.
    pub(super) async fn wait_for_holds(
        &self,
        write: Option<(u32, &[u8])>,
        place: &mut Option<Box<Place<NodeCourier>>>,
        round: u32,
    ) -> bool {
        // Most holds end within the first pause.
        if let Some((slot, command)) = write.filter(|_| round > 0)
            && let Ok(Write { action: Action::Batch(batch), .. }) = format::decode(command)
        {
            let new = || self.courier().place(self.volume.partition(slot)).into();
            return place.get_or_insert_with(new).wait(&batch.operations).await;
        }
        self.options.deadline.back_off(round).await
    }

    fn courier(&self) -> NodeCourier {
        let (locator, deadline) = (self.router.locator.clone(), self.options.deadline);
        NodeCourier { locator, epoch: self.epoch(), deadline }
    }
}

/// Puts the outcomes of the shares in the order of the operations. A range adds up its deleted keys.
fn gather(operations: &[Operation], shares: &[Share], parts: Vec<Vec<Outcome>>) -> Vec<Outcome> {
    // An empty range reaches no partition, and so keeps this outcome.
    let mut outcomes = vec![Outcome::RangeDeleted { keys: 0, rest: None }; operations.len()];
    for (share, part) in shares.iter().zip(parts) {
        for (&place, outcome) in share.places.iter().zip(part) {
            match (&mut outcomes[place], outcome) {
                (Outcome::RangeDeleted { keys: sum, .. }, Outcome::RangeDeleted { keys, .. }) => {
                    *sum += keys
                }
                (so_far, outcome) => *so_far = outcome,
            }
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
            Failure::Partition(Error::RequestIdReused) => Self::KeyReused,
            Failure::Partition(error) => Self::Partition(error),
        }
    }
}
