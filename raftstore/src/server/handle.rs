//! The one implementation of [`Partition`]: it checks a call, and queues it for a worker.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use consensus::host::{Operation, Source};
use consensus::{
    Index, MemberChange, Membership, MembershipError, NodeId, PartitionId, Proposal, Term,
};

use super::lifetime::Running;
use super::verifying;
use crate::api::{
    Consistency, Error, Member, Partition, PartitionStatus, Pending, Promise, RequestOptions,
    Sealed, Session, Verification,
};
use crate::node::Node;
use crate::node::budget::Account;
use crate::node::input::{Input, ReplicaControl};
use crate::node::replica::Replica;
use crate::node::request::{Caller, Reader, Request, Responder};
use crate::node::session::Client;

/// What a handle refers to: a replica on this node, or a partition that may be only on other nodes.
pub(crate) enum Target {
    Local(Arc<Replica>),
    Remote(Box<Remote>),
}

/// What a remote or located handle knows of its partition.
pub(crate) struct Remote {
    id: PartitionId,
    /// Whom to ask who leads. A handle that asks anywhere also uses a replica on this node.
    source: Source,
    account: Arc<Account>,
}

impl Target {
    pub(crate) fn remote(node: &Node, id: PartitionId, nodes: Arc<[NodeId]>) -> Self {
        Self::through(node, id, Source::Remote(nodes))
    }

    pub(crate) fn located(node: &Node, id: PartitionId) -> Self {
        Self::through(node, id, Source::Anywhere)
    }

    fn through(node: &Node, id: PartitionId, source: Source) -> Self {
        let account = node.mailbox(id).budget.remote_account(id);
        Self::Remote(Box::new(Remote { id, source, account }))
    }
}

/// A partition handle. It keeps the node running for as long as it lives.
pub(crate) struct Handle {
    running: Arc<Running>,
    target: Target,
}

impl Handle {
    pub(crate) fn new(running: Arc<Running>, target: Target) -> Self {
        Self { running, target }
    }

    pub(crate) fn shared(running: Arc<Running>, target: Target) -> Arc<dyn Partition> {
        Arc::new(Self::new(running, target))
    }

    fn replica(&self) -> Option<Cow<'_, Arc<Replica>>> {
        match &self.target {
            Target::Local(replica) => Some(Cow::Borrowed(replica)),
            Target::Remote(remote) if let Source::Anywhere = remote.source => {
                self.running.node().replica(remote.id).filter(|it| it.is_running()).map(Cow::Owned)
            }
            Target::Remote(_) => None,
        }
    }

    /// Returns the local replica. Fails if the node or the replica has stopped, or if the handle is
    /// remote.
    fn running_replica(&self) -> Result<Cow<'_, Arc<Replica>>, Error> {
        self.running.node().check_running()?;
        let replica = self.replica().ok_or(Error::NotLocal)?;
        replica.check_running().map(|()| replica)
    }

    /// Checks a request, charges it to its partition's account, and queues it. `caller` wraps the
    /// promise in the [`Caller`] variant for its type of result.
    fn request<T>(
        &self,
        operation: Operation,
        options: RequestOptions,
        caller: fn(Promise<T>) -> Caller,
    ) -> Pending<T> {
        Pending::begin(|promise| {
            self.running.node().check_running()?;
            let (account, source) = match &self.target {
                Target::Local(replica) => {
                    (replica.check_running().map(|()| replica.account())?, Source::Local)
                }
                Target::Remote(remote) => (&remote.account, remote.source.clone()),
            };
            let responder = Responder::new(caller(promise), account.charge(operation.bytes())?);
            self.queue(operation, source, options, responder);
            Ok(())
        })
    }

    fn queue(
        &self,
        operation: Operation,
        source: Source,
        options: RequestOptions,
        responder: Responder,
    ) {
        let (node, partition) = (self.running.node(), self.id());
        let timeout = options.timeout.unwrap_or(node.config.request_timeout);
        let request = Request { partition, operation, source, timeout, responder };
        node.mailbox(partition).send(Input::Request(request));
    }

    /// Has `caller` answered once this node's replica has passed a read barrier.
    fn barrier(&self, caller: Caller) -> Result<(), Error> {
        let responder = self.running_replica()?.admit_read(0, caller)?;
        self.queue(Operation::Barrier, Source::Local, RequestOptions::new(), responder);
        Ok(())
    }

    /// Queues a query, or with `None` a reader, straight for this node's state machine.
    fn read_now(&self, query: Option<Bytes>, caller: Caller) -> Result<(), Error> {
        let replica = self.running_replica()?;
        let responder = replica.admit_read(query.as_ref().map_or(0, Bytes::len), caller)?;
        self.running.pool(replica.id).query(&replica, query, responder);
        Ok(())
    }

    /// Shows `reader` this node's state machine, once that is fresh enough.
    pub(super) fn read(
        &self,
        consistency: Consistency,
        reader: Box<dyn Reader>,
    ) -> Result<(), Error> {
        let caller = Caller::Reads(reader);
        match consistency {
            Consistency::Linearizable => self.barrier(caller),
            Consistency::After(index) => self.running_replica()?.await_index(index, caller),
            Consistency::Stale => self.read_now(None, caller),
        }
    }

    /// Sends the local replica's worker the input that `control` makes.
    fn control<T>(&self, control: impl FnOnce(Promise<T>) -> ReplicaControl) -> Pending<T> {
        Pending::begin(|promise| {
            let replica = self.running_replica()?;
            replica.mailbox().send(Input::ReplicaControl(Arc::clone(&replica), control(promise)));
            Ok(())
        })
    }
}

fn submission(command: Bytes, options: RequestOptions) -> Operation {
    Operation::Submit(Proposal { label: options.request_id.map(Into::into), data: command })
}

impl Sealed for Handle {}

impl Partition for Handle {
    fn id(&self) -> PartitionId {
        match &self.target {
            Target::Local(replica) => replica.id,
            Target::Remote(remote) => remote.id,
        }
    }

    fn submit_with(&self, command: Bytes, options: RequestOptions) -> Pending<Bytes> {
        self.request(submission(command, options), options, Caller::WantsBytes)
    }

    fn submit_indexed(&self, command: Bytes, options: RequestOptions) -> Pending<(Index, Bytes)> {
        self.request(submission(command, options), options, Caller::WantsIndexed)
    }

    fn session(&self) -> Pending<Session> {
        let (running, id) = (Arc::clone(&self.running), self.id());
        self.running.node().spawn_call(async move {
            let client = Client::open(Arc::clone(running.node()), id).await?;
            Ok(Session::new(client.id, Box::new(client), running))
        })
    }

    fn query_with(&self, query: Bytes, options: RequestOptions) -> Pending<Bytes> {
        self.request(Operation::Query(query), options, Caller::WantsBytes)
    }

    fn query_local(&self, query: Bytes) -> Pending<Bytes> {
        Pending::begin(|promise| self.read_now(Some(query), Caller::WantsBytes(promise)))
    }

    fn read_barrier(&self) -> Pending<()> {
        Pending::begin(|promise| self.barrier(Caller::WantsNothing(promise)))
    }

    fn wait_applied(&self, index: Index) -> Pending<Index> {
        if self.replica().is_none() {
            return self.request(
                Operation::Await(index),
                RequestOptions::new(),
                Caller::WantsIndex,
            );
        }
        Pending::begin(|promise| {
            self.running_replica()?.await_index(index, Caller::WantsIndex(promise))
        })
    }

    fn verify(&self) -> Pending<Verification> {
        let node = self.running.node();
        node.spawn_call(verifying::verify(Arc::clone(node), self.id()))
    }

    fn change_member(&self, changes: &[MemberChange]) -> Pending<()> {
        if changes.len() > Membership::MAX_MEMBERS {
            return Pending::failed(MembershipError::TooManyMembers.into());
        }
        self.request(
            Operation::ChangeMembers(changes.to_vec()),
            RequestOptions::new(),
            Caller::WantsNothing,
        )
    }

    fn truncate(&self, index: Index) -> Pending<Index> {
        self.control(|promise| ReplicaControl::Truncate(index, promise))
    }

    fn try_to_leader(&self) -> Pending<()> {
        match self.running_replica() {
            Ok(_) => self.transfer_leader(self.running.node().id()),
            Err(error) => Pending::failed(error),
        }
    }

    fn transfer_leader(&self, node: NodeId) -> Pending<()> {
        self.request(Operation::Transfer(node), RequestOptions::new(), Caller::WantsNothing)
    }

    fn status(&self) -> Pending<PartitionStatus> {
        self.control(ReplicaControl::Status)
    }

    fn leader_term(&self) -> (Option<NodeId>, Term) {
        self.replica().map_or((None, Term(0)), |replica| {
            let view = replica.view.lock();
            (view.leader, view.term)
        })
    }

    fn is_leader(&self) -> bool {
        self.leader_term().0 == Some(self.running.node().id())
    }

    fn members(&self) -> Vec<Member> {
        self.replica().map_or(Vec::new(), |replica| Member::all(&replica.view.lock().membership))
    }

    fn applied_index(&self) -> Index {
        self.replica().map_or(Index(0), |replica| replica.applied.get())
    }

    fn committed_index(&self) -> Index {
        self.replica()
            .map_or(Index(0), |replica| replica.committed.get().max(replica.applied.get()))
    }

    fn stop(&self) -> Pending<()> {
        self.control(ReplicaControl::Stop)
    }

    fn delete(&self) -> Pending<()> {
        Pending::begin(|promise| {
            self.running.node().check_running()?;
            let replica = self.replica().ok_or(Error::NotLocal)?;
            replica
                .mailbox()
                .send(Input::ReplicaControl(Arc::clone(&replica), ReplicaControl::Delete(promise)));
            Ok(())
        })
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Partition");
        fields
            .field("id", &self.id().0)
            .field("local", &self.replica().is_some())
            .finish_non_exhaustive()
    }
}
