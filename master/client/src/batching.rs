//! Joins the operations of calls that are made at the same time into batches.
//!
//! Operations wait in a *lane*, which has one target and one kind of operation. A lane sends what it has as soon
//! as its last batch is answered. So a lone call never waits, and batches grow with the load.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use raftstore_api::Effect;
use raftstore_api::data::{BatchOperation, BatchRequest, BatchResult, Consistency, Verb};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use crate::error::judge_result;
use crate::retry::{Retry, may_pass, setback};
use crate::router::{Router, Target};
use crate::volume::results;
use crate::{Error, Volume};

/// A batch that has taken this long no longer holds up the next.
const SLOW_TIME: Duration = Duration::from_millis(25);
const MAX_OPERATIONS: usize = 1000;
/// A batch ends with the operation that takes its keys and values to this size.
const BATCH_BYTES: usize = 64 << 10;

/// What all handles of one volume share.
pub(crate) struct Batcher {
    pub(crate) router: Arc<Router>,
    /// A lane is here for as long as it has a [`Sender`].
    lanes: Mutex<HashMap<LaneId, Lane>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct LaneId {
    target: Target,
    kind: Kind,
    timeout_ms: Option<u64>,
    is_stale: bool,
}

/// A user who may only read is refused a whole batch that writes, and a full volume one that stores.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Read,
    Store,
    Other,
}

type Lane = VecDeque<(BatchOperation, Answer)>;

type Answer = oneshot::Sender<Result<BatchResult, Error>>;

/// A lane's sender. Dropping it ends the lane, even if its runtime ends first.
struct Sender {
    volume: Volume,
    lane: LaneId,
    has_ended: bool,
}

impl Batcher {
    pub(crate) fn new(router: Arc<Router>) -> Arc<Self> {
        Arc::new(Self { router, lanes: Mutex::default() })
    }
}

impl Volume {
    /// Runs an operation on one key, with others if there are any. It must be valid, or it would fail them all.
    pub(crate) async fn join(&self, operation: BatchOperation) -> Result<BatchResult, Error> {
        let kind = match operation.op {
            Verb::Get => Kind::Read,
            Verb::Put | Verb::Increment => Kind::Store,
            _ => Kind::Other,
        };
        let target = self.batcher.router.target(operation.key.as_deref().unwrap_or_default());
        let is_stale = self.common.consistency == Some(Consistency::Stale);
        let (id, (answer, answered)) = (
            LaneId { target, kind, timeout_ms: self.common.timeout_ms, is_stale },
            oneshot::channel(),
        );
        let lacks_a_sender = {
            let mut lanes = self.batcher.lanes.lock();
            let is_new = !lanes.contains_key(&id);
            lanes.entry(id.clone()).or_default().push_back((operation, answer));
            is_new
        };
        if lacks_a_sender {
            tokio::spawn(Sender { volume: self.clone(), lane: id, has_ended: false }.run());
        }
        answered.await.unwrap_or_else(|_| {
            Err(Error::in_doubt(kind.effect(), "the runtime has stopped".to_owned()))
        })
    }

    /// Sends a batch until each of its operations has an answer, or nobody waits for one. A repeat is the whole
    /// batch under the same idempotency key, so what has been applied is not applied again.
    fn deliver(self, lane: LaneId, batch: Lane, mut retry: Retry) -> JoinHandle<()> {
        let (ops, mut answers): (_, Vec<_>) =
            batch.into_iter().map(|(op, answer)| (op, Some(answer))).unzip();
        let (effect, batch) = (lane.kind.effect(), BatchRequest { atomic: false, ops });
        let is_awaited =
            |answer: &Option<Answer>| answer.as_ref().is_some_and(|it| !it.is_closed());
        tokio::spawn(async move {
            let send = async {
                let request = self.batch_request(&batch, effect, None)?;
                while answers.iter().any(is_awaited) {
                    let (sent, reply) =
                        (Instant::now(), self.attempt(&lane.target, effect, &request).await);
                    let setback = match reply.and_then(|it| results(effect, &it, answers.len())) {
                        Ok(results) => setback(hand_out(results, &mut answers, &retry).into_iter()),
                        Err(error) => Some(error),
                    };
                    let (Some(setback), was_slow) = (setback, sent.elapsed() > self.limit() / 2)
                    else {
                        break;
                    };
                    retry.after(setback).await?;
                    // One key that a transaction holds may have held up all the others.
                    if was_slow && answers.len() > 1 && !retry.is_in_doubt() {
                        break;
                    }
                }
                Ok::<_, Error>(())
            };
            let ending = send.await;
            let left = batch.ops.into_iter().zip(answers).filter(|(_, answer)| is_awaited(answer));
            for (operation, answer) in
                left.filter_map(|(operation, answer)| Some((operation, answer?)))
            {
                match &ending {
                    Ok(()) => drop(self.clone().deliver(
                        lane.clone(),
                        [(operation, answer)].into(),
                        retry.clone(),
                    )),
                    Err(error) => _ = answer.send(Err(error.clone())),
                }
            }
        })
    }
}

/// Gives their callers the results that are final, and returns the errors of the others.
fn hand_out(
    results: Vec<BatchResult>,
    answers: &mut [Option<Answer>],
    retry: &Retry,
) -> Vec<Error> {
    let mut errors = Vec::new();
    for (answer, result) in answers.iter_mut().zip(results).filter(|(answer, _)| answer.is_some()) {
        match judge_result(result) {
            Err(error) if may_pass(&error) => errors.push(error),
            outcome => {
                _ = answer.take().map(|it| it.send(outcome.map_err(|it| retry.conclude(it))))
            }
        }
    }
    errors
}

impl Kind {
    fn effect(self) -> Effect {
        if self == Self::Read { Effect::Read } else { Effect::Change }
    }
}

impl Sender {
    async fn run(mut self) {
        while let Some((batch, is_all)) = self.take() {
            let delivery =
                self.volume.clone().deliver(self.lane.clone(), batch, self.volume.retry());
            if is_all {
                _ = timeout(SLOW_TIME, delivery).await;
                // The callers that have just been answered get the chance to make their next calls.
                tokio::task::yield_now().await;
            }
        }
    }

    /// Takes the lane's next batch, and says whether that is all it had. If there is none, the lane has ended.
    fn take(&mut self) -> Option<(Lane, bool)> {
        let mut lanes = self.volume.batcher.lanes.lock();
        let (waiting, mut bytes) = (lanes.get_mut(&self.lane)?, 0);
        let fits = |(operation, _): &&(BatchOperation, Answer)| {
            let value_bytes = operation.value.as_ref().map_or(0, |value| value.0.len());
            let own = operation.key.as_ref().map_or(0, String::len) + value_bytes;
            bytes += own;
            bytes - own < BATCH_BYTES
        };
        match waiting.iter().take(MAX_OPERATIONS).take_while(fits).count() {
            0 => {
                lanes.remove(&self.lane);
                self.has_ended = true;
                None
            }
            count => {
                let awaited = waiting.drain(..count).filter(|(_, answer)| !answer.is_closed());
                Some((awaited.collect(), waiting.is_empty()))
            }
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if !self.has_ended {
            self.volume.batcher.lanes.lock().remove(&self.lane);
        }
    }
}
