//! The table from a partition's id to its [`Slot`]. Nearly every input is looked up here.
//!
//! With a million partitions, a plain hash table is far larger than the processor's cache, and each
//! lookup waits for main memory twice. But ids are mostly handed out, opened and elected in order. So
//! consecutive ids share one entry, which makes the table small and lets one wait serve several
//! lookups.

use rustc_hash::FxHashMap;

use crate::{PartitionId, Slot};

const IDS_PER_ENTRY: usize = 8;
/// Stands in an entry for an id that has no slot.
const VACANT: Slot = Slot(u32::MAX);

/// Maps partition ids to slots, with [`IDS_PER_ENTRY`] consecutive ids in each entry.
#[derive(Debug, Default)]
pub(crate) struct SlotTable(FxHashMap<u64, [Slot; IDS_PER_ENTRY]>);

impl SlotTable {
    #[inline]
    pub(crate) fn get(&self, id: PartitionId) -> Option<Slot> {
        let (key, position) = split(id);
        Some(self.0.get(&key)?[position]).filter(|slot| *slot != VACANT)
    }

    pub(crate) fn set(&mut self, id: PartitionId, slot: Option<Slot>) {
        let (key, position) = split(id);
        let entry = self.0.entry(key).or_insert([VACANT; IDS_PER_ENTRY]);
        entry[position] = slot.unwrap_or(VACANT);
        if *entry == [VACANT; IDS_PER_ENTRY] {
            self.0.remove(&key);
        }
    }
}

/// The key of the entry that holds an id, and the id's position in that entry.
fn split(PartitionId(id): PartitionId) -> (u64, usize) {
    (id / IDS_PER_ENTRY as u64, id as usize % IDS_PER_ENTRY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_ids_keep_their_own_slots_and_leave_nothing_behind() {
        let ids = [6, 7, 8, u64::MAX].map(PartitionId);
        let mut table = SlotTable::default();
        (0..).zip(ids).for_each(|(slot, id)| table.set(id, Some(Slot(slot))));
        table.set(ids[1], None);
        assert_eq!(
            ids.map(|id| table.get(id)),
            [Some(Slot(0)), None, Some(Slot(2)), Some(Slot(3))]
        );
        ids.into_iter().for_each(|id| table.set(id, None));
        assert!(table.0.is_empty());
    }
}
