//! How a replica that is stored comes to run again.

use crate::{Entry, HardState, Index, Opening, Origin, SnapshotMeta};

/// A replica keeps this much of its log in memory from when it opens until it applies it. An idle
/// partition's log is that short, so a restart does not have to read each log twice.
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
    /// The last state written.
    pub state: HardState,
    /// The index before the log's first entry.
    pub compacted: Index,
    /// The log's last index.
    pub last: Index,
    /// The entries that end at `last`. There is at least one, unless the log has none.
    pub newest: Vec<Entry>,
    /// Where the recorded snapshot stands.
    pub snapshot: Option<&'a SnapshotMeta>,
}

/// How to bring a state machine to a point that its log continues from.
#[derive(Debug)]
pub struct Resumption {
    /// The machine must first restore the recorded snapshot. If not, that snapshot is outdated.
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
    /// Decides how a state machine that durably holds the entries up to `durable` goes on.
    pub fn resume(self, durable: Index) -> Result<Resumption, Mismatch> {
        let Self { state, compacted, last, mut newest, snapshot } = self;
        let saved = snapshot.map(|meta| meta.position.index);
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
