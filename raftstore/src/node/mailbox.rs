//! The mailboxes through which other threads reach the workers, and the rule that assigns each
//! partition to a worker.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use consensus::host::Totals;
use consensus::{Digest, Instant, NodeId, PartitionId, WorkerId};
use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::Config;
use super::budget::Budget;
use super::input::{Control, Input};
use crate::api::Error;
use crate::format::call::Call;

/// The part of a worker that other threads can see: its input channel, its request budget, and the
/// figures that it publishes.
pub(crate) struct Mailbox {
    pub(crate) sender: Sender<Input>,
    pub(crate) budget: Arc<Budget>,
    /// Set when a tick is sent, and cleared when the worker takes it.
    pub(crate) tick_is_queued: AtomicBool,
    /// When the tick loop last found that the worker had taken its tick.
    pub(crate) last_alive: Mutex<Option<Instant>>,
    /// Whether the worker's last turn was only a tick, and left it nothing to do.
    is_idle: AtomicBool,
    wake_ticker: Sender<()>,
    /// The host's counts at the end of the worker's last turn.
    pub(crate) totals: Mutex<Totals>,
    /// A digest of the worker's bonds with each linked peer, as of its last tick. Heartbeats carry
    /// these.
    pub(crate) digests: Mutex<Vec<(NodeId, Digest)>>,
}

impl Mailbox {
    pub(crate) fn send(&self, input: Input) {
        // If the worker has stopped, the input is dropped, and that ends any call in it.
        let _ = self.sender.send(input);
    }

    pub(crate) fn tell(&self, control: Control) {
        self.send(Input::Control(control));
    }

    /// Records whether the worker is idle. When it stops being idle, this wakes the tick loop, which
    /// ticks less often on an idle node.
    pub(crate) fn set_idle(&self, is_idle: bool) {
        if self.is_idle.swap(is_idle, Relaxed) && !is_idle {
            // If the channel is full, a wake is already on its way.
            let _ = self.wake_ticker.try_send(());
        }
    }

    /// Sends a tick, unless the previous one is still queued. Returns whether it sent one.
    pub(crate) fn tick(&self) -> bool {
        let is_free = !self.tick_is_queued.swap(true, Relaxed);
        if is_free {
            self.send(Input::Tick);
        }
        is_free
    }
}

/// The mailboxes of all workers. While the node runs, a partition always belongs to the same worker.
pub(crate) struct Mailboxes {
    all: Vec<Mailbox>,
    /// Tells the tick loop that a worker is no longer idle.
    pub(crate) ticker_wakes: Receiver<()>,
}

impl Mailboxes {
    /// Makes a mailbox for each worker, and returns them with the receivers that the workers read.
    pub(crate) fn new(config: &Config) -> (Arc<Self>, Vec<Receiver<Input>>) {
        let share = usize::try_from(config.request_bytes).unwrap_or(usize::MAX) / config.workers;
        let (wake_ticker, ticker_wakes) = crossbeam_channel::bounded(1);
        let mailbox = |_| {
            let (sender, inbox) = crossbeam_channel::unbounded();
            let mailbox = Mailbox {
                sender,
                budget: Budget::new(share),
                tick_is_queued: AtomicBool::new(false),
                last_alive: Mutex::new(None),
                is_idle: AtomicBool::new(false),
                wake_ticker: wake_ticker.clone(),
                totals: Mutex::default(),
                digests: Mutex::default(),
            };
            (mailbox, inbox)
        };
        let (all, inboxes) = (0..config.workers).map(mailbox).unzip();
        (Arc::new(Self { all, ticker_wakes }), inboxes)
    }

    pub(crate) fn iter(&self) -> std::slice::Iter<'_, Mailbox> {
        self.all.iter()
    }

    pub(crate) fn are_idle(&self) -> bool {
        self.all.iter().all(|mailbox| mailbox.is_idle.load(Relaxed))
    }

    pub(crate) fn get(&self, worker: WorkerId) -> Option<&Mailbox> {
        self.all.get(usize::from(worker.0))
    }

    /// The mailbox of the worker that owns this partition.
    pub(crate) fn of(&self, id: PartitionId) -> &Mailbox {
        &self.all[self.position_of(id)]
    }

    /// The number of the worker that owns this partition. The id is hashed first. First leaders rotate
    /// by partition id, so a plain remainder could give one worker just the partitions that one node
    /// leads.
    pub(crate) fn position_of(&self, id: PartitionId) -> usize {
        let scrambled = id.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        ((scrambled * self.all.len() as u64) >> 32) as usize
    }

    /// The mailboxes of the workers that own any of these partitions.
    pub(crate) fn of_any(&self, ids: &[PartitionId]) -> impl Iterator<Item = &Mailbox> {
        let workers = ids.iter().fold(0_u32, |workers, &id| workers | 1 << self.position_of(id));
        self.all
            .iter()
            .zip(0..)
            .filter_map(move |(mailbox, worker)| (workers & 1 << worker != 0).then_some(mailbox))
    }

    /// Sorts calls by worker, keeping their order.
    pub(crate) fn split(&self, calls: Vec<Call>) -> impl Iterator<Item = (&Mailbox, Vec<Call>)> {
        let mut parts: Vec<Vec<Call>> = self.all.iter().map(|_| Vec::new()).collect();
        calls
            .into_iter()
            .for_each(|call| parts[self.position_of(PartitionId(call.partition))].push(call));
        self.all.iter().zip(parts).filter(|(_, part)| !part.is_empty())
    }

    pub(crate) fn tell_all(&self, control: impl Fn() -> Control) {
        self.all.iter().for_each(|mailbox| mailbox.tell(control()));
    }

    /// Stops the whole node for good.
    pub(crate) fn fail_node(&self, error: Error) {
        self.tell_all(|| Control::Fail(error.clone()));
    }

    /// The digest of the whole node's bonds with `peer`, combined from those of the workers.
    pub(crate) fn digest(&self, peer: NodeId) -> Digest {
        let of = |mailbox: &Mailbox| {
            mailbox.digests.lock().iter().find(|(node, _)| *node == peer).map(|(_, digest)| *digest)
        };
        self.all.iter().filter_map(of).fold(Digest::default(), |all, digest| all ^ digest)
    }

    /// Sums the workers' counts of replicas, log bytes and leader changes. The other fields stay zero.
    pub(crate) fn totals(&self) -> Totals {
        self.all.iter().map(|mailbox| *mailbox.totals.lock()).fold(Totals::default(), |all, one| {
            Totals {
                partitions: all.partitions + one.partitions,
                leading: all.leading + one.leading,
                leaderless: all.leaderless + one.leaderless,
                leader_changes: all.leader_changes + one.leader_changes,
                log_bytes: all.log_bytes + one.log_bytes,
                ..all
            }
        })
    }
}
