//! The leading end of a lane: it fills blocks, counts acknowledgements, and moves the watermark.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Run;
use super::backlog::{Backlog, Mark};
use super::block::OpenBlock;
use super::tail::Tail;
use crate::context::{Context, PeerShard};
use crate::links::Traffic;
use crate::{CallerId, Index, LaneId, NodeId, PartitionId, Proposal, RunId, ShardBody};

/// One of the shards that a lane leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Follower {
    pub(crate) shard: PeerShard,
    pub(crate) votes: bool,
}

/// What all groups of a lane have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    followers: SmallVec<[Follower; 2]>,
    /// How many voters among them make a quorum together with the leader.
    needed: usize,
}

impl Route {
    /// The route of groups that have this many `voters`, unless the followers are too few.
    pub(crate) fn new(followers: SmallVec<[Follower; 2]>, voters: usize) -> Option<Self> {
        let needed = voters / 2;
        let has_quorum = followers.iter().filter(|follower| follower.votes).count() >= needed;
        has_quorum.then_some(Self { followers, needed })
    }

    /// A lane goes at the pace of its slowest follower, so it takes nothing while any lacks room. It
    /// goes past the window only while no group waits for that, which it would otherwise starve.
    pub(super) fn has_room(&self, Context { links, settings, .. }: &Context) -> bool {
        self.nodes().all(|node| match links.is_awaited(node, Traffic::Small) {
            true => links.has_room(node, Traffic::Small),
            false => links.owes_less_than(node, Traffic::Small, settings.lane_bytes),
        })
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.followers.iter().map(|follower| follower.shard.node)
    }
}

#[derive(Debug)]
pub(super) struct Leader {
    pub(super) route: Route,
    /// How far each follower of the route has acknowledged.
    acknowledged: SmallVec<[RunId; 2]>,
    open: OpenBlock,
    /// One for each run of the open block.
    pub(super) open_marks: Vec<Mark>,
    /// The groups that have left with unreleased runs, until the followers are told.
    pub(super) left_out: Vec<PartitionId>,
    /// The last watermark sent.
    announced: RunId,
    /// The watermark is to be sent in this turn, even with no block to carry it.
    pub(super) must_announce: bool,
}

impl Leader {
    pub(super) fn new(route: Route) -> Self {
        Self {
            acknowledged: route.followers.iter().map(|_| RunId(0)).collect(),
            route,
            open: OpenBlock::default(),
            open_marks: Vec::new(),
            left_out: Vec::new(),
            announced: RunId(0),
            must_announce: false,
        }
    }

    /// Whether the open block takes another command. Room is asked for once for each block.
    pub(super) fn has_room(&self, context: &Context) -> bool {
        !self.open_marks.is_empty() || self.route.has_room(context)
    }

    pub(super) fn is_full(&self, context: &Context) -> bool {
        self.open.weight() >= context.settings.block_bytes
    }

    /// Adds a command to the open block, which follows the run `sealed`.
    pub(super) fn push(
        &mut self,
        context: &Context,
        sealed: RunId,
        (group, tail): (PartitionId, &mut Tail),
        proposal: Proposal,
        caller: CallerId,
    ) {
        let has_requests = proposal.request.is_some();
        let (first, clock) = (tail.last + 1, tail.clock.stamp(context.now));
        tail.last = first;
        let open = tail.newest.0.checked_sub(sealed.0 + 1).map(|position| position as usize);
        let position = match open.filter(|&at| self.open.runs[at].has_requests == has_requests) {
            Some(position) => {
                // The run's earlier commands may take a later reading, but none an earlier one.
                self.open.runs[position].clock = clock;
                position
            }
            None => {
                let (term, tag, position) = (tail.term, tail.tag, self.open_marks.len());
                self.open_marks.push(tail.link(RunId(sealed.0 + 1 + position as u64)));
                self.open.runs.push(Run {
                    group,
                    term,
                    tag,
                    first,
                    clock,
                    has_requests,
                    commands: 0..0,
                });
                position
            }
        };
        self.open.push(position, proposal, caller);
    }

    /// The open block's run with this id, and its mark.
    pub(super) fn open_run(&self, sealed: RunId, id: RunId) -> Option<(&Run, &Mark)> {
        let position = id.0.checked_sub(sealed.0 + 1)? as usize;
        Some((&self.open.runs[position], &self.open_marks[position]))
    }

    /// Sends the open block and gives it to the journal. The watermark goes with it, or by itself if
    /// somebody waits for it.
    pub(super) fn send(&mut self, context: &mut Context, lane: LaneId, backlog: &mut Backlog) {
        let is_wanted =
            std::mem::take(&mut self.must_announce) && self.announced < backlog.released;
        let block = (!self.open_marks.is_empty()).then(|| {
            let (block, callers) = self.open.seal(context.wall_clock);
            let next_marks = Vec::with_capacity(self.open_marks.len());
            let (block, marks) =
                (Arc::new(block), std::mem::replace(&mut self.open_marks, next_marks));
            for node in self.route.nodes() {
                context.links.charge(node, Traffic::Small, block.weight());
            }
            backlog.push(context, lane, Arc::clone(&block), marks, callers);
            block
        });
        if block.is_some() || is_wanted {
            self.announced = backlog.released;
            let (left_out, committed) = (std::mem::take(&mut self.left_out), self.announced);
            for follower in &self.route.followers {
                let (left_out, block) = (left_out.clone(), block.clone());
                let body = ShardBody::Replicate { lane, left_out, block, committed };
                context.send_to_shard(follower.shard, body);
            }
        }
        let needed_by_none = self.acknowledged.iter().copied().fold(self.announced, RunId::min);
        backlog.drop_through(needed_by_none);
    }

    /// The follower `from` holds the runs up to `durable`. Its exceptions have been dealt with.
    pub(super) fn acknowledge(
        &mut self,
        context: &mut Context,
        backlog: &Backlog,
        from: PeerShard,
        durable: RunId,
    ) {
        let Some(at) = self.route.followers.iter().position(|it| it.shard == from) else {
            return;
        };
        let (before, durable) = (self.acknowledged[at], durable.min(backlog.end));
        let update = backlog.blocks.iter().skip_while(|held| held.end() <= before);
        for held in update.take_while(|held| held.end() <= durable) {
            context.links.refund(from.node, Traffic::Small, held.block.weight());
            self.acknowledged[at] = held.end();
        }
    }

    /// The last run that a quorum holds, once the leader holds it too. Passive members do not count.
    pub(super) fn committed(&self, backlog: &Backlog) -> RunId {
        let followers = self.route.followers.iter().zip(&self.acknowledged);
        let mut votes: SmallVec<[RunId; 4]> =
            followers.filter(|(follower, _)| follower.votes).map(|(_, run)| *run).collect();
        votes.sort_unstable();
        votes.get(votes.len() - self.route.needed).copied().unwrap_or(backlog.end)
    }

    /// How much each follower holds of a group. `runs` are the ids and last indexes of the group's
    /// held runs, newest first, and all followers hold the entries up to `floor`.
    pub(super) fn matched(
        &self,
        runs: &[(RunId, Index)],
        floor: Index,
    ) -> SmallVec<[(NodeId, Index); 2]> {
        let matched = |acknowledged: &RunId| {
            runs.iter().find(|(id, _)| id <= acknowledged).map_or(floor, |(_, last)| *last)
        };
        self.route.nodes().zip(self.acknowledged.iter().map(matched)).collect()
    }

    /// Ends the lane, whose groups have all left, and gives back its part of each window.
    pub(super) fn close(mut self, context: &mut Context, lane: LaneId, backlog: &Backlog) {
        for follower in self.route.followers.clone() {
            self.acknowledge(context, backlog, follower.shard, backlog.end);
            context.send_to_shard(follower.shard, ShardBody::Close(lane));
        }
    }
}
