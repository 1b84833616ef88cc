//! What a host needs to open a replica, and how a stored log and a state machine are matched up after a
//! restart. The runtime reads the disk, and [`StoredReplica::resume`] decides where to go on from.

use crate::{Entry, HardState, Index, Opening, Origin, SnapshotMeta};

/// If the newest entries that were read to open a replica weigh no more than this, they stay in memory
/// until they are applied. An idle partition's whole log is that short, so a restart does not have to
/// read each log twice.
pub const SHORT_LOG_BYTES: usize = 1 << 10;

/// What a host needs to run a replica whose state machine is ready.
#[derive(Debug)]
pub struct Opened<S> {
    /// What Raft starts from.
    pub opening: Opening,
    /// Picks the commands that are taken on a full disk. A reserved replica takes all.
    pub frees_space: fn(&[u8]) -> bool,
    /// The snapshot that an in-memory machine was restored from.
    pub snapshot: Option<S>,
    /// The state that a founder came with, which Raft installs as its first snapshot.
    pub first_state: Option<S>,
    /// The size of the entries that are in the log.
    pub log_bytes: u64,
}

/// What the disk holds of a replica.
#[derive(Debug)]
pub struct StoredReplica<'a> {
    /// The last hard state written.
    pub state: HardState,
    /// The index before the log's first entry.
    pub compacted: Index,
    /// The log's last index.
    pub last: Index,
    /// The entries that end at `last`. There is at least one, unless the log has none.
    pub newest: Vec<Entry>,
    /// The metadata of the recorded snapshot, if there is one.
    pub snapshot: Option<&'a SnapshotMeta>,
}

/// How to bring a state machine to a point that its log continues from.
#[derive(Debug)]
pub struct Resumption {
    /// Whether the machine must first restore the recorded snapshot. If not, any such snapshot is
    /// outdated.
    pub restores: bool,
    /// What Raft starts from afterwards.
    pub origin: Origin,
}

/// A state machine and a log that do not belong together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    /// The machine has applied entries that the log lacks.
    #[error("the state machine holds index {0}, but the log ends at {1}")]
    Ahead(Index, Index),
    /// The entries that the machine needs next are gone.
    #[error("the state machine holds index {0}, but the log starts after {1}")]
    Behind(Index, Index),
}

impl StoredReplica<'_> {
    /// Decides how to go on with a state machine that durably holds the entries up to `durable`. Fails
    /// if the log does not continue from the machine's state or from the recorded snapshot.
    pub fn resume(self, durable: Index) -> Result<Resumption, Mismatch> {
        let Self { state, compacted, last, mut newest, snapshot } = self;
        let saved = snapshot.map(|meta| meta.position.index);
        // The snapshot is of use only if it is ahead of the machine and the log continues from it. This
        // is also how an install that a crash interrupted comes to be restored again.
        let restored = saved.filter(|index| *index > durable && *index >= compacted);
        let applied = restored.unwrap_or(durable);
        if durable > last {
            return Err(Mismatch::Ahead(durable, last));
        }
        if applied < compacted {
            return Err(Mismatch::Behind(applied, compacted));
        }
        let snapshot_clock = snapshot.filter(|_| saved == Some(last)).map(|meta| meta.clock);
        let last_clock = newest.last().map(|entry| entry.clock);
        let clock = last_clock.or(snapshot_clock).unwrap_or(state.clock);
        if newest.iter().map(Entry::weight).sum::<usize>() > SHORT_LOG_BYTES {
            newest = Vec::new();
        }
        let origin = Origin::Stored { state, compacted, last, applied, clock, newest };
        Ok(Resumption { restores: restored.is_some(), origin })
    }
}
