//! A group's log as `raft` reads it: the entries that may still be needed, all in memory.

use std::collections::VecDeque;

use bench_harness::REPLICAS;
use raft::prelude::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, Result, Storage, StorageError};

#[derive(Default)]
pub(crate) struct Cache {
    entries: VecDeque<Entry>,
    /// The index and term of the entry before the first.
    dropped_index: u64,
    dropped_term: u64,
}

impl Cache {
    pub(crate) fn append(&mut self, entries: Vec<Entry>) {
        if let Some(first) = entries.first() {
            self.entries.truncate(self.position(first.index));
            self.entries.extend(entries);
        }
    }

    /// Returns how many bytes of commands were dropped.
    pub(crate) fn drop_through(&mut self, index: u64) -> usize {
        let mut bytes = 0;
        while self.dropped_index < index
            && let Some(entry) = self.entries.pop_front()
        {
            (self.dropped_index, self.dropped_term) = (entry.index, entry.term);
            bytes += entry.data.len();
        }
        bytes
    }

    pub(crate) fn dropped_index(&self) -> u64 {
        self.dropped_index
    }

    fn position(&self, index: u64) -> usize {
        (index - self.dropped_index - 1) as usize
    }
}

impl Storage for Cache {
    fn initial_state(&self) -> Result<RaftState> {
        let voters = ConfState::from((1..=REPLICAS as u64, []));
        Ok(RaftState::new(HardState::default(), voters))
    }

    /// No group sets a size limit, because `raft` would measure every entry to apply it.
    fn entries(
        &self,
        low: u64,
        high: u64,
        _size_limit: impl Into<Option<u64>>,
        _context: GetEntriesContext,
    ) -> Result<Vec<Entry>> {
        if low <= self.dropped_index {
            return Err(StorageError::Compacted.into());
        }
        let range = self.position(low)..self.position(high);
        Ok(self.entries.range(range).cloned().collect())
    }

    fn term(&self, index: u64) -> Result<u64> {
        match index.checked_sub(self.dropped_index) {
            None => Err(StorageError::Compacted.into()),
            Some(0) => Ok(self.dropped_term),
            Some(_) => (self.entries.get(self.position(index)))
                .map(|entry| entry.term)
                .ok_or_else(|| StorageError::Unavailable.into()),
        }
    }

    fn first_index(&self) -> Result<u64> {
        Ok(self.dropped_index + 1)
    }

    fn last_index(&self) -> Result<u64> {
        Ok(self.dropped_index + self.entries.len() as u64)
    }

    fn snapshot(&self, _index: u64, _to: u64) -> Result<Snapshot> {
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
