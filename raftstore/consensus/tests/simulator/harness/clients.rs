//! Requests to a cluster, each entered in the history as it is made.

use consensus::{Failure, MemberChange, NodeId, PartitionId, Shard, Ticket};

use super::history::Request;
use super::node::any_wall_clock;
use super::{Cluster, Operation};

impl Cluster {
    /// A write that is not sent yet. One with a request id may be sent any number of times.
    pub(crate) fn prepare(
        &mut self,
        group: PartitionId,
        has_id: bool,
        padding: usize,
    ) -> Operation {
        let time = any_wall_clock(&mut self.world);
        self.world.history.begin_write(group, time, has_id, padding)
    }

    pub(crate) fn group_of(&self, operation: Operation) -> PartitionId {
        self.world.history.write(operation).group
    }

    /// Returns whether the node took the write into its log.
    pub(crate) fn submit(&mut self, node: NodeId, operation: Operation) -> bool {
        let Some((node, world)) = self.running(node) else {
            return false;
        };
        let write = world.history.write(operation);
        let (group, command) = (write.group, write.command.clone());
        if world.impostors.contains_key(&(node.id, group)) {
            return false;
        }
        let index = node.shard(world, group).propose(group, command).ok();
        trace!(world, "node {} group {group} takes {operation:?} at {index:?}", node.id);
        index.map(|index| node.replica(group).proposals.insert(index, operation)).is_some()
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

    pub(crate) fn read(&mut self, node: NodeId, group: PartitionId) -> Result<Ticket, Failure> {
        let floor = self.world.history.floor(group);
        self.request(node, group, Request::Read { floor }, |shard, ticket| {
            shard.read(group, ticket)
        })
    }

    pub(crate) fn change(
        &mut self,
        node: NodeId,
        group: PartitionId,
        changes: &[MemberChange],
    ) -> Result<Ticket, Failure> {
        let since = self.world.oracle(group).memberships.len().saturating_sub(1);
        self.request(node, group, Request::Change(changes.to_vec(), since), |shard, ticket| {
            shard.change_members(group, changes.to_vec(), ticket)
        })
    }

    pub(crate) fn transfer(
        &mut self,
        node: NodeId,
        group: PartitionId,
        to: Option<NodeId>,
    ) -> Result<Ticket, Failure> {
        self.request(node, group, Request::Transfer(to), |shard, ticket| {
            shard.transfer(group, to, ticket)
        })
    }

    /// Tells the node that it is shutting down.
    pub(crate) fn retire(&mut self, node: NodeId) {
        if let Some((node, _)) = self.running(node) {
            node.shards.iter_mut().for_each(Shard::retire);
        }
    }

    pub(crate) fn outcome(&self, ticket: Ticket) -> Option<Result<(), Failure>> {
        self.world.history.finished.get(&ticket).copied()
    }

    /// Runs until a request has finished, unless it was refused at once.
    #[track_caller]
    pub(crate) fn finish(&mut self, request: Result<Ticket, Failure>) -> Result<(), Failure> {
        let ticket = request?;
        self.run_until(|cluster| cluster.outcome(ticket).is_some());
        self.outcome(ticket).expect("the ticket has finished")
    }

    fn request(
        &mut self,
        node: NodeId,
        group: PartitionId,
        request: Request,
        start: impl FnOnce(&mut Shard, Ticket) -> Result<(), Failure>,
    ) -> Result<Ticket, Failure> {
        let is_impostor = self.world.impostors.contains_key(&(node, group));
        let (node, world) =
            self.running(node).filter(|_| !is_impostor).ok_or(Failure::NotLeader)?;
        let ticket = Ticket(world.serial());
        start(node.shard(world, group), ticket)?;
        trace!(world, "node {} group {group} starts {request:?} as {ticket:?}", node.id);
        world.history.open.insert(ticket, (node.id, request));
        Ok(ticket)
    }
}
