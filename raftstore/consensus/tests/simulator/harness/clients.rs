//! Requests to a cluster, each entered in the history as it is made.

use std::time::Duration;

use consensus::host::{self, Refusal, Source};
use consensus::{Failure, MemberChange, NodeId, PartitionId, Ticket};

use super::calls::Waiter;
use super::history::Request;
use super::{Cluster, Operation};

/// How a request is to reach a leader.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Routing {
    /// The node that is asked must take the request at once, or the request fails.
    Direct,
    /// As through the handle of a replica, which waits this long for a leader and forwards to it.
    Local(Duration),
    /// As through a remote handle, which may have to ask all nodes who leads.
    Remote(Duration),
}

impl Cluster {
    /// Creates a write without sending it. One that has a request id may be sent any number of times.
    pub(crate) fn prepare(
        &mut self,
        group: PartitionId,
        has_id: bool,
        padding: usize,
    ) -> Operation {
        self.world.history.begin_write(group, has_id, padding)
    }

    pub(crate) fn group_of(&self, operation: Operation) -> PartitionId {
        self.world.history.write(operation).group
    }

    /// Gives a write to a node. Returns whether that node believes that it leads.
    pub(crate) fn submit(&mut self, node: NodeId, operation: Operation) -> bool {
        let group = self.group_of(operation);
        self.submit_by(Routing::Direct, node, operation).is_ok()
            && self.node(node).replicas.get(&group).is_some_and(|it| it.view.leader == Some(node))
    }

    pub(crate) fn submit_by(
        &mut self,
        routing: Routing,
        node: NodeId,
        operation: Operation,
    ) -> Result<Ticket, Failure> {
        let write = self.world.history.write(operation);
        let (group, proposal) = (write.group, write.proposal.clone());
        // Only writes with no request id are checked for order. A repeat gets the number of the first
        // attempt, whenever that was applied.
        let is_ordered = proposal.label.is_none() && !matches!(routing, Routing::Direct);
        let incarnation =
            self.running(node).map(|(node, _)| node.incarnation).filter(|_| is_ordered);
        self.request(
            routing,
            node,
            group,
            Request::Write(operation, incarnation),
            host::Operation::Submit(proposal),
        )
    }

    pub(crate) fn is_acknowledged(&self, operation: Operation) -> bool {
        self.world.history.write(operation).is_acknowledged
    }

    /// Gives a new write to a node that must take it, and does not wait.
    #[track_caller]
    pub(crate) fn propose(&mut self, node: NodeId, group: PartitionId) -> Operation {
        let operation = self.prepare(group, true, 0);
        assert!(self.submit(node, operation), "node {node} does not lead");
        operation
    }

    /// Writes through whichever node leads, and retries until that is acknowledged.
    #[track_caller]
    pub(crate) fn write(&mut self, group: PartitionId) {
        let operation = self.prepare(group, true, 0);
        self.poll(|cluster| {
            if cluster.is_acknowledged(operation) {
                return Ok(());
            }
            let leader = cluster.leader(group);
            leader.map(|leader| cluster.submit(leader, operation));
            Err(format!("group {group}, led by {leader:?}, commits nothing"))
        });
    }

    /// A read that the node's own replica serves, as a leader or as a follower.
    pub(crate) fn read(&mut self, node: NodeId, group: PartitionId) -> Result<Ticket, Failure> {
        let request = Request::Read { floor: self.world.history.floor(group) };
        self.request(Routing::Local(Duration::ZERO), node, group, request, host::Operation::Barrier)
    }

    /// A read that the leader serves.
    pub(crate) fn query(
        &mut self,
        routing: Routing,
        node: NodeId,
        group: PartitionId,
    ) -> Result<Ticket, Failure> {
        let request = Request::Read { floor: self.world.history.floor(group) };
        self.request(routing, node, group, request, host::Operation::Query("".into()))
    }

    pub(crate) fn change(
        &mut self,
        node: NodeId,
        group: PartitionId,
        changes: &[MemberChange],
    ) -> Result<Ticket, Failure> {
        let since = self.world.oracle(group).memberships.len().saturating_sub(1);
        let operation = host::Operation::ChangeMembers(changes.to_vec());
        self.request(
            Routing::Direct,
            node,
            group,
            Request::Change(changes.to_vec(), since),
            operation,
        )
    }

    pub(crate) fn transfer(
        &mut self,
        node: NodeId,
        group: PartitionId,
        to: NodeId,
    ) -> Result<Ticket, Failure> {
        self.request(
            Routing::Direct,
            node,
            group,
            Request::Transfer(to),
            host::Operation::Transfer(to),
        )
    }

    /// Tells the node that it is shutting down, so that it hands its leaderships over.
    pub(crate) fn retire(&mut self, node: NodeId) {
        self.ask_each_host(node, |host, caller| host.hand_over(caller));
    }

    /// Tells the node that its journal is due for a checkpoint.
    pub(crate) fn prepare_checkpoint(&mut self, node: NodeId) {
        self.ask_each_host(node, |host, caller| host.prepare_checkpoint(caller));
    }

    pub(crate) fn outcome(&self, ticket: Ticket) -> Option<Result<(), Refusal>> {
        self.world.history.finished.get(&ticket).cloned()
    }

    /// Runs until a request has finished, unless it was refused at once.
    #[track_caller]
    pub(crate) fn finish(&mut self, request: Result<Ticket, Failure>) -> Result<(), Failure> {
        let ticket = request?;
        self.run_until(|cluster| cluster.outcome(ticket).is_some());
        self.outcome(ticket).expect("the ticket has finished").map_err(|refusal| match refusal {
            Refusal::Failed(failure) => failure,
            Refusal::NoLeader => Failure::NotLeader,
            other => panic!("the request was refused as {other:?}"),
        })
    }

    fn ask_each_host(
        &mut self,
        node: NodeId,
        ask: impl Fn(&mut super::node::Host, consensus::CallerId),
    ) {
        if let Some((node, world)) = self.running(node) {
            node.begin_turn(world);
            for shard in 0..node.shards.len() {
                let caller = node.wait(world, Waiter::Nobody);
                ask(&mut node.shards[shard], caller);
            }
        }
    }

    fn request(
        &mut self,
        routing: Routing,
        node: NodeId,
        group: PartitionId,
        request: Request,
        operation: host::Operation,
    ) -> Result<Ticket, Failure> {
        let is_impostor = self.world.impostors.contains_key(&(node, group));
        let (node, world) =
            self.running(node).filter(|_| !is_impostor).ok_or(Failure::NotLeader)?;
        let ticket = Ticket(world.serial());
        trace!(
            world,
            "node {} group {group} starts {request:?} as {ticket:?}, {routing:?}", node.id
        );
        world.history.begin(ticket, node.id, group, request);
        let (source, timeout) = match routing {
            Routing::Direct => {
                let term = node.replicas.get(&group).map(|replica| replica.view.term);
                (Source::Peer(term.unwrap_or_default()), Duration::ZERO)
            }
            Routing::Local(timeout) => (Source::Local, timeout),
            // Another founding's leader would take the request for its own.
            Routing::Remote(timeout) if !world.impostors.is_empty() => (Source::Local, timeout),
            Routing::Remote(timeout) => {
                (Source::Remote(world.config.node_ids().collect()), timeout)
            }
        };
        let caller = node.wait(world, Waiter::Client(ticket));
        let host = node.host(world, group);
        let operation = match (operation, &source) {
            (host::Operation::Submit(proposal), Source::Local) => {
                match host.submit_in_lane(group, proposal, caller) {
                    Ok(()) => return Ok(ticket),
                    Err(proposal) => host::Operation::Submit(proposal),
                }
            }
            (operation, _) => operation,
        };
        host.request(host::Request { partition: group, operation, source, timeout, caller });
        Ok(ticket)
    }
}
