//! How a group leaves its lane and takes the end of its log back, and how a lane ends.

use super::backlog::RunState;
use super::{End, Lane, Lanes, Tail};
use crate::context::{Context, PeerShard};
use crate::groups::Groups;
use crate::{LaneId, NodeId, PartitionId, RunId};

impl Lanes {
    /// Takes a group out of its lane, if it is in one. The group takes back its unreleased entries, and
    /// goes on as if it had appended them itself.
    ///
    /// This must happen before any input that could depend on the end of the group's log, or change
    /// that end, its term or its role (rule 2). For example, a replica that voted without those entries
    /// would compare too short a log (section 3.6.1 of the Raft thesis). It could then elect a leader
    /// that lacks entries which it has acknowledged, and which may have committed.
    ///
    /// If the group had unreleased runs, the other end is told: by a leader in `left_out`, and by a
    /// follower in an exception. The group finishes those entries on the ordinary path, and holds up no
    /// other.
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
        // Sorted by id, the groups mostly lie in order in memory.
        chosen.sort_unstable();
        for (at, &group) in chosen.iter().enumerate() {
            groups.look_ahead(&chosen[at..], |group| *group);
            self.leave(groups, context, group);
        }
    }

    /// Takes a group out of its lane without telling the other end. If the group had unreleased runs,
    /// voids them, and returns the lane and the newest of them.
    pub(super) fn leave_quietly(
        &mut self,
        groups: &mut Groups,
        context: &mut Context,
        group: PartitionId,
    ) -> Option<(LaneId, RunId)> {
        let &Tail { lane: id, newest, .. } = self.tails.get(&group)?;
        // Only runs in the backlog can be taken back, so an open block that has one is sent first.
        if let Some(Lane { end: End::Leader(leader), backlog, .. }) = self.lanes.get_mut(&id)
            && newest > backlog.end
        {
            leader.send(context, id, backlog);
        }
        let state = self.state(group)?;
        self.tails.remove(&group);
        let open = groups.touch(group).expect("a group in a lane is open");
        open.is_in_lane = false;
        open.group.absorb_released(context, &state);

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

    /// Prepares a watched group for the release of one of its runs. Entries must reach the state
    /// machine in order, so the group first hands over those that it appended before it joined the
    /// lane. If it cannot, it leaves the lane and takes the run with it.
    pub(super) fn drain(&mut self, groups: &mut Groups, context: &mut Context, id: PartitionId) {
        if let Some(open) =
            groups.touch(id).filter(|open| open.is_in_lane && !open.group.is_drained())
        {
            // The run has committed, and so has every entry before it in the log.
            open.group.commit_all();
            open.group.flush(context);
            if !open.group.is_drained() {
                self.leave(groups, context, id);
            }
        }
    }

    /// Ends the lanes to and from `peer`, whose link has ended. Runs that were not acknowledged by then
    /// get no credit from the lane.
    ///
    /// A lane cannot go on over the next link (rule 6). Acknowledgements and watermarks are cumulative,
    /// so after a lost message they would cover runs whose exception, or whose group's leaving, was
    /// never heard of.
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

    /// Ends a lane, after taking all its groups out.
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
