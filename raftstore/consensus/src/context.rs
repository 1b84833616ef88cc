//! What the groups of a shard share: the time, the links, the outbox and the next batch of writes.

use std::time::Duration;

use rustc_hash::FxHashSet;

use crate::links::Links;
use crate::{
    Event, Failure, Index, Instant, Losses, Message, NodeId, Outbox, PartitionId, Round, Settings,
    Ticket, Timestamp, WriteId,
};

/// What waits for one batch of writes to become durable.
#[derive(Debug, Default)]
pub(crate) struct Unsynced {
    /// Each group that wrote, with the end of its log at the time.
    pub(crate) logs: Vec<(PartitionId, Index)>,
    /// Votes and requests for votes.
    pub(crate) messages: Vec<(NodeId, Message)>,
}

#[derive(Debug)]
pub(crate) struct Context {
    pub(crate) node: NodeId,
    pub(crate) settings: Settings,
    pub(crate) now: Instant,
    pub(crate) wall_clock: Timestamp,
    pub(crate) links: Links,
    pub(crate) outbox: Outbox,
    /// The batch that the next flush ends.
    pub(crate) writing: WriteId,
    pub(crate) unsynced: Unsynced,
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
    pub(crate) campaigns_left: usize,
    /// How long a leader waits for another append to carry its commit index, before it sends that
    /// by itself.
    pub(crate) lull: Duration,
    last_round: Round,
    random: fastrand::Rng,
}

impl Context {
    pub(crate) fn new(node: NodeId, settings: Settings, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            node,
            settings,
            now: Instant::START,
            wall_clock: Timestamp::default(),
            links: Links::new(settings.window_bytes),
            outbox: Outbox::default(),
            writing: WriteId(1),
            unsynced: Unsynced::default(),
            synced: WriteId(0),
            cached_bytes: 0,
            journal_stalled: false,
            retiring: false,
            losses: Losses::default(),
            nodes: Vec::new(),
            missed_survivors: FxHashSet::default(),
            conflicts: FxHashSet::default(),
            campaigns_left: settings.campaigns_per_tick,
            lull: settings.lull(0),
            // An answer to a round from before a restart must not pass for the answer to a new one.
            last_round: Round(random.u64(..u64::MAX / 2)),
            random,
        }
    }

    pub(crate) fn send(&mut self, to: NodeId, message: Message) {
        if self.links.is_up(to) {
            self.outbox.messages.push((to, message));
        }
    }

    /// Sends `message`, maybe to this node itself, once everything written so far is durable.
    pub(crate) fn send_when_durable(&mut self, to: NodeId, message: Message) {
        self.unsynced.messages.push((to, message));
    }

    pub(crate) fn emit(&mut self, group: PartitionId, event: Event) {
        self.outbox.events.push((group, event));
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
        (self.settings.heartbeat * (1 << failures.min(16))).min(self.settings.election_timeout)
    }
}
