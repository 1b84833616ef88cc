//! A worker: one thread that owns a shard of the partitions, and takes no lock to run Raft on them.
//!
//! A turn drains whatever has queued, feeds it to the shard, and carries out the result as one frame
//! for each peer, one batch for the journal, and one wake-up for the apply pool. It never blocks.

mod compaction;
mod fetching;
mod forwarding;
mod hosting;
mod journal;
mod mailbox;
mod outbound;
mod routing;
mod serving;
mod snapshots;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use consensus::{
    Entry, Event, Instant, Message, Outbox, PREFETCH_BATCH, Shard, Ticket, Timestamp, View,
    prefetch,
};
use crossbeam_channel::Receiver;
use metrics::{Counter, counter};
use rustc_hash::FxHashMap;

use crate::apply::Task;
use crate::node::Node;
use crate::replica::Replica;
use crate::request::Responder;
use crate::transport::Link;
use crate::{Error, Index, NodeId, PartitionId, Term};
use compaction::{Compactor, LogBudget};
use fetching::Fetches;
pub(crate) use hosting::Ending;
use hosting::Lifecycle;
use journal::Journal;
use mailbox::Census;
pub(crate) use mailbox::{Delivery, Input, Mailbox, Mailboxes};
use outbound::Outbound;
use routing::Router;
use serving::Awaited;

/// The most inputs in one turn, so that what the first of them caused is not held up for long.
const INPUTS_PER_TURN: usize = 4096;

/// What a worker keeps of a replica besides its Raft state.
struct Hosted {
    replica: Arc<Replica>,
    leader: Option<NodeId>,
    term: Term,
    /// The callers of proposals that have not been handed to apply, in order of index.
    waiters: VecDeque<(Index, Responder)>,
    compactor: Compactor,
    /// It has closed in this turn, and stays only for the last writes and events.
    is_leaving: bool,
}

impl Hosted {
    fn prefetch(&self) {
        prefetch::<Replica>(&self.replica);
        self.waiters.front().into_iter().for_each(prefetch);
    }
}

struct Counters {
    proposals: Counter,
    entries_committed: Counter,
    leader_changes: Counter,
    snapshots_taken: Counter,
    snapshots_installed: Counter,
}

pub(crate) struct Worker {
    node: Arc<Node>,
    lane: u8,
    now: Instant,
    wall_clock: Timestamp,
    shard: Shard,
    spare: Outbox,
    hosted: FxHashMap<PartitionId, Box<Hosted>>,
    census: Census,
    outbound: Outbound,
    journal: Journal,
    router: Router,
    /// What the shard's tickets stand for.
    awaited: FxHashMap<Ticket, Awaited>,
    last_ticket: Ticket,
    fetches: Fetches,
    log_budget: LogBudget,
    lifecycle: Lifecycle,
    counters: Counters,
    exiting: bool,
}

impl Worker {
    pub(crate) fn new(node: Arc<Node>, lane: u8) -> Self {
        Self {
            lane,
            now: node.peers.now(),
            wall_clock: Timestamp(0),
            shard: Shard::new(node.id(), node.config.consensus(), fastrand::u64(..)),
            spare: Outbox::default(),
            hosted: FxHashMap::default(),
            census: Census::default(),
            outbound: Outbound::new(lane),
            journal: Journal::new(
                node.wal.clone(),
                node.peers.mailboxes.lane(lane).sender.clone(),
            ),
            router: Router::default(),
            awaited: FxHashMap::default(),
            last_ticket: Ticket(0),
            fetches: Fetches::default(),
            log_budget: LogBudget::default(),
            lifecycle: Lifecycle::default(),
            counters: Counters {
                proposals: counter!("raftstore_proposals_total"),
                entries_committed: counter!("raftstore_entries_committed_total"),
                leader_changes: counter!("raftstore_leader_changes_total"),
                snapshots_taken: counter!("raftstore_snapshots_taken_total"),
                snapshots_installed: counter!("raftstore_snapshots_installed_total"),
            },
            exiting: false,
            node,
        }
    }

    pub(crate) fn run(mut self, inbox: &Receiver<Input>) {
        self.mailbox().pool.add_thread();
        // A panic here is a broken invariant of Raft's. The node must not go on as if it were whole.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.take_turns(inbox))) {
            self.node.fail(Error::failed("a worker panicked"));
            self.node
                .peers
                .mailboxes
                .fail_node(Error::failed("a worker panicked"));
            resume_unwind(panic);
        }
    }

    pub(crate) fn exit(&mut self) {
        self.exiting = true;
    }

    fn take_turns(&mut self, inbox: &Receiver<Input>) {
        let mut inputs = Vec::new();
        while !self.exiting
            && let Ok(first) = inbox.recv()
        {
            self.now = self.node.peers.now();
            let since_epoch = SystemTime::now()
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default();
            self.wall_clock = Timestamp(since_epoch.as_millis() as u64);
            self.shard.advance(self.now);
            let is_tick = matches!(first, Input::Tick) && inbox.is_empty();
            let mut queued = std::iter::once(first).chain(inbox.try_iter().take(INPUTS_PER_TURN));
            loop {
                inputs.extend(queued.by_ref().take(PREFETCH_BATCH));
                let is_last = inputs.len() < PREFETCH_BATCH;
                let requested = || inputs.iter().filter_map(Input::requested_partition);
                self.shard.prefetch(requested());
                self.prefetch(requested());
                inputs.drain(..).for_each(|input| self.handle(input));
                if is_last {
                    break;
                }
            }
            self.end_turn();
            let is_idle = is_tick
                && self.shard.timers() == 0
                && self.router.is_idle()
                && self.mailbox().pool.is_idle();
            self.mailbox().set_idle(is_idle);
        }
    }

    fn handle(&mut self, input: Input) {
        match input {
            Input::Request(request) => self.route(request),
            Input::Messages(delivery) if self.outbound.is_current(delivery.peer, delivery.link) => {
                self.on_messages(delivery.peer, delivery.items);
            }
            Input::Calls(delivery) if self.outbound.is_current(delivery.peer, delivery.link) => {
                delivery
                    .items
                    .into_iter()
                    .for_each(|call| self.on_call(delivery.peer, delivery.link, call));
            }
            Input::Answer(answer) => self.send_answer(answer),
            Input::Messages(_) | Input::Calls(_) => {}
            Input::Synced(id) => self.shard.synced(id),
            Input::Tick => self.tick(),
            Input::Run(work) => work(self),
        }
    }

    fn on_messages(&mut self, peer: NodeId, mut messages: Vec<Message>) {
        if self.node.wal.is_full() {
            // What is left of the journal is for votes, compaction and the reserved partitions.
            // The leader sends the commands again.
            let is_reserved = |id| {
                self.hosted
                    .get(&id)
                    .is_some_and(|hosted| hosted.replica.account.reserved)
            };
            messages.retain(|message| {
                !message.body.has_commands() || is_reserved(message.header.group)
            });
        }
        let mut messages = messages.into_iter();
        while messages.len() > 0 {
            let next = messages.as_slice().iter().take(PREFETCH_BATCH);
            self.shard
                .prefetch(next.map(|message| message.header.group));
            messages
                .by_ref()
                .take(PREFETCH_BATCH)
                .for_each(|message| self.shard.receive(peer, message));
        }
    }

    fn on_events(&mut self, events: &mut Vec<(PartitionId, Event)>) {
        let mut events = events.drain(..);
        while events.len() > 0 {
            let next = events
                .as_slice()
                .iter()
                .take(PREFETCH_BATCH)
                .map(|(id, _)| *id);
            self.prefetch(next.clone());
            next.filter_map(|id| self.hosted.get(&id))
                .for_each(|hosted| hosted.prefetch());
            events
                .by_ref()
                .take(PREFETCH_BATCH)
                .for_each(|(id, event)| self.on_event(id, event));
        }
    }

    fn prefetch(&self, ids: impl Iterator<Item = PartitionId>) {
        ids.filter_map(|id| self.hosted.get(&id))
            .for_each(|hosted| prefetch::<Hosted>(hosted));
    }

    fn tick(&mut self) {
        self.mailbox().tick_is_queued.store(false, Relaxed);
        *self.mailbox().digests.lock() = self.shard.digests().collect();
        self.shard.tick();
        self.retry_all_parked();
        self.keep_log_in_budget();
        self.fetches.tick();
    }

    pub(crate) fn link_up(&mut self, link: Link) {
        self.shard.link_up(link.peer());
        self.outbound.insert(link);
        self.bear_founders();
    }

    pub(crate) fn link_down(&mut self, peer: NodeId, heard: Instant) {
        self.shard.link_down(peer, heard);
        self.outbound.remove(peer);
        self.give_up_forwarded(peer);
    }

    /// Carries out all that the turn's inputs have led to, and whatever that leads to in turn.
    fn end_turn(&mut self) {
        loop {
            let closing = std::mem::take(&mut self.lifecycle.closing);
            // Events feed the shard again, so it is given the spare outbox meanwhile.
            let mut outbox = std::mem::replace(self.shard.flush(), std::mem::take(&mut self.spare));
            outbox
                .messages
                .drain(..)
                .for_each(|(to, message)| self.outbound.message(to, message));
            // Followers can start on their copies while this node's is being encoded and synced.
            self.outbound.flush();
            outbox
                .writes
                .drain(..)
                .for_each(|(id, write)| self.write(id, write));
            self.on_events(&mut outbox.events);
            closing
                .into_iter()
                .for_each(|closing| self.finish_closing(closing));
            self.journal.submit(outbox.write_id.take());
            self.spare = outbox;
            if !self.shard.needs_flush() && self.lifecycle.closing.is_empty() {
                break;
            }
        }
        self.outbound.flush();
        self.start_fetches();
        self.mailbox().pool.wake();
        *self.mailbox().census.lock() = self.census;
        self.lifecycle.end_turn();
    }

    fn on_event(&mut self, id: PartitionId, event: Event) {
        match event {
            Event::Apply {
                first,
                entries,
                committed,
            } => self.on_apply(id, first, entries, committed),
            Event::Restore(index) => self.on_restore(id, index),
            Event::Fetch(fetch) => self.queue_fetch(id, fetch),
            Event::SendSnapshot(to, header) => self.on_snapshot_needed(id, to, header),
            Event::View(view) => self.on_view(id, view),
            Event::Deposed(committed) => {
                if let Some(hosted) = self.hosted.get_mut(&id) {
                    hosted.waiters.retain(|(index, _)| *index <= committed);
                }
            }
            Event::Finished(ticket, result) => self.on_finished(ticket, result),
            Event::Removed => self.close(id, Ending::Delete, None),
        }
    }

    fn on_apply(&mut self, id: PartitionId, first: Index, entries: Vec<Entry>, committed: Index) {
        let Some(hosted) = self.hosted.get_mut(&id) else {
            return;
        };
        hosted.replica.committed.set(committed);
        if entries.is_empty() {
            return;
        }
        self.counters
            .entries_committed
            .increment(entries.len() as u64);
        let last = first + (entries.len() as u64 - 1);
        let bytes = entries.iter().map(Entry::weight).sum();
        let waiters =
            std::iter::from_fn(|| hosted.waiters.pop_front_if(|(index, _)| *index <= last));
        if hosted
            .replica
            .enqueue_entries(first, entries, bytes, waiters)
        {
            self.shard.pause_apply(id, true);
        }
        if hosted.waiters.is_empty() {
            hosted.waiters = VecDeque::new();
        }
        if hosted.compactor.grow(last, bytes, &mut self.log_budget) {
            self.on_log_grown(id);
        }
    }

    /// The state machine has caught up with its backlog, has stalled, or has recovered.
    pub(crate) fn on_apply_news(&mut self, id: PartitionId) {
        if let Some(hosted) = self.hosted.get_mut(&id) {
            let queue = hosted.replica.queue.lock();
            let (paused, stalled) = (queue.paused, queue.stalled);
            drop(queue);
            if stalled {
                hosted.waiters.clear();
            }
            self.shard.pause_apply(id, paused);
            self.shard.set_stalled(id, stalled);
        }
    }

    fn on_view(&mut self, id: PartitionId, view: View) {
        let Some(hosted) = self.hosted.get_mut(&id) else {
            return;
        };
        let (leader, term) = (view.leader, view.term);
        *hosted.replica.view.lock() = view;
        let is_news = leader != hosted.leader || (leader.is_some() && term != hosted.term);
        self.census.change(self.node.id(), hosted.leader, leader);
        (hosted.leader, hosted.term) = (leader, term);
        if is_news {
            self.counters
                .leader_changes
                .increment(u64::from(leader.is_some()));
            hosted.replica.enqueue(Task::Leader(leader, term));
            self.node.publish(crate::Event::Leader {
                partition: id,
                leader,
                term,
            });
            self.retry_parked(id);
        }
    }

    fn next_ticket(&mut self) -> Ticket {
        self.last_ticket.0 += 1;
        self.last_ticket
    }

    fn mailbox(&self) -> &Mailbox {
        self.node.peers.mailboxes.lane(self.lane)
    }
}
