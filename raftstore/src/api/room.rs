//! Which commands a node takes while its disk is filling up.
//!
//! Leaders refuse commands before followers do. Otherwise, when all disks fill together, a command
//! that no follower takes would block the deletions behind it. For the same reason heartbeats say
//! whether a node has room, and a leader refuses commands unless a quorum has.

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
