//! How other threads reach a worker, and what it shows them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use consensus::{Digest, Instant, LinkId, WriteId};
use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::Worker;
use crate::apply::Pool;
use crate::budget::Budget;
use crate::format::call::Call;
use crate::format::frame::Messages;
use crate::request::{Answer, Request};
use crate::transport::Permit;
use crate::{Config, Error, NodeId, PartitionId};

/// What a worker is given. The channel has no bound of its own, because each kind has one: requests
/// their budget, frames their permit, and the rest answer something that the worker began.
pub(crate) enum Input {
    Request(Request),
    /// They are all this worker's, unless the sender has another number of workers.
    Messages(Arrival, Arc<Messages>),
    Calls(Arrival, Vec<Call>),
    Answer(Answer),
    Synced(WriteId),
    Tick,
    /// Anything that is too rare to need a variant.
    Run(Box<dyn FnOnce(&mut Worker) + Send>),
}

/// How a frame came. Its permit is held until the last worker is done with it.
#[derive(Clone)]
pub(crate) struct Arrival {
    pub(crate) peer: NodeId,
    pub(crate) link: LinkId,
    pub(crate) _permit: Arc<Permit>,
}

/// How many replicas are running, and in what state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Census {
    pub(crate) partitions: usize,
    pub(crate) leading: usize,
    pub(crate) leaderless: usize,
    /// How often one has found a leader or lost it, since the start.
    pub(crate) leader_changes: u64,
    /// The size of their logs, as of the last tick.
    pub(crate) log_bytes: u64,
}

impl Census {
    /// A replica on `node` that had one leader now has another.
    pub(super) fn change(&mut self, node: NodeId, old: Option<NodeId>, new: Option<NodeId>) {
        self.leading =
            self.leading + usize::from(new == Some(node)) - usize::from(old == Some(node));
        self.leaderless = self.leaderless + usize::from(new.is_none()) - usize::from(old.is_none());
    }
}

pub(crate) struct Mailbox {
    pub(super) sender: Sender<Input>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) pool: Arc<Pool>,
    pub(super) tick_is_queued: AtomicBool,
    /// When the tick loop last found that the worker had taken its tick.
    pub(crate) last_alive: Mutex<Option<Instant>>,
    /// Its last turn was a tick that left it nothing to do.
    is_idle: AtomicBool,
    stir: Sender<()>,
    pub(super) census: Mutex<Census>,
    pub(super) digests: Mutex<Vec<(NodeId, Digest)>>,
}

impl Mailbox {
    pub(crate) fn send(&self, input: Input) {
        // A worker that has stopped drops its inputs, and so ends the calls in them.
        let _ = self.sender.send(input);
    }

    pub(crate) fn run(&self, work: impl FnOnce(&mut Worker) + Send + 'static) {
        self.send(Input::Run(Box::new(work)));
    }

    pub(super) fn set_idle(&self, is_idle: bool) {
        if self.is_idle.swap(is_idle, Relaxed) && !is_idle {
            // If the channel is full, the tick loop is about to look anyway.
            let _ = self.stir.try_send(());
        }
    }

    /// Sends a tick, unless the last is still queued. Returns whether it did.
    pub(crate) fn tick(&self) -> bool {
        let is_free = !self.tick_is_queued.swap(true, Relaxed);
        if is_free {
            self.send(Input::Tick);
        }
        is_free
    }
}

/// The mailboxes of all workers. A partition always belongs to the same one.
pub(crate) struct Mailboxes {
    all: Vec<Mailbox>,
    /// Tells the tick loop that a worker is no longer idle.
    pub(crate) stirred: Receiver<()>,
}

impl Mailboxes {
    pub(crate) fn new(config: &Config) -> (Arc<Self>, Vec<Receiver<Input>>) {
        let share = usize::try_from(config.request_bytes).unwrap_or(usize::MAX) / config.workers;
        let (stir, stirred) = crossbeam_channel::bounded(1);
        let mailbox = |_| {
            let (sender, inbox) = crossbeam_channel::unbounded();
            let mailbox = Mailbox {
                sender,
                budget: Budget::new(share),
                pool: Pool::new(),
                tick_is_queued: AtomicBool::new(false),
                last_alive: Mutex::new(None),
                is_idle: AtomicBool::new(false),
                stir: stir.clone(),
                census: Mutex::default(),
                digests: Mutex::default(),
            };
            (mailbox, inbox)
        };
        let (all, inboxes) = (0..config.workers).map(mailbox).unzip();
        (Arc::new(Self { all, stirred }), inboxes)
    }

    pub(crate) fn iter(&self) -> std::slice::Iter<'_, Mailbox> {
        self.all.iter()
    }

    pub(crate) fn are_idle(&self) -> bool {
        self.all.iter().all(|mailbox| mailbox.is_idle.load(Relaxed))
    }

    pub(super) fn lane(&self, lane: u8) -> &Mailbox {
        &self.all[usize::from(lane)]
    }

    pub(crate) fn of(&self, id: PartitionId) -> &Mailbox {
        &self.all[self.lane_of(id)]
    }

    /// Ids are scrambled first, or a worker could get just the partitions that one node leads.
    fn lane_of(&self, id: PartitionId) -> usize {
        let scrambled = id.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        ((scrambled * self.all.len() as u64) >> 32) as usize
    }

    /// The workers that have any of these partitions.
    pub(crate) fn of_any(&self, ids: &[PartitionId]) -> impl Iterator<Item = &Mailbox> {
        let lanes = ids.iter().fold(0_u32, |lanes, &id| lanes | 1 << self.lane_of(id));
        self.all
            .iter()
            .zip(0..)
            .filter_map(move |(mailbox, lane)| (lanes & 1 << lane != 0).then_some(mailbox))
    }

    /// Sorts calls by worker, keeping their order.
    pub(crate) fn split(&self, calls: Vec<Call>) -> impl Iterator<Item = (&Mailbox, Vec<Call>)> {
        let mut parts: Vec<Vec<Call>> = self.all.iter().map(|_| Vec::new()).collect();
        calls
            .into_iter()
            .for_each(|call| parts[self.lane_of(PartitionId(call.partition))].push(call));
        self.all.iter().zip(parts).filter(|(_, part)| !part.is_empty())
    }

    pub(crate) fn run_on_all(&self, work: impl FnOnce(&mut Worker) + Clone + Send + 'static) {
        self.all.iter().for_each(|mailbox| mailbox.run(work.clone()));
    }

    /// Stops the whole node for good.
    pub(crate) fn fail_node(&self, error: Error) {
        self.run_on_all(move |worker| worker.on_node_failure(error));
    }

    pub(crate) fn digest(&self, peer: NodeId) -> Digest {
        let of = |mailbox: &Mailbox| {
            mailbox.digests.lock().iter().find(|(node, _)| *node == peer).map(|(_, digest)| *digest)
        };
        self.all.iter().filter_map(of).fold(Digest::default(), |all, digest| all ^ digest)
    }

    pub(crate) fn census(&self) -> Census {
        self.all.iter().map(|mailbox| *mailbox.census.lock()).fold(Census::default(), |all, one| {
            Census {
                partitions: all.partitions + one.partitions,
                leading: all.leading + one.leading,
                leaderless: all.leaderless + one.leaderless,
                leader_changes: all.leader_changes + one.leader_changes,
                log_bytes: all.log_bytes + one.log_bytes,
            }
        })
    }
}
