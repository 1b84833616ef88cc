//! Takes a request to the partitions that own its keys, on whichever nodes those are.
//!
//! [`KeyRouter::call`] finds the volume and returns a [`Call`]. The call maps each key to a partition
//! ([`routing`]), gets a handle from the [`Locator`], and sends a command or a query. [`batch`] and [`scan`] spread
//! one request over many partitions, and [`atomic`] makes a transaction of it. A write first passes the checks in [`idempotency`], every reply
//! passes [`reservation`], and [`answers`] bounds the memory that replies hold.
//!
//! Some requests last. [`waiting`] queues for a lock, and [`history`] reads changes for a watch. Both learn of
//! new entries from a [`tail`].
//!
//! A command is retried only while it is known not to have been applied, or if it has a request id. The
//! metadata group is asked only about a volume that this node does not know, and now and then to
//! reserve numbers, so data keeps flowing while that group has no quorum.
//!
//! Calls on many partitions are all made before any is awaited, so that the library can carry those for
//! one node together in its frames. All I/O goes through the library, and nothing here blocks.

mod answers;
mod atomic;
mod batch;
mod history;
mod idempotency;
mod reservation;
mod routing;
mod scan;
mod shares;
mod tail;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use raftstore::{Bytes, Error, NodeId, PartitionId, Pending, RequestId, RequestOptions};
use raftstore_api::VolumeName;
use raftstore_api::data::Consistency;
use tokio::sync::Semaphore;

use crate::base::deadline::Deadline;
use crate::base::format;
use crate::node::{Locator, Metadata, Node};
use crate::state::kv::{Action, Query, Reply, Write};
use crate::state::metadata::{View, Volume};
pub(crate) use answers::{Answers, Charge, SMALL_ANSWER_BYTES};
pub(crate) use batch::BatchError;
pub(super) use history::{HistoryRequest, Part};
pub(crate) use idempotency::IdempotencyKey;
use idempotency::Step;
use routing::Destination;
pub(super) use tail::Tail;
use waiting::Lines;
pub(crate) use waiting::{Wait, WaitError};

/// How long one attempt waits for a leader. The replicas may have moved meanwhile, so the next attempt
/// takes a fresh handle.
pub(super) const ATTEMPT_TIME: Duration = Duration::from_millis(500);
/// A request stops waiting for room when it has less time left than this, since it might not end in time.
const ROOM_MARGIN: Duration = Duration::from_secs(2);
/// How long a write waits before it tries again a partition that is slowed.
const SLOWED_PAUSE: Duration = Duration::from_millis(40);
/// The most partitions that one request waits for at a time.
const MAX_FAN_OUT: usize = 4096;
/// The most memory that all answers together may hold.
const ANSWER_BYTES: usize = 256 << 20;

/// What a request asks for besides its operations.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallOptions {
    pub(crate) deadline: Deadline,
    pub(crate) consistency: Consistency,
    /// The client's `Idempotency-Key`, which makes a write safe to repeat.
    pub(crate) idempotency: Option<IdempotencyKey>,
}

impl CallOptions {
    /// The options of a call that a node makes for itself.
    pub(super) fn standard(consistency: Consistency) -> Self {
        Self { deadline: Deadline::standard(), consistency, idempotency: None }
    }
}

/// Why a request on a volume failed. Every case that is not [in doubt](Self::is_in_doubt) means that
/// nothing was applied.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum RouteError {
    #[error("there is no volume of that name")]
    NoVolume,
    #[error("this node does not know the volume, and the metadata group has no leader to ask")]
    Unconfirmed,
    #[error("the volume was replaced while the request was under way")]
    Replaced,
    #[error("the volume's routes are being rebuilt after a recovery")]
    Rebuilding,
    /// Whoever has named this partition must divide its work again. No client gets this error.
    #[error("partition {partition} does not own the keys")]
    Moved { partition: PartitionId, is_in_doubt: bool },
    #[error("timeout_ms ran out while a split or a merge was moving the keys")]
    Moving,
    #[error("the volume is being restored from a backup, and serves nothing until that has ended")]
    Restoring,
    #[error("the volume has reached its capacity: delete keys, or expand it")]
    VolumeFull,
    #[error("the volume had reached its capacity when this Idempotency-Key was first used")]
    VolumeWasFull,
    #[error("this Idempotency-Key was first used with another request")]
    KeyReused,
    #[error("the node holds too many answers that are unfinished, or that clients have not read")]
    AnswerMemoryFull,
    #[error("it was not tried, since timeout_ms ran out or another part of the request failed")]
    NotTried,
    #[error("the leader's reply cannot be read: it may run a later release")]
    Unreadable,
    #[error("the write may or may not be applied: its leader changed, or timeout_ms ran out")]
    OutcomeUnknown,
    #[error(
        "the write may be applied, but its result is withheld: the metadata group did not reserve more numbers for the volume"
    )]
    Withheld,
    #[error("the metadata group did not reserve more numbers for the volume")]
    Unreserved,
    #[error(
        "timeout_ms ran out while other atomic batches, or a backup, held what the request needs"
    )]
    Contended,
    #[error(transparent)]
    Partition(Error),
}

impl RouteError {
    /// Converts the error for a call that changes nothing that a client could see. Such a call is never
    /// in doubt.
    fn of_read(self) -> Self {
        match self {
            Self::OutcomeUnknown => Self::Partition(Error::NoLeader),
            Self::Withheld => Self::Unreserved,
            Self::Moved { partition, .. } => Self::Moved { partition, is_in_doubt: false },
            other => other,
        }
    }

    /// Converts the error for a write whose earlier attempt may have been applied.
    fn doubted(self, is_in_doubt: bool) -> Self {
        if is_in_doubt && !self.is_in_doubt() { Self::OutcomeUnknown } else { self }
    }

    /// Whether the write may have been applied in spite of this error.
    fn is_in_doubt(&self) -> bool {
        matches!(self, Self::OutcomeUnknown | Self::Withheld)
    }
}

/// Takes requests for keys, locks and sequences to the partitions that own them.
pub(crate) struct KeyRouter {
    metadata: Metadata,
    locator: Locator,
    /// The nodes that recoveries have given up on this node's disk.
    lost: Vec<NodeId>,
    pub(crate) answers: Arc<Answers>,
    /// A single permit, so that the node has at most one reservation of numbers under way in the
    /// background.
    reserving: Arc<Semaphore>,
    /// A single permit, which a scan of very many partitions holds.
    wide_scans: Semaphore,
    lines: Lines,
}

impl KeyRouter {
    pub(crate) fn new(node: &Node) -> Self {
        Self {
            metadata: node.metadata.clone(),
            locator: node.locator.clone(),
            lost: node.server.lost_nodes(),
            answers: Answers::new(ANSWER_BYTES),
            reserving: Semaphore::new(1).into(),
            wide_scans: Semaphore::new(1),
            lines: Lines::default(),
        }
    }

    /// Begins a request on a volume.
    pub(crate) async fn call(
        &self,
        name: &VolumeName,
        options: CallOptions,
    ) -> Result<Call<'_>, RouteError> {
        Ok(Call { router: self, volume: self.find_volume(name, options.deadline).await?, options })
    }

    /// Begins another call for a request that lasts. It fails if the volume has been replaced.
    pub(super) async fn resume(
        &self,
        volume: &Volume,
        options: CallOptions,
    ) -> Result<Call<'_>, RouteError> {
        let call = self.call(&volume.settings.name, options).await?;
        if call.volume.id == volume.id { Ok(call) } else { Err(RouteError::Replaced) }
    }

    /// Finds a volume that is in service. The metadata group is asked only if the local view has none
    /// of that name, or shows it as being restored.
    async fn find_volume(
        &self,
        name: &VolumeName,
        deadline: Deadline,
    ) -> Result<Arc<Volume>, RouteError> {
        let find = |view: &View| match view.volumes.get(name) {
            None => Err(RouteError::NoVolume),
            Some(volume) if view.awaited_backup(volume).is_some() => Err(RouteError::Restoring),
            Some(volume) if self.doubts_routes(view, volume) => Err(RouteError::Rebuilding),
            Some(volume) => Ok(Arc::clone(volume)),
        };
        if let Ok(volume) = find(&self.metadata.view()) {
            return Ok(volume);
        }
        // Rare steps are boxed, since the future of every request is as large as its largest step.
        let view = Box::pin(self.metadata.current_view(deadline)).await;
        find(&*view.map_err(|_| RouteError::Unconfirmed)?)
    }

    /// Whether two partitions may own one key, because of a recovery that this view may not even show yet.
    fn doubts_routes(&self, view: &View, volume: &Volume) -> bool {
        view.doubts_routes(volume) || !self.lost.iter().all(|id| view.lost_nodes().contains(id))
    }
}

/// One request on one volume.
#[derive(Clone)]
pub(crate) struct Call<'a> {
    router: &'a KeyRouter,
    volume: Arc<Volume>,
    options: CallOptions,
}

impl Call<'_> {
    pub(crate) fn volume(&self) -> &Arc<Volume> {
        &self.volume
    }

    /// Carries out an action on the lock or the sequence of this name.
    pub(crate) async fn act(&self, name: &str, action: Action<'_>) -> Result<Reply, RouteError> {
        let lacks_room = self.volume.is_full()
            && match action {
                // On a full volume, a lease that is running can still be renewed.
                Action::Acquire { .. } => Box::pin(self.is_free(name)).await?,
                Action::Advance { .. } => true,
                _ => false,
            };
        let ids = if let Action::Advance { count, .. } = action { count } else { 0 };
        let reply = self.write(name, action, lacks_room).await?;
        // The reply names only the first id, so the rest of the range has yet to be reserved.
        if let Reply::Advanced(first) = reply {
            self.reserve_numbers(&Reply::Advanced(first + u64::from(ids) - 1)).await?;
        }
        Ok(reply)
    }

    /// Carries out a request that is one command. `lacks_room` says that the command would add data to
    /// a full volume, in which case only the repeat of an earlier request goes through.
    async fn write(
        &self,
        name: &str,
        action: Action<'_>,
        lacks_room: bool,
    ) -> Result<Reply, RouteError> {
        let command = Write::encode(action);
        let request = || command.clone();
        let reply = match self.admit(request, lacks_room).await {
            Ok(()) => self.submit(Destination::Name(name), request(), Step::Write(0)).await,
            Err(error) => Err(error),
        };
        match reply {
            Err(RouteError::KeyReused) => Err(self.explain_reuse(request()).await),
            reply => reply,
        }
    }

    pub(crate) async fn show_lock(&self, name: &str) -> Result<Reply, RouteError> {
        self.ask(Destination::Name(name), &Query::Lock(name)).await
    }

    async fn is_free(&self, lock: &str) -> Result<bool, RouteError> {
        Ok(self.show_lock(lock).await? == Reply::NotHeld)
    }

    pub(crate) async fn show_sequence(&self, name: &str) -> Result<Reply, RouteError> {
        self.ask(Destination::Name(name), &Query::Sequence(name)).await
    }

    /// Submits a command, and returns its reply once the numbers in it are reserved. If the request has an
    /// idempotency key, `step` selects the command's request id.
    async fn submit(
        &self,
        to: Destination<'_>,
        command: Bytes,
        step: Step,
    ) -> Result<Reply, RouteError> {
        let id: Option<RequestId> = self.options.idempotency.map(|key| key.request_id(step));
        let attempt = |partition, options: RequestOptions| {
            let options = id.map_or(options, |id| options.request_id(id));
            self.router.locator.handle(partition).submit_with(command.clone(), options)
        };
        let reply = self.retry(to, Some(&command), id.is_some(), attempt).await?;
        // The command has been applied, so an unreadable reply must not be reported as a refusal.
        let reply = format::decode(&reply).map_err(|_| RouteError::OutcomeUnknown)?;
        self.reserve_numbers(&reply).await.map(|()| reply)
    }

    /// Sends a query, and returns its reply once the numbers in it are reserved. A stale read uses this node's
    /// replica, if it has a fit one.
    async fn ask(&self, to: Destination<'_>, query: &Query<'_>) -> Result<Reply, RouteError> {
        let (query, locator) = (Bytes::from(format::encode(query)), &self.router.locator);
        let is_stale = self.options.consistency == Consistency::Stale;
        let attempt = |partition, options| match is_stale.then(|| locator.local_copy(partition)) {
            Some(Some(local)) => local.query_local(query.clone()),
            _ => locator.handle(partition).query_with(query.clone(), options),
        };
        let reply = self.retry(to, None, true, attempt).await.map_err(RouteError::of_read)?;
        let reply = format::decode(&reply).map_err(|_| RouteError::Unreadable)?;
        self.reserve_numbers(&reply).await.map(|()| reply).map_err(RouteError::of_read)
    }

    /// Repeats `attempt` until it is answered, fails for good, or runs out of time. An attempt whose
    /// outcome is unknown is repeated only if `is_repeatable`. `write` is the command of a write.
    async fn retry(
        &self,
        to: Destination<'_>,
        write: Option<&[u8]>,
        is_repeatable: bool,
        attempt: impl Fn(PartitionId, RequestOptions) -> Pending<Bytes>,
    ) -> Result<Bytes, RouteError> {
        let (deadline, mut rerouted) = (self.options.deadline, None);
        // Once an attempt's outcome is unknown, a later failure does not show that nothing was applied.
        let mut is_in_doubt = false;
        let (mut blocked, mut refused, mut place) = (0, 0, None);
        let error = loop {
            let (call, wait): (&Self, _) =
                (rerouted.as_ref().unwrap_or(self), deadline.leader_wait());
            if wait.is_zero() {
                break if blocked > 0 { RouteError::Contended } else { RouteError::NotTried };
            }
            let partition = to.find(&call.volume);
            let pending = attempt(partition, RequestOptions::new().timeout(wait.min(ATTEMPT_TIME)));
            match deadline.limit(pending).await.unwrap_or(Err(Error::OutcomeUnknown)) {
                Ok(reply) => match bare(&reply) {
                    Some(Reply::Blocked) => {
                        if !Box::pin(self.wait_for_holds(partition, write, &mut place, blocked))
                            .await
                        {
                            break RouteError::Contended;
                        }
                        blocked += 1;
                        continue;
                    }
                    Some(Reply::Slowed) => {
                        tokio::time::sleep(SLOWED_PAUSE.min(deadline.leader_wait())).await;
                        continue;
                    }
                    Some(Reply::WrongRoute) => {}
                    Some(Reply::IdReused) => return Err(RouteError::KeyReused),
                    Some(Reply::TooManyIds) => {
                        break RouteError::Partition(Error::TooManyRequestIds);
                    }
                    _ => return Ok(reply),
                },
                Err(Error::RequestIdReused) => return Err(RouteError::KeyReused),
                // The attempt has waited for room in vain, perhaps behind the copy of a split.
                Err(Error::Overloaded)
                    if (ROOM_MARGIN..wait.saturating_sub(ATTEMPT_TIME / 2))
                        .contains(&deadline.leader_wait()) =>
                {
                    continue;
                }
                Err(error) => {
                    is_in_doubt |= error.is_outcome_unknown();
                    let may_repeat =
                        is_transient(&error) || is_repeatable && error.is_outcome_unknown();
                    if !may_repeat || !deadline.pause().await || deadline.leader_wait().is_zero() {
                        break RouteError::Partition(error);
                    }
                    // The partition may be gone, with its volume or by a merge, and then no retry there would help.
                    if let Err(error) = Box::pin(self.latest_volume()).await {
                        break error;
                    } else if !self.router.locator.is_deleted(partition) {
                        continue;
                    }
                }
            }
            if let Destination::Partition(partition) = to {
                return Err(RouteError::Moved { partition, is_in_doubt });
            }
            match Box::pin(call.reroute(&[partition], refused)).await {
                Ok(call) => (rerouted, refused, place) = (Some(call), refused + 1, None),
                Err(error) => break error,
            }
        };
        Err(error.doubted(is_in_doubt))
    }
}

/// Decodes a reply that is only a version and a variant, as a refusal is. It spares all others the work.
fn bare(reply: &[u8]) -> Option<Reply> {
    format::decode(reply.get(..2)?).ok()
}

/// Whether the request was not applied, and failed on a replica that is starting, electing or going
/// away. An overloaded request is not retried, since it is for the client to slow down.
pub(super) fn is_transient(error: &Error) -> bool {
    matches!(
        error,
        Error::NoLeader
            | Error::UnknownPartition(_)
            | Error::Stopped
            | Error::Removed
            | Error::Failed(_)
            | Error::NotLocal
    )
}
