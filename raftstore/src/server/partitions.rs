//! The calls of [`RaftServer`] that host, found, find, move and read partitions.

use std::any::{Any, type_name};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use consensus::{MemberChange, Membership, NodeId, PartitionId};

use super::RaftServer;
use super::founding::Founder;
use super::handle::{Handle, Target};
use super::hosting::Factory;
use crate::api::{
    BoxError, Consistency, Error, IntoMachine, MAX_BYTES, Partition, PartitionConfig, Pending,
    Promise, Snapshot, StateMachine,
};
use crate::node::calls::Attempts;
use crate::node::request::Reader;

impl RaftServer {
    /// Lets the library open this node's replicas, with state machines from `factory`. Call it once after
    /// each start. The library reopens the stored replicas now. Later it opens one whenever a partition is
    /// [founded](Self::found) here, or a leader adds this node as a member.
    ///
    /// The factory may block. It must return a machine that holds nothing, or an on-disk machine with what
    /// that has stored for the partition. If partitions run machines of several types, return a
    /// `Box<dyn StateMachine>`.
    ///
    /// The call resolves once every stored replica has been tried. If some did not open, it returns the
    /// first error, each is reported as [`Event::Fatal`](crate::Event::Fatal), and the others run.
    pub fn host<M: IntoMachine>(
        &self,
        factory: impl Fn(PartitionId) -> Result<M, BoxError> + Send + Sync + 'static,
    ) -> Pending<()> {
        self.host_with(Some, factory)
    }

    /// Works like [`host`](Self::host), and first passes each replica's settings through `configure`. That
    /// may change them, or decline the replica with `None`. It must not block.
    pub fn host_with<M: IntoMachine>(
        &self,
        configure: impl Fn(PartitionConfig) -> Option<PartitionConfig> + Send + Sync + 'static,
        factory: impl Fn(PartitionId) -> Result<M, BoxError> + Send + Sync + 'static,
    ) -> Pending<()> {
        let make = Box::new(move |id| Ok(factory(id)?.into_machine()));
        let hosting = Arc::clone(&self.running.hosting);
        let factory = Factory { configure: Box::new(configure), make };
        match self.node().check_running().and_then(|()| hosting.set_factory(factory)) {
            Ok(()) => self.node().spawn_call(async move { hosting.reopen_stored().await }),
            Err(error) => Pending::failed(error),
        }
    }

    /// Works like [`create_partition`](Self::create_partition), with a machine from the
    /// [factory](Self::host). Use it to reopen a replica that has stopped or failed.
    pub fn open_partition(&self, config: PartitionConfig) -> Pending<()> {
        let refusal =
            self.node().check_running().err().unwrap_or(Error::NotHosting(self.node_id()));
        self.running.hosting.open_with(config).unwrap_or_else(|| Pending::failed(refusal))
    }

    /// Creates a partition whose first voters are `nodes`, unless it exists. The call resolves to a
    /// [located](Self::locate) handle once the partition has a leader.
    ///
    /// Make the call on any one node, which need not be among `nodes`. Those must be
    /// [hosting](Self::host). For a new partition every node in the address book must answer, since a silent
    /// one might hold it. The call waits for both for up to the request timeout.
    ///
    /// The call is safe to repeat, and to make on several nodes at once. If any node that answers has the
    /// partition, it stays as it is, whatever `nodes` says. After an error the partition may exist, so
    /// repeat the call. The id of a deleted partition cannot be used again.
    pub fn found(
        &self,
        id: impl Into<PartitionId>,
        nodes: impl IntoIterator<Item = impl Into<NodeId>>,
    ) -> Pending<Arc<dyn Partition>> {
        self.begin_founding(id.into(), nodes.into_iter().map(Into::into).collect(), None)
    }

    /// Works like [`found`](Self::found), and starts the partition from a state machine's
    /// [snapshot](StateMachine::snapshot) of up to [`MAX_BYTES`]. Later members get that state too.
    pub fn found_with(
        &self,
        id: impl Into<PartitionId>,
        nodes: impl IntoIterator<Item = impl Into<NodeId>>,
        first_state: Snapshot,
    ) -> Pending<Arc<dyn Partition>> {
        self.begin_founding(
            id.into(),
            nodes.into_iter().map(Into::into).collect(),
            Some(first_state),
        )
    }

    fn begin_founding(
        &self,
        id: PartitionId,
        nodes: Vec<NodeId>,
        first_state: Option<Snapshot>,
    ) -> Pending<Arc<dyn Partition>> {
        let write_out = |state: Snapshot| {
            let mut bytes = Vec::new();
            state.write_to(&mut bytes).map_err(Error::failed)?;
            if bytes.len() > MAX_BYTES {
                Err(Error::TooLarge(bytes.len()))
            } else {
                Ok(bytes.into())
            }
        };
        let (node, handle) = (Arc::clone(self.node()), self.locate(id));
        self.node().spawn_call(async move {
            let founders =
                Membership::founding(&nodes)?.members().iter().map(|it| it.node).collect();
            let first_state = match first_state {
                Some(state) => Some(
                    tokio::task::spawn_blocking(move || write_out(state))
                        .await
                        .map_err(Error::failed)??,
                ),
                None => None,
            };
            Founder { node, id, founders, first_state }.run().await.map(|()| handle)
        })
    }

    /// Returns a handle that finds the partition wherever it is, and follows it as it moves. The handle asks
    /// all nodes in the address book who leads. Calls that need a replica use the one that this node has at
    /// that moment, and fail with [`Error::NotLocal`] while it has none.
    pub fn locate(&self, id: impl Into<PartitionId>) -> Arc<dyn Partition> {
        Arc::new(self.located(id.into()))
    }

    fn located(&self, id: PartitionId) -> Handle {
        Handle::new(Arc::clone(&self.running), Target::located(self.node(), id))
    }

    /// Moves a partition's replica from one node to another, which must be [hosting](Self::host). Make the
    /// call on any node. It resolves once the new replica has caught up and has taken over the old one's
    /// vote. The old one then deletes itself.
    ///
    /// The call retries across leader changes, and is safe to repeat. The node `from` may be down. The
    /// call never changes the number of voters, so `from` must have a vote, and `to` must have none.
    pub fn move_replica(
        &self,
        id: impl Into<PartitionId>,
        from: impl Into<NodeId>,
        to: impl Into<NodeId>,
    ) -> Pending<()> {
        let changes = [MemberChange::Move { from: from.into(), to: to.into() }];
        let (partition, patience) = (self.locate(id), self.node().config.request_timeout);
        self.node().spawn_call(async move {
            let (mut attempts, mut is_in_doubt) = (Attempts::within(patience), false);
            loop {
                let began = Instant::now();
                let Err(error) = partition.change_member(&changes).await else {
                    return Ok(());
                };
                // The time for retries starts again after a long copy.
                if began.elapsed() > 2 * patience {
                    attempts = Attempts::within(patience);
                }
                is_in_doubt |= error.is_outcome_unknown();
                // The leader may not have heard yet of a node that has just joined.
                let may_pass = error.invites_retry() || matches!(error, Error::UnknownNode(_));
                if !(may_pass && attempts.pause().await) {
                    return Err(if is_in_doubt { Error::OutcomeUnknown } else { error });
                }
            }
        })
    }

    /// Runs `read` on the state machine of this node's replica, which must be an `M`, and resolves to its
    /// result. The function runs between two commands, and holds up the next, so keep it short.
    pub fn read<M: StateMachine, T: Send + 'static>(
        &self,
        id: impl Into<PartitionId>,
        consistency: Consistency,
        read: impl FnOnce(&M) -> T + Send + 'static,
    ) -> Pending<T> {
        let read = move |machine: &dyn Any| {
            let wrong = || Error::WrongMachine(type_name::<M>().to_owned());
            machine.downcast_ref().map(read).ok_or_else(wrong)
        };
        let handle = self.located(id.into());
        Pending::begin(|promise| handle.read(consistency, Box::new(Read { read, promise })))
    }
}

struct Read<F, T> {
    read: F,
    promise: Promise<T>,
}

impl<F: FnOnce(&dyn Any) -> Result<T, Error> + Send, T: Send> Reader for Read<F, T> {
    fn read(self: Box<Self>, machine: Result<&dyn StateMachine, Error>) {
        let Self { read, promise } = *self;
        // The function cannot change the machine, so its panic need not stop the replica.
        let run = |machine: &dyn StateMachine| catch_unwind(AssertUnwindSafe(|| read(machine)));
        let panicked = |_| Err(Error::QueryFailed("the function panicked".to_owned()));
        promise.settle(machine.and_then(|machine| run(machine).unwrap_or_else(panicked)));
    }

    fn is_abandoned(&self) -> bool {
        self.promise.is_abandoned()
    }
}
