//! Which commands a node takes while its disk is filling up.
//!
//! Leaders start to refuse commands before followers do. Otherwise, when all disks fill together, a
//! leader could log a command that no follower takes, and that command would block the deletions behind
//! it. For the same reason heartbeats say whether a node has room, and a leader refuses commands unless
//! a quorum has room.

/// How much disk space a node has left, as your program reports it with
/// [`set_room`](crate::RaftServer::set_room). Commands that [free
/// space](crate::PartitionConfig::frees_space) are taken at every level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Room {
    /// The node takes all commands.
    #[default]
    Plenty,
    /// Where the node leads, it refuses commands with [`DiskFull`](crate::Error::DiskFull). A leader on
    /// another node refuses them too, if it has no quorum without the nodes that are short of room.
    Low,
    /// As with `Low`, and the node also takes no commands and no snapshot files from other leaders.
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
