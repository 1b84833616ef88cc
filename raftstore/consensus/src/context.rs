//! What the groups of a shard share: the time, the links, the outbox and the next batch of writes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashSet;

use crate::campaigns::Campaigns;
use crate::links::Links;
use crate::output::{Event, Outbox, Output};
use crate::{
    BondedFollower, Change, Failure, Index, Instant, LaneId, Losses, Message, NodeId, Packet,
    PartitionId, Round, Settings, ShardBody, ShardMessage, Ticket, Timestamp, WorkerId, Write,
    WriteId,
};

/// A shard on another node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PeerShard {
    pub(crate) node: NodeId,
    pub(crate) worker: WorkerId,
}

/// What waits for one batch of writes to become durable.
#[derive(Debug, Default)]
pub(crate) struct Unsynced {
    /// Each group that wrote, with the end of its log at the time.
    pub(crate) logs: Vec<(PartitionId, Index)>,
    /// Votes and requests for votes.
    pub(crate) messages: Vec<(NodeId, Message)>,
    /// Each lane that wrote a block.
    pub(crate) lanes: Vec<LaneId>,
    /// The host waits for the batch, even if that holds nothing of the shard's.
    pub(crate) is_awaited: bool,
}

#[derive(Debug)]
pub(crate) struct Context {
    pub(crate) node: NodeId,
    pub(crate) worker: WorkerId,
    pub(crate) settings: Settings,
    pub(crate) now: Instant,
    pub(crate) wall_clock: Timestamp,
    pub(crate) links: Links,
    pub(crate) outbox: Outbox,
    /// The batch that the next flush ends.
    pub(crate) writing: WriteId,
    pub(crate) unsynced: Unsynced,
    /// The earlier batches that are not yet durable, oldest first.
    pub(crate) syncing: VecDeque<(WriteId, Unsynced)>,
    /// What the leaders with reads want to ask each shard at the end of this turn.
    pub(crate) questions: BTreeMap<PeerShard, Vec<BondedFollower>>,
    /// The last batch known to be durable.
    pub(crate) synced: WriteId,
    /// The entry bytes in the caches of all groups.
    pub(crate) cached_bytes: usize,
    /// The journal has work and finishes none, so no replica takes part in anything.
    pub(crate) journal_stalled: bool,
    /// The node is shutting down, so no replica seeks to lead.
    pub(crate) retiring: bool,
    pub(crate) losses: Losses,
    /// Every node that this one knows of, which a stranded replica must ask.
    pub(crate) nodes: Vec<NodeId>,
    /// The survivors that have been reported as missing.
    pub(crate) missed_survivors: FxHashSet<NodeId>,
    /// The nodes that each group has been reported to disagree with.
    pub(crate) conflicts: FxHashSet<(PartitionId, NodeId)>,
    pub(crate) campaigns: Campaigns,
    /// How long a leader waits for another append to carry its commit index, before it sends that
    /// by itself.
    pub(crate) lull: Duration,
    /// What is added to a wait for a peer that may be very busy. See [`Settings::slack`].
    pub(crate) slack: Duration,
    last_round: Round,
    random: fastrand::Rng,
}

impl Context {
    pub(crate) fn new(node: NodeId, worker: WorkerId, settings: Settings, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            node,
            worker,
            settings,
            now: Instant::START,
            wall_clock: Timestamp::default(),
            links: Links::new(settings.window_bytes),
            outbox: Outbox::default(),
            writing: WriteId(1),
            unsynced: Unsynced::default(),
            syncing: VecDeque::new(),
            questions: BTreeMap::new(),
            synced: WriteId(0),
            cached_bytes: 0,
            journal_stalled: false,
            retiring: false,
            losses: Losses::default(),
            nodes: Vec::new(),
            missed_survivors: FxHashSet::default(),
            conflicts: FxHashSet::default(),
            campaigns: Campaigns::new(&settings),
            lull: settings.lull(0),
            slack: Duration::ZERO,
            // An answer to a round from before a restart must not pass for the answer to a new one.
            last_round: Round(random.u64(..u64::MAX / 2)),
            random,
        }
    }

    pub(crate) fn send(&mut self, to: NodeId, message: Message) {
        if self.links.is_up(to) {
            self.outbox.packets.push((to, Packet::Group(message)));
        }
    }

    pub(crate) fn send_to_shard(&mut self, to: PeerShard, body: ShardBody) {
        if self.links.is_up(to.node) {
            let message = ShardMessage { from: self.worker, to: to.worker, body };
            self.outbox.packets.push((to.node, Packet::Shard(message)));
        }
    }

    /// Sends each shard one question for all of this turn's reads. Every read of a round up to the
    /// last has arrived by now, so the answer is younger than all of them.
    pub(crate) fn ask_questions(&mut self) {
        while let Some((to, groups)) = self.questions.pop_first() {
            self.send_to_shard(to, ShardBody::Confirm(self.last_round, groups));
        }
    }

    pub(crate) fn write(&mut self, group: PartitionId, write: Write) {
        self.outbox.changes.push(Change::Group(group, write));
    }

    /// What waits for the batch `id`, unless that is durable.
    pub(crate) fn waiting_for(&mut self, id: WriteId) -> Option<&mut Unsynced> {
        if id == self.writing {
            return Some(&mut self.unsynced);
        }
        let at = self.syncing.binary_search_by_key(&id, |(batch, _)| *batch).ok()?;
        Some(&mut self.syncing[at].1)
    }

    /// Sends `message`, maybe to this node itself, once everything written so far is durable.
    pub(crate) fn send_when_durable(&mut self, to: NodeId, message: Message) {
        self.unsynced.messages.push((to, message));
    }

    pub(crate) fn emit(&mut self, group: PartitionId, event: Event) {
        self.outbox.outputs.push(Output::Group(group, event));
    }

    pub(crate) fn finish(
        &mut self,
        group: PartitionId,
        ticket: Ticket,
        result: Result<(), Failure>,
    ) {
        self.emit(group, Event::Finished(ticket, result));
    }

    pub(crate) fn next_round(&mut self) -> Round {
        self.last_round.0 += 1;
        self.last_round
    }

    pub(crate) fn salt(&mut self) -> u64 {
        self.random.u64(..)
    }

    /// A random span from zero to `most`.
    pub(crate) fn jitter(&mut self, most: Duration) -> Duration {
        most.mul_f64(self.random.f64())
    }

    /// A moment between `span` and one and a half times `span` from now.
    pub(crate) fn after_about(&mut self, span: Duration) -> Instant {
        self.now + span + self.jitter(span / 2)
    }

    /// The wait after `failures` tries in a row: it doubles from a heartbeat to an election timeout.
    pub(crate) fn backoff(&self, failures: u8) -> Duration {
        let Settings { heartbeat, election_timeout, .. } = self.settings;
        (heartbeat * (1 << failures.min(16))).min(election_timeout)
    }
}
