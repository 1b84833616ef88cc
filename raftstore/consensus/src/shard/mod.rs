//! The shard: all the Raft groups of one worker, and the machinery that they share.
//!
//! A group is a plain struct, with no task, timer or file of its own. The shard calls it only when an
//! input has touched it or its timer is due. A group is *settled* when it needs no timer: its linked
//! members are bonded, they have acknowledged everything, and no request is pending. Such a group costs
//! nothing but its memory.
//!
//! | A group alone would have | The groups of a shard share |
//! | --- | --- |
//! | heartbeats | one for each pair of nodes, by way of [bonds](crate::links) |
//! | timers | one set of [timers](crate::timers), which holds only unsettled groups |
//! | an election at each timeout | a [window of campaigns](crate::campaigns) |
//! | flow control | the [send windows](crate::links) of each link |
//! | appends and their replies | the blocks of a [lane](crate::lane) |
//! | a sync for each write | one batch of writes for each flush |
//! | a round of messages for reads | one [`ShardBody::Confirm`] to each peer's shard in a turn |
//!
//! The host feeds inputs in through the methods of this file, which change state and mark groups as
//! touched. `turn.rs` then flushes the touched groups and the lanes into an
//! [`Outbox`](crate::output::Outbox), which the host drains. The shard imports the groups, the lanes
//! and the tables above, and knows nothing of the host. It does no I/O, reads no clock and never
//! blocks.
//!
//! # Reaching a group that is in a lane
//!
//! A lane holds the end of its groups' logs, so each input must take the right way to its group:
//!
//! - [`Shard::touch`] first takes the group out of its lane. It is safe for every input.
//! - [`Shard::visit`] leaves the group in its lane, and tells it what the lane has released. It suits
//!   only inputs that do not care where the log ends.
//! - Reads, syncs and routine replies do not even need that. They use [`Groups::touch`], and the flush
//!   brings the group up to date.

mod turn;

use std::sync::Arc;

use crate::commits::UnsavedCommits;
use crate::context::{Context, PeerShard};
use crate::group::{Group, answer_inquiry, refuse_pre_vote};
use crate::groups::Groups;
use crate::lane::{Lanes, Replication};
use crate::output::Event;
use crate::stored::SharedMemberships;
use crate::timers::Timers;
use crate::wakes::Wakes;
use crate::{
    Body, CallerId, Digest, Elapsed, Entry, Failure, Fetch, Header, Index, Instant, Losses,
    MemberChange, Membership, Message, NodeId, Opening, PartitionId, Position, Proposal, ReplicaId,
    ReplicaSummary, Retention, Settings, ShardBody, ShardMessage, Slot, SnapshotMeta, Status,
    Ticket, Timestamp, VotePhase, WorkerId, WriteId,
};

/// The groups of one worker.
///
/// A turn is [`advance`](Self::advance), any number of inputs, and [`end_turn`](Self::end_turn).
/// Inputs for a group that is not open are ignored or refused.
#[derive(Debug)]
pub(crate) struct Shard {
    context: Context,
    groups: Groups,
    lanes: Lanes,
    memberships: SharedMemberships,
    timers: Timers,
    /// How many groups need their timer. `timers` may also hold entries that are no longer needed.
    unsettled: u32,
    wakes: Wakes,
    unsaved_commits: UnsavedCommits,
    /// When the journal last finished a batch, or was given one while it had none. A stall is timed
    /// from here.
    journal_moved: Instant,
}

impl Shard {
    /// An empty shard. All of its randomness comes from `seed`, which must differ with each start. The
    /// groups that `losses` strand go on without the lost nodes.
    pub(crate) fn new(
        node: NodeId,
        worker: WorkerId,
        settings: Settings,
        losses: Losses,
        seed: u64,
    ) -> Self {
        let mut context = Context::new(node, worker, settings, seed);
        context.losses = losses;
        Self {
            context,
            groups: Groups::default(),
            lanes: Lanes::default(),
            memberships: SharedMemberships::default(),
            timers: Timers::new(settings.heartbeat),
            unsettled: 0,
            wakes: Wakes::default(),
            unsaved_commits: UnsavedCommits::default(),
            journal_moved: Instant::START,
        }
    }

    pub(crate) fn node(&self) -> NodeId {
        self.context.node
    }

    pub(crate) fn now(&self) -> Instant {
        self.context.now
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.context.settings
    }

    pub(crate) fn is_linked(&self, peer: NodeId) -> bool {
        self.context.links.is_up(peer)
    }

    /// Every node that this one knows of. A stranded replica asks them all before it leads.
    pub(crate) fn nodes(&self) -> &[NodeId] {
        &self.context.nodes
    }

    pub(crate) fn set_nodes(&mut self, nodes: Vec<NodeId>) {
        self.context.nodes = nodes;
    }

    /// Sets the time for the inputs that follow.
    pub(crate) fn advance(&mut self, now: Instant, wall_clock: Timestamp) {
        self.context.now = now;
        self.context.wall_clock = wall_clock;
    }

    /// Prefetches groups. Call this before each of a series of inputs, with those that follow it. It
    /// has no effect but speed.
    pub(crate) fn look_ahead<T>(&self, following: &[T], group: impl Fn(&T) -> PartitionId) {
        self.groups.look_ahead(following, group);
    }

    /// Prefetches the tails of groups that are about to get commands. It has no effect but speed.
    pub(crate) fn expect_commands(&self, groups: impl Iterator<Item = PartitionId>) {
        self.lanes.warm(groups);
    }

    /// Where the host keeps a partition's replica. The shard finds its group by the same table.
    #[inline]
    pub(crate) fn slot(&self, id: PartitionId) -> Option<Slot> {
        self.groups.slots.get(id)
    }

    /// Gives a partition a slot before it is opened, or takes that away after it has been closed.
    pub(crate) fn set_slot(&mut self, id: PartitionId, slot: Option<Slot>) {
        self.groups.slots.set(id, slot);
    }

    /// Opens a replica that is not open. Its writes from before a close must be durable by now.
    pub(crate) fn open(&mut self, id: PartitionId, mut opening: Opening) {
        self.memberships.share(&mut opening.origin);
        self.groups.insert(id, Group::open(&mut self.context, id, opening));
    }

    /// Closes a replica. The next flush holds its withdrawals, its last writes, and an outcome for each
    /// of its tickets and callers. Returns the highest replica id that the group has had on this node.
    pub(crate) fn close(&mut self, id: PartitionId) -> Option<ReplicaId> {
        self.lanes.leave(&mut self.groups, &mut self.context, id);
        self.wakes.clear(id);
        self.context.awaited.forget(id);
        let open = self.groups.remove(id)?;
        self.unsettled -= u32::from(open.is_unsettled);
        Some(open.group.close(&mut self.context))
    }

    /// Appends a command by the fast path, which touches only the group's tail. Gives the command back
    /// if the group does not lead in a lane, or the lane cannot take it.
    #[inline]
    pub(crate) fn propose_in_lane(
        &mut self,
        id: PartitionId,
        proposal: Proposal,
        caller: CallerId,
    ) -> Result<(), Proposal> {
        self.lanes.extend(&mut self.context, id, proposal, caller)
    }

    /// Appends a command: to the group's lane, to a lane that the group can join, or else by the
    /// ordinary path. Gives the command back if this replica takes none now.
    pub(crate) fn propose(
        &mut self,
        id: PartitionId,
        proposal: Proposal,
        caller: CallerId,
    ) -> Result<(), Proposal> {
        let Err(proposal) = self.propose_in_lane(id, proposal, caller) else {
            return Ok(());
        };
        // The command's index follows the end of the log, so the group needs that end back first.
        self.lanes.leave(&mut self.groups, &mut self.context, id);
        let Some(open) = self.groups.touch(id) else {
            return Err(proposal);
        };
        let refused = self.lanes.lead(&mut self.context, (id, open), proposal, caller);
        refused.or_else(|proposal| open.group.propose(&self.context, proposal, caller))
    }

    /// Whether a leader would soon send a large command on. See [`Group::has_room_for_large`].
    pub(crate) fn has_room_for_large(&self, id: PartitionId) -> bool {
        self.groups.get(id).is_none_or(|open| open.group.has_room_for_large(&self.context))
    }

    /// Starts a linearizable read, on a leader or a follower. The group stays in its lane. Its flush
    /// learns what the lane has released before it picks the read's index, so the index covers every
    /// acknowledged write.
    pub(crate) fn read(&mut self, id: PartitionId, ticket: Ticket) -> Result<(), Failure> {
        self.groups.touch(id).ok_or(Failure::NotLeader)?.group.read(ticket)
    }

    /// Has a leader announce each commit at once, until it has announced `index`. See [`crate::awaited`].
    pub(crate) fn await_commit(&mut self, id: PartitionId, index: Index) {
        if let Some(open) = self.groups.touch(id) {
            self.context.awaited.insert(id, index);
            if open.is_in_lane {
                self.lanes.announce(id);
            }
        }
    }

    /// Starts a membership change on a leader.
    pub(crate) fn change_members(
        &mut self,
        id: PartitionId,
        changes: Vec<MemberChange>,
        ticket: Ticket,
    ) -> Result<(), Failure> {
        let (group, context) = self.touch(id).ok_or(Failure::NotLeader)?;
        group.change_members(context, changes, ticket)
    }

    /// Starts handing leadership to `to`; with `None`, to the voter that is furthest on.
    pub(crate) fn transfer(
        &mut self,
        id: PartitionId,
        to: Option<NodeId>,
        ticket: Ticket,
    ) -> Result<(), Failure> {
        let (group, context) = self.touch(id).ok_or(Failure::NotLeader)?;
        group.transfer(context, to, ticket)
    }

    /// Notes that the node is shutting down, so that none of its replicas campaigns again.
    pub(crate) fn retire(&mut self) {
        self.context.retiring = true;
    }

    /// Takes a message for one group, which has come on the current link to `from`. If the group is not
    /// open or the journal has stalled, the message is dropped, though a pre-vote is still refused, and
    /// the host is told of an inquiry or an append for a group that is not open.
    pub(crate) fn receive(&mut self, from: NodeId, message: Message) {
        let (header, id, is_stalled) =
            (message.header, message.header.group, self.context.journal_stalled);
        let Some(open) = (!is_stalled).then(|| self.groups.touch(id)).flatten() else {
            match message.body {
                Body::Inquiry(last) if !is_stalled => {
                    self.context.emit(id, Event::Inquiry(from, header, last))
                }
                Body::RequestVote { phase: VotePhase::PreVote, last, .. } => {
                    refuse_pre_vote(&mut self.context, from, header);
                    // A stranded group needs the vote of every survivor, even one that no leader has
                    // reached. Any other candidate must do without, as it would with a blank replica.
                    let is_stranded = !self.context.losses.nodes.is_empty()
                        && Losses::recoveries_by(header.term) > Losses::recoveries_by(last.term);
                    if is_stranded && !is_stalled {
                        self.context.emit(id, Event::Wanted(from, header));
                    }
                }
                Body::Append { .. } | Body::Standby(_) if !is_stalled => {
                    self.context.emit(id, Event::Wanted(from, header))
                }
                _ => {}
            }
            return;
        };
        // Any message but a routine one first takes the group out of its lane. A RequestVote, for
        // example, must be judged against the whole log, with the entries that only the lane holds.
        if !open.is_in_lane || open.group.handles_in_lane(&message) {
            open.group.receive(&mut self.context, from, message);
        } else if let Some((group, context)) = self.touch(id) {
            group.receive(context, from, message);
        }
    }

    /// Takes a message for this whole shard, which has come on the current link to `node`. Unless the
    /// disk `has_room`, every run in it is refused.
    pub(crate) fn receive_for_shard(
        &mut self,
        node: NodeId,
        message: ShardMessage,
        has_room: bool,
    ) {
        let Self { context, groups, lanes, .. } = self;
        let from = PeerShard { node, worker: message.from };
        match message.body {
            ShardBody::Replicate { lane, left_out, block, committed } => {
                let replication = Replication { left_out, block, committed };
                lanes.follow(groups, context, (from, lane), replication, has_room);
            }
            ShardBody::Acknowledge { lane, exceptions, durable } => {
                lanes.on_acknowledgement(groups, context, (from, lane), exceptions, durable)
            }
            ShardBody::Close(lane) => lanes.on_close(groups, context, (from, lane)),
            // This is the round of messages that ReadIndex needs (section 6.4 of the Raft thesis), for
            // many groups at once. The answer keeps only the replicas that are bonded to the asker at
            // this moment, in the term asked about. A replica cuts its bond before it enters a later
            // term, and enters a term before it votes in it. So none of them had voted for a successor
            // when the reads of `round` arrived.
            ShardBody::Confirm(round, mut asked) => {
                asked.retain(|it| {
                    groups.get(it.group).is_some_and(|open| open.group.is_bonded_as(node, *it))
                });
                context.send_to_shard(from, ShardBody::Confirmed(round, asked));
            }
            // Each group counts its own quorum, and only for the reads up to `round`. A later read may
            // have arrived after the peer answered, and after a successor was elected.
            ShardBody::Confirmed(round, confirmed) => {
                for bonded in confirmed {
                    if let Some(open) = groups.touch(bonded.group) {
                        open.group.on_bond_confirmed(node, bonded, round);
                    }
                }
            }
        }
    }

    /// Answers an [`Event::Inquiry`] with what is stored of its group, if anything.
    pub(crate) fn answer_inquiry(
        &mut self,
        to: NodeId,
        inquiry: Header,
        last: Position,
        summary: Option<ReplicaSummary>,
    ) {
        answer_inquiry(&mut self.context, to, inquiry, last, summary);
    }

    /// Takes a snapshot that has been received, verified and synced. Returns whether the host must keep
    /// it for the [`Install`](crate::Write::Install) that follows.
    pub(crate) fn receive_snapshot(
        &mut self,
        from: NodeId,
        header: Header,
        snapshot: SnapshotMeta,
    ) -> bool {
        !self.context.journal_stalled
            && self.touch(header.group).is_some_and(|(group, context)| {
                group.receive_snapshot(context, from, header, snapshot)
            })
    }

    /// Reports whether the snapshot for the node `to` was `delivered` to the shard there.
    pub(crate) fn snapshot_sent(&mut self, id: PartitionId, to: NodeId, delivered: bool) {
        if let Some((group, context)) = self.touch(id) {
            group.snapshot_sent(context, to, delivered);
        }
    }

    /// The metadata for a snapshot that ends at `index`, if the log still reaches back that far.
    pub(crate) fn snapshot_meta(&mut self, id: PartitionId, index: Index) -> Option<SnapshotMeta> {
        self.visit(id)?.0.snapshot_meta(index)
    }

    /// Drops the log up to `through`, either now or once the followers within `retention` have those
    /// entries. Returns the index before the log's first entry.
    ///
    /// The state up to `through` must be durable in the state machine, or be in a snapshot whose record
    /// precedes this turn's writes.
    pub(crate) fn compact(
        &mut self,
        id: PartitionId,
        through: Index,
        retention: Retention,
    ) -> Index {
        self.visit(id).map_or(Index(0), |(group, _)| group.compact(through, retention))
    }

    /// Takes the entries that have been read for `fetch`: the first few, or none if they were gone.
    pub(crate) fn fetched(&mut self, id: PartitionId, fetch: Fetch, entries: Vec<Entry>) {
        if let Some((group, context)) = self.touch(id) {
            group.on_fetched(context, fetch, entries);
        }
    }

    /// Reports whether a replica's state machine is too far behind to be given more entries (`paused`),
    /// and whether it has `stalled`.
    pub(crate) fn set_backlog(&mut self, id: PartitionId, paused: bool, stalled: bool) {
        if let Some((group, context)) = self.touch(id) {
            group.pause_apply(paused);
            group.set_stalled(context, stalled);
        }
    }

    /// Answers an [`Event::AwaitApply`].
    pub(crate) fn applied(&mut self, id: PartitionId, index: Index) {
        if let Some((group, context)) = self.visit(id) {
            group.on_applied(context, index);
        }
    }

    /// Has a leader append a tick entry once the partition clock reaches `wake`, when its state machine
    /// next needs to run.
    ///
    /// The leader forgets the wake when it appends the tick. So the host calls this after the machine
    /// has applied any tick, a new leader's first entry included, and whenever the wake changes.
    pub(crate) fn set_wake(&mut self, id: PartitionId, wake: Option<Elapsed>) {
        match wake {
            Some(wake) => self.wakes.set(id, wake, self.context.now),
            None => self.wakes.clear(id),
        }
    }

    /// Returns the id of the batch that the next flush ends. Once that batch is durable, so is all that
    /// has been written up to that flush. It will be reported as synced even if it is empty.
    pub(crate) fn await_batch(&mut self) -> WriteId {
        self.context.unsynced.is_awaited = true;
        self.context.writing
    }

    /// Reports that the batch `id` is durable, and so are all before it. This frees what waited for the
    /// disk: acknowledgements, votes and requests for votes.
    pub(crate) fn synced(&mut self, id: WriteId) {
        self.context.synced = self.context.synced.max(id);
        self.journal_moved = self.context.now;
        let mut messages = Vec::new();
        while let Some((id, batch)) = self.context.syncing.pop_front_if(|(batch, _)| *batch <= id) {
            for (at, &(group, last)) in batch.logs.iter().enumerate() {
                self.look_ahead(&batch.logs[at..], |(group, _)| *group);
                self.groups.touch(group).into_iter().for_each(|it| it.group.on_synced(id, last));
            }
            batch.lanes.into_iter().for_each(|lane| self.lanes.on_synced(lane));
            messages.extend(batch.messages);
        }
        self.set_journal_stalled(false);
        for (to, message) in messages {
            // A candidate sends its own vote to itself, so that the vote counts only once it is
            // durable.
            if to == self.context.node {
                self.receive(to, message);
            } else {
                self.context.send(to, message);
            }
        }
    }

    /// Reports that a link to `peer` has begun. Any earlier link must have been reported as ended.
    /// Every group leaves its lane, since a lane serves only the followers that were linked when it was
    /// made.
    pub(crate) fn link_up(&mut self, peer: NodeId) {
        self.context.links.insert(peer);
        self.touch_all(|group, context| group.link_up(context, peer));
    }

    /// Reports that the link to `peer` has ended, and its bonds and lanes with it. `heard` is when the
    /// peer was last heard, from which its followers here time their elections.
    pub(crate) fn link_down(&mut self, peer: NodeId, heard: Instant) {
        self.lanes.close_those_of(&mut self.groups, &mut self.context, peer);
        self.touch_all(|group, context| group.link_down(context, peer, heard));
        self.context.links.remove(peer);
        // What was meant for this link must not go out on the next, where the peer would take it for
        // part of a bond or a lane that no longer exists.
        self.context.outbox.packets.retain(|(to, _)| *to != peer);
        self.context.questions.retain(|to, _| to.node != peer);
    }

    /// How many groups have had an input since the last flush, and so are due another.
    pub(crate) fn touched(&self) -> usize {
        self.groups.touched.len()
    }

    /// Whether the turn has to be ended, or ended again.
    pub(crate) fn has_work(&self) -> bool {
        let Context { outbox, unsynced, questions, .. } = &self.context;
        self.touched() > 0
            || self.lanes.is_dirty()
            || unsynced.is_awaited
            || !(outbox.packets.is_empty() && outbox.outputs.is_empty() && questions.is_empty())
    }

    /// The digest of this shard's bonds with each linked peer.
    pub(crate) fn digests(&self) -> impl Iterator<Item = (NodeId, Digest)> {
        self.context.links.digests()
    }

    /// Whether every group has settled, so that a tick has nothing urgent to do.
    pub(crate) fn is_settled(&self) -> bool {
        self.timers.len() == 0 && self.context.campaigns.is_empty() && !self.lanes.is_busy()
    }

    /// Lists every group whose leader here has not settled. The list may repeat groups, and may include
    /// others.
    pub(crate) fn unsettled(&self) -> impl Iterator<Item = PartitionId> {
        self.timers.groups().chain(self.lanes.unacknowledged())
    }

    pub(crate) fn timers(&self) -> usize {
        self.timers.len()
    }

    pub(crate) fn lanes(&self) -> usize {
        self.lanes.len()
    }

    /// The bytes of the entries that groups hold in memory.
    pub(crate) fn cached_bytes(&self) -> usize {
        self.context.cached_bytes
    }

    pub(crate) fn membership(&self, id: PartitionId) -> Option<&Arc<Membership>> {
        Some(self.groups.get(id)?.group.known_membership())
    }

    /// A replica's state, with the part that its lane holds.
    pub(crate) fn status(&self, id: PartitionId) -> Option<Status> {
        let mut status = self.groups.get(id)?.group.status(&self.context);
        if let Some(tail) = self.lanes.state(id) {
            status.include(&tail);
        }
        Some(status)
    }

    /// Notes that the journal has stalled or recovered, and makes every replica give up or look for a
    /// role. The node's heartbeats go on during a stall, so without these withdrawals the followers of
    /// its leaders would wait for ever.
    fn set_journal_stalled(&mut self, stalled: bool) {
        if std::mem::replace(&mut self.context.journal_stalled, stalled) != stalled {
            self.touch_all(|group, context| {
                group.restart_role(context);
                true
            });
        }
    }

    /// Takes the group out of its lane, and returns it with its whole log, ready for any input. This
    /// enforces rule 2 of [lanes](crate::lane).
    fn touch(&mut self, id: PartitionId) -> Option<(&mut Group, &mut Context)> {
        self.lanes.leave(&mut self.groups, &mut self.context, id);
        Some((&mut self.groups.touch(id)?.group, &mut self.context))
    }

    /// Returns the group after telling it all that its lane has released. The group stays in the lane,
    /// so the input must neither depend on the end of the log nor change the log's end, the term or the
    /// role.
    fn visit(&mut self, id: PartitionId) -> Option<(&mut Group, &mut Context)> {
        let open = self.groups.touch(id)?;
        self.lanes.update(&mut self.context, id, open);
        Some((&mut open.group, &mut self.context))
    }

    /// Takes every group out of its lane and gives it `input`, which returns whether the group needs a
    /// flush. This is only for the rare events that concern every group.
    fn touch_all(&mut self, mut input: impl FnMut(&mut Group, &mut Context) -> bool) {
        self.lanes.leave_all(&mut self.groups, &mut self.context);
        self.groups.visit_all(|group| input(group, &mut self.context));
    }
}
