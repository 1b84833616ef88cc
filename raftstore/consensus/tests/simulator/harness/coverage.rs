//! Counts of the paths that a run took, so that a test can show that it reached them, or did not.

macro_rules! paths {
    ($($name:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Path { $($name),* }

        impl Path {
            pub(crate) const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

paths! {
    Heartbeat, Message, EntrySent, Rejection, Standby, Campaign, Election, UnknownOutcome, TimeoutNow,
    SilentLink, FailedAudit, Truncation, Compaction, ApplyFetch, FollowerFetch,
    SnapshotSent, SnapshotFailed, SnapshotRefused, Install, Restore, RestoreAtOpen,
    LostWrites, TornBatch, Reopening, PausedApply, StalledApply, JointChange, Removal, Return,
    Acknowledgement, Repeat, LeaderRead, FollowerRead, Change, Transfer, FailedTicket, Wake, ApplyReport,
    Forward, Redirect, Locate, NotApplied, Overloaded, Discard, WaitingFounder, StoredDeletion,
    Block, Release, Exception, LeftOut, LaneClosed, BulkAppend, BatchedConfirmation, FullDisk,
    Conflict, Rollback, Contradiction, Superseded, MissingSurvivor,
}

impl Path {
    /// Whether only an operator error leads to this path. Such paths come last in the list.
    pub(crate) fn follows_an_operator_error(self) -> bool {
        self as usize >= Self::Conflict as usize
    }
}

/// How often a run has taken each [`Path`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Coverage([u64; Path::ALL.len()]);

impl Coverage {
    pub(crate) fn new() -> Self {
        Self([0; _])
    }

    pub(crate) fn note(&mut self, path: Path) {
        self.note_many(path, 1);
    }

    pub(crate) fn note_many(&mut self, path: Path, times: u64) {
        self.0[path as usize] += times;
    }

    pub(crate) fn count(&self, path: Path) -> u64 {
        self.0[path as usize]
    }
}
