//! The following end of a lane: it checks each run, and acknowledges whole blocks.

use std::sync::Arc;

use super::backlog::{Backlog, Mark, RunState};
use super::tail::Tail;
use super::{Block, End, Lanes, Run};
use crate::clock::PartitionClock;
use crate::context::{Context, PeerShard};
use crate::groups::Groups;
use crate::{LaneId, PartitionId, RunId, ShardBody, Slot};

/// Identifies a lane to a follower: the leader's shard, and that shard's id for the lane.
pub(super) type Source = (PeerShard, LaneId);

/// The state that only the following end of a lane has.
#[derive(Debug)]
pub(super) struct Follower {
    pub(super) source: Source,
    /// The last watermark received.
    pub(super) committed: RunId,
    /// The exceptions that have not been sent yet. Each names a group, and a run of it that was refused
    /// or is the newest one that the group took back.
    pub(super) exceptions: Vec<(PartitionId, RunId)>,
    /// The last run that the leader has been told is durable here.
    acknowledged: RunId,
}

impl Follower {
    fn new(source: Source) -> Self {
        Self { source, committed: RunId(0), exceptions: Vec::new(), acknowledged: RunId(0) }
    }

    /// Sends the leader one acknowledgement for all groups, if there is any news, and drops the blocks
    /// that have been released.
    ///
    /// The acknowledgement covers only synced runs, and takes every pending exception with it (rule 3).
    /// If an exception came later, the leader could first commit a run that this follower has refused,
    /// or that its group has overwritten since it left the lane.
    pub(super) fn answer(&mut self, context: &mut Context, backlog: &mut Backlog) {
        if self.acknowledged < backlog.durable || !self.exceptions.is_empty() {
            self.acknowledged = backlog.durable;
            let ((leader, lane), exceptions) = (self.source, std::mem::take(&mut self.exceptions));
            let body = ShardBody::Acknowledge { lane, exceptions, durable: self.acknowledged };
            context.send_to_shard(leader, body);
        }
        backlog.drop_through(backlog.released);
    }
}

/// The contents of a [`ShardBody::Replicate`] message.
pub(crate) struct Replication {
    pub(crate) left_out: Vec<PartitionId>,
    pub(crate) block: Option<Arc<Block>>,
    pub(crate) committed: RunId,
}

impl Lanes {
    /// Takes a leader's message: first the groups that have left, then the block, and then the
    /// watermark. Unless the disk `has_room`, every run is refused.
    ///
    /// Each run must pass the equivalent of the consistency check in AppendEntries (rule 1; section 3.5
    /// of the Raft thesis). The replica itself checks a group's first run, in [`join`](Self::join).
    /// Each later run must [continue](Self::continues) the tail, so by induction the log still matches
    /// the leader's.
    pub(crate) fn follow(
        &mut self,
        groups: &mut Groups,
        context: &mut Context,
        source: Source,
        Replication { left_out, block, committed }: Replication,
        has_room: bool,
    ) {
        let known = self.sources.get(&source).copied();
        let id = known.unwrap_or_else(|| self.add_lane(End::Follower(Follower::new(source))));
        self.sources.insert(source, id);
        // These groups leave before the watermark moves (rule 5). It may pass their runs though those
        // never had a quorum, and leaving voids the runs so that they are not released.
        for group in left_out {
            if self.tails.get(&group).is_some_and(|tail| tail.lane == id) {
                self.leave_quietly(groups, context, group);
            }
        }
        if let Some(block) = block {
            self.warm(block.runs().iter().map(|run| run.group));
            let start = self.lanes[&id].backlog.end;
            let mut marks = Vec::with_capacity(block.runs().len());
            for (run, number) in block.runs().iter().zip(start.0 + 1..) {
                let is_taken = has_room
                    && (self.continues(id, run)
                        || self.join(groups, context, id, source.0, run, start));
                marks.push(match self.tails.get_mut(&run.group).filter(|_| is_taken) {
                    Some(tail) => {
                        tail.last = run.last();
                        tail.clock = PartitionClock::continuing(run.clock, context.now);
                        tail.link(RunId(number))
                    }
                    None => Mark { previous: RunId(0), slot: Slot(0), state: RunState::Void },
                });
            }
            let lane = self.lanes.get_mut(&id).expect("the lane is open");
            if let End::Follower(follower) = &mut lane.end {
                let runs = block.runs().iter().zip(&marks).zip(start.0 + 1..);
                let refused = runs.filter(|((_, mark), _)| mark.state == RunState::Void);
                follower.exceptions.extend(refused.map(|((run, _), id)| (run.group, RunId(id))));
            }
            lane.backlog.push(context, id, block, marks, Vec::new());
        }
        if let End::Follower(follower) = &mut self.mark_dirty(id).end {
            follower.committed = committed;
        }
    }

    /// Whether `run` directly follows the tail that its group has in this lane, in the same term. The
    /// replica need not be asked: it would have left the lane had its term, its bond or its log changed
    /// in any other way.
    #[inline]
    fn continues(&self, lane: LaneId, run: &Run) -> bool {
        self.tails.get(&run.group).is_some_and(|tail| {
            (tail.lane, tail.term, tail.tag, tail.last + 1) == (lane, run.term, run.tag, run.first)
        })
    }

    /// Puts the run's group in the lane if the replica accepts the run, and returns whether it does.
    /// `start` is the last run before the block that is being taken.
    #[cold]
    fn join(
        &mut self,
        groups: &mut Groups,
        context: &mut Context,
        lane: LaneId,
        leader: PeerShard,
        run: &Run,
        start: RunId,
    ) -> bool {
        // The group already has a run in this block, which this run does not continue. A sound leader
        // never sends that, and the group cannot leave with a run that is not yet in the backlog.
        if self.tails.get(&run.group).is_some_and(|tail| tail.lane == lane && tail.newest > start) {
            return false;
        }
        self.leave(groups, context, run.group);
        let Some(hosted) = groups.touch(run.group) else {
            return false;
        };
        let accepts = hosted.group.accept_run(context, leader.node, run);
        if accepts {
            let tail = Tail::of(&hosted.group, hosted.slot, lane);
            self.add_tail(context, run.group, hosted, tail);
        }
        accepts
    }
}
