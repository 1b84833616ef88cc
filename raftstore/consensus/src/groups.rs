//! The open groups of a shard, and which of them have had an input in this turn.

use crate::campaigns::Period;
use crate::group::Group;
use crate::prefetch::{FAR_AHEAD, NEAR_AHEAD, prefetch};
use crate::slots::SlotTable;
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
    /// When its campaign began, if that takes room in the window.
    pub(crate) campaign: Option<Period>,
    /// It is in the list of groups to flush.
    pub(crate) is_touched: bool,
    /// It is in the queue of groups whose commit index is to be stored.
    pub(crate) awaits_saving: bool,
    /// A lane holds the end of its log.
    pub(crate) is_in_lane: bool,
    /// It is in the lanes' queue of groups to look at.
    pub(crate) awaits_review: bool,
}

/// Groups lie side by side in chunks of this many, in the order of their slots. So a group takes no
/// allocation of its own, a walk over all of them reads memory in order, and growing moves none.
const CHUNK: usize = 8192;

#[derive(Debug, Default)]
pub(crate) struct Groups {
    /// The slot of each replica on the host. Raft has yet to open some of those, and has closed some.
    pub(crate) slots: SlotTable,
    chunks: Vec<Vec<Option<OpenGroup>>>,
    pub(crate) touched: Vec<PartitionId>,
}

impl Groups {
    /// Adds the group of a replica that has a slot.
    pub(crate) fn insert(&mut self, id: PartitionId, group: Group) {
        let slot = self.slots.get(id).expect("the host has given the replica a slot");
        let open = OpenGroup {
            group,
            slot,
            timer: None,
            is_unsettled: false,
            campaign: None,
            is_touched: true,
            awaits_saving: false,
            is_in_lane: false,
            awaits_review: false,
        };
        let (chunk, at) = (slot.index() / CHUNK, slot.index() % CHUNK);
        while self.chunks.len() <= chunk {
            // The first chunk grows as it fills, since most shards never fill it.
            self.chunks.push(Vec::with_capacity(if self.chunks.is_empty() { 0 } else { CHUNK }));
        }
        let chunk = &mut self.chunks[chunk];
        chunk.resize_with(chunk.len().max(at + 1), || None);
        assert!(chunk[at].replace(open).is_none(), "group {id} was opened twice");
        self.touched.push(id);
    }

    pub(crate) fn remove(&mut self, id: PartitionId) -> Option<OpenGroup> {
        place_mut(&mut self.chunks, self.slots.get(id)?)?.take()
    }

    pub(crate) fn get(&self, id: PartitionId) -> Option<&OpenGroup> {
        self.place(id)?.as_ref()
    }

    /// The group, for a change that needs no flush.
    pub(crate) fn get_mut(&mut self, id: PartitionId) -> Option<&mut OpenGroup> {
        place_mut(&mut self.chunks, self.slots.get(id)?)?.as_mut()
    }

    /// The group, which the next flush will visit.
    pub(crate) fn touch(&mut self, id: PartitionId) -> Option<&mut OpenGroup> {
        let open = place_mut(&mut self.chunks, self.slots.get(id)?)?.as_mut()?;
        if !std::mem::replace(&mut open.is_touched, true) {
            self.touched.push(id);
        }
        Some(open)
    }

    /// For the rare events that concern every group. `visit` says whether it changed one.
    pub(crate) fn visit_all(&mut self, mut visit: impl FnMut(&mut Group) -> bool) {
        for open in self.chunks.iter_mut().flatten().flatten() {
            if visit(&mut open.group) && !std::mem::replace(&mut open.is_touched, true) {
                self.touched.push(open.group.id());
            }
        }
    }

    /// Asks the processor for the groups that some of the `following` inputs will touch.
    pub(crate) fn look_ahead<T>(&self, following: &[T], group: impl Fn(&T) -> PartitionId) {
        let place = |distance| self.place(group(following.get(distance)?));
        place(FAR_AHEAD).into_iter().for_each(prefetch);
        place(NEAR_AHEAD).into_iter().flatten().for_each(|open| open.group.prefetch());
    }

    fn place(&self, id: PartitionId) -> Option<&Option<OpenGroup>> {
        let index = self.slots.get(id)?.index();
        self.chunks.get(index / CHUNK)?.get(index % CHUNK)
    }
}

fn place_mut(chunks: &mut [Vec<Option<OpenGroup>>], slot: Slot) -> Option<&mut Option<OpenGroup>> {
    chunks.get_mut(slot.index() / CHUNK)?.get_mut(slot.index() % CHUNK)
}
