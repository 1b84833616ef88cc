//! The trait through which a partition is used, and how a partition and its requests are set up.

use std::fmt::Debug;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use consensus::{Index, MemberChange, NodeId, PartitionId, RequestId, Term};

use super::{Error, Member, PartitionStatus};

/// The most bytes in a command, a query or a reply: 32 MiB.
pub const MAX_BYTES: usize = 32 << 20;

/// The most commands in one [batch](crate::RaftServer::submit_batch).
pub const MAX_BATCH_COMMANDS: usize = 65_536;

pub(crate) mod sealed {
    pub trait Sealed {}
}

/// A handle to a partition: to its replica on this node, or to [remote](crate::RaftServer::remote)
/// ones. Only this crate implements it.
///
/// A call is queued when it is made, not when it is awaited, and dropping its [`Pending`] does not
/// cancel it. Calls that need the leader work on any handle: they wait for one to be elected, and
/// are forwarded to it.
pub trait Partition: sealed::Sealed + Debug + Send + Sync {
    /// The partition's id.
    fn id(&self) -> PartitionId;

    /// Replicates a command, and resolves to its reply once it is durable on a quorum and the leader
    /// has applied it. Commands submitted in order through one handle to one leader apply in order.
    fn submit(&self, command: Bytes) -> Pending<Bytes> {
        self.submit_with(command, RequestOptions::new())
    }

    /// [`submit`](Self::submit), with a request id or a timeout of its own.
    fn submit_with(&self, command: Bytes, options: RequestOptions) -> Pending<Bytes>;

    /// Asks the leader's state machine. The answer is linearizable: it reflects every command that
    /// had been acknowledged when the call was made.
    fn query(&self, query: Bytes) -> Pending<Bytes> {
        self.query_with(query, RequestOptions::new())
    }

    /// [`query`](Self::query), with a timeout of its own.
    fn query_with(&self, query: Bytes, options: RequestOptions) -> Pending<Bytes>;

    /// Asks this node's state machine, which may be behind. It needs no quorum.
    fn query_local(&self, query: Bytes) -> Pending<Bytes>;

    /// Resolves once this node's replica has applied every command that had been acknowledged when
    /// the call was made. A local read after it is linearizable, on a follower too.
    fn read_barrier(&self) -> Pending<()>;

    /// Makes all the changes together, and resolves once they have committed. Repeating it does no
    /// harm. A new voter first catches up as a passive member, so its node needs a replica made with
    /// [`PartitionConfig::join`](crate::PartitionConfig::join).
    fn change_member(&self, changes: &[MemberChange]) -> Pending<()>;

    /// Drops this replica's log up to `index`, after a snapshot or a flush if one is needed, and
    /// resolves to the index reached: never past what is applied. Compaction is automatic anyway.
    fn truncate(&self, index: Index) -> Pending<Index>;

    /// Resolves when this node's replica leads. A leader that it cannot replace is left in place.
    fn try_to_leader(&self) -> Pending<()>;

    /// Catches `node` up and hands leadership to it. Resolves when it leads.
    fn transfer_leader(&self, node: NodeId) -> Pending<()>;

    /// The state of this node's replica, with each member's progress if it leads.
    fn status(&self) -> Pending<PartitionStatus>;

    /// The leader that this node's replica is in touch with, and the replica's term. A remote handle
    /// knows neither.
    fn leader_term(&self) -> (Option<NodeId>, Term);

    /// Whether this node's replica believes that it leads. To act on that, use a
    /// [`read_barrier`](Self::read_barrier).
    fn is_leader(&self) -> bool;

    /// Whether this node's replica leads or has a leader. A leader that loses its quorum steps down.
    fn has_quorum(&self) -> bool {
        self.leader_term().0.is_some()
    }

    /// The latest members that this node's replica knows of. A remote handle knows none.
    fn members(&self) -> Vec<Member>;

    /// The last index that this node's replica has applied.
    fn applied_index(&self) -> Index;

    /// The last index that this node's replica knows to be committed.
    fn committed_index(&self) -> Index;

    /// Stops this node's replica and keeps its data, for
    /// [`create_partition`](crate::RaftServer::create_partition) to reopen.
    fn stop(&self) -> Pending<()>;

    /// Deletes this node's replica: see [`delete_partition`](crate::RaftServer::delete_partition).
    fn delete(&self) -> Pending<()>;
}

/// What can be set for one request.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestOptions {
    pub(crate) request_id: Option<RequestId>,
    pub(crate) timeout: Option<Duration>,
}

impl RequestOptions {
    /// No request id, and the server's [timeout](crate::Config::request_timeout).
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes a command apply at most once: a repeat with this id gets the first reply, across leader
    /// changes, snapshots and restarts. The partition remembers the id for at least ten minutes.
    pub fn request_id(mut self, id: impl Into<RequestId>) -> Self {
        self.request_id = Some(id.into());
        self
    }

    /// How long the request waits for a leader, or for room on the way to its log, before it fails, not
    /// applied. Once it is in that log, it runs until its outcome is known or that leader is lost.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}

/// The result of a call that is already under way. It can be awaited on any executor.
#[derive(Debug)]
#[must_use = "the call is made anyway, but only its result says whether it worked"]
// Not tokio's channel, which takes from its task's budget: past 128 answers in one poll, a
// `FuturesUnordered` of those polls each of the rest for nothing.
pub struct Pending<T>(oneshot::AsyncReceiver<Result<T, Error>>);

/// Where the result of a [`Pending`] is sent.
#[derive(Debug)]
pub(crate) struct Promise<T>(oneshot::Sender<Result<T, Error>>);

impl<T> Pending<T> {
    pub(crate) fn new() -> (Promise<T>, Self) {
        let (sender, receiver) = oneshot::async_channel();
        (Promise(sender), Self(receiver))
    }

    /// Starts a call. `start` either takes care of the promise, or refuses the call.
    pub(crate) fn begin(start: impl FnOnce(Promise<T>) -> Result<(), Error>) -> Self {
        let (promise, pending) = Self::new();
        start(promise).map_or_else(Self::failed, |()| pending)
    }

    pub(crate) fn failed(error: Error) -> Self {
        let (promise, pending) = Self::new();
        promise.settle(Err(error));
        pending
    }
}

impl<T> Promise<T> {
    pub(crate) fn settle(self, result: Result<T, Error>) {
        // The caller is free to have lost interest.
        let _ = self.0.send(result);
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // A promise is dropped when its replica or server stops under it, so nothing can hang.
        Pin::new(&mut self.0)
            .poll(context)
            .map(|result| result.unwrap_or(Err(Error::OutcomeUnknown)))
    }
}

/// How a partition's replica comes to be on this node. If one is stored here already it is
/// reopened, and its stored membership wins.
#[derive(Clone, Debug)]
pub struct PartitionConfig {
    pub(crate) id: PartitionId,
    pub(crate) founders: Option<Vec<NodeId>>,
    pub(crate) first_leader: Option<NodeId>,
    pub(crate) reserved: bool,
    pub(crate) starts_empty: bool,
    pub(crate) refills: bool,
    pub(crate) frees_space: fn(&[u8]) -> bool,
}

impl PartitionConfig {
    /// Founds a partition. Each of the `members`, this node among them, must be given the same list.
    /// Founders with different lists found different partitions, which never mix and report
    /// [`Event::Conflict`](crate::Event::Conflict) when they meet.
    ///
    /// The state that the machine holds is the partition's first state, and must be the same on all
    /// founders. It is stored as a snapshot, so that later members get it too.
    ///
    /// A founder takes part once it has met every other founder's node, now or at any earlier time.
    /// That is how the others can tell if it later returns with an empty disk.
    pub fn bootstrap(
        id: impl Into<PartitionId>,
        members: impl IntoIterator<Item = impl Into<NodeId>>,
    ) -> Self {
        Self { founders: Some(members.into_iter().map(Into::into).collect()), ..Self::join(id) }
    }

    /// Makes a blank replica, which waits until a leader adds it with
    /// [`change_member`](crate::Partition::change_member).
    pub fn join(id: impl Into<PartitionId>) -> Self {
        Self {
            id: id.into(),
            founders: None,
            first_leader: None,
            reserved: false,
            starts_empty: false,
            refills: false,
            frees_space: |_| false,
        }
    }

    /// Names the founder that campaigns first. By default they take turns by partition id, which
    /// spreads consecutive partitions evenly.
    pub fn first_leader(mut self, node: impl Into<NodeId>) -> Self {
        self.first_leader = Some(node.into());
        self
    }

    /// Promises that the founders' machines hold nothing, just like those of later members. The library
    /// then stores no first snapshot, and can fill a new member from the log alone.
    pub fn starts_empty(mut self) -> Self {
        self.starts_empty = true;
        self
    }

    /// If the stored replica is [contradicted](crate::Error::Contradicted), drops its data so that its
    /// leader can fill it again. That needs no quorum. The data may be the only copy of acknowledged
    /// writes, so first stop the node and copy its folder, and your machine's store.
    pub fn refill_if_contradicted(mut self) -> Self {
        self.refills = true;
        self
    }

    /// Keeps room for this partition when others have used up the node's budgets or its disk. It is
    /// meant for the one small partition that holds a service's own metadata.
    pub fn reserved(mut self) -> Self {
        self.reserved = true;
        self
    }

    /// Picks out the commands, such as deletions, that are still taken when the disk is short of
    /// [`Room`](crate::Room). It runs on a worker: it must be quick, and must not panic.
    pub fn frees_space(mut self, test: fn(command: &[u8]) -> bool) -> Self {
        self.frees_space = test;
        self
    }
}
