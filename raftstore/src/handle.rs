//! The one implementation of [`Partition`]: it checks a call, and queues it for a worker.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use consensus::Membership;

use crate::apply::Task;
use crate::budget::Account;
use crate::lifetime::Running;
use crate::node::Node;
use crate::partition::Promise;
use crate::partition::sealed::Sealed;
use crate::replica::Replica;
use crate::request::{Caller, Operation, Request, Responder, Source};
use crate::worker::{Ending, Input, Worker};
use crate::{
    Error, Index, MAX_BYTES, Member, MemberChange, MembershipError, NodeId, Partition, PartitionId,
    PartitionStatus, Pending, RequestOptions, Term,
};

pub(crate) enum Target {
    Local(Arc<Replica>),
    Remote { id: PartitionId, nodes: Arc<[NodeId]>, account: Arc<Account> },
}

impl Target {
    pub(crate) fn remote(node: &Node, id: PartitionId, nodes: Arc<[NodeId]>) -> Self {
        Self::Remote { id, nodes, account: node.mailbox(id).budget.remote_account(id) }
    }
}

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
            Target::Remote { .. } => None,
        }
    }

    fn running_replica(&self) -> Result<&Arc<Replica>, Error> {
        self.running.node().check_running()?;
        let replica = self.replica().ok_or(Error::NotLocal)?;
        replica.check_running().map(|()| replica)
    }

    /// Checks and queues a request. `caller` says what its answer looks like.
    fn request<T>(
        &self,
        operation: Operation,
        options: RequestOptions,
        caller: fn(Promise<T>) -> Caller,
    ) -> Pending<T> {
        let node = self.running.node();
        Pending::begin(|promise| {
            let (account, source) = match &self.target {
                Target::Local(_) => (&self.running_replica()?.account, Source::Local),
                Target::Remote { nodes, account, .. } => {
                    node.check_running()?;
                    (account, Source::Remote(Arc::clone(nodes)))
                }
            };
            let charge = account.charge(within_limit(operation.bytes())?)?;
            node.mailbox(self.id()).send(Input::Request(Request {
                partition: self.id(),
                operation,
                source,
                timeout: options.timeout.unwrap_or(node.config.request_timeout),
                responder: Responder { caller: caller(promise), charge },
            }));
            Ok(())
        })
    }

    /// A request that only makes sense with a replica on this node.
    fn local_request(&self, operation: Operation) -> Pending<()> {
        match self.running_replica() {
            Ok(_) => self.request(operation, RequestOptions::new(), Caller::WantsNothing),
            Err(error) => Pending::failed(error),
        }
    }

    /// Runs `work` on the worker of the local replica.
    fn on_worker<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Worker, PartitionId, Promise<T>) + Send + 'static,
    ) -> Pending<T> {
        Pending::begin(|promise| {
            let replica = Arc::clone(self.running_replica()?);
            self.running.node().mailbox(replica.id).run(move |worker| {
                match replica.check_running() {
                    Ok(()) => work(worker, replica.id, promise),
                    Err(error) => promise.settle(Err(error)),
                }
            });
            Ok(())
        })
    }
}

fn within_limit(bytes: usize) -> Result<usize, Error> {
    if bytes <= MAX_BYTES { Ok(bytes) } else { Err(Error::TooLarge(bytes)) }
}

impl Sealed for Handle {}

impl Partition for Handle {
    fn id(&self) -> PartitionId {
        match &self.target {
            Target::Local(replica) => replica.id,
            Target::Remote { id, .. } => *id,
        }
    }

    fn submit_with(&self, command: Bytes, options: RequestOptions) -> Pending<Bytes> {
        self.request(Operation::Submit(command, options.request_id), options, Caller::WantsBytes)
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
            let charge = replica.account.charge(within_limit(query.len())?)?;
            replica.run(Task::Read(
                Some(query),
                Responder { caller: Caller::WantsBytes(promise), charge },
            ));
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
        self.on_worker(move |worker, id, promise| worker.truncate(id, index, promise))
    }

    fn try_to_leader(&self) -> Pending<()> {
        self.local_request(Operation::Transfer(self.running.node().id()))
    }

    fn transfer_leader(&self, node: NodeId) -> Pending<()> {
        self.request(Operation::Transfer(node), RequestOptions::new(), Caller::WantsNothing)
    }

    fn status(&self) -> Pending<PartitionStatus> {
        self.on_worker(|worker, id, promise| promise.settle(worker.status(id)))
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
        self.replica().map_or(Index(0), |replica| replica.committed.get())
    }

    fn stop(&self) -> Pending<()> {
        self.on_worker(|worker, id, promise| worker.close(id, Ending::Stop, Some(promise)))
    }

    fn delete(&self) -> Pending<()> {
        Pending::begin(|promise| {
            self.running.node().check_running()?;
            let replica = Arc::clone(self.replica().ok_or(Error::NotLocal)?);
            self.running.node().mailbox(replica.id).run(move |worker| {
                // An old handle must not delete a replica that has been created since.
                let is_superseded = replica
                    .node
                    .replica(replica.id)
                    .is_some_and(|now| !Arc::ptr_eq(&now, &replica));
                match replica.check_running() {
                    Err(Error::Removed) => promise.settle(Ok(())),
                    Err(error) if is_superseded => promise.settle(Err(error)),
                    _ => worker.delete(replica.id, promise),
                }
            });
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
