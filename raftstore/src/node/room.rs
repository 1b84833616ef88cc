//! Which commands a node takes while its disk is filling up.
//!
//! Leaders refuse commands before followers do. Otherwise, when all disks fill together, a command
//! that no follower takes would block the deletions behind it. For the same reason heartbeats say
//! whether a node has room, and a leader refuses commands unless a quorum has.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use wal::Wal;

/// How much disk a node has left, as its host tells [`set_room`](crate::RaftServer::set_room).
/// Commands that [free space](crate::PartitionConfig::frees_space) are taken at every level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Room {
    /// All commands are taken.
    #[default]
    Plenty,
    /// As a leader, the node refuses commands with [`DiskFull`](crate::Error::DiskFull). So do
    /// other leaders that have no quorum without such nodes.
    Low,
    /// It also takes none from other leaders, and no snapshot file.
    Exhausted,
}

impl From<Room> for consensus::host::Room {
    fn from(room: Room) -> Self {
        match room {
            Room::Plenty => Self::Plenty,
            Room::Low => Self::Low,
            Room::Exhausted => Self::Exhausted,
        }
    }
}

/// What the host has said of the disk, and what the log has found.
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
