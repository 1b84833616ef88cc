//! The blocks that one end of a lane holds. A follower keeps a block until it has released it. A leader
//! keeps it until every follower has acknowledged it and has been sent a watermark for it.
//!
//! Each run points to the previous run of its group. So the runs of one group can be found without a
//! scan of the blocks, when that group is asked about or leaves the lane.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Block, Run};
use crate::context::Context;
use crate::output::Output;
use crate::{CallerId, Change, LaneId, Release, RunId, Slot, WriteId};

/// What happens to a run when its block is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RunState {
    /// The run goes to the state machine, and its group is not told.
    Plain,
    /// The run's group is visited first, because it has earlier entries of its own to hand to the state
    /// machine, or a read that waits for entries.
    Watched,
    /// The run is skipped, because it was refused or its group has left the lane.
    Void,
}

/// What a lane knows of a run, besides what the block says.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark {
    /// The group's run before this one, or 0 if the group joined the lane with this one.
    pub(super) previous: RunId,
    pub(super) slot: Slot,
    pub(super) state: RunState,
}

/// A block in a backlog.
#[derive(Debug)]
pub(super) struct Held {
    /// The last run of the previous block. This block's runs are numbered from the next one.
    pub(super) start: RunId,
    /// The batch that makes the block durable, or 0 if none of its runs is written.
    pub(super) write: WriteId,
    pub(super) block: Arc<Block>,
    /// A mark for each run.
    pub(super) marks: Vec<Mark>,
    /// The caller of each command. Only a leader has them, and only until the block is released.
    pub(super) callers: Vec<CallerId>,
}

impl Held {
    /// The block's last run.
    pub(super) fn end(&self) -> RunId {
        RunId(self.start.0 + self.marks.len() as u64)
    }
}

/// Where a run is in a backlog: which block holds it, and at what position among that block's runs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) id: RunId,
    pub(super) block: usize,
    pub(super) position: usize,
}

/// The blocks of one end of a lane, oldest first, and how far that end has come with them.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    pub(super) blocks: VecDeque<Held>,
    /// The last run that has been added.
    pub(super) end: RunId,
    /// The last run that is durable on this node.
    pub(super) durable: RunId,
    /// The last run that has been released.
    pub(super) released: RunId,
}

impl Backlog {
    /// Adds a block, and has the host write all its runs that are not void. A refused run is never
    /// written: it failed the log check, and a replay of the journal would add it to the log
    /// regardless.
    pub(super) fn push(
        &mut self,
        context: &mut Context,
        lane: LaneId,
        block: Arc<Block>,
        marks: Vec<Mark>,
        callers: Vec<CallerId>,
    ) {
        let is_taken = |position: usize| marks[position].state != RunState::Void;
        let taken = (0..marks.len()).filter(|&position| is_taken(position)).count();
        let mut write = WriteId(0);
        if taken > 0 {
            let is_whole = taken == marks.len();
            let written = if is_whole { block.clone() } else { Arc::new(block.filtered(is_taken)) };
            context.outbox.changes.push(Change::Block(written));
            context.unsynced.lanes.push(lane);
            write = context.writing;
        }
        let held = Held { start: self.end, write, block, marks, callers };
        self.end = held.end();
        self.blocks.push_back(held);
    }

    /// Moves `durable` past the blocks whose batch has been synced.
    pub(super) fn note_synced(&mut self, context: &Context) {
        let unsynced = self.blocks.range(self.first_after(self.durable)..);
        let synced = unsynced.take_while(|held| held.write <= context.synced);
        self.durable = synced.last().map_or(self.durable, Held::end);
    }

    /// The position of the next block to release, if it is durable and ends at `committed` or before.
    ///
    /// Both ends wait for their own sync, so a state machine is never ahead of its own log. On a
    /// leader, this wait is also what makes the leader's copy count towards the quorum (rule 4).
    pub(super) fn releasable(&self, committed: RunId) -> Option<usize> {
        let next = self.first_after(self.released);
        (self.blocks.get(next)?.end() <= committed.min(self.durable)).then_some(next)
    }

    /// Hands the block at `position` to the state machines.
    pub(super) fn release(&mut self, context: &mut Context, position: usize) {
        let held = &mut self.blocks[position];
        self.released = held.end();
        let slot = |mark: &Mark| (mark.state != RunState::Void).then_some(mark.slot);
        context.outbox.outputs.push(Output::Release(Release {
            block: Arc::clone(&held.block),
            slots: held.marks.iter().map(slot).collect(),
            callers: std::mem::take(&mut held.callers),
        }));
    }

    /// Forgets the blocks that end at `through` or before.
    pub(super) fn drop_through(&mut self, through: RunId) {
        self.blocks.drain(..self.first_after(through));
    }

    /// The runs of one group that are still held, from `newest` backward.
    pub(super) fn chain(&self, newest: RunId) -> impl Iterator<Item = Place> {
        std::iter::successors(self.find(newest), |place| self.find(self.mark(*place).previous))
    }

    pub(super) fn run(&self, place: Place) -> &Run {
        &self.blocks[place.block].block.runs()[place.position]
    }

    pub(super) fn mark(&self, place: Place) -> &Mark {
        &self.blocks[place.block].marks[place.position]
    }

    /// Gives `state` to the runs of one group that have not been released. Returns them, oldest first.
    pub(super) fn mark_unreleased(&mut self, newest: RunId, state: RunState) -> Vec<Place> {
        let mut places: Vec<_> =
            self.chain(newest).take_while(|it| it.id > self.released).collect();
        places.reverse();
        for place in &places {
            self.blocks[place.block].marks[place.position].state = state;
        }
        places
    }

    fn find(&self, id: RunId) -> Option<Place> {
        let block = self.blocks.partition_point(|held| held.start < id).checked_sub(1)?;
        Some(Place { id, block, position: (id.0 - self.blocks[block].start.0 - 1) as usize })
    }

    /// The position of the first block that has a run after `run`.
    fn first_after(&self, run: RunId) -> usize {
        self.blocks.partition_point(|held| held.end() <= run)
    }
}
