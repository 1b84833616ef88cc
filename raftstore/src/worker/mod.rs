//! A worker: one thread that owns a shard of the partitions, and takes no lock to run Raft on them.
//!
//! A turn drains whatever has queued, feeds it to the shard, and carries out the result as one frame
//! for each peer, one batch for the journal, and one wake-up for the apply pool. It never blocks.

mod compaction;
mod events;
mod fetching;
mod forwarding;
mod history;
mod hosting;
mod journal;
mod lags;
mod mailbox;
mod outbound;
mod routing;
mod serving;
mod snapshots;
mod timing;
mod turn;
mod warm;

use std::collections::{BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use consensus::{Instant, Outbox, Shard, Ticket, Timestamp};
use crossbeam_channel::Receiver;
use metrics::{Counter, counter};
use rustc_hash::FxHashMap;

use crate::node::Node;
use crate::replica::Replica;
use crate::request::{Request, Responder};
use crate::transport::Link;
use crate::{Error, Index, NodeId, PartitionId, Term};
use compaction::{Compactor, LogBudget};
use fetching::Fetches;
pub(crate) use hosting::Ending;
use hosting::Lifecycle;
use journal::Journal;
pub(crate) use lags::gather_lags;
pub(crate) use mailbox::{Arrival, Census, Input, Mailbox, Mailboxes};
use outbound::Outbound;
use routing::Router;
use serving::Awaited;
use timing::Timing;
use warm::Warm;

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
    /// It is in [`Warm`].
    is_warm: bool,
}

struct Counters {
    proposals: Counter,
    entries_committed: Counter,
    leader_changes: Counter,
    elections_won: Counter,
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
    /// The requests of this turn that have not been routed yet.
    requests: Vec<Request>,
    hosted: FxHashMap<PartitionId, Box<Hosted>>,
    census: Census,
    warm: Warm,
    outbound: Outbound,
    /// Those that are linked, and short of room.
    full_peers: BTreeSet<NodeId>,
    journal: Journal,
    router: Router,
    /// What the shard's tickets stand for.
    awaited: FxHashMap<Ticket, Awaited>,
    last_ticket: Ticket,
    fetches: Fetches,
    log_budget: LogBudget,
    lifecycle: Lifecycle,
    counters: Counters,
    timing: Timing,
    exiting: bool,
}

impl Worker {
    pub(crate) fn new(node: Arc<Node>, lane: u8) -> Self {
        Self {
            lane,
            now: node.peers.now(),
            wall_clock: Timestamp(0),
            shard: Shard::new(node.id(), node.config.consensus(), fastrand::u64(..))
                .without(node.identity.losses()),
            spare: Outbox::default(),
            requests: Vec::new(),
            hosted: FxHashMap::default(),
            census: Census::default(),
            warm: Warm::default(),
            outbound: Outbound::new(lane),
            full_peers: BTreeSet::new(),
            journal: Journal::new(node.wal.clone(), node.peers.mailboxes.lane(lane).sender.clone()),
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
                elections_won: counter!("raftstore_elections_won_total"),
                snapshots_taken: counter!("raftstore_snapshots_taken_total"),
                snapshots_installed: counter!("raftstore_snapshots_installed_total"),
            },
            timing: Timing::new(),
            exiting: false,
            node,
        }
    }

    pub(crate) fn run(mut self, inbox: &Receiver<Input>) {
        self.mailbox().pool.add_thread();
        // A panic here is a broken invariant of Raft's. The node must not go on as if it were whole.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.take_turns(inbox))) {
            self.node.fail(Error::failed("a worker panicked"));
            self.node.peers.mailboxes.fail_node(Error::failed("a worker panicked"));
            resume_unwind(panic);
        }
    }

    pub(crate) fn exit(&mut self) {
        self.exiting = true;
    }

    fn tick(&mut self) {
        self.mailbox().tick_is_queued.store(false, Relaxed);
        *self.mailbox().digests.lock() = self.shard.digests().collect();
        self.bear_founders();
        self.shard.tick();
        self.retry_all_parked();
        self.keep_log_in_budget();
        self.census.log_bytes = self.log_budget.bytes;
        self.fetches.tick();
        self.warm.sweep(self.now, &mut self.hosted);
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

    pub(crate) fn set_full_peers(&mut self, peers: BTreeSet<NodeId>) {
        self.full_peers = peers;
    }

    fn next_ticket(&mut self) -> Ticket {
        self.last_ticket.0 += 1;
        self.last_ticket
    }

    fn mailbox(&self) -> &Mailbox {
        self.node.peers.mailboxes.lane(self.lane)
    }
}
