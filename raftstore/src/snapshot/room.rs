//! The node's current [`Room`], which the snapshot store keeps and every thread may read.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use wal::Wal;

use crate::api::Room;

/// Combines the level that the embedding program has set with the log's own view. If the log has found
/// the disk full, the room is exhausted whatever was set.
#[derive(Debug)]
pub(crate) struct SharedRoom {
    said: AtomicU8,
    wal: Wal,
}

impl SharedRoom {
    pub(crate) fn new(wal: Wal) -> Self {
        Self { said: AtomicU8::default(), wal }
    }

    pub(crate) fn get(&self) -> Room {
        if self.wal.is_full() {
            return Room::Exhausted;
        }
        [Room::Plenty, Room::Low, Room::Exhausted][usize::from(self.said.load(Relaxed))]
    }

    pub(crate) fn set(&self, room: Room) {
        self.said.store(room as u8, Relaxed);
    }
}
