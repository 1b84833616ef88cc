//! The record that a lane keeps for each of its groups, and the summary that it gives back to the
//! group.

use smallvec::SmallVec;

use super::backlog::{Mark, RunState};
use crate::clock::PartitionClock;
use crate::group::Group;
use crate::{Index, LaneId, NodeId, RunId, Slot, Term, TermTag};

/// A lane's record of where one group's log ends. A command in a lane touches nothing else of its
/// group, and a tail with its key in the table fills exactly one cache line.
#[derive(Debug)]
pub(super) struct Tail {
    pub(super) term: Term,
    pub(super) last: Index,
    pub(super) clock: PartitionClock,
    /// The group's last run, or 0 if it has had none since it joined the lane.
    pub(super) newest: RunId,
    pub(super) lane: LaneId,
    pub(super) slot: Slot,
    pub(super) tag: TermTag,
    /// The group must be visited whenever one of its runs is released.
    pub(super) is_watched: bool,
    /// The group has had a run since it was last reviewed.
    pub(super) has_grown: bool,
}

const _: () = assert!(size_of::<(crate::PartitionId, Tail)>() == 64);

impl Tail {
    /// The tail of a group that is joining `lane`.
    pub(super) fn of(group: &Group, slot: Slot, lane: LaneId) -> Self {
        let end = group.log_end();
        Self {
            term: end.position.term,
            last: end.position.index,
            clock: group.clock(),
            newest: RunId(0),
            lane,
            slot,
            tag: end.tag,
            is_watched: group.watches_lane(),
            has_grown: false,
        }
    }

    /// Makes `run` the group's newest, and returns a mark for it that points to the previous one.
    pub(super) fn link(&mut self, run: RunId) -> Mark {
        self.has_grown = true;
        let state = if self.is_watched { RunState::Watched } else { RunState::Plain };
        Mark { previous: std::mem::replace(&mut self.newest, run), slot: self.slot, state }
    }
}

/// How far a lane has come with one group, in that group's log indexes. An index of 0 means that the
/// lane knows nothing, and the group's own knowledge stands.
#[derive(Debug)]
pub(crate) struct TailState {
    /// The end of the log.
    pub(crate) last: Index,
    /// The entries up to here are committed, durable, and handed to the state machine.
    pub(crate) released: Index,
    pub(crate) clock: PartitionClock,
    /// On a leader: the index up to which each of the lane's followers holds the log durably.
    pub(crate) matched: SmallVec<[(NodeId, Index); 2]>,
    /// On a leader: every follower of the lane has been sent a watermark for the entries up to here.
    pub(crate) announced: Index,
    /// The lane holds none of the group's runs.
    pub(crate) is_quiet: bool,
}
