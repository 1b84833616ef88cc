//! The open groups of a shard, and which of them are *touched*: have had an input since their last
//! flush. A flush visits only those, so its cost does not depend on how many groups are open.

use crate::campaigns::Period;
use crate::group::Group;
use crate::prefetch::{FAR_AHEAD, NEAR_AHEAD, prefetch};
use crate::slots::SlotTable;
use crate::timers::TimeSlot;
use crate::{PartitionId, Slot};

/// A group, with the shard's own bookkeeping about it.
#[derive(Debug)]
pub(crate) struct OpenGroup {
    pub(crate) group: Group,
    pub(crate) slot: Slot,
    /// The time slot of the one entry in the shard's timers that counts for this group. A later
    /// deadline adds no entry: it is worked out again when this one comes due.
    pub(crate) timer: Option<TimeSlot>,
    /// The group still needs its timer.
    pub(crate) is_unsettled: bool,
    /// The period in which the group's campaign began, if that campaign takes room in the window.
    pub(crate) campaign: Option<Period>,
    /// The group is in the list of groups to flush.
    pub(crate) is_touched: bool,
    /// The group is in the queue of those whose commit index is to be stored.
    pub(crate) awaits_saving: bool,
    /// A lane holds the end of the group's log, so `group` alone may not know where the log ends.
    pub(crate) is_in_lane: bool,
    /// The group is in the queue of those that the lanes will check for idleness.
    pub(crate) awaits_review: bool,
}

/// Groups lie side by side in chunks of this many, in the order of their slots. So a group takes no
/// allocation of its own, a walk over all of them reads memory in order, and growing moves none.
const CHUNK: usize = 8192;

/// The open groups, stored by slot and found by partition id.
#[derive(Debug, Default)]
pub(crate) struct Groups {
    /// The slot of each replica on the host. A slot may hold no group: a founder can still be waiting
    /// to start, and a closing replica keeps its slot until its last writes have been flushed.
    pub(crate) slots: SlotTable,
    chunks: Vec<Vec<Option<OpenGroup>>>,
    /// The groups that the next flush will visit.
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

    /// Returns the group without touching it, for a change that needs no flush.
    pub(crate) fn get_mut(&mut self, id: PartitionId) -> Option<&mut OpenGroup> {
        place_mut(&mut self.chunks, self.slots.get(id)?)?.as_mut()
    }

    /// Returns the group, and has the next flush visit it. The group stays in its lane, if it is in
    /// one.
    pub(crate) fn touch(&mut self, id: PartitionId) -> Option<&mut OpenGroup> {
        let open = place_mut(&mut self.chunks, self.slots.get(id)?)?.as_mut()?;
        if !std::mem::replace(&mut open.is_touched, true) {
            self.touched.push(id);
        }
        Some(open)
    }

    /// Calls `visit` on every group, and touches those for which it returns true. This is only for the
    /// rare events that concern every group.
    pub(crate) fn visit_all(&mut self, mut visit: impl FnMut(&mut Group) -> bool) {
        for open in self.chunks.iter_mut().flatten().flatten() {
            if visit(&mut open.group) && !std::mem::replace(&mut open.is_touched, true) {
                self.touched.push(open.group.id());
            }
        }
    }

    /// Prefetches the groups of some of the `following` inputs. `group` gives an input's partition.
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
