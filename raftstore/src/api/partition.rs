//! The [`Partition`] trait through which requests are made, the [`Pending`] future that they return,
//! and the options for a request and for a new replica.

use std::fmt::Debug;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use consensus::{Fingerprint, Header, Index, MemberChange, NodeId, PartitionId, RequestId, Term};

use super::{Error, Member, PartitionStatus, Session, Verification};

/// The most bytes in a command, a query or a reply: 32 MiB.
pub const MAX_BYTES: usize = 32 << 20;

/// The most commands in one [batch](crate::RaftServer::submit_batch).
pub const MAX_BATCH_COMMANDS: usize = 65_536;

/// Keeps other crates from implementing [`Partition`].
pub(crate) mod sealed {
    pub trait Sealed {}
}

/// A handle to a partition. A local handle belongs to the partition's replica on this node, and a
/// [remote](crate::RaftServer::remote) handle needs no replica here. A
/// [located](crate::RaftServer::locate) handle is local while this node has a replica, and remote while it
/// has none. Only this crate implements the trait.
///
/// A call is queued when it is made, not when it is awaited, and dropping its [`Pending`] does not
/// cancel it. Calls that need the leader work on any handle: they wait for a leader to be elected, and
/// are forwarded to it. Calls that need this node's replica fail on a remote handle with
/// [`Error::NotLocal`].
pub trait Partition: sealed::Sealed + Debug + Send + Sync {
    /// The partition's id.
    fn id(&self) -> PartitionId;

    /// Replicates a command, and resolves to the state machine's reply once the command is durable on a
    /// quorum and the leader has applied it.
    ///
    /// Commands that are submitted in order through one handle to one leader apply in order.
    fn submit(&self, command: Bytes) -> Pending<Bytes> {
        self.submit_with(command, RequestOptions::new())
    }

    /// Works like [`submit`](Self::submit), with a request id or a timeout for this request.
    fn submit_with(&self, command: Bytes, options: RequestOptions) -> Pending<Bytes>;

    /// Works like [`submit_with`](Self::submit_with), and also gives an index. Any replica that has
    /// [applied](Self::wait_applied) that index has applied the command.
    fn submit_indexed(&self, command: Bytes, options: RequestOptions) -> Pending<(Index, Bytes)>;

    /// Opens a [`Session`], whose commands apply once, in order and without holes.
    fn session(&self) -> Pending<Session>;

    /// Runs a query on the leader's state machine. The answer is linearizable: it reflects every
    /// command that had been acknowledged when the call was made.
    fn query(&self, query: Bytes) -> Pending<Bytes> {
        self.query_with(query, RequestOptions::new())
    }

    /// Works like [`query`](Self::query), with a timeout for this request.
    fn query_with(&self, query: Bytes, options: RequestOptions) -> Pending<Bytes>;

    /// Runs a query on this node's state machine, which needs no quorum. The answer may be stale,
    /// unless a [`read_barrier`](Self::read_barrier) came first.
    fn query_local(&self, query: Bytes) -> Pending<Bytes>;

    /// Resolves once this node's replica has applied every command that had been acknowledged when
    /// the call was made. A local read after it is linearizable, on a follower too.
    fn read_barrier(&self) -> Pending<()>;

    /// Resolves once this node's replica has applied `index`, to the index that it has then reached. The
    /// call has no timeout, and needs no quorum if the replica is there already.
    ///
    /// A follower learns of each commit at once while someone waits. So to follow a partition without
    /// polling, wait for the index after the last one that you have seen, and then read locally.
    ///
    /// A handle with no replica waits on the leader's. Such a wait takes a little of both nodes' budgets for
    /// requests until its index is applied, even if it is dropped.
    fn wait_applied(&self, index: Index) -> Pending<Index>;

    /// Compares the replicas by their [digests](crate::StateMachine::digest) at one index of the log,
    /// while commands go on. A replica that differs from most voters also reports
    /// [`Event::Diverged`](crate::Event::Diverged) on its node.
    fn verify(&self) -> Pending<Verification>;

    /// Changes the partition's members. All the changes are made together, and the call resolves once
    /// they have committed. Repeating the call does no harm.
    ///
    /// A new voter first catches up as a passive member, so its node must [host](crate::RaftServer::host)
    /// partitions, or have a replica made with [`PartitionConfig::join`](crate::PartitionConfig::join).
    fn change_member(&self, changes: &[MemberChange]) -> Pending<()>;

    /// Compacts this replica's log up to `index`, after a snapshot or a flush if one is needed. The
    /// call resolves to the index that was reached, which is never past the applied index.
    ///
    /// The library also compacts logs by itself, so this call is optional.
    fn truncate(&self, index: Index) -> Pending<Index>;

    /// Asks for leadership to move to this node's replica, and resolves when that replica leads. If it
    /// cannot take over, the current leader stays.
    fn try_to_leader(&self) -> Pending<()>;

    /// Brings the replica on `node` up to date and hands leadership to it. The call resolves when that
    /// replica leads.
    fn transfer_leader(&self, node: NodeId) -> Pending<()>;

    /// Reports the state of this node's replica. If the replica leads, that includes each follower's
    /// progress.
    fn status(&self) -> Pending<PartitionStatus>;

    /// The leader that this node's replica is in touch with, and the replica's term. A remote handle
    /// returns `None` and term 0.
    fn leader_term(&self) -> (Option<NodeId>, Term);

    /// Whether this node's replica believes that it leads. The belief can be out of date, so pass a
    /// [`read_barrier`](Self::read_barrier) before you act on it.
    fn is_leader(&self) -> bool;

    /// Whether this node's replica leads or has a leader. That stands for a quorum, because a leader
    /// that loses its quorum steps down.
    fn has_quorum(&self) -> bool {
        self.leader_term().0.is_some()
    }

    /// The latest members that this node's replica knows of. A remote handle returns an empty list.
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

/// How fresh the state must be that a [read](crate::RaftServer::read) of this node's replica sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Consistency {
    /// The read sees every command that had been acknowledged when it was made. It needs a quorum.
    Linearizable,
    /// The read waits until the replica has applied this index, like [`Partition::wait_applied`].
    After(Index),
    /// The read sees whatever the replica has applied.
    Stale,
}

/// The options for one request: its request id and its timeout.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestOptions {
    pub(crate) request_id: Option<RequestId>,
    pub(crate) timeout: Option<Duration>,
}

impl RequestOptions {
    /// Returns options with no request id, and with the server's
    /// [timeout](crate::Config::request_timeout).
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes a command apply at most once. A repeat with the same id gets the first reply, across
    /// leader changes, snapshots and restarts. The partition remembers the id for at least ten minutes.
    pub fn request_id(mut self, id: impl Into<RequestId>) -> Self {
        self.request_id = Some(id.into());
        self
    }

    /// Sets how long the request may wait for a leader, or for room on the way to the leader's log. A
    /// request that times out has not been applied.
    ///
    /// The timeout ends when the request is in that log. From then on the request runs until its
    /// outcome is known or that leader is lost.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}

/// A future for the result of a call that is already under way. It can be awaited on any executor, and
/// dropping it does not cancel the call.
#[derive(Debug)]
#[must_use = "the call is made anyway, but only its result says whether it worked"]
// This is not tokio's channel, because that one counts against its task's cooperative budget. After 128
// answers in one poll, a `FuturesUnordered` of tokio's receivers polls all the rest for nothing.
pub struct Pending<T>(oneshot::AsyncReceiver<Result<T, Error>>);

/// The sending end of a [`Pending`]. If it is dropped unsettled, the call ends with
/// [`Error::OutcomeUnknown`].
#[derive(Debug)]
pub(crate) struct Promise<T>(oneshot::Sender<Result<T, Error>>);

impl<T> Pending<T> {
    pub(crate) fn new() -> (Promise<T>, Self) {
        let (sender, receiver) = oneshot::async_channel();
        (Promise(sender), Self(receiver))
    }

    /// Starts a call. `start` either arranges for the promise to be settled, or returns an error, which
    /// becomes the call's result.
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
    /// Whether the caller has dropped its [`Pending`].
    pub(crate) fn is_abandoned(&self) -> bool {
        self.0.is_closed()
    }

    /// Gives the caller its result.
    pub(crate) fn settle(self, result: Result<T, Error>) {
        // The send fails only if the caller has dropped its `Pending`, which it is free to do.
        let _ = self.0.send(result);
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // If a replica or the server stops during a call, the promise is dropped. The call then ends
        // with an unknown outcome, and does not hang.
        Pin::new(&mut self.0)
            .poll(context)
            .map(|result| result.unwrap_or(Err(Error::OutcomeUnknown)))
    }
}

/// Says how to create a partition's replica on this node: as a founder with
/// [`bootstrap`](Self::bootstrap), or as a later member with [`join`](Self::join).
///
/// If the node already stores a replica of the partition, that replica is reopened with its stored
/// membership.
#[derive(Clone, Debug)]
pub struct PartitionConfig {
    pub(crate) id: PartitionId,
    pub(crate) start: Start,
    pub(crate) first_leader: Option<NodeId>,
    pub(crate) reserved: bool,
    pub(crate) starts_empty: bool,
    pub(crate) refills: bool,
    pub(crate) frees_space: fn(&[u8]) -> bool,
}

/// How a replica starts if none is stored.
#[derive(Clone, Debug)]
pub(crate) enum Start {
    /// The replica is blank, and waits for a leader.
    Blank,
    /// The replica is one of these founders, who all start by themselves.
    Bootstrap(Vec<NodeId>),
    /// The replica is the first of these founders. The others are invited once it is stored.
    Found { founders: Vec<NodeId>, fingerprint: Fingerprint, first_state: Option<Bytes> },
    /// The replica on this node has asked for one, with this header.
    Invited(NodeId, Header),
}

impl PartitionConfig {
    /// Founds a partition whose first voters are `members`, its *founders*. This node must be one of
    /// them, and each must be given the same list. Founders with different lists found different
    /// partitions, which never mix, and which report [`Event::Conflict`](crate::Event::Conflict) when
    /// they meet.
    ///
    /// The state that the machine holds is the partition's first state, and must be the same on all
    /// founders. The library stores it as a snapshot, so that later members get it too.
    ///
    /// A founder takes part only once its node has met the node of every other founder, at any time in
    /// the past. Nodes that meet record each other's disk, so the others can tell if this node later
    /// returns with an empty one.
    pub fn bootstrap(
        id: impl Into<PartitionId>,
        members: impl IntoIterator<Item = impl Into<NodeId>>,
    ) -> Self {
        Self {
            start: Start::Bootstrap(members.into_iter().map(Into::into).collect()),
            ..Self::join(id)
        }
    }

    /// Makes a blank replica, which waits until a leader adds it with
    /// [`change_member`](crate::Partition::change_member).
    pub fn join(id: impl Into<PartitionId>) -> Self {
        Self {
            id: id.into(),
            start: Start::Blank,
            first_leader: None,
            reserved: false,
            starts_empty: false,
            refills: false,
            frees_space: |_| false,
        }
    }

    /// The partition that the replica is of.
    pub fn id(&self) -> PartitionId {
        self.id
    }

    /// Names the founder that campaigns first. By default the partition id picks one of the founders in
    /// rotation, which spreads the leaders of consecutive partitions evenly.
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

    /// Lets a stored replica that is [contradicted](crate::Error::Contradicted) drop its data, so that
    /// its leader can fill it again. The refill needs no quorum.
    ///
    /// The data may be the only copy of acknowledged writes. So first stop the node, and copy its data
    /// folder and your state machine's store.
    pub fn refill_if_contradicted(mut self) -> Self {
        self.refills = true;
        self
    }

    /// Keeps room for this partition when others have used up the node's budgets or its disk. This is
    /// meant for the one small partition that holds a service's own metadata.
    pub fn reserved(mut self) -> Self {
        self.reserved = true;
        self
    }

    /// Sets the test that picks out commands which free disk space, such as deletions. The node still
    /// takes those when it is short of [`Room`](crate::Room). The test runs on a thread that runs Raft,
    /// so it must be quick, and must not panic. An empty command is always taken, and is not tested.
    pub fn frees_space(mut self, test: fn(command: &[u8]) -> bool) -> Self {
        self.frees_space = test;
        self
    }
}
