//! Lanes: replicating the commands of many groups as whole blocks.
//!
//! On the ordinary path every command costs its group an append to each follower, their replies and
//! several flushes. A *lane* does that work once for all groups that have the same leader's shard
//! and the same followers' shards:
//!
//! 1. The leader puts a turn's commands into one [`Block`], with a [`Run`] for each group. The block
//!    goes to each follower and to the journal.
//! 2. A follower checks each run against its group's [`Tail`], and journals the block.
//! 3. After its sync it acknowledges the block with one number, and lists the groups that it excepts.
//! 4. Once a quorum has acknowledged, the leader *releases* the block to the state machines. It tells
//!    the followers with one watermark, and they release the block too.
//!
//! # Why this is still Raft
//!
//! A lane holds only the end of a group's log, and does only one thing with it: it adds commands
//! within one term and one membership. The [`Group`](crate::group::Group) holds the rest of the log,
//! and every rule. Before a group gets any input that could depend on the end of its log, or change
//! its term, role or log, it *leaves* the lane: it takes the unreleased entries back, and goes on as
//! if it had appended them itself. So a vote always sees the whole log.
//!
//! The runs of a group that has left are void, and both ends learn that in time:
//!
//! - A follower sends an exception for them no later than the acknowledgement that covers them. So
//!   the leader never counts a run that was refused, or that may have been overwritten.
//! - A leader names the group no later than the watermark that passes them. So a follower never takes
//!   a run for committed that had no quorum.
//!
//! Both rely on the order of a link, and a lane ends when any of its links does.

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

/// How often a group in a lane is looked at. It then stores its commit index, and leaves the lane if
/// it has been idle since the last time, so that an idle group has no tail.
const REVIEW_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
enum End {
    Leader(Leader),
    Follower(follower::Follower),
}

#[derive(Debug)]
struct Lane {
    end: End,
    backlog: Backlog,
    /// How many groups are in it.
    groups: usize,
    /// It is in the list of lanes that have work in this turn.
    is_stirred: bool,
}

/// All lanes that a shard leads or follows.
#[derive(Debug, Default)]
pub(crate) struct Lanes {
    tails: FxHashMap<PartitionId, Tail>,
    lanes: FxHashMap<LaneId, Lane>,
    routes: FxHashMap<Route, LaneId>,
    sources: FxHashMap<Source, LaneId>,
    dirty: Vec<LaneId>,
    reviews: VecDeque<(Instant, PartitionId)>,
    last_id: LaneId,
}

impl Lanes {
    /// Adds a command for a group that is in a lane already, or gives it back.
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
        if !std::mem::replace(&mut lane.is_stirred, true) {
            self.dirty.push(id);
        }
        Ok(())
    }

    /// Loads the tails of these groups into the processor's cache. In one tight loop the waits for main
    /// memory overlap, where one by one they would add up.
    pub(crate) fn warm(&self, groups: impl Iterator<Item = PartitionId>) {
        std::hint::black_box(groups.filter(|group| self.tails.contains_key(group)).count());
    }

    /// Puts a leader that is in no lane into one, if it is fit for that, with its first command.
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

    /// Takes a follower's answer.
    pub(crate) fn on_acknowledgement(
        &mut self,
        groups: &mut Groups,
        context: &mut Context,
        (from, id): Source,
        exceptions: Vec<(PartitionId, RunId)>,
        durable: RunId,
    ) {
        for (group, run) in exceptions {
            // A group that has joined again since has a newer run, which is answered by itself.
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

    /// A leader has ended a lane.
    pub(crate) fn on_close(&mut self, groups: &mut Groups, context: &mut Context, source: Source) {
        if let Some(&id) = self.sources.get(&source) {
            self.close(groups, context, id);
        }
    }

    /// A batch that holds a block of this lane is durable.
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
            if let Some(Lane { end, backlog, is_stirred, .. }) = self.lanes.get_mut(&id) {
                *is_stirred = false;
                match end {
                    End::Leader(leader) => leader.send(context, id, backlog),
                    End::Follower(follower) => follower.answer(context, backlog),
                }
            }
        }
    }

    /// Sends the watermarks that no block has carried, and ends the lanes that are empty. Returns the
    /// groups that are due to store their commit index.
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

    pub(crate) fn is_stirred(&self) -> bool {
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
        let lane = Lane { end, backlog: Backlog::default(), groups: 0, is_stirred: false };
        self.lanes.insert(self.last_id, lane);
        self.last_id
    }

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
        if !std::mem::replace(&mut lane.is_stirred, true) {
            self.dirty.push(id);
        }
        lane
    }
}

/// Whether a command is small enough for a lane.
fn fits(context: &Context, proposal: &Proposal) -> bool {
    proposal.data.len() < context.settings.block_bytes.min(context.settings.large_bytes)
}
