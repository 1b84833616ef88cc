//! The open groups of a shard, and which of them have had an input in this turn.

use rustc_hash::FxHashMap;

use crate::group::Group;
use crate::prefetch::{FAR_AHEAD, NEAR_AHEAD, prefetch};
use crate::timers::TimeSlot;
use crate::{PartitionId, Slot};

#[derive(Debug)]
pub(crate) struct OpenGroup {
    pub(crate) group: Group,
    pub(crate) slot: Slot,
    /// Its one entry among the timers that counts. A later deadline waits for that one to fire.
    pub(crate) timer: Option<TimeSlot>,
    /// It needs that timer.
    pub(crate) is_unsettled: bool,
    /// It is in the list of groups to flush.
    pub(crate) is_touched: bool,
    /// It is in the queue of groups whose commit index is to be stored.
    pub(crate) awaits_saving: bool,
    /// A lane holds the end of its log.
    pub(crate) is_in_lane: bool,
    /// It is in the lanes' queue of groups to look at.
    pub(crate) awaits_review: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Groups {
    pub(crate) open: FxHashMap<PartitionId, Box<OpenGroup>>,
    pub(crate) touched: Vec<PartitionId>,
}

impl Groups {
    pub(crate) fn insert(&mut self, id: PartitionId, slot: Slot, group: Group) {
        let open = OpenGroup {
            group,
            slot,
            timer: None,
            is_unsettled: false,
            is_touched: true,
            awaits_saving: false,
            is_in_lane: false,
            awaits_review: false,
        };
        let replaced = self.open.insert(id, Box::new(open));
        assert!(replaced.is_none(), "group {id} was opened twice");
        self.touched.push(id);
    }

    pub(crate) fn get(&self, id: PartitionId) -> Option<&OpenGroup> {
        self.open.get(&id).map(|open| &**open)
    }

    /// The group, which the next flush will visit.
    pub(crate) fn touch(&mut self, id: PartitionId) -> Option<&mut OpenGroup> {
        let open = self.open.get_mut(&id)?;
        if !std::mem::replace(&mut open.is_touched, true) {
            self.touched.push(id);
        }
        Some(open)
    }

    /// For the rare events that concern every group. `visit` says whether it changed one.
    pub(crate) fn visit_all(&mut self, mut visit: impl FnMut(&mut Group) -> bool) {
        for (&id, open) in &mut self.open {
            if visit(&mut open.group) && !std::mem::replace(&mut open.is_touched, true) {
                self.touched.push(id);
            }
        }
    }

    /// Asks the processor for the groups that some of the `following` inputs will touch.
    pub(crate) fn look_ahead<T>(&self, following: &[T], group: impl Fn(&T) -> PartitionId) {
        let open = |distance| self.get(group(following.get(distance)?));
        open(FAR_AHEAD).into_iter().for_each(prefetch);
        open(NEAR_AHEAD).into_iter().for_each(|open| open.group.prefetch());
    }
}
