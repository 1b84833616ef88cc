//! What a simulated node stores of its replica. A crash loses the records that have not been synced.

use std::collections::VecDeque;

use bytes::Bytes;
use consensus::host::{self, Record};
use consensus::{Change, Entry, HardState, Index, ReplicaId, SnapshotMeta, Write};

/// A snapshot's bytes.
#[derive(Clone, Debug)]
pub(super) struct Image(pub(super) Bytes);

/// An image counts as tiny, whatever its size, so that a growing state is still snapshotted often.
impl host::Snapshot for Image {
    fn bytes(&self) -> u64 {
        1
    }

    fn is_inline(&self) -> bool {
        true
    }
}

#[derive(Default)]
pub(super) struct Disk {
    pub(super) state: Option<HardState>,
    /// The index before the first of `entries`.
    pub(super) compacted: Index,
    pub(super) entries: VecDeque<Entry>,
    pub(super) snapshot: Option<(SnapshotMeta, Image)>,
    pub(super) tombstone: ReplicaId,
    pub(super) unsynced: Vec<Record<Image>>,
}

impl Disk {
    pub(super) fn last(&self) -> Index {
        self.compacted + self.entries.len() as u64
    }

    /// The entries from `first` to `last` that are stored, or none if `first` is compacted.
    pub(super) fn read(&self, first: Index, last: Index) -> Vec<Entry> {
        let entry =
            |index: u64| self.entries.get(index.checked_sub(self.compacted.0 + 1)? as usize);
        (first.0..=last.0).map_while(entry).cloned().collect()
    }

    pub(super) fn sync(&mut self) {
        for record in std::mem::take(&mut self.unsynced) {
            match record {
                Record::Log(Change::Group(_, write)) => self.write(write),
                Record::Log(Change::Block(block)) => {
                    self.entries.extend(block.runs().iter().flat_map(|run| block.entries(run)))
                }
                Record::Snapshot(stored) => self.snapshot = Some((stored.meta, stored.content)),
                Record::Tombstone(_, tombstone) => *self = Self { tombstone, ..Self::default() },
            }
        }
    }

    fn write(&mut self, write: Write) {
        match write {
            Write::State(state) => self.state = Some(*state),
            Write::Append(_, entry) => self.entries.push_back(entry),
            Write::Truncate(keep) => self.entries.truncate((keep - self.compacted) as usize),
            Write::Install(meta) => {
                (self.compacted, self.entries) = (meta.position.index, VecDeque::new())
            }
            Write::Compact(through) => {
                self.entries.drain(..(through - self.compacted) as usize);
                self.compacted = through;
            }
        }
    }
}
