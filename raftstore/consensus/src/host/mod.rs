//! Every decision that one worker of a node makes, with no I/O.
//!
//! A [`Host`] wraps a shard of Raft groups, and adds what a service needs around Raft. It routes
//! requests to leaders, tells "not applied" from "outcome unknown", decides when logs are compacted,
//! orders the steps of a snapshot install, and opens and closes replicas. A *runtime* around it owns
//! the threads, the disk, the links and the state machines. The `raftstore` crate is one runtime and
//! this crate's simulator is another, so both run the same decisions.
//!
//! The runtime drives the host in *turns*:
//!
//! 1. It gathers the inputs that have arrived, reads its clocks, and calls [`Host::advance`].
//! 2. It gives the host those inputs. None of them has an effect outside the host yet.
//! 3. It calls [`Host::end_turn`] and carries out the [`Effects`], and repeats that for as long as
//!    [`Host::has_work`] returns true.
//!
//! Inside the host, data passes through these files:
//!
//! - A [`Request`] goes to `router.rs`. That gives it to the local replica (`serving.rs`), sends it to
//!   the leader (`forwarding.rs`), or parks it until one of those is possible.
//! - A peer's packet goes straight to the shard.
//! - At each flush, `events.rs` turns the shard's output into the effects of `effect.rs`.
//! - `compactor.rs` tracks the size of each log, `compaction.rs` decides when to save state and cut
//!   logs, and `snapshots.rs` sends and installs snapshots.
//! - `opening.rs` and `lifecycle.rs` start and end replicas.
//!
//! All of them work on the state in `core.rs`. The host reaches Raft only through its shard, reads no
//! clock and never blocks. Section numbers in these files refer to the Raft thesis: Diego Ongaro,
//! "Consensus: Bridging Theory and Practice" (2014).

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
    /// The node that the host runs on.
    pub node: NodeId,
    /// Which of the node's workers the host belongs to.
    pub worker: WorkerId,
    /// Raft's timeouts and budgets.
    pub settings: Settings,
    /// The budgets of the logs.
    pub log_settings: LogSettings,
    /// The nodes that an operator has given up. The groups that they strand go on without them.
    pub losses: Losses,
    /// The source of all the host's randomness. It must differ with each start, or an answer from
    /// before a restart could pass for the confirmation of a later read.
    pub seed: u64,
}

/// What the runtime has to report about a running replica.
#[derive(Debug)]
pub enum Update<S> {
    /// A [`Task::Save`] has ended.
    Saved(Saved<S>),
    /// The state machine has applied the log up to here, as a [`Task::Report`] asked.
    Applied(Index),
    /// A leader's state machine next needs to run once the partition clock reaches this reading. The
    /// leader then appends a tick and forgets the wake, so report it again after every tick and
    /// whenever it changes.
    Wake(Option<Elapsed>),
    /// The state machine has fallen behind or stalled, or has recovered.
    Backlog {
        /// The state machine is to be given no more entries.
        paused: bool,
        /// The state machine has had work and finished none for a long time.
        stalled: bool,
    },
    /// The entries of an [`Effect::Fetch`] have been read: the first few, or none if they were gone.
    Fetched(Fetch, Vec<Entry>),
    /// The sending of a snapshot to this node has ended. The flag says whether the host there got it.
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
    /// Leaders on this node refuse the commands that free no space.
    Low,
    /// Followers on this node refuse such commands too.
    Exhausted,
}

/// The decision-making part of one worker. `S` is the runtime's type for a snapshot.
#[derive(Debug)]
pub struct Host<S> {
    core: Core<S>,
    router: Router,
    compaction: Compaction,
    lifecycle: Lifecycle,
    room: Room,
    /// An empty outbox that is swapped for the shard's at each flush. Handling the shard's events gives
    /// it further inputs, so it needs an outbox meanwhile.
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

    /// Runs the timers that are due. Call it a few times in each heartbeat interval.
    pub fn tick(&mut self) {
        self.core.shard.tick();
        self.router.tick(&mut self.core);
        self.compaction.tick(&mut self.core, self.room != Room::Plenty);
    }

    /// Reports that the batch `id` is durable, and so are all before it.
    pub fn synced(&mut self, id: WriteId) {
        self.core.shard.synced(id);
        while let Some((_, effect)) = self.core.deferred.pop_front_if(|(batch, _)| *batch <= id) {
            self.core.emit(effect);
        }
    }

    /// Reports that the journal is about to be checkpointed. The host compacts the logs that are cheap
    /// to compact, so that the checkpoint need not copy their entries, and then answers `caller`.
    pub fn prepare_checkpoint(&mut self, caller: CallerId) {
        self.compaction.prepare_checkpoint(&mut self.core, caller);
    }

    /// Says how much room this node's disk has.
    pub fn set_room(&mut self, room: Room) {
        (self.room, self.router.serving.is_full) = (room, room != Room::Plenty);
    }

    /// Sets which linked peers are short of disk room.
    pub fn set_full_peers(&mut self, peers: BTreeSet<NodeId>) {
        self.router.serving.full_peers = peers;
    }

    /// Sets the nodes in the address book. Only those can be added to a group, and a stranded replica
    /// asks them before it leads.
    pub fn set_nodes(&mut self, nodes: Vec<NodeId>) {
        self.core.shard.set_nodes(nodes);
    }

    /// Reports that a link to `peer` has begun. Any earlier link must have been reported as ended, and
    /// the effects from before that must have been carried out.
    pub fn link_up(&mut self, peer: NodeId) {
        self.core.shard.link_up(peer);
    }

    /// Reports that the link to `peer` has ended. `heard` is when the peer was last heard. No effect so
    /// far may be carried out on a later link, because bonds, lanes and forwarded requests end with
    /// their link.
    pub fn link_down(&mut self, peer: NodeId, heard: Instant) {
        self.core.shard.link_down(peer, heard);
        self.router.on_link_down(&mut self.core, peer);
    }

    /// Takes a packet that has come on the current link to `from`. The runtime must drop any packet
    /// from a link that has ended.
    pub fn receive(&mut self, from: NodeId, packet: Packet) {
        // What is left of a full disk's journal is kept for votes, compaction, deletions and the
        // reserved partitions. Other commands are dropped, and the leader sends them again.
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

    /// Takes a snapshot that has come from `peer`, and has been verified and synced. Returns whether
    /// the replica installs it.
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
    /// Takes a request, and serves, forwards or parks it.
    pub fn request(&mut self, request: Request) {
        self.router.route(&mut self.core, request);
    }

    /// A cheaper form of [`request`](Self::request), for a command that can go straight into a lane.
    /// Gives any other command back.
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

    /// Reports that `peer` has answered a [forwarded](Effect::Forward) request. Returns the caller who
    /// is to get that answer.
    pub fn on_answer(&mut self, peer: NodeId, ticket: Ticket) -> Option<CallerId> {
        self.router.on_answer(&mut self.core, peer, ticket)
    }

    /// Reports that `peer` has sent a forwarded request back without carrying it out. The host routes
    /// the request again.
    pub fn on_redirect(&mut self, peer: NodeId, ticket: Ticket, leader_hint: LeaderHint) {
        self.router.on_redirect(&mut self.core, peer, ticket, leader_hint);
    }

    /// Takes a peer's answer to an [`Effect::Locate`].
    pub fn on_located(&mut self, id: PartitionId, leader_hint: LeaderHint) {
        self.router.learn(id, leader_hint);
        self.router.retry(&mut self.core, id);
    }

    /// Reports that a caller on a follower waits for `index`, so that a leader here announces its commits
    /// at once until then.
    pub fn await_commit(&mut self, id: PartitionId, index: Index) {
        self.core.shard.await_commit(id, index);
    }

    /// What to tell a peer that asks who leads.
    pub fn leader_hint(&self, id: PartitionId) -> LeaderHint {
        self.core.leader_hint(id)
    }

    /// Drops a running replica's log up to `index`, after a save if one is needed.
    pub fn truncate(&mut self, slot: Slot, index: Index, caller: CallerId) {
        snapshots::truncate(&mut self.core, &self.compaction.settings, slot, index, caller);
    }

    /// Prepares for a shutdown: transfers every leadership on this host, and answers `caller` once each
    /// transfer has succeeded or failed. No replica here campaigns afterwards.
    pub fn hand_over(&mut self, caller: CallerId) {
        self.router.serving.hand_over(&mut self.core, caller);
    }
}

/// Replicas.
impl<S: Snapshot> Host<S> {
    /// Starts a replica. Any earlier replica of its partition must have [closed](Effect::Closed).
    ///
    /// `has_met` says whether a node has recorded this node's disk, or has been given up. A founder
    /// takes no part in Raft until that is true of every other founder.
    pub fn open(
        &mut self,
        id: PartitionId,
        opened: Opened<S>,
        has_met: impl Fn(NodeId) -> bool,
    ) -> Slot {
        self.lifecycle.open(&mut self.core, &self.compaction, id, opened, has_met)
    }

    /// Starts the founders that no longer have to wait. Call it when this node has met another. See
    /// [`open`](Self::open).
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

    /// Starts a large snapshot again, after the runtime has made it wait for its turn. The state has
    /// moved on meanwhile, so a fresh [`Task::Save`] follows in the effects, unless an install has made
    /// it needless.
    pub fn retake_snapshot(&mut self, slot: Slot) {
        self.core.replicas[slot].compactor.is_saving = false;
        compaction::take_snapshot(&mut self.core, &self.compaction.settings, slot);
    }

    /// Begins to close a running replica.
    pub fn close(&mut self, slot: Slot, mode: CloseMode) {
        self.lifecycle.close(&mut self.core, slot, mode);
    }

    /// Begins to delete a replica that is stored and not running. `replica` is the higher of its id and
    /// its tombstone's. Returns the slot that its [`Effect::Closed`] will name.
    pub fn delete_stored(
        &mut self,
        id: PartitionId,
        replica: ReplicaId,
        snapshot: Option<S>,
    ) -> Slot {
        self.lifecycle.delete_stored(&mut self.core, id, replica, snapshot)
    }

    /// Begins to close every running replica because the node is stopping, and returns their slots.
    pub fn stop(&mut self) -> Vec<Slot> {
        self.core.has_stopped = true;
        let running = self.core.replicas.iter().filter(|(_, replica)| !replica.is_leaving);
        let slots: Vec<_> = running.map(|(slot, _)| slot).collect();
        slots.iter().for_each(|&slot| self.close(slot, CloseMode::Abandon));
        slots
    }

    /// Reports that no more batches will be synced, and ends whatever waits for one. Callers are told
    /// that the outcome is unknown, since the writes may have reached the disk.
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
    /// Works out all that follows from the inputs so far, and returns it for the runtime to carry out.
    pub fn end_turn(&mut self) -> &mut Effects<S> {
        self.flush_with(Shard::end_turn)
    }

    /// Works out what follows for the groups that are [touched](Self::touched), while they are still in
    /// the processor's cache. The turn goes on, so lanes keep filling their blocks.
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

    /// Prefetches groups. Call this before each of a series of inputs, with those that follow it. It
    /// has no effect but speed.
    pub fn look_ahead<T>(&self, following: &[T], group: impl Fn(&T) -> PartitionId) {
        self.core.shard.look_ahead(following, group);
    }

    /// Prefetches the lanes' records of partitions that are about to get commands. It has no effect but
    /// speed.
    pub fn expect_commands(&self, partitions: impl Iterator<Item = PartitionId>) {
        self.core.shard.expect_commands(partitions);
    }

    /// Whether the host has so little to do that one tick in each heartbeat interval is enough.
    pub fn is_idle(&self) -> bool {
        self.core.shard.is_settled() && self.router.is_idle()
    }

    /// The digest of this host's bonds with each linked peer, for the node's heartbeats.
    pub fn digests(&self) -> impl Iterator<Item = (NodeId, Digest)> {
        self.core.shard.digests()
    }

    /// A replica's Raft state. A founder that has not met the others has none.
    pub fn status(&self, id: PartitionId) -> Option<Status> {
        self.core.shard.status(id)
    }

    /// Lists every partition whose leader here waits for a follower. The list may repeat partitions,
    /// and may include others.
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

    /// Flushes the shard with `flush`, and turns its outbox into effects.
    fn flush_with(&mut self, flush: fn(&mut Shard) -> &mut Outbox) -> &mut Effects<S> {
        // Only the replicas that closed before this flush have their last writes in it. One that closes
        // while the events are handled stays until the next.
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

/// What a host's groups cost besides their own state. See [`Host::load`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// How many timers are set.
    pub timers: usize,
    /// How many lanes are open, at either end.
    pub lanes: usize,
    /// The bytes of the entries that groups hold in memory.
    pub cached_bytes: usize,
}
