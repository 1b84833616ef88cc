//! What the groups of a shard share: the time, the links, the outbox and the batches of writes.
//!
//! A group has no other view of the world. It reads the time and draws random numbers from the
//! [`Context`], and every message, write and event goes out through it. So the same inputs and seed
//! always give the same outputs.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashSet;

use crate::awaited::AwaitedCommits;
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
    /// Each group that wrote in the batch, with the end of its log at the time.
    pub(crate) logs: Vec<(PartitionId, Index)>,
    /// Votes and requests for votes, which must not be sent before the term and the vote are
    /// durable.
    pub(crate) messages: Vec<(NodeId, Message)>,
    /// Each lane that wrote a block.
    pub(crate) lanes: Vec<LaneId>,
    /// The host waits for the batch, even if that holds nothing of the shard's.
    pub(crate) is_awaited: bool,
}

/// The part of a shard that is passed to each of its groups and lanes with every call.
#[derive(Debug)]
pub(crate) struct Context {
    pub(crate) node: NodeId,
    pub(crate) worker: WorkerId,
    pub(crate) settings: Settings,
    /// The monotonic time of the current turn.
    pub(crate) now: Instant,
    pub(crate) wall_clock: Timestamp,
    pub(crate) links: Links,
    pub(crate) outbox: Outbox,
    /// The batch that writes are being added to. The next flush ends it.
    pub(crate) writing: WriteId,
    /// What waits for the batch `writing`.
    pub(crate) unsynced: Unsynced,
    /// The earlier batches that are not yet durable, oldest first.
    pub(crate) syncing: VecDeque<(WriteId, Unsynced)>,
    /// For each peer shard, the bonds that leaders with reads want confirmed at the end of this
    /// turn.
    pub(crate) questions: BTreeMap<PeerShard, Vec<BondedFollower>>,
    /// The last batch known to be durable.
    pub(crate) synced: WriteId,
    /// The entry bytes in the caches of all groups.
    pub(crate) cached_bytes: usize,
    /// The journal has had work and finished none for a long time. Until it moves, no replica
    /// leads, follows or votes.
    pub(crate) journal_stalled: bool,
    /// The node is shutting down, so no replica seeks to lead.
    pub(crate) retiring: bool,
    pub(crate) losses: Losses,
    /// Every node that this one knows of, which a stranded replica must ask.
    pub(crate) nodes: Vec<NodeId>,
    /// The nodes that a stranded replica has reported as unreachable, so that each is reported
    /// once.
    pub(crate) missed_survivors: FxHashSet<NodeId>,
    /// Each group and node for which a conflict or a later membership has been reported, so that it
    /// is reported once.
    pub(crate) conflicts: FxHashSet<(PartitionId, NodeId)>,
    pub(crate) campaigns: Campaigns,
    pub(crate) awaited: AwaitedCommits,
    /// How long a leader waits for another append to carry its commit index, before it sends an
    /// empty one. See [`Settings::commit_notice_delay`].
    pub(crate) commit_notice_delay: Duration,
    /// What is added to a wait for a peer that may be very busy. See [`Settings::slack`].
    pub(crate) slack: Duration,
    /// The latest round of reads. All groups of the shard share the counter, so one number in a
    /// question covers them all.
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
            awaited: AwaitedCommits::default(),
            commit_notice_delay: settings.commit_notice_delay(0),
            slack: Duration::ZERO,
            // Rounds start at a random number, so that an answer from before a restart does not
            // pass for the answer to a later round.
            last_round: Round(random.u64(..u64::MAX / 2)),
            random,
        }
    }

    /// Queues a message for the node `to`, or drops it if there is no link.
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

    /// Sends each peer shard one question for all of this turn's reads. Every read of a round up to
    /// `last_round` has already arrived, so the answer is younger than all of them.
    pub(crate) fn ask_questions(&mut self) {
        while let Some((to, groups)) = self.questions.pop_first() {
            self.send_to_shard(to, ShardBody::Confirm(self.last_round, groups));
        }
    }

    pub(crate) fn write(&mut self, group: PartitionId, write: Write) {
        self.outbox.changes.push(Change::Group(group, write));
    }

    /// The list of what waits for the batch `id`, or `None` if that batch is already durable.
    pub(crate) fn waiting_for(&mut self, id: WriteId) -> Option<&mut Unsynced> {
        if id == self.writing {
            return Some(&mut self.unsynced);
        }
        let at = self.syncing.binary_search_by_key(&id, |(batch, _)| *batch).ok()?;
        Some(&mut self.syncing[at].1)
    }

    /// Sends `message` once the current batch of writes is durable. `to` may be this node itself.
    pub(crate) fn send_when_durable(&mut self, to: NodeId, message: Message) {
        self.unsynced.messages.push((to, message));
    }

    pub(crate) fn emit(&mut self, group: PartitionId, event: Event) {
        self.outbox.outputs.push(Output::Group(group, event));
    }

    /// Tells the host how the read, change or transfer with this ticket has ended.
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

    /// A random number, for the fingerprint of a lone founder.
    pub(crate) fn salt(&mut self) -> u64 {
        self.random.u64(..)
    }

    /// A random span from zero to `most`.
    pub(crate) fn jitter(&mut self, most: Duration) -> Duration {
        most.mul_f64(self.random.f64())
    }

    /// A random moment between `span` and one and a half times `span` from now.
    pub(crate) fn after_about(&mut self, span: Duration) -> Instant {
        self.now + span + self.jitter(span / 2)
    }

    /// The wait after `failures` tries in a row: it doubles from a heartbeat to an election timeout.
    pub(crate) fn backoff(&self, failures: u8) -> Duration {
        let Settings { heartbeat, election_timeout, .. } = self.settings;
        (heartbeat * (1 << failures.min(16))).min(election_timeout)
    }
}
