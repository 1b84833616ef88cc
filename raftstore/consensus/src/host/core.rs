//! The state that all parts of a host work on: the shard, the table of replicas, and the effects so
//! far.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use super::compactor::Compactor;
use super::{Effect, Effects, LeaderHint, Refusal, Task};
use crate::shard::Shard;
use crate::{CallerId, NodeId, PartitionId, Slot, Term, WriteId};

/// What a host keeps of a replica besides its Raft state.
#[derive(Debug)]
pub(super) struct Replica<S> {
    pub(super) compactor: Compactor<S>,
    pub(super) id: PartitionId,
    pub(super) leader: Option<NodeId>,
    pub(super) term: Term,
    /// Picks the commands that are taken on a full disk; `None` for a reserved replica, which takes all.
    pub(super) frees_space: Option<fn(&[u8]) -> bool>,
    /// The replica has begun to close, and stays only for its last writes and events.
    pub(super) is_leaving: bool,
}

impl<S> Replica<S> {
    pub(super) fn is_reserved(&self) -> bool {
        self.frees_space.is_none()
    }

    /// Whether a command has to wait while the disk is full.
    pub(super) fn needs_room(&self, command: &[u8]) -> bool {
        // The runtime's own entries have no data. Without them, a session could not send a deletion.
        !command.is_empty() && self.frees_space.is_some_and(|frees_space| !frees_space(command))
    }
}

/// The replicas, by slot. The shard knows each partition's slot.
#[derive(Debug)]
pub(super) struct Replicas<S> {
    by_slot: Vec<Option<Replica<S>>>,
    vacant: Vec<Slot>,
    /// The slots whose replicas have closed. They are not used again until the runtime has been told.
    closed: Vec<Slot>,
}

impl<S> Replicas<S> {
    /// Takes a free slot, which stays taken until an [`Effect::Closed`] names it.
    pub(super) fn reserve(&mut self) -> Slot {
        self.vacant.pop().unwrap_or_else(|| {
            self.by_slot.push(None);
            Slot(self.by_slot.len() as u32 - 1)
        })
    }

    pub(super) fn insert(&mut self, replica: Replica<S>) -> Slot {
        let slot = self.reserve();

        self.by_slot[slot.index()] = Some(replica);
        slot
    }

    /// Takes the replica out, if there is one. Its slot stays taken.
    pub(super) fn remove(&mut self, slot: Slot) -> Option<Replica<S>> {
        self.by_slot[slot.index()].take()
    }

    /// Makes the slots of closed replicas free. Call it only as the runtime is given the effects that
    /// close them, so that the runtime never sees two replicas in one slot.
    pub(super) fn free_closed(&mut self) {
        self.vacant.append(&mut self.closed);
    }

    pub(super) fn prefetch(&self, slot: Slot) {
        crate::prefetch(&self.by_slot[slot.index()]);
    }

    pub(super) fn at(&mut self, slot: Slot) -> Option<&mut Replica<S>> {
        self.by_slot[slot.index()].as_mut()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Slot, &Replica<S>)> {
        let slots = self.by_slot.iter().zip(0..);
        slots.filter_map(|(replica, slot)| Some((Slot(slot), replica.as_ref()?)))
    }
}

impl<S> Index<Slot> for Replicas<S> {
    type Output = Replica<S>;

    fn index(&self, slot: Slot) -> &Replica<S> {
        self.by_slot[slot.index()].as_ref().expect("the slot has a replica")
    }
}

impl<S> IndexMut<Slot> for Replicas<S> {
    fn index_mut(&mut self, slot: Slot) -> &mut Replica<S> {
        self.at(slot).expect("the slot has a replica")
    }
}

/// A host's counters. The first four describe the present, and the rest only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Replicas that are running.
    pub partitions: usize,
    /// Replicas that lead.
    pub leading: usize,
    /// Replicas that know no leader.
    pub leaderless: usize,
    /// The estimated size of all replicas' logs.
    pub log_bytes: u64,
    /// How often a replica has found a leader or lost it.
    pub leader_changes: u64,
    /// How often a replica has found a leader.
    pub leaders_found: u64,
    /// How often a replica here has become the leader.
    pub elections_won: u64,
    /// Commands appended as a leader.
    pub proposals: u64,
    /// Entries handed to state machines.
    pub entries_committed: u64,
    /// Snapshots made here.
    pub snapshots_taken: u64,
    /// Snapshots received from a leader.
    pub snapshots_installed: u64,
}

impl Totals {
    /// Updates `leading` and `leaderless` for a replica on `node` whose leader has changed.
    pub(super) fn change_leader(&mut self, node: NodeId, old: Option<NodeId>, new: Option<NodeId>) {
        self.leading =
            self.leading + usize::from(new == Some(node)) - usize::from(old == Some(node));
        self.leaderless = self.leaderless + usize::from(new.is_none()) - usize::from(old.is_none());
    }
}

/// What the router, compaction and the lifecycle share. Each holds only its own state, and borrows
/// this.
#[derive(Debug)]
pub(super) struct Core<S> {
    pub(super) shard: Shard,
    pub(super) replicas: Replicas<S>,
    pub(super) effects: Effects<S>,
    pub(super) totals: Totals,
    /// Effects that wait for a batch to be durable, oldest first.
    pub(super) deferred: VecDeque<(WriteId, Effect<S>)>,
    /// The whole node has stopped or failed.
    pub(super) has_stopped: bool,
}

impl<S> Core<S> {
    pub(super) fn new(shard: Shard) -> Self {
        Self {
            shard,
            replicas: Replicas { by_slot: Vec::new(), vacant: Vec::new(), closed: Vec::new() },
            effects: Effects::default(),
            totals: Totals::default(),
            deferred: VecDeque::new(),
            has_stopped: false,
        }
    }

    pub(super) fn replica(&self, id: PartitionId) -> Option<&Replica<S>> {
        self.shard.slot(id).map(|slot| &self.replicas[slot])
    }

    /// The slot of a replica that has not begun to close.
    pub(super) fn running(&self, id: PartitionId) -> Option<Slot> {
        self.shard.slot(id).filter(|slot| !self.replicas[*slot].is_leaving)
    }

    pub(super) fn emit(&mut self, effect: Effect<S>) {
        if let Effect::Closed { slot, .. } = effect {
            self.replicas.closed.push(slot);
        }
        self.effects.others.push(effect);
    }

    /// Emits `effect` once all that is written in this turn is durable.
    pub(super) fn after_sync(&mut self, effect: Effect<S>) {
        self.deferred.push_back((self.shard.await_batch(), effect));
    }

    pub(super) fn task(&mut self, slot: Slot, task: Task<S>) {
        self.emit(Effect::Task(slot, task));
    }

    pub(super) fn refuse(&mut self, caller: CallerId, refusal: Refusal) {
        self.emit(Effect::Answer(caller, Err(refusal)));
    }

    pub(super) fn leader_hint(&self, id: PartitionId) -> LeaderHint {
        match self.replica(id).map(|replica| (replica.leader, replica.term)) {
            None => LeaderHint::NoReplica,
            Some((None, _)) => LeaderHint::NoLeader,
            Some((Some(leader), term)) => LeaderHint::Leader(leader, term),
        }
    }
}
