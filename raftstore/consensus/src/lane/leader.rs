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

/// One of the shards that a lane sends its blocks to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Follower {
    pub(crate) shard: PeerShard,
    /// Whether the replicas there are voters. Passive members get the blocks too.
    pub(crate) votes: bool,
}

/// What all groups of a lane have in common: their linked followers, and how many of those a commit
/// needs. A shard leads one lane for each route.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    followers: SmallVec<[Follower; 2]>,
    /// How many voters among the followers make a quorum together with the leader.
    needed: usize,
}

impl Route {
    /// The route of groups that have this many `voters`, the leader included. Returns `None` if the
    /// voters among `followers` are too few for a quorum.
    pub(crate) fn new(followers: SmallVec<[Follower; 2]>, voters: usize) -> Option<Self> {
        let needed = voters / 2;
        let has_quorum = followers.iter().filter(|follower| follower.votes).count() >= needed;
        has_quorum.then_some(Self { followers, needed })
    }

    /// Whether every follower has room for another block. A lane goes at the pace of its slowest
    /// follower, so it takes nothing while any lacks room.
    ///
    /// A lane may overfill a send window, up to `lane_bytes`, but only while no group waits for that
    /// window. Otherwise the lane would keep the window full and starve the group.
    pub(super) fn has_room(&self, Context { links, settings, .. }: &Context) -> bool {
        self.nodes().all(|node| match links.is_awaited(node, Traffic::Small) {
            true => links.has_room(node, Traffic::Small),
            false => links.has_less_in_flight_than(node, Traffic::Small, settings.lane_bytes),
        })
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.followers.iter().map(|follower| follower.shard.node)
    }
}

/// The state that only the leading end of a lane has.
#[derive(Debug)]
pub(super) struct Leader {
    pub(super) route: Route,
    /// How far each follower of the route has acknowledged.
    acknowledged: SmallVec<[RunId; 2]>,
    open: OpenBlock,
    /// A mark for each run of the open block.
    pub(super) open_marks: Vec<Mark>,
    /// The groups that have left with unreleased runs, and that the followers have not been told of.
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

    /// Whether the open block takes another command. The windows are checked only for a block's first.
    pub(super) fn has_room(&self, context: &Context) -> bool {
        !self.open_marks.is_empty() || self.route.has_room(context)
    }

    pub(super) fn is_full(&self, context: &Context) -> bool {
        self.open.weight() >= context.settings.block_bytes
    }

    /// Adds a command to the open block, and moves the group's tail past it. `sealed` is the last run
    /// before the open block.
    pub(super) fn push(
        &mut self,
        context: &Context,
        sealed: RunId,
        (group, tail): (PartitionId, &mut Tail),
        proposal: Proposal,
        caller: CallerId,
    ) {
        let labels = proposal.label.map(|label| label.kind);
        let (first, clock) = (tail.last + 1, tail.clock.stamp(context.now));
        tail.last = first;
        // The command extends the group's run in the open block, if it has one of the same kind.
        let open = tail.newest.0.checked_sub(sealed.0 + 1).map(|position| position as usize);
        let position = match open.filter(|&at| self.open.runs[at].labels == labels) {
            Some(position) => {
                // A run has one clock reading, so it takes the latest. An earlier one would backdate
                // this command, and a lease that it takes would end too soon.
                self.open.runs[position].clock = clock;
                position
            }
            None => {
                let (term, tag, position) = (tail.term, tail.tag, self.open_marks.len());
                self.open_marks.push(tail.link(RunId(sealed.0 + 1 + position as u64)));
                self.open.runs.push(Run { group, term, tag, first, clock, labels, commands: 0..0 });
                position
            }
        };
        self.open.push(position, proposal, caller);
    }

    /// The run `id` and its mark, if that run is in the open block, which follows the run `sealed`.
    pub(super) fn open_run(&self, sealed: RunId, id: RunId) -> Option<(&Run, &Mark)> {
        let position = id.0.checked_sub(sealed.0 + 1)? as usize;
        Some((&self.open.runs[position], &self.open_marks[position]))
    }

    /// Sends the open block to the followers and gives it to the journal, so that the leader's write
    /// overlaps theirs (section 10.2.1 of the Raft thesis). The watermark goes with the block, or by
    /// itself if `must_announce` is set. Then drops the blocks that no follower needs any more.
    ///
    /// Every watermark takes `left_out` with it (rule 5). The watermark moves past void runs as past
    /// any other, though they may have had no quorum. A follower that did not know that their group had
    /// left would apply them as committed.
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

    /// Records that the follower `from` durably holds the runs up to `durable`, and gives their room
    /// back to its window. The caller must have handled the follower's exceptions.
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

    /// The last run that enough voting followers hold to make a quorum with the leader. The runs up to
    /// there are committed once they are durable here too, which [`Backlog::releasable`] checks.
    ///
    /// One count serves all groups, because they have the same voters among these followers and need as
    /// many of them (rule 4). Passive members do not count. Raft may commit by counting copies only for
    /// entries of the leader's own term (section 3.6.2 of the Raft thesis), and every run is of that
    /// term.
    pub(super) fn committed(&self, backlog: &Backlog) -> RunId {
        let followers = self.route.followers.iter().zip(&self.acknowledged);
        let mut votes: SmallVec<[RunId; 4]> =
            followers.filter(|(follower, _)| follower.votes).map(|(_, run)| *run).collect();
        votes.sort_unstable();
        // A lone voter needs no follower, so all its runs qualify.
        votes.get(votes.len() - self.route.needed).copied().unwrap_or(backlog.end)
    }

    /// Works out each follower's match index for one group. `runs` has the id and the last index of
    /// each of the group's held runs, newest first. All followers hold the entries up to `floor`.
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
