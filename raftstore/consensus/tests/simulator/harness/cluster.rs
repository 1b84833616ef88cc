//! The cluster as a test sees it: a clock to run, faults to cause, and state to look at.

use std::time::Duration;

use consensus::host::{CloseMode, Load, OutgoingSnapshot, Room};
use consensus::{Header, Index, Message, NodeId, Packet, PartitionId, Status};

use super::Path;
use super::calls::Waiter;
use super::machine::State;
use super::node::{Host, Node};
use super::world::{Action, Config, ScheduledAction, World, milliseconds, slot};

/// How much simulated time a condition gets to come true.
const PATIENCE: Duration = Duration::from_secs(60);

/// A simulated cluster. Time passes only while a test runs it.
pub(crate) struct Cluster {
    pub(crate) world: World,
    /// Each node's process, or `None` while it is down.
    nodes: Vec<Option<Node>>,
}

impl Cluster {
    /// Starts every node with a replica of every group: a founder, or else a blank one.
    pub(crate) fn start(config: Config) -> Self {
        let mut cluster = Self::stopped(config);
        for node in cluster.world.config.node_ids() {
            cluster.restart(node);
        }
        cluster
    }

    /// A cluster of empty disks, with no node started yet.
    pub(crate) fn stopped(config: Config) -> Self {
        let nodes = config.node_ids().map(|_| None).collect();
        Self { world: World::new(config), nodes }
    }

    pub(crate) fn run_for(&mut self, span: Duration) {
        let end = self.world.now + span;
        while let Some(scheduled) = self.world.next_until(end) {
            self.dispatch(scheduled);
        }
    }

    /// Runs until the very step that makes `is_reached` true. Returns how long that took.
    #[track_caller]
    pub(crate) fn run_until(&mut self, is_reached: impl Fn(&Self) -> bool) -> Duration {
        let start = self.world.now;
        while !is_reached(self) {
            let scheduled = self.world.next_until(start + PATIENCE);
            self.dispatch(scheduled.expect("the condition never came true"));
        }
        self.world.now - start
    }

    /// Runs `step` every few milliseconds until it succeeds.
    #[track_caller]
    pub(crate) fn poll<T>(&mut self, mut step: impl FnMut(&mut Self) -> Result<T, String>) -> T {
        let start = self.world.now;
        loop {
            match step(self) {
                Ok(result) => return result,
                Err(obstacle) => assert!(self.world.now - start < PATIENCE, "stuck: {obstacle}"),
            }
            self.run_for(milliseconds(50));
        }
    }

    /// Gives an action to its process, unless a blocked wire or a freeze holds it back, or the process
    /// has ended.
    fn dispatch(&mut self, ScheduledAction { node: id, incarnation, action }: ScheduledAction) {
        let world = &mut self.world;
        if let Action::Arrive(from, link, packet) = &action {
            let wire = world.network.wire(*from, id);
            if wire.is_blocked {
                return wire.held.push((*link, packet.clone()));
            }
        }
        let node = self.nodes[slot(id)].as_mut();
        let Some(node) = node
            .filter(|node| incarnation.is_none_or(|incarnation| incarnation == node.incarnation))
        else {
            return;
        };
        match (&mut node.backlog, &mut node.fuse) {
            _ if matches!(action, Action::Stop) => return self.crash(id),
            (Some(backlog), _) => return backlog.push(action),
            _ if action.is_routine() => {}
            (_, Some(0)) => return self.crash(id),
            (_, Some(fuse)) => *fuse -= 1,
            (_, None) => {}
        }
        node.handle(world, action);
    }

    /// The process on `node`, unless it is down or frozen.
    pub(crate) fn running(&mut self, node: NodeId) -> Option<(&mut Node, &mut World)> {
        let node = self.nodes[slot(node)].as_mut().filter(|node| node.backlog.is_none())?;
        Some((node, &mut self.world))
    }

    pub(crate) fn node(&mut self, node: NodeId) -> &mut Node {
        self.nodes[slot(node)].as_mut().expect("the node is up")
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().flatten()
    }

    pub(crate) fn is_up(&self, node: NodeId) -> bool {
        self.nodes[slot(node)].is_some()
    }

    /// Cuts the power. Any allowed part of what was not synced survives.
    pub(crate) fn crash(&mut self, node: NodeId) {
        let mut random = self.world.random.fork();
        self.cut_power(node, Some(&mut random));
    }

    /// Cuts the power, and nothing that was not synced survives.
    pub(crate) fn crash_losing_all(&mut self, node: NodeId) {
        self.cut_power(node, None);
    }

    fn cut_power(&mut self, node: NodeId, random: Option<&mut fastrand::Rng>) {
        let world = &mut self.world;
        trace!(world, "node {node} crashes");
        self.nodes[slot(node)] = None;
        world.network.listening.remove(&node);
        world.disks[slot(node)].crash(random, &mut world.coverage);
        world.history.open.retain(|_, (holder, ..)| *holder != node);
    }

    /// Starts the process if it is down, and opens all of its replicas.
    pub(crate) fn restart(&mut self, node: NodeId) {
        if !self.is_up(node) && !self.world.disk(node).is_barred {
            trace!(self.world, "node {node} starts");
            self.nodes[slot(node)] = Some(Node::start(&mut self.world, node));
            self.world.network.listening.insert(node);
            for group in self.world.config.group_ids() {
                self.open(node, group);
            }
        }
    }

    /// Stops a process without ending it. Its actions queue up until it is thawed.
    pub(crate) fn freeze(&mut self, id: NodeId) {
        if let Some((node, world)) = self.running(id) {
            trace!(world, "node {id} freezes");
            node.backlog = Some(Vec::new());
            world.network.listening.remove(&id);
        }
    }

    /// Lets a frozen process run again, starting with all that came meanwhile.
    pub(crate) fn thaw(&mut self, id: NodeId) {
        if let Some(node) = &mut self.nodes[slot(id)]
            && let Some(backlog) = node.backlog.take()
        {
            trace!(self.world, "node {id} thaws");
            self.world.network.listening.insert(id);
            for action in backlog {
                node.handle(&mut self.world, action);
            }
        }
    }

    /// Ends a slow or hung journal, and slow state machines.
    pub(crate) fn speed_up(&mut self, node: NodeId) {
        if let Some(node) = &mut self.nodes[slot(node)] {
            node.is_journal_hung = false;
            node.sync_time = self.world.config.sync_time;
            node.apply_time = self.world.config.turn_time;
        }
    }

    /// Holds back all that `from` sends to `to`.
    pub(crate) fn block(&mut self, from: NodeId, to: NodeId) {
        trace!(self.world, "the wire from {from} to {to} is blocked");
        self.world.network.wire(from, to).is_blocked = true;
    }

    pub(crate) fn unblock(&mut self, from: NodeId, to: NodeId) {
        let wire = self.world.network.wire(from, to);
        wire.is_blocked = false;
        for (link, packet) in std::mem::take(&mut wire.held) {
            let action = Action::Arrive(from, link, packet);
            self.dispatch(ScheduledAction { node: to, incarnation: None, action });
        }
    }

    /// Blocks both directions between `side` and all other nodes.
    pub(crate) fn cut_off(&mut self, side: &[NodeId]) {
        for other in self.world.config.node_ids().filter(|node| !side.contains(node)) {
            for &node in side {
                self.block(node, other);
                self.block(other, node);
            }
        }
    }

    pub(crate) fn unblock_all(&mut self) {
        trace!(self.world, "all wires are open");
        for from in self.world.config.node_ids() {
            for to in self.world.config.node_ids() {
                self.unblock(from, to);
            }
        }
    }

    /// Ends the link as `node` sees it. The two reconnect by themselves.
    pub(crate) fn end_link(&mut self, node: NodeId, peer: NodeId) {
        if let Some((node, world)) = self.running(node) {
            trace!(world, "node {} drops its link to {peer}", node.id);
            node.end_link(world, peer);
        }
    }

    /// From now on, takes the messages of single groups that `picks` chooses off the wires.
    pub(crate) fn intercept(&mut self, picks: impl Fn(NodeId, NodeId, &Message) -> bool + 'static) {
        self.intercept_packets(
            move |from, to, it| matches!(it, Packet::Group(it) if picks(from, to, it)),
        );
    }

    /// Like [`intercept`](Self::intercept), but for any packet. A lane needs all of its packets, so the
    /// test must deliver those in order.
    pub(crate) fn intercept_packets(
        &mut self,
        picks: impl Fn(NodeId, NodeId, &Packet) -> bool + 'static,
    ) {
        self.world.network.filter = Some(Box::new(picks));
    }

    /// Lets all packets through again. Returns those taken, with their senders and receivers.
    pub(crate) fn stop_intercepting(&mut self) -> Vec<(NodeId, NodeId, Packet)> {
        self.world.network.filter = None;
        std::mem::take(&mut self.world.network.intercepted)
    }

    /// Hands a packet to `to`, whatever the state of the wire and the link.
    pub(crate) fn deliver(&mut self, from: NodeId, to: NodeId, packet: Packet) {
        let (node, world) = self.running(to).expect("the receiver runs");
        node.deliver(world, from, packet);
    }

    /// Says how much room the node's disk has.
    pub(crate) fn set_room(&mut self, node: NodeId, room: Room) {
        if let Some(node) = &mut self.nodes[slot(node)] {
            node.shards.iter_mut().for_each(|host| host.set_room(room));
        }
    }

    /// Flushes the node's hosts in the middle of their turn, as a worker with many groups does.
    pub(crate) fn flush(&mut self, node: NodeId) {
        if let Some((node, world)) = self.running(node) {
            node.begin_turn(world);
            node.flush(world);
        }
    }

    /// Has a leader send its snapshot to a follower, whether or not the follower needs one.
    pub(crate) fn push_snapshot(&mut self, from: NodeId, to: NodeId, group: PartitionId) {
        let (leader, follower) = (self.status(from, group), self.status(to, group));
        let (fingerprint, term) = (self.fingerprint(from, group), leader.view.term);
        let header =
            Header { group, fingerprint, from: leader.replica, to: follower.replica, term };
        let (node, world) = self.running(from).expect("the sender runs");
        let content =
            world.disk(from).written(group).snapshot.clone().expect("the leader has a snapshot");
        node.send_snapshot(
            world,
            OutgoingSnapshot { to, header, meta: content.meta.clone(), content },
        );
    }

    pub(crate) fn open(&mut self, node: NodeId, group: PartitionId) {
        if let Some((node, world)) = self.running(node) {
            node.open(world, group);
        }
    }

    pub(crate) fn close(&mut self, node: NodeId, group: PartitionId) {
        if let Some((node, world)) = self.running(node) {
            node.close(world, group, CloseMode::Keep);
        }
    }

    pub(crate) fn delete(&mut self, node: NodeId, group: PartitionId) {
        if let Some((node, world)) = self.running(node) {
            node.close(world, group, CloseMode::Delete);
        }
    }

    /// Makes the replica's state machine hang in its next call, or return from it.
    pub(crate) fn block_apply(&mut self, node: NodeId, group: PartitionId, is_blocked: bool) {
        let node = self.nodes[slot(node)].as_mut();
        if let Some(replica) = node.and_then(|node| node.replicas.get_mut(&group)) {
            replica.is_blocked = is_blocked;
        }
    }

    /// Has a state machine that stores itself make its state durable, with nobody asking.
    pub(crate) fn save(&mut self, node: NodeId, group: PartitionId) {
        if let Some((node, world)) = self.running(node) {
            node.flush_store(world, group);
        }
    }

    /// Asks for all of the replica's log that is applied to be dropped.
    pub(crate) fn truncate(&mut self, node: NodeId, group: PartitionId) {
        if let Some((node, world)) = self.running(node)
            && let Some(slot) = node.replicas.get(&group).map(|replica| replica.slot)
        {
            let caller = node.wait(world, Waiter::Nobody);
            node.host(world, group).truncate(slot, Index(u64::MAX), caller);
        }
    }

    /// Like [`truncate`](Self::truncate), but the save and the cut are made at once. They are not
    /// durable yet.
    pub(crate) fn compact(&mut self, node: NodeId, group: PartitionId) {
        self.truncate(node, group);
        if let Some((node, world)) = self.running(node) {
            node.end_turn(world);
            node.perform_some(world, group, usize::MAX);
            node.end_turn(world);
        }
    }

    #[track_caller]
    pub(crate) fn load(&self, node: NodeId, group: PartitionId) -> Load {
        self.host(node, group).expect("the node is up").load()
    }

    fn host(&self, node: NodeId, group: PartitionId) -> Option<&Host> {
        Some(&self.nodes[slot(node)].as_ref()?.shards[self.world.config.shard_of(node, group)])
    }

    /// `None` if the node is down or the replica is not open.
    pub(crate) fn try_status(&self, node: NodeId, group: PartitionId) -> Option<Status> {
        self.host(node, group)?.status(group)
    }

    #[track_caller]
    pub(crate) fn status(&self, node: NodeId, group: PartitionId) -> Status {
        self.try_status(node, group).expect("the replica is open")
    }

    /// What the replica's state machine holds.
    #[track_caller]
    pub(crate) fn state(&self, node: NodeId, group: PartitionId) -> State {
        let node = self.nodes[slot(node)].as_ref().expect("the node is up");
        node.replicas[&group].machine.state
    }

    /// Of the nodes that believe that they lead the group, the one with the latest term. Impostors do
    /// not count.
    pub(crate) fn leader(&self, group: PartitionId) -> Option<NodeId> {
        let views =
            self.nodes().filter_map(|node| Some((node.id, &node.replicas.get(&group)?.view)));
        let is_true = |node| !self.world.impostors.contains_key(&(node, group));
        let leaders = views.filter(|(node, view)| view.leader == Some(*node) && is_true(*node));
        leaders.max_by_key(|(_, view)| view.term).map(|(node, _)| node)
    }

    pub(crate) fn count(&self, path: Path) -> u64 {
        self.world.coverage.count(path)
    }
}
