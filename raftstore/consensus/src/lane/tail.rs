//! What a lane keeps for each of its groups.

use smallvec::SmallVec;

use super::backlog::{Mark, RunState};
use crate::clock::PartitionClock;
use crate::group::Group;
use crate::{Index, LaneId, NodeId, RunId, Slot, Term, TermTag};

/// The end of one group's log. It is all that a command touches of its group, and with its key it
/// fills one cache line.
#[derive(Debug)]
pub(super) struct Tail {
    pub(super) term: Term,
    pub(super) last: Index,
    pub(super) clock: PartitionClock,
    /// The group's last run.
    pub(super) newest: RunId,
    pub(super) lane: LaneId,
    pub(super) slot: Slot,
    pub(super) tag: TermTag,
    /// The group must be visited whenever one of its runs is released.
    pub(super) is_watched: bool,
    /// It has had a run since it was last reviewed.
    pub(super) has_grown: bool,
}

const _: () = assert!(size_of::<(crate::PartitionId, Tail)>() == 64);

impl Tail {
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

    /// Makes `run` the group's newest, and returns its mark.
    pub(super) fn link(&mut self, run: RunId) -> Mark {
        self.has_grown = true;
        let state = if self.is_watched { RunState::Watched } else { RunState::Plain };
        Mark { previous: std::mem::replace(&mut self.newest, run), slot: self.slot, state }
    }
}

/// How far a lane has come with one group. An index of 0 means that the lane knows nothing of it.
#[derive(Debug)]
pub(crate) struct TailState {
    /// The end of the log.
    pub(crate) last: Index,
    /// The entries up to here are committed, durable, and handed to the state machine.
    pub(crate) released: Index,
    pub(crate) clock: PartitionClock,
    /// On a leader: how much each of the lane's followers holds durably.
    pub(crate) matched: SmallVec<[(NodeId, Index); 2]>,
    /// On a leader: all those followers have been sent the commit of the entries up to here.
    pub(crate) announced: Index,
    /// The lane holds none of the group's runs.
    pub(crate) is_quiet: bool,
}
