//! What a lane can tell about one of its groups.
//!
//! A lane counts acknowledgements and commits by run number, and keeps no match index or commit index
//! for each group. When a group needs those, they are worked out here by following its runs backward.

use smallvec::SmallVec;

use super::backlog::{Mark, RunState};
use super::{End, Lane, Lanes, Run, TailState};
use crate::context::Context;
use crate::groups::OpenGroup;
use crate::{Index, LaneId, PartitionId, RunId};

impl Lanes {
    /// How far the group's lane has come with it, or `None` if the group is in no lane.
    pub(crate) fn state(&self, group: PartitionId) -> Option<TailState> {
        let tail = self.tails.get(&group)?;
        let Lane { end, backlog, .. } = &self.lanes[&tail.lane];
        // The last index before a run. The entries before the group's first run are the group's own,
        // and the lane knows nothing of them, so that gives 0.
        let before = |run: &Run, mark: &Mark| {
            if mark.previous == RunId(0) { Index(0) } else { run.first - 1 }
        };
        // Walk back from the tail, through the open block and then the backlog. `released` ends up
        // before the oldest unreleased run, and `dropped` before the oldest run that is still held.
        let (mut previous, mut released, mut dropped) = (tail.newest, tail.last, tail.last);
        while let End::Leader(leader) = end
            && let Some((run, mark)) = leader.open_run(backlog.end, previous)
        {
            (previous, released, dropped) = (mark.previous, before(run, mark), before(run, mark));
        }
        let mut runs = SmallVec::<[_; 8]>::new();
        for place in backlog.chain(previous) {
            let run = backlog.run(place);
            runs.push((place.id, run.last()));
            dropped = before(run, backlog.mark(place));
            if place.id > backlog.released {
                released = dropped;
            }
        }
        // A leader drops a block only when every follower holds it and has been sent its commit. So
        // `dropped` is a floor for what each follower holds, and for what it has been told.
        let matched = match end {
            End::Leader(leader) => leader.matched(&runs, dropped),
            End::Follower(_) => SmallVec::new(),
        };
        let (last, clock, is_quiet) = (tail.last, tail.clock, dropped == tail.last);
        Some(TailState { last, released, clock, matched, announced: dropped, is_quiet })
    }

    /// Tells a group how far its lane has come, if it is in one.
    pub(crate) fn update(&self, context: &mut Context, id: PartitionId, open: &mut OpenGroup) {
        if open.is_in_lane {
            open.group.absorb_released(context, &self.state(id).expect("the group has a tail"));
        }
    }

    /// Sets whether a group in a lane must be visited when its runs are released. Turning that on also
    /// marks the unreleased runs that the group already has.
    pub(crate) fn set_watched(&mut self, group: PartitionId, is_watched: bool) {
        let tail = self.tails.get_mut(&group).expect("the group has a tail");
        if std::mem::replace(&mut tail.is_watched, is_watched) || !is_watched {
            return;
        }
        let lane = self.lanes.get_mut(&tail.lane).expect("a tail's lane is open");
        let mut newest = tail.newest;
        while let End::Leader(leader) = &mut lane.end
            && let Some(position) = newest.0.checked_sub(lane.backlog.end.0 + 1)
        {
            let mark = &mut leader.open_marks[position as usize];
            (mark.state, newest) = (RunState::Watched, mark.previous);
        }
        lane.backlog.mark_unreleased(newest, RunState::Watched);
    }

    /// Whether the group leads in `lane`, and is known to have joined it after the run `run`.
    pub(super) fn has_joined_after(&self, group: PartitionId, lane: LaneId, run: RunId) -> bool {
        let Some(tail) = self.tails.get(&group).filter(|tail| tail.lane == lane) else {
            return false;
        };
        let Lane { end: End::Leader(leader), backlog, .. } = &self.lanes[&lane] else {
            return false;
        };
        let (mut oldest, mut previous) = (tail.newest, tail.newest);
        while let Some((_, mark)) = leader.open_run(backlog.end, previous) {
            (oldest, previous) = (previous, mark.previous);
        }
        if let Some(place) = backlog.chain(previous).last() {
            (oldest, previous) = (place.id, backlog.mark(place).previous);
        }
        previous == RunId(0) && oldest > run
    }
}
