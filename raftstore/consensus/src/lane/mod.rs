//! Lanes: replicating the commands of many groups as whole blocks.
//!
//! On the *ordinary path*, a busy group sends its own append to each follower, counts the replies, and
//! is flushed several times. With thousands of groups that costs more than the commands do. A *lane*
//! does the work once for all groups that have their leaders on one shard and their followers on the
//! same shards. It extends the batching and pipelining of section 10.2.2 of Diego Ongaro's Raft thesis,
//! "Consensus: Bridging Theory and Practice", from one log to many.
//!
//! # The path of a command
//!
//! 1. The leader puts a turn's commands into one [`Block`] (`block.rs`). Consecutive commands of one
//!    group form a [`Run`], and the lane numbers its runs in order. The block goes to each follower and
//!    to the journal at the same time (`leader.rs`).
//! 2. A follower checks each run against its group's [`Tail`], the lane's record of where that log ends
//!    (`tail.rs`), and journals the runs that pass (`follower.rs`).
//! 3. After its sync, the follower acknowledges the whole block with one run number. It adds an
//!    *exception* for each group whose runs it has refused or no longer vouches for.
//! 4. Once a quorum has acknowledged, the leader *releases* the block: it hands it to the state
//!    machines. It tells the followers with a *watermark*, the number of the last run that it has
//!    released, and they release the block too.
//!
//! Each end keeps its blocks in a [`Backlog`] meanwhile. `lookup.rs` works out one group's progress
//! from that backlog, and `leaving.rs` gives a group its entries back. The shard calls all of this.
//! Lanes reach groups through [`Groups`] and put their output in the [`Context`]; they do no I/O, read
//! no clock and never block.
//!
//! # Why this is still Raft
//!
//! A lane holds only the end of a group's log, and does only one thing with it: it adds commands within
//! one term and one membership. The [`Group`](crate::group::Group) keeps the rest of the log, and every
//! rule. A run stands for an AppendEntries request (section 3.5), an acknowledgement for a successful
//! reply to each run that it covers, and the watermark for each group's commit index. Six rules make
//! that true, and the code that enforces each one gives the argument:
//!
//! 1. A run passes Raft's log check ([`Lanes::follow`]).
//! 2. Every other decision sees the whole log, because a group *leaves* its lane first
//!    ([`Lanes::leave`]).
//! 3. An acknowledgement counts only what the follower holds durably ([`follower::Follower::answer`],
//!    [`Lanes::on_acknowledgement`]).
//! 4. A commit needs a quorum in the leader's own term ([`Leader::committed`]).
//! 5. A watermark commits only runs that had that quorum ([`Leader::send`]).
//! 6. A lane lives on one set of links ([`Lanes::close_those_of`]). Unlike Raft's own messages, a
//!    lane's must arrive once each and in order.

mod backlog;
mod block;
mod follower;
mod leader;
mod leaving;
mod lookup;
mod tail;

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::context::Context;
use crate::groups::{Groups, OpenGroup};
use crate::{CallerId, Instant, LaneId, PartitionId, Proposal, RunId};
use backlog::{Backlog, RunState};
pub use block::{Block, Run};
pub(crate) use follower::Replication;
use follower::Source;
use leader::Leader;
pub(crate) use leader::{Follower, Route};
use tail::Tail;
pub(crate) use tail::TailState;

/// How often each group in a lane is *reviewed*. The group then stores its commit index. If it has had
/// no run since its last review, it also leaves the lane, so that an idle group has no tail.
const REVIEW_INTERVAL: Duration = Duration::from_secs(2);

/// Which end of a lane this shard is, with the state that only that end needs.
#[derive(Debug)]
enum End {
    Leader(Leader),
    Follower(follower::Follower),
}

/// One end of one lane.
#[derive(Debug)]
struct Lane {
    end: End,
    backlog: Backlog,
    /// How many groups are in the lane.
    groups: usize,
    /// The lane is in [`Lanes::dirty`].
    is_dirty: bool,
}

/// All lanes that a shard leads or follows.
#[derive(Debug, Default)]
pub(crate) struct Lanes {
    /// The tail of each group that is in a lane. A group is in one lane at most.
    tails: FxHashMap<PartitionId, Tail>,
    /// Every lane, by this shard's own id for it.
    lanes: FxHashMap<LaneId, Lane>,
    /// The lanes that this shard leads.
    routes: FxHashMap<Route, LaneId>,
    /// The lanes that this shard follows.
    sources: FxHashMap<Source, LaneId>,
    /// The lanes that have work in this turn.
    dirty: Vec<LaneId>,
    /// When each group is next reviewed, soonest first.
    reviews: VecDeque<(Instant, PartitionId)>,
    last_id: LaneId,
}

impl Lanes {
    /// Adds a command for a group that already leads in a lane. Gives the command back if the group
    /// does not, if the command is too large, or if a follower's window is full.
    #[inline]
    pub(crate) fn extend(
        &mut self,
        context: &mut Context,
        group: PartitionId,
        proposal: Proposal,
        caller: CallerId,
    ) -> Result<(), Proposal> {
        let Some(tail) = self.tails.get_mut(&group).filter(|_| fits(context, &proposal)) else {
            return Err(proposal);
        };
        let id = tail.lane;
        let lane = self.lanes.get_mut(&id).expect("a tail's lane is open");
        let leader = match &mut lane.end {
            End::Leader(leader) if leader.has_room(context) => leader,
            _ => return Err(proposal),
        };
        leader.push(context, lane.backlog.end, (group, tail), proposal, caller);
        if leader.is_full(context) {
            leader.send(context, id, &mut lane.backlog);
        }
        if !std::mem::replace(&mut lane.is_dirty, true) {
            self.dirty.push(id);
        }
        Ok(())
    }

    /// Loads the tails of these groups into the processor's cache. In one tight loop the waits for main
    /// memory overlap, whereas between commands they would add up.
    pub(crate) fn warm(&self, groups: impl Iterator<Item = PartitionId>) {
        std::hint::black_box(groups.filter(|group| self.tails.contains_key(group)).count());
    }

    /// Puts a leader that is in no lane into the lane for its route, and adds its first command. Gives
    /// the command back if the group is not fit for a lane, or the lane cannot take the command.
    pub(crate) fn lead(
        &mut self,
        context: &mut Context,
        (id, open): (PartitionId, &mut OpenGroup),
        proposal: Proposal,
        caller: CallerId,
    ) -> Result<(), Proposal> {
        let route = fits(context, &proposal).then(|| open.group.lane_route(context)).flatten();
        let Some(route) = route.filter(|route| route.has_room(context)) else {
            return Err(proposal);
        };
        let lane = self.routes.get(&route).copied().unwrap_or_else(|| {
            let lane = self.add_lane(End::Leader(Leader::new(route.clone())));
            self.routes.insert(route, lane);
            lane
        });
        let tail = Tail::of(&open.group, open.slot, lane);
        self.add_tail(context, id, open, tail);
        self.extend(context, id, proposal, caller)
    }

    /// Takes a follower's acknowledgement of the runs up to `durable`.
    ///
    /// The exceptions are handled first (rule 3). Each takes its group out of the lane, which voids the
    /// group's unreleased runs. Otherwise the acknowledgement would count towards a quorum for entries
    /// that the follower does not hold.
    pub(crate) fn on_acknowledgement(
        &mut self,
        groups: &mut Groups,
        context: &mut Context,
        (from, id): Source,
        exceptions: Vec<(PartitionId, RunId)>,
        durable: RunId,
    ) {
        for (group, run) in exceptions {
            // If the group has left and joined again since that run, the exception is out of date. The
            // follower checks the group's later runs afresh, and answers for them separately.
            if !self.has_joined_after(group, id, run) {
                self.leave(groups, context, group);
                groups
                    .touch(group)
                    .into_iter()
                    .for_each(|it| it.group.on_exception(context, from.node));
            }
        }
        if self.lanes.contains_key(&id)
            && let Lane { end: End::Leader(leader), backlog, .. } = self.mark_dirty(id)
        {
            leader.acknowledge(context, backlog, from, durable);
        }
    }

    /// Ends a lane that this shard follows, because its leader has closed it.
    pub(crate) fn on_close(&mut self, groups: &mut Groups, context: &mut Context, source: Source) {
        if let Some(&id) = self.sources.get(&source) {
            self.close(groups, context, id);
        }
    }

    /// Notes that a batch which holds a block of this lane is durable, so that the lane acknowledges or
    /// releases the block in this turn.
    pub(crate) fn on_synced(&mut self, id: LaneId) {
        if self.lanes.contains_key(&id) {
            self.mark_dirty(id);
        }
    }

    /// Has the group's lane send its watermark in this turn.
    pub(crate) fn announce(&mut self, group: PartitionId) {
        if let End::Leader(leader) = &mut self.mark_dirty(self.tails[&group].lane).end {
            leader.must_announce = true;
        }
    }

    /// Hands every block that is committed and durable to the state machines.
    pub(crate) fn release(&mut self, groups: &mut Groups, context: &mut Context) {
        for id in self.dirty.clone() {
            while let Some(lane) = self.lanes.get_mut(&id) {
                lane.backlog.note_synced(context);
                let committed = match &lane.end {
                    End::Leader(leader) => leader.committed(&lane.backlog),
                    End::Follower(follower) => follower.committed,
                };
                let Some(position) = lane.backlog.releasable(committed) else {
                    break;
                };
                let held = &lane.backlog.blocks[position];
                if let End::Leader(leader) = &mut lane.end {
                    leader.must_announce |= context.awaited.has_news_in(&held.block);
                }
                let runs = held.marks.iter().zip(held.block.runs());
                let watched = runs.filter(|(mark, _)| mark.state == RunState::Watched);
                for group in watched.map(|(_, run)| run.group).collect::<Vec<_>>() {
                    self.drain(groups, context, group);
                }
                // A group that leaves may send the open block, and that may drop older ones.
                let backlog = &mut self.lanes.get_mut(&id).expect("the lane is open").backlog;
                let position = backlog.releasable(committed).expect("the block is still held");
                backlog.release(context, position);
            }
        }
    }

    /// Sends this turn's blocks and acknowledgements.
    pub(crate) fn send(&mut self, context: &mut Context) {
        for id in self.dirty.drain(..) {
            if let Some(Lane { end, backlog, is_dirty, .. }) = self.lanes.get_mut(&id) {
                *is_dirty = false;
                match end {
                    End::Leader(leader) => leader.send(context, id, backlog),
                    End::Follower(follower) => follower.answer(context, backlog),
                }
            }
        }
    }

    /// Does the periodic upkeep: sends the watermarks that no block has carried, ends the led lanes
    /// that are empty, and reviews the groups that are due. Returns the reviewed groups, which may have
    /// a commit index to store.
    pub(crate) fn tick(&mut self, groups: &mut Groups, context: &mut Context) -> Vec<PartitionId> {
        for id in self.routes.values().copied().collect::<Vec<_>>() {
            let lane = &self.lanes[&id];
            if lane.backlog.blocks.is_empty() && lane.groups == 0 {
                self.close(groups, context, id);
            } else if !lane.backlog.blocks.is_empty()
                && let End::Leader(leader) = &mut self.mark_dirty(id).end
            {
                leader.must_announce = true;
            }
        }
        let mut reviewed = Vec::new();
        while let Some((_, group)) = self.reviews.pop_front_if(|(due, _)| *due <= context.now) {
            let is_busy =
                self.tails.get_mut(&group).is_some_and(|it| std::mem::take(&mut it.has_grown));
            if is_busy {
                self.reviews.push_back((context.now + REVIEW_INTERVAL, group));
            } else {
                self.leave(groups, context, group);
            }
            if let Some(open) = groups.touch(group) {
                open.awaits_review = is_busy;
                self.update(context, group, open);
                reviewed.push(group);
            }
        }
        if self.tails.is_empty() {
            self.tails.shrink_to_fit();
            self.reviews.shrink_to_fit();
        }
        reviewed
    }

    /// Whether any lane has work in this turn.
    pub(crate) fn is_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    /// Whether any lane holds a block.
    pub(crate) fn is_busy(&self) -> bool {
        self.lanes.values().any(|lane| !lane.backlog.blocks.is_empty())
    }

    pub(crate) fn len(&self) -> usize {
        self.lanes.len()
    }

    /// The groups that have a run in a block which this shard has sent and still holds.
    pub(crate) fn unacknowledged(&self) -> impl Iterator<Item = PartitionId> {
        let blocks = self.routes.values().flat_map(|id| &self.lanes[id].backlog.blocks);
        blocks.flat_map(|held| held.block.runs()).map(|run| run.group)
    }

    fn add_lane(&mut self, end: End) -> LaneId {
        self.last_id.0 = self.last_id.0.wrapping_add(1);
        let lane = Lane { end, backlog: Backlog::default(), groups: 0, is_dirty: false };
        self.lanes.insert(self.last_id, lane);
        self.last_id
    }

    /// Puts a group into the lane that `tail` names.
    fn add_tail(
        &mut self,
        context: &Context,
        group: PartitionId,
        open: &mut OpenGroup,
        tail: Tail,
    ) {
        self.mark_dirty(tail.lane).groups += 1;
        self.tails.insert(group, tail);
        open.is_in_lane = true;
        if !std::mem::replace(&mut open.awaits_review, true) {
            self.reviews.push_back((context.now + REVIEW_INTERVAL, group));
        }
    }

    /// Notes that a lane has work in this turn.
    fn mark_dirty(&mut self, id: LaneId) -> &mut Lane {
        let lane = self.lanes.get_mut(&id).expect("the lane is open");
        if !std::mem::replace(&mut lane.is_dirty, true) {
            self.dirty.push(id);
        }
        lane
    }
}

/// Whether a command is small enough for a lane.
fn fits(context: &Context, proposal: &Proposal) -> bool {
    proposal.data.len() < context.settings.block_bytes.min(context.settings.large_bytes)
}
