//! Many groups on one thread. A shard visits only the groups that an input touched or whose timer is
//! due, so a settled group costs nothing but its memory.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::context::{Context, Unsynced};
use crate::group::{Group, answer_inquiry};
use crate::prefetch::{FAR_AHEAD, NEAR_AHEAD, prefetch};
use crate::stored::SharedMemberships;
use crate::wakes::Wakes;
use crate::{
    Body, Command, Digest, Elapsed, Entry, Event, Failure, Fetch, Header, Holding, Index, Instant,
    Losses, MemberChange, Message, NodeId, Opening, Outbox, PartitionId, Position, Retention,
    Settings, SnapshotMeta, Status, Ticket, Timestamp, WriteId,
};

/// A group's commit index is stored this long after it has moved, and only so many groups' in one
/// tick. So that costs little under any load, and nothing waits for it.
const COMMIT_SAVING_DELAY: Duration = Duration::from_secs(2);
const COMMITS_SAVED_PER_TICK: usize = 32;

#[derive(Debug)]
struct Slot {
    group: Group,
    /// It is in the list of groups to flush.
    touched: bool,
    /// It is in the queue of groups whose commit index is to be stored.
    awaits_saving: bool,
    /// Its one entry in the timer heap that counts. A later deadline waits for that one to fire.
    timer: Option<Instant>,
}

/// The groups of one worker.
///
/// A turn is [`advance`](Self::advance), any number of inputs, and one [`flush`](Self::flush).
/// Inputs for a group that is not open are ignored or refused.
#[derive(Debug)]
pub struct Shard {
    context: Context,
    slots: FxHashMap<PartitionId, Box<Slot>>,
    memberships: SharedMemberships,
    touched: Vec<PartitionId>,
    timers: BinaryHeap<Reverse<(Instant, PartitionId)>>,
    wakes: Wakes,
    unsaved_commits: VecDeque<(Instant, PartitionId)>,
    /// The batches given to the host and not yet durable, oldest first.
    unsynced: VecDeque<(WriteId, Unsynced)>,
    /// When the journal last finished a batch, or was given one while it had none.
    journal_moved: Instant,
}

impl Shard {
    /// An empty shard on `node`. `seed` is all of its randomness, and is new with each start.
    pub fn new(node: NodeId, settings: Settings, seed: u64) -> Self {
        Self {
            context: Context::new(node, settings, seed),
            slots: FxHashMap::default(),
            memberships: SharedMemberships::default(),
            touched: Vec::new(),
            timers: BinaryHeap::new(),
            wakes: Wakes::default(),
            unsaved_commits: VecDeque::new(),
            unsynced: VecDeque::new(),
            journal_moved: Instant::START,
        }
    }

    /// Has the groups that these nodes strand go on without them.
    #[must_use]
    pub fn without(mut self, losses: Losses) -> Self {
        self.context.losses = losses;
        self
    }

    /// Names every node that this one knows of. A stranded replica asks them all before it leads.
    pub fn set_nodes(&mut self, nodes: Vec<NodeId>) {
        self.context.nodes = nodes;
    }

    /// Sets the time for the inputs that follow. The clock must have been read after they arrived:
    /// an earlier reading would backdate the leases in them, which would then end too soon.
    pub fn advance(&mut self, now: Instant, wall_clock: Timestamp) {
        self.context.now = now;
        self.context.wall_clock = wall_clock;
    }

    /// Call this before each of a run of inputs, with those that follow it. It only makes them faster.
    pub fn look_ahead<T>(&self, following: &[T], group: impl Fn(&T) -> PartitionId) {
        let slot = |distance| self.slots.get(&group(following.get(distance)?));
        slot(FAR_AHEAD).into_iter().for_each(|slot| prefetch::<Slot>(slot));
        slot(NEAR_AHEAD).into_iter().for_each(|slot| slot.group.prefetch());
    }

    /// Opens a replica that is not open. Its writes from before a close must be durable by now.
    pub fn open(&mut self, id: PartitionId, mut opening: Opening) {
        self.memberships.share(&mut opening.origin);
        let group = Group::open(&mut self.context, id, opening);
        let replaced = self
            .slots
            .insert(id, Box::new(Slot { group, touched: true, awaits_saving: false, timer: None }));
        assert!(replaced.is_none(), "group {id} was opened twice");
        self.touched.push(id);
    }

    /// Closes a replica. The next flush holds its withdrawals, its last writes, and an end for each
    /// of its tickets.
    pub fn close(&mut self, id: PartitionId) {
        if let Some(slot) = self.slots.remove(&id) {
            slot.group.close(&mut self.context);
            self.wakes.clear(id);
        }
    }

    /// Appends a command and returns its index, or gives it back if this replica takes none now.
    pub fn propose(&mut self, id: PartitionId, command: Command) -> Result<Index, Command> {
        match self.touch(id) {
            Some((group, context)) => group.propose(context, command),
            None => Err(command),
        }
    }

    /// Starts a linearizable read, on a leader or a follower.
    pub fn read(&mut self, id: PartitionId, ticket: Ticket) -> Result<(), Failure> {
        self.touch(id).ok_or(Failure::NotLeader)?.0.read(ticket)
    }

    /// Starts a membership change on a leader.
    pub fn change_members(
        &mut self,
        id: PartitionId,
        changes: Vec<MemberChange>,
        ticket: Ticket,
    ) -> Result<(), Failure> {
        let (group, context) = self.touch(id).ok_or(Failure::NotLeader)?;
        group.change_members(context, changes, ticket)
    }

    /// Starts handing leadership to `to`; with `None`, to the voter that is furthest on.
    pub fn transfer(
        &mut self,
        id: PartitionId,
        to: Option<NodeId>,
        ticket: Ticket,
    ) -> Result<(), Failure> {
        let (group, context) = self.touch(id).ok_or(Failure::NotLeader)?;
        group.transfer(context, to, ticket)
    }

    /// The node is shutting down: none of its replicas will campaign again.
    pub fn retire(&mut self) {
        self.context.retiring = true;
    }

    /// A message has come on the current link to `from`.
    pub fn receive(&mut self, from: NodeId, message: Message) {
        if self.context.journal_stalled {
            return;
        }
        let header = message.header;
        if let Some((group, context)) = self.touch(header.group) {
            group.receive(context, from, message);
        } else if let Body::Inquiry(last) = message.body {
            self.context.emit(header.group, Event::Inquiry(from, header, last));
        }
    }

    /// Answers an [`Event::Inquiry`] with what is stored of its group, if anything.
    pub fn answer_inquiry(
        &mut self,
        to: NodeId,
        inquiry: Header,
        last: Position,
        holding: Option<Holding>,
    ) {
        answer_inquiry(&mut self.context, to, inquiry, last, holding);
    }

    /// A snapshot has come, and is verified and synced. Returns whether the host must keep it for
    /// the [`Install`](crate::Write::Install) that follows.
    pub fn receive_snapshot(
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

    /// The snapshot for `to` has been given to the shard there, or could not be.
    pub fn snapshot_sent(&mut self, id: PartitionId, to: NodeId, delivered: bool) {
        if let Some((group, context)) = self.touch(id) {
            group.snapshot_sent(context, to, delivered);
        }
    }

    /// Where a snapshot that ends at `index` stands, if the log still reaches back that far.
    pub fn snapshot_meta(&self, id: PartitionId, index: Index) -> Option<SnapshotMeta> {
        self.slots.get(&id)?.group.snapshot_meta(index)
    }

    /// The state machine, or a snapshot whose record precedes this turn's writes, is durable up to
    /// `through`. Drops the log up to there, now or when the followers within `retention` have it.
    /// Returns the index before the log's first entry.
    pub fn compact(&mut self, id: PartitionId, through: Index, retention: Retention) -> Index {
        self.touch(id).map_or(Index(0), |(group, _)| group.compact(through, retention))
    }

    /// The host has read the entries for `fetch`: the first few, or none if they were gone.
    pub fn fetched(&mut self, id: PartitionId, fetch: Fetch, entries: Vec<Entry>) {
        if let Some((group, context)) = self.touch(id) {
            group.on_fetched(context, fetch, entries);
        }
    }

    /// Stops or resumes handing a replica's entries to its state machine.
    pub fn pause_apply(&mut self, id: PartitionId, paused: bool) {
        if let Some((group, _)) = self.touch(id) {
            group.pause_apply(paused);
        }
    }

    /// Answers an [`Event::AwaitApply`].
    pub fn applied(&mut self, id: PartitionId, index: Index) {
        if let Some((group, context)) = self.touch(id) {
            group.on_applied(context, index);
        }
    }

    /// A leader's state machine next needs to run once the partition clock reaches `wake`.
    ///
    /// The leader then appends a tick and forgets the wake. So the host calls this after the machine
    /// has applied any tick, a new leader's first entry included, and whenever the wake changes.
    pub fn set_wake(&mut self, id: PartitionId, wake: Option<Elapsed>) {
        match wake {
            Some(wake) => self.wakes.set(id, wake, self.context.now),
            None => self.wakes.clear(id),
        }
    }

    /// A replica's state machine has stalled, or has recovered.
    pub fn set_stalled(&mut self, id: PartitionId, stalled: bool) {
        if let Some((group, context)) = self.touch(id) {
            group.set_stalled(context, stalled);
        }
    }

    /// The batch `id` is durable, and so are all before it.
    pub fn synced(&mut self, id: WriteId) {
        self.context.synced = self.context.synced.max(id);
        self.journal_moved = self.context.now;
        self.set_journal_stalled(false);
        while let Some((id, batch)) = self.unsynced.pop_front_if(|(pending, _)| *pending <= id) {
            for (at, &(group, last)) in batch.logs.iter().enumerate() {
                self.look_ahead(&batch.logs[at..], |(group, _)| *group);
                if let Some((group, _)) = self.touch(group) {
                    group.on_synced(id, last);
                }
            }
            for (to, message) in batch.messages {
                if to == self.context.node {
                    self.receive(to, message);
                } else {
                    self.context.send(to, message);
                }
            }
        }
    }

    /// A link to `peer` has begun. Any earlier one has been reported as ended.
    pub fn link_up(&mut self, peer: NodeId) {
        self.context.links.insert(peer);
        self.visit_all(|group, context| group.link_up(context, peer));
    }

    /// The link to `peer` has ended, and its bonds with it. The peer was last `heard` then.
    pub fn link_down(&mut self, peer: NodeId, heard: Instant) {
        self.visit_all(|group, context| group.link_down(context, peer, heard));
        self.context.links.remove(peer);
        self.context.outbox.messages.retain(|(to, _)| *to != peer);
    }

    /// Runs the timers that are due. Call it a few times in each heartbeat.
    pub fn tick(&mut self) {
        let now = self.context.now;
        if !self.unsynced.is_empty()
            && now - self.journal_moved > self.context.settings.stall_timeout()
        {
            self.set_journal_stalled(true);
        }
        self.context.campaigns_left = self.context.settings.campaigns_per_tick;
        self.context.lull = self.context.settings.lull(self.timers.len());
        while self.context.campaigns_left > 0
            && let Some(&Reverse((due, id))) =
                self.timers.peek().filter(|Reverse((due, _))| *due <= now)
        {
            self.timers.pop();
            if self
                .slots
                .get_mut(&id)
                .and_then(|slot| slot.timer.take_if(|timer| *timer == due))
                .is_some()
                && let Some((group, context)) = self.touch(id)
            {
                group.on_timer(context);
            }
        }
        while let Some((id, wake)) = self.wakes.take_due(now) {
            let later = self.touch(id).and_then(|(group, context)| group.on_wake(context, wake));
            later.into_iter().for_each(|moment| self.wakes.set(id, wake, moment));
        }
        for _ in 0..COMMITS_SAVED_PER_TICK {
            let Some((_, id)) = self.unsaved_commits.pop_front_if(|(due, _)| *due <= now) else {
                break;
            };
            self.slots.get_mut(&id).into_iter().for_each(|slot| slot.awaits_saving = false);
            self.touch(id).into_iter().for_each(|(group, _)| group.save_commit());
        }
    }

    /// Ends the turn, and returns the work that it leaves for the host.
    pub fn flush(&mut self) -> &mut Outbox {
        // Groups that waited for room in a window go first, or busy ones could starve them.
        while let Some((peer, id)) = self.context.links.next_with_room() {
            if let Some((group, context)) = self.touch(id) {
                group.on_room(context, peer);
            }
        }
        let context = &mut self.context;
        for id in self.touched.drain(..) {
            let Some(slot) = self.slots.get_mut(&id) else {
                continue;
            };
            slot.touched = false;
            slot.group.flush(context);
            if !slot.awaits_saving && slot.group.has_unsaved_commit() {
                slot.awaits_saving = true;
                self.unsaved_commits.push_back((context.now + COMMIT_SAVING_DELAY, id));
            }
            match slot.group.next_timer(context) {
                None => slot.group.shrink(),
                Some(due) if slot.timer.is_none_or(|timer| due < timer) => {
                    slot.timer = Some(due);
                    self.timers.push(Reverse((due, id)));
                }
                Some(_) => {}
            }
        }
        context.outbox.write_id = None;
        if !context.outbox.writes.is_empty() || !context.unsynced.messages.is_empty() {
            if self.unsynced.is_empty() {
                self.journal_moved = context.now;
            }
            self.unsynced.push_back((context.writing, std::mem::take(&mut context.unsynced)));
            context.outbox.write_id = Some(context.writing);
            context.writing.0 += 1;
        }
        &mut context.outbox
    }

    /// How many groups have had an input since the last flush, and so are due another.
    pub fn touched(&self) -> usize {
        self.touched.len()
    }

    /// Whether messages wait for the next flush.
    pub fn has_messages(&self) -> bool {
        !self.context.outbox.messages.is_empty()
    }

    /// This shard's bonds with each linked peer.
    pub fn digests(&self) -> impl Iterator<Item = (NodeId, Digest)> {
        self.context.links.digests()
    }

    /// How many timers are set. It falls to zero once every group has settled.
    pub fn timers(&self) -> usize {
        self.timers.len()
    }

    /// The groups that have a timer, some more than once. Every group that has not settled is one.
    pub fn timed(&self) -> impl Iterator<Item = PartitionId> {
        self.timers.iter().map(|&Reverse((_, id))| id)
    }

    /// The bytes of the entries held in memory.
    pub fn cached_bytes(&self) -> usize {
        self.context.cached_bytes
    }

    /// A replica's state.
    pub fn status(&self, id: PartitionId) -> Option<Status> {
        Some(self.slots.get(&id)?.group.status(&self.context))
    }

    fn set_journal_stalled(&mut self, stalled: bool) {
        if std::mem::replace(&mut self.context.journal_stalled, stalled) != stalled {
            self.visit_all(|group, context| {
                group.restart_role(context);
                true
            });
        }
    }

    fn touch(&mut self, id: PartitionId) -> Option<(&mut Group, &mut Context)> {
        let slot = self.slots.get_mut(&id)?;
        if !std::mem::replace(&mut slot.touched, true) {
            self.touched.push(id);
        }
        Some((&mut slot.group, &mut self.context))
    }

    /// For the rare events that concern every group. `visit` says whether it changed one.
    fn visit_all(&mut self, mut visit: impl FnMut(&mut Group, &mut Context) -> bool) {
        for (&id, slot) in &mut self.slots {
            if visit(&mut slot.group, &mut self.context)
                && !std::mem::replace(&mut slot.touched, true)
            {
                self.touched.push(id);
            }
        }
    }
}
