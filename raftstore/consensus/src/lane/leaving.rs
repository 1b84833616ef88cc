//! How a group leaves its lane and takes the end of its log back, and how a lane ends.

use super::backlog::RunState;
use super::{End, Lane, Lanes, Tail};
use crate::context::{Context, PeerShard};
use crate::groups::Groups;
use crate::{LaneId, NodeId, PartitionId, RunId};

impl Lanes {
    /// Takes a group out of its lane, if it is in one.
    pub(crate) fn leave(&mut self, groups: &mut Groups, context: &mut Context, group: PartitionId) {
        let Some((id, newest)) = self.leave_quietly(groups, context, group) else {
            return;
        };
        match &mut self.mark_dirty(id).end {
            End::Leader(leader) => leader.left_out.push(group),
            End::Follower(follower) => follower.exceptions.push((group, newest)),
        }
    }

    pub(crate) fn leave_all(&mut self, groups: &mut Groups, context: &mut Context) {
        self.leave_where(groups, context, |_| true);
    }

    fn leave_where(
        &mut self,
        groups: &mut Groups,
        context: &mut Context,
        test: impl Fn(&Tail) -> bool,
    ) {
        let chosen = self.tails.iter().filter(|(_, tail)| test(tail));
        let mut chosen: Vec<_> = chosen.map(|(group, _)| *group).collect();
        // In order of id they mostly lie in order in memory.
        chosen.sort_unstable();
        for (at, &group) in chosen.iter().enumerate() {
            groups.look_ahead(&chosen[at..], |group| *group);
            self.leave(groups, context, group);
        }
    }

    /// Takes a group out of its lane, and tells nobody. If it had runs that were not released, returns
    /// the lane and the newest of them.
    pub(super) fn leave_quietly(
        &mut self,
        groups: &mut Groups,
        context: &mut Context,
        group: PartitionId,
    ) -> Option<(LaneId, RunId)> {
        let &Tail { lane: id, newest, .. } = self.tails.get(&group)?;
        if let Some(Lane { end: End::Leader(leader), backlog, .. }) = self.lanes.get_mut(&id)
            && newest > backlog.end
        {
            leader.send(context, id, backlog);
        }
        let state = self.state(group)?;
        self.tails.remove(&group);
        let open = groups.touch(group).expect("a group in a lane is open");
        open.is_in_lane = false;
        open.group.catch_up_with(context, &state);

        let lane = self.lanes.get_mut(&id).expect("a tail's lane is open");
        lane.groups -= 1;
        let places = lane.backlog.mark_unreleased(newest, RunState::Void);
        for &place in &places {
            let (held, run) = (&lane.backlog.blocks[place.block], lane.backlog.run(place));
            let callers = run.positions().map(|position| held.callers.get(position).copied());
            open.group.take_over(context, held.write, held.block.copy_entries(run).zip(callers));
        }
        open.group.resume_after_lane(context, &state);
        (!places.is_empty()).then_some((id, newest))
    }

    /// A run of the group is about to be released, so the group first hands its own entries to the
    /// state machine. If it cannot, it leaves the lane and takes the run with it.
    pub(super) fn drain(&mut self, groups: &mut Groups, context: &mut Context, id: PartitionId) {
        if let Some(open) =
            groups.touch(id).filter(|open| open.is_in_lane && !open.group.is_drained())
        {
            open.group.commit_all();
            open.group.flush(context);
            if !open.group.is_drained() {
                self.leave(groups, context, id);
            }
        }
    }

    /// Ends the lanes to and from `peer`. What they have not acknowledged counts for nothing.
    pub(crate) fn close_those_of(
        &mut self,
        groups: &mut Groups,
        context: &mut Context,
        peer: NodeId,
    ) {
        let led = self.routes.iter().filter(|(route, _)| route.nodes().any(|node| node == peer));
        let followed = self.sources.iter().filter(|((PeerShard { node, .. }, _), _)| *node == peer);
        let ids: Vec<_> = led.map(|(_, id)| *id).chain(followed.map(|(_, id)| *id)).collect();
        ids.into_iter().for_each(|id| self.close(groups, context, id));
    }

    pub(super) fn close(&mut self, groups: &mut Groups, context: &mut Context, id: LaneId) {
        if self.lanes[&id].groups > 0 {
            self.leave_where(groups, context, |tail| tail.lane == id);
        }
        let Lane { end, backlog, .. } = self.lanes.remove(&id).expect("the lane is open");
        match end {
            End::Leader(leader) => {
                self.routes.remove(&leader.route);
                leader.close(context, id, &backlog);
            }
            End::Follower(mut follower) => {
                self.sources.remove(&follower.source);
                // The leader must still hear which groups have missed a commit.
                follower.answer(context, &mut { backlog });
            }
        }
    }
}
