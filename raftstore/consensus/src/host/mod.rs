//! Every decision that one worker of a node makes, with no I/O.
//!
//! A [`Host`] wraps a shard of Raft groups. It routes requests to leaders, tells "not applied" from
//! "outcome unknown", decides when logs are compacted, orders installs, and opens and closes replicas.
//! A *runtime* around it owns the threads, the disk, the links and the state machines. The `raftstore`
//! crate is one runtime and this crate's simulator is another, so both run the same decisions.
//!
//! A turn goes like this:
//!
//! 1. The runtime gathers the inputs that have arrived, reads its clocks, and calls [`Host::advance`].
//! 2. It gives the host those inputs. None of them has an effect outside the host yet.
//! 3. It calls [`Host::end_turn`] and carries out the [`Effects`], while [`Host::has_work`] says so.

mod compaction;
mod compactor;
mod core;
mod effect;
mod events;
mod forwarding;
mod lifecycle;
mod opening;
mod request;
mod router;
mod serving;
mod snapshots;

use std::collections::BTreeSet;

use self::core::Core;
pub use self::core::Totals;
use crate::output::Outbox;
use crate::shard::Shard;
use crate::{
    CallerId, Digest, Elapsed, Entry, Fetch, Header, Index, Instant, Losses, NodeId, Packet,
    PartitionId, Position, Proposal, ReplicaId, ReplicaSummary, Settings, Slot, SnapshotMeta,
    Status, Ticket, Timestamp, WorkerId, WriteId,
};
use compaction::Compaction;
pub use compactor::LogSettings;
pub use effect::{
    Effect, Effects, Forward, Notice, OutgoingSnapshot, Record, Save, SelfClosing, Snapshot,
    StoredSnapshot, Task,
};
pub use lifecycle::CloseMode;
use lifecycle::Lifecycle;
pub use opening::{Mismatch, Opened, Resumption, SHORT_LOG_BYTES, StoredReplica};
pub use request::{LeaderHint, Operation, Refusal, Request, Source};
use router::Router;

/// What a host starts from.
#[derive(Debug)]
pub struct Setup {
    /// Its node.
    pub node: NodeId,
    /// Which of the node's workers it is.
    pub worker: WorkerId,
    /// Raft's timeouts and budgets.
    pub settings: Settings,
    /// The budgets of the logs.
    pub log_settings: LogSettings,
    /// The groups that these nodes strand go on without them.
    pub losses: Losses,
    /// All of its randomness. It must be new with each start.
    pub seed: u64,
}

/// What the runtime has to report about a running replica.
#[derive(Debug)]
pub enum Update<S> {
    /// A save has ended.
    Saved(Saved<S>),
    /// The state machine has applied the log up to here, as a [`Task::Report`] asked.
    Applied(Index),
    /// A leader's state machine next needs to run once the partition clock reaches this. The leader
    /// then appends a tick and forgets the wake, so this is due after every tick and every change.
    Wake(Option<Elapsed>),
    /// The state machine has fallen behind or stalled, or has recovered.
    Backlog {
        /// It is to be given no more entries.
        paused: bool,
        /// It has had work and finished none for a long time.
        stalled: bool,
    },
    /// Entries have been read: the first few, or none if they were gone.
    Fetched(Fetch, Vec<Entry>),
    /// The snapshot for this node has been given to its host, or could not be.
    SnapshotSent(NodeId, bool),
}

/// How a save has ended.
#[derive(Debug)]
pub enum Saved<S> {
    /// The snapshot has been written.
    Snapshot(SnapshotMeta, S),
    /// The state machine's own store holds the entries up to here.
    Durable(Index),
    /// The snapshot could not be written, for this reason. The replica is unharmed.
    Failed(String),
}

/// How much of its disk a node may still use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    /// All commands are taken.
    #[default]
    Plenty,
    /// Leaders here refuse the commands that free no space.
    Low,
    /// Followers here refuse them too.
    Exhausted,
}

/// The decisions of one worker. `S` is the runtime's type for a snapshot.
#[derive(Debug)]
pub struct Host<S> {
    core: Core<S>,
    router: Router,
    compaction: Compaction,
    lifecycle: Lifecycle,
    room: Room,
    /// Events feed the shard again, so it is given this outbox while they are handled.
    spare: Outbox,
}

/// Time, the disk and the links.
impl<S: Snapshot> Host<S> {
    /// A host with no replica and no link.
    pub fn new(Setup { node, worker, settings, log_settings, losses, seed }: Setup) -> Self {
        Self {
            core: Core::new(Shard::new(node, worker, settings, losses, seed)),
            router: Router::default(),
            compaction: Compaction::new(log_settings),
            lifecycle: Lifecycle::default(),
            room: Room::Plenty,
            spare: Outbox::default(),
        }
    }

    /// Sets the time for the inputs that follow. The clock must have been read after they arrived:
    /// an earlier reading would backdate the leases in them, which would then end too soon.
    pub fn advance(&mut self, now: Instant, wall_clock: Timestamp) {
        self.core.shard.advance(now, wall_clock);
    }

    /// Runs the timers that are due. Call it a few times in each heartbeat.
    pub fn tick(&mut self) {
        self.core.shard.tick();
        self.router.tick(&mut self.core);
        self.compaction.tick(&mut self.core, self.room != Room::Plenty);
    }

    /// The batch `id` is durable, and so are all before it.
    pub fn synced(&mut self, id: WriteId) {
        self.core.shard.synced(id);
        while let Some((_, effect)) = self.core.deferred.pop_front_if(|(batch, _)| *batch <= id) {
            self.core.emit(effect);
        }
    }

    /// The journal is about to be checkpointed. `caller` is answered once the logs that are cheap to
    /// compact have been.
    pub fn prepare_checkpoint(&mut self, caller: CallerId) {
        self.compaction.prepare_checkpoint(&mut self.core, caller);
    }

    /// Says how much room this node's disk has.
    pub fn set_room(&mut self, room: Room) {
        (self.room, self.router.serving.is_full) = (room, room != Room::Plenty);
    }

    /// Names the linked peers that are short of room.
    pub fn set_full_peers(&mut self, peers: BTreeSet<NodeId>) {
        self.router.serving.full_peers = peers;
    }

    /// Names every node in the address book.
    pub fn set_nodes(&mut self, nodes: Vec<NodeId>) {
        self.core.shard.set_nodes(nodes);
    }

    /// A link to `peer` has begun. Any earlier one has been reported as ended, and the effects from
    /// before that have been carried out.
    pub fn link_up(&mut self, peer: NodeId) {
        self.core.shard.link_up(peer);
    }

    /// The link to `peer` has ended. The peer was last `heard` then. No effect so far may be carried
    /// out on a later link.
    pub fn link_down(&mut self, peer: NodeId, heard: Instant) {
        self.core.shard.link_down(peer, heard);
        self.router.on_link_down(&mut self.core, peer);
    }

    /// A packet has come on the current link to `from`.
    pub fn receive(&mut self, from: NodeId, packet: Packet) {
        // What is left of a full disk's journal is for votes, compaction, deletions and the reserved
        // partitions. The leader sends the other commands again.
        let has_room = self.room != Room::Exhausted;
        match packet {
            Packet::Shard(message) => self.core.shard.receive_for_shard(from, message, has_room),
            Packet::Group(message) => {
                let needs_room = |command: &[u8]| {
                    self.core.replica(message.header.group).is_none_or(|it| it.needs_room(command))
                };
                if has_room || !message.body.has_command(needs_room) {
                    self.core.shard.receive(from, message);
                }
            }
        }
    }

    /// A snapshot has come from `peer`, and is verified and synced. Returns whether it is installed.
    pub fn receive_snapshot(
        &mut self,
        peer: NodeId,
        header: Header,
        meta: SnapshotMeta,
        content: S,
    ) -> bool {
        let core = &mut self.core;
        let slot =
            core.running(header.group).filter(|_| core.shard.receive_snapshot(peer, header, meta));
        slot.map(|slot| core.replicas[slot].compactor.work().incoming = Some(content)).is_some()
    }

    /// Answers a [`Notice::Inquiry`] with what is stored of its partition, if anything.
    pub fn answer_inquiry(
        &mut self,
        to: NodeId,
        inquiry: Header,
        last: Position,
        summary: Option<ReplicaSummary>,
    ) {
        self.core.shard.answer_inquiry(to, inquiry, last, summary);
    }
}

/// Requests.
impl<S: Snapshot> Host<S> {
    /// Takes a request.
    pub fn request(&mut self, request: Request) {
        self.router.route(&mut self.core, request);
    }

    /// Takes a command that can go straight into a lane, as [`request`](Self::request) would but for
    /// less. Gives any other back.
    #[inline]
    pub fn submit_in_lane(
        &mut self,
        id: PartitionId,
        proposal: Proposal,
        caller: CallerId,
    ) -> Result<(), Proposal> {
        if !self.router.is_clear(id) {
            return Err(proposal);
        }
        self.core
            .shard
            .propose_in_lane(id, proposal, caller)
            .map(|()| self.core.totals.proposals += 1)
    }

    /// `peer` has answered a [forwarded](Effect::Forward) request. Returns who is to get that answer.
    pub fn on_answer(&mut self, peer: NodeId, ticket: Ticket) -> Option<CallerId> {
        self.router.on_answer(&mut self.core, peer, ticket)
    }

    /// `peer` has sent a forwarded request back undone.
    pub fn on_redirect(&mut self, peer: NodeId, ticket: Ticket, leader_hint: LeaderHint) {
        self.router.on_redirect(&mut self.core, peer, ticket, leader_hint);
    }

    /// A peer has answered an [`Effect::Locate`].
    pub fn on_located(&mut self, id: PartitionId, leader_hint: LeaderHint) {
        self.router.learn(id, leader_hint);
        self.router.retry(&mut self.core, id);
    }

    /// What to tell a peer that asks who leads.
    pub fn leader_hint(&self, id: PartitionId) -> LeaderHint {
        self.core.leader_hint(id)
    }

    /// Drops a running replica's log up to `index`, after a save if one is needed.
    pub fn truncate(&mut self, slot: Slot, index: Index, caller: CallerId) {
        snapshots::truncate(&mut self.core, &self.compaction.settings, slot, index, caller);
    }

    /// The node is shutting down. Hands over all that this host leads, and then answers `caller`.
    pub fn hand_over(&mut self, caller: CallerId) {
        self.router.serving.hand_over(&mut self.core, caller);
    }
}

/// Replicas.
impl<S: Snapshot> Host<S> {
    /// Starts a replica. An earlier one of its partition must have [closed](Effect::Closed). `has_met`
    /// says whether a node has recorded this one's disk, or has been given up.
    pub fn open(
        &mut self,
        id: PartitionId,
        opened: Opened<S>,
        has_met: impl Fn(NodeId) -> bool,
    ) -> Slot {
        self.lifecycle.open(&mut self.core, &self.compaction, id, opened, has_met)
    }

    /// This node has met another. See [`open`](Self::open).
    pub fn admit_founders(&mut self, has_met: impl Fn(NodeId) -> bool) {
        self.lifecycle.admit_founders(&mut self.core, has_met);
    }

    /// The slot of the partition's replica, if that is running and has not begun to close.
    pub fn running(&self, id: PartitionId) -> Option<Slot> {
        self.core.running(id)
    }

    /// Takes news of a running replica.
    pub fn report(&mut self, slot: Slot, update: Update<S>) {
        let (id, core) = (self.core.replicas[slot].id, &mut self.core);
        match update {
            Update::Saved(saved) => self.compaction.on_saved(core, slot, saved),
            Update::Applied(index) => core.shard.applied(id, index),
            Update::Wake(wake) => core.shard.set_wake(id, wake),
            Update::Backlog { paused, stalled } => core.shard.set_backlog(id, paused, stalled),
            Update::Fetched(fetch, entries) => core.shard.fetched(id, fetch, entries),
            Update::SnapshotSent(to, delivered) => {
                snapshots::on_sent(core, &self.compaction.settings, slot, to, delivered)
            }
        }
    }

    /// A large snapshot has had to wait, and is now to be taken anew. Its task follows in the effects,
    /// unless an install has made it needless.
    pub fn retake_snapshot(&mut self, slot: Slot) {
        self.core.replicas[slot].compactor.is_saving = false;
        compaction::take_snapshot(&mut self.core, &self.compaction.settings, slot);
    }

    /// Begins to close a running replica.
    pub fn close(&mut self, slot: Slot, mode: CloseMode) {
        self.lifecycle.close(&mut self.core, slot, mode);
    }

    /// Begins to delete a replica that is stored and not running, whose id and tombstone reach
    /// `replica`. Returns the slot that its [`Effect::Closed`] will name.
    pub fn delete_stored(
        &mut self,
        id: PartitionId,
        replica: ReplicaId,
        snapshot: Option<S>,
    ) -> Slot {
        self.lifecycle.delete_stored(&mut self.core, id, replica, snapshot)
    }

    /// The node stops. Begins to close every running replica, and returns their slots.
    pub fn stop(&mut self) -> Vec<Slot> {
        self.core.has_stopped = true;
        let running = self.core.replicas.iter().filter(|(_, replica)| !replica.is_leaving);
        let slots: Vec<_> = running.map(|(slot, _)| slot).collect();
        slots.iter().for_each(|&slot| self.close(slot, CloseMode::Abandon));
        slots
    }

    /// No batch will be reported as synced any more. Ends whatever waits for one.
    pub fn give_up_on_journal(&mut self) {
        for (_, effect) in std::mem::take(&mut self.core.deferred) {
            match effect {
                Effect::Closed { slot, .. } => {
                    self.core.emit(Effect::Closed { slot, is_interrupted: true })
                }
                Effect::Answer(caller, _) | Effect::Truncated(caller, _) => {
                    self.core.refuse(caller, Refusal::OutcomeUnknown)
                }
                _ => {}
            }
        }
    }
}

/// The end of a turn, and what can be seen from outside.
impl<S: Snapshot> Host<S> {
    /// Works out all that follows from the inputs so far.
    pub fn end_turn(&mut self) -> &mut Effects<S> {
        self.flush_with(Shard::end_turn)
    }

    /// Works out what follows for the groups that are [touched](Self::touched), while they are still in
    /// the processor's cache. The turn goes on.
    pub fn flush(&mut self) -> &mut Effects<S> {
        self.flush_with(Shard::flush)
    }

    /// Whether the turn has to be ended, or ended again.
    pub fn has_work(&self) -> bool {
        let Effects { records, others, .. } = &self.core.effects;
        self.core.shard.has_work()
            || !(self.lifecycle.closed_replicas.is_empty()
                && records.is_empty()
                && others.is_empty())
    }

    /// How many groups have had an input since the last flush.
    pub fn touched(&self) -> usize {
        self.core.shard.touched()
    }

    /// Call this before each of a run of inputs, with those that follow it. It only makes them faster.
    pub fn look_ahead<T>(&self, following: &[T], group: impl Fn(&T) -> PartitionId) {
        self.core.shard.look_ahead(following, group);
    }

    /// Call this before a run of commands, with their partitions. It too only makes them faster.
    pub fn expect_commands(&self, partitions: impl Iterator<Item = PartitionId>) {
        self.core.shard.expect_commands(partitions);
    }

    /// Whether one tick in each heartbeat is enough for now.
    pub fn is_idle(&self) -> bool {
        self.core.shard.is_settled() && self.router.is_idle()
    }

    /// This host's bonds with each linked peer.
    pub fn digests(&self) -> impl Iterator<Item = (NodeId, Digest)> {
        self.core.shard.digests()
    }

    /// A replica's Raft state. A founder that has not met the others has none.
    pub fn status(&self, id: PartitionId) -> Option<Status> {
        self.core.shard.status(id)
    }

    /// Every partition whose leader here has a follower to wait for, some more than once, and others.
    pub fn unsettled(&self) -> impl Iterator<Item = PartitionId> {
        self.core.shard.unsettled()
    }

    /// What the host has counted.
    pub fn totals(&self) -> Totals {
        self.core.totals
    }

    /// What the groups cost besides their own state. All of it falls to zero in an idle cluster.
    pub fn load(&self) -> Load {
        let shard = &self.core.shard;
        Load { timers: shard.timers(), lanes: shard.lanes(), cached_bytes: shard.cached_bytes() }
    }

    fn flush_with(&mut self, flush: fn(&mut Shard) -> &mut Outbox) -> &mut Effects<S> {
        let closed_replicas = std::mem::take(&mut self.lifecycle.closed_replicas);
        let mut outbox =
            std::mem::replace(flush(&mut self.core.shard), std::mem::take(&mut self.spare));
        self.take_in(&mut outbox);
        self.spare = outbox;
        for closed in closed_replicas {
            closed.finish(&mut self.core, &mut self.compaction);
            self.router.retry(&mut self.core, closed.id);
        }
        self.core.replicas.free_closed();
        &mut self.core.effects
    }
}

/// See [`Host::load`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// How many timers are set.
    pub timers: usize,
    /// How many lanes are open, at either end.
    pub lanes: usize,
    /// The bytes of the entries that groups hold in memory.
    pub cached_bytes: usize,
}
