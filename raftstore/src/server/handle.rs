//! The one implementation of [`Partition`]: it checks a call, and queues it for a worker.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use consensus::host::{Operation, Source};
use consensus::{
    Index, MemberChange, Membership, MembershipError, NodeId, PartitionId, Proposal, Term,
};

use super::lifetime::Running;
use crate::api::{
    Error, Member, Partition, PartitionStatus, Pending, Promise, RequestOptions, Sealed,
};
use crate::node::Node;
use crate::node::budget::Account;
use crate::node::input::{Input, ReplicaControl};
use crate::node::replica::Replica;
use crate::node::request::{Caller, Request, Responder};

/// What a handle refers to: a replica on this node, or a partition that may be only on other nodes.
pub(crate) enum Target {
    Local(Arc<Replica>),
    Remote(Box<Remote>),
}

/// What a remote handle knows of its partition.
pub(crate) struct Remote {
    id: PartitionId,
    /// The nodes to ask who leads.
    nodes: Arc<[NodeId]>,
    account: Arc<Account>,
}

impl Target {
    pub(crate) fn remote(node: &Node, id: PartitionId, nodes: Arc<[NodeId]>) -> Self {
        Self::Remote(Box::new(Remote {
            id,
            nodes,
            account: node.mailbox(id).budget.remote_account(id),
        }))
    }
}

/// A partition handle. It keeps the node running for as long as it lives.
pub(crate) struct Handle {
    running: Arc<Running>,
    target: Target,
}

impl Handle {
    pub(crate) fn shared(running: Arc<Running>, target: Target) -> Arc<dyn Partition> {
        Arc::new(Self { running, target })
    }

    fn replica(&self) -> Option<&Arc<Replica>> {
        match &self.target {
            Target::Local(replica) => Some(replica),
            Target::Remote(_) => None,
        }
    }

    /// Returns the local replica. Fails if the node or the replica has stopped, or if the handle is
    /// remote.
    fn running_replica(&self) -> Result<&Arc<Replica>, Error> {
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
        let node = self.running.node();
        Pending::begin(|promise| {
            let (account, source) = match &self.target {
                Target::Local(_) => (self.running_replica()?.account(), Source::Local),
                Target::Remote(remote) => {
                    node.check_running()?;
                    (&remote.account, Source::Remote(Arc::clone(&remote.nodes)))
                }
            };
            let charge = account.charge(operation.bytes())?;
            node.mailbox(self.id()).send(Input::Request(Request {
                partition: self.id(),
                operation,
                source,
                timeout: options.timeout.unwrap_or(node.config.request_timeout),
                responder: Responder::new(caller(promise), charge),
            }));
            Ok(())
        })
    }

    /// Queues a request that needs a replica on this node.
    fn local_request(&self, operation: Operation) -> Pending<()> {
        match self.running_replica() {
            Ok(_) => self.request(operation, RequestOptions::new(), Caller::WantsNothing),
            Err(error) => Pending::failed(error),
        }
    }

    /// Sends the local replica's worker the input that `control` makes.
    fn control<T>(&self, control: impl FnOnce(Promise<T>) -> ReplicaControl) -> Pending<T> {
        Pending::begin(|promise| {
            let replica = self.running_replica()?;
            replica.mailbox().send(Input::ReplicaControl(Arc::clone(replica), control(promise)));
            Ok(())
        })
    }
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
        let proposal = Proposal { request: options.request_id, data: command };
        self.request(Operation::Submit(proposal), options, Caller::WantsBytes)
    }

    fn query_with(&self, query: Bytes, options: RequestOptions) -> Pending<Bytes> {
        self.request(Operation::Query(query), options, Caller::WantsBytes)
    }

    fn query_local(&self, query: Bytes) -> Pending<Bytes> {
        Pending::begin(|promise| {
            let replica = self.running_replica()?;
            if replica.is_reserve() {
                return Err(Error::NotLocal);
            }
            let charge = replica.account().charge(query.len())?;
            self.running.pool(replica.id).query(
                replica,
                query,
                Responder::new(Caller::WantsBytes(promise), charge),
            );
            Ok(())
        })
    }

    fn read_barrier(&self) -> Pending<()> {
        if self.replica().is_some_and(|replica| replica.is_reserve()) {
            return Pending::failed(Error::NotLocal);
        }
        self.local_request(Operation::Barrier)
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
        self.local_request(Operation::Transfer(self.running.node().id()))
    }

    fn transfer_leader(&self, node: NodeId) -> Pending<()> {
        self.request(Operation::Transfer(node), RequestOptions::new(), Caller::WantsNothing)
    }

    fn status(&self) -> Pending<PartitionStatus> {
        self.control(ReplicaControl::Status)
    }

    fn leader_term(&self) -> (Option<NodeId>, Term) {
        self.replica()
            .map(|replica| replica.view.lock())
            .map_or((None, Term(0)), |view| (view.leader, view.term))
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
                .send(Input::ReplicaControl(Arc::clone(replica), ReplicaControl::Delete(promise)));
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
